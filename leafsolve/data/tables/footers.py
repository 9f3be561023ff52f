"""Detects the end of the table in a grid. A row that could be data is never classified as a note."""

import re

from leafsolve.data.tables.grid import Grid, classify_cell
from leafsolve.data.tables.summaries import is_summary_label

ATTRIBUTION_PATTERN = re.compile(
    r"(?:sources?|notes?|quelle|fuente|generated|exported|downloaded)\b[^:]*:|\(?\d+ rows\b", re.IGNORECASE
)
FOOTNOTE_PATTERN = re.compile(r"[#*†]+\D*\s|[©`]")
NOTES_HEADING_PATTERN = re.compile(r"(?i)(?:sources?|(?:foot)?notes?):?|[-=_]{4,}")
MAX_SECOND_TABLE_ROWS = 50  # a longer second table could be the intended one


def find_table_end(grid: Grid, header_row: int, first_data_row: int) -> int:
    """Return the row at which notes or a second table start, or the row count."""
    rows = [row for row in grid.nonempty_rows if row >= first_data_row]
    search_start = max(len(rows) // 2 + 1, len(rows) - MAX_SECOND_TABLE_ROWS)
    end = next((row for row in rows[search_start:-1] if _starts_second_table(grid, row, header_row)), len(grid.rows))
    for row in reversed([row for row in rows[1:] if row < end]):
        has_values = grid.count_numbers(row) or grid.count_filled_cells(row) == len(grid.used_columns)
        if has_values and grid.matches_schema(row):
            break
        if _is_notes_heading(grid, row) and grid.width > 1:
            end = row
    for row in reversed([row for row in rows[1:] if row < end]):
        if _is_note(grid, row):
            end = row
        elif grid.matches_schema(row) and (
            grid.is_mostly_filled(row) or grid.has_typical_first_cell(row) or not grid.has_reliable_sample
        ):
            break
    return end


def _is_notes_heading(grid: Grid, row: int) -> bool:
    return bool(NOTES_HEADING_PATTERN.fullmatch(" ".join(grid.get_nonempty_texts(row))))


def _starts_second_table(grid: Grid, row: int, header_row: int) -> bool:
    if not grid.follows_empty_row(row) or grid.count_numbers(row) or grid.get_texts(row) == grid.get_texts(header_row):
        return False
    texts = grid.get_nonempty_texts(row)
    are_names = len(set(texts)) == len(texts) > 1 and all(classify_cell(text) == "text" for text in texts)
    breaks_schema = grid.count_mismatches(row) >= min(len(grid.numeric_types), 2) > 0
    return are_names and breaks_schema and not grid.has_repeated_values(row)


def _is_note(grid: Grid, row: int) -> bool:
    texts = grid.get_nonempty_texts(row)
    first_text = texts[0]
    number_count = grid.count_numbers(row)
    mismatch_count = grid.count_mismatches(row)
    follows_empty_row = grid.follows_empty_row(row)
    has_table_width = grid.has_table_width(row)
    is_single_cell = len(texts) == 1

    if first_text == "#":
        return not number_count
    starts_with_missing_value = classify_cell(first_text) == "missing" and not first_text.startswith("*")
    if starts_with_missing_value or (has_table_width and grid.has_repeated_values(row)):
        return False
    if ATTRIBUTION_PATTERN.match(first_text) and (
        not has_table_width or not number_count or follows_empty_row or first_text.endswith(":")
    ):
        return True
    if FOOTNOTE_PATTERN.match(first_text) and (not has_table_width or is_single_cell or mismatch_count):
        return True

    if not has_table_width:
        is_outlier = not grid.has_typical_first_cell(row) and (is_single_cell or follows_empty_row or " " in first_text)
        is_uppercase_word = is_single_cell and first_text.isalpha() and first_text.isupper()  # such as END
        return (
            is_summary_label(first_text)
            or is_outlier
            or (is_uppercase_word and not grid.has_repeated_values(row))
            or mismatch_count > number_count
            or (follows_empty_row and is_single_cell)
        )
    if grid.width == 1 or grid.has_typical_first_cell(row):
        return False
    if is_single_cell and " " in first_text:
        return mismatch_count > 0 or follows_empty_row
    if mismatch_count:
        return follows_empty_row and not number_count and len(set(texts)) == len(texts)
    return follows_empty_row and grid.has_reliable_sample and number_count <= 1 and not grid.is_mostly_filled(row)
