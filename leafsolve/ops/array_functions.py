"""Padding, scans and index reductions of traced arrays, with NumPy's signatures."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from leafsolve.ops.expr import Expr, Value, where
from leafsolve.ops.index import Index, axes, replace_item
from leafsolve.ops.reductions import min_over

if TYPE_CHECKING:
    from leafsolve.ops.arrays import AxisArgument, TracedArray

SCAN_RADIX = 8  # the number of elements that one pass of a scan combines


def _load_padded(x: TracedArray, indices: Sequence[Index], fill: Value) -> Expr:
    """Return the element of `x` at `indices`, or `fill` where they are out of bounds."""
    value = x.load_at(*indices)
    for index, size in zip(indices, x.shape, strict=True):
        value = where(index >= 0, where(index < size, value, fill), fill)
    return value


def pad(x: TracedArray, pad_width: Any, *, constant_values: Any = 0) -> TracedArray:
    """Like `np.pad` in constant mode, with one value for all axes."""
    before, after = np.broadcast_to(pad_width, (x.ndim, 2)).T
    fill = x.builder.to_array(constant_values)
    if fill.size != 1 or np.any(np.less(pad_width, 0)):
        raise ValueError(f"pad: expected widths of at least 0 and one value, got {pad_width} and shape {fill.shape}")
    indices = axes((before + x.shape + after).tolist())
    source_indices = list(map(operator.sub, indices, before.tolist()))
    return x.builder.compute_array(indices, _load_padded(x, source_indices, fill.value))


def accumulate(x: TracedArray, axis: int, combine: Callable[[Expr, Expr], Expr], identity: float) -> TracedArray:
    """Return the inclusive scan of `x` along `axis` with the associative `combine`, in logarithmically many passes."""
    dim = normalize_axis_index(axis, x.ndim)
    stride = 1
    while stride < x.shape[dim]:
        indices = axes(x.shape)
        shifts = range(0, x.shape[dim], stride)[:SCAN_RADIX]
        terms = [_load_padded(x, replace_item(indices, dim, indices[dim] - shift), identity) for shift in shifts]
        x = x.builder.compute_array(indices, reduce(combine, terms))
        stride *= SCAN_RADIX
    return x


def _list_dims(x: TracedArray, axis: AxisArgument) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def prod(x: TracedArray, axis: AxisArgument = None, *, keepdims: bool = False) -> TracedArray:
    """Like `np.prod`."""
    dims = _list_dims(x, axis)
    for dim in dims:
        x = accumulate(x, dim, operator.mul, 1)[*[slice(None)] * dim, -1:]
    return x if keepdims else x.squeeze(dims)


def flip(x: TracedArray, axis: AxisArgument = None) -> TracedArray:
    """Like `np.flip`."""
    return x[tuple(slice(None, None, -1 if dim in _list_dims(x, axis) else 1) for dim in range(x.ndim))]


def argmax(x: TracedArray, axis: int, *, keepdims: bool = False) -> TracedArray:
    """Like `np.argmax`, but `axis` is required."""
    dim = normalize_axis_index(axis, x.ndim)
    indices = axes(x.shape)
    output_indices = replace_item(indices, dim, Index.of(0))
    element = x.load_at(*indices)  # stores a computed `x`, so that it rounds as its maximum does
    is_maximum = (element == x.max(dim, keepdims=True).load_at(*output_indices)) | (element != element)
    first_index = min_over([indices[dim]], where(is_maximum, indices[dim], x.shape[dim]))
    result = x.builder.compute_array(output_indices, first_index)
    return result if keepdims else result.squeeze(dim)


# The NumPy functions that these implement, by name.
ARRAY_FUNCTIONS: dict[str, Callable[..., TracedArray]] = {
    "argmax": argmax,
    "argmin": lambda x, axis, *, keepdims=False: argmax(-x, axis, keepdims=keepdims),
    "cumprod": lambda x, axis: accumulate(x, axis, operator.mul, 1),
    "cumsum": lambda x, axis: accumulate(x, axis, operator.add, 0),
    "flip": flip,
    "pad": pad,
    "prod": prod,
}
