"""The outputs that are explained. They are the numeric columns that `predict` writes for the model's task."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError, format_suggestion
from leafsolve.tasks.base import get_target_names

if TYPE_CHECKING:
    from leafsolve.model.model import Model


class ExplainedOutputs:
    """The class probabilities, label probabilities or values of `model`. `target` names the only one to explain."""

    def __init__(self, model: Model, target: str | int | None) -> None:
        graph = model.net.graph
        shape = graph.output_shape[1:]
        if math.prod(shape) != max(shape, default=1):
            raise InputError(f"explain needs a vector of outputs per sample, but the net's output has shape {shape}")
        if graph.mixes_samples or graph.topology.tape.noise_shapes:
            raise InputError("explain needs a net whose output depends neither on other samples nor on random numbers")
        self._model = model
        self.names = self._find_names()
        if target is not None and str(target) not in self.names:
            raise InputError(f"target: the model has no output '{target}' {format_suggestion(str(target), self.names)}")
        self._target_index = None if target is None else self.names.index(str(target))

    def _find_names(self) -> list[str]:
        model = self._model
        if model.classes:
            return model.classes
        output = np.zeros((1, *model.net.graph.output_shape[1:]), np.float32)
        titles, values, _ = model.task.format_csv_batch(output, model.preprocessing)
        if list(titles) == ["prediction"]:
            return get_target_names(model.preprocessing, 1)
        return [title.removeprefix("prediction_") for title in titles[-values.shape[1] :]]

    def _iterate_values(self, dataset: Dataset) -> Iterator[Array]:
        model, name = self._model, self._model.net.graph.output_name
        for batch in model.predict_batches(dataset, [name]):
            if model.classes:
                yield model.probabilities(batch[name])
            else:
                yield model.task.format_csv_batch(batch[name], model.preprocessing).values

    def compute_values(self, dataset: Dataset) -> Array:
        """Return the value of each of `names` for each sample of `dataset`."""
        return np.concatenate(list(self._iterate_values(dataset)), dtype=float)

    def select_indices(self, values: Array, max_count: float = math.inf) -> Array:
        """Return for each row of `values` the indices of the outputs to explain.

        Without a `target`, that is the positive one of two classes, the largest of more classes or of over `max_count`
        outputs, and otherwise every output.
        """
        row_count, output_count = values.shape
        if self._target_index is not None:
            return np.full((row_count, 1), self._target_index)
        if self._model.classes and output_count == 2:
            positive_index = self._model.task.positive_index
            return np.full((row_count, 1), 1 if positive_index is None else positive_index)
        if self._model.classes or output_count > max_count:
            return np.asarray(values.argmax(axis=1, keepdims=True))
        return np.tile(np.arange(output_count), (row_count, 1))

    def get_output_weights(self, index: int) -> Array:
        """Return the weights of the net's raw outputs whose sum determines the output `index`, up to its sign.

        For a class, the mean logit is subtracted, since it does not affect the probabilities.
        """
        shape = self._model.net.graph.output_shape[1:]
        weights = np.zeros(math.prod(shape), np.float32)
        weights[min(index, len(weights) - 1)] = 1  # two classes may have a single logit
        if self._model.classes and len(weights) > 1:
            weights[: len(self.names)] -= 1 / len(self.names)
        return weights.reshape(shape)
