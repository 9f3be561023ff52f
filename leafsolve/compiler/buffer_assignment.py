"""Shares buffers among scratch tensors whose live ranges do not overlap."""

from collections.abc import Iterable, Sequence

from leafsolve.base.errors import DeviceMemoryError
from leafsolve.compiler.layout import BUFFER_PADDING, CACHE_LINE, ceil_div, get_extent
from leafsolve.ops import Tensor

MAX_BUFFER_ELEMENTS = 2**31 - 1  # kernels compute offsets as 32-bit integers
MAX_SHORT_LIFETIME = 16  # steps


def get_buffer_bytes(root: Tensor) -> int:
    """Return the size of a buffer for `root` and its padding, rounded up to whole cache lines."""
    itemsize = root.dtype.numpy_dtype.itemsize
    byte_count, max_bytes = (get_extent(root) + BUFFER_PADDING) * itemsize, MAX_BUFFER_ELEMENTS * itemsize
    if byte_count > max_bytes:
        raise DeviceMemoryError(byte_count, max_bytes, f"for one tensor of shape {root.shape}", "32-bit indexing")
    line_bytes = 4 * CACHE_LINE
    return ceil_div(byte_count, line_bytes) * line_bytes


class BufferAssignment:
    """The buffers of a plan. `phases` lists, for each step of each phase, the tensors that the step uses."""

    def __init__(self, phases: Iterable[Iterable[Sequence[Tensor]]]) -> None:
        steps = [(phase, [tensor.root for tensor in step]) for phase, steps in enumerate(phases) for step in steps]
        self.persistent = list(dict.fromkeys(root for _, roots in steps for root in roots if root.persistent))
        self.sizes: list[int] = []  # of the scratch buffers, in bytes
        self.slots: dict[Tensor, int] = {}  # each scratch tensor's index in `sizes`
        last_uses = _find_last_uses(steps)
        free_slots: list[int] = []
        for step_index, (_, roots) in enumerate(steps):
            scratch = [root for root in dict.fromkeys(roots) if not root.persistent]
            for root in scratch:
                if root not in self.slots:
                    is_short_lived = last_uses[root] - step_index <= MAX_SHORT_LIFETIME
                    self.slots[root] = self._allocate_slot(free_slots, get_buffer_bytes(root), is_short_lived)
            free_slots += [self.slots[root] for root in scratch if last_uses[root] == step_index]

    def _allocate_slot(self, free_slots: list[int], size: int, is_short_lived: bool) -> int:
        """Remove and return the free slot nearest to `size`, the latest on a tie. Add a slot if none is near.

        A long-lived tensor in a much larger slot would force the next large tensor to add another one.
        """
        max_size = size * (8 if is_short_lived else 1.25)
        candidates = [slot for slot in reversed(free_slots) if size / 2 <= self.sizes[slot] <= max_size]
        if not candidates:
            self.sizes.append(size)
            return len(self.sizes) - 1
        slot = min(candidates, key=lambda slot: abs(self.sizes[slot] - size))
        free_slots.remove(slot)
        self.sizes[slot] = max(self.sizes[slot], size)
        return slot


def _find_last_uses(steps: Sequence[tuple[int, Sequence[Tensor]]]) -> dict[Tensor, int]:
    """Return the index of the step after which each tensor is dead. Each of `steps` is (phase, tensors).

    A later phase may run more than once, so a tensor that it inherits from an earlier phase stays live.
    """
    first_phases: dict[Tensor, int] = {}
    last_uses: dict[Tensor, int] = {}
    for step_index, (phase, roots) in enumerate(steps):
        for root in roots:
            first_phase = first_phases.setdefault(root, phase)
            last_uses[root] = step_index if first_phase == phase else len(steps)
    return last_uses
