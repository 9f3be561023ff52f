"""The values by which the samples of a table or of arrays are split."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from leafsolve.base.arrays import INPUT_NAME_ALIASES, Array, Dataset
from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.data.options import DataOptions
from leafsolve.data.splits.hashing import MISSING_WORD, encode_cells, hash_files, hash_rows, hash_samples
from leafsolve.data.splits.records import SampleRecord
from leafsolve.data.tables.cell_parsing import may_be_missing_marker
from leafsolve.data.tables.dates.reading import has_times, read_times
from leafsolve.data.tables.options import normalize_column_name
from leafsolve.data.tables.table import ColumnData, Table


class SampleKeys(ABC):
    """Each array has one value per sample.

    Attributes:
        source: Names the data in messages.
        input_names: The columns or arrays that the net takes.
    """

    source: str
    input_names: list[str]

    @abstractmethod
    def compute_hashes(self, names: Sequence[str]) -> Array | None:
        """Return the hashes of the columns or arrays `names`, or None if the data lacks one."""

    @abstractmethod
    def read_groups(self, name: str) -> Array:
        """Return a uint64 for each value of the option `group`, or `MISSING_WORD`."""

    @abstractmethod
    def read_times(self, options: DataOptions) -> Array:
        """Return numbers that increase with the option `time`, or NaN."""

    @cached_property
    def input_hashes(self) -> Array:
        """The hashes that are equal for identical inputs."""
        hashes = self.compute_hashes(self.input_names)
        assert hashes is not None
        return hashes

    def get_recorded_hashes(self) -> tuple[list[str], Array]:
        """Return the names and the hashes for a new `SampleRecord`."""
        return self.input_names, self.input_hashes

    def get_comparable_hashes(self, record: SampleRecord) -> Array:
        """Return the hashes to look up in `record`. If the data lacks its names, the inputs may have been renamed."""
        hashes = None if record.names == self.input_names else self.compute_hashes(record.names)
        return self.input_hashes if hashes is None else hashes


def encode_column(cells: ColumnData) -> Array:
    """Return the words of `encode_cells` as one array."""
    return np.concatenate([words for _, words in encode_cells(cells)])


class TableKeys(SampleKeys):
    """The keys of the `rows` of `table`, or of all its rows if that is None."""

    def __init__(self, table: Table, input_names: Sequence[str], rows: Array | None = None) -> None:
        self.source = table.source
        self.input_names = sorted(set(input_names), key=normalize_column_name)
        self._table = table
        self._rows = slice(None) if rows is None or len(rows) == table.row_count else rows

    def compute_hashes(self, names: Sequence[str]) -> Array | None:
        return hash_rows(self._table, names)[self._rows] if all(map(self._table.has_column, names)) else None

    def read_groups(self, name: str) -> Array:
        return encode_column(self._table[name])[self._rows]

    def read_times(self, options: DataOptions) -> Array:
        return read_row_times(self._table, options.time or (), options)[self._rows]


def read_row_times(table: Table, names: Sequence[str], options: DataOptions) -> Array:
    """Return a number for each row that increases with its time in the columns `names`, or NaN if it has none."""
    name, *other_names = names
    if other_names or has_times(table, name):
        return read_times(table, names, options).seconds
    cells = table[name]
    for text, number in zip(cells.texts, cells.parsed_numbers, strict=True):
        if not (number or may_be_missing_marker(text) or text in (options.gaps or ())):
            raise OptionError(f"{table.describe_first_match(name, text)}, expected a date or a number", "time")
    separator = options.decimal or cells.decimal_separator or "."
    return cells.to_numbers(number.resolve_value(separator) if number else np.nan for number in cells.parsed_numbers)


class ArrayKeys(SampleKeys):
    """The keys of all samples of `dataset`. The inputs are `data` and arrays of its shape, or else all but labels."""

    def __init__(self, dataset: Dataset, options: DataOptions) -> None:
        self.source = dataset.source
        self._dataset = dataset
        shapes = {name: array.shape for name, array in dataset.arrays.items() if array.shape[0] == dataset.total_count}
        excluded_names = {options.group, options.sample_weight, *(options.time or ())}
        names = [name for name in shapes if name.lower() not in INPUT_NAME_ALIASES and name not in excluded_names]
        if "data" in shapes:
            names = ["data", *(name for name in names if shapes[name] == shapes["data"])]
        self.input_names = sorted(names)
        self._shapes = shapes

    def compute_hashes(self, names: Sequence[str]) -> Array | None:
        if not names and self._dataset.file_paths:
            return self._file_hashes
        return hash_samples(self._dataset, names) if all(name in self._shapes for name in names) else None

    @cached_property
    def _file_hashes(self) -> Array:
        return hash_files(self._dataset.file_paths or ())

    def get_recorded_hashes(self) -> tuple[list[str], Array]:
        """Image files are recorded undecoded, since a later run may decode them at another size."""
        return ([], self._file_hashes) if self._dataset.file_paths else super().get_recorded_hashes()

    def read_groups(self, name: str) -> Array:
        values = self._read_vector(name, "group")
        return np.where(values != values, MISSING_WORD, np.unique(values, return_inverse=True)[1].astype(np.uint64))

    def read_times(self, options: DataOptions) -> Array:
        name, *other_names = options.time or [""]
        if other_names:
            raise OptionError(f"time should name one array, not {len(other_names) + 1}", "time")
        return self._read_vector(name, "time").astype(float)

    def _read_vector(self, name: str, option: str) -> Array:
        names = [name for name, shape in self._shapes.items() if all(size == 1 for size in shape[1:])]
        if name not in names:
            suggestion = format_suggestion(name, names)
            raise OptionError(f"{self.source}: has no array '{name}' with one number per sample {suggestion}", option)
        return np.ravel(self._dataset.arrays[name][:])
