"""Packs the panels of a constant weight in a function of their own, which `hoisting.py` moves out of the step.

With few rows, a matmul spends much of its time on strided reads of its weight. Prepacked panels are read in order, and
the sums are the same bit for bit.
"""

from collections.abc import Iterable
from dataclasses import replace

from leafsolve.compiler.cpu.contraction import (
    MAX_PREFETCHING_TILES,
    MIN_PREFETCHED_FLOATS,
    ContractionBuilder,
    Prefetcher,
    Ranges,
)
from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.cpu.tiling import Tiling
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.hoisting import MAX_EXPANSION
from leafsolve.compiler.layout import CACHE_LINE, ceil_div, get_bounds, lower_load
from leafsolve.ops import DType, Map, Tensor

MAX_PREPACKED_FLOATS = 2**24  # of the weights of one plan, since each plan keeps its own copy


def _is_large_constant(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.dtype is DType.FLOAT32 and tensor.size >= MIN_PREFETCHED_FLOATS


def select_prepacked_ops(steps: Iterable[object]) -> set[Map]:
    """Return the contractions among `steps` that read large constants, or none if those exceed the limit in all."""
    contractions = (step for step in steps if type(step) is Map and step.has_contraction)
    sizes = {op: sum(tensor.size for tensor in op.inputs if _is_large_constant(tensor)) for op in contractions}
    return {op for op, size in sizes.items() if size} if sum(sizes.values()) <= MAX_PREPACKED_FLOATS else set()


def generate_prepacked_contraction(op: Map, tiling: Tiling, cpu: CpuProperties) -> list[DeviceFunction]:
    """Return the function that packs `tiling.b` and that of the lowered `op`, or none if that would not be faster."""
    weight = tiling.b.data.tensor
    if not _is_large_constant(weight) or get_bounds(tiling.b) or tiling.tile_count > MAX_PREFETCHING_TILES:
        return []
    builder = ContractionBuilder(op, tiling, cpu)
    packed = Tensor.row_major((builder.panel_count * builder.chunk_count, builder.panel_row_count * tiling.columns))
    if packed.size >= MAX_EXPANSION * weight.size:
        return []
    packing_op = replace(op, targets=(lower_load(packed[0, 0]),), values=(tiling.b,), convolution=None)
    return [
        _PrepackedBuilder(packing_op, tiling, cpu, packed).build_packing(),
        _PrepackedBuilder(op, tiling, cpu, packed).build_contraction(),
    ]


class _PrepackedBuilder(ContractionBuilder):
    """Builds the functions that write and read `packed`, which has a row for each chunk of each panel."""

    def __init__(self, op: Map, tiling: Tiling, cpu: CpuProperties, packed: Tensor) -> None:
        super().__init__(op, tiling, cpu)
        self.packs_panel = True
        self.packed = packed
        self.tensors.setdefault(packed, f"t{len(self.tensors)}")

    def build_packing(self) -> DeviceFunction:
        """Return the function that fills `packed`."""
        cycles = self.packed.size
        item_count = min(self.cpu.choose_item_count(cycles), self.panel_count)
        with (
            self.loop_over_part("item", self.panel_count, item_count) as job,
            self._loop_over_chunks(job) as (_, _, chunk, ranges),
        ):
            self._emit_panel(job, chunk, ranges)
            self._emit_packing(ranges)
        return self.build_function(item_count, cycles, KernelFeature.TILED_MATMULS)

    def _declare_panel(self) -> None:
        """`panel` is a pointer, which is declared for each chunk."""

    def _emit_panel(self, job: str, chunk: str, ranges: Ranges) -> None:
        offset = f"({job} % {self.panel_count} * {self.chunk_count} + {chunk}) * {self.packed.shape[1]}"
        pointer_type = f"global {self.vector_type} *"
        self.add_line(f"{pointer_type}panel = ({pointer_type})({self.tensors[self.packed]} + {offset});")

    def _create_panel_prefetcher(self, tile: str, ranges: Ranges) -> Prefetcher:
        """The tiles of a run share the prefetches of the next chunk. A single tile leaves them to the hardware."""
        if self.run_length == 1:
            return lambda row: None
        chunk_size, columns = self.packed.shape[1], self.tiling.columns
        row_stride = ceil_div(columns, self.run_length)
        offset = f"{chunk_size} + ({tile}) * {self.panel_row_count * row_stride}"
        pointer = self.declare("global const float *", f"(global const float *)panel + {offset}")

        def prefetch_row(row: str) -> None:
            for column in range(0, row_stride, CACHE_LINE):
                self.add_line(f"PREFETCH({pointer} + {row} * {row_stride} + {column});")

        return prefetch_row
