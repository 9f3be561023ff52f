"""Encodes columns as inputs and targets. Nothing is inferred here: a cell's value depends only on its column format."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from leafsolve.base.arrays import Array, allocate_array, needs_float64
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, format_list, track_progress, warn
from leafsolve.config.types import PositiveFloat, PositiveInt
from leafsolve.data.tables.categories import find_category_indices
from leafsolve.data.tables.cell_parsing import (
    OTHER_SEPARATOR,
    ParsedNumber,
    is_missing_marker,
    parse_number,
    parse_number_with_any_unit,
)
from leafsolve.data.tables.decimal_separators import collect_separator_evidence, describe_ambiguous_number
from leafsolve.data.tables.list_parsing import LabelLists, read_vectors
from leafsolve.data.tables.lists import VectorData
from leafsolve.data.tables.options import ColumnFormat, ParseOptions, format_set_argument
from leafsolve.data.tables.table import Table
from leafsolve.data.tables.units import get_conversion_factor, is_currency

MAX_CATEGORIES = 256  # the most frequent ones are kept
MISSING_CODE = -1
UNSEEN_CODE = -2  # a category that training did not see
CONVENTIONAL_DECIMAL_SEPARATORS = {";": ",", ",": "."}  # by a file's delimiter
MAX_FLOAT32 = float(np.finfo(np.float32).max)
TRANSPOSE_BLOCK_ROWS = 4096
IMPLAUSIBLE_RATIO = 100  # of a value to the root mean square of its column


class Column(ColumnFormat):
    """A fitted column. Numbers become (x − mean) / std, with 0 for missing values. Categories are one-hot encoded."""

    name: str
    mean: float = 0.0
    std: PositiveFloat = 1.0
    categories: list[str] | None = None
    counts: list[PositiveInt] | None = (
        None  # of the rows with each of an input's `categories`; formats 1 and 2 have none
    )
    merges: bool | None = None  # whether training saw rare values that are not among `categories`
    trimmed: bool | None = None  # whether `categories` lack trailing zeros: format 1 saved 1,000 as 1
    element: int | str | None = None  # of a list column, which has one `Column` each: a vector's index, or a label
    length: PositiveInt | None = None  # of a vector

    @property
    def display_name(self) -> str:
        """The name of the column, or of its element."""
        if self.element is None:
            return self.name
        return f"{self.name}[{self.element}]" if self.type == "vector" else f"{self.name}={self.element}"

    @property
    def needs_float64(self) -> bool:
        """Whether float32 cannot resolve the differences between its values."""
        return needs_float64(self.mean, self.std)

    @property
    def root_mean_square(self) -> float:
        return math.hypot(self.mean, self.std)


def group_by_name(columns: Iterable[Column]) -> dict[str, list[Column]]:
    """Group `columns` by the table column that they read. Only a list column gives several."""
    groups = defaultdict(list)
    for column in columns:
        groups[column.name].append(column)
    return groups


def parse_numeric_markers(markers: Iterable[str]) -> list[float]:
    """Return the values of the missing-value `markers` that are numbers, such as -999."""
    return sorted(number.value for number in map(parse_number, markers) if number)


class ColumnReader:
    """Converts the cells of a table to numbers and category codes.

    Args:
        table: The table to read.
        columns: All the columns that will be read.
        options: The user's options, which take precedence over the formats of `columns`.
        fitting: Whether this is the training table, so that messages can suggest changing a column's format.
        has_different_separator: Whether the file's delimiter differs from that of the training file, so that its
            decimal separator may differ too.
    """

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        options: ParseOptions,
        fitting: bool = False,
        has_different_separator: bool = False,
    ) -> None:
        self.table = table
        self.columns = columns
        self.options = options
        self.fitting = fitting
        self.has_different_separator = has_different_separator
        self._vectors: dict[str, Array] = {}  # by column name
        self._label_lists: dict[str, LabelLists] = {}

    def __call__(self, column: Column) -> Array:
        """Return category codes, or standardized numbers with NaN for missing values."""
        return self.read_codes(column) if column.categories else (self.read_numbers(column) - column.mean) / column.std

    def read_codes(self, column: Column) -> Array:
        """Return each cell's index in `column.categories`, `MISSING_CODE` or `UNSEEN_CODE`."""
        cells = self.table[column.name].as_text
        markers = column.get_missing_markers(self.options)
        texts = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) for text in cells.texts] if column.trimmed else cells.texts
        indices = find_category_indices(column.categories or [], texts, column.exact)

        def get_code(text: str, index: int) -> int:
            if text in markers:
                return MISSING_CODE
            if index >= 0:
                return index
            return MISSING_CODE if is_missing_marker(text) else UNSEEN_CODE

        return cells.map_texts(map(get_code, cells.texts, indices), MISSING_CODE)

    def read_label_lists(self, column: Column) -> LabelLists:
        if column.name not in self._label_lists:
            markers = column.get_missing_markers(self.options)
            self._label_lists[column.name] = LabelLists(
                self.table, column.name, column.separator, markers, bool(column.exact)
            )
        return self._label_lists[column.name]

    def describe_unknown_labels(self, columns: Sequence[Column]) -> Iterator[str]:
        """Yield a message for each list of labels among `columns` that has one which training did not see."""
        for elements in group_by_name(columns).values():
            if elements[0].type == "labels" and not elements[0].merges:
                labels = (str(column.element) for column in elements)
                if message := self.read_label_lists(elements[0]).describe_unknown_label(labels):
                    yield message

    def _read_vector_element(self, column: Column, index: int) -> Array:
        markers = column.get_missing_markers(self.options)
        if column.name not in self._vectors:
            self._vectors[column.name] = read_vectors(self.table, column.name, column.length, markers)
        return self._mask_and_validate(column, self._vectors[column.name][:, index])

    def _mask_and_validate(self, column: Column, values: Array) -> Array:
        """Return `values` with NaN for numeric missing-value markers. Reject values beyond float32."""
        if marker_values := parse_numeric_markers(column.get_missing_markers(self.options)):
            values = np.where(np.isin(values, marker_values), np.nan, values)
        self._reject_rows(column, (values > MAX_FLOAT32) | (values < -MAX_FLOAT32), "expected a finite float32 number")
        return values

    def read_numbers(self, column: Column) -> Array:
        """Return each cell's value in the column's unit, with NaN for missing values."""
        if isinstance(column.element, int):
            return self._read_vector_element(column, column.element)
        if column.element is not None:
            return self.read_label_lists(column).read_indicator(column.element)
        cells = self.table[column.name]
        markers = column.get_missing_markers(self.options)

        def get_value(text: str, number: ParsedNumber | None) -> float:
            if text in (column.zeros or ()):
                return 0
            return np.nan if text in markers or is_missing_marker(text) else self._convert_cell(column, text, number)

        if isinstance(cells, VectorData):
            self._reject_rows(column, np.asarray(~np.isnan(cells.vectors).all(axis=1)), "expected one number")
        values = self._mask_and_validate(column, cells.to_numbers(map(get_value, cells.texts, cells.parsed_numbers)))
        if column.unit == "%":
            is_unitless = cells.map_texts((not (number and number.unit) for number in cells.parsed_numbers), True)
            max_fraction = 1 if self.fitting else max(1, 4 * column.root_mean_square)
            message = "but the column holds percentages: write the value with %, or as a fraction"
            self._reject_rows(column, is_unitless & (np.abs(values) > max_fraction), message)
        return values

    def _convert_cell(self, column: Column, text: str, number: ParsedNumber | None) -> float:
        if number is None and column.unit:
            number = parse_number_with_any_unit(text)
        if number is None:
            self._reject_text(column, text, "expected a finite number or an empty cell")
        value = number.value
        if number.ambiguous_separator:
            value = number.resolve_value(self._resolve_decimal_separator(column, text, number))
        if not number.unit:
            return value
        if factor := get_conversion_factor(column.unit or "", number.unit):
            return value * factor
        is_fraction = number.unit == "%" and column.root_mean_square < 2
        if column.unit is None and (is_currency(number.unit) or is_fraction):
            return value
        expected = f"are in {column.unit}" if column.unit else "have no unit"
        self._reject_text(column, text, f"but the column's numbers {expected}")

    def _reject_rows(self, column: Column, is_invalid: Array, message: str) -> None:
        if is_invalid.any():
            raise InputError(f"{self.table.describe_cell(column.name, int(is_invalid.argmax()))}, {message}")

    def _reject_text(self, column: Column, text: str, message: str) -> NoReturn:
        if self.fitting:
            as_missing = format_set_argument("columns", column.name, "gaps", value=[*(column.gaps or ()), text])
            as_category = format_set_argument("columns", column.name, "type", value="category")
            hint = f"{as_missing}; if the column is categorical, {as_category}"
        else:
            hint = format_set_argument("gaps", value=[*(self.options.gaps or ()), text])
        location = self.table.describe_first_match(column.name, text)
        raise InputError(f"{location}, {message}. If that is a missing value, pass {hint}")

    @cached_property
    def _observed_separators(self) -> list[tuple[Column, str]]:
        """Each numeric column, with each decimal separator that its cells in this table determine."""
        return [
            (column, separator)
            for column in self.columns
            if not column.categories and column.element is None
            for separator in collect_separator_evidence(self.table[column.name]).decimal_counts
        ]

    @cached_property
    def _new_separators(self) -> set[str]:
        """The decimal separators that this table has in columns where the training table did not."""
        return {separator for column, separator in self._observed_separators if separator != column.decimal}

    def _resolve_decimal_separator(self, column: Column, text: str, number: ParsedNumber) -> str:
        """Return the decimal separator for an ambiguous cell.

        Other cells can turn the separator from training into an error, but never change it.
        """
        if self.options.decimal:
            return self.options.decimal
        separator: str | None = column.decimal
        if separator is None:
            is_implausible = abs(number.grouped_value) > IMPLAUSIBLE_RATIO * column.root_mean_square
            if number.ambiguous_separator == "." and is_implausible:
                separator = "."
            elif len(self._new_separators) == 1:
                (separator,) = self._new_separators
        elif self.has_different_separator:
            conventional = CONVENTIONAL_DECIMAL_SEPARATORS.get(self.table.detected_options.separator or "", separator)
            if conventional != separator and all(observed != separator for _, observed in self._observed_separators):
                separator = None
        if separator is None or OTHER_SEPARATOR[separator] in self._new_separators:
            raise InputError(describe_ambiguous_number(self.table, column.name, text, "decimal"))
        return separator


class FeatureMatrix:
    """The encoded rows of a table. Categories are stored as codes, and one-hot encoded when rows are indexed.

    Args:
        row_count: The length of each column.
        widths: The number of categories of each column, or 0 or None for a numeric one.
        columns: The numbers or category codes of each column.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, row_count: int, widths: Sequence[int | None], columns: Iterable[Array]) -> None:
        transposed = allocate_array((len(widths), row_count), np.float32)
        for target, values in zip(transposed, track_progress(columns, "Reading columns", len(widths)), strict=True):
            with np.errstate(over="ignore"):
                target[:] = values
            if not np.isfinite(target).all():
                np.nan_to_num(target, copy=False)
        self.compact = allocate_array((row_count, len(widths)), np.float32)
        for start in range(0, row_count, TRANSPOSE_BLOCK_ROWS):
            block = slice(start, start + TRANSPOSE_BLOCK_ROWS)
            self.compact[block] = transposed[:, block].T
        # For each feature: its column in `compact`, and its category code or -1.
        features = [(index, code) for index, width in enumerate(widths) for code in (range(width) if width else [-1])]
        self._column_indices, self._category_codes = np.array(features).T
        self.shape = (row_count, len(features))

    @staticmethod
    def from_columns(reader: ColumnReader, columns: Sequence[Column]) -> FeatureMatrix:
        """Encode `columns` as standardized numbers and one-hot categories."""
        widths = [len(column.categories or ()) for column in columns]
        arrays = (warn_if_uninformative(reader.table, column, reader(column)) for column in columns)
        return FeatureMatrix(reader.table.row_count, widths, arrays)

    def __getitem__(self, row_indices: Any) -> Array:
        values = np.asarray(self.compact[row_indices])
        is_numeric = self._category_codes < 0
        if is_numeric.all():
            return values
        values = values[:, self._column_indices]
        return np.where(is_numeric, values, values == self._category_codes)


def warn_if_uninformative(table: Table, column: Column, encoded: Array) -> Array:
    """Warn if the `encoded` column is entirely missing or has categories that training did not see. Return it."""
    if problem := _describe_uninformative_column(table, column, encoded):
        warn(f"{table.source}: column '{column.name}' {problem}")
    return encoded


def _describe_uninformative_column(table: Table, column: Column, encoded: Array) -> str | None:
    if column.categories is None:
        is_empty = table.row_count > 1 and np.isnan(encoded).all()
        return "holds no number" if is_empty and column.element in (None, 0) else None
    if table.row_count > 1 and (encoded == MISSING_CODE).all():
        return "is empty"
    cells = table[column.name].as_text
    unseen_codes = cells.codes[encoded == UNSEEN_CODE]
    omits_rare_values = column.merges or len(column.categories) == MAX_CATEGORIES
    if not len(unseen_codes) or (omits_rare_values and (encoded >= 0).any()):
        return None
    return (
        f"has values that training did not see, such as '{cells.texts[unseen_codes[0]]}', "
        f"in {format_count(len(unseen_codes), 'row')}; it saw {format_list(column.categories)}"
    )
