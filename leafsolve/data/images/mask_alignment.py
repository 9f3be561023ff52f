"""Checks that each mask covers its image, and finds the masks that need their image's EXIF rotation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list, truncate_lines, warn

if TYPE_CHECKING:
    from PIL import Image

# What masks were drawn on: the image after its EXIF rotation, its stored pixels, or the upright image at any size.
MaskAlignment = Literal["upright", "stored", "stretched"]
Size = tuple[int, int]

UPRIGHT = 1  # the EXIF orientation without a rotation


def _read_geometry(image: Image.Image) -> tuple[Size, int]:
    """Return the upright size and the EXIF orientation of `image`."""
    from PIL import ExifTags

    from leafsolve.data.images.decoding import get_upright_size

    has_exif = image.format == "TIFF" or "exif" in image.info
    orientation = image.getexif().get(ExifTags.Base.Orientation) if has_exif else None
    return get_upright_size(image), int(orientation) if orientation and orientation in range(1, 9) else UPRIGHT


def _have_same_aspect(first: Size, second: Size) -> bool:
    """Return whether one size is a multiple of the other, up to rounding."""
    (width, height), (large_width, large_height) = sorted([first, second], key=max)
    return abs(width * large_height - height * large_width) <= max(large_width, large_height)


def find_mask_orientations(images: Sequence[str], masks: Sequence[str], alignment: MaskAlignment | None) -> list[int]:
    """Return the EXIF orientation to apply to each of `masks`. Raise `InputError` if one does not fit its image.

    Without `alignment`, the masks whose size fits in only one orientation decide for the others.
    """
    from leafsolve.data.images.decoding import TRANSPOSING_ORIENTATIONS, map_images

    if alignment == "stretched":
        return [UPRIGHT] * len(masks)
    geometries = [list(map_images(files, _read_geometry, "Listing images")) for files in (images, masks)]
    orientations, errors = [], []
    alignments: dict[int, set[str]] = {}  # those that fit, by the index of each rotated image
    for index, ((size, orientation), (mask_size, mask_orientation)) in enumerate(zip(*geometries, strict=True)):
        orientation = orientation if mask_orientation == UPRIGHT else UPRIGHT
        sizes = {"upright": size, "stored": size[::-1] if orientation in TRANSPOSING_ORIENTATIONS else size}
        matches = {name for name in sizes if alignment in (None, name) and _have_same_aspect(sizes[name], mask_size)}
        if not matches:
            width, height = sizes[alignment or "upright"]
            errors.append(f"{masks[index]}: is {mask_size[0]}×{mask_size[1]}, but {images[index]} is {width}×{height}")
        elif orientation != UPRIGHT:
            alignments[index] = matches
        orientations.append(orientation)
    if errors:
        hint = "A mask needs its image's aspect ratio. If it was stretched, pass --set data.mask_alignment=stretched"
        raise InputError("\n".join([*truncate_lines(errors, 10), hint]))

    common = {"upright", "stored"}.intersection(*alignments.values())
    if len(common) != 1 and (ambiguous := [images[index] for index in alignments if len(alignments[index]) > 1]):
        raise InputError(
            f"{format_list(ambiguous)}: the image has an EXIF rotation, and its mask fits with and without it. If the "
            "masks match the images as displayed, pass --set data.mask_alignment=upright; if they match the stored "
            "pixels, --set data.mask_alignment=stored"
        )
    rotated = {index for index, matches in alignments.items() if (common or matches) == {"stored"}}
    if rotated and not alignment:
        warn(f"{format_list([masks[index] for index in sorted(rotated)])}: rotated by the EXIF tag of the image")
    return [orientation if index in rotated else UPRIGHT for index, orientation in enumerate(orientations)]


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return the (H, W) `pixels` as they are displayed with the EXIF `orientation`."""
    flipped_axes = ((), (1,), (0, 1), (0,))[(orientation - 1) % 4]
    return np.flip(pixels.T if orientation > 4 else pixels, flipped_axes)
