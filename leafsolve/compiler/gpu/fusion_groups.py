"""Joins consecutive ops into fusion groups, which one launch runs with a barrier between the ops.

A work-group can only wait for its own threads. So a fusion group is partitioned along an axis that none of its ops
reads across, such as the rows of a softmax or the channels of a batch norm, or else it is small enough for one
work-group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from leafsolve.compiler.fusion import AccessSet, DependencyTracker
from leafsolve.compiler.gpu.matmul_schedule import choose_schedule
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.lowering import lower_op
from leafsolve.ops import Index, Map, Op, Tensor, axis
from leafsolve.ops.index import Axis, collect_axes, count_points
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import get_stride

MAX_THREAD_WORK = 16  # elements of one op for each thread, while compute units are idle
MAX_SINGLE_GROUP_PENALTY = 2500  # cycles by which a matmul may slow down in one work-group, to save a launch
MAX_OPS = 24
MAX_PARTITIONS = 8  # the alternatives that are tracked for a growing fusion group


class FusionGroup(NamedTuple):
    """Ops that one work-group runs in order, for each point of their bound axes."""

    ops: list[Map]


@dataclass(frozen=True)
class _Partition:
    """One way to divide some ops among work-groups: along one axis of `size` in each op, or not at all."""

    size: int
    axes: tuple[Axis | None, ...]
    dimensions: dict[Tensor, set[int]]  # of each tensor, those that only these axes index
    granularity: int  # the smallest slice that keeps the vectors of the largest op whole
    work: int  # of the largest op

    def combine_with(self, other: "_Partition", shared: set[Tensor]) -> "_Partition | None":
        """Return the partition of both lists of ops, or None unless they divide the `shared` tensors alike."""
        dimensions = self.dimensions | {
            tensor: indexed & self.dimensions.get(tensor, indexed) for tensor, indexed in other.dimensions.items()
        }
        is_consistent = all(
            tensor in self.dimensions and tensor in other.dimensions and dimensions[tensor] for tensor in shared
        )
        if self.size != other.size or not (is_consistent or self.size == 1):
            return None
        work, granularity = max((self.work, self.granularity), (other.work, other.granularity))
        return _Partition(self.size, self.axes + other.axes, dimensions, granularity, work)

    def is_efficient(self, gpu: GpuProperties) -> bool:
        """Return whether it fills `gpu`, or leaves each thread little work."""
        group_count = self.size // self.granularity
        if self.granularity == 1 and group_count >= 2 * gpu.cores:
            return True
        thread_work = MAX_THREAD_WORK * (2 if 2 * group_count >= gpu.cores else 1)
        return self.work <= thread_work * gpu.group_size * group_count


def _list_partitions(op: Map, gpu: GpuProperties) -> Iterator[_Partition]:
    if op.has_contraction and (schedule := choose_schedule(lowered := lower_op(op), gpu)):
        single = choose_schedule(lowered, gpu, single_group=True)
        if single and single.estimate_cycles(gpu) < schedule.estimate_cycles(gpu) + MAX_SINGLE_GROUP_PENALTY:
            yield _Partition(1, (None,), {}, 1, 0)
        return
    if op.ordered_axes:
        return
    yield _Partition(1, (None,), {}, 1, op.work_estimate)
    accesses = (*op.targets, *op.loads)
    max_points = max(count_points(access.axes) for access in accesses)
    largest_accesses = [access for access in accesses if count_points(access.axes) == max_points]
    for loop_axis in op.axes:
        axis_key = Index.of(loop_axis).key
        dimensions: dict[Tensor, set[int]] = {}
        for access in accesses:
            indexed = {dimension for dimension, index in enumerate(access.indices) if index.key == axis_key}
            dimensions[access.data.tensor] = indexed & dimensions.get(access.data.tensor, indexed)
        granularity = 1
        if any(get_stride(access, loop_axis) == 1 and len(access.axes) > 1 for access in largest_accesses):
            granularity = next((width for width in (4, 2) if loop_axis.size % width == 0), loop_axis.size)
        yield _Partition(loop_axis.size, (loop_axis,), dimensions, granularity, op.work_estimate)


class _GroupBuilder:
    """A growing fusion group, with the partitions that are still possible."""

    def __init__(self, op: Map, partitions: list[_Partition]) -> None:
        self.ops = [op]
        self.partitions = partitions
        self.accesses = AccessSet.from_tensors(op.inputs, op.outputs)

    def try_add(self, op: Map, partitions: list[_Partition], gpu: GpuProperties) -> bool:
        """Add `op` if one of its `partitions` agrees with the group's, and return whether it did."""
        op_accesses = AccessSet.from_tensors(op.inputs, op.outputs)
        shared = self.accesses.get_conflicts(op_accesses)
        accesses = self.accesses | op_accesses
        combined = (old.combine_with(new, shared) for old in self.partitions for new in partitions)
        efficient = [partition for partition in combined if partition and partition.is_efficient(gpu)]
        if not efficient or len(self.ops) == MAX_OPS or 3 * len(accesses.reads | accesses.writes) > gpu.max_arguments:
            return False
        self.ops.append(op)
        self.partitions = efficient[:MAX_PARTITIONS]
        self.accesses = accesses
        return True

    def build(self, gpu: GpuProperties) -> Map | FusionGroup:
        """Return the ops, sliced along the finest partition so that each thread has at least two elements."""
        if len(self.ops) == 1:
            return self.ops[0]
        partition = max(self.partitions, key=lambda partition: partition.size // partition.granularity)
        size, granularity = partition.size, partition.granularity
        divisors = (length for length in range(granularity, size, granularity) if size % length == 0)
        slice_length = next((length for length in divisors if partition.work * length >= 2 * gpu.group_size * size), 0)
        if not slice_length:
            return FusionGroup(self.ops)
        slice_index, offset = axis(size // slice_length), axis(slice_length)

        def slice_op(op: Map, sliced_axis: Axis) -> Map:
            axis_map = {sliced_axis: slice_index * slice_length + offset}
            return replace(
                op.transform_exprs(partial(rewrite_exprs, axis_map=axis_map)),
                axes=collect_axes(offset if other is sliced_axis else Index.of(other) for other in op.axes),
                bound_axes=collect_axes([slice_index]),
                convolution=None,
            )

        pairs = zip(self.ops, partition.axes, strict=True)
        return FusionGroup([slice_op(op, sliced_axis) for op, sliced_axis in pairs if sliced_axis])


def build_fusion_groups(steps: Sequence[Op | FusionGroup], gpu: GpuProperties) -> list[Op | FusionGroup]:
    """Add each op to the group of its last dependency, or else to the latest group, if either can take it."""
    grouped: list[Op | FusionGroup | _GroupBuilder] = []
    tracker = DependencyTracker()

    def add_op(op: Map, dependency_index: int) -> int:
        """Return the index in `grouped` at which `op` now is."""
        partitions = [partition for partition in _list_partitions(op, gpu) if partition.is_efficient(gpu)]
        for index in dict.fromkeys((dependency_index, len(grouped) - 1)) if partitions else ():
            builder = grouped[index] if index >= 0 else None
            if isinstance(builder, _GroupBuilder) and builder.try_add(op, partitions, gpu):
                return index
        grouped.append(_GroupBuilder(op, partitions) if partitions else op)
        return len(grouped) - 1

    for step in steps:
        ops = step.ops if isinstance(step, FusionGroup) else [step]
        accesses = AccessSet.from_tensors([x for op in ops for x in op.inputs], [y for op in ops for y in op.outputs])
        if isinstance(step, Map):
            tracker.record_step(accesses, add_op(step, tracker.find_last_dependency(accesses)))
        else:
            tracker.record_step(accesses, len(grouped))
            grouped.append(step)
    return [step.build(gpu) if isinstance(step, _GroupBuilder) else step for step in grouped]
