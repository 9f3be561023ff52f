"""Classification: one class per sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import format_list
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, LabelSummary, Profiler
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ColumnType
from leafsolve.data.transforms.targets import SoftLabelPolicy
from leafsolve.layers import Loss, Softmax
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.base import Task, get_output_layer, get_task_type
from leafsolve.tasks.csv_output import CsvBatch
from leafsolve.tasks.metrics import (
    MAX_SCORED_CLASSES,
    ConfusionMetrics,
    LabelCursor,
    MetricAccumulator,
    average_defined,
    compute_auc,
    convert_soft_labels,
    divide_or_none,
    get_label_size,
    pair_with_baselines,
)
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.positive_class import find_class_index, find_conventional_positive, infer_positive_index
from leafsolve.tasks.ranking import compute_sigmoid, summarize_rankings
from leafsolve.tasks.raw import Raw
from leafsolve.tasks.thresholds import (
    DecisionOptions,
    Threshold,
    describe_threshold,
    require_probability,
    select_threshold,
)

MAX_AUC_PROBABILITIES = 2**24  # with more, of over two classes, neither AUC nor average precision is computed
MAX_RARE_FRACTION = 0.2  # `init` writes a threshold for a rarer class,
MIN_RARE_COUNT = 20  # if it has enough samples for some to be held out


class ClassTask(Task, abstract=True):
    """The base of tasks whose labels are class indices."""

    has_discrete_targets = True
    default_loss = "SoftmaxCrossEntropy"

    class_names: list[str] = []  # noqa: RUF012
    ignore_label: int | None = None

    def choose_target_type(self, infer_type: Callable[[], ColumnType]) -> ColumnType:
        return "category"

    def validate_target_names(self, names: Sequence[str]) -> None:
        if len(names) > 1:
            raise OptionError(f"a classification loss takes one target column, not {len(names)}", "target")

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]:
        """Classes keep their indices under any column name."""
        return [previous[0].copy_with(name=names[0])] if previous[0].categories else []

    def count_outputs(self, profile: DatasetProfile) -> int:
        return len(profile.classes)

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        return f"{len(profile.classes):,} classes: {format_list(profile.classes)}"


class SoftLabelColumns(Task, SoftLabelPolicy, abstract=True):
    """Loads a table for `Classification` whose several target columns are the probabilities of the classes."""

    has_discrete_targets = True

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]:
        return [column.copy_with(mean=0.0, std=1.0) for column in super().inherit_target_columns(previous, names)]


class Classification(ClassTask):
    """The net gives one value per class, or for two classes a single logit of the second."""

    name = "classes"
    is_implied_by_loss = True
    output_comment = "one logit per class"

    output_type: Literal["logits", "probabilities", "binary_logit"] = "logits"
    output_size: int = 0  # outputs beyond `class_names` have no class
    positive_class: str | None = None  # of two; None if the model was imported, or trained by an earlier release
    f1_class: str | None = None  # of two; by default the rarer one in the evaluated data
    threshold: Threshold | None = None  # of the probability of `positive_class`

    @classmethod
    def from_graph(cls, graph: NetGraph, preprocessing: Preprocessing) -> Task:
        shape, layer = graph.output_shape, get_output_layer(graph)
        if len(shape) == 4:
            return get_task_type("segmentation").from_graph(graph, preprocessing)
        if len(shape) != 2:
            return Raw()
        is_binary = shape[1] == 1 and isinstance(layer, Loss)
        return cls(
            class_names=preprocessing.classes or list(map(str, range(2 if is_binary else shape[1]))),
            ignore_label=getattr(layer, "ignore_label", None),
            output_type="binary_logit" if is_binary else "probabilities" if isinstance(layer, Softmax) else "logits",
            output_size=shape[1],
        )

    @property
    def classes(self) -> list[str]:
        return self.class_names

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        if len(options.target or ()) > 1:
            return SoftLabelColumns().fit_data(options, seed, inherited)
        return super().fit_data(options, seed, inherited)

    def with_decision_options(self, options: DecisionOptions, train_data: Dataset | None = None) -> Task:
        names, threshold = self.class_names, options.threshold
        is_configured = threshold is not None or options.positive_class is not None
        if is_configured and len(names) != 2:
            key = "positive_class" if threshold is None else "threshold"
            raise OptionError(f"{key} applies to two classes, but there are {len(names)}: remove it", key)
        if isinstance(threshold, dict):
            raise OptionError("threshold should be one value, since it applies to the positive class", "threshold")
        if len(names) != 2:
            return self
        index = self.positive_index
        if options.positive_class is not None:
            index = find_class_index(names, options.positive_class, "positive_class")
        elif train_data is not None and "label" in train_data.arrays:
            cursor = LabelCursor(train_data, ProcessGroup())
            labels = cursor.read_labels()
            classes = labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0]
            index = infer_positive_index(names, classes, cursor.weights)
        if index is None:
            if is_configured:
                raise OptionError(
                    f"threshold needs a positive class, which the model lacks: pass --set data.positive_class=NAME "
                    f"with one of {format_list(names)}",
                    "threshold",
                )
            return self
        if threshold is None:
            threshold = self.threshold
            if isinstance(threshold, float) and index != self.positive_index:
                threshold = 1 - threshold
        update = {"positive_class": names[index], "threshold": threshold}
        if options.positive_class is not None or (is_configured and train_data is not None):
            update["f1_class"] = names[index]
        return self.model_copy(update=update)

    @property
    def positive_index(self) -> int | None:
        """The index of the positive one of two classes, if the model or their names determine it."""
        if self.positive_class is None:
            return find_conventional_positive(self.class_names)
        return self.class_names.index(self.positive_class)

    def decide_classes(self, output: Array) -> Array:
        if self.threshold is None:
            return super().decide_classes(output)
        return self.apply_threshold(self.compute_log_odds(output), require_probability(self.threshold))

    def apply_threshold(self, log_odds: Array, threshold: float) -> Array:
        """Return the index of the positive class where its probability is at least `threshold`, and else the other."""
        index = self.positive_index
        assert index is not None
        return np.where(compute_sigmoid(log_odds[:, index]) >= threshold, index, 1 - index)

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        expected_size = self.output_size if "label" in graph.soft_label_names else 1
        if get_label_size(graph, dataset) != expected_size or len(self.class_names) > MAX_SCORED_CLASSES:
            return None
        return ClassificationMetrics(convert_soft_labels(graph, dataset), group, self)

    @property
    def replaced_metrics(self) -> tuple[str, ...]:
        return () if self.threshold is None else ("accuracy",)

    def fit_validation(self, results: Mapping[str, Any]) -> Task:
        return self.model_copy(update={"threshold": results.get("threshold", self.threshold)})

    def require_fitted(self) -> None:
        if self.threshold is not None:
            require_probability(self.threshold)

    def describe_validation(self, results: Mapping[str, Any]) -> Iterator[str]:
        if self.threshold is not None and "threshold" in results:
            name = results["positive_class"]
            yield describe_threshold(name, self.threshold, results["classes"][name], results["threshold"])

    def find_invalid_samples(self, output: Array) -> Array:
        """A logit of −∞ is valid: that class has probability 0."""
        return np.asarray(~np.isfinite(output.reshape(len(output), -1).max(axis=1)))

    def compute_probabilities(self, output: Array) -> Array:
        if output.shape[-1:] != (self.output_size,):
            raise InputError(
                f"probabilities takes what predict gave, with rows of shape {(self.output_size,)}, not {output.shape}"
            )
        output = output[..., : len(self.class_names)]
        if self.output_type == "probabilities":
            return output
        if self.output_type == "binary_logit":
            output = np.concatenate([np.zeros_like(output), output], axis=-1)
        exponentials = np.exp(output - output.max(axis=-1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))

    def compute_log_odds(self, output: Array) -> Array:
        """Return log(p / (1 − p)) for each class, which orders samples even where p rounds to 0 or 1."""
        logits = output[:, : len(self.class_names)].astype(float)
        if self.output_type == "binary_logit":
            return np.concatenate([-logits, logits], axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.output_type == "probabilities":
                logits = np.log(logits)
            is_top = np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None]
            logits -= logits.max(axis=1, keepdims=True)
            other_logits = np.where(is_top, -np.inf, logits)
            top_log_odds = -np.logaddexp.reduce(other_logits, axis=1, keepdims=True)
            other_exponentials = np.exp(other_logits)
            complements = other_exponentials.sum(axis=1, keepdims=True) - other_exponentials
            return np.where(is_top, top_log_odds, logits - np.log1p(complements))

    def format_csv_batch(self, output: Array, preprocessing: Preprocessing) -> CsvBatch:
        predictions = [self._escaped_names[index] for index in self.decide_classes(output)]
        return CsvBatch(["prediction", *self.class_names], self.compute_probabilities(output), predictions)

    @cached_property
    def _escaped_names(self) -> list[str]:
        return list(map(escape_csv_field, self.class_names))

    def create_profile(self, profiler: Profiler) -> DatasetProfile:
        """Add a threshold if one of two classes is rare, since that one would seldom be the more probable."""
        profile = profiler.create_profile(SoftLabelColumns() if _has_several_targets(profiler) else self)
        names, section = profile.classes, profile.section
        options = DecisionOptions(**{key: section.get(key) for key in DecisionOptions.get_fields()})
        Classification(class_names=names, positive_class=names[0]).with_decision_options(options)
        if len(names) != 2 or "threshold" in section or section.get("val") == 0 or profile.label_size > 1:
            return profile
        counts = np.array([(profile.labels == index).sum() for index in (0, 1)])
        rare_index = int(counts.argmin())
        if not MIN_RARE_COUNT <= counts[rare_index] < MAX_RARE_FRACTION * counts.sum():
            return profile
        positive_index = infer_positive_index(names, profile.labels)
        if options.positive_class is not None:
            positive_index = find_class_index(names, options.positive_class, "positive_class")
        section["threshold"] = "f1" if rare_index == positive_index else "balanced_accuracy"
        profile.reasons["threshold"] = (
            f"'{names[rare_index]}' is only {counts[rare_index] / counts.sum():.1%} of the samples, "
            "so a threshold of 0.5 would miss most of them"
        )
        return profile

    def infer_classes(self, labels: LabelSummary) -> list[str]:
        if labels.are_soft_labels:
            return list(map(str, range(labels.values.shape[1])))
        if not labels.are_class_indices:
            raise InputError(
                f"{labels.source_name}: classes should be names, or integers from 0, one per sample, "
                "or rows of probabilities that sum to 1"
            )
        return labels.list_classes()

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        classes = profile.classes
        if profile.label_size > 1:
            hint = " (for quantities, pass --task values)" if is_inferred else ""
            return f"probabilities of {super().describe_targets(profile, is_inferred)}{hint}"
        may_be_counts = len(classes) > 2 and all(map(str.isdecimal, classes)) and profile.examples.ndim == 2
        hint = " (for a quantity, pass --task values)" if is_inferred and may_be_counts else ""
        return super().describe_targets(profile, is_inferred) + hint


def _has_several_targets(profiler: Profiler) -> bool:
    if any("," in name for name in profiler.get_options().target or ()):
        profiler.open_table(has_discrete_targets=True)  # splits the names at commas, unless a column has that name
    return len(profiler.get_options().target or ()) > 1


class ClassificationMetrics(ConfusionMetrics):
    """Accuracy, balanced accuracy, F1, AUC and average precision.

    If the task's threshold is a rule, it selects one on these samples, and the results hold for that.
    """

    def __init__(self, dataset: Dataset, group: ProcessGroup, task: Classification) -> None:
        super().__init__(dataset, group, task.class_names, task.ignore_label)
        self._task = task
        shape = (len(dataset), len(task.class_names))
        self._log_odds = np.zeros(shape) if shape[1] == 2 or shape[0] * shape[1] <= MAX_AUC_PROBABILITIES else None
        self._local_indices = np.array(group.get_local_range(len(dataset)), int)

    def add_batch(self, output: Array) -> None:
        indices = self.cursor.advance(len(output))
        if self._task.threshold is None:
            self.count_predictions(indices, self._task.decide_classes(output))
        if self._log_odds is not None:
            self._log_odds[indices] = self._task.compute_log_odds(output)

    def summarize(self, true_positives: Array, actual: Array, predicted: Array) -> dict[str, float | None]:
        recalls = map(divide_or_none, true_positives, actual)
        f1_scores = list(map(divide_or_none, 2 * true_positives, actual + predicted))
        if (f1_class := self._task.f1_class) is not None:
            f1 = f1_scores[self._task.class_names.index(f1_class)]
        else:
            f1 = f1_scores[int(actual[1] <= actual[0])] if len(actual) == 2 else average_defined(f1_scores)
        return {"balanced_accuracy": average_defined(recalls), "f1": f1}

    def compute_results(self) -> dict[str, Any]:
        if self._log_odds is None:
            return super().compute_results()
        labels = np.rint(self.cursor.read_labels()).ravel()
        weights = self.cursor.weights
        is_counted = self.is_counted(labels)
        log_odds = self.group.all_reduce_sum(self._log_odds)[is_counted]
        labels, weights = labels[is_counted], weights[is_counted]
        indices, decision = list(range(len(self.class_names))), {}
        if len(indices) == 2:
            index = self._task.positive_index
            indices = [infer_positive_index(self.class_names, labels, weights) if index is None else index]
            decision = self._decide_positives(indices[0], log_odds, labels, weights)

        names = [self.class_names[index] for index in indices]
        log_odds, is_positive = log_odds[:, indices], labels[:, None] == indices
        auc = average_defined(map(partial(compute_auc, weights=weights), log_odds.T, is_positive.T))
        _, ranking_results = summarize_rankings(names, log_odds, is_positive, weights)
        return super().compute_results() | pair_with_baselines({"auc": auc}, {"auc": 0.5}) | ranking_results | decision

    def _decide_positives(self, index: int, log_odds: Array, labels: Array, weights: Array) -> dict[str, Any]:
        """Count this rank's predictions at the threshold, if any. Return it with the name of the class `index`."""
        decision: dict[str, Any] = {"positive_class": self.class_names[index]}
        if (threshold := self._task.threshold) is None:
            return decision
        if isinstance(threshold, str):
            threshold = select_threshold(threshold, compute_sigmoid(log_odds[:, index]), labels == index, weights)
        if len(local_indices := self._local_indices):
            assert self._log_odds is not None
            self.count_predictions(local_indices, self._task.apply_threshold(self._log_odds[local_indices], threshold))
        return decision | {"threshold": threshold}
