"""Reads the pixels of a mask as integers, here called colours.

A colour is 0xTTRRGGBB, where TT is 255 − alpha. An index or an integer pixel from 0 to 255 is that grey level, and any
other integer is `INTEGER_OFFSET` plus its value.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError

if TYPE_CHECKING:
    from PIL import Image

WHITE = 0xFFFFFF
GREY_STEP = 0x010101  # the difference between two adjacent grey levels
INTEGER_OFFSET = 1 << 40

# What identifies a pixel's class. "raw" is "index", except that an integer pixel is read as 0xRRGGBB.
MaskMode = Literal["index", "rgb", "rgba", "alpha", "raw"]


def encode_integers(values: ArrayLike) -> Array:
    """Return the colours of the integer pixels `values`."""
    integers = np.asarray(values, np.int64)
    return np.where((integers >= 0) & (integers < 256), integers * GREY_STEP, integers + INTEGER_OFFSET)


def decode_integer(colour: int) -> int | None:
    """Return the grey level or integer that `colour` encodes, if any."""
    if colour >= INTEGER_OFFSET // 2:
        return colour - INTEGER_OFFSET
    return colour // GREY_STEP if 0 <= colour <= WHITE and colour % GREY_STEP == 0 else None


def pack_colours(rgba: Array) -> Array:
    """Return the colours of the (..., 4) pixels `rgba`. All fully transparent pixels have one colour."""
    red, green, blue, alpha = np.moveaxis(rgba.astype(np.int64), -1, 0)
    return np.asarray((255 - alpha) << 24 | (red << 16 | green << 8 | blue) * (alpha > 0))


def unpack_colours(colours: ArrayLike) -> Array:
    """Return `colours` as (..., 4) RGBA pixels."""
    return np.asarray((np.asarray(colours, np.int64)[..., None] >> [16, 8, 0, 24] & 255) ^ [0, 0, 0, 255])


def parse_colour(name: int | str) -> int:
    """Return the colour of an integer, of `#rrggbb` or of `#rrggbbaa`."""
    if isinstance(name, int):
        return int(encode_integers(name))
    return int(pack_colours(np.array(list(bytes.fromhex(name[1:].ljust(8, "f"))))))


def format_colour(colour: int, prefers_integer: bool = True) -> str:
    """Return `colour` as `parse_colour` takes it."""
    if (prefers_integer or colour >= INTEGER_OFFSET // 2) and (integer := decode_integer(colour)) is not None:
        return str(integer)
    return "#" + bytes(unpack_colours(colour).tolist()).hex().removesuffix("ff" if colour <= WHITE else "")


def read_colours(image: Image.Image, mode: MaskMode) -> Array:
    """Return the (H, W) colours of `image`, after its own EXIF rotation."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if mode == "raw" and image.mode.startswith("I"):
        return np.asarray(image, np.int64)
    if image.mode == "P" and mode in ("index", "raw"):
        return np.asarray(image, np.int64) * GREY_STEP
    if image.mode.startswith(("I", "F")) and mode != "raw":
        values = np.asarray(image)
        if image.mode == "F" and not (np.isfinite(values) & (np.floor(values) == values)).all():
            raise InputError("has pixel values that are not integers: save it with one integer per class")
        return encode_integers(values)
    if mode == "alpha":
        return np.asarray(image.convert("RGBA").getchannel("A"), np.int64) * GREY_STEP
    if mode == "rgba":
        return pack_colours(np.asarray(image.convert("RGBA")))
    content = image.convert("RGBA").tobytes("raw", "BGRA")
    return (np.frombuffer(content, "<i4").reshape(image.size[::-1]) & WHITE).astype(np.int64)
