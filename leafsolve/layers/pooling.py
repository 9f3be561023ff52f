"""Max and average pooling."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, Padding, Size
from leafsolve.layers.base import Padded, PaddingError
from leafsolve.layers.convolution import expand_spatial_options
from leafsolve.layers.tape import Tape
from leafsolve.ops import (
    Expr,
    Shape,
    Tensor,
    Value,
    Window,
    axes,
    axis,
    detach,
    max_over,
    min_over,
    minimum,
    ravel_index,
    sum_over,
    to_expr,
    where,
)


class Pooling(Padded):
    """The maximum or the mean of each window. A mean counts padding, but not the overhang that `ceil` adds beyond it.

    With `lengths`, global pooling of a sequence excludes each sample's padded positions.
    """

    pool: Annotated[Literal["max", "average"], CaseInsensitive] = "max"
    kernel_size: Size | None = None
    stride: Size | None = None
    pad: Padding = 0
    round_mode: Annotated[Literal["floor", "ceil"], CaseInsensitive] = "floor"
    global_pooling: bool = False

    @property
    def uses_lengths(self) -> bool:
        return self.global_pooling

    def validate_options(self) -> None:
        if self.lengths and not self.global_pooling:
            raise OptionError("lengths applies only with global_pooling", "lengths")
        if not self.global_pooling and self.kernel_size is None:
            raise OptionError("requires kernel_size, or global_pooling: true")
        for name in ("kernel_size", "stride", "pad", "round_mode"):
            if self.global_pooling and getattr(self, name) != self.get_fields()[name].default:
                raise OptionError(f"{name} does not apply with global_pooling", name)

    def get_windows(self, shape: Shape) -> list[Window]:
        """Return the window of each spatial axis of an input of `shape`."""
        kernel_shape = self.kernel_size or shape[2:]
        geometry = expand_spatial_options(
            shape, kernel_size=kernel_shape, stride=self.stride or kernel_shape, pad=self.pad
        )
        windows = []
        for input_size, kernel_size, stride, pad in geometry:
            if pad >= kernel_size:
                raise OptionError(f"pad must be less than kernel_size {kernel_size}, got {pad}", "pad")
            padded_size = input_size + 2 * pad
            rounding = stride - 1 if self.round_mode == "ceil" else 0
            output_size = (padded_size - kernel_size + rounding) // stride + 1
            if (output_size - 1) * stride >= input_size + pad:  # a window must not start beyond the input
                output_size -= 1
            if output_size < 1:
                raise OptionError(
                    f"kernel_size {kernel_size} is larger than its padded input of {padded_size}", "kernel_size"
                )
            windows.append(Window(input_size, output_size, kernel_size, stride, pad))
        return windows

    def get_padding_value(self, shape: Shape) -> float | None:
        if self.pool == "average" and self.round_mode == "ceil":
            raise PaddingError.create("its last window would average padding", "set round_mode: floor")
        return -math.inf if self.pool == "max" else 0.0

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        window = self.get_windows(shape)[-1]
        rounding = window.stride - 1 if self.round_mode == "ceil" else 0
        last_start = minimum(length + 2 * window.pad - window.kernel_size + rounding, length + window.pad - 1)
        return last_start // window.stride + 1

    def emit(self, tape: Tape, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths:
            return self._emit_masked_pooling(tape, x, lengths)
        windows = self.get_windows(x.shape)
        if self.pool == "max":
            return emit_max_pooling(tape, x, windows)
        return emit_sum_pooling(tape, x, windows, [count_taps(window, window.pad, window.pad) for window in windows])

    def _emit_masked_pooling(self, tape: Tape, x: Tensor, lengths: Tensor) -> Tensor:
        """Pool each sequence of `x` over its first `lengths` positions."""
        n, c, t = axes(x.shape)
        if self.pool == "max":
            value = max_over([t], where(t < lengths[n], x[n, c, t], -math.inf))
        else:
            value = sum_over([t], where(t < lengths[n], x[n, c, t], 0)) / lengths[n]
        return tape.tensor([n, c, axis(1)], value)


class PoolingIndices:
    """Indices that loop over the `windows` of each channel of a tensor of `shape`, and reduce over their `taps`."""

    def __init__(self, shape: Shape, windows: Sequence[Window]) -> None:
        spatial_indices = [window.index_by_window() for window in windows]
        n, c = axes(shape[:2])
        self.taps = [spatial.tap for spatial in spatial_indices]
        self.source = (n, c, *(spatial.position for spatial in spatial_indices))
        self.target = (n, c, *(spatial.window for spatial in spatial_indices))


def count_taps(window: Window, pad_before: int, pad_after: int) -> Array:
    """Return, for each window, the number of its taps that lie within the input extended by these pads."""
    starts = np.arange(window.output_size) * window.stride - window.pad
    positions = starts[:, None] + np.arange(window.kernel_size) * window.dilation
    return np.asarray(((positions >= -pad_before) & (positions < window.input_size + pad_after)).sum(axis=1))


def emit_max_pooling(tape: Tape, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Return the maximum of each window of `x`."""
    indices = PoolingIndices(x.shape, windows)
    return tape.tensor(indices.target, max_over(indices.taps, x.at(*indices.source, fill=-math.inf)))


def emit_sum_pooling(tape: Tape, x: Tensor, windows: Sequence[Window], divisors: Sequence[Array] = ()) -> Tensor:
    """Return the sum of each window of `x`, divided by its entry in the `divisors` of each spatial axis."""
    indices = PoolingIndices(x.shape, windows)
    scale = to_expr(1)
    for values, index in zip(divisors, indices.target[2:], strict=False):
        reciprocals = 1 / np.maximum(values, 1)
        scale *= Tensor.constant(reciprocals)[index] if np.ptp(values) else reciprocals[0]
    return tape.tensor(indices.target, sum_over(indices.taps, x.at(*indices.source) * scale))


def emit_window_argmax(tape: Tape, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Return the row-major index of the first maximum among the taps of each window of `x`."""
    indices = PoolingIndices(x.shape, windows)
    value = detach(x.at(*indices.source, fill=-math.inf))
    maxima = tape.tensor(indices.target, max_over(indices.taps, value))
    tap_index = to_expr(ravel_index(indices.taps, [window.kernel_size for window in windows]))
    candidate = where(value == maxima[indices.target], tap_index, math.inf)
    return tape.tensor(indices.target, min_over(indices.taps, candidate))
