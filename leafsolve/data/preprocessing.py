"""A model's input and target transforms. They are saved with it, so prediction encodes data as training did."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from leafsolve.base.arrays import Dataset
from leafsolve.config import Options
from leafsolve.data.sample_weights import complete_weights
from leafsolve.data.splits.records import SampleRecord
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms import tokenized  # noqa: F401 (registers its transform for model files)
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import InputTransform, TargetTransform
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import RawTargets

if TYPE_CHECKING:
    from leafsolve.data.sources import Source


class Preprocessing(Options):
    """The transforms from a source to a net's inputs and labels."""

    inputs: InputTransform = ArrayInput()
    targets: TargetTransform = RawTargets()
    fingerprints: list[str] = []  # noqa: RUF012 (of the training files, which no command may overwrite)
    records: list[SampleRecord] | None = None  # of the samples of each run that has trained the weights

    @property
    def classes(self) -> list[str] | None:
        """The class names by index, if the targets are named classes."""
        return self.targets.classes

    @property
    def array_input(self) -> ArrayInput | None:
        """`inputs`, if the model takes arrays or images."""
        return self.inputs if isinstance(self.inputs, ArrayInput) else None

    @property
    def has_imported_text_input(self) -> bool:
        """Whether the model reads text, from columns that no training has determined."""
        return bool(self.table_input and self.table_input.is_imported(self.targets))

    @property
    def table_input(self) -> TableInput | None:
        """`inputs`, if the model takes one sample per table row."""
        return self.inputs if isinstance(self.inputs, TableInput) else None

    @property
    def data_schema(self) -> dict[str, Any]:
        """The classes and input columns in order. A run resumes only on data with the same ones."""
        return self._describe_schema(self.inputs.get_columns())

    @property
    def weight_schema(self) -> dict[str, Any]:
        """The part of `data_schema` that other data must have to use the same weights."""
        return self._describe_schema(self.inputs.get_weight_bound_columns())

    def _describe_schema(self, columns: Sequence[Column]) -> dict[str, Any]:
        return {"classes": self.classes, "columns": [[column.display_name, column.categories] for column in columns]}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Preprocessing:
        """Return a copy for files that differ from the training files as the `data` keys in `overrides` describe."""
        return self.model_copy(update={"inputs": self.inputs.with_overrides(overrides)})

    def load_dataset(self, source: Source, labelled: bool) -> Dataset:
        """Read and encode `source`. Unless `labelled`, its labels and weights are neither read nor validated."""
        dataset = self.inputs.load_dataset(source, self.targets, labelled)
        weight = self.targets.sample_weight
        return complete_weights(dataset, weight.name) if labelled and weight else dataset


class InheritedPreprocessing(NamedTuple):
    """The preprocessing that a run's initial weights were trained with, for each end of the net that keeps them."""

    inputs: Preprocessing | None = None
    outputs: Preprocessing | None = None
    records: Sequence[SampleRecord] = ()  # of all the initial weights, and of a resumed run itself
    is_resumed: bool = False  # whether it is that of the run's own checkpoint, and so was fitted to the same options


@dataclass(frozen=True)
class TrainingData:
    """The training and validation sets, with the preprocessing that was fitted to the former."""

    train: Dataset
    val: Dataset | None
    preprocessing: Preprocessing

    def map_datasets(self, function: Callable[[Dataset], Dataset]) -> TrainingData:
        """Return a copy with `function` applied to both datasets."""
        return replace(self, train=function(self.train), val=function(self.val) if self.val else None)

    def with_scaled_arrays(self, names: Sequence[str]) -> TrainingData:
        """Return a copy that scales `data`, or else the first of `names`, and those of `names` with the same shape."""
        inputs, targets = self.preprocessing.array_input, self.preprocessing.targets
        if not inputs:
            return self
        shapes = {name: self.train.arrays[name].shape[1:] for name in names}
        scaled_names = [name for name in names if shapes[name] == shapes.get("data", shapes[names[0]])]
        scaling = inputs.scaling.model_copy(update={"arrays": scaled_names})
        scaled_inputs = inputs.model_copy(update={"scaling": scaling})
        scaled = replace(self, preprocessing=self.preprocessing.model_copy(update={"inputs": scaled_inputs}))
        return scaled.map_datasets(lambda dataset: targets.apply(scaled_inputs.apply(dataset)))
