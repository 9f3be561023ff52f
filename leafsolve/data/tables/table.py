"""A table as columns of uninterpreted cells."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, format_suggestion
from leafsolve.base.terminal import format_list
from leafsolve.data.tables.cell_parsing import (
    ParsedNumber,
    find_common_unit,
    may_be_missing_marker,
    parse_number,
    parse_number_with_any_unit,
)
from leafsolve.data.tables.options import ColumnType, ParseOptions, format_set_argument, normalize_column_name

MAX_EXACT_INTEGER = 2**53  # float64 cannot represent every integer above this
UNIT_SAMPLE_SIZE = 100  # distinct texts that are searched for a common unit
_SPACE_PATTERN = re.compile("[\0\xa0\u200b\ufeff]")
_BIDI_CONTROL_PATTERN = re.compile("[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")


def normalize_text(text: str) -> str:
    """Return `text` in NFC form, without invisible characters and surrounding whitespace."""
    if text.isascii():
        return text.strip().strip("\0 ")
    text = _BIDI_CONTROL_PATTERN.sub("", unicodedata.normalize("NFC", text))
    return _SPACE_PATTERN.sub(" ", text).strip()


def _get_typed_number(cell: Any) -> float | None:
    """Return the value of a cell that has a numeric type, or None."""
    if isinstance(cell, float | np.floating | Decimal):
        return float(cell)
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    is_integer = isinstance(cell, int | np.integer) and not isinstance(cell, bool)
    return float(cell) if is_integer and -MAX_EXACT_INTEGER <= cell <= MAX_EXACT_INTEGER else None


def number_to_text(number: float) -> str:
    """Return the shortest text for `number`: as an integer or a float32 if it is exactly one."""
    if number.is_integer():
        return str(int(number))
    with np.errstate(over="ignore"):
        return str(np.float32(number) if float(np.float32(number)) == number else number)


@dataclass(eq=False)
class ColumnData:
    """The cells of one column. Each is a number, a dictionary-encoded text, or empty."""

    numbers: Array  # NaN for cells that are not numbers
    raw_texts: list[str]  # the distinct texts
    codes: Array  # each cell's index into `raw_texts`, or -1
    decimal_separator: str = ""  # of the text that `numbers` were parsed from
    declared_type: ColumnType | None = None  # from the source's schema
    time_zone: str | None = None  # from the source's schema

    @staticmethod
    def from_numbers(numbers: Array) -> ColumnData:
        return ColumnData(np.asarray(numbers), [], np.broadcast_to(np.int32(-1), len(numbers)))

    @staticmethod
    def from_texts(
        texts: Sequence[str | None], numbers: Array | None = None, decimal_separator: str = ""
    ) -> ColumnData:
        text_codes: dict[str | None, int] = dict.fromkeys(texts, -1)
        raw_texts = list(filter(None, text_codes))
        text_codes.update(zip(raw_texts, range(len(raw_texts)), strict=True))
        codes = np.fromiter(map(text_codes.__getitem__, texts), np.int32, len(texts))
        if numbers is None:
            numbers = np.full(len(texts), np.nan)
        return ColumnData(numbers, raw_texts, codes, decimal_separator)

    @staticmethod
    def from_masked_texts(texts: Any, numbers: Any = None, decimal_separator: str = "") -> ColumnData:
        """Build a column from a DuckDB result, in which `texts` is masked for cells that have no text."""
        has_text = ~np.ma.getmaskarray(texts)
        text_cells = ColumnData.from_texts(np.ma.getdata(texts)[has_text].tolist())
        codes = np.full(len(has_text), -1, np.int32)
        codes[has_text] = text_cells.codes
        numbers = np.full(len(has_text), np.nan) if numbers is None else np.asarray(numbers)
        return ColumnData(numbers, text_cells.raw_texts, codes, decimal_separator)

    @staticmethod
    def from_objects(cells: Sequence[Any]) -> ColumnData:
        if set(map(type, cells)) <= {float, type(None)}:
            return ColumnData.from_numbers(np.array(cells, float))
        numbers = [None if type(cell) is str else _get_typed_number(cell) for cell in cells]
        texts = [
            str(cell) if number is None and cell is not None else None
            for cell, number in zip(cells, numbers, strict=True)
        ]
        return ColumnData.from_texts(texts, np.array(numbers, float))

    @cached_property
    def texts(self) -> list[str]:
        """The normalized `raw_texts`."""
        return list(map(normalize_text, self.raw_texts))

    @cached_property
    def counts(self) -> list[int]:
        """The number of cells that hold each of `texts`."""
        if not self.raw_texts:
            return []
        counts = np.zeros(len(self.raw_texts) + 1, int)
        np.add.at(counts, self.codes, 1)  # `np.bincount` would copy the codes
        return list(counts[:-1].tolist())

    @cached_property
    def parsed_numbers(self) -> list[ParsedNumber | None]:
        """Each of `texts` as a number, or None. An unknown unit is accepted if most of the unparsed texts share it."""
        numbers = list(map(parse_number, self.texts))
        unparsed_texts = (
            text
            for text, number in zip(self.texts, numbers, strict=True)
            if not number and not may_be_missing_marker(text)
        )
        if find_common_unit(list(islice(unparsed_texts, UNIT_SAMPLE_SIZE))):
            return [
                number or parse_number_with_any_unit(text) for text, number in zip(self.texts, numbers, strict=True)
            ]
        return numbers

    @cached_property
    def as_text(self) -> ColumnData:
        """The same cells, with `numbers` converted to text."""
        is_number = ~np.isnan(self.numbers)
        if not is_number.any():
            return self
        distinct_numbers, number_codes = np.unique(self.numbers[is_number], return_inverse=True)
        codes = self.codes.copy()
        codes[is_number] = len(self.raw_texts) + number_codes
        raw_texts = self.raw_texts + list(map(number_to_text, distinct_numbers.tolist()))
        return ColumnData(np.full(len(codes), np.nan), raw_texts, codes)

    def to_strings(self, verbatim: bool = False) -> list[str]:
        """Return the text of each cell, which is normalized unless `verbatim`."""
        texts = self.as_text.raw_texts if verbatim else self.as_text.texts
        return [texts[code] if code >= 0 else "" for code in self.as_text.codes.tolist()]

    def map_texts(self, text_values: Iterable[Any], default: Any) -> Array:
        """Expand one value per distinct text to one per cell. Cells without text get `default`."""
        return np.array([*text_values, default])[self.codes]

    def to_numbers(self, text_values: Iterable[float]) -> Array:
        """Return each cell's number, or for a text cell, the value of its text in `text_values`."""
        if not self.raw_texts:
            return self.numbers
        return np.where(self.codes < 0, self.numbers, self.map_texts(text_values, np.nan))

    def __getitem__(self, row_indices: Array) -> ColumnData:
        used_codes, codes = np.unique(np.append(self.codes[row_indices], -1), return_inverse=True)
        raw_texts = [self.raw_texts[code] for code in used_codes[1:]]
        return replace(self, numbers=self.numbers[row_indices], raw_texts=raw_texts, codes=codes[:-1] - 1)


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with " (2)", " (3)" and so on appended to duplicates."""
    occurrences = Counter[str]()
    unique_names = []
    for name in names:
        key = normalize_column_name(name)
        occurrences[key] += 1
        unique_names.append(name if occurrences[key] == 1 else f"{name} ({occurrences[key]})")
    return unique_names


@dataclass(eq=False)
class Table:
    """Named columns of equal length. Lookup by name follows `normalize_column_name`."""

    source: str  # for messages
    header: list[str]  # "" for an unnamed column
    columns: list[ColumnData]
    detected_options: ParseOptions = field(default_factory=ParseOptions)
    is_typed: bool = False  # whether the source has a null value that is distinct from any text
    warnings: list[str] = field(default_factory=list)  # about skipped content
    row_indices: Array | None = None  # each row's original index, if rows were dropped
    line_numbers: Array | None = None  # by original index, if messages name lines rather than rows

    def __post_init__(self) -> None:
        self.names = [normalize_text(name) or f"column {index + 1}" for index, name in enumerate(self.header)]
        self._column_indices = {normalize_column_name(name): index for index, name in enumerate(self.names)}
        for index, name in enumerate(self.names):
            if self.get_column_index(name) != index:
                argument = format_set_argument("header", value=_deduplicate_names(self.names))
                hint = "" if self.is_typed else f", or pass {argument}"
                raise InputError(f"{self.source}: two columns are named '{name}': rename one{hint}")
        self.row_count = len(self.columns[0].codes) if self.columns else 0
        if not self.row_count:
            raise InputError(f"{self.source}: has no rows")

    def has_column(self, name: str) -> bool:
        return normalize_column_name(name) in self._column_indices

    def get_column_index(self, name: str) -> int:
        if not self.has_column(name):
            has_header = self.detected_options.header is not False
            hint = format_suggestion(name, self.names) if has_header else f"({self.missing_header_hint})"
            raise InputError(f"{self.source}: there is no column '{name}' {hint}")
        return self._column_indices[normalize_column_name(name)]

    @property
    def missing_header_hint(self) -> str:
        return (
            f"no header was detected, so the columns are named {format_list(self.names)}; "
            f"if the first row is the header, pass {format_set_argument('header', value='true')}"
        )

    def __getitem__(self, name: str) -> ColumnData:
        return self.columns[self.get_column_index(name)]

    def describe_cell(self, name: str, row_index: int) -> str:
        """Return a cell's location and content for a message. Row numbers start at 1 below the header."""
        cell = self[name][np.array([row_index])]
        text = cell.to_strings()[0] if np.isnan(cell.numbers[0]) else f"{cell.numbers[0]:.15g}"
        original_index = row_index if self.row_indices is None else self.row_indices[row_index]
        if self.line_numbers is not None:
            return f"{self.source}:{self.line_numbers[original_index]}: '{name}' holds '{text[:80]}'"
        return f"{self.source}: row {original_index + 1} of column '{name}' holds '{text[:80]}'"

    def describe_first_match(self, name: str, text: str) -> str:
        """Return `describe_cell` of the first cell of column `name` that holds `text`."""
        cells = self[name].as_text
        matches = cells.map_texts((cell_text == text for cell_text in cells.texts), False)
        return self.describe_cell(name, int(matches.argmax()))

    def drop_rows(self, row_indices: Sequence[int]) -> Table:
        """Return a copy without the rows at `row_indices`."""
        remaining_indices = np.delete(np.arange(self.row_count), row_indices)
        return replace(
            self, columns=[cells[remaining_indices] for cells in self.columns], row_indices=remaining_indices
        )
