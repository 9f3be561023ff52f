"""The CPU kernel template of every contraction: matmuls and all passes of a convolution.

An item computes a run of the tiles of `a` against one panel of `b`, which is one tile wide. It traverses the reduction
in chunks that stay in cache, and packs each chunk of `b` if that is faster. Zero padding shortens the loops,
and a tile or a panel whose mask is false everywhere is skipped.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from typing import NamedTuple

from leafsolve.compiler.block_builder import LoopRange, Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.cpu.mask_tests import emit_mask_test
from leafsolve.compiler.cpu.properties import MAX_IDLE_FRACTION, CpuProperties, get_idle_fraction
from leafsolve.compiler.cpu.tiling import Tiling
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import CACHE_LINE, Bound, ceil_div, get_address, get_bounds, next_power_of_two
from leafsolve.compiler.masks import find_dot_mask
from leafsolve.compiler.syntax import format_read, get_pointer_type, get_vector_type, join_lanes, select_lanes
from leafsolve.ops import Expr, Index, Map
from leafsolve.ops.index import Axis, combine_indices, ravel_index

MAX_PANEL_FLOATS = 32 * 1024  # in a chunk of `b`, which stays in the L2 cache
MAX_PARTIAL_SUM_FLOATS = 32 * 1024  # that an item keeps between chunks
MIN_PACKING_REUSE = 4  # tiles that must share a panel for packing to be faster
MAX_UNPACKED_SPAN = 4096  # floats of `b` that stay in the L1 cache without packing
MIN_PREFETCHED_FLOATS = 2**16  # of a matrix that is unlikely to be in the L2 cache
MAX_PREFETCHING_TILES = 64  # that share a panel; with more, the time to read it from memory is negligible
MIN_CYCLES_PER_PREFETCH = 12  # about the time that a cache line takes from memory
MAX_UNROLLED_DEPTH = 128  # after a reduction this short the epilogue is unrolled, which keeps the sums in registers
MAX_UNROLLED_NODES = 16  # of an op whose epilogue is unrolled
MAX_EPILOGUE_CONSTANTS = 2  # that fit in the registers that a tile leaves free
MAX_STREAMING_DEPTH = 32  # with a reduction this short, the time is that of the epilogue's memory accesses
MIN_STREAMING_COLUMNS = 512  # rows this long are in different pages
STREAMING_PREFETCH_COLUMNS = 64  # the distance of the prefetches along a row

Reader = Callable[[int, int | str], str]  # formats a read of an operand, given the lane count and the offset
Prefetcher = Callable[[str], None]
Ranges = Mapping[Axis, tuple[str, str]]


class TileStart(NamedTuple):
    """A tile's start along an axis. The last tile is shifted back to fit, and does not store the overlap."""

    stored: str
    computed: str


def generate_contraction(op: Map, tiling: Tiling, cpu: CpuProperties) -> DeviceFunction:
    """Return the function of a lowered contraction."""
    return ContractionBuilder(op, tiling, cpu).build_contraction()


class ContractionBuilder(FunctionBuilder):
    def __init__(self, op: Map, tiling: Tiling, cpu: CpuProperties) -> None:
        super().__init__(op, tiling.vector, tiling.width)
        self.tiling = tiling
        self.cpu = cpu
        self.mask = find_dot_mask(op)
        self.vector_type = get_vector_type(tiling.width)
        self.terms_per_lane = 2 if tiling.paired_axis else 1
        a_address = get_address(tiling.a)
        self.reduction_axes: list[Axis] = sorted(
            tiling.dot.data, key=lambda axis: -abs(a_address.get_coefficient(axis))
        )
        self.chunk_sizes = self._choose_chunk_sizes()
        self.chunk_counts = [ceil_div(axis.size, size) for axis, size in self.chunk_sizes.items()]
        self.chunk_count = math.prod(self.chunk_counts)
        self.panel_counts = tiling.get_panel_counts(op)
        self.panel_count = math.prod(self.panel_counts.values())
        self.cycles = tiling.estimate_cycles(op)
        self.max_items = min(cpu.choose_item_count(self.cycles), self.panel_count * tiling.tile_count)
        self.is_streaming = self._should_stream_rows()
        self.run_count = self._choose_run_count()
        self.run_length = ceil_div(tiling.tile_count, self.run_count)
        self.packs_panel = self._should_pack_panel()
        self.panel_row_count = math.prod(self.chunk_sizes.values()) // self.terms_per_lane + tiling.width

    def _choose_chunk_sizes(self) -> dict[Axis, int]:
        """Return a chunk's size along each reduction axis, outermost first. Inner axes are filled first."""
        sizes: dict[Axis, int] = {}
        max_terms = MAX_PANEL_FLOATS * self.terms_per_lane // self.tiling.columns
        for axis in reversed(self.reduction_axes):
            size = ceil_div(axis.size, ceil_div(axis.size, max(max_terms, 1)))
            if axis is self.tiling.paired_axis:
                size += size % 2
            sizes = {axis: size} | sizes
            max_terms = max_terms // size if size == axis.size else 1
        return sizes

    def _should_stream_rows(self) -> bool:
        """Return whether to finish a few rows at a time, so that a low-rank product accesses memory in order."""
        tiling = self.tiling
        is_large = tiling.vector.size >= MIN_STREAMING_COLUMNS and self.op.point_count > self.cpu.cache_floats
        return is_large and tiling.depth <= MAX_STREAMING_DEPTH

    def _choose_run_count(self) -> int:
        """Return the fewest runs of tiles per panel that keep the cores busy, since each run packs the panel again."""
        tiling = self.tiling
        if self.is_streaming:
            return ceil_div(tiling.tile_count, 1 if get_address(tiling.b).get_coefficient(tiling.vector) == 1 else 2)
        run_count = 1
        if self.chunk_count > 1:
            run_count = ceil_div(tiling.tile_count, MAX_PARTIAL_SUM_FLOATS // (tiling.height * tiling.columns))
        core_count = min(self.max_items, self.cpu.cores)
        while get_idle_fraction(self.panel_count * run_count, core_count) > MAX_IDLE_FRACTION:
            run_count += 1
        return min(run_count, tiling.tile_count)

    def _should_pack_panel(self) -> bool:
        address = get_address(self.tiling.b)
        if address.get_coefficient(self.tiling.vector) != 1 or self.terms_per_lane > 1:
            return True
        span = sum(abs(address.get_coefficient(axis)) * (size - 1) for axis, size in self.chunk_sizes.items())
        is_dense = address.get_coefficient(self.reduction_axes[-1]) == self.tiling.columns
        return self.run_length >= MIN_PACKING_REUSE and not is_dense and span > MAX_UNPACKED_SPAN

    def build_contraction(self) -> DeviceFunction:
        """Return the function. Each item computes a range of jobs, and a job is one run of tiles on one panel."""
        tiling = self.tiling
        job_count = self.run_count * self.panel_count
        item_count = min(self.max_items, job_count)
        self._declare_panel()
        live_tile_count = self.run_length if self.chunk_count > 1 else 1
        self.add_line(f"{self.vector_type} sums[{live_tile_count}][{tiling.height * tiling.vector_count}];")
        with self.loop_over_part("item", job_count, item_count) as job:
            if self.mask is not None and not self.is_streaming:  # a mask may skip runs, so each item gets a part of all
                job = self.declare("idx", f"{job} % {self.run_count} * {self.panel_count} + {job} / {self.run_count}")
            self._emit_job(job)
        features = [KernelFeature.TILED_MATMULS]
        if self.width > 1:
            features.append(KernelFeature.VECTORS)
        if self.terms_per_lane > 1:
            features.append(KernelFeature.MATRIX_INSTRUCTIONS)
        return self.build_function(item_count, self.cycles, *features)

    def _declare_panel(self) -> None:
        if self.packs_panel:
            self.add_line(f"{self.vector_type} panel[{self.panel_row_count * self.tiling.vector_count}];")

    def _emit_panel(self, job: str, chunk: str, ranges: Ranges) -> None:
        """Make `panel` hold the `chunk` of `job`, if it is packed."""
        if self.packs_panel:
            with self.block(self._emit_mask_test({axis: (0, axis.size) for axis in self.tiling.row_sizes})):
                self._emit_packing(ranges)

    def _emit_mask_test(self, row_ranges: Mapping[Axis, LoopRange]) -> str:
        """Return the header of a block that runs if the mask holds anywhere in `row_ranges` of the current panel."""
        vector = self.tiling.vector
        column = self.format_index(Index.of(vector))
        return emit_mask_test(self, self.mask, {**row_ranges, vector: (column, f"{column} + {self.tiling.columns}")})

    @contextmanager
    def _loop_over_chunks(self, job: str) -> Iterator[tuple[str, TileStart, str, Ranges]]:
        """Open a loop over the chunks of `job`. Yield its run, its first column, the chunk and the chunk's ranges."""
        tiling = self.tiling
        run, *outer_indices, panel = self.unravel_index(job, [self.run_count, *self.panel_counts.values()])
        padded_size = ceil_div(tiling.vector.size, tiling.width) * tiling.width
        column = self._declare_tile_start(panel, tiling.columns, padded_size)
        panel_scope = Scope(dict(zip(self.panel_counts, [*outer_indices, column.computed], strict=True)))
        with self.block("", panel_scope), self.loop(None, 0, self.chunk_count) as chunk:
            yield run, column, chunk, self._declare_chunk_ranges(chunk)

    def _emit_job(self, job: str) -> None:
        with self._loop_over_chunks(job) as (run, column, chunk, ranges):
            self._emit_panel(job, chunk, ranges)
            first_tile, stop_tile = self.declare_part_range(run, self.tiling.tile_count, self.run_count)
            with self.loop(None, first_tile, stop_tile) as tile:
                sums = f"sums[{tile} - {first_tile}]" if self.chunk_count > 1 else "sums[0]"
                self._emit_slice_prefetches(job, chunk, tile)
                prefetch = self._create_panel_prefetcher(f"{tile} - {first_tile}", ranges)
                self._emit_tile(tile, sums, chunk, ranges, column, prefetch)

    def _declare_tile_start(self, tile_index: str, tile_size: int, axis_size: int) -> TileStart:
        start = self.declare("idx", f"{tile_index} * {tile_size}")
        if axis_size % tile_size == 0:
            return TileStart(start, start)
        return TileStart(start, self.declare("idx", f"MIN({start}, {axis_size - tile_size})"))

    def _declare_chunk_ranges(self, chunk: str) -> Ranges:
        ranges = {}
        chunk_indices = self.unravel_index(chunk, self.chunk_counts)
        for (axis, size), index in zip(self.chunk_sizes.items(), chunk_indices, strict=True):
            start = self.declare("idx", f"{index} * {size}")
            stop = f"MIN({start} + {size}, {axis.size})" if axis.size % size else f"{start} + {size}"
            ranges[axis] = (start, self.declare("idx", stop))
        return ranges

    def _create_panel_prefetcher(self, tile: str, ranges: Ranges) -> Prefetcher:
        """Return a function that prefetches part of the next panel of a large `b`, given the microkernel's row.

        The hardware does not predict a panel's strided rows. The tiles of a run share the work, `tile` being the index
        within the run, so that the reads from memory overlap the multiplications.
        """
        b, columns = self.tiling.b, self.tiling.columns
        address = get_address(b)
        row_stride = address.get_coefficient(self.reduction_axes[-1])
        is_matrix = all(
            address.get_coefficient(outer) == address.get_coefficient(inner) * inner.size
            for outer, inner in pairwise(self.reduction_axes)
        )
        is_large = self.tiling.depth * self.tiling.vector.size >= MIN_PREFETCHED_FLOATS
        is_latency_bound = is_large and self.tiling.tile_count <= MAX_PREFETCHING_TILES
        if not (is_latency_bound and is_matrix and address.get_coefficient(self.tiling.vector) == 1):
            return lambda row: None
        part_count = 1 << (self.run_length.bit_length() - 1)
        part_stride = ceil_div(math.prod(self.chunk_sizes.values()), part_count) * row_stride
        chunk_offset = " + ".join(f"{start} * {address.get_coefficient(axis)}" for axis, (start, _) in ranges.items())
        panel_address = address - combine_indices(map(Index.of, ranges), map(address.get_coefficient, ranges))
        panel = f"{self.tensors[b.data.tensor]} + ({self.format_index(panel_address)})"
        part = f"{panel} + {chunk_offset} + (uidx)({tile}) % {part_count} * {part_stride}"
        pointer = self.declare(get_pointer_type(b.data.tensor.dtype, writes=False), part)

        def prefetch_row(row: str) -> None:
            for column in range(2 * columns - 1, columns - 1, -CACHE_LINE):
                self.add_line(f"PREFETCH({pointer} + (uidx){row} / {part_count} * {row_stride} + {column});")

        return prefetch_row

    def _emit_tile(
        self, tile: str, sums: str, chunk: str, ranges: Ranges, column: TileStart, prefetch: Prefetcher
    ) -> None:
        """Add one chunk's products to `sums`, and run the epilogue after the last chunk."""
        row_sizes = self.tiling.row_sizes
        tile_indices = self.unravel_index(tile, [ceil_div(axis.size, size) for axis, size in row_sizes.items()])
        starts = {
            axis: self._declare_tile_start(index, size, axis.size)
            for (axis, size), index in zip(row_sizes.items(), tile_indices, strict=True)
        }
        header = self._emit_mask_test(
            {axis: (start.computed, f"{start.computed} + {row_sizes[axis]}") for axis, start in starts.items()}
        )
        with self.block(header, Scope({axis: start.computed for axis, start in starts.items()})):
            self._emit_prefetches()
            accumulators = self._emit_microkernel(ranges, prefetch)
            with self.block(f"if ({chunk} > 0)"):
                for i, accumulator in enumerate(accumulators):
                    self.add_line(f"{accumulator} += {sums}[{i}];")
            for i, accumulator in enumerate(accumulators):
                self.add_line(f"{sums}[{i}] = {accumulator};")
        if header:
            with self.block("else"), self.loop(None, 0, len(accumulators), unroll=True) as index:
                self.add_line(f"{sums}[{index}] = 0.0f;")
        with self.block(f"if ({chunk} == {self.chunk_count - 1})"):
            self._emit_epilogue(sums, starts | {self.tiling.vector: column})

    def _emit_prefetches(self) -> None:
        """Prefetch the tile's part of the epilogue's large tensors, which then arrives during the multiplication."""
        tiling = self.tiling
        distance = STREAMING_PREFETCH_COLUMNS if self.is_streaming else 0
        for access in dict.fromkeys((*self.op.loads, *self.op.targets)):
            tensor, address = access.data.tensor, get_address(access)
            is_contiguous = address.get_coefficient(tiling.vector) == 1 and not address.indirect_values
            if tensor.size > self.cpu.cache_floats and is_contiguous and access not in {tiling.a, tiling.b}:
                pointer = self.declare(get_pointer_type(tensor.dtype, writes=False), self.format_pointer(access))
                # An unaligned row shares its first cache line with the previous panel, so this counts from its end.
                columns = range(distance + tiling.columns - 1, distance - 1, -CACHE_LINE)
                for row, column in product(self._list_row_offsets(address), columns):
                    self.add_line(f"PREFETCH({pointer} + {row + column});")

    def _emit_slice_prefetches(self, job: str, chunk: str, tile: str) -> None:
        """Prefetch this tile's share of the slices that later ops of the group access, as far as bandwidth allows."""
        share_count = self.panel_count * self.chunk_count * self.tiling.tile_count
        share = f"(({job} % {self.panel_count} * {self.chunk_count} + {chunk}) * {self.tiling.tile_count} + {tile})"
        max_lines = int(self.cycles / share_count / MIN_CYCLES_PER_PREFETCH)
        for tensor, slice_size, slice_offset in self.op.prefetches:
            line_count = min(ceil_div(slice_size, CACHE_LINE * share_count), max_lines)
            max_lines -= line_count
            name = self.tensors.setdefault(tensor, f"t{len(self.tensors)}")
            start = f"(slice + {slice_offset}) * {slice_size} + MIN({share} * {line_count * CACHE_LINE}, {slice_size})"
            with self.loop(None, 0, line_count * CACHE_LINE, CACHE_LINE) as offset:
                self.add_line(f"PREFETCH({name} + {start} + {offset});")

    def _list_row_offsets(self, address: Index) -> list[int]:
        """Return the offset from `address` of each row of a tile."""
        row_sizes = self.tiling.row_sizes
        axis_offsets = ([i * address.get_coefficient(axis) for i in range(size)] for axis, size in row_sizes.items())
        return [sum(offsets) for offsets in product(*axis_offsets)]

    @contextmanager
    def _loop_over_chunk(self, ranges: Ranges, bounds: Sequence[Bound], inner_step: int = 1) -> Iterator[str]:
        """Open loops over the points of a chunk that satisfy `bounds`, and yield their row in the packed panel."""
        row = "0"
        with ExitStack() as nest:
            if condition := self.format_bounds_check(bound for bound in bounds if not bound.index.axes & ranges.keys()):
                nest.enter_context(self.block(f"if ({condition})"))
            for i, (axis, (start, stop)) in enumerate(ranges.items()):
                inner_axes = set(self.reduction_axes[i + 1 :])
                resolved_bounds = [bound for bound in bounds if not bound.index.axes & inner_axes]
                clamped_range = self._declare_clamped_range(axis, start, stop, resolved_bounds)
                counter = nest.enter_context(self.loop(axis, *clamped_range, 1 if inner_axes else inner_step))
                row = f"({row} * {self.chunk_sizes[axis]} + {counter} - {start})"
            yield f"((uidx){row} / 2)" if self.terms_per_lane > 1 else row

    def _declare_clamped_range(self, axis: Axis, start: str, stop: str, bounds: Sequence[Bound]) -> tuple[str, str]:
        """Return the part of the range from `start` to `stop` in which `axis` satisfies `bounds`."""
        for index, size in bounds:
            stride = index.get_coefficient(axis)
            if stride < 0:  # the same bound, measured from its other end
                index, stride = index * -1 + (size - 1), -stride
            if stride:
                offset = self.declare("idx", self.format_index(index - Index.of(axis) * stride))
                start = f"MAX({start}, (MAX(-{offset}, 0) + {stride - 1}) / {stride})"
                stop = f"MIN({stop}, (MAX({size} - {offset}, 0) + {stride - 1}) / {stride})"
        return self.declare("idx", start), self.declare("idx", stop)

    def _create_reader(self, operand: Expr) -> Reader:
        """Declare a pointer to the current element of `operand`, and return a reader relative to it."""
        pointer = self.create_name("p")
        dtype = operand.data.tensor.dtype
        self.add_line(f"{get_pointer_type(dtype, writes=False)}{pointer} = {self.format_pointer(operand)};")
        return lambda lanes, offset: format_read(lanes, f"{pointer} + {offset}", dtype)

    def _format_row_vector(self, operand: Expr, read: Reader, offset: int, vector_index: int) -> str:
        """Return one vector of the tile row at `offset`. Excess lanes are undefined, but never from another slice."""
        axis, width = self.tiling.vector, self.tiling.width
        stride = get_address(operand).get_coefficient(axis)
        columns = range(vector_index * width, (vector_index + 1) * width)
        elements = (read(1, f"{offset} + {self._clamp_column(column)} * {stride}") for column in columns)
        if stride != 1:
            return join_lanes(width, elements)
        vector = read(width, offset + columns.start)
        may_overrun = axis.size % width and vector_index == self.tiling.vector_count - 1
        if may_overrun and operand.axes & set(self.op.bound_axes):
            is_in_bounds = f"{self.format_index(Index.of(axis))} + {self.tiling.columns} <= {axis.size}"
            return f"({is_in_bounds} ? {vector} : {join_lanes(width, elements)})"
        return vector

    def _clamp_column(self, column: int | str) -> str:
        """Return `column`, which is relative to the tile, clamped to the end of the vectorized axis."""
        axis = self.tiling.vector
        if axis.size % self.tiling.width == 0:
            return f"({column})"
        return f"MIN({column}, {axis.size - 1} - {self.format_index(Index.of(axis))})"

    def _emit_packing(self, ranges: Ranges) -> None:
        """Copy a chunk of `b` to `panel`, with an in-register transpose if it is contiguous along the reduction."""
        b, width, vector_count = self.tiling.b, self.tiling.width, self.tiling.vector_count
        column_stride = get_address(b).get_coefficient(self.tiling.vector)
        term_stride = get_address(b).get_coefficient(self.reduction_axes[-1])
        transposes = column_stride != 1 and term_stride == 1 and width > 1
        with self._loop_over_chunk(ranges, get_bounds(b), width if transposes else self.terms_per_lane) as row:
            read = self._create_reader(b)
            if transposes:
                with self.loop(None, 0, vector_count) as vector_index:
                    columns = (self._clamp_column(f"{vector_index} * {width} + {lane}") for lane in range(width))
                    terms = self.transpose_vectors([read(width, f"{column} * {column_stride}") for column in columns])
                    for i, vector in enumerate(self._pack_pairs(terms)):  # rows past the chunk's end are never read
                        self.add_line(f"panel[({row} + {i}) * {vector_count} + {vector_index}] = {vector};")
            else:
                for j in range(vector_count):
                    terms = [self._format_row_vector(b, read, i * term_stride, j) for i in range(self.terms_per_lane)]
                    (vector,) = self._pack_pairs(terms)
                    self.add_line(f"panel[{row} * {vector_count} + {j}] = {vector};")

    def _pack_pairs(self, terms: Sequence[str]) -> Sequence[str]:
        """Pack each two of `terms` into one vector of bfloat16 pairs, if the tiling multiplies pairs."""
        if self.terms_per_lane == 1:
            return terms
        pairs = zip(terms[::2], terms[1::2], strict=True)
        return [f"as_float16(as_uint16({low}) >> 16 | as_uint16({high}))" for low, high in pairs]

    def _emit_microkernel(self, ranges: Ranges, prefetch: Prefetcher) -> list[str]:
        """Sum one tile over one chunk in registers, and return the accumulators in row-major order."""
        a, b, vector_count = self.tiling.a, self.tiling.b, self.tiling.vector_count
        accumulators = [self.declare(self.vector_type, "0.0f") for _ in range(self.tiling.height * vector_count)]
        with self._loop_over_chunk(ranges, get_bounds(a) + get_bounds(b), self.terms_per_lane) as row:
            prefetch(row)
            if self.packs_panel:
                b_vectors = [f"panel[{row} * {vector_count} + {j}]" for j in range(vector_count)]
            else:
                read_b = self._create_reader(b)
                b_vectors = [self._format_row_vector(b, read_b, 0, j) for j in range(vector_count)]
            b_vectors = [self.declare(self.vector_type, vector) for vector in b_vectors]
            read_a = self._create_reader(a)
            is_a_vectorized = get_address(a).get_coefficient(self.tiling.vector) != 0
            row_offsets = self._list_row_offsets(get_address(a))
            for (i, offset), (j, b_vector) in product(enumerate(row_offsets), enumerate(b_vectors)):
                accumulator = accumulators[i * vector_count + j]
                if self.terms_per_lane > 1:
                    a_pair = f"(uint16)(*(global const loose_pair *)({self.format_pointer(a)} + {offset}))"
                    self.add_line(f"{accumulator} = add_pairs({accumulator}, {a_pair}, as_uint16({b_vector}));")
                else:
                    a_value = self._format_row_vector(a, read_a, offset, j) if is_a_vectorized else read_a(1, offset)
                    self.add_line(f"{accumulator} += {a_value} * {b_vector};")
        return accumulators

    def _emit_epilogue(self, sums: str, starts: Mapping[Axis, TileStart]) -> None:
        """Compute and store the op's values from the tile's `sums`."""
        tiling = self.tiling
        sizes = tiling.row_sizes | {tiling.vector: tiling.columns}
        flat_index = ravel_index([Index.of(axis) for axis in sizes], list(sizes.values()))
        origin = " + ".join(f"{starts[axis].computed} * {flat_index.get_coefficient(axis)}" for axis in sizes)
        is_small = tiling.depth <= MAX_UNROLLED_DEPTH and len(self.op.nodes) <= MAX_UNROLLED_NODES
        is_unrolled = is_small and tiling.vector.size % tiling.width == 0

        def emit_body() -> None:
            for axis, start in starts.items():
                if is_unrolled and start.stored != start.computed:
                    self.add_line(f"if ({self.format_index(Index.of(axis))} < {start.stored}) continue;")
            scope = self.scopes[-1]
            vector_index = f"(uidx)({self.format_index(flat_index)} - ({origin})) / {tiling.width}"
            total = self.declare(self.vector_type, f"{sums}[{vector_index}]")
            scope.values[tiling.dot] = select_lanes(total, tiling.width, 0, next_power_of_two(scope.lanes))
            self.emit_stores()

        ranges = {
            axis: (start.computed if is_unrolled else start.stored, f"{start.computed} + {sizes[axis]}")
            for axis, start in starts.items()
        }
        if sum(node.op == "constant" for node in self.op.nodes) > MAX_EPILOGUE_CONSTANTS:
            self.add_line("free_registers();")
        self.unroll_loops = is_unrolled
        self.emit_loop_nest(ranges, emit_body)
        self.unroll_loops = False
