"""Regression: one or more numbers per sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray
from leafsolve.base.errors import OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.column_fitting import fit_standardization
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.base import OutputScaling, TargetTransform
from leafsolve.data.transforms.targets import ScaledTargets
from leafsolve.layers import ReLU, Sigmoid, Softplus
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import get_target_names
from leafsolve.tasks.calibration import MAX_CALIBRATION_SCORES, Calibration, IntervalBasis, count_effective_samples
from leafsolve.tasks.csv_output import CsvBatch, write_csv_batches
from leafsolve.tasks.intervals import IntervalTask, describe_calibration
from leafsolve.tasks.metrics import (
    LabelCursor,
    MetricAccumulator,
    OutputCollector,
    compute_quantile,
    get_label_size,
    pair_with_baselines,
)
from leafsolve.tasks.recipes import (
    CommentedValue,
    compute_mean_and_std,
)

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph

MAX_PLOTTED_POINTS = 2000
MAX_UNSCALED_TARGETS = 1000  # with more and no scaling, as for an image, validation does not collect the outputs
MAX_CALIBRATED_COLUMNS = 100  # more targets share one margin


class Regression(IntervalTask):
    """The net learns standardized targets, and predictions are in the targets' units."""

    name = "values"
    is_implied_by_loss = True
    error_metrics: ClassVar[tuple[str, ...]] = ("mae", "rmse")

    def fit_target_columns(self, columns: Sequence[Column], labels: Array) -> list[Column]:
        return [fit_standardization(column, labels[:, index]) for index, column in enumerate(columns)]

    def fit_array_targets(
        self,
        options: DataOptions,
        labels: IndexableArray | None,
        targets: TargetTransform,
        previous: Preprocessing | None,
    ) -> TargetTransform:
        if labels is None or labels.dtype.kind in "US":
            return super().fit_array_targets(options, labels, targets, previous)
        scaling = _parse_label_scaling(options, labels.shape)
        if previous and previous.array_input and previous.array_input.scaling.arrays:  # trained, rather than imported
            scaling = previous.targets if isinstance(previous.targets, ScaledTargets) else None
        return scaling or targets

    def collect_warnings(self, graph: NetGraph, preprocessing: Preprocessing) -> Iterator[str]:
        scaling = preprocessing.targets.get_output_scaling()
        if not (scaling and scaling.offset.any()):
            return
        for loss in graph.losses:
            node = graph.nodes.get(loss.inputs[0].name)
            if node and isinstance(node.layer, ReLU | Sigmoid | Softplus):
                yield f"layer {node.name} gives nothing below 0, but the target is standardised around 0"

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        label_size = get_label_size(graph, dataset)
        if preprocessing.targets.get_output_scaling():
            return RegressionMetrics(self, preprocessing, dataset, group) if label_size else None
        if label_size == math.prod(graph.output_shape[1:]) <= MAX_UNSCALED_TARGETS and graph.losses:
            return CalibrationMetrics(self, preprocessing, dataset, group)
        return None

    def get_output_scaling(self, preprocessing: Preprocessing) -> OutputScaling | None:
        """Return the scaling of each of the net's outputs, if the targets are standardized."""
        return preprocessing.targets.get_output_scaling()

    def decode_output(self, output: Array, preprocessing: Preprocessing, dataset: Dataset, start: int) -> Array:
        scaling = self.get_output_scaling(preprocessing)
        return scaling.apply(output) if scaling else output

    def create_interval_basis(self, predictions: Array) -> IntervalBasis:
        """Return the uncalibrated intervals of `predictions`, which depend on nothing else."""
        return IntervalBasis(predictions, predictions)

    def compute_interval_basis(self, predictions: Array, dataset: Dataset, start: int) -> IntervalBasis:
        return self.create_interval_basis(predictions)

    def read_targets(self, preprocessing: Preprocessing, dataset: Dataset) -> Array:
        return _decode_labels(LabelCursor(dataset, ProcessGroup()).read_labels(), preprocessing)

    def write_columns(
        self, file: TextIO, batches: Iterable[Mapping[str, Array]], preprocessing: Preprocessing, dataset: Dataset
    ) -> None:
        def format_batch(batch: Mapping[str, Array]) -> CsvBatch:
            titles, values, _ = self.format_csv_batch(batch["prediction"], preprocessing)
            bounds = [batch[key].reshape(len(values), -1) for key in ("lower", "upper")]
            suffixes = get_target_suffixes(preprocessing, bounds[0].shape[1])
            bound_titles = [f"{key}{suffix}" for key in ("lower", "upper") for suffix in suffixes]
            return CsvBatch([*titles, *bound_titles], np.hstack([values, *bounds]))

        write_csv_batches(file, map(format_batch, batches), dataset)

    def emit_onnx_tail(
        self, graph: OnnxGraph, output: str, preprocessing: Preprocessing, values: Mapping[str, str]
    ) -> tuple[str, np.dtype[Any]]:
        scaling = self.get_output_scaling(preprocessing)
        if not scaling:
            return super().emit_onnx_tail(graph, output, preprocessing, values)
        dtype = scaling.factor.dtype
        factor, offset = (graph.add_constant(array, dtype.type) for array in scaling)
        return graph.add_node("Add", graph.add_node("Mul", graph.add_cast(output, dtype), factor), offset), dtype

    def fit_default_options(self, profile: DatasetProfile) -> dict[str, CommentedValue]:
        options = super().fit_default_options(profile)
        if profile.scale is not None and not profile.preprocessing.targets.get_columns():
            mean, std = compute_mean_and_std(profile.labels, axis=0 if profile.labels.ndim == 2 else None)
            options["label_mean"] = CommentedValue(mean, "predictions are converted back to the labels' units")
            options["label_std"] = CommentedValue(std)
        return options

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        return f"{super().describe_targets(profile, is_inferred)} (for classes, pass --task classes)"


def _parse_label_scaling(options: DataOptions, label_shape: tuple[int, ...]) -> ScaledTargets | None:
    """Return the transform that `label_mean` and `label_std` describe, if either is set."""
    if options.label_mean is None and options.label_std is None:
        return None
    mean, std = options.label_mean or [0.0], options.label_std or [1.0]
    column_count = label_shape[1] if len(label_shape) == 2 else 1
    if not {len(mean), len(std)} <= {1, column_count}:
        raise OptionError(
            f"label_mean and label_std should be one number, or one for each column of label, which has {column_count}",
            "label_mean",
        )
    return ScaledTargets(mean=mean, std=std)


def get_target_suffixes(preprocessing: Preprocessing, count: int) -> list[str]:
    """Return the suffix of each target's CSV titles, which is empty for a single one."""
    return [f"_{name}" for name in get_target_names(preprocessing, count)] if count > 1 else [""]


def _decode_labels(labels: Array, preprocessing: Preprocessing) -> Array:
    scaling = preprocessing.targets.get_output_scaling()
    return scaling.apply(labels.astype(float)) if scaling else labels.astype(float)


class CalibrationMetrics(OutputCollector):
    """The calibration of intervals. Subclasses add metrics of the predictions, which are in the targets' units."""

    applies_sample_weights = True

    def __init__(
        self,
        task: Regression,
        preprocessing: Preprocessing,
        dataset: Dataset,
        group: ProcessGroup,
        outputs_per_target: int = 1,
    ) -> None:
        super().__init__(dataset, group, outputs_per_target)
        self._task, self._preprocessing, self._dataset = task, preprocessing, dataset

    def compute_metrics(self, outputs: Array, labels: Array, weights: Array) -> dict[str, Any]:
        """Return the metrics of the rows of the decoded `outputs` and `labels`."""
        return {}

    def compute_results(self) -> dict[str, Any]:
        outputs, labels, weights = self.gather_weighted()
        outputs, labels, weights = (array[weights > 0] for array in (outputs, labels, weights))
        outputs = self._task.decode_output(outputs, self._preprocessing, self._dataset, 0)
        labels = _decode_labels(labels, self._preprocessing)
        metrics = self.compute_metrics(outputs, labels, weights)
        scores = self._task.create_interval_basis(outputs).compute_scores(labels)
        sample_count = count_effective_samples(weights)
        if len(self._dataset.arrays["label"].shape) > 2 or scores.shape[1] > MAX_CALIBRATED_COLUMNS:
            stride = scores.size // MAX_CALIBRATION_SCORES + 1
            scores, weights = scores[::stride].reshape(-1, 1), weights[::stride].repeat(scores.shape[1])
        return metrics | describe_calibration(Calibration.from_scores(scores, weights, sample_count))


class RegressionMetrics(CalibrationMetrics):
    """RMSE and MAE in the targets' units, and R². The baseline predicts the mean, or for the MAE the median."""

    def compute_metrics(self, outputs: Array, labels: Array, weights: Array) -> dict[str, Any]:
        scaling = self._preprocessing.targets.get_output_scaling()
        training_variance = np.mean(scaling.factor.astype(float) ** 2) if scaling else 1.0
        average_rows = partial(np.average, axis=0, weights=weights)

        def compute_rmse(predictions: Array) -> float:
            return float(np.sqrt(average_rows((predictions - labels) ** 2).mean()))

        def compute_mae(predictions: Array) -> float:
            return float(average_rows(np.abs(predictions - labels)).mean())

        metrics = {"rmse": compute_rmse(outputs), "mae": compute_mae(outputs)}
        means = average_rows(labels)
        baselines = {"rmse": compute_rmse(means), "mae": compute_mae(compute_quantile(labels, weights, 0.5))}
        variances = np.where(np.ptp(labels, axis=0) > 0, average_rows((labels - means) ** 2), training_variance)
        r2 = 1 - average_rows((outputs - labels) ** 2) / variances
        stride = len(labels) // MAX_PLOTTED_POINTS + 1
        points = np.stack([labels, outputs])[:, ::stride, 0]
        return pair_with_baselines(metrics, baselines) | {"r2": float(r2.mean()), "points": points.tolist()}
