"""Multilabel classification: any number of labels per sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import format_count, format_list
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import DatasetProfile, LabelSummary
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.lists import LIST_TYPES
from leafsolve.data.tables.options import ColumnType
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_target_names
from leafsolve.tasks.classification import Classification
from leafsolve.tasks.csv_output import CsvBatch
from leafsolve.tasks.metrics import (
    MAX_SCORED_CLASSES,
    MetricAccumulator,
    OutputCollector,
    average_defined,
    compute_auc,
    compute_class_metrics,
    get_label_size,
    pair_with_baselines,
)
from leafsolve.tasks.positive_class import find_class_index
from leafsolve.tasks.ranking import compute_sigmoid, summarize_rankings
from leafsolve.tasks.raw import Raw
from leafsolve.tasks.thresholds import (
    DEFAULT_THRESHOLD,
    DecisionOptions,
    Threshold,
    describe_threshold,
    require_probability,
    select_threshold,
)

LABEL_SEPARATOR = "|"  # in the CSV column `prediction`


class Multilabel(Task):
    """The net gives one logit per label. A net with a single logit is a classifier of two classes instead."""

    has_discrete_targets = True
    default_loss = "SigmoidCrossEntropy"
    is_implied_by_loss = True
    output_comment = "one logit per label"

    label_names: list[str] = []  # noqa: RUF012
    thresholds: list[Threshold] | None = None  # one per label

    @classmethod
    def from_graph(cls, graph: NetGraph, preprocessing: Preprocessing) -> Task:
        shape = graph.output_shape
        if len(shape) != 2:
            return Raw()
        if shape[1] == 1:
            return Classification.from_graph(graph, preprocessing)
        return cls(label_names=get_target_names(preprocessing, shape[1]))

    def choose_target_type(self, infer_type: Callable[[], ColumnType]) -> ColumnType:
        column_type = infer_type()
        return column_type if column_type in ("number", *LIST_TYPES) else "category"

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]:
        if previous[0].categories and len(names) == 1:
            return [previous[0].copy_with(name=names[0])]
        return super().inherit_target_columns(previous, names)

    def validate_target_column(self, column: Column) -> None:
        if (count := len(column.categories or ())) != 2:
            raise OptionError(f"SigmoidCrossEntropy tells two classes apart, but '{column.name}' has {count}", "target")

    def with_decision_options(self, options: DecisionOptions, train_data: Dataset | None = None) -> Task:
        if options.positive_class is not None:
            raise OptionError("positive_class applies to two classes, not to several labels", "positive_class")
        if (option := options.threshold) is None:
            return self
        if (label_count := len(self.label_names)) > MAX_SCORED_CLASSES:
            options.reject_rules(f"a net with over {MAX_SCORED_CLASSES:,} labels")
        if not isinstance(option, dict):
            return self.model_copy(update={"thresholds": [option] * label_count})
        thresholds = list(self.thresholds or [DEFAULT_THRESHOLD] * label_count)
        for name, setting in option.items():
            thresholds[find_class_index(self.label_names, name, "threshold")] = setting
        return self.model_copy(update={"thresholds": thresholds})

    def decide_classes(self, output: Array) -> Array:
        if self.thresholds is None:
            raise InputError("the model has no classes to choose from: its task is multilabel, with no data.threshold")
        return np.asarray(compute_sigmoid(output.astype(float)) >= list(map(require_probability, self.thresholds)))

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        if not get_label_size(graph, dataset) or len(self.label_names) > MAX_SCORED_CLASSES:
            return None
        return MultilabelMetrics(dataset, group, self)

    @property
    def replaced_metrics(self) -> tuple[str, ...]:
        return () if self.thresholds is None else ("accuracy",)

    def fit_validation(self, results: Mapping[str, Any]) -> Task:
        if self.thresholds is None or "labels" not in results:
            return self
        return self.model_copy(update={"thresholds": [metrics["threshold"] for metrics in results["labels"].values()]})

    def require_fitted(self) -> None:
        for threshold in self.thresholds or ():
            require_probability(threshold)

    def describe_validation(self, results: Mapping[str, Any]) -> Iterator[str]:
        for setting, (name, metrics) in zip(self.thresholds or (), results.get("labels", {}).items(), strict=False):
            yield describe_threshold(name, setting, metrics, metrics["threshold"])

    def compute_probabilities(self, output: Array) -> Array:
        return compute_sigmoid(output)

    def format_csv_batch(self, output: Array, preprocessing: Preprocessing) -> CsvBatch:
        titles, probabilities = [f"prediction_{name}" for name in self.label_names], self.compute_probabilities(output)
        if self.thresholds is None:
            return CsvBatch(titles, probabilities)
        cells = (LABEL_SEPARATOR.join(compress(self.label_names, mask)) for mask in self.decide_classes(output))
        return CsvBatch(["prediction", *titles], probabilities, list(map(escape_csv_field, cells)))

    def infer_classes(self, labels: LabelSummary) -> list[str]:
        if labels.values.ndim != 2 or labels.values.min() < 0 or labels.values.max() > 1:
            raise InputError(f"{labels.source_name}: multilabel targets should be an (N, labels) array from 0 to 1")
        return []

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        columns = profile.preprocessing.targets.get_columns()
        if columns and all(column.type == "labels" for column in columns):
            return f"{len(columns):,} labels: {format_list([str(column.element) for column in columns])}"
        return f"{format_count(self.count_outputs(profile), 'binary label')} (for quantities, pass --task values)"


class MultilabelMetrics(OutputCollector):
    """Accuracy, F1, AUC and average precision, as means over the labels.

    The baseline gives each label its more frequent value. A threshold that is a rule selects one on these samples.
    """

    applies_sample_weights = True

    def __init__(self, dataset: Dataset, group: ProcessGroup, task: Multilabel) -> None:
        super().__init__(dataset, group)
        self._task = task

    def compute_results(self) -> dict[str, Any]:
        logits, labels, weights = self.gather_weighted()
        is_sequence = logits.shape[1] != len(self._task.label_names)  # a padded one, with one label at each position
        names = ["label"] if is_sequence else self._task.label_names
        is_actual = labels > 0.5
        thresholds = self._select_thresholds(logits, is_actual, weights)
        is_predicted = compute_sigmoid(logits) >= thresholds if thresholds else logits > 0
        average_precisions, ranking_results = summarize_rankings(names, logits, is_actual, weights)
        per_label = {}
        for index, name in enumerate(names):
            actual, predicted = is_actual[:, index], is_predicted[:, index]
            per_label[name] = compute_class_metrics(
                *(weights[mask].sum() for mask in (actual & predicted, actual, predicted))
            )
            per_label[name]["auc"] = compute_auc(logits[:, index], actual, weights)
            per_label[name]["average_precision"] = average_precisions[index]
            if thresholds:
                per_label[name]["threshold"] = thresholds[index]
        metrics = {key: average_defined(results[key] for results in per_label.values()) for key in ("f1", "auc")}
        metrics["accuracy"] = float(np.average(is_actual == is_predicted, axis=0, weights=weights).mean())
        frequencies = np.average(is_actual, axis=0, weights=weights)
        baselines = {
            "accuracy": float(np.maximum(frequencies, 1 - frequencies).mean()),
            "f1": float(np.mean(2 * frequencies / (1 + frequencies) * (frequencies > 0.5))),
            "auc": 0.5,
        }
        return pair_with_baselines(metrics, baselines) | ranking_results | {"labels": per_label}

    def _select_thresholds(self, logits: Array, is_actual: Array, weights: Array) -> list[float]:
        """Return the threshold of each column of `logits`, or an empty list if the task has none."""
        return [
            select_threshold(setting, compute_sigmoid(column), is_positive, weights)
            if isinstance(setting, str)
            else setting
            for setting, column, is_positive in zip(self._task.thresholds or (), logits.T, is_actual.T, strict=False)
        ]
