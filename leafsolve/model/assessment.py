"""Evaluates a model in detail."""

from collections.abc import Mapping
from typing import Any

from leafsolve.model.model import Model
from leafsolve.tasks.intervals import CALIBRATION_KEY

PLOT_KEYS = ("points", "curves", "forecasts", CALIBRATION_KEY)  # the results that no report shows


def assess(model: Model, source: Any) -> dict[str, Any]:
    """Return what `model.evaluate(source)` does, with the metrics of each class or label and the confusion matrix."""
    return remove_plot_data(model.compute_finite_metrics(source))


def remove_plot_data(results: Mapping[str, Any]) -> dict[str, Any]:
    """Return `results` without `PLOT_KEYS`."""
    return {key: value for key, value in results.items() if key not in PLOT_KEYS}
