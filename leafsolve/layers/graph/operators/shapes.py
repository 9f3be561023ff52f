"""Operators that rearrange elements by shapes and attributes alone, and those that create constants."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context, require_constant, require_size
from leafsolve.layers.graph.definition import STOP_GRADIENT
from leafsolve.layers.graph.operators.arithmetic import are_constant
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import TracedArray, detach


def get_integers(value: Operand, name: str) -> list[int]:
    """Return the elements of the attribute or constant input `name`."""
    return [int(item) for item in np.ravel(require_constant(value, name))]


def get_integer(value: Operand, name: str) -> int:
    """Return the single element of the attribute or constant input `name`."""
    if len(items := get_integers(value, name)) != 1:
        raise OptionError(f"{name} must have one element, got {items}")
    return items[0]


def slice_axes(x: Operand, slices: Mapping[int, slice]) -> Operand:
    """Apply `slices` to their non-negative axes. An empty result is a constant, since no traced array is empty."""
    key: Operand = (*(slices.get(dim, slice(None)) for dim in range(x.ndim)), ...)
    placeholder = np.broadcast_to(0, x.shape)[key]
    return x[key] if placeholder.size else placeholder


def _require_result_size(x: Operand, shape: Sequence[int]) -> None:
    """Limit the `shape` of a result before it is allocated, if it is a constant like `x`."""
    if are_constant(x):
        require_size(shape)


def broadcast_array(x: Operand, shape: Sequence[int]) -> Operand:
    """Like `np.broadcast_to`, but check the size first. An empty result is a constant."""
    _require_result_size(x, shape)
    return np.broadcast_to(x, shape) if all(shape) else np.zeros(shape)


def concatenate_arrays(inputs: Sequence[Operand], axis: int) -> Operand:
    """Like `np.concatenate`, for traced arrays and constants that may be empty."""
    return np.concatenate([x for x in inputs if x.size] or inputs, axis)


def split_array(x: Operand, sizes: Sequence[int], axis: int) -> list[Operand]:
    """Return the consecutive parts of `x` that have `sizes` along `axis`."""
    dim = normalize_axis_index(axis, x.ndim)
    if sum(sizes) != x.shape[dim] or min(sizes, default=0) < 0:
        raise OptionError(f"cannot split axis {axis} of shape {x.shape} into sizes {list(sizes)}")
    return [slice_axes(x, {dim: slice(*bounds)}) for bounds in pairwise(accumulate(sizes, initial=0))]


register("Identity")(lambda x, /: x)
register(STOP_GRADIENT)(lambda x, /: detach(x) if isinstance(x, TracedArray) else x)
register("Shape")(lambda x, /, *, start=0, end=None: np.array(x.shape[start:end], np.int64))
register("Size")(lambda x, /: np.array(x.size, np.int64))
register("Transpose")(lambda x, /, *, perm=(): x.transpose(perm or range(x.ndim)[::-1]))
register("Flatten")(lambda x, /, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
register("Squeeze")(lambda x, /, axes=None: x.squeeze(None if axes is None else tuple(get_integers(axes, "axes"))))
register("Unsqueeze")(lambda x, /, axes: np.expand_dims(x, tuple(get_integers(axes, "axes"))))
register("Concat")(lambda *inputs, axis: concatenate_arrays(inputs, axis))


@register("Reshape")
def reshape_array(x: Operand, shape: Operand, /, *, allowzero: int = 0, context: Context) -> Operand:
    sizes = get_integers(shape, "shape")
    sizes = [size if size or allowzero else x.shape[dim] for dim, size in enumerate(sizes)]
    return x.reshape(sizes) if isinstance(x, np.ndarray) else context.builder.reshape(x, sizes)


@register("Expand")
def expand_array(x: Operand, shape: Operand, /) -> Operand:
    return broadcast_array(x, np.broadcast_shapes(x.shape, tuple(get_integers(shape, "shape"))))


@register("Tile")
def tile_array(x: Operand, repeats: Operand, /) -> Operand:
    pairs = list(zip(get_integers(repeats, "repeats"), x.shape, strict=True))
    tiles = broadcast_array(np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), [n for pair in pairs for n in pair])
    return tiles.reshape(list(map(math.prod, pairs)))


@register("Slice")
def slice_array(x: Operand, /, starts: Operand, ends: Operand, axes: Operand = None, steps: Operand = None) -> Operand:
    starts = get_integers(starts, "starts")
    dims = normalize_axis_tuple(range(len(starts)) if axes is None else get_integers(axes, "axes"), x.ndim)
    steps = [1] * len(starts) if steps is None else get_integers(steps, "steps")
    ranges = zip(dims, starts, get_integers(ends, "ends"), steps, strict=True)
    # Unlike Python, ONNX clamps a start before the first element to it for negative steps too.
    return slice_axes(x, {dim: slice(max(start, -x.shape[dim]), end, step) for dim, start, end, step in ranges})


@register("Split")
def split_outputs(
    x: Operand, /, split: Operand = None, *, axis: int = 0, num_outputs: int | None = None, context: Context
) -> tuple[Operand, ...]:
    if split is not None:
        return tuple(split_array(x, get_integers(split, "split"), axis))
    count = num_outputs or context.output_count
    size = -(-x.shape[axis] // count)
    return tuple(split_array(x, [size] * (count - 1) + [x.shape[axis] - size * (count - 1)], axis))


@register("Pad")
def pad_array(
    x: Operand, /, pads: Operand, value: Operand = None, axes: Operand = None, *,
    mode: str = "constant", context: Context,
) -> Operand:  # fmt: skip
    """Negative `pads` crop."""
    dims = normalize_axis_tuple(range(x.ndim) if axes is None else get_integers(axes, "axes"), x.ndim)
    widths = np.zeros((x.ndim, 2), int)
    widths[list(dims)] = np.reshape(get_integers(pads, "pads"), (2, len(dims))).T
    shape = tuple((widths.sum(axis=1) + x.shape).tolist())
    if min(shape, default=0) < 0:
        raise OptionError(f"pads {get_integers(pads, 'pads')} crop more elements than shape {x.shape} has")
    crops = [slice(max(-before, 0), min(after, 0) or None) for before, after in widths.tolist()]
    widths = np.maximum(widths, 0)
    _require_result_size(x, widths.sum(axis=1) + x.shape)
    if mode == "constant":
        value = value if value is not None and getattr(value, "size", True) else 0
        if widths.any():
            source: Operand = x if are_constant(value) else context.to_array(x)
            x = np.pad(source, widths, constant_values=value)
        return slice_axes(x, dict(enumerate(crops)))
    if mode not in ("edge", "reflect", "wrap"):
        raise OptionError(f"mode must be 'constant', 'edge', 'reflect' or 'wrap', got '{mode}'")
    x = slice_axes(x, dict(enumerate(crops)))
    for dim in np.flatnonzero(widths.any(axis=1)).tolist():
        x = context.take(x, np.pad(np.arange(x.shape[dim]), widths[dim], mode), dim)  # type: ignore[call-overload]
    return x


def _get_block_order(mode: str) -> tuple[int, ...]:
    """Return the order in which the depth layout has the axes (N, C, H, block row, W, block column)."""
    if mode not in ("DCR", "CRD"):
        raise OptionError(f"mode must be 'DCR' or 'CRD', got '{mode}'")
    return (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)


@register("SpaceToDepth")
def move_space_to_depth(x: Operand, /, *, blocksize: int, mode: str = "DCR") -> Operand:
    n, channels, height, width = x.shape
    blocks = x.reshape(n, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.transpose(_get_block_order(mode)).reshape(n, -1, height // blocksize, width // blocksize)


@register("DepthToSpace")
def move_depth_to_space(x: Operand, /, *, blocksize: int, mode: str = "DCR") -> Operand:
    n, channels, height, width = x.shape
    order = _get_block_order(mode)
    sizes = (n, channels // blocksize**2, height, blocksize, width, blocksize)
    blocks = x.reshape([sizes[dim] for dim in order]).transpose(np.argsort(order))
    return blocks.reshape(n, -1, height * blocksize, width * blocksize)


@register("Trilu")
def select_triangle(x: Operand, k: Operand = None, /, *, upper: int = 1, context: Context) -> Operand:
    rows, columns = np.arange(x.shape[-2])[:, None], np.arange(x.shape[-1])
    diagonals = columns - (rows if are_constant(x) else context.to_array(rows))
    k = 0 if k is None else k.reshape(())
    return np.where(diagonals >= k if upper else diagonals <= k, x, 0)


@register("ConstantOfShape")
def create_constant(shape: Operand, /, *, value: Operand = 0.0) -> Operand:
    return broadcast_array(np.reshape(value, ()), get_integers(shape, "shape"))


@register("EyeLike")
def create_identity(x: Operand, /, *, dtype: int | None = None, k: int = 0) -> Operand:
    """`dtype` determines the type of the output, to which the interpreter casts."""
    require_size(x.shape)
    return np.eye(x.shape[0], x.shape[1], k)


@register("Range")
def create_range(start: Operand, limit: Operand, delta: Operand, /, *, stash_type: int = 1) -> Operand:
    """`stash_type` has no effect, since each element is computed in float64."""
    start, limit, delta = (
        require_constant(value, name).item() for name, value in (("start", start), ("limit", limit), ("delta", delta))
    )
    if not delta:
        raise OptionError("delta must not be 0")
    count = max(math.ceil((limit - start) / delta), 0)
    require_size((count,))
    return start + np.arange(count) * delta
