"""Recomputes activations instead of keeping them for the backward pass (Chen et al., 2016).

It works on finished launches: a repeated one runs the same kernel on the same values, so no bit of a result changes.
The steps up to the peak of live memory are cut into segments. What a segment computes only for steps after the peak is
dropped, and computed again into new buffers before its first use there.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from leafsolve.compiler.buffer_assignment import BufferAssignment, get_buffer_bytes
from leafsolve.compiler.launch import HostLoop, Launch
from leafsolve.ops import Host, Tensor
from leafsolve.ops.backend import Recompute

SEGMENT_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # the one that needs the least memory is used
MAX_MEMORY_RATIO = 0.9  # a smaller saving does not repay the repeated launches
MAX_DEVICE_FRACTION = 2 / 3  # of the free memory for one plan, since validation and other lengths need theirs
MAX_HOST_FRACTION = 1 / 3  # less, since other programs share it
MIN_SCRATCH_LIMIT = 2**26  # bytes; a smaller plan gains too little

Step = Launch | HostLoop | Host


class ScheduledStep(NamedTuple):
    """A step, and the tensors that replace some of its scratch tensors."""

    step: Step
    copies: Mapping[Tensor, Tensor] = {}

    def get_buffer_owner(self, root: Tensor) -> Tensor:
        return self.copies.get(root, root)


Schedule = list[list[ScheduledStep]]  # by phase


def choose_scratch_limit(recompute: Recompute, free_device_bytes: float, free_host_bytes: float) -> float:
    """Return the scratch bytes above which a plan recomputes. `free_host_bytes` is infinite for a discrete GPU."""
    if recompute != "auto":
        return 0 if recompute else math.inf
    return max(min(MAX_DEVICE_FRACTION * free_device_bytes, MAX_HOST_FRACTION * free_host_bytes), MIN_SCRATCH_LIMIT)


def assign_buffers(schedule: Schedule) -> BufferAssignment:
    """Return the buffers of `schedule`."""
    return BufferAssignment(
        [[scheduled.get_buffer_owner(x.root) for x in _list_tensors(scheduled.step)] for scheduled in steps]
        for steps in schedule
    )


def schedule_once(phases: Iterable[Iterable[Step]]) -> Schedule:
    """Return the schedule without recomputation."""
    return [list(map(ScheduledStep, steps)) for steps in phases]


def schedule_recomputation(phases: Sequence[Sequence[Step]], setup_count: int) -> Schedule:
    """Return the schedule of `phases` with the least scratch memory. The first `setup_count` are never repeated."""
    best, setup = schedule_once(phases), schedule_once(phases[:setup_count])
    min_bytes = MAX_MEMORY_RATIO * sum(assign_buffers(best).sizes)
    dataflow = _Dataflow(phases[setup_count:])
    for cuts in dict.fromkeys(map(dataflow.choose_cuts, SEGMENT_COUNTS)):
        replays = [dataflow.find_replay(range(start, stop)) for start, stop in pairwise(cuts)]
        schedule = setup + dataflow.insert_replays(filter(None, replays))
        if (byte_count := sum(assign_buffers(schedule).sizes)) < min_bytes:
            best, min_bytes = schedule, byte_count
    return best


def _list_tensors(step: Step) -> Sequence[Tensor]:
    return step.inputs + step.outputs if isinstance(step, Host) else step.tensors


def _collect_outputs(step: Step) -> set[Tensor]:
    """Return the tensors that `step` writes, with their subtensors."""
    if isinstance(step, Host):
        return {part for y in step.outputs for part in (y, *y.subtensors)}
    sequences = [s for launch in (step.launches if isinstance(step, HostLoop) else [step]) for s in launch.sequences]
    return {y for s in sequences for y in (*s.accesses.writes, s.arena) if y and y not in s.arena_offsets}


class _Replay(NamedTuple):
    """Steps that run again before the step `position`. The later steps read the new values of `dropped`."""

    position: int
    step_indices: list[int]
    dropped: set[Tensor]


class _Dataflow:
    """The accesses of the steps of `phases`, which are numbered consecutively."""

    def __init__(self, phases: Sequence[Sequence[Step]]) -> None:
        self.phase_count = len(phases)
        self.steps = [(phase, step) for phase, steps in enumerate(phases) for step in steps]
        tensors = [_list_tensors(step) for _, step in self.steps]
        outputs = [_collect_outputs(step) for _, step in self.steps]
        self.roots = [list(dict.fromkeys(x.root for x in group if not x.persistent)) for group in tensors]
        self.written_roots = [{y.root for y in group if not y.persistent} for group in outputs]
        self.users = _index_steps(self.roots)
        self.writers = _index_steps(self.written_roots)
        self.sizes = {root: get_buffer_bytes(root) for root in self.writers}  # without the results of the setup
        live_bytes = self._sum_ranges((root, self.users[root][-1]) for root in self.sizes)
        self.peak = max(range(len(self.steps)), key=live_bytes.__getitem__, default=0)

        persistent_writers = _index_steps({y for y in group if y.persistent} for group in outputs)
        self.deadlines = [len(tensors)] * len(tensors)  # the first step that writes a persistent tensor of each
        for index, group in enumerate(tensors):
            for part in {part for x in group for part in (x, *x.subtensors)} & persistent_writers.keys():
                next_writer = _find_next(persistent_writers[part], index - 1, len(tensors))
                self.deadlines[index] = min(self.deadlines[index], next_writer)
        self.host_roots = {x.root for _, step in self.steps if isinstance(step, Host) for x in _list_tensors(step)}
        self.last_early_uses = {  # up to the peak
            root: users[count - 1]
            for root, users in self.users.items()
            if root in self.sizes and (count := bisect_right(users, self.peak))
        }
        self.crossing_bytes = self._sum_ranges((root, last - 1) for root, last in self.last_early_uses.items())
        self.kept_bytes = self._sum_ranges((root, self.peak) for root in self.sizes if self._outlives_peak(root))

    def _outlives_peak(self, root: Tensor) -> bool:
        return self.users[root][0] <= self.peak < self.users[root][-1]

    def _sum_ranges(self, ranges: Iterable[tuple[Tensor, int]]) -> list[int]:
        """Return the bytes at each step, of the tensors in `ranges` from their first step to the given last one."""
        changes = [0] * (len(self.steps) + 1)
        for root, last in ranges:
            changes[self.users[root][0]] += self.sizes[root]
            changes[last + 1] -= self.sizes[root]
        return list(accumulate(changes))

    def choose_cuts(self, segment_count: int) -> tuple[int, ...]:
        """Return the first step of each of about `segment_count` segments. The last one is not recomputed."""
        cuts, start_bytes = [0], 0
        segment_bytes = self.kept_bytes[self.peak] / segment_count
        while self.kept_bytes[self.peak] - start_bytes > 1.5 * segment_bytes:
            first, stop = (
                bisect_right(self.kept_bytes, start_bytes + ratio * segment_bytes, hi=self.peak) for ratio in (0.5, 1.5)
            )
            last = min(range(first, max(stop, first + 1)), key=self.crossing_bytes.__getitem__)
            cuts.append(last + 1)
            start_bytes = self.kept_bytes[last]
        return tuple(cuts)

    def _find_recomputable_roots(self, segment: range) -> set[Tensor]:
        """Return the tensors that steps of `segment` can compute again after the peak."""
        roots = {root for index in segment for root in self.written_roots[index]} - self.host_roots
        roots = {root for root in roots if all(index in segment for index in self.writers[root])}

        def is_repeatable(index: int) -> bool:
            has_stale_input = any(x not in roots and self._changes_after(x, index) for x in self.roots[index])
            return self.deadlines[index] > self.peak and self.written_roots[index] <= roots and not has_stale_input

        while blocked := roots & {y for i in segment if not is_repeatable(i) for y in self.written_roots[i]}:
            roots -= blocked
        return roots

    def _changes_after(self, root: Tensor, index: int) -> bool:
        return root in self.writers and self.writers[root][-1] >= index

    def find_replay(self, segment: range) -> _Replay | None:
        """Return the steps that restore what only the steps after the peak need of `segment`, if there are any."""
        recomputable = self._find_recomputable_roots(segment)
        inner_roots = {root for root in recomputable if self.last_early_uses[root] in segment}
        dropped = set(filter(self._outlives_peak, inner_roots))
        if not dropped:
            return None
        pending = list(dropped)
        indices: set[int] = set()
        while pending:
            for index in set(self.writers[pending.pop()]) - indices:
                indices.add(index)
                pending += [x for x in self.roots[index] if x in inner_roots or self._changes_after(x, index)]
        first_use = min(_find_next(self.users[root], self.peak, len(self.steps)) for root in dropped)
        return _Replay(min(first_use, *(self.deadlines[index] for index in indices)), sorted(indices), dropped)

    def insert_replays(self, replays: Iterable[_Replay]) -> Schedule:
        """Return the schedule of all steps and `replays`."""
        replays_by_position: dict[int, list[_Replay]] = defaultdict(list)
        for replay in replays:
            replays_by_position[replay.position].append(replay)
        schedule: Schedule = [[] for _ in range(self.phase_count)]
        copies: dict[Tensor, Tensor] = {}  # no step accesses a dropped tensor between the peak and its replay
        for index, (phase, step) in enumerate(self.steps):
            for replay in replays_by_position[index]:
                schedule[phase] += self._repeat_steps(replay, copies)
            schedule[phase].append(ScheduledStep(step, {x: copies[x] for x in self.roots[index] if x in copies}))
        return schedule

    def _repeat_steps(self, replay: _Replay, copies: dict[Tensor, Tensor]) -> Iterator[ScheduledStep]:
        """Yield the steps of `replay` with new outputs, and add those of its dropped tensors to `copies`."""
        outputs = {y: y.create_like() for index in replay.step_indices for y in self.written_roots[index]}
        copies |= {root: outputs[root] for root in replay.dropped}
        return (ScheduledStep(self.steps[index][1], outputs) for index in replay.step_indices)


def _index_steps(tensors_by_step: Iterable[Iterable[Tensor]]) -> dict[Tensor, list[int]]:
    """Return the ascending indices of the steps that list each tensor."""
    indices: dict[Tensor, list[int]] = {}
    for index, tensors in enumerate(tensors_by_step):
        for tensor in tensors:
            indices.setdefault(tensor, []).append(index)
    return indices


def _find_next(indices: Sequence[int], index: int, default: int) -> int:
    """Return the first of the ascending `indices` that exceeds `index`, or `default`."""
    position = bisect_right(indices, index)
    return indices[position] if position < len(indices) else default
