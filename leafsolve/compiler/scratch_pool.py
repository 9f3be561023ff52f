"""Shares scratch buffers among plans that never run interleaved, such as those of one net at several lengths."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from leafsolve.compiler.serialized_plan import GRID_STATE, SerializedPlan, flatten_steps

Buffer = TypeVar("Buffer")


class ScratchPool(Generic[Buffer]):
    """The buffers that `allocate` has returned for earlier plans. The largest plan should come first."""

    def __init__(self, allocate: Callable[[Sequence[int]], Sequence[Buffer]]) -> None:
        self._allocate = allocate
        self._entries: list[tuple[int, Buffer]] = []  # each buffer after its size in bytes

    def acquire_buffers(self, plan: SerializedPlan) -> list[Buffer]:
        """Return a buffer for each scratch slot of `plan`: the smallest free one that suffices, or a new one."""
        sizes, private_slots = plan["scratch_sizes"], _find_setup_slots(plan)
        free_entries = sorted(self._entries, key=lambda entry: entry[0])
        buffers: dict[int, Buffer] = {}
        for slot, size in enumerate(sizes):
            index = bisect_left(free_entries, size, key=lambda entry: entry[0])
            if slot not in private_slots and index < len(free_entries):
                buffers[slot] = free_entries.pop(index)[1]
        new_slots = [slot for slot in range(len(sizes)) if slot not in buffers]
        buffers.update(zip(new_slots, self._allocate([sizes[slot] for slot in new_slots]), strict=True))
        self._entries += [(sizes[slot], buffers[slot]) for slot in new_slots if slot not in private_slots]
        return [buffers[slot] for slot in range(len(sizes))]


def _find_setup_slots(plan: SerializedPlan) -> set[int]:
    """Return the slots that the setup phase of `plan` uses. Its results must outlast the calls of other plans."""
    launches = flatten_steps(plan["phases"][0]) if plan["setup_inputs"] else []
    return {~symbol for launch in launches for symbol in launch["buffers"] if symbol is not GRID_STATE and symbol < 0}
