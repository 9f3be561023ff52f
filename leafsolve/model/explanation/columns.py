"""Maps each element of a net's inputs to the user's column that it encodes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.robust import list_feature_sources
from leafsolve.data.tables.columns import group_by_name
from leafsolve.data.transforms.tables import TableInput

MAX_ARRAY_COLUMNS = 4096  # the time per row is quadratic in the number of columns


class ColumnMap(NamedTuple):
    """The `names` of the columns. For each input array, `indices` has the column of each element of a sample."""

    names: list[str]
    indices: dict[str, Array]


def map_table_columns(inputs: TableInput, dataset: Dataset) -> ColumnMap:
    """Return the columns of a table. Its text columns are tokenized together, so they count as one."""
    columns = inputs.feature_columns
    if not columns:
        raise InputError("explain compares columns, but the model's only input is text")
    names = list(group_by_name(columns))
    index_by_name = {name: index for index, name in enumerate(names)}
    sources = list_feature_sources(columns, inputs.encodings)
    indices = {
        name: np.array([index_by_name[column.name] for column in sources[name]])
        if sources.get(name)
        else np.full(dataset.get_sample_shape(name), len(names))
        for name in dataset.arrays
    }
    if inputs.text_columns:
        names.append(" + ".join(column.name for column in inputs.text_columns))
    return ColumnMap(names, indices)


def map_array_columns(dataset: Dataset) -> ColumnMap:
    """Return one column for each element of a sample, with a name such as `data[3]`."""
    names: list[str] = []
    indices = {}
    for name in dataset.arrays:
        shape = dataset.get_sample_shape(name)
        indices[name] = len(names) + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        if len(names) + indices[name].size > MAX_ARRAY_COLUMNS:
            raise InputError(
                f"{dataset.source}: explain takes images, or at most {MAX_ARRAY_COLUMNS:,} values a sample"
            )
        names += [f"{name}{list(index) or ''}" for index in np.ndindex(shape)]
    return ColumnMap(names, indices)


def read_scaled_inputs(dataset: Dataset, positions: Array) -> Mapping[str, Array]:
    """Return the samples at `positions` as the net's first layers get them."""
    batch = dataset.get_batch(positions)
    return batch | {
        name: scaling.apply(batch[name]).astype(np.float32) for name, scaling in dataset.pixel_scaling.items()
    }
