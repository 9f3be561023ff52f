"""Chooses the register tile of a contraction on a CPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.layout import Bound, ceil_div, get_address, get_bounds
from leafsolve.compiler.reductions import find_affine_dot
from leafsolve.ops import DType, Expr, Map
from leafsolve.ops.index import Axis, count_points

MAX_VECTORS_PER_ROW = 4
MAX_FULL_TILE_CONSTANTS = 2  # in the epilogue of a tile that uses every register
FMA_LATENCY = 4
PADDING_CYCLES_PER_FLOAT = 0.3  # to make a zero-padded copy of an operand
MAX_SCANNING_REUSE = 16  # of an operand whose reads from memory take longer than its multiplications
MIN_SCANNING_STRIDE = 512  # floats between the terms of such an operand, which are then in different pages
MIN_TRANSPOSE_REUSE = 128  # columns that must use an element of `a` for a transposed copy to be faster


@dataclass(frozen=True, eq=False)
class Tiling:
    """A register tile: each of its rows of `a` is multiplied by `vector_count` vectors of `b` along axis `vector`."""

    dot: Expr
    a: Expr
    b: Expr
    vector: Axis
    width: int
    vector_count: int
    row_sizes: dict[Axis, int]  # the tile's size along each axis that only `a` depends on, outermost first
    paired_axis: Axis | None = None  # the reduction axis whose terms are multiplied as bfloat16 pairs

    @property
    def height(self) -> int:
        return math.prod(self.row_sizes.values())

    @property
    def columns(self) -> int:
        return self.vector_count * self.width

    @property
    def tile_count(self) -> int:
        """The number of tiles that share one panel of `b`."""
        return math.prod(ceil_div(axis.size, size) for axis, size in self.row_sizes.items())

    @property
    def depth(self) -> int:
        return count_points(self.dot.data)

    def get_panel_counts(self, op: Map) -> dict[Axis, int]:
        """Return the number of panels along each axis of `op` that `b` depends on, with `vector` last."""
        counts = {axis: axis.size for axis in op.axes if axis not in self.row_sizes and axis is not self.vector}
        return counts | {self.vector: ceil_div(self.vector.size, self.columns)}

    def needs_padding(self, operand: Expr) -> bool:
        """Return whether a bound of `operand` varies within a tile, so that shortening the loops cannot enforce it."""
        tile_axes = {self.vector, *(axis for axis, size in self.row_sizes.items() if size > 1)}
        return any(bound.index.axes & tile_axes for bound in get_bounds(operand))

    def benefits_from_transpose(self, cpu: CpuProperties) -> bool:
        """Return whether a transposed copy of `a` would enable bfloat16 pairs, and be reused enough to be faster."""
        is_matmul = len(self.dot.data) == 1 and self.vector not in self.a.axes and not get_bounds(self.a)
        is_reused = self.vector.size >= MIN_TRANSPOSE_REUSE
        return is_matmul and is_reused and not self.paired_axis and _supports_pairs(self.dot, self.width, cpu)

    def scans_columns(self, op: Map, cpu: CpuProperties) -> bool:
        """Return whether `op` sums down the columns of a large matrix with little reuse, as for an adapter's gradient.

        Partial sums over a few rows each are then faster, since they read the matrix nearly in order.
        """
        return any(
            count_points(axis for axis in op.axes if axis not in operand.axes) <= MAX_SCANNING_REUSE
            and count_points(operand.axes.difference(op.bound_axes)) > 2 * cpu.cache_floats
            and all(get_address(operand).get_coefficient(axis) >= MIN_SCANNING_STRIDE for axis in self.dot.data)
            for operand in self.dot.args
            if len(op.axes) > 1
        )

    def estimate_cycles(self, op: Map) -> float:
        """Estimate the cycles of `op` on a core that issues two FMAs and two loads per cycle."""
        a_stride, b_stride, output_stride = (
            get_address(access).get_coefficient(self.vector) for access in (self.a, self.b, op.targets[0])
        )
        fma_count = self.height * self.vector_count
        a_load_count = fma_count * (1 if a_stride == 1 else self.width) if a_stride else self.height
        load_count = self.vector_count + a_load_count
        step_cycles = max(fma_count / 2, load_count / 2, FMA_LATENCY) + load_count / 8 + 0.5
        store_cycles = fma_count * (3 if output_stride == 1 else 2 * self.width)
        packing_cycles = self.depth * self.vector_count * (1 if b_stride == 1 else self.width / 4)
        step_count = self.depth / (2 if self.paired_axis else 1)
        padding_cycles = 0.0
        for operand in (self.a, self.b):
            if self.needs_padding(operand):
                slice_count = count_points(axis for axis in operand.axes if axis in op.bound_axes)
                padding_cycles += operand.data.tensor.size * PADDING_CYCLES_PER_FLOAT / slice_count
            else:
                step_count *= math.prod(map(_estimate_in_bounds_fraction, get_bounds(operand)))
        panel_cycles = self.tile_count * (step_count * step_cycles + store_cycles + 20) + packing_cycles
        return math.prod(self.get_panel_counts(op).values()) * panel_cycles + padding_cycles


def _estimate_in_bounds_fraction(bound: Bound) -> float:
    """Estimate the fraction of points that satisfy `bound`. Padding counts half, since fewer windows read it."""
    low, high = bound.index.get_bounds()
    return 2 * bound.size / (bound.size + max(high - low + 1, bound.size))


def choose_tiling(op: Map, cpu: CpuProperties) -> Tiling | None:
    """Return the tiling of a lowered op with the fewest estimated cycles, or None if the op cannot be tiled."""
    dot = find_affine_dot(op)
    if dot is None:
        return None
    return min(_generate_tilings(op, dot, cpu), key=lambda tiling: tiling.estimate_cycles(op), default=None)


def _generate_tilings(op: Map, dot: Expr, cpu: CpuProperties) -> Iterator[Tiling]:
    """Yield the candidate tilings, with either operand as `b`."""
    # Before a long epilogue, such as GELU's, the compiler spills an accumulator of a tile that uses every register.
    reserved_registers = 2 if sum(node.op == "constant" for node in op.nodes) > MAX_FULL_TILE_CONSTANTS else 1
    for a, b in (dot.args, dot.args[::-1]):
        row_axes = [axis for axis in op.axes if axis not in b.axes]
        row_axes.sort(key=lambda axis: -abs(get_address(a).get_coefficient(axis)))
        for vector in op.axes:
            is_contiguous = any(get_address(access).get_coefficient(vector) == 1 for access in (b, op.targets[0]))
            if vector not in b.axes or not is_contiguous:
                continue
            width = cpu.choose_vector_width(vector.size)
            paired_axis = _find_paired_axis(dot, a, vector) if _supports_pairs(dot, width, cpu) else None
            for vector_count in range(1, min(MAX_VECTORS_PER_ROW, ceil_div(vector.size, width)) + 1):
                max_height = (cpu.registers - reserved_registers) // vector_count - 1
                for sizes in _generate_row_sizes(row_axes, max_height):
                    yield Tiling(
                        dot, a, b, vector, width, vector_count, dict.fromkeys(row_axes, 1) | sizes, paired_axis
                    )


def _supports_pairs(dot: Expr, width: int, cpu: CpuProperties) -> bool:
    """Return whether the operand types and the vector width suit the CPU's bfloat16 dot product instruction."""
    is_bfloat16 = all(operand.data.tensor.dtype is DType.BFLOAT16 for operand in dot.args)
    has_instruction = cpu.matrix_instructions and cpu.is_enabled(KernelFeature.MATRIX_INSTRUCTIONS)
    return is_bfloat16 and width == 16 and has_instruction


def _find_paired_axis(dot: Expr, a: Expr, vector: Axis) -> Axis | None:
    """Return the innermost reduction axis, if `a` is contiguous along it and no bound splits a pair."""
    address = get_address(a)
    axis: Axis = min(reversed(dot.data), key=lambda axis: abs(address.get_coefficient(axis)))
    has_bound = any(axis in bound.index.axes for operand in dot.args for bound in get_bounds(operand))
    if has_bound or axis.size % 2 or vector in a.axes or address.get_coefficient(axis) != 1:
        return None
    return axis


def _generate_row_sizes(row_axes: list[Axis], max_height: int) -> Iterator[dict[Axis, int]]:
    """Yield tile sizes of at most `max_height` rows: part of one axis, alone or with all the axes inside it."""
    yield {}
    for i, axis in enumerate(row_axes):
        for inner_axes in ([], row_axes[i + 1 :]):
            max_size = max_height // count_points(inner_axes)
            tile_counts = (ceil_div(axis.size, size) for size in range(max(max_size // 2, 1), max_size + 1))
            for size in sorted({ceil_div(axis.size, tile_count) for tile_count in tile_counts}):
                yield {axis: size} | {inner: inner.size for inner in inner_axes}
