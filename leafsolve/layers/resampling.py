"""Layers without weights that change the spatial size."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, Padding, Size
from leafsolve.layers.base import Layer, PaddingError
from leafsolve.layers.convolution import expand_spatial_options
from leafsolve.layers.pooling import emit_window_argmax
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, Value, Window, axes, axis, dot_over, ravel_index, to_expr, where
from leafsolve.ops.index import replace_item


def repeat_elements(tape: Tape, x: Tensor, counts: Sequence[int]) -> Tensor:
    """Repeat each element of `x` `counts[dim]` times along each axis."""
    source = axes(x.shape)
    target = [index * count + axis(count) for index, count in zip(source, counts, strict=True)]
    return tape.rearrange(x, target, source, order=x.order)


def resample_axis(tape: Tape, x: Tensor, dim: int, matrix: Array) -> Tensor:
    """Multiply axis `dim` of `x` by `matrix`, of shape (output size, input size)."""
    indices = axes(replace_item(x.shape, dim, len(matrix)))
    j = axis(x.shape[dim])
    value = dot_over([j], Tensor.constant(matrix)[indices[dim], j], x[replace_item(indices, dim, j)])
    return tape.tensor(indices, value, order=x.order)


class Upsample(Layer):
    """Repeats each pixel `scale` times along each spatial axis."""

    scale: Size

    def get_padding_value(self, shape: Shape) -> float | None:
        return None

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        return length * expand_spatial_options(shape, scale=self.scale)[-1][1]

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        scales = [scale for _, scale in expand_spatial_options(x.shape, scale=self.scale)]
        return repeat_elements(tape, x, [1, 1, *scales])


class Resize(Layer):
    """Interpolates to `size`, to `scale` times the input size, or to the size of a second input.

    `coordinates` has ONNX's meaning. PyTorch's linear modes use `half_pixel` or `align_corners`, and its nearest mode
    uses `asymmetric`, which rounds down.
    """

    size: Size | None = None
    scale: Size | None = None
    mode: Annotated[Literal["linear", "nearest"], CaseInsensitive] = "linear"
    coordinates: Annotated[Literal["half_pixel", "align_corners", "asymmetric"], CaseInsensitive] = "half_pixel"

    def get_padding_value(self, shape: Shape) -> float | None:
        raise PaddingError.create("it would interpolate the padding of its input", "use Upsample or Deconvolution")

    def get_source_coordinates(self, input_size: int, output_size: int) -> Array:
        """Return the input coordinate of each output position along one axis."""
        i = np.arange(output_size)
        coordinates = {
            "half_pixel": (2 * i + 1) * input_size / (2 * output_size) - 0.5,
            "align_corners": i * (input_size - 1) / max(output_size - 1, 1),
            "asymmetric": i * input_size / output_size,
        }[self.coordinates]
        if self.mode == "nearest":
            coordinates = np.floor(coordinates + (0 if self.coordinates == "asymmetric" else 0.5))
        return np.asarray(coordinates.clip(0, input_size - 1))

    def get_output_sizes(self, shape: Shape, reference_shape: Shape | None = None) -> list[int]:
        """Return the spatial output sizes for an input of `shape` and an optional second input."""
        if [self.size, self.scale, reference_shape].count(None) != 2:
            raise OptionError("requires exactly one of size, scale and a second input")
        if self.scale:
            return [size * scale for size, scale in expand_spatial_options(shape, scale=self.scale)]
        output_sizes = self.size or (reference_shape or ())[2:]
        return [output_size for _, output_size in expand_spatial_options(shape, size=output_sizes)]

    def emit(self, tape: Tape, x: Tensor, reference: Tensor | None = None) -> Tensor:
        for dim, output_size in enumerate(self.get_output_sizes(x.shape, reference.shape if reference else None), 2):
            input_size = x.shape[dim]
            distances = np.abs(self.get_source_coordinates(input_size, output_size)[:, None] - np.arange(input_size))
            x = resample_axis(tape, x, dim, np.maximum(1 - distances, 0))
        return x


class Unpool(Layer):
    """Puts each value at the argmax of a max Pooling of the second input with these options, and zeros elsewhere."""

    kernel_size: Size
    stride: Size | None = None
    pad: Padding = 0

    def get_padding_value(self, shape: Shape) -> float | None:
        raise PaddingError.create("its windows would include padding", "use Upsample or Deconvolution")

    def get_windows(self, shape: Shape, reference_shape: Shape) -> list[Window]:
        """Return the windows of the pooling that maps `reference_shape` to `shape`."""
        geometry = expand_spatial_options(
            reference_shape, kernel_size=self.kernel_size, stride=self.stride or self.kernel_size, pad=self.pad
        )
        windows = [
            Window(input_size, output_size, *options)
            for output_size, (input_size, *options) in zip(shape[2:], geometry, strict=False)
        ]
        if (len(shape), shape[1]) != (len(reference_shape), reference_shape[1]) or not all(map(_fits_input, windows)):
            raise OptionError(
                f"its first input must have the pooled shape of its second, got {shape} and {reference_shape}"
            )
        if any(window.stride < window.kernel_size for window in windows):
            raise OptionError(
                f"its windows must not overlap: stride {self.stride} is less than kernel_size {self.kernel_size}",
                "stride",
            )
        return windows

    def emit(self, tape: Tape, x: Tensor, reference: Tensor) -> Tensor:
        windows = self.get_windows(x.shape, reference.shape)
        argmax = emit_window_argmax(tape, reference, windows)
        kernel_shape = [window.kernel_size for window in windows]
        spatial_indices = [window.index_by_position() for window in windows]
        n, c = axes(x.shape[:2])
        source = [n, c, *(spatial.window for spatial in spatial_indices)]
        target = [n, c, *(spatial.position for spatial in spatial_indices)]
        taps = [spatial.tap for spatial in spatial_indices]
        is_argmax = argmax.at(*source, fill=-1) == to_expr(ravel_index(taps, kernel_shape))
        is_in_window = math.prod(tap < size for tap, size in zip(taps, kernel_shape, strict=True))
        y = Tensor(reference.shape)
        tape.store(target, (y.at(*target), where(is_in_window, where(is_argmax, x.at(*source), 0), 0)))
        return y


def _fits_input(window: Window) -> bool:
    """Return whether the last window ends within one stride of the end of the padded input."""
    end = (window.output_size - 1) * window.stride + window.kernel_size
    return abs(end - window.input_size - 2 * window.pad) < window.stride
