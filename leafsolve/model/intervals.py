"""Prediction intervals of a model, and their coverage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.net.inference import concatenate_batches
from leafsolve.tasks.intervals import require_interval_task

if TYPE_CHECKING:
    from leafsolve.model.model import Model


class Interval(NamedTuple):
    """Predictions, with the bounds of each target."""

    prediction: Array
    lower: Array
    upper: Array


def predict_interval_batches(model: Model, dataset: Dataset, level: float) -> Iterator[dict[str, Array]]:
    """Yield the fields of an `Interval` batch by batch."""
    task, name = require_interval_task(model.task), model.net.graph.output_name
    margins, start = task.get_margins(level), 0
    for batch in model.predict_batches(dataset, [name]):
        predictions = batch[name]
        bounds = task.compute_interval_basis(predictions, dataset, start).widen(margins)
        yield Interval(predictions, *(np.ascontiguousarray(bound, predictions.dtype) for bound in bounds))._asdict()
        start += len(predictions)


def predict_intervals(model: Model, dataset: Dataset, level: float) -> Interval:
    """Return the intervals of all samples of `dataset`."""
    return Interval(**concatenate_batches(predict_interval_batches(model, dataset, level), len(dataset)))


def measure_coverage(model: Model, dataset: Dataset, level: float) -> dict[str, Any]:
    """Return the weighted fraction of the targets of `dataset` that their intervals contain, and the mean width."""
    _, lower, upper = predict_intervals(model, dataset, level)
    targets = require_interval_task(model.task).read_targets(model.preprocessing, dataset).reshape(lower.shape)
    weights = (~np.isnan(targets).T * dataset.read_sample_weights()).T
    return {
        "coverage": float(np.average((lower <= targets) & (targets <= upper), weights=weights)),
        "interval_width": float(np.average(upper - lower, weights=weights)),
    }
