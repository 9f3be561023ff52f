"""Builds fusion groups: sequences of ops that treat samples independently, and run on one batch slice at a time.

A core runs the whole group on a slice while it is in cache, tensors that only the group uses hold one slice, and one
launch serves many ops. A reduction over the batch is accumulated per core, and combined after the group.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from leafsolve.compiler.cpu.properties import LAUNCH_CYCLES, MAX_IDLE_FRACTION, CpuProperties, get_idle_fraction
from leafsolve.compiler.fusion import AccessSet
from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.reductions import is_splittable, split_reduction
from leafsolve.ops import Expr, Index, Loop, Map, Op, Phases, Tensor, axis, where
from leafsolve.ops.expr import REDUCTION_OPERATORS, apply_function
from leafsolve.ops.graph import IterationSpace, flatten_loops
from leafsolve.ops.index import Axis, collect_axes, replace_item
from leafsolve.ops.rewriting import rewrite_exprs

L3_CYCLES_PER_FLOAT = 1 / 8  # to load a float that misses the L2 cache
L3_CACHE_FLOATS = 2**18  # the part of the L3 cache that an op can rely on
L3_MISS_PENALTY = 3  # the extra cost of a float from main memory, in multiples of L3_CYCLES_PER_FLOAT
CALL_CYCLES = 200  # the overhead of one op on one slice
ARGUMENTS_PER_TENSOR = 1.5  # an allowance for offsets and scalars


@dataclass
class FusionGroup:
    """Ops that run in sequence on each slice. Each worker processes a range of consecutive slices."""

    ops: list[Map]
    worker_count: int
    slice_count: int
    shared_tensors: set[Tensor]  # all other tensors hold one slice, and are private to a worker
    iteration_space: IterationSpace | None = None  # if the ops are the body of a loop


class _Member:
    """An op of a fusion group, with the axis that indexes its samples."""

    def __init__(self, op: Map, batch_axis: Axis) -> None:
        self.op = op
        self.batch_axis = batch_axis
        self.reduces_batch = batch_axis not in op.axes
        accesses = (*op.targets, *op.loads)
        self.is_per_sample: dict[Tensor, bool] = {}  # whether each sample accesses only its own part of a tensor
        for access in accesses:
            tensor = access.data.tensor
            self.is_per_sample[tensor] = self.is_per_sample.get(tensor, True) and _find_batch_axis(access) is batch_axis
        # The working set of a slice is `sample_floats` for each of its samples, plus `shared_floats`.
        sizes = {access.data.tensor: _count_floats_per_iteration(access) for access in accesses}
        batched = {access.data.tensor for access in accesses if batch_axis in access.axes}
        self.sample_floats = sum(sizes[tensor] for tensor in batched if self.is_per_sample[tensor]) / batch_axis.size
        if self.reduces_batch:
            self.shared_floats = 2 * op.point_count * len(op.reductions)
        else:
            self.shared_floats = sum(sizes[tensor] for tensor in sizes.keys() - batched)

    def estimate_cycles(self, cpu: CpuProperties) -> float:
        return self.op.work_estimate * (1 if self.op.has_contraction else len(self.op.nodes)) / (2 * cpu.lanes)

    def is_slowed_by_slicing(self, sample_floats: float, cpu: CpuProperties) -> bool:
        """Return whether cache-sized slices of samples of `sample_floats` would reload the op's weights too often."""
        batch_size = self.batch_axis.size
        slice_count = min(batch_size, batch_size * 2 * sample_floats / cpu.cache_floats)
        return slice_count * self.shared_floats * L3_CYCLES_PER_FLOAT > self.estimate_cycles(cpu) + LAUNCH_CYCLES


def _count_floats_per_iteration(access: Expr) -> int:
    """Return the part of the tensor's size that one iteration of the enclosing loop uses."""
    size: int = access.data.tensor.size
    return size // math.prod(counter.size for index in access.indices for counter in index.loop_counters)


def _find_batch_axis(access: Expr) -> Axis | None:
    """Return the loop axis that indexes the tensor's whole batch dimension and no other, if there is one."""
    tensor = access.data.tensor
    if tensor.row_axis is None or tensor.base:
        return None
    other_indices = list(access.indices)
    index = other_indices.pop(tensor.row_axis)
    if index.is_full_range(tensor.shape[tensor.row_axis]) and index.axes.isdisjoint(collect_axes(other_indices)):
        return next(iter(index.axes), None)
    return None


def _create_member(op: Op, cpu: CpuProperties) -> _Member | None:
    """Return `op` as a member, or None if slicing it is impossible or expensive."""
    if not isinstance(op, Map):
        return None
    largest_first = sorted((*op.loads, *op.targets), key=lambda access: -access.data.tensor.size)
    batch_axis = next(filter(None, map(_find_batch_axis, largest_first)), None)
    if batch_axis is None or batch_axis in op.ordered_axes:
        return None
    if get_idle_fraction(batch_axis.size, cpu.cores) > MAX_IDLE_FRACTION:
        return None
    member = _Member(op, batch_axis)
    if member.reduces_batch:
        is_sliceable = is_splittable(op) and batch_axis in op.reductions[0].data
    else:
        writes_per_sample = all(member.is_per_sample[tensor] for tensor in op.outputs)
        is_sliceable = writes_per_sample and not any(batch_axis in node.data for node in op.reductions)
    fits_cache = member.shared_floats <= cpu.cache_floats * (2 if member.reduces_batch else 1)
    overhead_cycles = member.shared_floats * L3_CYCLES_PER_FLOAT * cpu.cores
    is_cheap = overhead_cycles <= 0.1 * member.estimate_cycles(cpu) + LAUNCH_CYCLES / 8
    return member if is_sliceable and fits_cache and is_cheap else None


@dataclass
class _GroupBuilder:
    """Collects the members of a group, and schedules the ops between them before or after it."""

    cpu: CpuProperties
    before: list[Op] = field(default_factory=list)
    members: list[_Member] = field(default_factory=list)
    after: list[Op | _Member] = field(default_factory=list)  # a member here is replaced by its combining op
    member_accesses: AccessSet = field(default_factory=AccessSet)
    after_accesses: AccessSet = field(default_factory=AccessSet)
    cross_sample_accesses: AccessSet = field(default_factory=AccessSet)  # of members, other than per sample

    def try_add_member(self, member: _Member) -> bool:
        """Add `member` and return True, unless it depends on other slices or would slow the group down."""
        op = member.op
        accesses = AccessSet.from_tensors(op.inputs, op.outputs)
        cross_sample_accesses = AccessSet.from_tensors(
            (tensor for tensor in op.inputs if not member.is_per_sample[tensor]),
            (tensor for tensor in op.outputs if not member.is_per_sample[tensor]),
        )
        if self.members and not self._is_compatible(member, accesses):
            return False
        if (
            accesses.conflicts_with(self.after_accesses)
            or accesses.conflicts_with(self.cross_sample_accesses)
            or cross_sample_accesses.conflicts_with(self.member_accesses)
        ):
            return False
        self.members.append(member)
        self.member_accesses |= accesses
        self.cross_sample_accesses |= cross_sample_accesses
        if member.reduces_batch:
            self.after.append(member)
            self.after_accesses |= cross_sample_accesses
        return True

    def _is_compatible(self, member: _Member, accesses: AccessSet) -> bool:
        """Return whether `member` suits the group's batch size, argument limit and slice size."""
        if member.batch_axis.size != self.members[0].batch_axis.size:
            return False
        combined = self.member_accesses | accesses
        if ARGUMENTS_PER_TENSOR * len(combined.reads | combined.writes) > self.cpu.max_arguments:
            return False
        members = [*self.members, member]
        max_floats = max(other.sample_floats for other in members)
        small_members = (other for other in members if other.sample_floats < max_floats / 8)
        return not any(other.is_slowed_by_slicing(max_floats, self.cpu) for other in small_members)

    def add_nonmember(self, op: Op) -> None:
        """Schedule `op` before the group if its dependencies allow, so that later ops can still become members."""
        accesses = AccessSet.from_tensors(op.inputs, op.outputs)
        is_dependent = accesses.conflicts_with(self.member_accesses) or accesses.conflicts_with(self.after_accesses)
        if is_dependent or (self.members and not isinstance(op, Map)):
            self.after.append(op)
            self.after_accesses |= accesses
        else:
            self.before.append(op)

    def build_steps(self, user_counts: Counter[Tensor]) -> Iterator[Op | FusionGroup]:
        """Yield the ops in order. The members form a group unless they are too few or too cheap."""
        yield from self.before
        if len(self.members) < 2 or _estimate_total_cycles(self.members, self.cpu) < LAUNCH_CYCLES:
            yield from (member.op for member in self.members)
            yield from (step for step in self.after if not isinstance(step, _Member))
            return
        group, combine_ops = _slice_members(self.members, user_counts, self.cpu)
        yield group
        yield from (combine_ops[step.op] if isinstance(step, _Member) else step for step in self.after)


def build_fusion_groups(phases: Phases, cpu: CpuProperties) -> list[list[Op | FusionGroup]]:
    """Return `phases` with sequences of sliceable ops, and sliceable loops, replaced by fusion groups."""
    user_counts = Counter(tensor for ops in phases for op in flatten_loops(ops) for tensor in {*op.inputs, *op.outputs})
    result: list[list[Op | FusionGroup]] = []
    for ops in phases:
        builders = [_GroupBuilder(cpu)]
        for op in ops:
            member = _create_member(op, cpu)
            if member is None:
                builders[-1].add_nonmember(op)
            elif not builders[-1].try_add_member(member):
                builders.append(_GroupBuilder(cpu))
                builders[-1].try_add_member(member)
        steps = (step for builder in builders for step in builder.build_steps(user_counts))
        result.append([_fuse_loop(step, user_counts, cpu) if isinstance(step, Loop) else step for step in steps])
    return result


def _fuse_loop(loop: Loop, user_counts: Counter[Tensor], cpu: CpuProperties) -> FusionGroup | Loop:
    """Return a group that runs all iterations on each slice, or `loop` if samples interact or launches are faster."""
    if loop.iteration_space.packed_block_size:  # only the host skips iterations
        return loop
    members = [_Member(op, _find_batch_axis(op.targets[0]) or Axis(1)) for op in loop.body]
    batch_size = members[0].batch_axis.size
    for member in members:
        if member.batch_axis.size != batch_size or member.batch_axis in member.op.ordered_axes:
            return loop
        written_tensors = (tensor for tensor in member.is_per_sample if tensor in loop.outputs)
        if batch_size > 1 and not all(member.is_per_sample[tensor] for tensor in written_tensors):
            return loop
    tensors = {*loop.inputs, *loop.outputs}
    idle_cycles = _estimate_total_cycles(members, cpu) * get_idle_fraction(batch_size, cpu.cores)
    if idle_cycles > len(members) * LAUNCH_CYCLES / 2 or ARGUMENTS_PER_TENSOR * len(tensors) > cpu.max_arguments:
        return loop
    if batch_size == 1:
        return FusionGroup(list(loop.body), 1, 1, tensors, loop.iteration_space)
    group, _ = _slice_members(members, user_counts, cpu)
    return replace(group, iteration_space=loop.iteration_space)


def _estimate_total_cycles(members: Sequence[_Member], cpu: CpuProperties) -> float:
    return sum(member.estimate_cycles(cpu) for member in members)


def _choose_slice_size(members: Sequence[_Member], cpu: CpuProperties) -> int:
    """Return the fastest divisor of the batch size. Small slices stay in cache, but each reloads the weights."""
    batch_size = members[0].batch_axis.size
    compute_cycles = _estimate_total_cycles(members, cpu)

    def estimate_cycles(slice_size: int) -> float:
        slice_count = batch_size // slice_size
        cycles = compute_cycles
        for member in members:
            floats = slice_size * member.sample_floats
            l2_misses, l3_misses = (
                min(max(2 * floats - capacity, 0), floats) for capacity in (cpu.cache_floats, L3_CACHE_FLOATS)
            )
            load_cycles = (member.shared_floats + l2_misses + L3_MISS_PENALTY * l3_misses) * L3_CYCLES_PER_FLOAT
            cycles += slice_count * (load_cycles + CALL_CYCLES)
        return cycles / (1 - get_idle_fraction(slice_count, cpu.cores))

    return min((size for size in range(1, batch_size + 1) if batch_size % size == 0), key=estimate_cycles)


def _create_private_tensors(
    members: Sequence[_Member], user_counts: Counter[Tensor], slice_size: int
) -> dict[Tensor, Tensor]:
    """Map each scratch tensor that only `members` use, and only per sample, to a tensor that holds one slice."""
    member_counts = Counter(
        tensor for member in members for tensor, is_per_sample in member.is_per_sample.items() if is_per_sample
    )
    return {
        tensor: tensor.create_like(shape=replace_item(tensor.shape, tensor.row_axis or 0, slice_size))
        for tensor, count in member_counts.items()
        if count == user_counts[tensor] and not tensor.persistent and not tensor.subtensors
    }


def _slice_members(
    members: Sequence[_Member], user_counts: Counter[Tensor], cpu: CpuProperties
) -> tuple[FusionGroup, dict[Map, Map]]:
    """Return the group of `members`, and for each reduction over the batch the op that combines its partial results."""
    slice_size = _choose_slice_size(members, cpu)
    slice_count = members[0].batch_axis.size // slice_size
    slices_per_worker = ceil_div(slice_count, cpu.cores)
    worker_axis = Axis(ceil_div(slice_count, slices_per_worker))
    slice_axis = Axis(slice_count)
    private_tensors = _create_private_tensors(members, user_counts, slice_size)
    local_sample = axis(slice_size)
    sample = Index.of(slice_axis) * slice_size + local_sample

    def privatize_access(node: Expr) -> Expr:
        if node.op != "load" or node.data.tensor not in private_tensors:
            return node
        tensor, fill = node.data
        return private_tensors[tensor].at(*replace_item(node.indices, tensor.row_axis, local_sample), fill=fill)

    ops, combine_ops = [], {}
    for member in members:
        op, batch_axis = member.op, member.batch_axis
        if member.reduces_batch:
            op, combine_ops[member.op] = split_reduction(op, batch_axis, Index.of(worker_axis), sample, local_sample)
            # A worker's first slice initializes its partial results, and its later slices accumulate into them.
            is_later_slice = Index.of(slice_axis) > Index.of(worker_axis) * slices_per_worker
            values = tuple(
                where(is_later_slice, apply_function(REDUCTION_OPERATORS[node.op], target, value), value)
                for node, target, value in zip(member.op.reductions, op.targets, op.values, strict=True)
            )
            op = replace(op, axes=op.axes[1:], values=values if slices_per_worker > 1 else op.values)
        else:
            indices = (local_sample if axis is batch_axis else Index.of(axis) for axis in op.axes)
            op = replace(op, axes=collect_axes(indices))
        op = op.transform_exprs(partial(rewrite_exprs, rule=privatize_access, axis_map={batch_axis: sample}))
        ops.append(replace(op, bound_axes=(worker_axis, slice_axis), convolution=None))
    shared_tensors = {tensor for op in ops for tensor in op.inputs + op.outputs} - set(private_tensors.values())
    return FusionGroup(ops, worker_axis.size, slice_count, shared_tensors), combine_ops
