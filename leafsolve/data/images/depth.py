"""Reads the exact pixel values of high-depth images: those that are signed, float, or have over 8 bits per channel."""

import re

import numpy as np
from PIL import Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError

TIFF_UNSIGNED = (1,)
TIFF_SIGNED = (2,)
RGB16_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")  # raw modes of which Pillow keeps only the high bytes
OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def read_high_depth_pixels(image: Image.Image) -> Array | None:
    """Return the upright (C, H, W) pixels of `image`, or None if it is unsigned 8-bit. It must not be loaded yet."""
    tags = getattr(image, "tag_v2", {})
    if image.mode in ("RGB", "RGBA"):
        low_bytes = _read_low_bytes(image) if isinstance(image, ImageFile.ImageFile) else None
        if low_bytes is None:
            return None
        high_bytes = _read_upright_pixels(image)[..., :3].astype(np.uint16)
        return np.asarray(high_bytes << 8 | low_bytes).transpose(2, 0, 1)
    if image.mode == "L" and tags.get(SAMPLEFORMAT) == TIFF_SIGNED:
        return _read_upright_pixels(image).view(np.int8)[None]
    if not image.mode.startswith(("I", "F")):
        return None
    pixels = _read_upright_pixels(image)
    if not np.isfinite(pixels).all():
        raise InputError("contains NaN or infinity")
    is_32_bit = image.mode == "I" and tags.get(BITSPERSAMPLE) == (32,)
    is_uint32 = is_32_bit and tags.get(SAMPLEFORMAT, TIFF_UNSIGNED) == TIFF_UNSIGNED
    return (pixels.view(np.uint32) if is_uint32 else pixels)[None]


def _read_upright_pixels(image: Image.Image) -> Array:
    return np.asarray(ImageOps.exif_transpose(image))


def _swap_byte_order(decoder_args: object) -> object:
    if isinstance(decoder_args, tuple):
        return (_swap_byte_order(decoder_args[0]), *decoder_args[1:])
    return RGB16_RAW_MODE.sub(lambda match: match[1] + OPPOSITE_BYTE_ORDER[match[2]], str(decoder_args))


def _read_low_bytes(image: ImageFile.ImageFile) -> Array | None:
    """Return the low bytes of a 16-bit colour image, by decoding its file with the opposite byte order."""
    if not (image.tile and RGB16_RAW_MODE.search(str(image.tile[0].args))):
        return None
    with Image.open(image.filename) as copy:
        copy.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in copy.tile]  # type: ignore[arg-type]
        return _read_upright_pixels(copy)[..., :3]
