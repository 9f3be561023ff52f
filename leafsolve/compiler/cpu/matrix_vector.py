"""The CPU kernel template of a matrix times one vector, whose speed is that of reading the matrix from memory.

Each item reads the matrix in the order of its addresses and in its stored type, and prefetches ahead of that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.cpu.properties import ITEMS_PER_CORE, CpuProperties
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import ceil_div, get_address, get_bounds, next_power_of_two
from leafsolve.compiler.reductions import find_affine_dot
from leafsolve.compiler.syntax import format_read, get_pointer_type, get_vector_type, select_lanes
from leafsolve.ops import Expr, Map
from leafsolve.ops.index import Axis

MIN_MATRIX_ELEMENTS = 2**12
MIN_ITEM_BYTES = 2**16  # of the matrix
BYTES_PER_CYCLE = 5  # that one core reads from memory
CACHE_LINE_BYTES = 64


class MatrixVector(NamedTuple):
    """A contraction over `depth`, along which `matrix` and `vector` are contiguous. Only `matrix` has output axes."""

    dot: Expr
    matrix: Expr
    vector: Expr
    depth: Axis


def find_matrix_vector(op: Map, cpu: CpuProperties) -> MatrixVector | None:
    """Return the lowered `op` as a matrix-vector product, if it is one whose rows are whole vectors."""
    dot = find_affine_dot(op)
    if dot is None or not op.axes or len(dot.data) > 1 or not cpu.is_enabled(KernelFeature.MATRIX_VECTOR_PRODUCTS):
        return None
    (depth,) = dot.data
    vector, matrix = sorted(dot.args, key=lambda operand: len(operand.axes))
    is_contiguous = all(get_address(load).get_coefficient(depth) == 1 and not get_bounds(load) for load in dot.args)
    is_large = op.point_count * depth.size >= MIN_MATRIX_ELEMENTS and op.axes[-1].size >= cpu.lanes
    is_product = vector.axes == {depth} and matrix.axes == {depth, *op.axes}
    if is_product and is_contiguous and is_large and depth.size % cpu.lanes == 0:
        return MatrixVector(dot, matrix, vector, depth)
    return None


def generate_matrix_vector(op: Map, product: MatrixVector, cpu: CpuProperties) -> DeviceFunction:
    """Return the function of a lowered op. A job computes one vector of outputs, from as many rows of the matrix."""
    *outer_axes, row_axis = op.axes
    builder = FunctionBuilder(op, row_axis, cpu.lanes)
    job_shape = [*(axis.size for axis in outer_axes), ceil_div(row_axis.size, cpu.lanes)]
    byte_count = op.point_count * product.depth.size * product.matrix.data.tensor.dtype.numpy_dtype.itemsize
    items_per_core = min(ceil_div(byte_count, MIN_ITEM_BYTES * cpu.cores), ITEMS_PER_CORE if cpu.cores > 1 else 1)
    item_count = min(items_per_core * cpu.cores, ceil_div(byte_count, MIN_ITEM_BYTES), math.prod(job_shape))

    def emit_outputs() -> None:
        builder.scopes[-1].values[product.dot] = _emit_row_sums(builder, product, row_axis)
        builder.emit_stores()

    with builder.loop_over_part("item", math.prod(job_shape), item_count) as job:
        *outer_indices, block = builder.unravel_index(job, job_shape)
        start = builder.declare("idx", f"{block} * {cpu.lanes}")
        with builder.block("", Scope(dict(zip(outer_axes, outer_indices, strict=True)))):
            builder.emit_loop_nest({row_axis: (start, f"{start} + {cpu.lanes}")}, emit_outputs)
    return builder.build_function(item_count, byte_count / BYTES_PER_CYCLE, KernelFeature.MATRIX_VECTOR_PRODUCTS)


def _emit_row_sums(builder: FunctionBuilder, product: MatrixVector, row_axis: Axis) -> str:
    """Emit the dot products of the current rows, and return their vector."""
    width, row_count = builder.width, builder.scopes[-1].lanes
    vector_type, dtype = get_vector_type(width), product.matrix.data.tensor.dtype
    row_stride = get_address(product.matrix).get_coefficient(row_axis)
    accumulators = [builder.declare(vector_type, "0.0f") for _ in range(width)]
    line_elements = CACHE_LINE_BYTES // dtype.numpy_dtype.itemsize
    with builder.block("", Scope({product.depth: "0"})):
        rows = builder.declare(get_pointer_type(dtype, writes=False), builder.format_pointer(product.matrix))
        with builder.loop(product.depth, 0, product.depth.size, width) as offset:
            for element in range(0, width * width, line_elements):  # of the next job's rows
                builder.add_line(f"PREFETCH({rows} + {width * row_stride + element} + {offset} * {width});")
            factor = builder.declare(vector_type, builder.format_load(product.vector, width))
            for row, accumulator in enumerate(accumulators[:row_count]):
                elements = format_read(width, f"{rows} + {row * row_stride} + {offset}", dtype)
                builder.add_line(f"{accumulator} += {elements} * {factor};")
    return select_lanes(_sum_lanes(builder, accumulators), width, 0, next_power_of_two(row_count))


def _sum_lanes(builder: FunctionBuilder, vectors: Sequence[str]) -> str:
    """Return a vector whose lane i is the sum of the lanes of `vectors[i]`."""
    vector_type = get_vector_type(len(vectors))
    while len(vectors) > 1:
        vectors = [
            builder.declare(vector_type, f"({vector_type})({a}.even, {b}.even) + ({vector_type})({a}.odd, {b}.odd)")
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]
