"""The GPU kernel template of matmuls: one work-group for each output tile.

The main loop is a software pipeline: later panels are copied to local memory while the current one is multiplied.
The epilogue passes the accumulators through local memory, so that it adds up the slices of K, stores whole vectors
from adjacent threads, and appears in the code only a few times.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.gpu.matmul_analysis import Matmul, find_matmul
from leafsolve.compiler.gpu.matmul_operands import OperandLoader, PanelStart
from leafsolve.compiler.gpu.matmul_tiling import FRAGMENT_SIZE, STAGING_PADDING, WARP_SIZE, MatmulSchedule
from leafsolve.compiler.gpu.work_group import BARRIER, MAX_VECTOR_WIDTH, GpuProperties, WorkGroupBuilder
from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.masks import find_dot_mask
from leafsolve.compiler.syntax import get_vector_type
from leafsolve.ops import Expr, Map
from leafsolve.ops.index import Axis, count_points

ARITHMETIC_FEATURES = {"bfloat16": KernelFeature.MATRIX_INSTRUCTIONS, "tf32": KernelFeature.TF32_MATMULS}


def generate_matmul(op: Map, schedule: MatmulSchedule, gpu: GpuProperties) -> DeviceFunction:
    """Generate the function of the lowered `op` with `schedule`."""
    matmul = find_matmul(op, gpu)
    assert matmul is not None
    builder_class = _TensorCoreBuilder if schedule.shape.uses_tensor_cores else _FmaBuilder
    return builder_class(op, matmul, schedule, gpu).build()


class _MatmulBuilder(WorkGroupBuilder, ABC):
    """The pipeline and the epilogue. A subclass multiplies the panels into each thread's array `sums`."""

    slice_index: str
    coordinates: list[str]  # the thread's row and column in the grid `tile.threads`

    def __init__(self, op: Map, matmul: Matmul, schedule: MatmulSchedule, gpu: GpuProperties) -> None:
        super().__init__(op, schedule.tile.group_size)
        self.schedule, self.gpu = schedule, gpu
        self.matmul, self.tile = matmul, schedule.tile

    @abstractmethod
    def get_run_length(self, side: int) -> int:
        """Return how many consecutive rows (side 0) or columns (side 1) of `sums` are also adjacent in the tile."""

    @abstractmethod
    def format_position(self, side: int, coordinate: str, index: str) -> str:
        """Return the tile's row or column that the thread at `coordinate` holds at `index` of its block."""

    @abstractmethod
    def emit_multiply(self, buffers: list[str], term: str) -> None:
        """Accumulate the `schedule.term_step` terms from `term` on, of the panels in `buffers`."""

    def build(self) -> DeviceFunction:
        schedule, tile = self.schedule, self.tile
        batch_index, *tile_indices = self.unravel_index(self.group_index, schedule.group_counts)
        starts = [self.declare("idx", f"{index} * {size}") for index, size in zip(tile_indices, tile.size, strict=True)]
        self.add_line(f"float sums[{tile.block[0]}][{tile.block[1]}] = {{{{0.0f}}}};")
        with self.point_block(self.matmul.batch, batch_index):
            loaders = [OperandLoader(self, self.matmul, schedule, side, starts[side]) for side in (0, 1)]
            self._emit_main_loop(loaders, self._emit_mask_test(starts))
            self._emit_epilogue(starts)
        group_count, local_floats = math.prod(schedule.group_counts), schedule.get_local_floats(self.gpu)
        function = self.finish_function(group_count, local_floats, *self._list_features())
        return replace(function, tiling=schedule.tiling)

    def _list_features(self) -> list[KernelFeature]:
        features = [KernelFeature.TILED_MATMULS]
        if self.gpu.is_enabled(KernelFeature.VECTORS):
            features.append(KernelFeature.VECTORS)
        if self.schedule.shape.uses_tensor_cores:
            features.append(ARITHMETIC_FEATURES[self.schedule.shape.arithmetic])
        if self.schedule.is_async:
            features.append(KernelFeature.ASYNC_COPIES)
        return features

    def _emit_mask_test(self, starts: list[str]) -> str:
        """Return a factor of the step count: 0 if the op's mask is false in the whole tile at `starts`, else 1."""
        mask = find_dot_mask(self.op)
        if mask is None:
            return ""
        sides = self.matmul.sides
        sizes = [1 if mask.axes.isdisjoint(axes) else size for axes, size in zip(sides, self.tile.size, strict=True)]
        self.add_line("if (thread == 0) shared[0] = 0.0f;")
        self.add_line(BARRIER)
        with self.loop(None, "thread", math.prod(sizes), self.group_size, unroll=1) as point:
            names: dict[Axis, str] = {}
            for axes, start, offset in zip(sides, starts, self.unravel_index(point, sizes), strict=True):
                names |= self.unravel_axes(axes, f"MIN({start} + {offset}, {count_points(axes) - 1})")
            with self.block("", Scope(names)):
                self.add_line(f"if ({self.emit_value(mask)} != 0.0f) shared[0] = 1.0f;")
        self.add_line(BARRIER)
        is_selected = self.declare("idx", "shared[0] != 0.0f")
        self.add_line(BARRIER)
        return f"{is_selected} * "

    def _emit_main_loop(self, loaders: list[OperandLoader], mask_factor: str) -> None:
        distance = self.schedule.prefetch_distance
        if self.schedule.depth > self.schedule.term_count:  # the padding is multiplied but never copied
            with self.loop(None, "thread", self.schedule.ring_floats, self.group_size) as index:
                self.add_line(f"shared[{index}] = 0.0f;")
            self.add_line(BARRIER)
        with self.loop(None, 0, f"{mask_factor}{distance}", unroll=1) as step:
            self._emit_copies(loaders, step)
        with self.loop(None, 0, f"{mask_factor}{self.schedule.step_count}", unroll=1) as step:
            if self.schedule.is_async:
                self.add_line(f"WAIT_FOR_COPIES({distance - 1});")
            self.add_line(BARRIER)
            if self.schedule.step_count > 1:
                self._emit_copies(loaders, f"{step} + {distance}", multiplied_step=step)
            else:
                self._emit_panel_product(step)

    def _emit_copies(self, loaders: list[OperandLoader], step: str, multiplied_step: str | None = None) -> None:
        """Copy the panels of `step`, and multiply those of `multiplied_step` while the loads are in flight."""
        buffers = self._declare_buffers(step)
        if self.schedule.is_async:
            panel_start = self._declare_panel_start(step)
            for loader in loaders:
                if loader.access.is_async:
                    loader.emit_async_copies(panel_start, buffers[loader.side], step)
            self.add_line("COMMIT_COPIES();")
        panel_start = self._declare_panel_start(f"MIN({step}, {self.schedule.step_count - 1})")
        loaded = {loader: loader.emit_loads(panel_start) for loader in loaders if not loader.access.is_async}
        if multiplied_step:
            self._emit_panel_product(multiplied_step)
            if self.schedule.buffer_count == 1:
                self.add_line(BARRIER)
        for loader, vectors in loaded.items():
            loader.emit_local_stores(vectors, panel_start, buffers[loader.side])

    def _declare_panel_start(self, step: str) -> PanelStart:
        panel = self.schedule.panel
        indices = self.unravel_index(f"({step})", panel.step_counts)
        starts = (f"{index} * {size}" for index, size in zip(indices, panel.sizes, strict=True))
        return dict(zip(self.matmul.reduction, starts, strict=True))

    def _declare_buffers(self, step: str) -> list[str]:
        """Return the local pointers of both operands' panels for `step`."""
        schedule = self.schedule
        offset = f"(uint)({step}) % {schedule.buffer_count} * {schedule.buffer_bytes}"
        buffer = self.declare("local char *", f"(local char *)shared + {offset}")
        return [buffer, f"({buffer} + {schedule.layouts[0].byte_count})"]

    def _emit_panel_product(self, step: str) -> None:
        buffers, slice_depth = self._declare_buffers(step), self.schedule.depth // self.tile.slice_count
        with self.loop(None, 0, slice_depth, self.schedule.term_step, unroll=self.schedule.unroll_count) as term:
            self.emit_multiply(buffers, f"({self.slice_index} * {slice_depth} + {term})")

    def _emit_epilogue(self, starts: list[str]) -> None:
        """Each pass stages `row_count` rows of every thread's block in local memory, and then stores them."""
        row_count = self.schedule.choose_staged_rows(self.gpu)
        self.vector = self.matmul.sides[1][-1]
        width = self.gpu.choose_vector_width(self.vector.size)
        vector_count = row_count * self.tile.threads[0] * self.tile.size[1] // width
        batch_size = min(self.schedule.choose_epilogue_batch(self.gpu), ceil_div(vector_count, self.group_size))
        stride = batch_size * self.group_size
        with self.loop(None, 0, self.tile.block[0], row_count, unroll=1) as first_row:
            self.add_line(BARRIER)
            self._emit_staging(first_row, row_count)
            self.add_line(BARRIER)
            with self.loop(None, 0, vector_count, stride, unroll=1) as first_vector:
                outputs = []
                for offset in range(0, stride, self.group_size):
                    vector = self.declare("uint", f"{first_vector} + {offset} + thread")
                    conditions = [f"{vector} < {vector_count}"] if vector_count % stride else []
                    outputs.append(self._emit_output_loads(vector, conditions, width, starts, first_row, row_count))
                for header, names, values in outputs:
                    with self.block(header), self.bind_axes(names, self.vector if width > 1 else None, width):
                        self.scopes[-1].values.update(values)
                        self.emit_stores()

    def _emit_staging(self, first_row: str, row_count: int) -> None:
        """Write `row_count` rows of `sums` to local memory. Indices of `sums` are constant, to keep it in registers."""
        tile, run_length = self.tile, self.get_run_length(1)
        vector_type = get_vector_type(run_length)
        with (
            self.unrolled_loop(tile.block[0]) as i,
            self.block(f"if ({i} / {row_count} * {row_count} == {first_row})"),
            self.unrolled_loop(tile.block[1], run_length) as j,
        ):
            row = f"({self.slice_index} * {row_count} + {i} % {row_count}) * {tile.threads[0]} + {self.coordinates[0]}"
            offset = f"({row}) * {tile.size[1] + STAGING_PADDING} + {self.format_position(1, self.coordinates[1], j)}"
            lanes = ", ".join(f"sums[{i}][{j} + {lane}]" for lane in range(run_length))
            self.add_line(f"*(local {vector_type} *)(shared + {offset}) = ({vector_type})({lanes});")

    def _emit_output_loads(
        self, vector: str, conditions: list[str], width: int, starts: list[str], first_row: str, row_count: int
    ) -> tuple[str, dict[Axis, str], dict[Expr, str]]:
        """Load the sum and the epilogue's operands for the staged vector number `vector`, if `conditions` hold.

        Returns the header of a block that runs if the vector is in bounds, its axes' indices, and the loaded values.
        """
        matmul, tile = self.matmul, self.tile
        block_row, coordinate, column = self.unravel_index(vector, [row_count, tile.threads[0], tile.size[1] // width])
        positions = self.format_position(0, coordinate, f"({first_row} + {block_row})"), f"{column} * {width}"
        indices = [self.declare("idx", f"{starts[side]} + {positions[side]}") for side in (0, 1)]
        bounds = [f"{indices[side]} < {size}" for side, size in enumerate(matmul.shape.size) if size % tile.size[side]]
        header = f"if ({' && '.join(conditions + bounds)})" if conditions or bounds else ""
        names = self.unravel_axes(matmul.sides[0], indices[0])
        names |= self.unravel_axes(matmul.sides[1], f"(uidx){indices[1]} / {width}", width)

        row_stride, slice_stride = tile.size[1] + STAGING_PADDING, self.schedule.get_staging_floats(row_count)
        staged = f"shared + ({block_row} * {tile.threads[0]} + {coordinate}) * {row_stride} + {positions[1]}"
        offsets = range(0, slice_stride, slice_stride // tile.slice_count)
        slices = (f"*(local {get_vector_type(width)} *)({staged} + {offset})" for offset in offsets)
        values = {matmul.dot: self.declare(get_vector_type(width), " + ".join(slices))}
        for load in matmul.epilogue_loads:
            values[load] = self.declare(get_vector_type(width if self.vector in load.axes else 1), "0.0f")
        with self.block(header), self.bind_axes(names, self.vector if width > 1 else None, width):
            for load in matmul.epilogue_loads:
                self.add_line(f"{values[load]} = {self.emit_value(load)};")
        return header, names, values


class _FmaBuilder(_MatmulBuilder):
    """Each thread multiplies its own block with scalar multiply-adds, and reads local memory four floats at a time."""

    def __init__(self, op: Map, matmul: Matmul, schedule: MatmulSchedule, gpu: GpuProperties) -> None:
        super().__init__(op, matmul, schedule, gpu)
        self.slice_index, *self.coordinates = self.unravel_index("thread", [self.tile.slice_count, *self.tile.threads])

    def get_run_length(self, side: int) -> int:
        return 1 if self.schedule.layouts[side].is_k_major else MAX_VECTOR_WIDTH

    def format_position(self, side: int, coordinate: str, index: str) -> str:
        run_length, thread_count = self.get_run_length(side), self.tile.threads[side]
        return f"(({index} / {run_length} * {thread_count} + {coordinate}) * {run_length} + {index} % {run_length})"

    def emit_multiply(self, buffers: list[str], term: str) -> None:
        block, term_step = self.tile.block, self.schedule.term_step
        for side, name in enumerate(("rows", "columns")):
            layout, run_length = self.schedule.layouts[side], self.get_run_length(side)
            self.add_line(f"float {name}[{term_step}][{block[side]}];")
            with (
                self.unrolled_loop(term_step, MAX_VECTOR_WIDTH // run_length) as k,
                self.unrolled_loop(block[side], run_length) as i,
            ):
                position = self.format_position(side, self.coordinates[side], i)
                row, column = (position, term) if layout.is_k_major else (f"({term} + {k})", position)
                pointer = f"{buffers[side]} + {row} * {layout.row_bytes} + {column} * 4"
                vector = self.declare("float4", f"*(local float4 *)({pointer})")
                for lane in range(MAX_VECTOR_WIDTH):
                    element = f"[{k} + {lane}][{i}]" if layout.is_k_major else f"[{k}][{i} + {lane}]"
                    self.add_line(f"{name}{element} = {vector}.s{lane};")
        with self.unrolled_loop(term_step) as k, self.unrolled_loop(block[0]) as i, self.unrolled_loop(block[1]) as j:
            self.add_line(f"sums[{i}][{j}] += rows[{k}][{i}] * columns[{k}][{j}];")


class _TensorCoreBuilder(_MatmulBuilder):
    """Each warp multiplies fragments on a tensor core, with the register layout that `tensor_cores.py` describes."""

    WARP_SHAPE = (8, 4)

    def __init__(self, op: Map, matmul: Matmul, schedule: MatmulSchedule, gpu: GpuProperties) -> None:
        super().__init__(op, matmul, schedule, gpu)
        warp_counts = [threads // lanes for threads, lanes in zip(self.tile.threads, self.WARP_SHAPE, strict=True)]
        indices = self.unravel_index("thread", [self.tile.slice_count, *warp_counts, *self.WARP_SHAPE])
        self.slice_index, self.warp_indices, lanes = indices[0], indices[1:3], indices[3:]
        self.coordinates = [f"({self.warp_indices[side]} * {self.WARP_SHAPE[side]} + {lanes[side]})" for side in (0, 1)]

    def get_run_length(self, side: int) -> int:
        return 2 if side else 1

    def format_position(self, side: int, coordinate: str, index: str) -> str:
        lane_count, run_length = self.WARP_SHAPE[side], self.get_run_length(side)
        warp_start = f"{coordinate} / {lane_count} * {lane_count * self.tile.block[side]}"
        lane_offset = f"{coordinate} % {lane_count} * {run_length}"
        return f"({warp_start} + {index} / {run_length} * 8 + {lane_offset} + {index} % {run_length})"

    def emit_multiply(self, buffers: list[str], term: str) -> None:
        arithmetic, lane = self.schedule.shape.arithmetic, f"(uint)thread % {WARP_SIZE}"
        counts = [self.WARP_SHAPE[side] * self.tile.block[side] // FRAGMENT_SIZE for side in (0, 1)]
        for side, name in enumerate(("rows", "columns")):
            layout = self.schedule.layouts[side]
            self.add_line(f"fragment {name}[{counts[side]}];")
            with self.unrolled_loop(counts[side]) as i:
                row = f"({self.warp_indices[side]} * {counts[side]} + {i}) * {FRAGMENT_SIZE}"
                arguments = f"{buffers[side]}, {row}, {term}, {layout.row_bytes}, {int(layout.is_k_major)}"
                self.add_line(f"{name}[{i}] = load_{arithmetic}({arguments}, {side}, {lane});")
        with self.unrolled_loop(counts[0]) as i, self.unrolled_loop(2 * counts[1]) as j:
            sums = f"sums[2 * {i}] + 2 * {j}, sums[2 * {i} + 1] + 2 * {j}"
            self.add_line(f"multiply_{arithmetic}({sums}, rows[{i}], columns[{j} / 2], {j} % 2, {lane});")
