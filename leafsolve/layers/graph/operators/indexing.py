"""Operators that select or replace elements by the values of another tensor."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context, require_constant, require_size
from leafsolve.layers.graph.operators.arithmetic import are_constant, guard_integers, has_integer_output
from leafsolve.layers.graph.operators.shapes import get_integer, slice_axes
from leafsolve.layers.graph.registry import Operand, register

# For each `reduction` of a scatter: the function of two elements, the reduction along an axis, and the identity.
SCATTER_REDUCTIONS: dict[str, tuple[np.ufunc, Callable[..., Operand], float]] = {
    "add": (np.add, np.sum, 0),
    "mul": (np.multiply, np.prod, 1),
    "max": (np.maximum, np.max, -math.inf),
    "min": (np.minimum, np.min, math.inf),
}


def _get_positions(shape: Sequence[int], dim: int) -> Operand:
    """Return the index along the non-negative axis `dim`, as a constant that broadcasts against `shape`."""
    return np.arange(shape[dim]).reshape(-1, *[1] * (len(shape) - 1 - dim))


def _take_along_axis(x: Operand, indices: Operand, dim: int, context: Context) -> Operand:
    """Like `np.take_along_axis` for non-negative `indices`. A traced index that is out of range gives NaN."""
    shape = [indices.shape[dim] if other == dim else size for other, size in enumerate(x.shape)]
    if not all(shape):
        return np.zeros(shape)
    if are_constant(x, indices):
        return np.take_along_axis(x, indices, dim)
    elements: Operand = context.to_array(x).gather(dim, context.to_array(indices).broadcast_to(shape))
    return elements.copy() if are_constant(indices) else np.where(_is_in_range(indices, x.shape[dim]), elements, np.nan)


def _is_in_range(indices: Operand, size: int) -> Operand:
    return (indices >= 0) & (indices < size)


def _ravel_indices(indices: Operand, shape: Sequence[int], context: Context) -> Operand:
    """Convert the last axis of `indices` to row-major offsets into `shape`, or to −1 where one is out of range."""
    offsets: Operand = np.zeros(indices.shape[:-1], int)
    for dim, size in enumerate(shape):
        index = context.wrap_indices(indices[..., dim], size)
        offsets = np.where(_is_in_range(index, size) & (offsets >= 0), offsets * size + index, -1)
    return offsets


register("Gather")(lambda x, indices, /, *, axis=0, context: context.take(x, indices, axis))


@register("GatherElements")
def gather_elements(x: Operand, indices: Operand, /, *, axis: int = 0, context: Context) -> Operand:
    dim = normalize_axis_index(axis, x.ndim)
    x = slice_axes(x, {other: slice(size) for other, size in enumerate(indices.shape) if other != dim})
    return _take_along_axis(x, context.wrap_indices(indices, x.shape[dim]), dim, context)


@register("GatherND")
def gather_slices(x: Operand, indices: Operand, /, *, batch_dims: int = 0, context: Context) -> Operand:
    stop = batch_dims + indices.shape[-1]
    batch_count, slice_size = math.prod(x.shape[:batch_dims]), math.prod(x.shape[stop:])
    offsets = _ravel_indices(indices, x.shape[batch_dims:stop], context).reshape(batch_count, -1, 1)
    slices = _take_along_axis(x.reshape(batch_count, -1, slice_size), offsets, 1, context)
    return slices.reshape(indices.shape[:-1] + x.shape[stop:])


def _scatter_constants(x: Operand, indices: Operand, updates: Operand, dim: int, combine: np.ufunc) -> Operand:
    """Return `x` combined with `updates` at `indices` along `dim`."""
    y = np.array(x)
    key = [indices if other == dim else _get_positions(updates.shape, other) for other in range(x.ndim)]
    combine.at(y, tuple(key), updates)
    return y


def _scatter_along_axis(
    x: Operand, indices: Operand, updates: Operand, dim: int, reduction: str, context: Context
) -> Operand:
    """Apply `updates` at the non-negative `indices` along `dim`. On other axes, `indices` may have size 1.

    With traced `indices`, or a `reduction` of traced values, every position is compared with every index.
    """
    if reduction == "none":  # find the last update of each element, and gather it
        numbers = np.broadcast_to(_get_positions(indices.shape, dim), indices.shape)
        shape = [x.shape[dim] if other == dim else size for other, size in enumerate(indices.shape)]
        sources = _scatter_along_axis(np.full(shape, -1), indices, numbers, dim, "max", context)
        return np.where(sources < 0, x, _take_along_axis(updates, np.maximum(sources, 0), dim, context))
    if reduction == "mean":  # the original element counts once
        total = _scatter_along_axis(x, indices, updates, dim, "add", context)
        count = _scatter_along_axis(np.ones(x.shape, int), indices, np.ones(updates.shape, int), dim, "add", context)
        return total // count if has_integer_output(context) else total / count
    if reduction not in SCATTER_REDUCTIONS:
        raise OptionError(f"reduction must be one of none, mean, {', '.join(SCATTER_REDUCTIONS)}, got '{reduction}'")
    combine, reduce_axis, identity = SCATTER_REDUCTIONS[reduction]
    if are_constant(x, indices, updates):
        return _scatter_constants(x, indices, updates, dim, combine)
    is_target = context.to_array(indices).expand_dims(dim) == _get_positions(x.shape, dim)[..., None]
    terms = np.where(is_target, np.expand_dims(updates, dim), identity)
    return combine(x, reduce_axis(terms, dim + 1))


@register("Scatter", "ScatterElements")
def scatter_elements(
    x: Operand, indices: Operand, updates: Operand, /, *, axis: int = 0, reduction: str = "none", context: Context
) -> Operand:
    if not updates.size:
        return x
    dim = normalize_axis_index(axis, x.ndim)
    # On other axes, `indices` may be smaller than `x`. Only that region of `x` changes.
    region = slice_axes(x, {other: slice(size) for other, size in enumerate(indices.shape) if other != dim})
    y = _scatter_along_axis(region, context.wrap_indices(indices, x.shape[dim]), updates, dim, reduction, context)
    if y.shape != x.shape:
        widths = [(0, size - region_size) for size, region_size in zip(x.shape, y.shape, strict=True)]
        y = np.where(np.pad(np.ones(y.shape, bool), widths), np.pad(y, widths), x)
    return guard_integers(y, context)


@register("ScatterND")
def scatter_slices(
    x: Operand, indices: Operand, updates: Operand, /, *, reduction: str = "none", context: Context
) -> Operand:
    if not updates.size:
        return x
    indexed_shape = x.shape[: indices.shape[-1]]
    offsets = _ravel_indices(indices, indexed_shape, context).reshape(-1, 1)
    slices = x.reshape(math.prod(indexed_shape), -1)
    y = _scatter_along_axis(slices, offsets, updates.reshape(len(offsets), -1), 0, reduction, context)
    return guard_integers(y.reshape(x.shape), context)


@register("OneHot")
def encode_one_hot(
    indices: Operand, depth: Operand, values: Operand, /, *, axis: int = -1, context: Context
) -> Operand:
    dim = normalize_axis_index(axis, indices.ndim + 1)
    depth = get_integer(depth, "depth")
    shape = (*indices.shape[:dim], depth, *indices.shape[dim:])
    require_size(shape)
    classes = np.expand_dims(np.trunc(indices), dim)
    if context.version >= 11:
        classes = np.where(classes < 0, classes + depth, classes)
    return np.where(classes == _get_positions(shape, dim), values[1], values[0])


@register("ReverseSequence")
def reverse_sequences(
    x: Operand, lengths: Operand, /, *, batch_axis: int = 1, time_axis: int = 0, context: Context
) -> Operand:
    lengths = lengths.reshape([-1 if dim == batch_axis else 1 for dim in range(x.ndim)])
    positions = _get_positions(x.shape, time_axis)
    return _take_along_axis(x, np.where(positions < lengths, lengths - 1 - positions, positions), time_axis, context)


@register("TopK")
def select_top_k(
    x: Operand, /, k: Operand, *, axis: int = -1, largest: int = 1, sorted: int = 1, context: Context
) -> tuple[Operand, Operand]:
    """The result is sorted even if `sorted` is 0, which allows any order. NaN ranks as infinity."""
    dim = normalize_axis_index(axis, x.ndim)
    if not 0 < (k := get_integer(k, "k")) <= x.shape[dim]:
        raise OptionError(f"k must be from 1 to {x.shape[dim]}, got {k}")
    keys = context.to_array(np.where(np.isnan(x), math.inf, x) * (1.0 if largest else -1.0)).copy()
    key, other_key = keys.expand_dims(dim + 1), keys.expand_dims(dim)
    other_position = _get_positions(x.shape, dim)
    is_earlier = context.to_array(other_position) < other_position[..., None]
    ranks = np.sum((other_key > key) | ((other_key == key) & is_earlier), dim + 1)
    indices = np.sum((np.expand_dims(ranks, dim) == other_position[:k, ..., None]) * other_position, dim + 1)
    return _take_along_axis(x, indices, dim, context), indices


@register("Compress")
def compress_array(x: Operand, condition: Operand, /, *, axis: int | None = None, context: Context) -> Operand:
    indices = np.flatnonzero(require_constant(condition, "condition"))
    return context.take(x.reshape(-1), indices, 0) if axis is None else context.take(x, indices, axis)


register("NonZero")(lambda x, /: np.argwhere(require_constant(x, "X")).T)
