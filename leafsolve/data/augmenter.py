"""Applies the `augment` options to the training samples of a dataset, on the host."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, Array, Dataset
from leafsolve.data.augmentation import RANDOM_VALUES_PER_SAMPLE, AugmentOptions
from leafsolve.data.images.colour_jitter import jitter_colours
from leafsolve.data.images.resized_crops import draw_boxes, resize_crops
from leafsolve.data.transforms.arrays import ArrayInput

PARAMETERS_DTYPE = np.dtype(
    [
        ("crop", float, RANDOM_VALUES_PER_SAMPLE),
        ("box", np.int32, 4),
        ("colour_changes", np.float32, 4),
        ("colour_order", np.int8, 4),
        ("mixup_fraction", np.float32),
    ]
)


class Augmenter:
    """Augments `data`, whose input transform is `inputs`. With mixup, `label` indexes `class_count` classes, if set."""

    def __init__(
        self, options: AugmentOptions, data: Dataset, inputs: ArrayInput | None = None, class_count: int | None = None
    ) -> None:
        self.options = options
        self._data = data
        self._inputs = inputs or ArrayInput()
        self._class_count = class_count
        shape = data.arrays["data"].shape
        self._size = shape[1:3] if self._inputs.channels_last else shape[2:]
        self._output_size = np.broadcast_to(options.crop or self._size, 2).tolist()
        self._photo_names = {"data", *self._inputs.scaling.arrays} & set(data.image_array_names)  # the rest are masks

    @property
    def needs_host(self) -> bool:
        """Whether it does more than the padding, crops and flips that a dataset on the device can apply."""
        options = self.options
        return bool(options.resized_crop or options.mixup or any(options.colour_limits) or self._inputs.channels_last)

    def draw_parameters(self, rng: np.random.Generator, count: int) -> Array:
        """Return the random parameters of `count` samples, as an array of `PARAMETERS_DTYPE`."""
        options, parameters = self.options, np.zeros(count, PARAMETERS_DTYPE)
        parameters["crop"] = rng.random((count, RANDOM_VALUES_PER_SAMPLE))
        if options.resized_crop:
            parameters["box"] = draw_boxes(rng, count, self._size, self._output_size, options.resized_crop)
        if any(limits := options.colour_limits):
            parameters["colour_changes"] = rng.uniform(np.maximum(np.negative(limits), -1), limits, (count, 4))
            parameters["colour_order"] = rng.random((count, 4)).argsort(axis=1)
        if options.mixup:
            parameters["mixup_fraction"] = rng.beta(options.mixup, options.mixup, count)
        return parameters

    def read_samples(self, indices: Array, parameters: Array, sample_seeds: Array) -> dict[str, Array]:
        """Return the samples at `indices`, jittered before their scaling, and cropped and flipped after it."""
        data = self._data
        if any(self.options.colour_limits):
            jitter = {name: partial(self._jitter_and_scale, name, parameters) for name in self._photo_names}
            data = replace(data, transforms={**data.transforms, **jitter})
        batch = data.get_batch(indices, np.asarray, sample_seeds)
        return batch | {name: self._crop_images(name, parameters, batch[name]) for name in data.image_array_names}

    def _jitter_and_scale(self, name: str, parameters: Array, images: Array) -> Array:
        decoding = self._inputs.image
        axis, step = -1 if self._inputs.channels_last else 1, -1 if decoding and decoding.bgr else 1
        rgb = np.moveaxis(images, axis, 1)[:, ::step]
        white = 255 if decoding or images.dtype == np.uint8 else 1
        rgb = jitter_colours(rgb, parameters["colour_changes"], parameters["colour_order"], white)
        return self._data.transforms.get(name, np.asarray)(np.moveaxis(rgb[:, ::step], 1, axis))

    def _crop_images(self, name: str, parameters: Array, images: Array) -> Array:
        axis = -1 if self._inputs.channels_last else 1
        options, images = self.options, np.moveaxis(images, axis, 1)
        if options.resized_crop:
            images = resize_crops(images, parameters["box"], self._output_size, name in self._photo_names)
        return np.moveaxis(options.augment_images(images, parameters["crop"]), 1, axis)

    def mix_samples(self, samples: Mapping[str, Array], rows: Array, fractions: Array) -> dict[str, Array]:
        """Return `fractions` of the `samples` at `rows`, plus the rest of the sample after each.

        Sample weights scale both parts, so a sample of weight 0 contributes nothing.
        """
        mixed = {}
        if (weights := samples.get(SAMPLE_WEIGHT_NAME)) is not None:
            first_weights = fractions * weights[rows]
            mixed[SAMPLE_WEIGHT_NAME] = totals = first_weights + (1 - fractions) * weights[rows + 1]
            fractions = np.divide(first_weights, totals, out=np.ones(len(rows), np.float32), where=totals > 0)
        for name in samples.keys() - mixed.keys():
            array = samples[name]
            if name == "label" and self._class_count:
                array = array.reshape(-1, 1) == np.arange(self._class_count)
            values = np.subtract(array[rows], array[rows + 1], dtype=np.float32)
            values *= fractions.reshape(-1, *[1] * (array.ndim - 1))
            values += array[rows + 1]
            mixed[name] = np.rint(values).astype(np.uint8) if name in self._data.pixel_scaling else values
        return mixed
