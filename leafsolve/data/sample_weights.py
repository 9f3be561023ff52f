"""Reads `data.sample_weight`, a column or an array, into the array `SAMPLE_WEIGHT_NAME` of a dataset."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, Array, Dataset, spill_array
from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.base.terminal import warn
from leafsolve.data.tables.columns import Column, ColumnReader

MIN_WEIGHT, MAX_WEIGHT = 1e-20, 1e20  # of a positive weight, so that sums of weighted losses stay within float32


def add_column_weights(dataset: Dataset, reader: ColumnReader, column: Column) -> Dataset:
    """Return `dataset`, whose samples are the rows that `reader` reads, weighted by `column`."""
    weights = reader.read_numbers(column)
    return _add_weights(dataset, weights, lambda row: reader.table.describe_cell(column.name, row))


def add_array_weights(dataset: Dataset, name: str) -> Dataset:
    """Return `dataset` weighted by its array `name`."""
    if name not in dataset.arrays:
        suggestion = format_suggestion(name, dataset.arrays)
        raise OptionError(f"{dataset.source}: has no array '{name}' {suggestion}", "sample_weight")
    array, sample_count = dataset.arrays[name], dataset.total_count
    if array.shape not in ((sample_count,), (sample_count, 1)) or array.dtype.kind in "US":
        raise InputError(
            f"{dataset.source}: the sample weights '{name}' should be numbers of shape {(sample_count,)}, "
            f"not {array.dtype} of shape {array.shape}"
        )
    weights = np.asarray(array[np.arange(sample_count)], float).ravel()
    return _add_weights(dataset, weights, lambda row: f"{dataset.source}: row {row} of '{name}' holds {weights[row]:g}")


def complete_weights(dataset: Dataset, name: str) -> Dataset:
    """Return `dataset` with weights for evaluation: those that it has, its array `name`, or else ones."""
    if SAMPLE_WEIGHT_NAME not in dataset.arrays and name in dataset.arrays:
        dataset = add_array_weights(dataset, name)
    if SAMPLE_WEIGHT_NAME in dataset.arrays:
        require_positive_weight(dataset, name, "sample")
        return dataset
    warn(f"{dataset.source}: has no sample weights '{name}', so each sample has the weight 1")
    return replace(dataset, arrays={**dataset.arrays, SAMPLE_WEIGHT_NAME: np.ones(dataset.total_count)})


def require_positive_weight(dataset: Dataset, name: str, subject: str) -> None:
    """Raise `InputError` if `dataset` has samples, each a `subject`, and all have the weight 0."""
    if len(dataset) and not dataset.read_sample_weights().any():
        raise InputError(
            f"{dataset.source}: the weight '{name}' is zero for every {subject}, but at least one should be positive"
        )


def _add_weights(dataset: Dataset, weights: Array, describe_row: Callable[[int], str]) -> Dataset:
    """Validate the `weights` of the selected samples, and add them to `dataset`. Other samples get 0."""
    rows = dataset.get_source_indices(np.arange(len(dataset)))
    selected = weights[rows]
    is_valid = (selected == 0) | ((selected >= MIN_WEIGHT) & (selected <= MAX_WEIGHT))
    if not is_valid.all():
        raise InputError(
            f"{describe_row(int(rows[is_valid.argmin()]))}, but a sample weight should be 0, or a positive number "
            f"from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}"
        )
    array = np.zeros(len(weights))
    array[rows] = selected
    return replace(dataset, arrays={**dataset.arrays, SAMPLE_WEIGHT_NAME: spill_array(array)})
