"""Converts between mask images and per-pixel class indices."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array, Dataset, allocate_array
from leafsolve.base.errors import InputError
from leafsolve.base.files import replace_atomically
from leafsolve.config import Options
from leafsolve.data.images.mask_alignment import MaskAlignment, apply_orientation, find_mask_orientations
from leafsolve.data.images.mask_colours import (
    GREY_STEP,
    WHITE,
    MaskMode,
    decode_integer,
    format_colour,
    parse_colour,
    read_colours,
    unpack_colours,
)
from leafsolve.data.images.soft_edges import assign_nearest

if TYPE_CHECKING:
    from PIL import Image

MAX_CLASS_COUNT = 256
VOID_LABEL = 255  # of unlabelled pixels, in PASCAL VOC, Cityscapes and most other sets
MAX_SPARSE_INDEX = 40  # class indices up to this may have any gaps; larger values with gaps are grey levels


class MaskOptions(Options):
    """The keys under `data` that describe masks."""

    ignore_label: int | None = None
    mask_classes: list[int | Annotated[str, Field(pattern=r"^#([0-9a-fA-F]{2}){3,4}$")]] | None = None
    mask_alignment: MaskAlignment | None = None


def is_void_convention(values: Collection[int]) -> bool:
    """Return whether the distinct mask `values` are two or more class indices and `VOID_LABEL`, not grey levels."""
    indices = set(values) - {VOID_LABEL}
    if VOID_LABEL not in values or not 2 <= len(indices) < VOID_LABEL:
        return False
    has_consecutive_indices = any(index + 1 in indices for index in indices)
    return max(indices) < VOID_LABEL - 1 and (max(indices) <= MAX_SPARSE_INDEX or has_consecutive_indices)


def _resize_nearest(pixels: Array, size: Sequence[int]) -> Array:
    indices = [((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, pixels.shape, strict=True)]
    return pixels[np.ix_(*indices)]


class MaskPalette(Options):
    """The colour of each class, as `mask_colours` encodes it."""

    colours: list[int]
    mode: MaskMode = "rgb"
    soft: bool = False  # whether pixels of other colours are assigned to the nearest class
    entries: list[tuple[int, int]] = []  # noqa: RUF012 (in the mode "index", each index and its RGB colour)
    ignored: list[int] = []  # noqa: RUF012 (the colours that are no class)
    ignore_label: int | None = None  # the label of their pixels

    @property
    def is_grey(self) -> bool:
        return all(decode_integer(colour) is not None for colour in self.colours)

    @property
    def classes(self) -> list[str]:
        """The class names: indices or grey levels, or else hexadecimal colours."""
        is_grey = self.is_grey
        return [format_colour(colour, is_grey) for colour in self.colours]

    def ignore_colour(self, colour: int, label: int) -> MaskPalette:
        """Return a copy in which `colour` is no class, and all ignored pixels have `label`."""
        colours = [other for other in self.colours if other != colour]
        ignored = sorted({*self.ignored, colour})
        return self.model_copy(update={"colours": colours, "ignored": ignored, "ignore_label": label})

    def ignore_value(self, value: int) -> MaskPalette:
        """Return a copy that labels the pixels of the mask value `value` with that number, for a loss to ignore.

        If the masks have no such value, it is the index of a class.
        """
        colour = parse_colour(value)
        colours = [other for other in self.colours if other != colour]
        if not 0 <= value < len(colours):
            return self.ignore_colour(colour, value)
        if colour in self.colours:
            colours.insert(value, colour)  # the label is a class index too, so the colour must be that class
        return self.model_copy(update={"colours": colours, "ignore_label": value})

    def add_labels(self, dataset: Dataset, files: Sequence[str], alignment: MaskAlignment | None) -> Dataset:
        """Return `dataset` with the mask `files` as the array `label`, rotated and resized to its images."""
        from leafsolve.data.images.decoding import map_images

        size = dataset.arrays["data"].shape[2:]
        orientations = dict(zip(files, find_mask_orientations(dataset.file_paths or (), files, alignment), strict=True))
        dtype = np.uint8 if 0 <= (self.ignore_label or 0) < 256 else np.int32
        label_by_position = np.array([*range(len(self.colours)), *[self.ignore_label] * len(self.ignored)], dtype)

        def read_labels(image: Image.Image) -> Array:
            orientation = orientations[vars(image)["filename"]]
            return np.asarray(label_by_position[self._find_positions(image, orientation, size)])

        labels = allocate_array((len(files), *size), dtype)
        for index, values in enumerate(map_images(files, read_labels, "Reading masks")):
            labels[index] = values
        return replace(dataset, arrays={**dataset.arrays, "label": labels})

    def _find_positions(self, image: Image.Image, orientation: int, size: Sequence[int]) -> Array:
        """Return the position of each pixel's colour in `colours` followed by `ignored`, at the (H, W) `size`."""
        if self.soft:
            pixels = apply_orientation(read_colours(image, self.mode), orientation)
            if self.mode == "raw":
                return _resize_nearest((pixels >> 8) % 256 // 128, size)  # thresholds the green channel
            return _resize_nearest(assign_nearest(pixels, [*self.colours, *self.ignored]), size)
        for mode, colours in self._list_encodings(image):
            pixels = _resize_nearest(apply_orientation(read_colours(image, mode), orientation), size)
            order = np.argsort(colours, kind="stable")
            positions = order[np.searchsorted(colours, pixels, sorter=order).clip(max=len(order) - 1)]
            unknown_colours = pixels[np.take(colours, positions) != pixels]
            if not unknown_colours.size:
                return np.asarray(positions)
        hint = "; if it marks unlabelled pixels, train with data.ignore_label: 255" if WHITE in unknown_colours else ""
        raise InputError(f"has the colour {format_colour(int(unknown_colours[0]))}, which is no class{hint}")

    def _list_encodings(self, image: Image.Image) -> list[tuple[MaskMode, list[int]]]:
        """Return the modes to try for `image`, each with the colours of the classes and the ignored ones in it.

        Classes that are indices are matched by RGB colour in a file that has another palette.
        """
        colours = [*self.colours, *self.ignored]
        entries = dict(self.entries)
        rgb_colours = [entries.get(colour, colour) for colour in colours]
        if not entries or len(set(rgb_colours)) < len(colours):
            return [(self.mode, colours)]
        if image.mode == "P":
            return [("rgb", rgb_colours), ("rgb", colours)]
        return [("index", colours), ("rgb", rgb_colours)]

    def write_mask(self, class_indices: Array, size: tuple[int, int], path: Path) -> None:
        """Write the (H, W) `class_indices` to `path` as a PNG of `size`, which is (width, height)."""
        from PIL import Image

        if self.is_grey:
            values = np.array([decode_integer(colour) for colour in self.colours])
            pixels = values.astype(np.uint8 if 0 <= values.min() <= values.max() < 256 else np.uint16)
        else:
            pixels = unpack_colours(self.colours)[:, : 4 if self.mode == "rgba" else 3].astype(np.uint8)
        image = Image.fromarray(pixels[_resize_nearest(class_indices, size[::-1])])
        if self.entries and image.mode == "L":
            entries = dict(self.entries)
            table = [entries.get(index * GREY_STEP, index * GREY_STEP) for index in range(256)]
            image.putpalette(unpack_colours(table)[:, :3].ravel().tolist())
        elif self.mode == "alpha":
            image = Image.merge("LA", [image, image])
        with replace_atomically(path) as temporary_path:
            image.save(temporary_path, "PNG")
