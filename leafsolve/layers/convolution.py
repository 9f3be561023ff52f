"""Convolution and transposed convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from leafsolve.base.errors import OptionError
from leafsolve.config.types import Padding, PositiveInt, Size
from leafsolve.layers.base import Gradients
from leafsolve.layers.linear import Projection
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Index, Shape, Tensor, Value, Window, WindowIndices, axes, dot_over
from leafsolve.ops.window import ConvolutionInfo
from leafsolve.params import Param


def expand_spatial_options(shape: Shape, **options: int | tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return a tuple for each spatial axis of `shape`: its size, then its value of each of `options`."""
    sizes = shape[2:]
    if not sizes:
        raise OptionError(f"requires an input of shape (N, C, H, W) or (N, C, L), got {shape}: add a Reshape before it")
    for name, value in options.items():
        if isinstance(value, tuple) and len(value) != len(sizes):
            raise OptionError(f"{name} has {len(value)} sizes, but its input has {len(sizes)} spatial axes", name)
    columns = [value if isinstance(value, tuple) else [value] * len(sizes) for value in options.values()]
    return list(zip(sizes, *columns, strict=True))


@dataclass(frozen=True, eq=False)
class ConvolutionIndices:
    """The indices of one multiply-add of a grouped convolution."""

    sample: Index
    input_channel: Index  # within the group
    output_channel: Index  # within the group
    input: list[Index]
    weight: list[Index]
    output: list[Index]


@dataclass(frozen=True)
class ConvolutionPasses:
    """Emits the three contractions of a convolution: its input, weight or output shape from the other two tensors.

    Each carries a `ConvolutionInfo` for the Winograd transform, which a derived backward pass would lack.
    """

    tape: Tape
    windows: tuple[Window, ...]
    batch_size: int
    group_count: int
    weight: Tensor

    def _build_indices(self, spatial_indices: Sequence[WindowIndices]) -> ConvolutionIndices:
        output_count = self.weight.shape[0] // self.group_count
        input_count = self.weight.shape[1]
        n, g, o, c = axes((self.batch_size, self.group_count, output_count, input_count))
        return ConvolutionIndices(
            sample=n,
            input_channel=c,
            output_channel=o,
            input=[n, g * input_count + c, *(spatial.position for spatial in spatial_indices)],
            weight=[g * output_count + o, c, *(spatial.tap for spatial in spatial_indices)],
            output=[n, g * output_count + o, *(spatial.window for spatial in spatial_indices)],
        )

    def emit_forward(self, x: Tensor) -> Tensor:
        """Return the convolution of `x` with the weight."""
        spatial_indices = [window.index_by_window() for window in self.windows]
        indices = self._build_indices(spatial_indices)
        y = Tensor((self.batch_size, self.weight.shape[0], *(window.output_size for window in self.windows)))
        reduced = [indices.input_channel, *(spatial.reduction_index for spatial in spatial_indices)]
        value = dot_over(reduced, x.at(*indices.input), self.weight.at(*indices.weight))
        info = ConvolutionInfo(self.windows, x, self.weight, y)
        self.tape.store(indices.output, (y.at(*indices.output), value), convolution=info)
        return y

    def emit_transposed(self, y: Tensor) -> Tensor:
        """Return the transposed convolution of `y`, which has the shape of the input."""
        spatial_indices = [window.index_by_position() for window in self.windows]
        indices = self._build_indices(spatial_indices)
        channel_count = self.weight.shape[1] * self.group_count
        x = Tensor((self.batch_size, channel_count, *(window.input_size for window in self.windows)))
        if any(window.skips_positions for window in self.windows):
            self.tape.fill(x, lambda *indices: 0)
        reduced = [indices.output_channel, *(spatial.reduction_index for spatial in spatial_indices)]
        value = dot_over(reduced, y.at(*indices.output), self.weight.at(*indices.weight))
        info = ConvolutionInfo(self.windows, x, self.weight, y)
        self.tape.store(indices.input, (x.at(*indices.input), value), convolution=info)
        return x

    def emit_weight_gradient(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the correlation of the input-shaped `x` with the output-shaped `y`."""
        spatial_indices = [window.index_by_window() for window in self.windows]
        indices = self._build_indices(spatial_indices)
        gradient = self.weight.create_like(dtype="float32")
        reduced = [indices.sample, *(spatial.window for spatial in spatial_indices)]
        value = dot_over(reduced, x.at(*indices.input), y.at(*indices.output))
        info = ConvolutionInfo(self.windows, x, gradient, y)
        self.tape.store(indices.weight, (gradient.at(*indices.weight), value), convolution=info)
        return gradient


def emit_convolution(tape: Tape, x: Tensor, weight: Tensor, windows: Sequence[Window], group_count: int) -> Tensor:
    """Return the convolution of `x` with `weight`, and register its backward pass."""
    passes = ConvolutionPasses(tape, tuple(windows), x.shape[0], group_count, weight)
    y = passes.emit_forward(x)

    @tape.backward_of(y)
    def emit_backward(dy: Tensor) -> Gradients:
        yield weight, passes.emit_weight_gradient(x, dy)
        yield x, passes.emit_transposed(dy)

    return y


def emit_deconvolution(tape: Tape, x: Tensor, weight: Tensor, windows: Sequence[Window], group_count: int) -> Tensor:
    """Return the transpose of the convolution that `windows` describe, and register its backward pass."""
    passes = ConvolutionPasses(tape, tuple(windows), x.shape[0], group_count, weight)
    y = passes.emit_transposed(x)

    @tape.backward_of(y)
    def emit_backward(dy: Tensor) -> Gradients:
        yield weight, passes.emit_weight_gradient(dy, x)
        yield x, passes.emit_forward(dy)

    return y


class ConvolutionBase(Projection, abstract=True):
    """The options that Convolution and Deconvolution share."""

    kernel_size: Size
    stride: Size = 1
    pad: Padding = 0
    dilation: Size = 1
    group: PositiveInt = 1

    def get_geometry(self, shape: Shape) -> list[tuple[int, ...]]:
        """Return (input size, kernel size, stride, pad, dilation) for each spatial axis of `shape`."""
        geometry = expand_spatial_options(
            shape, kernel_size=self.kernel_size, stride=self.stride, pad=self.pad, dilation=self.dilation
        )
        if shape[1] % self.group or self.num_output % self.group:
            raise OptionError(
                f"group must divide the {shape[1]} input and {self.num_output} output channels, got {self.group}",
                "group",
            )
        return geometry

    def get_kernel_shape(self, shape: Shape) -> Shape:
        return tuple(kernel_size for _, kernel_size, *_ in self.get_geometry(shape))


class Convolution(ConvolutionBase):
    """Cross-correlation over (N, C, H, W) or (N, C, L), padded with zeros."""

    def weights(self, shape: Shape) -> dict[str, Param]:
        kernel_shape = self.get_kernel_shape(shape)
        return self.declare_parameters((self.num_output, shape[1] // self.group, *kernel_shape))

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        _, kernel_size, stride, pad, dilation = self.get_geometry(shape)[-1]
        return (length + 2 * pad - dilation * (kernel_size - 1) - 1) // stride + 1

    def emit(self, tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        windows = []
        for input_size, kernel_size, stride, pad, dilation in self.get_geometry(x.shape):
            extent = dilation * (kernel_size - 1) + 1
            padded_size = input_size + 2 * pad
            if extent > padded_size:
                raise OptionError(
                    f"its kernel covers {extent} positions, which is larger than its padded input of {padded_size}: "
                    "increase pad, or decrease kernel_size",
                    "kernel_size",
                )
            output_size = (padded_size - extent) // stride + 1
            windows.append(Window(input_size, output_size, kernel_size, stride, pad, dilation))
        return self.add_bias(tape, emit_convolution(tape, x, weight, windows, self.group), bias)


class Deconvolution(ConvolutionBase):
    """A transposed convolution, which upsamples its input by `stride`."""

    def weights(self, shape: Shape) -> dict[str, Param]:
        kernel_shape = self.get_kernel_shape(shape)
        return self.declare_parameters((shape[1], self.num_output // self.group, *kernel_shape))

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        _, kernel_size, stride, pad, dilation = self.get_geometry(shape)[-1]
        return (length - 1) * stride + dilation * (kernel_size - 1) + 1 - 2 * pad

    def emit(self, tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        windows = []
        for input_size, kernel_size, stride, pad, dilation in self.get_geometry(x.shape):
            full_size = (input_size - 1) * stride + dilation * (kernel_size - 1) + 1
            if 2 * pad >= full_size:
                raise OptionError(f"pad must be less than half of the output size {full_size}, got {pad}", "pad")
            windows.append(Window(full_size - 2 * pad, input_size, kernel_size, stride, pad, dilation))
        return self.add_bias(tape, emit_deconvolution(tape, x, weight, windows, self.group), bias)
