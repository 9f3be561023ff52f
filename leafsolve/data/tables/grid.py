"""Compares the rows of a file with a sample of its data rows, for header and footer detection."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from leafsolve.data.tables.cell_parsing import is_date, may_be_missing_marker, parse_number
from leafsolve.data.tables.options import normalize_column_name
from leafsolve.data.tables.table import normalize_text, number_to_text
from leafsolve.data.tables.units import is_currency

Row = Sequence[Any]

HEADER_SEARCH_ROWS = 150
MAX_SAMPLE_ROWS = 60
MIN_RELIABLE_SAMPLE_ROWS = 8  # a smaller sample cannot show that a row is an outlier
EDGE_COLUMN_COUNT = 40  # columns that are sampled at each end of a wide table


def cell_to_text(cell: Any) -> str:
    return number_to_text(cell) if isinstance(cell, float) else normalize_text(str(cell))


@lru_cache(maxsize=4096)
def classify_cell(text: str) -> str:
    """Return "blank", "missing", "text", "number" (including dates, percentages and currency) or "in <unit>"."""
    if may_be_missing_marker(text):
        return "missing" if text else "blank"
    number = parse_number(text)
    if is_date(text, number) or (number and (number.unit in ("", "%") or is_currency(number.unit))):
        return "number"
    return f"in {number.unit}" if number else "text"


def _get_character_pattern(text: str) -> str:
    """Collapse runs of letters and of digits: "Ann Lee 7" and "Bob Smith 12" both give "a a 9"."""
    classes = "".join("9" if character.isdigit() else "a" if character.isalpha() else character for character in text)
    return re.sub(r"(.)\1+", r"\1", classes)


class Grid:
    """Rows of cells, with a profile of each column from a sample of rows. `row` and `column` are indices.

    Args:
        rows: The rows of the file, which may differ in length.
        expected_names: The normalized names of columns that the table should have.
    """

    def __init__(self, rows: Sequence[Row], expected_names: Collection[str]) -> None:
        self.rows = list(rows)
        self.expected_names = expected_names
        self.nonempty_rows = [row for row, cells in enumerate(rows) if any(map(cell_to_text, cells))]
        self._nonempty_row_set = set(self.nonempty_rows)

        body_rows = self._find_body_rows()
        width_counts = Counter(len(rows[row]) for row in body_rows)
        self.width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
        regular_rows = [row for row in body_rows if self.has_table_width(row)]
        sample_start = min(len(regular_rows) // 2, HEADER_SEARCH_ROWS)
        self.sample_rows = regular_rows[sample_start : sample_start + MAX_SAMPLE_ROWS]
        self.has_reliable_sample = len(self.sample_rows) >= MIN_RELIABLE_SAMPLE_ROWS

        columns = [column for column in range(self.width) if min(column, self.width - 1 - column) < EDGE_COLUMN_COUNT]
        self.sample_texts = {
            column: [text for row in self.sample_rows if (text := self.get_text(row, column))] for column in columns
        }
        self.used_columns = [column for column in columns if self.sample_texts[column]]
        self.numeric_types: dict[int, str] = {}  # `classify_cell`'s most frequent result, for each numeric column
        for column in self.used_columns:
            type_counts = Counter(map(classify_cell, self.sample_texts[column]))
            del type_counts["missing"]
            cell_type = max(type_counts, key=lambda name: (type_counts[name], name != "text"), default="text")
            if cell_type != "text":
                self.numeric_types[column] = cell_type

    def _find_body_rows(self) -> list[int]:
        """Return the nonempty rows, without the titles and notes around a header that has the expected names.

        In a small table, those can outnumber the data rows.
        """

        def count_names(row: int) -> int:
            return len(set(self.find_expected_names(row)))

        header_row = max(self.nonempty_rows[:HEADER_SEARCH_ROWS], key=count_names, default=None)
        min_name_count = max(min(len(self.expected_names) - 1, 2), 1)
        if header_row is None or count_names(header_row) < min_name_count:
            return self.nonempty_rows
        header_width = len(self.rows[header_row])
        wide_rows = [row for row in self.nonempty_rows if row >= header_row and len(self.rows[row]) >= header_width]
        return wide_rows if len(wide_rows) > 1 or header_row == self.nonempty_rows[-1] else self.nonempty_rows

    def get_text(self, row: int, column: int) -> str:
        return cell_to_text(self.rows[row][column]) if column < len(self.rows[row]) else ""

    def get_texts(self, row: int) -> list[str]:
        return list(map(cell_to_text, self.rows[row]))

    def get_nonempty_texts(self, row: int) -> list[str]:
        return list(filter(None, self.get_texts(row)))

    def get_numbers(self, row: int) -> list[float]:
        """Return the values that `row` has in numeric columns."""
        numbers = (parse_number(self.get_text(row, column)) for column in self.numeric_types)
        return [number.value for number in numbers if number]

    def count_numbers(self, row: int) -> int:
        """Count the numeric columns in which `row` has a number or a date."""
        return sum(
            classify_cell(self.get_text(row, column)) in (cell_type, "number")
            for column, cell_type in self.numeric_types.items()
        )

    def count_mismatches(self, row: int) -> int:
        """Count the numeric columns in which `row` has text, or a number in another unit."""
        return sum(
            classify_cell(self.get_text(row, column)) not in (cell_type, "number", "missing", "blank")
            for column, cell_type in self.numeric_types.items()
        )

    def count_filled_cells(self, row: int) -> int:
        return sum(bool(self.get_text(row, column)) for column in self.used_columns)

    def find_text_columns(self, row: int) -> list[int]:
        """Return the non-numeric columns in which `row` is not empty."""
        return [
            column for column in self.used_columns if column not in self.numeric_types and self.get_text(row, column)
        ]

    def find_expected_names(self, row: int) -> list[str]:
        return [text for text in self.get_nonempty_texts(row) if normalize_column_name(text) in self.expected_names]

    def compute_repeated_fraction(self, row: int) -> float:
        """Return the fraction of the cells of `row` in text columns whose value also occurs in another sample row."""
        columns = self.find_text_columns(row)
        self_count = int(row in self.sample_rows)
        repeats = [self.sample_texts[column].count(self.get_text(row, column)) > self_count for column in columns]
        return sum(repeats) / max(len(columns), 1)

    def has_repeated_values(self, row: int) -> bool:
        return self.compute_repeated_fraction(row) > 0

    def has_table_width(self, row: int) -> bool:
        return len(self.rows[row]) == self.width

    def matches_schema(self, row: int) -> bool:
        return self.has_table_width(row) and not self.count_mismatches(row)

    def has_typical_first_cell(self, row: int) -> bool:
        """Return whether the first nonempty cell of `row` resembles the sample of its column."""
        column, text = next((column, text) for column, text in enumerate(self.get_texts(row)) if text)
        if column in self.numeric_types or classify_cell(text) == "missing":
            return classify_cell(text) != "text"
        pattern = _get_character_pattern(text)
        samples = (self.get_text(sample_row, column) for sample_row in self.sample_rows if sample_row != row)
        return any(_get_character_pattern(sample) == pattern and len(text) <= len(sample) + 4 for sample in samples)

    def is_mostly_filled(self, row: int) -> bool:
        """Return whether `row` fills most columns, as a header does and a title does not.

        The first column counts as filled, since a data frame's index has no name.
        """
        column_count = len(self.used_columns)
        filled_count = sum(
            bool(self.get_text(row, column)) or (column == 0 and column_count > 1) for column in self.used_columns
        )
        return filled_count >= min(column_count, max(2, column_count / 2 + 0.5))

    def is_nonempty(self, row: int) -> bool:
        return row in self._nonempty_row_set

    def follows_empty_row(self, row: int) -> bool:
        return not self.is_nonempty(row - 1)
