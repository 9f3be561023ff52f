"""Saliency maps of images, by integrated gradients."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from leafsolve.base.arrays import Array, Dataset, allocate_array
from leafsolve.base.terminal import track_progress
from leafsolve.model.explanation.background import sample_rows
from leafsolve.model.explanation.columns import read_scaled_inputs
from leafsolve.model.explanation.outputs import ExplainedOutputs
from leafsolve.net.input_gradients import InputGradientPass
from leafsolve.net.validation import looks_channels_last

if TYPE_CHECKING:
    from leafsolve.model.model import Model

STEP_COUNT = 16  # of the midpoint rule
MAX_SAMPLED_MAPS = 12
BASELINE_BLUR_FRACTION = 1 / 16  # of the image's longer side
MIN_BASELINE_BLUR = 2  # pixels
BASELINE_CONTRAST = 0.95  # below 1, so that an image of one colour has a map too


@dataclass(frozen=True, eq=False)
class Saliency:
    """The saliency maps of some images, as the net gets them after resizing and cropping."""

    maps: Array  # (images, targets, H, W): each pixel's fraction of the absolute integrated gradients
    images: Array  # (images, H, W, C): the pixels before scaling, with colours in RGB order
    predictions: Array  # (images, targets)
    targets: Array  # (images, targets): the name of each class, label or target column
    rows: Array  # the index of each image in the data
    files: list[str] | None


def find_image_input(dataset: Dataset) -> str | None:
    """Return the name of the first array of `dataset` whose samples have three axes."""
    return next((name for name, array in dataset.arrays.items() if len(array.shape) == 4), None)


def blur_image(values: Array, deviation: float) -> Array:
    """Return the Gaussian blur of the last two axes of `values`, with a standard `deviation` in pixels."""

    def create_filter(size: int) -> Array:
        weights = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / deviation) ** 2)
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    return np.asarray(create_filter(values.shape[-2]) @ values @ create_filter(values.shape[-1]).T, np.float32)


class _GradientIntegrator:
    """Integrates gradients for the array `input_name` of `dataset`, from a blurred copy of a sample to the sample.

    With a baseline of one colour, the noisy gradients in flat areas such as the sky would dominate the map.
    """

    def __init__(self, model: Model, dataset: Dataset, input_name: str, channel_axis: int) -> None:
        inference = model.get_inference(dataset)
        batch_size = STEP_COUNT if inference.batch_size >= 4 * STEP_COUNT else 1  # a large net keeps many activations
        self._dataset = dataset
        self._input_name = input_name
        self._channel_axis = channel_axis
        self._pass = InputGradientPass(inference, input_name, batch_size)
        self._fractions = ((np.arange(STEP_COUNT, dtype=np.float32) + 0.5) / STEP_COUNT).reshape(
            -1, batch_size, 1, 1, 1
        )

    def _create_baseline(self, images: Array) -> Array:
        planes = np.moveaxis(images, self._channel_axis, 0)
        deviation = max(BASELINE_BLUR_FRACTION * max(planes.shape[-2:]), MIN_BASELINE_BLUR)
        return np.moveaxis(BASELINE_CONTRAST * blur_image(planes, deviation), 0, self._channel_axis)

    def integrate_gradients(self, position: int, output_weights: Array) -> Array:
        """Return the contribution of each element of the sample `position` to the weighted sum of the outputs."""
        batch = read_scaled_inputs(self._dataset, np.full(self._fractions.shape[1], position))
        baseline = self._create_baseline(batch[self._input_name][:1])
        change = batch[self._input_name] - baseline
        gradients = [
            self._pass.compute_gradient({**batch, self._input_name: baseline + fractions * change}, output_weights)
            for fractions in self._fractions
        ]
        return np.asarray(np.concatenate(gradients).mean(axis=0) * change[0])


def compute_saliency(
    model: Model, dataset: Dataset, outputs: ExplainedOutputs, input_name: str, sample: bool
) -> Saliency:
    """Return the maps of the array `input_name` for every sample of `dataset`, or with `sample`, for one picture."""
    if sample:
        target_count = outputs.select_indices(np.zeros((1, len(outputs.names))), MAX_SAMPLED_MAPS).size
        dataset = sample_rows(dataset, MAX_SAMPLED_MAPS // target_count)
    predictions = outputs.compute_values(dataset)
    output_indices = outputs.select_indices(predictions, MAX_SAMPLED_MAPS)

    inputs = model.preprocessing.array_input
    decoding = inputs.image if inputs else None
    is_channels_last = decoding.channels_last if decoding else looks_channels_last(dataset.get_sample_shape(input_name))
    channel_axis = -1 if is_channels_last else -3
    positions = np.arange(len(dataset))
    images = np.moveaxis(replace(dataset, transforms={}).get_batch(positions)[input_name], channel_axis, -1)

    integrator = _GradientIntegrator(model, dataset, input_name, channel_axis)
    maps = allocate_array((*output_indices.shape, *images.shape[1:3]), np.float32)
    for (position, target), index in track_progress(np.ndenumerate(output_indices), "Explaining", output_indices.size):
        contributions = integrator.integrate_gradients(position, outputs.get_output_weights(index))
        magnitudes = np.abs(contributions).sum(axis=channel_axis)
        maps[position, target] = magnitudes / (magnitudes.sum() or 1)
    rows = dataset.get_source_indices(positions)
    return Saliency(
        maps=maps,
        images=images[..., ::-1] if decoding and decoding.bgr else images,
        predictions=np.take_along_axis(predictions, output_indices, axis=1),
        targets=np.array(outputs.names, object)[output_indices],
        rows=rows,
        files=[dataset.file_paths[row] for row in rows] if dataset.file_paths else None,
    )
