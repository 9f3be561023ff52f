"""Recognizes convolutions and poolings, whose operators avoid gathering the windows."""

import math
from collections.abc import Sequence

from leafsolve.interop.onnx.lowering.arrays import LabelledArray
from leafsolve.interop.onnx.lowering.tensors import TensorTable
from leafsolve.ops import Expr, Index, Map, Window
from leafsolve.ops.index import Axis, collect_axes

POOLING_FILLS = {"max": -math.inf, "sum": 0.0}  # by reduction, the value that its operator gives to padding
MAX_SPATIAL_RANK = 3


def _get_overhang(window: Window) -> int:
    """Return how far the last window extends past the input. It is negative if it ends earlier."""
    last_position = (window.output_size - 1) * window.stride + (window.kernel_size - 1) * window.dilation - window.pad
    return last_position + 1 - window.input_size


def _find_end_padding(window: Window, limit: float) -> int:
    """Return a padding below `limit` that gives the window's output size, or -1.

    Those of the rounding modes floor and ceil come first, since they hold for every input size.
    """
    overhang = _get_overhang(window)
    candidates = window.pad, window.pad + window.stride - 1, max(overhang, 0)
    return next((count for count in candidates if overhang <= count < min(overhang + window.stride, limit)), -1)


def lower_convolution(tensors: TensorTable, op: Map) -> bool:
    """Lower `op` to Conv or ConvTranspose if it is one, and return whether it is."""
    if not op.convolution or [value.op for value in op.values] != ["dot"]:
        return False
    windows, x, weight, y = op.convolution
    if op.outputs == (y,):
        operator, source, after = "Conv", x, [_find_end_padding(window, math.inf) for window in windows]
    else:
        operator, source, after = "ConvTranspose", y, list(map(_get_overhang, windows))
    pads = [window.pad for window in windows] + after
    if op.outputs == (weight,) or min(pads) < 0 or len(windows) > MAX_SPATIAL_RANK:
        return False
    result = tensors.graph.add_node(
        operator,
        tensors.get_value(source),
        tensors.get_value(weight),
        group=x.shape[1] // weight.shape[1],
        kernel_shape=[window.kernel_size for window in windows],
        strides=[window.stride for window in windows],
        dilations=[window.dilation for window in windows],
        pads=pads,
    )
    tensors.set_value(op.outputs[0], result)
    return True


def _find_window(index: Index, size: int, taps: Sequence[Axis]) -> Window | None:
    """Return the window of `index` if it is a multiple of a loop axis, plus at most one of `taps`, minus a padding."""
    axes = collect_axes([index])
    tap_axes = [axis for axis in axes if axis in taps and index.terms[axis] == 1][:1]
    window_axes = [axis for axis in axes if axis not in taps and index.terms[axis] > 0]
    if len(window_axes) != 1 or len(index.terms) != 1 + len(tap_axes):
        return None
    kernel_size = tap_axes[0].size if tap_axes else 1
    window = Window(size, window_axes[0].size, kernel_size, index.terms[window_axes[0]], -index.offset)
    return window if 0 <= window.pad < kernel_size and _find_end_padding(window, kernel_size) >= 0 else None


def lower_pooling(tensors: TensorTable, reduction: str, term: Expr, taps: Sequence[Axis]) -> LabelledArray | None:
    """Return the `reduction` of `term` over `taps` if that is a pooling, and otherwise None."""
    if term.op != "load" or term.data.fill != POOLING_FILLS.get(reduction):
        return None
    graph, tensor, indices = tensors.graph, term.data.tensor, term.indices
    candidates = [_find_window(index, size, taps) for index, size in zip(indices[2:], tensor.shape[2:], strict=True)]
    windows = list(filter(None, candidates))
    if not (
        0 < len(windows) == len(candidates) <= MAX_SPATIAL_RANK
        and all(map(Index.is_full_range, indices[:2], tensor.shape))
        and sum(len(index.terms) for index in indices) == len(term.axes)
        and set(taps) <= set(collect_axes(indices[2:]))
    ):
        return None
    kernel_shape = [window.kernel_size for window in windows]
    name = graph.add_node(
        "MaxPool" if reduction == "max" else "AveragePool",
        tensors.get_value(tensor),
        kernel_shape=kernel_shape,
        strides=[window.stride for window in windows],
        pads=[window.pad for window in windows] + list(map(_find_end_padding, windows, kernel_shape)),
        count_include_pad=None if reduction == "max" else 1,
    )
    groups = [[axis for axis in collect_axes([index]) if axis not in taps] for index in indices]
    result = LabelledArray.split_dims(graph, name, groups)
    return result if reduction == "max" else result.apply_operator("Mul", math.prod(kernel_shape))
