"""The input transform of arrays and images."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import warn
from leafsolve.data.images.masks import MaskOptions
from leafsolve.data.options import DataOptions
from leafsolve.data.transforms.base import InputTransform, TargetTransform, validate_override_keys
from leafsolve.data.transforms.image_tables import LISTING_KEYS, ImageListing
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import CenterCrop, InputScaling

if TYPE_CHECKING:
    from leafsolve.data.sources import Source

SCALING_KEYS = ("mean", "scale", "std")


class _OverrideOptions(DataOptions, MaskOptions):
    """The keys under `data` that can describe other image files."""


class ArrayInput(InputTransform):
    """Decodes image files, if the model takes any, then scales and crops the arrays."""

    image: ImageDecoding | None = None
    scaling: InputScaling = InputScaling()
    crop: CenterCrop | None = None
    listing: ImageListing | None = None  # if a table may list the image files

    @property
    def channels_last(self) -> bool:
        """Whether the channels are the last axis of a sample."""
        return bool(self.image and self.image.channels_last)

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        if self.image and self.listing and source.is_table:
            dataset = self.listing.load_dataset(source, partial(self.image.decode, source.name), targets, labelled)
        else:
            dataset = source.read_samples(self, targets, labelled)
        return targets.apply(self.apply(dataset), labelled)

    def warn_if_unscaled(self, source: Source) -> None:
        """Warn if `source` has images for an imported model whose files did not specify the input scaling."""
        if self.image and not self.scaling.arrays and source.has_images():
            warn(
                f"the model gets pixels from 0 to 255{', as BGR' if self.image.bgr else ''}, because its files did not "
                "specify a scaling. To change that, pass --set with data.mean, data.scale, data.std or data.channels, "
                "here or to import"
            )

    def apply(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with its batches scaled and cropped."""
        dataset = self.scaling.apply(dataset, self.channels_last)
        return self.crop.apply(dataset) if self.crop else dataset

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        if not self.image:
            return super().with_overrides(overrides)
        allowed_keys = ["pixel_range", "class_depth", "mask_alignment"]
        if self.image.any_size:
            allowed_keys.append("image_size")
        if not self.scaling.arrays:  # an imported model whose files did not specify the scaling
            allowed_keys += [*SCALING_KEYS, "channels"]
        validate_override_keys(overrides, [*allowed_keys, *LISTING_KEYS])
        listing = self.listing
        if listing_overrides := {key: overrides[key] for key in overrides if key in LISTING_KEYS}:
            listing = ImageListing.from_overrides(listing, listing_overrides)
        overrides = {key: overrides[key] for key in overrides if key not in LISTING_KEYS}
        options = _OverrideOptions.from_config({"train": "", **overrides})
        if isinstance(options.mean, str):
            raise OptionError(f"mean should be numbers, not '{options.mean}'", "mean")

        image, scaling = self.image.model_copy(), self.scaling.model_copy()
        for key in overrides.keys() - {"channels", "image_size"}:
            setattr(scaling if key in SCALING_KEYS else image, key, getattr(options, key))
        if overrides.keys() & {*SCALING_KEYS, "channels"}:
            scaling.arrays = ["data"]
        if options.channels:
            image.bgr = options.channels == "bgr"
        if options.image_size:
            image.shape = [image.shape[0], *np.broadcast_to(options.image_size, 2).tolist()]
            image.any_size = False
        return self.model_copy(update={"image": image, "scaling": scaling, "listing": listing})
