"""Locates the table among the rows of a text file or a sheet: its header, its data rows and the notes below."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.data.tables.footers import find_table_end
from leafsolve.data.tables.grid import Grid, Row, classify_cell
from leafsolve.data.tables.headers import (
    extends_header,
    extract_column_names,
    find_top_row,
    is_data_row,
    is_header_continuation,
    may_be_units_row,
    uncomment_header,
)
from leafsolve.data.tables.options import ParseOptions, format_set_argument, normalize_column_name

HEAD_ROW_COUNT = 400  # rows from the start of a long file that `detect_layout` gets, together with the last ones
MAX_CONTINUATION_ROWS = 3
EMPTY_TABLE_MESSAGE = "is empty: expected a header and at least one data row"

HeaderOption = bool | int | list[str] | None  # whether there is a header, its row index, or the column names


class RowRange(NamedTuple):
    """The configured indices of the first data row and of the row after the last. None is detected."""

    start: int | None = None
    stop: int | None = None

    @staticmethod
    def from_options(options: ParseOptions, line_numbers: Sequence[int]) -> "RowRange":
        """Convert `first_line` and `last_line` to indices of the rows that start at `line_numbers`."""
        return RowRange(
            bisect_left(line_numbers, options.first_line) if options.first_line else None,
            bisect_right(line_numbers, options.last_line) if options.last_line else None,
        )


class Layout(NamedTuple):
    header: list[str]  # "" for an unnamed column. Data rows may be wider
    has_header: bool
    start: int  # the range of data rows
    stop: int
    title_rows: list[int]  # the nonempty rows that were detected, rather than configured, not to be data
    continuation_rows: list[int]
    note_rows: list[int]
    is_start_ambiguous: bool = False  # whether the row `start` may hold either units or missing values

    def reject_ambiguous_start(self, source: str, unit: str, line_numbers: Sequence[int]) -> None:
        """Raise `InputError` if `is_start_ambiguous`. The other arguments are those of `format_warnings`."""
        if self.is_start_ambiguous:
            line = line_numbers[self.start]
            keep, skip = (format_set_argument("first_line", value=str(number)) for number in (line, line + 1))
            raise InputError(
                f"{source}: {unit} {line} has only dashes, which may be units or missing values: "
                f"pass {skip} if it has units, or {keep} if it is data"
            )

    def format_warnings(self, unit: str, line_numbers: Sequence[int]) -> list[str]:
        """Return a warning for each group of skipped rows. `line_numbers` has each row's number, in `unit`s."""

        def describe_rows(rows: list[int], role: str, option: str = "", option_row: int = 0) -> str:
            first, last = line_numbers[rows[0]], line_numbers[rows[-1]]
            subject = f"{unit} {first} is" if first == last else f"{unit}s {first} to {last} are"
            argument = option and format_set_argument(option, value=str(line_numbers[option_row]))
            return f"{subject} skipped as {role}" + (f"; if that is data, pass {argument}" if argument else "")

        warnings = []
        if rows := self.title_rows:
            warnings.append(describe_rows(rows, "a title", "" if self.has_header else "first_line", rows[0]))
        if rows := self.continuation_rows:
            warnings.append(describe_rows(rows, "part of the header", "first_line", rows[0]))
        if rows := self.note_rows:
            warnings.append(describe_rows(rows, "notes", "last_line", rows[-1]))
        return warnings


def detect_layout(
    source: str, rows: Sequence[Row], expected_names: Collection[str], header: HeaderOption, row_range: RowRange
) -> Layout:
    """Locate the header and the data rows.

    Args:
        source: The file name, for messages.
        rows: The rows of the file.
        expected_names: The normalized names of columns that the table should have.
        header: The configured header, or None to detect it.
        row_range: The configured data rows.
    """
    configured_names = header if isinstance(header, list) else []
    grid = Grid(rows[: row_range.stop], set(map(normalize_column_name, configured_names)) or expected_names)
    if not grid.nonempty_rows:
        raise InputError(f"{source}: {EMPTY_TABLE_MESSAGE}")
    uncomment_header(grid)
    top_row = header if type(header) is int else find_top_row(grid)
    if top_row >= len(grid.rows):
        raise InputError(f"{source}: {EMPTY_TABLE_MESSAGE}")
    if configured_names:
        has_names = len(grid.find_expected_names(top_row)) >= min(grid.count_filled_cells(top_row), 2) > 0
        has_header = has_names and not grid.has_repeated_values(top_row)
    elif header is None:
        has_header = not is_data_row(grid, top_row)
    else:
        has_header = header is not False

    continuation_rows = _find_continuation_rows(grid, top_row) if has_header else []
    start = max([top_row, *continuation_rows]) + 1 if has_header else _find_headerless_start(grid, top_row)
    if row_range.start is not None:
        start = max(row_range.start, top_row + 1 if has_header else 0)
        continuation_rows = [row for row in continuation_rows if row < start]
    stop = find_table_end(grid, top_row, start) if row_range.stop is None else row_range.stop
    if not any(grid.is_nonempty(row) or len(rows[row]) == grid.width for row in range(start, stop)):
        raise InputError(f"{source}: {EMPTY_TABLE_MESSAGE}")

    names = extract_column_names(grid, top_row, continuation_rows) if has_header else [""] * grid.width
    if has_header and extends_header(configured_names, names, grid.width):
        names = configured_names
    note_rows = [row for row in grid.nonempty_rows if row >= stop]
    if row_range.start is not None:
        return Layout(names, has_header, start, stop, [], [], note_rows)
    title_rows = [row for row in grid.nonempty_rows if row < min(top_row, start) and type(header) is not int]
    is_start_ambiguous = has_header and may_be_units_row(grid, start)
    return Layout(names, has_header, start, stop, title_rows, continuation_rows, note_rows, is_start_ambiguous)


def _find_continuation_rows(grid: Grid, header_row: int) -> list[int]:
    """Return the rows below `header_row` that belong to the header. The last row is never one of them."""
    candidates = [row for row in grid.nonempty_rows[:-1] if row > header_row][:MAX_CONTINUATION_ROWS]
    return list(takewhile(lambda row: is_header_continuation(grid, row), candidates))


def _find_headerless_start(grid: Grid, top_row: int) -> int:
    """Return the first data row. Leading rows of missing values are data too, unless a title precedes them."""
    numeric_rows = (
        row for row in grid.nonempty_rows if row <= top_row and grid.matches_schema(row) and grid.count_numbers(row)
    )
    start = min(numeric_rows, default=top_row)

    def has_only_missing_values(row: int) -> bool:
        return grid.matches_schema(row) and set(map(classify_cell, grid.get_texts(row))) <= {"missing", "blank"}

    return 0 if all(map(has_only_missing_values, range(start))) else start
