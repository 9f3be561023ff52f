"""Lists the schedules of a matmul that fit a GPU, and ranks them by estimated time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

from leafsolve.compiler.gpu.matmul_analysis import find_matmul, list_panels
from leafsolve.compiler.gpu.matmul_tiling import (
    WARP_SIZE,
    MatmulSchedule,
    MatmulShape,
    Panel,
    Tile,
    count_multiprocessors,
)
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.reductions import MAX_SPLIT_LENGTH, MIN_SPLIT_LENGTH
from leafsolve.ops import Map

FMA_BLOCKS = ((8, 8), (8, 4), (4, 8), (4, 4))
TENSOR_CORE_BLOCKS = ((8, 16), (8, 8), (4, 16), (4, 8), (8, 4), (4, 4), (2, 8), (2, 4))
SLICE_COUNTS = (1, 2, 4)
SPLIT_COUNTS = sorted(factor * 2**exponent for factor in (2, 3) for exponent in range(11))
MAX_SPLIT_PADDING = 1.1
MAX_SPLIT_GROUPS = 8  # for each multiprocessor. More parts would not improve occupancy
LARGE_GROUP_SIZE = 256
MIN_LARGE_GROUP_WORK = 2**30  # multiply-adds. Smaller matmuls keep the default size, so they can share a launch
MAX_BUFFER_COUNT = 4
MAX_CANDIDATES = 4


def choose_schedule(
    op: Map, gpu: GpuProperties, may_split: bool = False, single_group: bool = False
) -> MatmulSchedule | None:
    """Return the schedule with the lowest estimated time, or None if tiling does not apply.

    Args:
        op: A lowered op.
        gpu: The device.
        may_split: Whether the schedule may ask for split-K.
        single_group: Whether one work-group of the default size must compute the whole output.
    """
    matmul = find_matmul(op, gpu)
    if matmul is None:
        return None
    split_counts = _list_split_counts([axis.size for axis in matmul.dot.data]) if may_split else (1,)
    return next(iter(_rank_candidates(matmul.shape, list_panels(matmul, gpu), gpu, single_group, split_counts)), None)


def choose_tuned_schedule(op: Map, gpu: GpuProperties, single_group: bool = False) -> MatmulSchedule | None:
    """Return the candidate schedule that `gpu.tilings` selects, which by default is that of `choose_schedule`."""
    matmul = find_matmul(op, gpu)
    if matmul is None:
        return None
    candidates = _rank_candidates(matmul.shape, list_panels(matmul, gpu), gpu, single_group, (1,))
    if not candidates:
        return None
    key = matmul.format_key() + " single-group" * single_group
    index = dict(gpu.tilings).get(key, 0)
    return replace(candidates[index if index < len(candidates) else 0], tiling=(key, len(candidates)))


@lru_cache(maxsize=1024)
def _rank_candidates(
    shape: MatmulShape, panels: tuple[Panel, ...], gpu: GpuProperties, single_group: bool, split_counts: tuple[int, ...]
) -> list[MatmulSchedule]:
    """Return the best schedule, followed by the best that can replace it."""
    max_groups = MAX_SPLIT_GROUPS * count_multiprocessors(gpu)
    options = [
        (schedule, count)
        for schedule in list_schedules(shape, panels, gpu, single_group)
        for count in split_counts
        if count == split_counts[0] or count * math.prod(schedule.group_counts) <= max_groups
    ]
    ranked = sorted(options, key=lambda option: option[0].estimate_cycles(gpu, option[1]))
    if not ranked:
        return []
    best, best_split_count = ranked[0]
    candidates = [schedule for schedule, count in ranked if count == best_split_count and _can_replace(schedule, best)]
    return [replace(schedule, split_count=best_split_count) for schedule in candidates[:MAX_CANDIDATES]]


def _can_replace(schedule: MatmulSchedule, other: MatmulSchedule) -> bool:
    """Return whether both give the same bits, since their sums have the same order, and the same launches."""
    has_same_sums = schedule.panel == other.panel and schedule.tile.slice_count == other.tile.slice_count
    return has_same_sums and schedule.tile.group_size == other.tile.group_size


def list_schedules(
    shape: MatmulShape, panels: Sequence[Panel], gpu: GpuProperties, single_group: bool = False
) -> list[MatmulSchedule]:
    """Return the schedules that fit `gpu`, without split-K."""
    tiles = [tile for tile in _list_tiles(shape, gpu) if not single_group or _covers_output(tile, shape, gpu)]
    schedules = (_add_buffers(MatmulSchedule(shape, tile, panel, 1), gpu) for panel, tile in product(panels, tiles))
    return [schedule for schedule in schedules if schedule.fits(gpu)]


def _covers_output(tile: Tile, shape: MatmulShape, gpu: GpuProperties) -> bool:
    is_large_enough = tile.size[0] >= shape.size[0] and tile.size[1] >= shape.size[1]
    return is_large_enough and shape.batch_size == 1 and tile.group_size == gpu.group_size


def _list_split_counts(axis_sizes: Sequence[int]) -> tuple[int, ...]:
    """Return the counts into which `split_into_parts` divides the outermost axis that is long enough almost evenly."""
    term_count = math.prod(axis_sizes)
    max_count = min(term_count // MIN_SPLIT_LENGTH, max(axis_sizes))
    counts = {1}
    for requested in (count for count in SPLIT_COUNTS if count <= max_count):
        axis_size = next(size for size in axis_sizes if size >= requested)
        part_length = ceil_div(axis_size, requested)
        count = ceil_div(axis_size, part_length)
        if count * part_length <= MAX_SPLIT_PADDING * axis_size:
            counts.add(count)
    return tuple(count for count in sorted(counts) if term_count <= count * MAX_SPLIT_LENGTH) or (max(counts),)


def _list_tiles(shape: MatmulShape, gpu: GpuProperties) -> Iterator[Tile]:
    if shape.uses_tensor_cores:
        yield from _list_tensor_core_tiles(gpu.group_size)
    else:
        yield from _list_fma_tiles(shape.size, gpu.group_size)
    if shape.output_size * shape.term_count >= MIN_LARGE_GROUP_WORK and gpu.max_group_size >= LARGE_GROUP_SIZE:
        yield Tile((16, 16), (8, 8), LARGE_GROUP_SIZE)


def _list_fma_tiles(size: tuple[int, int], group_size: int) -> Iterator[Tile]:
    """Include the thread grids that cover all of one side, or half of it, with no idle column or row."""
    for block, slice_count in product(FMA_BLOCKS, SLICE_COUNTS):
        thread_count = group_size // slice_count
        rows, columns = map(ceil_div, size, block)
        widths = {4, 8, 16, columns, ceil_div(columns, 2), thread_count // rows, thread_count // ceil_div(rows, 2)}
        for width in sorted({min(max(width, 1), columns, thread_count) for width in widths} - {0}):
            yield Tile((min(thread_count // width, rows), width), block, group_size, slice_count)


def _list_tensor_core_tiles(group_size: int) -> Iterator[Tile]:
    """A warp holds its accumulators as 8 rows of 4 threads."""
    for block, slice_count, warp_columns in product(TENSOR_CORE_BLOCKS, SLICE_COUNTS, (1, 2, 4)):
        if warp_rows := group_size // WARP_SIZE // slice_count // warp_columns:
            yield Tile((8 * warp_rows, 4 * warp_columns), block, group_size, slice_count)


def _add_buffers(schedule: MatmulSchedule, gpu: GpuProperties) -> MatmulSchedule:
    """Return `schedule` with as many buffers as are useful and fit. Copies through registers need at most two."""
    max_count = MAX_BUFFER_COUNT if all(access.is_async for access in schedule.panel.accesses) else 2
    count = min(max_count, schedule.step_count, 4 * gpu.local_floats // schedule.buffer_bytes)
    return replace(schedule, buffer_count=count) if count > 1 else schedule
