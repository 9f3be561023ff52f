"""Resolves the `class_weights` that depend on the data, `balanced` or by class name, to lists of numbers."""

from collections.abc import Iterator, Sequence

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import OptionError, config_path_context, format_suggestion
from leafsolve.data.preprocessing import TrainingData
from leafsolve.layers import Layer
from leafsolve.layers.classification import ClassificationLoss
from leafsolve.net.graph import NetGraph

CHUNK_SIZE = 256  # samples whose labels are counted at once


def resolve_class_weights(layers: Sequence[Layer], data: TrainingData, batch_size: int = 1) -> list[Layer]:
    """Return `layers`, with a copy of each loss whose `class_weights` depend on `data`."""
    losses = {
        index: layer
        for index, layer in enumerate(layers)
        if isinstance(layer, ClassificationLoss) and isinstance(layer.class_weights, str | dict)
    }
    resolved_layers = [
        layer.model_copy(update={"class_weights": None}) if index in losses else layer
        for index, layer in enumerate(layers)
    ]
    if not losses:
        return resolved_layers
    soft_label_names = NetGraph(resolved_layers, data.train.get_batch_shapes(batch_size)).soft_label_names
    for index, layer in losses.items():
        with config_path_context(index, "class_weights", subject=f"layer {layer.get_name(index + 1)}"):
            weights = _compute_weights(layer, data, soft_label_names)
        resolved_layers[index] = layer.model_copy(update={"class_weights": weights})
    return resolved_layers


def _compute_weights(layer: ClassificationLoss, data: TrainingData, soft_label_names: Sequence[str]) -> list[float]:
    """Return the class weights. `balanced` gives each class that occurs the same total, at a mean of 1 a sample."""
    label_name = layer.inputs[1] if layer.inputs and len(layer.inputs) > 1 else "label"
    if label_name not in data.train.arrays:
        raise OptionError(
            f"class_weights by name, or balanced, needs labels that come from the data, which has no '{label_name}'"
        )
    class_names = data.preprocessing.classes if label_name == "label" else None
    if label_name in soft_label_names:
        counts = _sum_probabilities(data.train, label_name)
    else:
        counts = _count_labels(data.train, label_name, layer.ignore_label, len(class_names or ()))
    if not isinstance(layer.class_weights, dict):
        mean_count = counts.sum() / np.count_nonzero(counts)
        return [float(mean_count / count) if count else 1.0 for count in counts]
    class_names = class_names or [str(index) for index in range(len(counts))]
    for name in layer.class_weights:
        if name not in class_names:
            raise OptionError(f"there is no class '{name}' {format_suggestion(name, class_names)}")
    return [layer.class_weights.get(name, 1.0) for name in class_names]


def _read_weighted_labels(data: Dataset, label_name: str) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of the array `label_name`, each with its sample weights broadcast to the same shape."""
    weights = data.read_sample_weights()
    data = data.select_arrays([label_name])
    for indices in np.array_split(np.arange(len(data)), len(data) // CHUNK_SIZE + 1):
        labels = data.get_batch(indices)[label_name]
        yield labels, np.broadcast_to(weights[indices], labels.T.shape).T


def _sum_probabilities(data: Dataset, label_name: str) -> Array:
    """Return the weighted sum of each class's probabilities in the soft labels `label_name`."""
    chunks = (labels * weights for labels, weights in _read_weighted_labels(data, label_name))
    return np.asarray(sum(chunk.sum(axis=(0, *range(2, chunk.ndim))) for chunk in chunks))


def _count_labels(data: Dataset, label_name: str, ignore_label: int | None, min_class_count: int) -> Array:
    """Return the total weight of each class index in the array `label_name`."""
    counts: Array = np.zeros(min_class_count)
    for labels, weights in _read_weighted_labels(data, label_name):
        is_counted = (labels >= 0) & (labels != ignore_label)
        chunk_counts = np.bincount(labels[is_counted].astype(int), weights[is_counted], len(counts))
        counts = chunk_counts + np.pad(counts, (0, len(chunk_counts) - len(counts)))
    return counts
