"""The CPU kernel template of a matmul whose operands are block-scaled int16 strips.

A job multiplies a run of the strips of `a` by a panel, which is a few strips of `b`. Each block is summed exactly in
int32, then scaled and added in float32, so the result depends on neither the tiles nor the number of items.

A frozen weight in a narrow type is quantized one block of a panel at a time, so no copy of it is ever in memory.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.cpu.mask_tests import emit_mask_test
from leafsolve.compiler.cpu.properties import MAX_IDLE_FRACTION, CpuProperties, get_idle_fraction
from leafsolve.compiler.cpu.quantization import QUANTIZATION_FUNCTIONS, StripLayout, emit_strips
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import CACHE_LINE, ceil_div, get_address, next_power_of_two
from leafsolve.compiler.masks import find_dot_mask
from leafsolve.compiler.syntax import get_vector_type, select_lanes
from leafsolve.ops import DType, Expr, Index, Map
from leafsolve.ops.index import Axis, count_points

MAX_RUN_ROWS = 128  # whose strips stay in the L2 cache while all panels pass
MAX_QUANTIZING_RUN_ROWS = 1024  # if each run quantizes its panel again
MAX_PREFETCHING_STRIPS = 24  # that share the prefetches of a weight: the first ones, since a mask may skip the others

# Each lane of `a` and `b` holds two int16 values, and both products are added to that lane of `sums`.
PAIR_INSTRUCTIONS = {
    "avx2": "vpmaddwd %3, %2, %1; vpaddd %1, %0, %0",
    "avx_vnni": "%{vex%} vpdpwssd %3, %2, %0",
    "avx512_vnni": "vpdpwssd %3, %2, %0",
}


def format_int16_functions(cpu: CpuProperties) -> str:
    """Return the definitions that quantizations and int16 matmuls use."""
    register = "v" if cpu.lanes == 16 else "x"
    operands = f'"+{register}"(sums), "=&{register}"(products) : "{register}"(a), "{register}"(b)'
    return f"""typedef float{cpu.lanes} floatN;
typedef int{cpu.lanes} intN;
typedef uint{cpu.lanes} uintN;
static inline __attribute__((always_inline)) FULL_WIDTH
intN add_int16_pairs(intN sums, floatN a, floatN b) {{
  intN products;
  __asm__ volatile("{PAIR_INSTRUCTIONS[cpu.int16_extension]}" : {operands});
  return sums;
}}
{QUANTIZATION_FUNCTIONS}"""


@dataclass(frozen=True, eq=False)
class Int16Tiling:
    """A register tile of `height` rows of `a` by `vector_count` strips of `b`."""

    a: StripLayout
    b: StripLayout
    height: int
    vector_count: int

    @property
    def panel_count(self) -> int:
        return ceil_div(self.b.strip_count, self.vector_count)

    @property
    def quantizes_panels(self) -> bool:
        """Whether the matmul itself quantizes `b`."""
        tensor = self.b.operand.data.tensor
        return tensor.is_constant and tensor.dtype is not DType.FLOAT32

    def estimate_cycles(self, op: Map) -> float:
        """Estimate the cycles of `op`, without separate quantizations, in the units of `Tiling.estimate_cycles`."""
        vector_count = self.height * self.vector_count
        step_cycles = 0.6 * vector_count + 0.3 * self.height + 0.5
        block_cycles = self.a.term_count / 2 * step_cycles + 2 * vector_count + 20
        outer_count = op.point_count // (self.a.row_axis.size * self.b.row_axis.size)
        tile_count = outer_count * self.panel_count * ceil_div(self.a.row_axis.size, self.height)
        quantization_cycles = self.b.estimate_cycles() if self.quantizes_panels else 0
        return tile_count * (self.a.block_count * block_cycles + 3 * vector_count) + quantization_cycles


@dataclass(frozen=True, eq=False, kw_only=True)
class Int16Matmul(Map):
    """A lowered op whose contraction has four arguments: the start of each operand's strips, then a row of each.

    If `tiling.quantizes_panels`, the second argument is the operand itself.
    """

    tiling: Int16Tiling


def generate_int16_matmul(op: Int16Matmul, cpu: CpuProperties) -> DeviceFunction:
    """Return the function of `op`. Each item computes a range of jobs."""
    return _Int16MatmulBuilder(op, cpu).build_matmul()


class _Panel(NamedTuple):
    """The variables that describe the current block of a panel."""

    number: str
    block: str
    first_strip: str
    pointer: str


class _Int16MatmulBuilder(FunctionBuilder):
    def __init__(self, op: Int16Matmul, cpu: CpuProperties) -> None:
        super().__init__(op, op.tiling.b.row_axis, cpu.lanes)
        self.tiling, self.a, self.b = op.tiling, op.tiling.a, op.tiling.b
        self.cpu = cpu
        self.dot, self.mask = op.reductions[0], find_dot_mask(op)
        self.vector_type = get_vector_type(self.width)
        other_axes = [axis for axis in op.axes if axis not in (self.a.row_axis, self.b.row_axis)]
        # A run spans one axis that only `a` depends on, since it may have few rows at each index of that axis.
        self.run_axis = next((axis for axis in reversed(other_axes) if axis not in self.b.outer_axes), Axis(1))
        self.outer_axes = [axis for axis in other_axes if axis is not self.run_axis]
        self.total_strips = self.run_axis.size * self.a.strip_count

    def build_matmul(self) -> DeviceFunction:
        cycles = self.tiling.estimate_cycles(self.op)
        max_items = self.cpu.choose_item_count(cycles)
        run_count = self._choose_run_count(min(max_items, self.cpu.cores))
        # With panels outermost, each item gets a part of every run, so a mask that skips rows keeps the balance.
        is_panel_major = self.mask is not None or self.tiling.quantizes_panels
        inner_shape = [self.tiling.panel_count, run_count] if is_panel_major else [run_count, self.tiling.panel_count]
        job_shape = [*(axis.size for axis in self.outer_axes), *inner_shape]
        item_count = min(max_items, math.prod(job_shape))
        live_strip_count = ceil_div(self.total_strips, run_count) if self.a.block_count > 1 else 1
        self.add_line(f"{self.vector_type} sums[{live_strip_count}][{self.width}][{self.tiling.vector_count}];")
        with self.loop_over_part("item", math.prod(job_shape), item_count) as job:
            *outer_indices, run, panel = self.unravel_index(job, job_shape)
            if is_panel_major:
                run, panel = panel, run
            # The last panel is shifted back to fit, and does not store the overlap.
            vector_count = self.tiling.vector_count
            b_strip = self.declare("idx", f"MIN({panel} * {vector_count}, {self.b.strip_count - vector_count})")
            with (
                self.block("", Scope(dict(zip(self.outer_axes, outer_indices, strict=True)))),
                self.loop(None, 0, self.a.block_count) as block,
            ):
                current = _Panel(panel, block, b_strip, self._emit_panel(block, b_strip))
                with self.loop_over_part(run, self.total_strips, run_count) as strip:
                    self._emit_strip(f"sums[(uidx){strip} % {live_strip_count}]", strip, current)
        return self.build_function(item_count, cycles, KernelFeature.VECTORS, KernelFeature.INT16_MATMULS)

    def _choose_run_count(self, core_count: int) -> int:
        """Return the fewest runs that fit the cache and keep `core_count` cores busy."""
        max_rows = MAX_QUANTIZING_RUN_ROWS if self.tiling.quantizes_panels else MAX_RUN_ROWS
        run_count = ceil_div(self.total_strips * self.width, max_rows)
        panel_count = count_points(self.outer_axes) * self.tiling.panel_count
        while get_idle_fraction(panel_count * run_count, core_count) > MAX_IDLE_FRACTION:
            run_count += 1
        return min(run_count, self.total_strips)

    def _emit_panel(self, block: str, first_strip: str) -> str:
        """Return a pointer to the strips of `block` that start with `first_strip`."""
        b, vector_count = self.b, self.tiling.vector_count
        if not self.tiling.quantizes_panels:
            return self._declare_strip_pointer(self.dot.args[1], b, block, first_strip)
        self.add_line(f"{self.vector_type} panel[{vector_count * b.strip_floats // self.width}];")
        pointer = self.declare("global float *", "(global float *)(size_t)panel")
        layout = replace(b, staged_rows=vector_count * self.width)
        ranges = {axis: (0, axis.size) for axis in (self.run_axis, self.a.row_axis, b.row_axis)}
        with (
            self.block(emit_mask_test(self, self.mask, ranges)),
            self.loop(None, 0, vector_count, layout.strips_per_job, unroll=1) as strip,
        ):
            emit_strips(self, layout, block, f"({first_strip} + {strip})", f"{pointer} + {strip} * {b.strip_floats}")
        return pointer

    def _declare_strip_pointer(self, start: Expr, layout: StripLayout, block: str, strip: str) -> str:
        offset = f"({block} * {layout.strip_count} + {strip}) * {layout.strip_floats}"
        return self.declare("global const float *", f"{self.format_pointer(start)} + {offset}")

    def _emit_weight_prefetches(self, strip: str, panel: _Panel) -> None:
        """Prefetch the share of `strip` in the part of the weight that is quantized next."""
        b, vector_count = self.b, self.tiling.vector_count
        if not self.tiling.quantizes_panels or len(b.reduction_axes) > 1:
            return
        ((term_axis, term_count),) = b.block_sizes.items()
        is_last_block = f"({panel.block} == {b.block_count - 1})"
        starts = {
            b.row_axis: self.declare("idx", f"({panel.first_strip} + {is_last_block} * {vector_count}) * {self.width}"),
            term_axis: self.declare("idx", f"{is_last_block} ? 0 : ({panel.block} + 1) * {term_count}"),
        }
        sizes = {b.row_axis: vector_count * self.width, term_axis: term_count}
        inner_axis, outer_axis = sorted(sizes, key=lambda axis: abs(b.get_stride(axis)))
        line_size = CACHE_LINE * 4 // b.operand.data.tensor.dtype.numpy_dtype.itemsize
        line_shape = sizes[outer_axis], ceil_div(sizes[inner_axis], line_size)
        share_count = min(self.total_strips, MAX_PREFETCHING_STRIPS)
        with (
            self.block(f"if ({strip} < {share_count})", Scope(starts)),
            self.loop_over_part(strip, math.prod(line_shape), share_count) as line,
        ):
            row, column = self.unravel_index(line, line_shape)
            offset = f"{row} * {b.get_stride(outer_axis)} + {column} * {line_size}"
            self.add_line(f"PREFETCH({self.format_pointer(b.operand)} + {offset});")

    def _emit_strip(self, sums: str, strip: str, panel: _Panel) -> None:
        """Add the product of one strip of `a` and a panel to `sums`, and run the epilogue after the last block."""
        a, b, width, vector_count = self.a, self.b, self.width, self.tiling.vector_count
        run_index, a_strip = self.unravel_index(strip, [self.run_axis.size, a.strip_count])
        block, b_strip = panel.block, panel.first_strip
        starts = {a.row_axis: f"{a_strip} * {width}", b.row_axis: f"{panel.number} * {vector_count * width}"}
        ranges = {
            axis: (self.declare("idx", start), self.declare("idx", f"MIN({start} + {size}, {axis.size})"))
            for (axis, start), size in zip(starts.items(), (width, vector_count * width), strict=True)
        }
        first_row, stop_row = ranges[a.row_axis]
        is_last_block = f"{block} == {a.block_count - 1}"
        with self.block("", Scope({self.run_axis: run_index})):
            # The sums of a skipped strip are undefined, and the mask discards them.
            with self.block(emit_mask_test(self, self.mask, ranges)):
                self._emit_weight_prefetches(strip, panel)
                a_pointer = self._declare_strip_pointer(self.dot.args[0], a, block, a_strip)
                with self.loop(None, 0, f"{stop_row} - {first_row}", self.tiling.height, unroll=1) as row:
                    origin = {a.row_axis: f"({first_row} + {row})", b.row_axis: ranges[b.row_axis][0]}
                    with self.block(f"if ({is_last_block})", Scope(origin)):
                        self._emit_prefetches()
                    self._emit_tile(f"({sums} + {row})", block, f"({a_pointer} + {row})", panel.pointer)

            def emit_epilogue() -> None:
                row, column = (self.format_index(Index.of(axis)) for axis in ranges)
                total = self.declare(
                    self.vector_type, f"{sums}[{row} - {first_row}][(uidx){column} / {width} - {b_strip}]"
                )
                scope = self.scopes[-1]
                scope.values[self.dot] = select_lanes(total, width, 0, next_power_of_two(scope.lanes))
                self.emit_stores()

            with self.block(f"if ({is_last_block})"):
                self.add_line("free_registers();")
                self.emit_loop_nest(ranges, emit_epilogue)

    def _emit_prefetches(self) -> None:
        """Prefetch the tile's part of the epilogue's large tensors, which then arrives during the multiplication."""
        columns = range(0, self.tiling.vector_count * self.width, CACHE_LINE)
        for access in dict.fromkeys((*self.op.loads, *self.op.targets)):
            address = get_address(access)
            is_contiguous = address.get_coefficient(self.b.row_axis) == 1 and not address.indirect_values
            if access.data.tensor.size > self.cpu.cache_floats and is_contiguous and access is not self.b.operand:
                for row, column in product(range(self.tiling.height), columns):
                    offset = row * address.get_coefficient(self.a.row_axis) + column
                    self.add_line(f"PREFETCH({self.format_pointer(access)} + {offset});")

    def _emit_tile(self, sums: str, block: str, a_pointer: str, b_pointer: str) -> None:
        """Sum one tile over one block in registers, and add it to `sums` with the operands' scales."""
        width, vector_type = self.width, self.vector_type
        rows, columns = range(self.tiling.height), range(self.tiling.vector_count)
        accumulators = {(i, j): self.declare("intN", "0") for j, i in product(columns, rows)}

        def read_vectors(offset: str) -> tuple[list[str], list[str]]:
            a_values = [self.declare(vector_type, f"{a_pointer}[{offset} + {i}]") for i in rows]
            return a_values, [f"LOAD({width}, {b_pointer} + {offset} + {j * self.b.strip_floats})" for j in columns]

        # The body is repeated here, since after a partial unrolling Clang may also unroll the rest.
        with self.loop(None, width, self.a.strip_floats, 2 * width, unroll=1) as offset:
            for step in (0, width):
                a_pairs, b_pairs = read_vectors(f"{offset} + {step}")
                for (i, j), accumulator in accumulators.items():
                    self.add_line(f"{accumulator} = add_int16_pairs({accumulator}, {a_pairs[i]}, {b_pairs[j]});")
        a_scales, b_scales = read_vectors("0")
        for (i, j), accumulator in accumulators.items():
            part = f"__builtin_convertvector({accumulator}, floatN) * {b_scales[j]} * {a_scales[i]}"
            self.add_line(f"{sums}[{i}][{j}] = {part} + ({block} ? {sums}[{i}][{j}] : 0.0f);")
