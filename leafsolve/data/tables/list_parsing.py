"""Converts the cells of a list column to numbers, by the column's format alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable

import numpy as np

from leafsolve.base.arrays import Array, allocate_array
from leafsolve.base.errors import InputError
from leafsolve.data.tables.cell_parsing import is_missing_marker
from leafsolve.data.tables.lists import VectorData, parse_list, split_labels
from leafsolve.data.tables.options import format_set_argument
from leafsolve.data.tables.table import Table


def read_vectors(table: Table, name: str, length: int | None, markers: Collection[str]) -> Array:
    """Return column `name` as a matrix, with NaN for missing values. The default `length` is that of the first list."""
    cells = table[name]
    if isinstance(cells, VectorData) and length in (None, cells.vectors.shape[1]):
        return cells.vectors
    cells = cells.as_text
    vectors = {}
    for code, text in enumerate(cells.texts):
        if text in markers or is_missing_marker(text) or text == "[]":
            continue
        vectors[code] = _parse_vector(text)
        if len(vectors[code]) != (length or len(vectors[code])) or not len(vectors[code]):
            expected = f"{length:,} numbers" if length else "numbers"
            raise InputError(f"{table.describe_first_match(name, text)}, expected a list of {expected}")
        length = len(vectors[code])
    matrix = allocate_array((length or 0, table.row_count), float).T
    missing = np.full(length or 0, np.nan)
    for row, code in enumerate(cells.codes.tolist()):
        matrix[row] = vectors.get(code, missing)
    return matrix


def _parse_vector(text: str) -> Array:
    """Return the numbers in `text`, or none if it is not a flat list of numbers."""
    try:
        vector = np.array(parse_list(text) or [], float)
    except (OverflowError, TypeError, ValueError):
        return np.zeros(0)
    return vector if vector.ndim == 1 else np.zeros(0)


def measure_vector_length(table: Table, name: str, markers: Collection[str]) -> int:
    """Return the length of the vectors in a training table."""
    try:
        return int(read_vectors(table, name, None, markers).shape[1])
    except InputError as error:
        argument = format_set_argument("columns", name, value="identifier")
        raise InputError(f"{error}. To leave out an input, pass {argument}") from None


class LabelLists:
    """The labels in each cell of a column.

    An empty cell has no labels if they are delimited. Among lists in brackets it is missing, since `[]` has none.

    Args:
        table: The table to read.
        name: The column's name.
        separator: The text between labels, or None for lists in brackets.
        markers: The missing-value markers.
        is_exact: Whether labels that differ only in case are distinct.
    """

    def __init__(
        self, table: Table, name: str, separator: str | None, markers: Collection[str], is_exact: bool
    ) -> None:
        self._get_key: Callable[[str], str] = str if is_exact else str.casefold
        self._table = table
        self._name = name
        self._cells = table[name].as_text
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)  # by key
        self._codes_by_key: dict[str, list[int]] = defaultdict(list)
        self._defaults = np.zeros(len(self._cells.texts) + 1)  # by code, with the empty cell last
        self._defaults[-1] = 0 if separator and table[name].declared_type != "labels" else np.nan
        for code, text in enumerate(self._cells.texts):
            if not text:
                self._defaults[code] = self._defaults[-1]
            elif text in markers or is_missing_marker(text):
                self._defaults[code] = np.nan
            else:
                for label in split_labels(text, separator):
                    self._spellings[self._get_key(label)][label] += self._cells.counts[code]
                    self._codes_by_key[self._get_key(label)].append(code)

    def count_labels(self) -> dict[str, int]:
        """Return the number of rows that have each label, by its most frequent spelling."""
        return {counts.most_common(1)[0][0]: counts.total() for counts in self._spellings.values()}

    def read_indicator(self, label: str) -> Array:
        """Return 1 for each row that has `label`, 0 for the others, and NaN for a missing cell."""
        values = self._defaults.copy()
        values[self._codes_by_key.get(self._get_key(label), [])] = 1
        return np.asarray(values[self._cells.codes])

    def describe_unknown_label(self, known_labels: Iterable[str]) -> str | None:
        """Return the location of the first label that is not among `known_labels`, if there is one."""
        known_keys = set(map(self._get_key, known_labels))
        for key, codes in self._codes_by_key.items():
            if key not in known_keys:
                location = self._table.describe_first_match(self._name, self._cells.texts[codes[0]])
                return f"{location}, but training did not see the label '{min(self._spellings[key])}'"
        return None
