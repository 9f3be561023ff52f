"""Decoding of image files to arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.memoization import memoize
from leafsolve.config import Options
from leafsolve.config.types import PositiveInt, ValueRange
from leafsolve.data.images.mask_alignment import MaskAlignment
from leafsolve.data.images.resizing import ResizeOptions


class ImageDecoding(Options):
    """How image files become an array of pixels."""

    shape: list[PositiveInt]  # (C, H, W)
    bgr: bool = False  # whether the channels are reversed
    resize: ResizeOptions | None = None  # by default, images are stretched to `shape`
    any_size: bool = False  # whether images keep their own size instead
    channels_last: bool = False  # whether the net takes (H, W, C)
    pixel_range: ValueRange | None = None  # black and white in images of more than 8 bits
    class_depth: PositiveInt | None = None  # of the class directories, if that was ambiguous
    mask_alignment: MaskAlignment | None = None  # of masks with their images, if that was ambiguous

    def decode(self, source_name: str, files: list[Any], labels: Any = None, fitting: bool = False) -> Dataset:
        """Decode `files` to the array `data`.

        Args:
            source_name: The name of the dataset in messages.
            files: Paths or Pillow images.
            labels: The label of each file, or None.
            fitting: Whether `pixel_range` can still be chosen, in which case an image that needs one raises
                `MissingPixelRangeError`.
        """
        from leafsolve.data.images.decoding import decode_images

        file_paths = list(map(str, files))
        arguments = (self._get_shape(files), self.bgr, self.pixel_range, fitting, self.resize)
        pixels = memoize("images", (file_paths, arguments), lambda: decode_images(files, *arguments))
        arrays = {"data": pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels}
        if labels is not None:
            arrays["label"] = np.array(labels)
        return Dataset(arrays, source_name, file_paths=file_paths)

    def create_converter(self, images: list[Any]) -> Callable[[Any, str], Array]:
        """Return a function from a Pillow image and its location to pixels. With `any_size`, `images` set the size."""
        from leafsolve.data.images.decoding import PixelConverter

        converter = PixelConverter(self._get_shape(images), self.bgr, self.pixel_range, resize_options=self.resize)
        axes = (1, 2, 0) if self.channels_last else (0, 1, 2)
        return lambda image, location: converter.convert_to_array(image, location).transpose(axes)

    def _get_shape(self, files: list[Any]) -> list[int]:
        from leafsolve.data.images.decoding import get_common_size

        return [self.shape[0], *get_common_size(files)] if self.any_size else self.shape
