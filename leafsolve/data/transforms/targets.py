"""The built-in target transforms, and the decisions about targets that loading leaves to the task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray, is_distribution, needs_float64, spill_array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.config.types import FloatList
from leafsolve.data.images.masks import MaskPalette
from leafsolve.data.tables.columns import MISSING_CODE, UNSEEN_CODE, Column, ColumnReader
from leafsolve.data.tables.options import ColumnType
from leafsolve.data.transforms.base import OutputScaling, TargetTransform, UnknownClassError

if TYPE_CHECKING:
    from leafsolve.data.options import DataOptions
    from leafsolve.data.preprocessing import Preprocessing


class RawTargets(TargetTransform):
    """Leaves the labels as they are."""


class ClassTargets(TargetTransform):
    """Labels are class names, or indices into `names`."""

    names: list[str]

    @property
    def classes(self) -> list[str]:
        return self.names


class MaskTargets(TargetTransform):
    """Labels are mask images, in which each color of `palette` is a class."""

    palette: MaskPalette

    @property
    def classes(self) -> list[str]:
        return self.palette.classes


class ScaledTargets(TargetTransform):
    """Labels become (y − `mean`) / `std`. Both have one value, or one per column."""

    mean: FloatList
    std: FloatList

    def get_output_scaling(self) -> OutputScaling:
        dtype = np.float64 if needs_float64(self.mean, self.std) else np.float32
        return OutputScaling(np.array(self.std, dtype), np.array(self.mean, dtype))

    def apply(self, dataset: Dataset, labelled: bool = True) -> Dataset:
        dataset = super().apply(dataset, labelled)
        return replace(dataset, transforms={**dataset.transforms, "label": self._standardize})

    def _standardize(self, labels: Array) -> Array:
        factor, offset = self.get_output_scaling()
        return np.asarray((labels.astype(float) - offset) / factor)


class TableTargets(TargetTransform):
    """Labels are `columns` of a table: standardized numbers, category indices, or the probabilities of classes."""

    columns: list[Column]
    are_probabilities: bool | None = None  # whether each column is a class

    @property
    def classes(self) -> list[str] | None:
        if self.are_probabilities:
            return [column.name for column in self.columns]
        return self.columns[0].categories if len(self.columns) == 1 else None

    def get_columns(self) -> list[Column]:
        return self.columns

    def get_output_scaling(self) -> OutputScaling | None:
        if self.classes:
            return None
        means = [column.mean for column in self.columns]
        stds = [column.std for column in self.columns]
        return ScaledTargets(mean=means, std=stds).get_output_scaling()

    def get_strata(self, labels: Array, rows: Array) -> Array | None:
        """Return the class of each of the `rows` of `labels`, or its most probable one, or None without classes."""
        if not self.classes:
            return None
        return np.asarray(labels[rows].argmax(axis=1) if self.are_probabilities else labels[rows])

    def encode(self, reader: ColumnReader) -> tuple[Array, Array]:
        """Return the labels of all rows that `reader` reads, and the indices of the rows that have every target."""
        for message in reader.describe_unknown_labels(self.columns):
            raise UnknownClassError(message)
        labels = spill_array(np.stack([reader(column) for column in self.columns], axis=1))
        is_missing = np.isnan(labels).any(axis=1)
        for column, codes in zip(self.columns, labels.T, strict=True):
            if not column.categories:
                continue
            if (is_unseen := codes == UNSEEN_CODE).any():
                cell = reader.table.describe_cell(column.name, int(is_unseen.argmax()))
                raise UnknownClassError(f"{cell}, but the model's classes are {format_list(column.categories)}")
            is_missing |= codes == MISSING_CODE
        if self.are_probabilities:
            self._validate_probabilities(reader, labels)
        labels[is_missing] = 0
        return labels[:, 0] if self.classes and len(self.columns) == 1 else labels, spill_array(
            np.flatnonzero(~is_missing)
        )

    def _validate_probabilities(self, reader: ColumnReader, labels: Array) -> None:
        """Raise `InputError` for the first row of `labels` that is neither a distribution nor wholly missing."""
        is_valid = is_distribution(labels) | np.isnan(labels).all(axis=1)
        if not is_valid.all():
            row = int(is_valid.argmin())
            cell = reader.table.describe_cell(self.columns[labels[row].argmin()].name, row)
            raise InputError(
                f"{cell} and the row's targets sum to {np.nansum(labels[row]):g}, but a classification loss takes one "
                "target column of classes, or several of probabilities that are non-negative and sum to 1"
            )


class SoftLabelPolicy:
    """Marks a `TargetPolicy` for which each target column is the probability of one class."""


class TargetPolicy(Protocol):
    """The decisions about targets that loading needs. `leafsolve.tasks.Task` implements and documents them."""

    @property
    def has_discrete_targets(self) -> bool: ...

    @property
    def has_masks(self) -> bool: ...

    def choose_target_type(self, infer_type: Callable[[], ColumnType]) -> ColumnType: ...

    def validate_target_names(self, names: Sequence[str]) -> None: ...

    def inherit_target_columns(self, previous: Sequence[Column], names: Sequence[str]) -> list[Column]: ...

    def validate_target_column(self, column: Column) -> None: ...

    def fit_target_columns(self, columns: Sequence[Column], labels: Array) -> list[Column]: ...

    def fit_array_targets(
        self,
        options: DataOptions,
        labels: IndexableArray | None,
        targets: TargetTransform,
        previous: Preprocessing | None,
    ) -> TargetTransform: ...
