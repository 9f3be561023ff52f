"""Resize and Upsample. Interpolation is separable, so each axis is multiplied by a constant matrix."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context, require_constant, require_size
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.layers.resampling import repeat_elements, resample_axis
from leafsolve.ops.index import replace_item

Choice = TypeVar("Choice")

COORDINATE_DECIMALS = 9  # coordinates are rounded, so that a rounding error does not break a tie
ROUNDING_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _select_choice(name: str, value: str, choices: Mapping[str, Choice]) -> Choice:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, got '{value}'")
    return choices[value]


def _compute_coordinates(mode: str, input_size: int, output_size: int, scale: float, region: Array) -> Array:
    """Return the input coordinate of each output index. `region` is the relative start and end of a crop."""
    indices = np.arange(output_size)
    half_pixel = (indices + 0.5) / scale - 0.5
    fractions = indices / max(output_size - 1, 1)
    start, end = region
    transforms = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + (input_size - output_size / scale) / 2,
        "pytorch_half_pixel": half_pixel * (output_size > 1),
        "tf_half_pixel_for_nn": half_pixel + 0.5,
        "align_corners": fractions * (input_size - 1),
        "asymmetric": indices / scale,
        "tf_crop_and_resize": (start + (end - start) * (fractions + 0.5 * (output_size == 1))) * (input_size - 1),
    }
    coordinates: Array = _select_choice("coordinate_transformation_mode", mode, transforms)
    return coordinates.round(COORDINATE_DECIMALS)


def _evaluate_linear_kernel(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def _evaluate_cubic_kernel(distance: Array, a: float) -> Array:
    """Return the weights of cubic convolution (Keys, 1981)."""
    inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.asarray(np.select([distance <= 1, distance < 2], [inner, outer]))


def _compute_matrix(
    coordinates: Array, input_size: int, kernel: Callable[[Array], Array], width: float, exclude_outside: int
) -> Array:
    """Return each input element's weight at each of `coordinates`, for `kernel` stretched by the factor `width`."""
    radius = int(np.ceil(2 * width))
    taps = np.floor(coordinates).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    weights = kernel(np.abs(taps - coordinates[:, None]) / width)
    sources = taps.clip(0, input_size - 1)
    if exclude_outside:
        weights *= taps == sources
    sums = weights.sum(axis=1, keepdims=True)
    matrix = np.zeros((len(coordinates), input_size))
    np.add.at(matrix, (np.arange(len(coordinates))[:, None], sources), weights / np.where(sums, sums, 1))
    return matrix


def _compute_geometry(input_sizes: Array, scales: Array, sizes: Array, policy: str) -> tuple[Array, Array]:
    """Return the output size and the scale factor of each resized axis. One of `scales` and `sizes` is empty."""
    if sorted([scales.size, sizes.size]) != [0, input_sizes.size] or not np.all(np.append(scales, sizes) > 0):
        raise OptionError(f"requires either scales or sizes, with {input_sizes.size} positive values")
    if scales.size:  # the product is rounded to float32, where 10 times the nearest value to 0.7 is 7
        return np.floor(np.float32(input_sizes * scales)).astype(int), scales
    ratios = sizes / input_sizes
    policies = {"stretch": ratios, "not_larger": ratios.min(), "not_smaller": ratios.max()}
    scales = np.broadcast_to(_select_choice("keep_aspect_ratio_policy", policy, policies), ratios.shape)
    return np.floor(input_sizes * scales + 0.5).astype(int), scales


def _apply_matrix(context: Context, x: Operand, dim: int, matrix: Array) -> Operand:
    """Multiply axis `dim` of `x` by `matrix`."""
    output_size, input_size = matrix.shape
    factor, remainder = divmod(output_size, input_size)
    is_repetition = not remainder and np.all(matrix[np.arange(output_size), np.arange(output_size) // factor] == 1)
    if is_repetition and np.count_nonzero(matrix) == output_size:
        if factor == 1:
            return x
        counts = replace_item([1] * (x.ndim + 1), dim + 1, factor)
        return context.from_batch(repeat_elements(context.tape, context.to_batch(x[None]), counts))[0]
    if not context.is_batched(x):  # such as a table of position embeddings, which all samples share
        return np.moveaxis(np.tensordot(x, matrix, (dim, 1)), -1, dim)
    return context.from_batch(resample_axis(context.tape, context.to_batch(x[None]), dim + 1, matrix))[0]


def _read_vector(value: Operand, name: str) -> Array:
    return (
        np.zeros(0)
        if value is None
        else require_constant(np.asarray(value) if isinstance(value, list) else value, name).astype(float).ravel()
    )


@register("Resize", since=11)
def resize(
    x: Operand, roi: Operand = None, scales: Operand = None, sizes: Operand = None, /, *, context: Context,
    antialias: int = 0, axes: Sequence[int] | None = None, coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
) -> Operand:  # fmt: skip
    cubic_kernel = partial(_evaluate_cubic_kernel, a=cubic_coeff_a)
    kernel = _select_choice("mode", mode, {"nearest": None, "linear": _evaluate_linear_kernel, "cubic": cubic_kernel})
    round_coordinates = _select_choice("nearest_mode", nearest_mode, ROUNDING_FUNCTIONS)
    if kernel and context.output_dtypes[0] != np.float32:
        raise OptionError(f"mode '{mode}' is not supported for {context.output_dtypes[0]} values")
    dims = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    input_sizes = np.take(x.shape, dims)
    geometry = _compute_geometry(
        input_sizes, _read_vector(scales, "scales"), _read_vector(sizes, "sizes"), keep_aspect_ratio_policy
    )
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = _read_vector(roi, "roi").reshape(2, len(dims)).T if is_cropped else [np.arange(2)] * len(dims)

    is_outside = np.zeros((), bool)
    for dim, input_size, output_size, scale, region in zip(dims, input_sizes, *geometry, regions, strict=True):
        if (output_size, scale, *region) == (input_size, 1, 0, 1):
            continue
        require_size((output_size, input_size))
        require_size(replace_item(x.shape, dim, output_size))
        coordinates = _compute_coordinates(coordinate_transformation_mode, input_size, output_size, scale, region)
        if is_cropped:
            is_extrapolated = (coordinates < 0) | (coordinates > input_size - 1)
            is_outside = is_outside | is_extrapolated.reshape(replace_item([1] * x.ndim, dim, -1))
        if kernel:
            width = max(1 / scale, 1) if antialias else 1
            matrix = _compute_matrix(coordinates, input_size, kernel, width, exclude_outside)
        else:
            matrix = np.equal.outer(round_coordinates(coordinates).clip(0, input_size - 1), np.arange(input_size)) * 1.0
        x = _apply_matrix(context, x, dim, matrix)
    return np.where(is_outside, extrapolation_value, x) if is_outside.any() else x


@register("Resize", "Upsample")
def upsample(x: Operand, /, scales: Operand, *, context: Context, mode: str = "nearest") -> Operand:
    """Resize by the rules of opsets before 11, which have no attributes for coordinates and rounding."""
    if mode == "nearest" and (_read_vector(scales, "scales") < 1).any():
        raise OptionError("runtimes differ on nearest downsampling before opset 11: export with a later opset")
    return resize(
        x, None, scales, context=context, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
