"""What the tasks' metrics share. Each metric comes with a baseline: the value for a model that ignores its input."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.ranks import ProcessGroup
from leafsolve.net.graph import NetGraph

MAX_SCORED_CLASSES = 1000  # with more, only the net's own metrics are reported


class MetricAccumulator(Protocol):
    """Computes metrics from a net's outputs, batch by batch.

    `data.sample_weight` is rejected unless it has a true attribute `applies_sample_weights`.
    """

    def add_batch(self, output: Array) -> None:
        """Add the net's output for the next batch of this rank's samples. A padded one is a masked array."""

    def compute_results(self) -> Mapping[str, Any]:
        """Return the results over all ranks: scalar metrics, and details such as a confusion matrix."""


def select_scalar_metrics(results: Mapping[str, Any]) -> dict[str, float]:
    """Return `results` without the details."""
    return {name: value for name, value in results.items() if isinstance(value, int | float)}


def get_label_size(graph: NetGraph, dataset: Dataset) -> int:
    """Return the number of values per sample in `label`, or 0 if the net's output is not compared with that array."""
    if "label" not in dataset.arrays or (graph.losses and graph.losses[0].inputs[-1].name != "label"):
        return 0
    return math.prod(dataset.arrays["label"].shape[1:])


def convert_soft_labels(graph: NetGraph, dataset: Dataset) -> Dataset:
    """Return `dataset`, with batches that have the most probable class in place of each soft label."""
    if "label" not in graph.soft_label_names:
        return dataset
    return replace(dataset, transforms={**dataset.transforms, "label": lambda labels: labels.argmax(axis=1)})


def compute_auc(logits: Array, is_positive: Array, weights: Array) -> float | None:
    """Return the probability that a positive sample ranks above a negative one, with ties counting half."""
    order = np.argsort(logits[~is_positive])
    negatives = logits[~is_positive][order]
    weights_below = np.concatenate([[0], np.cumsum(weights[~is_positive][order])])
    positives, positive_weights = logits[is_positive], weights[is_positive]
    left, right = np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")
    ranks = (weights_below[left] + weights_below[right]) / 2
    return divide_or_none((ranks * positive_weights).sum(), positive_weights.sum() * weights_below[-1])


def compute_quantile(values: Array, weights: Array, level: float) -> Array:
    """Return each column's lowest value at which the cumulative `weights` of the rows reach the fraction `level`."""
    return np.asarray(np.quantile(values, level, axis=0, weights=weights, method="inverted_cdf"))


def round_count(count: float) -> int | float:
    """Return a sum of sample weights for a report: as an integer if it is one, and else with ten digits."""
    return int(count) if count == int(count) else float(f"{count:.10g}")


def divide_or_none(numerator: float, denominator: float) -> float | None:
    """Return the ratio, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def average_defined(values: Iterable[float | None]) -> float | None:
    """Return the mean of those `values` that are not None."""
    defined = [value for value in values if value is not None]
    return divide_or_none(sum(defined), len(defined))


def compute_class_metrics(true_positives: float, actual_count: float, predicted_count: float) -> dict[str, Any]:
    """Return the weighted sample count, precision, recall and F1 of one class."""
    return {
        "samples": round_count(actual_count),
        "precision": divide_or_none(true_positives, predicted_count),
        "recall": divide_or_none(true_positives, actual_count),
        "f1": divide_or_none(2 * true_positives, actual_count + predicted_count),
    }


def pair_with_baselines(metrics: Mapping[str, float | None], baselines: Mapping[str, float | None]) -> dict[str, float]:
    """Return each metric followed by `baseline_<name>`, except for those that the data leaves undefined."""
    results: dict[str, float] = {}
    for name, baseline in baselines.items():
        if baseline is not None and (value := metrics[name]) is not None:
            results |= {name: value, f"baseline_{name}": baseline}
    return results


class LabelCursor:
    """Follows this rank's samples of `dataset` batch by batch, and reads their labels and weights."""

    def __init__(self, dataset: Dataset, group: ProcessGroup) -> None:
        self._labels = dataset.select_arrays(["label"])
        self.weights = dataset.read_sample_weights()  # of the samples of all ranks
        self._position = group.get_local_range(len(dataset)).start

    def advance(self, sample_count: int) -> Array:
        """Return the indices of the next `sample_count` samples."""
        self._position += sample_count
        return np.arange(self._position - sample_count, self._position)

    def read_labels(self, indices: Array | None = None) -> Array:
        """Return the flattened labels of the samples `indices`, by default those of all ranks."""
        indices = np.arange(len(self._labels)) if indices is None else indices
        return self._labels.get_batch(indices)["label"].reshape(len(indices), -1)


class OutputCollector:
    """The base of accumulators that need all outputs at once, `outputs_per_target` for each value of a label."""

    def __init__(self, dataset: Dataset, group: ProcessGroup, outputs_per_target: int = 1) -> None:
        self._cursor = LabelCursor(dataset, group)
        self._group = group
        self._outputs = np.zeros((len(dataset), outputs_per_target * math.prod(dataset.arrays["label"].shape[1:])))
        self._lengths = np.zeros((2, len(dataset)))  # without and with padding; 0 if the output has none

    def add_batch(self, output: Array) -> None:
        indices = self._cursor.advance(len(output))
        self._outputs[indices] = output.reshape(len(output), -1)
        if isinstance(output, np.ma.MaskedArray):
            self._lengths[0, indices] = output.count(axis=-1).reshape(len(output), -1)[:, 0]
            self._lengths[1, indices] = output.shape[-1]

    def gather(self, decode: Callable[[Array], Array] = np.asarray) -> tuple[Array, Array]:
        """Return the outputs and the labels of all ranks, after `decode`, both of shape (samples, values).

        For padded sequences the shape is (unpadded positions of all samples, channels).
        """
        return self.gather_weighted(decode)[:2]

    def gather_weighted(self, decode: Callable[[Array], Array] = np.asarray) -> tuple[Array, Array, Array]:
        """Return the results of `gather`, and the sample weight of each of their rows."""
        weights = self._cursor.weights
        outputs, labels = decode(self._group.all_reduce_sum(self._outputs)), decode(self._cursor.read_labels())
        lengths, padded_lengths = self._group.all_reduce_sum(self._lengths)
        if not padded_lengths.any():
            return outputs, labels, weights
        is_unpadded = np.arange(padded_lengths[0]) < lengths[:, None]
        shape = len(lengths), -1, is_unpadded.shape[1]
        outputs, labels = (array.reshape(shape).swapaxes(1, 2)[is_unpadded] for array in (outputs, labels))
        return outputs, labels, np.repeat(weights, is_unpadded.sum(axis=1))


class ConfusionMetrics:
    """The base of accumulators that count pairs of actual and predicted classes."""

    applies_sample_weights = True

    def __init__(
        self, dataset: Dataset, group: ProcessGroup, class_names: Sequence[str], ignore_label: int | None
    ) -> None:
        self.cursor = LabelCursor(dataset, group)
        self.group = group
        self.class_names = class_names
        self._ignore_label = ignore_label
        self._confusion = np.zeros((len(class_names), len(class_names)))

    def is_counted(self, labels: Array) -> Array:
        """Return a mask of the `labels` that are classes and not ignored."""
        return np.asarray((labels >= 0) & (labels < len(self.class_names)) & (labels != self._ignore_label))

    def count_predictions(self, indices: Array, predictions: Array) -> None:
        """Add the predicted classes of the samples `indices` to the confusion matrix."""
        class_count = len(self.class_names)
        labels = np.rint(self.cursor.read_labels(indices)).astype(int).ravel()
        weights = np.repeat(self.cursor.weights[indices], len(labels) // max(len(indices), 1))
        pairs, is_counted = labels * class_count + predictions.ravel(), self.is_counted(labels)
        counts = np.bincount(pairs[is_counted], weights[is_counted], minlength=class_count**2)
        self._confusion += counts.reshape(class_count, class_count)

    def summarize(self, true_positives: Array, actual: Array, predicted: Array) -> dict[str, float | None]:
        """Return the metrics other than accuracy, from these counts per class."""
        raise NotImplementedError

    def describe_class(self, true_positives: float, actual: float, predicted: float) -> dict[str, Any]:
        """Return the metrics of one class."""
        return compute_class_metrics(true_positives, actual, predicted)

    def compute_results(self) -> dict[str, Any]:
        confusion = self.group.all_reduce_sum(self._confusion)
        actual = confusion.sum(axis=1)
        majority_confusion = np.outer(actual, np.arange(len(actual)) == actual.argmax())
        results = pair_with_baselines(self._summarize_matrix(confusion), self._summarize_matrix(majority_confusion))
        per_class = map(self.describe_class, confusion.diagonal(), actual, confusion.sum(axis=0))
        return results | {
            "classes": dict(zip(self.class_names, per_class, strict=True)),
            "confusion": [list(map(round_count, row)) for row in confusion.tolist()],
        }

    def _summarize_matrix(self, confusion: Array) -> dict[str, float | None]:
        accuracy = divide_or_none(confusion.trace(), confusion.sum())
        return {"accuracy": accuracy} | self.summarize(
            confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        )
