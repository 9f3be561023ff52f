"""Scaling and cropping of input arrays."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from leafsolve.base.arrays import Array, ChannelScaling, Dataset, needs_float64, scale_values
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn
from leafsolve.config import Options
from leafsolve.config.types import FloatList, PositiveInt


class InputScaling(Options):
    """Each of `arrays` becomes (x − `mean`) · `scale` / `std`."""

    arrays: list[str] = []  # noqa: RUF012
    mean: FloatList = [0.0]  # noqa: RUF012
    mean_shape: list[PositiveInt] | None = None  # if `mean` is a whole sample, rather than one value per channel
    scale: float = 1.0
    std: FloatList = [1.0]  # noqa: RUF012

    def get_coefficients(self, shape: tuple[int, ...], channels_last: bool = False) -> tuple[Array, Array]:
        """Return the mean and the factor, shaped to broadcast against a batch of `shape`.

        The mean is float64 if float32 would lose the differences between values.
        """
        mean = np.array(self.mean)
        is_per_channel = not self.mean_shape and len(self.std) in (1, len(mean))
        if not (is_per_channel and needs_float64(mean * self.scale, self.std)):
            mean = mean.astype(np.float32)
        channel_shape = (-1,) if channels_last else (-1, *[1] * (len(shape) - 2))
        mean = mean.reshape(self.mean_shape or channel_shape)
        factor = np.divide(self.scale, self.std).astype(np.float32).reshape(channel_shape)

        if self.mean_shape and mean.shape != shape[1:]:
            raise InputError(f"the mean has shape {mean.shape}, but the samples have {shape[1:]}")
        channel_counts = shape[-1:] if channels_last else shape[1:2]
        lengths = {len(factor)} if self.mean_shape else {len(mean), len(factor)}
        if not lengths <= {1, *channel_counts}:
            raise InputError(
                f"mean and std should be one number, or one for each channel, but they have {len(mean)} and "
                f"{len(factor)} for samples of shape {shape[1:]}, channels {'last' if channels_last else 'first'}"
            )
        return mean, factor

    def apply(self, dataset: Dataset, channels_last: bool = False) -> Dataset:
        """Return `dataset` with its batches scaled: on the device for bytes, and otherwise on the host."""
        transforms = dict(dataset.transforms)
        pixel_scaling = {}
        for name in (name for name in self.arrays if name in dataset.arrays):
            array = dataset.arrays[name]
            mean, factor = self.get_coefficients(array.shape, channels_last)
            if array.dtype == np.uint8 and not (self.mean_shape or channels_last):
                pixel_scaling[name] = ChannelScaling(tuple(mean.ravel().tolist()), tuple(factor.ravel().tolist()))
            elif mean.any() or (factor != 1).any():
                transforms[name] = partial(_scale_batch, mean=mean, factor=factor)
        if transforms == dataset.transforms and pixel_scaling == dataset.pixel_scaling:
            return dataset
        return replace(dataset, transforms=transforms, pixel_scaling=pixel_scaling)

    def warn_if_prescaled(self, dataset: Dataset) -> None:
        """Warn if `dataset` has pixels from 0 to 1 that would be divided by 255 again."""
        pixels = dataset.arrays.get("data")
        if self.scale == 1 / 255 and pixels is not None and pixels.dtype.kind == "f" and 0 < pixels[:16].max() <= 1:
            warn(f"{dataset.source}: its values go up to 1, but the model takes pixels from 0 to 255, and scales them")


def _scale_batch(batch: Array, mean: Array, factor: Array) -> Array:
    return np.asarray(scale_values(batch, mean, factor), np.float32)


class CenterCrop(Options):
    """Outside training, the net gets the central (H, W) `size` of images that were `source_size` in training."""

    size: list[PositiveInt]
    source_size: list[PositiveInt]

    def apply(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with its images cropped."""
        return replace(dataset, crop_size=tuple(self.size))

    def get_source_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape before cropping of a sample that the net gets in `shape`."""
        return (*shape[:-2], *self.source_size) if list(shape[-2:]) == self.size else shape
