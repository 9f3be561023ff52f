"""Poisson regression: the expected value of one or more counts per sample."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task
from leafsolve.tasks.calibration import IntervalBasis
from leafsolve.tasks.metrics import MetricAccumulator, get_label_size, pair_with_baselines
from leafsolve.tasks.recipes import CommentedValue, make_layer
from leafsolve.tasks.regression import Regression, RegressionMetrics

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph

MIN_RATE = 1e-30  # keeps logarithms and quotients finite


class PoissonRegression(Regression):
    """The net gives the log rate of targets that are not standardized, and predictions are the rates."""

    name = "poisson"
    default_loss = "Poisson"
    error_metrics = (*Regression.error_metrics, "poisson_deviance")

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]:
        return []

    def fit_target_columns(self, columns: Sequence[Column], labels: Array) -> list[Column]:
        for index, column in enumerate(columns):
            _require_non_negative(labels[:, index], f"the target '{column.name}'")
        return [column.copy_with(mean=0.0, std=1.0) for column in columns]

    def fit_array_targets(
        self,
        options: DataOptions,
        labels: IndexableArray | None,
        targets: TargetTransform,
        previous: Preprocessing | None,
    ) -> TargetTransform:
        options.reject_options("the loss Poisson, whose targets are not standardized", "label_mean", "label_std")
        if labels is not None and labels.dtype.kind not in "US":
            _require_non_negative(labels[np.arange(labels.shape[0])], "label")
        return targets

    def validate_net(self, graph: NetGraph, preprocessing: Preprocessing) -> None:
        scaling = preprocessing.targets.get_output_scaling()
        if scaling and (scaling.offset.any() or (scaling.factor != 1).any()):
            raise OptionError("the loss Poisson needs counts, but this run's targets are standardized: start a new run")

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        return PoissonMetrics(self, preprocessing, dataset, group) if get_label_size(graph, dataset) else None

    def decode_output(self, output: Array, preprocessing: Preprocessing, dataset: Dataset, start: int) -> Array:
        with np.errstate(over="ignore"):  # an infinite prediction is reported with its row
            return np.asarray(np.exp(output))

    def create_interval_basis(self, predictions: Array) -> IntervalBasis:
        """Widths are proportional to the standard deviation of a Poisson distribution."""
        return IntervalBasis(predictions, predictions, np.sqrt(predictions.clip(MIN_RATE)), minimum=0.0)

    def emit_onnx_tail(
        self, graph: OnnxGraph, output: str, preprocessing: Preprocessing, values: Mapping[str, str]
    ) -> tuple[str, np.dtype[Any]]:
        return graph.add_node("Exp", output), np.dtype(np.float32)

    def fit_default_options(self, profile: DatasetProfile) -> dict[str, CommentedValue]:
        return Task.fit_default_options(self, profile)

    def build_head(self, profile: DatasetProfile, layer_type: str) -> list[CommentedValue]:
        """The bias starts at the log of the mean count, which gradient steps would be slow to reach."""
        log_mean = round(math.log(float(np.mean(profile.labels)) or 1), 2)
        options = {
            "num_output": self.count_outputs(profile),
            "params": {"bias": {"init": {"type": "constant", "value": log_mean}}},
        }
        return [make_layer(layer_type, "the log rate", name="output", **options), make_layer(self.default_loss)]


def _require_non_negative(counts: Array, subject: str) -> None:
    if (counts < 0).any():
        raise InputError(
            f"{subject} has the value {np.nanmin(counts):g}, but the loss Poisson needs non-negative targets: correct "
            "the data, or use the task values"
        )


class PoissonMetrics(RegressionMetrics):
    """Adds the mean Poisson deviance, for which the baseline predicts the mean."""

    def compute_metrics(self, outputs: Array, labels: Array, weights: Array) -> dict[str, Any]:
        _require_non_negative(labels, f"{self._dataset.source}: the target")

        def compute_deviance(rates: Array) -> dict[str, float]:
            deviances = 2 * (labels * np.log(labels.clip(MIN_RATE) / rates.clip(MIN_RATE)) - labels + rates)
            return {"poisson_deviance": float(np.average(deviances, axis=0, weights=weights).mean())}

        baseline = compute_deviance(np.average(labels, axis=0, weights=weights))
        metrics = pair_with_baselines(compute_deviance(outputs), baseline)
        return metrics | super().compute_metrics(outputs, labels, weights)
