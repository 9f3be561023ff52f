"""Describes one way to tile a matmul on a GPU, and estimates its registers, local memory and time.

A work-group computes one tile of the output. It walks the reduction (K) one panel at a time, and keeps a ring of
buffers in local memory, each of which holds one panel of both operands.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from leafsolve.compiler.gpu.work_group import MAX_VECTOR_WIDTH, GpuProperties
from leafsolve.compiler.layout import ceil_div, next_power_of_two

Arithmetic = Literal["float32", "tf32", "bfloat16"]  # the last two run on tensor cores

WARP_SIZE = 32
FRAGMENT_SIZE = 16  # the rows of a tensor-core fragment
FRAGMENT_BYTES = 32  # its depth along K
CHUNK_BYTES = 16  # the widest load
STAGING_PADDING = 8  # floats after each row of staged accumulators, which avoid bank conflicts
MIN_STAGING_FLOATS = 4608  # of local memory that the epilogue may use, even if the panels need less
RESERVED_REGISTERS = 48  # for addresses, loop counters and the compiler's temporaries
MAX_EPILOGUE_BATCH = 4
MAX_UNROLLED_TERMS = 16
MAX_UNROLLED_READS = 128  # floats. AMD's compiler hoists all local reads of an unrolled loop, even if that spills

# The cost model counts the cycles of a multiprocessor with 128 lanes. Its coefficients are a least-squares fit to the
# times of sampled schedules on an H100.
LAUNCH_CYCLES = 5000
MULTIPROCESSOR_LANES = 128
MULTIPROCESSOR_REGISTERS = 2**16
MULTIPROCESSOR_LOCAL_FLOATS = 54 * 1024
USED_REGISTER_FRACTION = 0.8  # of `MatmulSchedule.registers`, which is an upper bound
MMA_CYCLES = {"bfloat16": 5.6, "tf32": 6.6}
FRAGMENT_CYCLES = {"bfloat16": (1.5, 1.5), "tf32": (7.0, 3.0)}  # to load one, indexed by `is_k_major`
LOCAL_READ_CYCLES = 0.5  # for each float
COPY_CYCLES, BOUND_CYCLES, REGISTER_COPY_CYCLES = 13, 3.7, 6  # for each vector, and its bounds and words
SEGMENT_CYCLES, BYTES_PER_CYCLE = 1.1, 180  # of global memory: for each contiguous run, and its length
LOOP_CYCLES, BARRIER_CYCLES, MEMORY_LATENCY_CYCLES = 33, 50, 480
WAVE_CYCLES, ADDRESS_SETUP_CYCLES, EPILOGUE_CYCLES = 1000, 38, 4
SPLIT_CYCLES, SPLIT_FLOATS_PER_CYCLE = 7000, 3  # of the op that adds the parts of split-K


class Tile(NamedTuple):
    """The division of an output tile among the threads of a work-group. Pairs are (rows, columns)."""

    threads: tuple[int, int]
    block: tuple[int, int]  # the accumulators of one thread
    group_size: int
    slice_count: int = 1  # copies of the thread grid, each of which multiplies a different part of every panel

    @property
    def size(self) -> tuple[int, int]:
        return self.threads[0] * self.block[0], self.threads[1] * self.block[1]


class OperandAccess(NamedTuple):
    """How an operand is read from global memory."""

    width: int  # the elements of one load
    is_k_major: bool  # whether it is contiguous along the innermost reduction axis
    is_async: bool  # whether it is copied to local memory directly, and not through registers
    bound_count: int


class Panel(NamedTuple):
    """The box of reduction indices that one step of the main loop multiplies."""

    sizes: tuple[int, ...]  # along each reduction axis
    step_counts: tuple[int, ...]
    accesses: tuple[OperandAccess, OperandAccess]


class LocalLayout(NamedTuple):
    """An operand's panel in local memory. If `is_k_major` a row runs along K, and otherwise along the tile."""

    is_k_major: bool
    row_count: int
    row_bytes: int

    @property
    def byte_count(self) -> int:
        return self.row_count * self.row_bytes


class MatmulShape(NamedTuple):
    """The properties of a matmul that its schedule depends on, apart from the operands' layouts."""

    arithmetic: Arithmetic
    size: tuple[int, int]  # rows and columns
    term_count: int
    batch_size: int
    instance_count: int  # the points of the op's bound axes, each of which runs the whole matmul
    epilogue_load_count: int

    @property
    def uses_tensor_cores(self) -> bool:
        return self.arithmetic != "float32"

    @property
    def element_bytes(self) -> int:
        """The size of an operand element in local memory."""
        return 2 if self.arithmetic == "bfloat16" else 4

    @property
    def output_size(self) -> int:
        return self.batch_size * self.size[0] * self.size[1]

    def get_depth(self, term_count: int) -> int:
        """Return the depth of a panel of `term_count` terms in local memory, including any zero padding."""
        if self.uses_tensor_cores:
            return max(next_power_of_two(term_count), FRAGMENT_BYTES // self.element_bytes)
        return term_count


@dataclass(frozen=True, eq=False)
class MatmulSchedule:
    """The choices from which a matmul's code is generated. It refers to no op, so matmuls of one shape share it."""

    shape: MatmulShape
    tile: Tile
    panel: Panel
    buffer_count: int
    split_count: int = 1  # the number of split-K parts, which a separate op adds up
    tiling: tuple[str, int] | None = None  # the key in `GpuProperties.tilings`, and the number of candidates

    @property
    def group_counts(self) -> list[int]:
        """The number of work-groups along the batch, the rows and the columns."""
        return [self.shape.batch_size, *map(ceil_div, self.shape.size, self.tile.size)]

    @property
    def term_count(self) -> int:
        return math.prod(self.panel.sizes)

    @property
    def depth(self) -> int:
        return self.shape.get_depth(self.term_count)

    @property
    def step_count(self) -> int:
        return math.prod(self.panel.step_counts)

    @property
    def is_async(self) -> bool:
        return any(access.is_async for access in self.panel.accesses)

    @property
    def prefetch_distance(self) -> int:
        """How many panels ahead of the multiplication the copies run."""
        return max(self.buffer_count - 1, 1)

    @cached_property
    def layouts(self) -> list[LocalLayout]:
        return list(map(self._choose_layout, self.panel.accesses, self.tile.size))

    def _choose_layout(self, access: OperandAccess, size: int) -> LocalLayout:
        """Tensor cores read a swizzled copy of the global layout. Other layouts are padded against bank conflicts."""
        if self.shape.uses_tensor_cores:
            row_count, row_length = (size, self.depth) if access.is_k_major else (self.depth, size)
            return LocalLayout(access.is_k_major, row_count, row_length * self.shape.element_bytes)
        if access.is_k_major and access.is_async and access.width == MAX_VECTOR_WIDTH:
            odd_chunk_count = self.depth // MAX_VECTOR_WIDTH | 1
            return LocalLayout(True, size, odd_chunk_count * CHUNK_BYTES)
        return LocalLayout(False, self.depth, 4 * size + CHUNK_BYTES)

    @property
    def term_step(self) -> int:
        """The number of terms that a thread reads from local memory at once."""
        if self.shape.uses_tensor_cores:
            return FRAGMENT_BYTES // self.shape.element_bytes
        return MAX_VECTOR_WIDTH if any(layout.is_k_major for layout in self.layouts) else 1

    @property
    def unroll_count(self) -> int:
        """By how much the loop over a panel is unrolled. Short code compiles faster and stays in the cache."""
        iteration_count = self.depth // self.tile.slice_count // self.term_step
        if self.shape.uses_tensor_cores:
            return iteration_count
        max_terms = MAX_UNROLLED_TERMS if self.is_async else MAX_UNROLLED_READS // sum(self.tile.block)
        return ceil_div(iteration_count, ceil_div(iteration_count * self.term_step, max_terms))

    @cached_property
    def buffer_bytes(self) -> int:
        return sum(layout.byte_count for layout in self.layouts)

    @property
    def ring_floats(self) -> int:
        return self.buffer_count * self.buffer_bytes // 4

    def get_staging_floats(self, block_rows: int) -> int:
        """Return the local memory that holds `block_rows` rows of every thread's accumulators."""
        tile = self.tile
        return tile.slice_count * block_rows * tile.threads[0] * (tile.size[1] + STAGING_PADDING)

    def choose_staged_rows(self, gpu: GpuProperties) -> int:
        """Return how many rows of each thread's accumulators one pass of the epilogue takes."""
        max_floats = max(self.ring_floats, min(MIN_STAGING_FLOATS, gpu.local_floats))
        block_rows = self.tile.block[0]
        while block_rows > 1 and self.get_staging_floats(block_rows) > max_floats:
            block_rows //= 2
        return block_rows

    def get_local_floats(self, gpu: GpuProperties) -> int:
        return max(self.ring_floats, self.get_staging_floats(self.choose_staged_rows(gpu)))

    def choose_epilogue_batch(self, gpu: GpuProperties) -> int:
        """Return the number of output vectors whose loads a thread issues together, which overlaps their latency."""
        free_registers = gpu.registers - RESERVED_REGISTERS - math.prod(self.tile.block)
        vector_registers = MAX_VECTOR_WIDTH * (self.shape.epilogue_load_count + 3)
        return next_power_of_two(min(max(free_registers // vector_registers, 1), MAX_EPILOGUE_BATCH) + 1) // 2

    @cached_property
    def _copies(self) -> list[tuple[int, int, int]]:
        """For each operand: the vectors that a thread copies in a step, and the registers and bounds of each."""
        copies = []
        for access, size in zip(self.panel.accesses, self.tile.size, strict=True):
            vector_count = ceil_div(size * self.term_count // access.width, self.tile.group_size)
            word_count = 0 if access.is_async else ceil_div(access.width * self.shape.element_bytes, 4)
            copies.append((vector_count, word_count, access.bound_count))
        return copies

    @cached_property
    def registers(self) -> int:
        """An upper estimate of the registers that a thread needs."""
        operand_registers = sum(self.tile.block) * (3 if self.term_step == MAX_VECTOR_WIDTH else 2)
        copy_registers = sum(vectors * (1 + words + bounds) for vectors, words, bounds in self._copies)
        return math.prod(self.tile.block) + operand_registers + copy_registers + RESERVED_REGISTERS

    def fits(self, gpu: GpuProperties) -> bool:
        """Return whether the schedule is valid, and `gpu` has enough registers and local memory for it."""
        slices_divide_panel = self.depth % (self.tile.slice_count * self.term_step) == 0
        can_prefetch = self.buffer_count > 1 or self.step_count == 1 or not self.is_async
        has_resources = self.registers <= gpu.registers and self.get_local_floats(gpu) <= gpu.local_floats
        return slices_divide_panel and can_prefetch and has_resources

    @cached_property
    def _issue_cycles(self) -> float:
        """The cycles in which a work-group issues the instructions of one step."""
        (rows, columns), arithmetic = self.tile.block, self.shape.arithmetic
        if self.shape.uses_tensor_cores:
            row_load, column_load = (FRAGMENT_CYCLES[arithmetic][layout.is_k_major] for layout in self.layouts)
            fragment_cycles = rows / 2 * row_load + columns / 4 * column_load
            term_cycles = (rows * columns / 4 * MMA_CYCLES[arithmetic] + fragment_cycles) / self.term_step
        else:
            term_cycles = rows * columns + (rows + columns) * LOCAL_READ_CYCLES
        copy_cycles = sum(
            vectors * (COPY_CYCLES + words * REGISTER_COPY_CYCLES + bounds * BOUND_CYCLES)
            for vectors, words, bounds in self._copies
        )
        warp_cycles = self.depth / self.tile.slice_count * term_cycles + copy_cycles + LOOP_CYCLES
        return warp_cycles * self.tile.group_size / MULTIPROCESSOR_LANES

    @cached_property
    def _memory_cycles(self) -> float:
        """The cycles in which global memory delivers the panels of one step."""
        cycles = 0.0
        for access, size in zip(self.panel.accesses, self.tile.size, strict=True):
            run_length = self.panel.sizes[-1] if access.is_k_major else size
            cycles += (
                size * self.term_count * (SEGMENT_CYCLES / run_length + self.shape.element_bytes / BYTES_PER_CYCLE)
            )
        return cycles

    @cached_property
    def _fixed_cycles(self) -> float:
        """The cycles of a work-group outside the main loop."""
        setup_cycles = ADDRESS_SETUP_CYCLES * sum(vectors for vectors, _, _ in self._copies)
        warp_cycles = setup_cycles + EPILOGUE_CYCLES * math.prod(self.tile.block)
        return warp_cycles * self.tile.group_size / MULTIPROCESSOR_LANES

    @cached_property
    def _max_resident_groups(self) -> int:
        register_limit = MULTIPROCESSOR_REGISTERS / (self.tile.group_size * self.registers * USED_REGISTER_FRACTION)
        local_limit = MULTIPROCESSOR_LOCAL_FLOATS / max(self.ring_floats, MIN_STAGING_FLOATS)
        return max(int(min(register_limit, local_limit)), 1)

    def estimate_cycles(self, gpu: GpuProperties, split_count: int | None = None) -> float:
        """Estimate the run time on `gpu`, with `split_count` in place of the schedule's if it is given."""
        split_count = split_count or self.split_count
        multiprocessors = count_multiprocessors(gpu)
        group_count = ceil_div(math.prod(self.group_counts) * self.shape.instance_count * split_count, multiprocessors)
        wave_count = ceil_div(group_count, self._max_resident_groups)
        latency = _smooth_max(self._issue_cycles + BARRIER_CYCLES, MEMORY_LATENCY_CYCLES / self.prefetch_distance)
        step = _smooth_max(group_count * self._issue_cycles, group_count * self._memory_cycles, wave_count * latency)
        cycles = ceil_div(self.step_count, split_count) * step
        cycles += group_count * self._fixed_cycles + wave_count * WAVE_CYCLES
        if split_count > 1:
            cycles += SPLIT_CYCLES + split_count * self.shape.output_size / multiprocessors / SPLIT_FLOATS_PER_CYCLE
        return cycles


def count_multiprocessors(gpu: GpuProperties) -> int:
    """Return the size of `gpu` in the cost model's multiprocessors."""
    return ceil_div(gpu.cores * gpu.lanes, MULTIPROCESSOR_LANES)


def _smooth_max(*cycles: float) -> float:
    """Return the time of activities that overlap, though not perfectly."""
    return math.cbrt(sum(value**3 for value in cycles))
