"""Quantile regression: one or more quantiles of each target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.transforms.base import OutputScaling
from leafsolve.layers import Quantile
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_output_layer
from leafsolve.tasks.calibration import IntervalBasis
from leafsolve.tasks.csv_output import CsvBatch
from leafsolve.tasks.metrics import MetricAccumulator, compute_quantile, get_label_size, pair_with_baselines
from leafsolve.tasks.recipes import CommentedValue, make_layer
from leafsolve.tasks.regression import CalibrationMetrics, Regression, get_target_suffixes

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph


class QuantileRegression(Regression):
    """The net gives the `quantiles` of each standardized target in turn. Predictions are sorted, so none cross."""

    name = "quantiles"
    default_loss = "Quantile"
    error_metrics = ("pinball_loss",)

    quantiles: list[float] = [0.05, 0.5, 0.95]  # noqa: RUF012

    @classmethod
    def from_graph(cls, graph: NetGraph, preprocessing: Preprocessing) -> Task:
        loss = get_output_layer(graph)
        if not (isinstance(loss, Quantile) and len(graph.output_shape) == 2):
            raise OptionError("the task quantiles needs a first loss of type Quantile, with an input of shape (N, C)")
        return cls(quantiles=loss.quantiles)

    def group_by_target(self, output: Array) -> Array:
        """Return `output` with the shape (samples, targets, quantiles)."""
        return output.reshape(len(output), -1, len(self.quantiles))

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        if not get_label_size(graph, dataset):
            return None
        return QuantileMetrics(self, preprocessing, dataset, group, len(self.quantiles))

    def get_output_scaling(self, preprocessing: Preprocessing) -> OutputScaling | None:
        scaling = super().get_output_scaling(preprocessing)
        return scaling and OutputScaling(*(x.repeat(len(self.quantiles)) if x.size > 1 else x for x in scaling))

    def decode_output(self, output: Array, preprocessing: Preprocessing, dataset: Dataset, start: int) -> Array:
        sorted_output = np.sort(self.group_by_target(output)).reshape(output.shape)
        return super().decode_output(sorted_output, preprocessing, dataset, start)

    def create_interval_basis(self, predictions: Array) -> IntervalBasis:
        """Conformalized quantile regression (Romano et al., 2019), from the lowest and the highest quantile."""
        quantiles = self.group_by_target(predictions)
        return IntervalBasis(quantiles[..., 0], quantiles[..., -1])

    def format_csv_batch(self, output: Array, preprocessing: Preprocessing) -> CsvBatch:
        suffixes = get_target_suffixes(preprocessing, output.shape[1] // len(self.quantiles))
        return CsvBatch([f"prediction{suffix}_q{level}" for suffix in suffixes for level in self.quantiles], output)

    def emit_onnx_tail(
        self, graph: OnnxGraph, output: str, preprocessing: Preprocessing, values: Mapping[str, str]
    ) -> tuple[str, np.dtype[Any]]:
        count = len(self.quantiles)
        output = graph.add_node("TopK", graph.add_reshape(output, 0, -1, count), graph.add_integers(count), largest=0)
        graph.add_extra_output()
        return super().emit_onnx_tail(graph, graph.add_node("Flatten", output), preprocessing, values)

    def build_head(self, profile: DatasetProfile, layer_type: str) -> list[CommentedValue]:
        output_count = self.count_outputs(profile) * len(self.quantiles)
        output = make_layer(layer_type, "one value per target and quantile", name="output", num_output=output_count)
        return [output, make_layer(self.default_loss, quantiles=self.quantiles)]


class QuantileMetrics(CalibrationMetrics):
    """The pinball loss in the targets' units, and the fraction of the targets that each quantile is not below."""

    _task: QuantileRegression

    def compute_metrics(self, outputs: Array, labels: Array, weights: Array) -> dict[str, Any]:
        levels, predictions = np.array(self._task.quantiles), self._task.group_by_target(outputs)

        def compute_pinball_loss(quantiles: Array) -> dict[str, float]:
            errors = labels[..., None] - quantiles
            losses = np.maximum(levels * errors, (levels - 1) * errors)
            return {"pinball_loss": float(np.average(losses, axis=0, weights=weights).mean())}

        constants = np.stack([compute_quantile(labels, weights, level) for level in levels], axis=-1)
        fractions = np.average(labels[..., None] <= predictions, axis=0, weights=weights).mean(axis=0)
        metrics = pair_with_baselines(compute_pinball_loss(predictions), compute_pinball_loss(constants))
        return metrics | {f"below_q{level}": float(value) for level, value in zip(levels, fractions, strict=True)}
