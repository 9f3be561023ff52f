"""Sliding windows along one axis, for convolution and pooling."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from leafsolve.ops.index import Index, axis
from leafsolve.ops.tensor import Tensor


class WindowIndices(NamedTuple):
    """Indices that enumerate each pair of a window and an input position inside it."""

    reduction_index: Index  # reduce over this index, and loop over the other axes
    position: Index  # into the input
    window: Index  # into the output
    tap: Index  # into the kernel


@dataclass(frozen=True)
class Window:
    """`output_size` windows of `kernel_size` taps over `input_size` positions."""

    input_size: int
    output_size: int
    kernel_size: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    def index_by_window(self) -> WindowIndices:
        """Return indices that loop over the windows, and reduce over the taps of each."""
        window = axis(self.output_size)
        tap = axis(self.kernel_size)
        return WindowIndices(tap, window * self.stride + tap * self.dilation - self.pad, window, tap)

    def index_by_position(self) -> WindowIndices:
        """Return indices that loop over the input positions, and reduce over the windows that contain each.

        This is a polyphase decomposition: positions that are a stride apart use the same taps. The window and tap
        indices may be out of bounds.
        """
        divisor = math.gcd(self.stride, self.dilation)
        phase_count = self.stride // divisor
        first_block = -(((phase_count - 1) * self.dilation - self.pad) // self.stride)
        last_block = (self.input_size - 1 + self.pad) // self.stride
        block = axis(max(last_block - first_block + 1, 1)) + first_block
        phase = axis(phase_count)
        phase_tap = axis(math.ceil(self.kernel_size / phase_count))
        return WindowIndices(
            reduction_index=phase_tap,
            position=block * self.stride + phase * self.dilation - self.pad,
            window=block - phase_tap * (self.dilation // divisor),
            tap=phase_tap * phase_count + phase,
        )

    @property
    def skips_positions(self) -> bool:
        """Whether `index_by_position` omits positions, which then lie in no window."""
        return math.gcd(self.stride, self.dilation) > 1


class ConvolutionInfo(NamedTuple):
    """Marks an op that computes one of a convolution's three tensors from the other two, for backends to optimize."""

    windows: tuple[Window, ...]
    input: Tensor
    weight: Tensor
    output: Tensor
