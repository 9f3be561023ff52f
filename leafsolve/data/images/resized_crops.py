"""Random resized crops, as in torchvision's `RandomResizedCrop`."""

import math
from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array

MAX_ASPECT_CHANGE = 4 / 3
ATTEMPT_COUNT = 10


def draw_boxes(
    rng: np.random.Generator, count: int, size: Sequence[int], output_size: Sequence[int], areas: Sequence[float]
) -> Array:
    """Return the top, left, height and width of `count` boxes within an image of `size`.

    A box covers a fraction of the image between the two `areas`, and its aspect ratio is near that of `output_size`.
    If no attempt fits, the box is the whole image.
    """
    sizes = np.tile(size, (count, 1))
    pending = np.arange(count)
    for _ in range(ATTEMPT_COUNT):
        area = math.prod(size) * rng.uniform(areas[0], areas[1], len(pending))
        aspect = output_size[1] / output_size[0] * MAX_ASPECT_CHANGE ** rng.uniform(-1, 1, len(pending))
        candidates = np.rint(np.sqrt([area / aspect, area * aspect])).T.clip(1, None)
        fits = (candidates <= size).all(axis=1)
        sizes[pending[fits]] = candidates[fits]
        pending = pending[~fits]
    return np.hstack([rng.integers(size - sizes + 1), sizes])


def resize_crops(images: Array, boxes: Array, output_size: Sequence[int], interpolates: bool) -> Array:
    """Return the box of each of `images` at `output_size`: bilinear if `interpolates`, else the nearest pixels."""
    result = np.empty((*images.shape[:-2], *output_size), images.dtype)
    resize = _resize_bilinear if interpolates else _resize_nearest
    for index, (top, left, height, width) in enumerate(boxes.tolist()):
        result[index] = resize(images[index, ..., top : top + height, left : left + width], *output_size)
    return result


def _resize_nearest(image: Array, height: int, width: int) -> Array:
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(image.shape[-2:], (height, width), strict=True)
    )
    return np.asarray(image.take(rows, axis=-2).take(columns, axis=-1))


def _resize_bilinear(image: Array, height: int, width: int) -> Array:
    from PIL import Image

    planes = np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
    resized = np.array(
        [np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR)) for plane in planes]
    )
    return np.rint(resized) if resized.dtype.kind == "f" != image.dtype.kind else resized
