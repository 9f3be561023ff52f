"""The interface of a task, with the behavior of one that neither encodes targets nor decodes outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray
from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.base.ranks import ProcessGroup
from leafsolve.base.terminal import format_count
from leafsolve.config.registry import Registered, normalize_type_name
from leafsolve.data.loading import complete_training_data, load_samples
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.base import DatasetProfile, LabelSummary, Profiler, Section
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.tables.columns import Column, group_by_name
from leafsolve.data.tables.options import ColumnType, normalize_column_name
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.targets import ClassTargets
from leafsolve.layers import Layer, Loss
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.csv_output import CsvBatch, write_csv_batches
from leafsolve.tasks.default_nets import build_default_recipe
from leafsolve.tasks.finetuning_nets import PretrainedModel, build_transfer_recipe
from leafsolve.tasks.metrics import MetricAccumulator
from leafsolve.tasks.options import TaskOptions
from leafsolve.tasks.recipes import (
    CommentedValue,
    Recipe,
    compute_mean_and_std,
    make_layer,
)
from leafsolve.tasks.thresholds import DecisionOptions

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph


class Task(Registered, family="task"):
    """What a net's targets and output mean. Defining a subclass registers it, and its fields are saved in the model.

    Data is loaded by an instance with default fields, so every field needs a default. `from_graph` then creates the
    instance that the model keeps.
    """

    name: ClassVar[str]  # in `data.task` and a loss's `task`; by default the class name in lower case
    options_type: ClassVar[type[TaskOptions]] = TaskOptions
    has_discrete_targets: ClassVar[bool] = False  # whether targets are read as categories, and splits are stratified
    has_masks: ClassVar[bool] = False  # whether the labels of a directory of images are masks
    error_metrics: ClassVar[tuple[str, ...]] = ()  # those of its metrics for which lower is better
    can_cache_features: ClassVar[bool] = True  # whether the outputs of frozen layers may replace the inputs
    supports_directory_output: ClassVar[bool] = False  # whether it defines `write_directory`

    # What `init` writes
    default_loss: ClassVar[str] = "MeanSquaredError"
    is_implied_by_loss: ClassVar[bool] = False  # whether a config with `default_loss` needs no `data.task`
    has_default_base_model: ClassVar[bool] = True  # whether photos and texts fine-tune a hub model by default
    output_comment: ClassVar[str] = "the prediction"
    option_comments: ClassVar[Mapping[str, str]] = {
        "features": "ranks, date parts and missing-value indicators; or plain, for standardized numbers",
        "text": "the columns that are tokenized",
        "tokens": "characters or subwords",
        "vocabulary": "the maximum number of distinct tokens",
        "length": "of the net's input sequence",
    }
    validation_comment: ClassVar[str] = "the fraction that is held out for validation, or a path"

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.name = vars(cls).get("name", normalize_type_name(cls.__name__))

    @classmethod
    def from_loss(cls, loss: Loss | None) -> Task:
        """Return the task that loads the data of a config. `loss` is the first one that takes `label`."""
        return cls()

    @classmethod
    def from_graph(cls, graph: NetGraph, preprocessing: Preprocessing) -> Task:
        """Return the task of a model with this net and preprocessing."""
        return cls()

    # Data and targets

    def load_data(
        self,
        options: TaskOptions,
        seed: int,
        inherited: InheritedPreprocessing = InheritedPreprocessing(),  # noqa: B008
    ) -> TrainingData:
        """Return the training and validation sets.

        Args:
            options: The `data` section of the config, as an instance of `options_type`.
            seed: The seed of the split.
            inherited: The preprocessing of the initial weights.
        """
        data = self.fit_data(options, seed, inherited)
        classes = data.preprocessing.classes
        if self.has_discrete_targets and classes and len(classes) < 2:
            raise InputError(f"{data.train.source}: has only the class '{classes[0]}', and a classifier needs two")
        return complete_training_data(data, options, inherited)

    def fit_data(self, options: TaskOptions, seed: int, inherited: InheritedPreprocessing) -> TrainingData:
        """Read `options.train`, hold out the validation fraction, and fit the preprocessing."""
        return load_samples(options, seed, self, inherited)

    def choose_target_type(self, infer_type: Callable[[], ColumnType]) -> ColumnType:
        """Return how a target column is parsed. `infer_type` gives the type that its cells suggest."""
        return "number"

    def validate_target_names(self, names: Sequence[str]) -> None:
        """Raise `OptionError` if the task cannot predict that many columns."""

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]:
        """Return the encoding of the columns `names` that follows from `previous`, that of the initial weights.

        An empty list means that the columns are fitted again.
        """
        previous_keys = {normalize_column_name(column.name) for column in previous}
        has_same_names = previous_keys == set(map(normalize_column_name, names))
        return list(previous) if has_same_names and not previous[0].categories else []

    def validate_target_column(self, column: Column) -> None:
        """Raise `OptionError` if the task cannot predict the categories of `column`."""

    def fit_target_columns(self, columns: Sequence[Column], labels: Array) -> list[Column]:
        """Return the target `columns` fitted to `labels`, their values in the training rows."""
        return list(columns)

    def fit_array_targets(
        self,
        options: DataOptions,
        labels: IndexableArray | None,
        targets: TargetTransform,
        previous: Preprocessing | None,
    ) -> TargetTransform:
        """Return the transform of an array of labels.

        Args:
            options: The `data` section of the config.
            labels: The array `label`, if there is one.
            targets: The transform that the source implies, such as the class names of its directories.
            previous: The preprocessing of the initial weights, if the last layer keeps them.
        """
        options.reject_options("a net that predicts no quantity called label", "label_mean", "label_std")
        if self.has_discrete_targets and not targets.classes and previous and previous.classes:
            return ClassTargets(names=previous.classes)
        return targets

    # The net

    def complete_layers(
        self, layers: Sequence[Layer], options: TaskOptions, preprocessing: Preprocessing
    ) -> list[Layer]:
        """Return the `layers` of a config, with the options that follow from its data."""
        return list(layers)

    def validate_net(self, graph: NetGraph, preprocessing: Preprocessing) -> None:
        """Raise `OptionError` if the net cannot be trained for this task."""

    def collect_warnings(self, graph: NetGraph, preprocessing: Preprocessing) -> Iterator[str]:
        """Yield a message for each property of the net that is valid, but probably a mistake."""
        return iter(())

    # Metrics

    def create_metrics(
        self, graph: NetGraph, preprocessing: Preprocessing, dataset: Dataset, group: ProcessGroup
    ) -> MetricAccumulator | None:
        """Return an accumulator of the metrics over `dataset` that the net's layers do not compute themselves."""
        return None

    @property
    def replaced_metrics(self) -> tuple[str, ...]:
        """The names of the net's own metrics over which those of `create_metrics` take precedence."""
        return ()

    def fit_validation(self, results: Mapping[str, Any]) -> Task:
        """Return the task to save with the weights for which the accumulator of a validation computed `results`."""
        return self

    def require_fitted(self) -> None:
        """Raise `InputError` if the metrics would fit on the evaluated data what `fit_validation` has yet to set."""

    def describe_validation(self, results: Mapping[str, Any]) -> Iterator[str]:
        """Yield the lines that `train` prints about what `fit_validation` takes from the best model's `results`."""
        return iter(())

    # Output decoding

    @property
    def classes(self) -> list[str] | None:
        """The class names, if the net picks one class per sample."""
        return None

    @property
    def positive_index(self) -> int | None:
        """The index of the positive class, if there are two and one is."""
        return None

    def decode_output(self, output: Array, preprocessing: Preprocessing, dataset: Dataset, start: int) -> Array:
        """Return what `predict` gives for `output`, the net's output for the samples of `dataset` from `start` on."""
        return output

    def find_invalid_samples(self, output: Array) -> Array:
        """Return a mask of the samples for which `output` is no valid prediction."""
        return np.asarray(~np.isfinite(output.reshape(len(output), -1)).all(axis=1))

    def compute_probabilities(self, output: Array) -> Array:
        """Return the probability of each class or label, from what `predict` gave."""
        raise InputError("the model is no classifier, so it has no probabilities")

    def with_decision_options(self, options: DecisionOptions, train_data: Dataset | None = None) -> Task:
        """Return the task that decides as `options` specify. `train_data` is given before training."""
        for key in DecisionOptions.get_fields():
            if getattr(options, key) is not None:
                raise OptionError(f"{key} does not apply to the task {self.name}, only to classes and multilabel", key)
        return self

    def decide_classes(self, output: Array) -> Array:
        """Return the index in `classes` of each sample's class, or a mask of its labels, from what `predict` gave."""
        if not self.classes:
            raise InputError(f"the model has no classes to choose from: its task is {self.name}")
        return np.asarray(self.compute_probabilities(output).argmax(axis=1))

    def get_generation_encoder(self, preprocessing: Preprocessing) -> TextEncoder:
        """Return the encoder of the text that the model generates."""
        raise InputError("only a model that was trained with `task: language` can generate text")

    def get_decoding_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return the preprocessing of the data whose output `write_csv` decodes."""
        return preprocessing

    def write_csv(self, file: TextIO, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset) -> None:
        """Write `outputs`, the batches that `predict` gives for `dataset`, to `file`."""
        write_csv_batches(file, (self.format_csv_batch(output, preprocessing) for output in outputs), dataset)

    def format_csv_batch(self, output: Array, preprocessing: Preprocessing) -> CsvBatch:
        """Return the CSV columns of one batch, for a task that writes one line per sample."""
        values = output.reshape(len(output), -1)
        if values.shape[1] == 1:
            return CsvBatch(["prediction"], values)
        return CsvBatch([f"prediction_{name}" for name in get_target_names(preprocessing, values.shape[1])], values)

    def prefers_directory_output(self, preprocessing: Preprocessing) -> bool:
        """Return whether predictions are files, which cannot be printed."""
        return False

    def write_directory(
        self, directory: Path, outputs: Iterable[Array], preprocessing: Preprocessing, dataset: Dataset
    ) -> None:
        """Write one file per sample of `outputs` into `directory`."""
        raise NotImplementedError

    # ONNX export

    def emit_onnx_inputs(self, graph: OnnxGraph, preprocessing: Preprocessing) -> dict[str, str]:
        """Add the task's own input transform to `graph`. Return its values by name, the net's inputs among them."""
        return {}

    def emit_onnx_tail(
        self, graph: OnnxGraph, output: str, preprocessing: Preprocessing, values: Mapping[str, str]
    ) -> tuple[str, np.dtype[Any]]:
        """Add the equivalent of `decode_output` to `graph`, and return its result and the type of that.

        `values` is what `emit_onnx_inputs` returned.
        """
        return output, np.dtype(np.float32)

    # `init` and the default net

    @classmethod
    def get_config_keys(cls) -> Section:
        """Return the keys of the `data` section that select this task."""
        return {} if cls.is_implied_by_loss else {"task": cls.name}

    def create_profile(self, profiler: Profiler) -> DatasetProfile:
        """Examine the source of `profiler`. The profile's section has every option that the net depends on."""
        return profiler.create_profile(self)

    def infer_classes(self, labels: LabelSummary) -> list[str]:
        """Return the classes of an array of labels, if the task has any. Raise `InputError` if it cannot learn them."""
        return []

    def build_recipe(self, profile: DatasetProfile) -> Recipe:
        """Return the default net for `profile`, with its training settings."""
        return build_default_recipe(profile, partial(self.build_head, profile))

    def build_finetuning_recipe(self, profile: DatasetProfile, base_model: PretrainedModel) -> Recipe:
        """Return the default net that fine-tunes `base_model` on `profile`, with its training settings."""
        return build_transfer_recipe(profile, base_model, partial(self.build_head, profile))

    def build_head(self, profile: DatasetProfile, layer_type: str) -> list[CommentedValue]:
        """Return the output layer, of type `layer_type`, and the loss."""
        output = make_layer(layer_type, self.output_comment, name="output", num_output=self.count_outputs(profile))
        return [output, make_layer(self.default_loss)]

    def count_outputs(self, profile: DatasetProfile) -> int:
        """Return the size of the output layer."""
        return profile.label_size

    def fit_default_options(self, profile: DatasetProfile) -> dict[str, CommentedValue]:
        """Return the keys of the `data` section that are written unless the user has set them."""
        options = {}
        if profile.section.keys().isdisjoint(("dataset", "folds")):
            options["val"] = CommentedValue(0.1, self.validation_comment)
        has_scaling = profile.inherits_scaling or "mean" in profile.section or "std" in profile.section
        if profile.scale is not None and not has_scaling:
            examples = profile.channels_first_examples
            mean, std = compute_mean_and_std(examples, (0, *range(2, examples.ndim)), profile.scale)
            options["mean"] = CommentedValue(mean, "of the data, so that the net's inputs are standardized")
            options["std"] = CommentedValue(std)
        return options

    def describe_profile(self, profile: DatasetProfile, is_inferred: bool) -> str:
        """Return the summary that `init` prints. `is_inferred` is false if the user chose the task."""
        inputs = profile.preprocessing.inputs
        if encoder := inputs.get_text_encoder():
            details = f" with texts of up to {encoder.length:,} tokens"
        elif inputs.get_columns():
            details = f" with {format_count(len(group_by_name(inputs.get_columns())), 'column')} in use"
        else:
            details = "" if profile.inherits_scaling else f" of shape {profile.examples.shape[1:]}"
        return f"Found {profile.sample_count:,} samples{details}, and {self.describe_targets(profile, is_inferred)}"

    def describe_targets(self, profile: DatasetProfile, is_inferred: bool) -> str:
        """Return the part of `describe_profile` about the targets."""
        return f"{format_count(self.count_outputs(profile), 'value')} to predict"


def get_task_types() -> dict[str, type[Task]]:
    """Return the registered tasks by name."""
    return {task_type.name: task_type for task_type in Task.get_registry().values()}


def get_task_type(name: str) -> type[Task]:
    """Return the task called `name`."""
    task_types = get_task_types()
    if name not in task_types:
        raise OptionError(f"unknown task '{name}' {format_suggestion(name, task_types)}", "task")
    return task_types[name]


def get_error_metrics() -> set[str]:
    """Return the names of the metrics of all registered tasks for which lower is better."""
    return {name for task_type in get_task_types().values() for name in task_type.error_metrics}


def get_output_layer(graph: NetGraph) -> Layer:
    """Return the layer that defines what the net's output means: the first loss, or else the last layer."""
    return graph.losses[0].layer if graph.losses else list(graph.nodes.values())[-1].layer


def get_target_names(preprocessing: Preprocessing, count: int) -> list[str]:
    """Return the names of the target columns if there are `count`, and otherwise that many indices."""
    names = [column.display_name for column in preprocessing.targets.get_columns()]
    return names if len(names) == count else list(map(str, range(count)))
