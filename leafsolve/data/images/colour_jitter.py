"""Brightness, contrast, saturation and hue, as torchvision's `ColorJitter` defines them for float tensors."""

import numpy as np

from leafsolve.base.arrays import Array

LUMA_WEIGHTS = (0.2989, 0.587, 0.114)  # torchvision's
BLOCK_VALUES = 2**17  # images are processed in blocks that fit the cache


def _convert_to_grey(images: Array) -> Array:
    if images.shape[1] == 1:
        return images
    return np.asarray(sum(weight * images[:, [channel]] for channel, weight in enumerate(LUMA_WEIGHTS)))


def _blend_images(images: Array, base: Array | float, change: Array) -> Array:
    """Scale the difference between `images` and `base` by 1 + `change`."""
    result = images * (1 + change)
    result -= base * change
    return np.asarray(result.clip(0, 1, out=result))


def _adjust_brightness(images: Array, change: Array) -> Array:
    return _blend_images(images, 0, change)


def _adjust_contrast(images: Array, change: Array) -> Array:
    means = _convert_to_grey(images).reshape(len(images), -1).mean(axis=1)
    return _blend_images(images, means.reshape(change.shape), change)


def _adjust_saturation(images: Array, change: Array) -> Array:
    return _blend_images(images, _convert_to_grey(images), change)


def _adjust_hue(images: Array, turns: Array) -> Array:
    if images.shape[1] == 1:
        return images
    red, green, blue = np.split(images, 3, axis=1)
    value = images.max(axis=1, keepdims=True)
    chroma = value - images.min(axis=1, keepdims=True)
    hue = np.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = np.where(value == red, green - blue, hue) / (6 * chroma + 1e-30) + turns
    distances = hue - np.array([0, 1 / 3, 2 / 3], np.float32)[:, None, None]  # from each primary colour, in turns
    distances -= np.rint(distances)
    return np.asarray(value - chroma * (6 * np.abs(distances) - 1).clip(0, 1))


ADJUSTMENTS = (_adjust_brightness, _adjust_contrast, _adjust_saturation, _adjust_hue)


def jitter_colours(images: Array, changes: Array, orders: Array, white: float) -> Array:
    """Return the (N, C, H, W) grey or RGB `images` adjusted, in their dtype.

    Args:
        images: Pixels from 0 to `white`.
        changes: (N, 4): the factors of brightness, contrast and saturation, each minus 1, and the hue shift in turns.
        orders: (N, 4): the indices of those adjustments, in the order in which each image gets them.
        white: The value of a white pixel.
    """
    result = np.empty_like(images)
    changes = changes.astype(np.float32)[..., None, None, None]
    block_size = max(BLOCK_VALUES // images[0].size, 1)
    for start in range(0, len(images), block_size):
        block = slice(start, start + block_size)
        pixels = np.divide(images[block], white, dtype=np.float32, order="C")
        for indices in orders[block].T:
            for index, adjust in enumerate(ADJUSTMENTS):
                change = changes[block, index]
                if (selected := np.flatnonzero((indices == index) & (change.ravel() != 0))).size:
                    pixels[selected] = adjust(pixels[selected], change[selected])
        pixels *= white
        result[block] = pixels if images.dtype.kind == "f" else np.rint(pixels)
    return result
