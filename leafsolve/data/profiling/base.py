"""The result of examining a source, and the interface that produces it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from leafsolve.base.arrays import Array, is_distribution
from leafsolve.base.errors import InputError
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import Preprocessing, TrainingData
from leafsolve.data.sequences.windows import get_example_texts
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.targets import TargetPolicy

if TYPE_CHECKING:
    from leafsolve.data.sources import Source

MAX_INFERRED_CLASS_COUNT = 20  # integer targets with more distinct values are taken as quantities
MAX_EXAMPLE_COUNT = 2000

Section = dict[str, Any]  # the `data` section of a config
OptionsParser = Callable[[Section], DataOptions]


@dataclass(eq=False)
class DatasetProfile:
    """The properties of a dataset from which a task chooses its default net."""

    section: Section  # the keys that the user set, and those that were inferred
    sample_count: int
    examples: Array  # some unscaled inputs
    labels: Array  # of all samples, or of one if the preprocessing scales them itself
    classes: list[str]
    scale: float | None = None  # of the inputs; None if the preprocessing standardizes them itself
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of one sample of each encoded array
    inherits_scaling: bool = False  # whether a pretrained model's input scaling is used
    reasons: dict[str, str] = field(default_factory=dict)  # for inferred keys of `section` that `init` explains
    example_texts: Sequence[str] = ()  # excerpts of the text that is tokenized

    @staticmethod
    def from_training_data(section: Section, data: TrainingData) -> DatasetProfile:
        """Return the profile of `data`, whose preprocessing standardizes its inputs."""
        batch = data.train.get_batch(np.arange(1))
        label_count = len(data.train) if data.preprocessing.classes and batch["label"].size == 1 else 1
        return DatasetProfile(
            section,
            len(data.train),
            examples=next(iter(batch.values())),
            labels=data.train.select_arrays(["label"]).get_batch(np.arange(label_count))["label"],
            classes=data.preprocessing.classes or [],
            preprocessing=data.preprocessing,
            input_shapes={name: array.shape[1:] for name, array in batch.items()},
            example_texts=get_example_texts(data.train),
        )

    @property
    def has_only_text(self) -> bool:
        """Whether a table has no input columns but text."""
        return all(column.type == "text" for column in self.preprocessing.inputs.get_columns())

    @property
    def channels_first_examples(self) -> Array:
        """`examples`, with a channel axis added if they are greyscale images without one."""
        shape = self.examples.shape[1:]
        is_grey = len(shape) == 2 and min(shape) >= 8 and (shape[0] == shape[1] or self.examples.dtype == np.uint8)
        return self.examples[:, None] if is_grey else self.examples

    @property
    def label_size(self) -> int:
        """The number of values in the label of one sample."""
        return math.prod(self.labels.shape[1:])


@dataclass(eq=False)
class LabelSummary:
    """The numeric labels of arrays or images, and what they could represent."""

    source_name: str
    values: Array
    input_shape: tuple[int, ...]  # of one sample
    class_names: list[str] | None

    @cached_property
    def are_indices(self) -> bool:
        """Whether all values are non-negative integers."""
        return bool((self.values % 1 == 0).all() and self.values.min() >= 0)

    @property
    def are_class_indices(self) -> bool:
        """Whether each sample has one index."""
        return self.values.size == len(self.values) and self.are_indices

    @property
    def are_binary_vectors(self) -> bool:
        """Whether each sample has several values, each 0 or 1."""
        return self.values.ndim == 2 and self.values.shape[1] > 1 and self.are_indices and self.values.max() == 1

    @property
    def are_masks(self) -> bool:
        """Whether each sample has one index per pixel."""
        size = self.input_shape[-2:]
        return len(self.input_shape) in (2, 3) and self.values.shape[1:] in (size, (1, *size)) and self.are_indices

    @cached_property
    def are_soft_labels(self) -> bool:
        """Whether each sample has a distribution over two or more classes, which may be one-hot."""
        return self.values.ndim == 2 and self.values.shape[1] > 1 and bool(is_distribution(self.values).all())

    def list_classes(self) -> list[str]:
        """Return the class names, or the indices as names. Raise `InputError` if only one class occurs."""
        names = self.class_names or list(map(str, range(int(self.values.max()) + 1)))
        if np.ptp(self.values) == 0:
            name = names[int(self.values.max())]
            raise InputError(f"{self.source_name}: has only the class '{name}', and a classifier needs two")
        return names


class ProfiledTask(TargetPolicy, Protocol):
    """What a profiler needs of a task. `leafsolve.tasks.Task` implements and documents it."""

    def load_data(self, options: Any, seed: int) -> TrainingData: ...

    def infer_classes(self, labels: LabelSummary) -> list[str]: ...


class Profiler(ABC):
    """Examines one source, reading it once.

    Args:
        source: The training source.
        section: The `data` section as far as the user has set it. The profiler adds the keys that it infers.
        parse_options: Parses a section with the options of its task.
    """

    expects_text = False  # whether the model to fine-tune is an imported text model

    def __init__(self, source: Source, section: Section, parse_options: OptionsParser) -> None:
        self.source = source
        self.section = section
        self._parse_options = parse_options

    def get_options(self, **overrides: Any) -> DataOptions:
        """Return `section` parsed, with `overrides` applied."""
        return self._parse_options(self.section | overrides)

    def get_unsplit_options(self, **overrides: Any) -> DataOptions:
        """Return the options of `get_options`, with no samples held out."""
        return self.get_options(val=0, folds=None, fold=None, **overrides)

    def open_table(self, has_discrete_targets: bool = False) -> Table:
        """Return the raw table, and add its target and parse options to `section`."""
        raise InputError(f"{self.source.name}: the task needs a table, got {self.source.description}")

    @abstractmethod
    def infer_task_name(self) -> str:
        """Return the name of the task that the targets suggest."""

    @abstractmethod
    def create_profile(self, task: ProfiledTask) -> DatasetProfile:
        """Return the profile of the samples for `task`."""


def select_example_indices(sample_count: int) -> Array:
    """Return at most `MAX_EXAMPLE_COUNT` evenly spaced indices."""
    return np.linspace(0, sample_count - 1, min(sample_count, MAX_EXAMPLE_COUNT), dtype=int)
