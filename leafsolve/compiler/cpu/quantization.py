"""The CPU kernel template that converts a matmul's operand to block-scaled int16.

The reduction is split into blocks. In each block, each row is scaled to an L2 norm just below 2¹⁵ and rounded. By the
Cauchy–Schwarz inequality, no int32 sum of the products of two such rows can overflow.

A *strip* is one block of as many rows as a vector has lanes: a vector of scales, then a vector for each pair of terms.
"""

import math
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import ceil_div, get_address
from leafsolve.compiler.syntax import format_read, get_vector_type
from leafsolve.ops import Expr, Index, Map
from leafsolve.ops.index import Axis, count_points

MAX_BLOCK_TERMS = 384  # a panel of this depth stays in the L1 cache
STAGED_ROWS = 128  # that are read together if they are contiguous, since longer reads from memory are faster
BLOCK_OVERHEAD_TERMS = 16  # that take as long to multiply as a block takes to scale
CYCLES_PER_VECTOR = 6

# `terms` holds one row in each lane. If a sum of squares overflows or underflows, it is repeated on scaled terms.
# A NaN or an infinity makes the row's scale non-finite. Adding 1.5 · 2²³ rounds a float into its low bits.
QUANTIZATION_FUNCTIONS = """static inline __attribute__((always_inline)) FULL_WIDTH
floatN sum_squares(const floatN *terms, idx term_count, floatN factor) {
  floatN sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
  for (idx i = 0; i < term_count; i += 4) _Pragma("unroll") for (int j = 0; j < 4; j++) {
    floatN term = terms[i + j] * factor;
    sums[j] += term * term;
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}
STAGE quantize_strip(const floatN *restrict terms, idx term_count, global floatN *restrict strip) {
  floatN squares = sum_squares(terms, term_count, 1.0f);
  floatN factor = squares < 0x1p-80f ? (floatN)(0x1p90f) : squares > FLT_MAX ? (floatN)(0x1p-70f) : (floatN)(1.0f);
  if (any(factor != 1.0f)) squares = sum_squares(terms, term_count, factor);
  floatN scale = sqrt(squares) / (32700.0f * factor);
  strip[0] = scale = scale < FLT_MIN ? (floatN)(FLT_MIN) : scale;
  floatN inverse = 1.0f / scale;
  _Pragma("unroll 2") for (idx i = 0; i < term_count / 2; i++) {
    uintN low = __builtin_astype(terms[2 * i] * inverse + 0x1.8p23f, uintN);
    uintN high = __builtin_astype(terms[2 * i + 1] * inverse + 0x1.8p23f, uintN);
    strip[1 + i] = __builtin_astype((low & 0xffffu) | high << 16, floatN);
  }
}"""


def _choose_block_size(axis_size: int, max_size: int, inner_terms: int) -> int:
    """Return the size of at most `max_size` with the least padding and overhead. Each index has `inner_terms` terms."""
    min_count = ceil_div(axis_size, max_size)
    sizes = (ceil_div(axis_size, count) for count in range(min_count, 2 * min_count))
    return min(sizes, key=lambda size: ceil_div(axis_size, size) * (size * inner_terms + BLOCK_OVERHEAD_TERMS))


@dataclass(frozen=True, eq=False)
class StripLayout:
    """The strips of the lowered load `operand`, in the order `outer_axes`, blocks, `row_axis`."""

    operand: Expr
    outer_axes: tuple[Axis, ...]
    row_axis: Axis
    reduction_axes: tuple[Axis, ...]
    width: int
    staged_rows: int = STAGED_ROWS

    @cached_property
    def block_sizes(self) -> dict[Axis, int]:
        """A block's size along each reduction axis, outermost first. Inner axes are filled first."""
        sizes: dict[Axis, int] = {}
        max_terms = MAX_BLOCK_TERMS
        for axis in reversed(self.reduction_axes):
            size = _choose_block_size(axis.size, max_terms, math.prod(sizes.values()))
            sizes = {axis: size} | sizes
            max_terms = max_terms // size if size == axis.size else 1
        return sizes

    @property
    def block_counts(self) -> list[int]:
        return [ceil_div(axis.size, size) for axis, size in self.block_sizes.items()]

    @property
    def block_count(self) -> int:
        return math.prod(self.block_counts)

    @property
    def term_count(self) -> int:
        """The terms of a block, which is padded with zeros to a multiple of 4."""
        return 4 * ceil_div(math.prod(self.block_sizes.values()), 4)

    @property
    def strip_count(self) -> int:
        """The number of strips along `row_axis`."""
        return ceil_div(self.row_axis.size, self.width)

    @property
    def strips_per_job(self) -> int:
        return min(self.staged_rows // self.width, self.strip_count) if self.get_stride(self.row_axis) == 1 else 1

    @property
    def strip_floats(self) -> int:
        return (1 + self.term_count // 2) * self.width

    @property
    def shape(self) -> tuple[int, ...]:
        return *(axis.size for axis in self.outer_axes), self.block_count * self.strip_count * self.strip_floats

    @property
    def key(self) -> Hashable:
        """A value that is equal for layouts of the same elements in the same order."""
        address = get_address(self.operand)
        groups = self.outer_axes, (self.row_axis,), self.reduction_axes
        loops = tuple(tuple((axis.size, address.get_coefficient(axis)) for axis in group) for group in groups)
        terms = {term: stride for term, stride in address.terms.items() if not any(term in group for group in groups)}
        return self.operand.data.tensor, loops, Index(terms, address.offset).key

    def get_stride(self, axis: Axis) -> int:
        return get_address(self.operand).get_coefficient(axis)

    def estimate_cycles(self) -> float:
        total_strips = count_points(self.outer_axes) * self.block_count * self.strip_count
        return total_strips * (self.term_count * CYCLES_PER_VECTOR + 60)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantization(Map):
    """A lowered op that writes the strips of `layout`. Its target is the start of those at one outer index."""

    layout: StripLayout


def generate_quantization(op: Quantization, cpu: CpuProperties) -> DeviceFunction:
    """Return the function of `op`. Each item converts a range of jobs, and a job is a few strips of one block."""
    builder, layout = FunctionBuilder(op), op.layout
    job_shape = [*layout.shape[:-1], layout.block_count, ceil_div(layout.strip_count, layout.strips_per_job)]
    job_count, cycles = math.prod(job_shape), layout.estimate_cycles()
    item_count = min(cpu.choose_item_count(cycles), job_count)
    with builder.loop_over_part("item", job_count, item_count) as job:
        *outer_indices, block, column = builder.unravel_index(job, job_shape)
        first_strip = builder.declare("idx", f"{column} * {layout.strips_per_job}")
        with builder.block("", Scope(dict(zip(layout.outer_axes, outer_indices, strict=True)))):
            offset = f"({block} * {layout.strip_count} + {first_strip}) * {layout.strip_floats}"
            emit_strips(builder, layout, block, first_strip, f"{builder.format_pointer(op.targets[0])} + {offset}")
    return builder.build_function(item_count, cycles, KernelFeature.VECTORS, KernelFeature.INT16_MATMULS)


def emit_strips(builder: FunctionBuilder, layout: StripLayout, block: str, first_strip: str, pointer: str) -> None:
    """Write up to `layout.strips_per_job` strips of `block`, from `first_strip` on, to the floats at `pointer`."""
    width, vector_type = layout.width, get_vector_type(layout.width)
    strip_count = builder.declare("idx", f"MIN({layout.strips_per_job}, {layout.strip_count} - {first_strip})")
    with builder.block("", Scope({layout.row_axis: builder.declare("idx", f"{first_strip} * {width}")})):
        builder.add_line(f"{vector_type} staged[{layout.strips_per_job}][{layout.term_count + width + 1}];")
        staged_count = _emit_staging(builder, layout, block, strip_count)
        with builder.loop(None, 0, strip_count) as strip:
            with builder.loop(None, staged_count, layout.term_count) as term:
                builder.add_line(f"staged[{strip}][{term}] = 0.0f;")
            target = f"(global {vector_type} *)({pointer} + {strip} * {layout.strip_floats})"
            builder.add_line(f"quantize_strip(staged[{strip}], {layout.term_count}, {target});")


def _emit_staging(builder: FunctionBuilder, layout: StripLayout, block: str, strip_count: str) -> str:
    """Copy `strip_count` strips of `block` to `staged`, and return the number of terms. Excess lanes are undefined."""
    width, dtype = layout.width, layout.operand.data.tensor.dtype
    row_stride = layout.get_stride(layout.row_axis)
    block_indices = builder.unravel_index(block, layout.block_counts)
    staged_count = builder.declare("idx", "0")
    with ExitStack() as nest:
        for (axis, size), index in zip(layout.block_sizes.items(), block_indices, strict=True):
            stop = builder.declare("idx", f"MIN(({index} + 1) * {size}, {axis.size})")
            step = width if row_stride != 1 and axis is layout.reduction_axes[-1] else 1
            term = nest.enter_context(builder.loop(axis, f"{index} * {size}", stop, step))
        pointer = builder.format_pointer(layout.operand)
        if row_stride == 1:
            for strip in range(layout.strips_per_job):
                vector = format_read(width, f"{pointer} + {strip * width}", dtype)
                builder.add_line(f"if ({strip} < {strip_count}) staged[{strip}][{staged_count}] = {vector};")
        else:  # terms past `stop` are overwritten later
            last_row = f"{layout.row_axis.size - 1} - {builder.format_index(Index.of(layout.row_axis))}"
            rows = (f"MIN({row}, {last_row})" if layout.row_axis.size % width else row for row in range(width))
            vectors = [format_read(width, f"{pointer} + {row} * {row_stride}", dtype) for row in rows]
            for i, vector in enumerate(builder.transpose_vectors(vectors)):
                builder.add_line(f"staged[0][{staged_count} + {i}] = {vector};")
        builder.add_line(f"{staged_count} += MIN({step}, {stop} - {term});")
    return staged_count
