"""Generates the copies of a matmul's operand panels from global to local memory.

The part of each address and bound that does not depend on the step is computed before the main loop. A load that is
out of bounds is redirected to offset 0 and its result replaced by zeros, so the copies have no branches.
"""

from typing import NamedTuple

import numpy as np

from leafsolve.compiler.gpu.matmul_analysis import Matmul
from leafsolve.compiler.gpu.matmul_tiling import CHUNK_BYTES, MatmulSchedule
from leafsolve.compiler.gpu.work_group import WorkGroupBuilder
from leafsolve.compiler.layout import get_address
from leafsolve.compiler.syntax import C_TYPES, get_vector_type, select_lanes, upcast
from leafsolve.ops import Index
from leafsolve.ops.index import Axis

SECTOR_BYTES = 32  # the smallest transaction of global memory

PanelStart = dict[Axis, str]  # the C expression of a panel's first index along each reduction axis


class PrefetchSlot(NamedTuple):
    """One vector that a thread copies for every panel."""

    names: dict[Axis, str]  # the thread's own part of each index
    global_offset: str  # in bytes, for `names`
    bound_indices: list[str]  # the index of each bound, for `names`
    term_offsets: dict[Axis, int]  # the part of each reduction index that is the same for all threads
    position: str  # along the tile's rows or columns
    term: str  # within the panel


class LoadedVector(NamedTuple):
    value: str
    is_inside: str  # a C condition, or empty if it always holds


def _list_grid_starts(count: int, thread_count: int) -> list[int]:
    """Return the offsets at which `thread_count` threads cover `count` items. The last is moved back to fit."""
    return [min(start, count - thread_count) for start in range(0, count, thread_count)]


class OperandLoader:
    """Copies the panels of operand number `side`, for the tile whose first row or column is `tile_start`."""

    def __init__(
        self, builder: WorkGroupBuilder, matmul: Matmul, schedule: MatmulSchedule, side: int, tile_start: str
    ) -> None:
        self.builder, self.matmul, self.schedule, self.side = builder, matmul, schedule, side
        self.access, self.layout = schedule.panel.accesses[side], schedule.layouts[side]
        self.load, self.vector_axis = matmul.get_load(side), matmul.get_vector_axis(side)
        self.bounds = matmul.list_bounds(side, schedule.panel.sizes)
        self.dtype = self.load.data.tensor.dtype
        self.itemsize = self.dtype.numpy_dtype.itemsize
        self.slots = self._create_slots(tile_start)

    def _create_slots(self, tile_start: str) -> list[PrefetchSlot]:
        """Lay the threads over the panel as a grid, with neighbours adjacent in memory. Each slot shifts that grid.

        Spare threads and overlapping slots store the same values again, since a branch would cost many registers.
        """
        builder, access, panel_sizes = self.builder, self.access, self.schedule.panel.sizes
        tile_size, side_size = self.schedule.tile.size[self.side], self.schedule.shape.size[self.side]
        position_width, term_width = (1, access.width) if access.is_k_major else (access.width, 1)
        position_count, term_count = tile_size // position_width, self.schedule.term_count // term_width

        is_coalesced_along_k = access.is_k_major and panel_sizes[-1] * self.itemsize >= SECTOR_BYTES
        max_term_threads = builder.group_size if is_coalesced_along_k else max(builder.group_size // position_count, 1)
        term_threads = self._count_term_threads(max_term_threads, term_width)
        position_threads = min(builder.group_size // term_threads, position_count)
        if is_coalesced_along_k:
            position_thread, term_thread = builder.unravel_index("thread", [position_threads, term_threads])
        else:
            term_thread, position_thread = builder.unravel_index("thread", [term_threads, position_threads])
        term = builder.declare("idx", f"{term_thread} * {term_width}")
        term_names = dict(zip(self.matmul.reduction, builder.unravel_index(term, panel_sizes), strict=True))

        slots = []
        for first_position in _list_grid_starts(position_count, position_threads):
            position = builder.declare("idx", f"({first_position} + {position_thread}) * {position_width}")
            flat_index = f"{tile_start} + {position}"
            if side_size % tile_size:  # rows past the end repeat the last one, and their sums are never stored
                flat_index = f"MIN({flat_index}, {side_size - position_width})"
            names = builder.unravel_axes(self.matmul.sides[self.side], flat_index) | term_names
            with builder.bind_axes(names):
                address = builder.format_index(get_address(self.load))
                offset = builder.declare("uidx", f"(uidx)({address}) * {self.itemsize}")
                bound_indices = [builder.declare("uidx", builder.format_index(bound.index)) for bound in self.bounds]
            for first_vector in _list_grid_starts(term_count, term_threads):
                first_term = first_vector * term_width
                indices = map(int, np.unravel_index(first_term, panel_sizes))
                term_offsets = dict(zip(self.matmul.reduction, indices, strict=True))
                slot_term = f"{term} + {first_term}"
                slots.append(PrefetchSlot(names, offset, bound_indices, term_offsets, position, slot_term))
        return slots

    def _count_term_threads(self, max_count: int, width: int) -> int:
        """Return the most threads along K whose indices add to a slot's `term_offsets` with no carry between axes."""
        *outer_sizes, innermost_size = self.schedule.panel.sizes
        sizes = [size for size in (*outer_sizes, innermost_size // width) if size > 1]
        count = 1
        while sizes and count * sizes[-1] <= max_count:
            count *= sizes.pop()
        if not sizes:
            return count
        factors = range(1, max_count // count + 1)
        return count * max(factor for factor in factors if len(sizes) == 1 or sizes[-1] % factor == 0)

    def _emit_source(self, slot: PrefetchSlot, panel_start: PanelStart) -> tuple[str, str]:
        """Return the slot's global pointer, and the C condition that it is in bounds (empty if it always is)."""

        def format_shift(index: Index) -> str:
            terms = [
                f"({start} + {slot.term_offsets[axis]}) * {index.get_coefficient(axis)}"
                for axis, start in panel_start.items()
                if index.get_coefficient(axis)
            ]
            return f"(uidx)({' + '.join(terms) or 0})"

        load = self.load
        conditions = [
            f"({thread_index} + {format_shift(index)} < {size})"
            for thread_index, (index, size) in zip(slot.bound_indices, self.bounds, strict=True)
        ]
        is_inside = self.builder.declare("bool", " & ".join(conditions)) if conditions else ""
        offset = f"{slot.global_offset} + {format_shift(get_address(load))} * {self.itemsize}"
        if is_inside:
            offset = f"{is_inside} ? {offset} : 0"
        return f"((global const char *){self.builder.tensors[load.data.tensor]} + ({offset}))", is_inside

    def _format_target(self, slot: PrefetchSlot, buffer: str, lane: int = 0) -> str:
        """Return the local pointer of a slot. `lane` selects an element of a vector that is stored transposed."""
        shape, term = self.schedule.shape, f"{slot.term} + {lane}"
        row, column = (slot.position, term) if self.layout.is_k_major else (term, slot.position)
        column_bytes = f"({column}) * {shape.element_bytes}"
        if not shape.uses_tensor_cores:
            return f"({buffer} + ({row}) * {self.layout.row_bytes} + {column_bytes})"
        uses_ldmatrix = self.layout.is_k_major or shape.arithmetic == "bfloat16"
        unit = CHUNK_BYTES if uses_ldmatrix else 2 * CHUNK_BYTES
        return f"({buffer} + SWIZZLE({row}, {column_bytes}, {self.layout.row_bytes}, {unit}))"

    def emit_async_copies(self, panel_start: PanelStart, buffer: str, step: str) -> None:
        """Start copying the panel of `step` to `buffer`, unless that is past the last step."""
        byte_count = self.access.width * self.itemsize
        cache = "cg" if byte_count == CHUNK_BYTES else "ca"  # only 16-byte copies may bypass the L1 cache
        for slot in self.slots:
            source, is_inside = self._emit_source(slot, panel_start)
            target = self._format_target(slot, buffer)
            arguments = f"{target}, {source}, {is_inside or 1}, {step}, {self.schedule.step_count}"
            self.builder.add_line(f"COPY_ASYNC({cache}, {byte_count}, {arguments});")

    def emit_loads(self, panel_start: PanelStart) -> list[LoadedVector]:
        """Load a panel into registers, in the tensor's own type."""
        builder, width, element_type = self.builder, self.access.width, C_TYPES[self.dtype]
        vector_type = get_vector_type(width, element_type)
        builder.vector = self.vector_axis
        vectors = []
        for slot in self.slots:
            source, is_inside = self._emit_source(slot, panel_start)
            if builder.is_aligned(self.load, width):
                value = f"*(global const {vector_type} *){source}"
            else:
                value = f"vload{width}(0, (global const {element_type} *){source})"
            vectors.append(LoadedVector(builder.declare(vector_type, value), is_inside))
        return vectors

    def emit_local_stores(self, vectors: list[LoadedVector], panel_start: PanelStart, buffer: str) -> None:
        """Store the result of `emit_loads` in `buffer`, after any conversion and fused prologue."""
        builder, width = self.builder, self.access.width
        is_bfloat16 = self.schedule.shape.arithmetic == "bfloat16"
        vector_type = get_vector_type(width, "ushort" if is_bfloat16 else "float")
        builder.vector = self.vector_axis
        for slot, (value, is_inside) in zip(self.slots, vectors, strict=True):
            if not is_bfloat16:
                value = builder.declare(vector_type, upcast(width, value, self.dtype))
                value = self._emit_prologue(slot, value, panel_start)
            if is_inside:
                value = builder.declare(vector_type, f"{is_inside} ? {value} : ({vector_type})(0)")
            if self.layout.is_k_major == self.access.is_k_major:
                builder.add_line(f"*(local {vector_type} *){self._format_target(slot, buffer)} = {value};")
                continue
            for lane in range(width):
                target = self._format_target(slot, buffer, lane)
                builder.add_line(f"*(local float *){target} = {select_lanes(value, width, lane)};")

    def _emit_prologue(self, slot: PrefetchSlot, value: str, panel_start: PanelStart) -> str:
        """Apply the operand's fused prologue, if it has one, to the loaded `value`."""
        access, operand = self.access, self.matmul.operands[self.side]
        if operand is self.load:
            return value
        names = dict(slot.names)
        for axis, start in panel_start.items():
            last_index = axis.size - (access.width if axis is self.vector_axis else 1)
            names[axis] = f"MIN({slot.names[axis]} + {slot.term_offsets[axis]} + {start}, {last_index})"
        with self.builder.bind_axes(names, self.vector_axis, access.width):
            self.builder.scopes[-1].values[self.load] = value
            return self.builder.emit_value(operand.args[1], access.width)
