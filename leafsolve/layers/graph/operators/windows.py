"""Convolution and pooling operators."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.convolution import emit_convolution, emit_deconvolution
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.layers.linear import Projection
from leafsolve.layers.pooling import count_taps, emit_max_pooling, emit_sum_pooling, emit_window_argmax
from leafsolve.ops import Shape, Tensor, TracedArray, Window
from leafsolve.ops.arrays import get_array_indices
from leafsolve.ops.inlining import find_stored_value
from leafsolve.ops.rewriting import reindex_expr
from leafsolve.ops.tensor import get_channels_last_order
from leafsolve.ops.transposition import MAX_EXACT_INTEGER

Sizes = Sequence[int] | None  # one for each spatial axis, or None for the default
AUTO_PAD_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class AxisGeometry(NamedTuple):
    """A node's attributes for one spatial axis."""

    input_size: int
    kernel_size: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    def split_padding(self, total: int, auto_pad: str) -> "AxisGeometry":
        """Return a copy whose pads add up to `total`. The larger one is at the end only with SAME_UPPER."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(pad_before=before, pad_after=total - before)

    def create_window(self, ceil_mode: int = 0) -> Window:
        last_start = self.input_size + self.pad_before + self.pad_after - self.extent
        output_size = (last_start + (self.stride - 1 if ceil_mode else 0)) // self.stride + 1
        if ceil_mode and (output_size - 1) * self.stride >= self.input_size + self.pad_before:
            output_size -= 1  # a window must not start beyond the input
        if output_size < 1:
            padded_size = last_start + self.extent
            raise OptionError(f"its kernel covers {self.extent} positions, but its padded input has {padded_size}")
        return Window(self.input_size, output_size, self.kernel_size, self.stride, self.pad_before, self.dilation)


def _expand_sizes(name: str, sizes: Sizes, count: int, default: int) -> Sequence[int]:
    """Return `count` values of the attribute `name`. `default` is also their minimum."""
    if sizes and (len(sizes) != count or min(sizes) < default):
        raise OptionError(f"{name} must have {count} values of at least {default}, got {list(sizes)}")
    return sizes or [default] * count


def _parse_geometry(
    shape: Shape, kernel_shape: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> list[AxisGeometry]:
    """Return the geometry of each spatial axis of an input of `shape`, with the pads that `auto_pad` implies."""
    rank = len(shape) - 2
    if rank < 1:
        raise OptionError(f"requires an input with a batch axis, channels and spatial axes, got shape {shape}")
    if auto_pad not in AUTO_PAD_MODES:
        raise OptionError(f"auto_pad must be one of {', '.join(AUTO_PAD_MODES)}, got '{auto_pad}'")
    pads = _expand_sizes("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise OptionError(f"pads {list(pads)} cannot be combined with auto_pad {auto_pad}")
    attributes = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    columns = [_expand_sizes(name, sizes, rank, 1) for name, sizes in attributes.items()]
    geometry = [AxisGeometry(*row) for row in zip(shape[2:], *columns, pads[:rank], pads[rank:], strict=True)]
    if not auto_pad.startswith("SAME"):
        return geometry
    return [
        axis.split_padding(max(axis.extent - 1 - (axis.input_size - 1) % axis.stride, 0), auto_pad) for axis in geometry
    ]


def _validate_weight(x: Operand, weight: Operand, kernel_shape: Sizes, group: int, channel_count: int) -> None:
    """Reject a `weight` that is for `channel_count` input channels, unless it matches `x` and the attributes."""
    if group < 1 or x.ndim != weight.ndim or x.shape[1] != channel_count or weight.shape[0] % group:
        raise OptionError(f"a weight of shape {weight.shape} with group {group} does not match an input of {x.shape}")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise OptionError(f"kernel_shape {list(kernel_shape)} does not match a weight of shape {weight.shape}")


def _to_channels_last(context: Context, x: Operand) -> Tensor:
    """Return `x` as a batch in the memory order that the kernels are fastest for."""
    batch = context.to_batch(x)
    order = get_channels_last_order(x.ndim)
    return batch if batch.order == order else context.tape.map(batch.shape, batch.at, order=order)


def _absorb_padding(context: Context, x: Operand, windows: Sequence[Window]) -> tuple[Operand, list[Window]]:
    """If `x` is a copy with zeros around it, return its source, and `windows` with that padding."""
    x, windows = context.to_array(x), list(windows)
    source = find_stored_value(context.tape, x.value) if x.value.op == "load" else None
    if source is None or source.op != "load" or source.data.fill != 0:
        return x, windows
    offsets = [0] * x.ndim
    for dim, window in enumerate(windows, 2):
        for index, size in zip(source.indices, source.data.tensor.shape, strict=True):
            if index.terms and index.terms == x.indices[dim].terms and 0 <= -index.offset <= window.input_size - size:
                offsets[dim] = -index.offset
                windows[dim - 2] = replace(window, input_size=size, pad=window.pad - index.offset)
    shape = (*x.shape[:2], *(window.input_size for window in windows))
    if shape == x.shape:
        return x, windows
    indices = map(operator.add, get_array_indices(shape), offsets)
    return TracedArray(x.builder, shape, reindex_expr(source, x.indices, *indices)), windows


@register("Conv")
def convolve(
    x: Operand, weight: Operand, bias: Operand = None, /, *, context: Context, auto_pad: str = "NOTSET",
    dilations: Sizes = None, group: int = 1, kernel_shape: Sizes = None, pads: Sizes = None, strides: Sizes = None,
) -> Operand:  # fmt: skip
    _validate_weight(x, weight, kernel_shape, group, weight.shape[1] * group)
    geometry = _parse_geometry(x.shape, weight.shape[2:], strides, dilations, pads, auto_pad)
    x, windows = _absorb_padding(context, x, [axis.create_window() for axis in geometry])
    y = emit_convolution(context.tape, _to_channels_last(context, x), context.to_weight(weight), windows, group)
    return context.from_batch(Projection.add_bias(context.tape, y, None if bias is None else context.to_weight(bias)))


@register("ConvTranspose")
def deconvolve(
    x: Operand, weight: Operand, bias: Operand = None, /, *, context: Context, auto_pad: str = "NOTSET",
    dilations: Sizes = None, group: int = 1, kernel_shape: Sizes = None, output_padding: Sizes = None,
    output_shape: Sizes = None, pads: Sizes = None, strides: Sizes = None,
) -> Operand:  # fmt: skip
    _validate_weight(x, weight, kernel_shape, group, weight.shape[0])
    geometry = _parse_geometry(x.shape, weight.shape[2:], strides, dilations, pads, auto_pad)
    extra_sizes = _expand_sizes("output_padding", output_padding, len(geometry), 0)
    windows = []
    for dim, (axis, extra_size) in enumerate(zip(geometry, extra_sizes, strict=True), -len(geometry)):
        full_size = (axis.input_size - 1) * axis.stride + axis.extent + extra_size
        output_size = full_size - axis.pad_before - axis.pad_after
        if output_shape or auto_pad.startswith("SAME"):
            output_size = output_shape[dim] if output_shape else axis.input_size * axis.stride
            axis = axis.split_padding(max(full_size - output_size, 0), auto_pad)
        if not 0 < output_size < full_size + axis.stride:
            raise OptionError(f"an output size of {output_size} is out of range for a full size of {full_size}")
        windows.append(
            Window(output_size, axis.input_size, axis.kernel_size, axis.stride, axis.pad_before, axis.dilation)
        )
    y = emit_deconvolution(context.tape, _to_channels_last(context, x), context.to_weight(weight), windows, group)
    return context.from_batch(Projection.add_bias(context.tape, y, None if bias is None else context.to_weight(bias)))


def _create_pooling_windows(geometry: Sequence[AxisGeometry], ceil_mode: int) -> list[Window]:
    windows = [axis.create_window(ceil_mode) for axis in geometry]
    if not all(count_taps(window, 0, 0).all() for window in windows):
        raise OptionError("a window covers only padding: pads must be smaller than kernel_shape")
    return windows


@register("MaxPool")
def pool_maxima(
    x: Operand, /, *, context: Context, kernel_shape: Sizes, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sizes = None, pads: Sizes = None, storage_order: int = 0, strides: Sizes = None,
) -> tuple[Operand, Operand]:  # fmt: skip
    geometry = _parse_geometry(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _create_pooling_windows(geometry, ceil_mode)
    batch = context.to_batch(x)
    y = context.from_batch(emit_max_pooling(context.tape, batch, windows))
    if not context.uses_output(1):
        return y, None
    if x.size > MAX_EXACT_INTEGER:
        raise OptionError(f"its output Indices is supported for up to {MAX_EXACT_INTEGER:,} elements, got {x.size:,}")
    taps = context.from_batch(emit_window_argmax(context.tape, batch, windows))
    n, c, *window_indices = y.indices
    offset = (n * x.shape[1] + c) * math.prod(x.shape[2:])
    for dim, (window, index) in enumerate(zip(windows, window_indices, strict=True)):
        tap = taps.value // math.prod(later.kernel_size for later in windows[dim + 1 :]) % window.kernel_size
        stride = math.prod(x.shape[2 : dim + 2] if storage_order else x.shape[dim + 3 :])
        offset += (tap * window.dilation + (index * window.stride - window.pad)) * stride
    return y, y.builder.compute_array(y.indices, offset)


@register("AveragePool")
def pool_means(
    x: Operand, /, *, context: Context, kernel_shape: Sizes, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Sizes = None, pads: Sizes = None, strides: Sizes = None,
) -> Operand:  # fmt: skip
    geometry = _parse_geometry(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _create_pooling_windows(geometry, ceil_mode)
    counted_pads = [(axis.pad_before, axis.pad_after) if count_include_pad else (0, 0) for axis in geometry]
    divisors = [count_taps(window, *axis_pads) for window, axis_pads in zip(windows, counted_pads, strict=True)]
    # ONNX's reference counts the overhang of `ceil_mode`, and ONNX Runtime does not. Without dilations, PyTorch agrees
    # with the latter, and writes such nodes.
    if count_include_pad and max(dilations or [1]) > 1 and any(map(np.ptp, divisors)):
        raise OptionError("runtimes differ on count_include_pad with ceil_mode and dilations: set one to its default")
    return context.from_batch(emit_sum_pooling(context.tape, context.to_batch(x), windows, divisors))


@register("LpPool")
def pool_norms(
    x: Operand, /, *, context: Context, kernel_shape: Sizes, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Sizes = None, p: float = 2, pads: Sizes = None, strides: Sizes = None,
) -> Operand:  # fmt: skip
    geometry = _parse_geometry(x.shape, kernel_shape, strides, dilations, pads, auto_pad)
    windows = _create_pooling_windows(geometry, ceil_mode)
    sums = emit_sum_pooling(context.tape, context.to_batch(abs(x) ** p), windows)
    return compute_root(context.from_batch(sums), p)


def compute_root(x: Operand, degree: float) -> Operand:
    """Return the root of the non-negative `x`, with a gradient of 0 rather than infinity at 0."""
    return np.where(x == 0, 0, x ** (1 / degree))


def _get_spatial_axes(x: Operand) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@register("GlobalAveragePool")
def pool_global_mean(x: Operand, /) -> Operand:
    return x.mean(_get_spatial_axes(x), keepdims=True)


@register("GlobalMaxPool")
def pool_global_maximum(x: Operand, /) -> Operand:
    return x.max(_get_spatial_axes(x), keepdims=True)


@register("GlobalLpPool")
def pool_global_norm(x: Operand, /, *, p: float = 2) -> Operand:
    return compute_root((abs(x) ** p).sum(_get_spatial_axes(x), keepdims=True), p)
