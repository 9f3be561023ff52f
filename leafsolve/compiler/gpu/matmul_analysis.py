"""Recognizes a lowered contraction as a matmul, and finds the panels in which its operands can be read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.matmul_tiling import (
    CHUNK_BYTES,
    WARP_SIZE,
    Arithmetic,
    MatmulShape,
    OperandAccess,
    Panel,
)
from leafsolve.compiler.gpu.work_group import MAX_VECTOR_WIDTH, GpuProperties, list_direct_loads
from leafsolve.compiler.layout import Bound, ceil_div, get_address, get_bounds
from leafsolve.ops import DType, Expr, Index, Map
from leafsolve.ops.index import Axis, count_points

PANEL_BYTES = (16, 32, 64, 128, 256)  # the limits on a panel's depth that are tried
MIN_TF32_WORK = 2**18  # multiply-adds. Smaller matmuls gain nothing from rounding
MIN_COPY_BYTES = 4  # of an asynchronous copy
MIN_SWIZZLED_COPY_BYTES = 8  # narrower asynchronous copies to a swizzled layout are slower than through registers

Sides = tuple[list[Axis], list[Axis]]


@dataclass(frozen=True, eq=False)
class Matmul:
    """A contraction as one matrix multiplication for each point of `batch`. Axes are listed outermost first."""

    dot: Expr
    operands: tuple[Expr, Expr]
    sides: Sides  # the row axes, and the column axes, along which the output is contiguous
    batch: list[Axis]
    reduction: list[Axis]  # in the order of summation
    epilogue_loads: list[Expr]
    shape: MatmulShape

    def get_load(self, side: int) -> Expr:
        return _get_load(self.operands[side])

    def list_bounds(self, side: int, panel_sizes: Sequence[int]) -> list[Bound]:
        """Return the bounds of an operand's load, and of each reduction axis that the panel does not divide."""
        ragged_axes = [axis for axis, size in zip(self.reduction, panel_sizes, strict=True) if axis.size % size]
        return get_bounds(self.get_load(side)) + [Bound(Index.of(axis), axis.size) for axis in ragged_axes]

    def is_k_major(self, side: int) -> bool:
        return get_address(self.get_load(side)).get_coefficient(self.reduction[-1]) == 1

    def get_vector_axis(self, side: int) -> Axis:
        """Return the axis along which an operand is read in vectors."""
        return self.reduction[-1] if self.is_k_major(side) else self.sides[side][-1]

    def format_key(self) -> str:
        """Return a description that is equal for matmuls of the same arithmetic, axis sizes and operand strides."""
        groups = {"batch": self.batch, "m": self.sides[0], "n": self.sides[1], "k": self.reduction}
        parts = [f"{name}={'x'.join(str(axis.size) for axis in axes)}" for name, axes in groups.items() if axes]
        for side, name in enumerate("ab"):
            address = get_address(self.get_load(side))
            strides = (address.get_coefficient(axis) for axes in groups.values() for axis in axes)
            parts.append(f"{name}={self.operands[side].op}:{','.join(map(str, strides))}")
        return " ".join([self.shape.arithmetic, *parts, f"instances={self.shape.instance_count}"])


def classify_axes(axes: Sequence[Axis], dot: Expr) -> tuple[tuple[Expr, Expr], Sides, list[Axis]]:
    """Return the operands of `dot`, the row and column axes, and the batch axes, on which both operands depend.

    `axes` are the output axes, outermost first. The second operand is the one that depends on the innermost.
    """
    left, right = dot.args if axes[-1] in dot.args[1].axes else dot.args[::-1]
    rows = [axis for axis in axes if axis not in right.axes]
    columns = [axis for axis in axes if axis in right.axes - left.axes]
    batch = [axis for axis in axes if axis in left.axes & right.axes]
    return (left, right), (rows, columns), batch


def find_matmul(op: Map, gpu: GpuProperties) -> Matmul | None:
    """Return the lowered `op` as a matmul, if it is a contraction of two affine loads that a tile would reuse."""
    is_contraction = [node.op for node in op.reductions] == ["dot"] and op.axes and not op.ordered_axes
    if not (is_contraction and gpu.is_enabled(KernelFeature.TILED_MATMULS)):
        return None
    (dot,) = op.reductions
    if not all(load.op == "load" and not load.data.fill and not load.children for load in map(_get_load, dot.args)):
        return None
    output_address = get_address(op.targets[0])
    axes = sorted(op.axes, key=lambda axis: -abs(output_address.get_coefficient(axis)))
    operands, sides, batch = classify_axes(axes, dot)
    size = count_points(sides[0]), count_points(sides[1])
    if min(size) < MAX_VECTOR_WIDTH:
        return None
    epilogue_loads = [load for load in list_direct_loads(op) if load.axes.isdisjoint(dot.data)]
    shape = MatmulShape(
        arithmetic=_choose_arithmetic(op, gpu),
        size=size,
        term_count=count_points(dot.data),
        batch_size=count_points(batch),
        instance_count=count_points(op.bound_axes),
        epilogue_load_count=len(epilogue_loads),
    )
    return Matmul(dot, operands, sides, batch, _order_reduction_axes(dot), epilogue_loads, shape)


def _get_load(operand: Expr) -> Expr:
    return operand.args[0] if operand.op == "prologue" else operand


def _choose_arithmetic(op: Map, gpu: GpuProperties) -> Arithmetic:
    if not gpu.tensor_cores or gpu.group_size < WARP_SIZE:
        return "float32"
    operands = op.reductions[0].args
    if all(operand.op == "load" and operand.data.tensor.dtype is DType.BFLOAT16 for operand in operands):
        return "bfloat16" if gpu.is_enabled(KernelFeature.MATRIX_INSTRUCTIONS) else "float32"
    is_large = op.work_estimate * count_points(op.bound_axes) >= MIN_TF32_WORK
    return "tf32" if op.allows_rounding and is_large and gpu.is_enabled(KernelFeature.TF32_MATMULS) else "float32"


def _order_reduction_axes(dot: Expr) -> list[Axis]:
    """Follow the layout of the larger operand, but put any axis that is contiguous in an operand innermost."""
    addresses = [
        get_address(load) for load in sorted(map(_get_load, dot.args), key=lambda load: -load.data.tensor.size)
    ]

    def get_sort_key(axis: Axis) -> tuple[bool, int]:
        strides = [address.get_coefficient(axis) for address in addresses]
        return 1 in strides, -abs(strides[0])

    return sorted(dot.data, key=get_sort_key)


def list_panels(matmul: Matmul, gpu: GpuProperties) -> tuple[Panel, ...]:
    """Return the best panel for each limit on the depth.

    A panel is a box of reduction indices, so a step to the next one adds the same offset to every thread's address.
    """
    shape, axis_sizes = matmul.shape, [axis.size for axis in matmul.reduction]
    has_k_major_operand = matmul.is_k_major(0) or matmul.is_k_major(1)
    max_width = math.gcd(axis_sizes[-1], CHUNK_BYTES // shape.element_bytes) if has_k_major_operand else 1

    def estimate_cost(sizes: tuple[int, ...]) -> float:
        term_count, step_count = math.prod(sizes), math.prod(map(ceil_div, axis_sizes, sizes))
        bounds_penalty = 1.1 if step_count * term_count > shape.term_count else 1
        width_penalty = 2 if sizes[-1] % max_width else 1
        return step_count * (shape.get_depth(term_count) + 3) * bounds_penalty * width_penalty

    limits = [byte_count // shape.element_bytes for byte_count in PANEL_BYTES]
    boxes = [min(_list_boxes(axis_sizes, limit), key=estimate_cost) for limit in limits if limit >= shape.get_depth(1)]
    return tuple(
        Panel(
            sizes,
            step_counts=tuple(map(ceil_div, axis_sizes, sizes)),
            accesses=(_plan_access(matmul, 0, sizes, gpu), _plan_access(matmul, 1, sizes, gpu)),
        )
        for sizes in dict.fromkeys(boxes)
    )


def _list_boxes(axis_sizes: Sequence[int], max_terms: int) -> Iterator[tuple[int, ...]]:
    """Yield the boxes of at most `max_terms` that hold part of one axis, and all of the axes inside it."""
    for index, axis_size in enumerate(axis_sizes):
        inner_sizes = axis_sizes[index + 1 :]
        for size in range(1, min(axis_size, max_terms // math.prod(inner_sizes)) + 1):
            yield *[1] * index, size, *inner_sizes


def _plan_access(matmul: Matmul, side: int, panel_sizes: Sequence[int], gpu: GpuProperties) -> OperandAccess:
    """Choose the widest vectors in which operand number `side` can be read, and whether to copy them asynchronously."""
    shape, load = matmul.shape, matmul.get_load(side)
    address, tensor = get_address(load), load.data.tensor
    is_k_major, vector_axis = matmul.is_k_major(side), matmul.get_vector_axis(side)
    bounds = matmul.list_bounds(side, panel_sizes)

    multiples = [vector_axis.size]  # the numbers that the width must divide
    if is_k_major:
        multiples.append(panel_sizes[-1])
    for index, size in bounds:  # a bound must hold for all lanes of a vector or for none
        if vector_axis in index.axes:
            multiples += [size, *_list_alignments(index, vector_axis)]
    is_contiguous = address.get_coefficient(vector_axis) == 1
    width = gpu.choose_vector_width(*multiples, max_width=CHUNK_BYTES // shape.element_bytes if is_contiguous else 1)
    aligned_width = gpu.choose_vector_width(tensor.offset, *_list_alignments(address, vector_axis), max_width=width)

    local_dtype = DType.BFLOAT16 if shape.arithmetic == "bfloat16" else DType.FLOAT32
    is_plain_copy = matmul.operands[side] is load and tensor.dtype is local_dtype
    has_async_copies = gpu.tensor_cores and gpu.is_enabled(KernelFeature.ASYNC_COPIES)
    min_bytes = MIN_SWIZZLED_COPY_BYTES if shape.uses_tensor_cores else MIN_COPY_BYTES
    is_async = has_async_copies and is_plain_copy and aligned_width * shape.element_bytes >= min_bytes
    if is_async:
        is_transposed = is_k_major and not shape.uses_tensor_cores and aligned_width < MAX_VECTOR_WIDTH
        width = 1 if is_transposed else aligned_width
    return OperandAccess(width, is_k_major, is_async, len(bounds))


def _list_alignments(index: Index, vector_axis: Axis) -> list[int]:
    """Return the numbers that a vector width must divide for `index` to be a multiple of it at each vector's start."""
    if index.get_coefficient(vector_axis) != 1:
        return [1]
    return [index.offset, *(factor for term, factor in index.terms.items() if term is not vector_axis)]
