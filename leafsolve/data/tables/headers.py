"""Detects the header rows of a grid, and extracts the column names."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from leafsolve.data.tables.cell_parsing import are_years
from leafsolve.data.tables.grid import HEADER_SEARCH_ROWS, Grid, classify_cell
from leafsolve.data.tables.options import normalize_column_name

HORIZONTAL_RULE_PATTERN = re.compile(r":?[-=+_]{2,}[-=+_:]*")
UNIT_PATTERN = re.compile(r"[(\[].*[)\]]|[-%°$€£]\S{0,5}|\S{1,6}/\S{1,6}")
THOUSANDS_UNIT_PATTERN = re.compile(r"\D{0,4}000s?(?: \D+)?|1[,. ]?000 \D+")  # such as "$000" or "1000 t"
MAX_UNIT_LENGTH = 4
DASHES = frozenset("-–—")


def uncomment_header(grid: Grid) -> None:
    """Remove the "#" from a header that is written as a comment, as `numpy.savetxt` does."""
    for row, next_row in pairwise(grid.nonempty_rows[:HEADER_SEARCH_ROWS]):
        first_cell, *other_cells = grid.get_texts(row)
        if not first_cell.startswith("#"):
            return
        name = first_cell[1:].strip()
        if not name and len(other_cells) == grid.width and grid.count_numbers(next_row):
            grid.rows[row] = other_cells
        elif name and grid.has_table_width(row) and normalize_column_name(first_cell) not in grid.expected_names:
            precedes_numbers = grid.count_numbers(next_row) == len(grid.used_columns)
            is_numpy_header = first_cell == f"# {name}" and " " not in name and precedes_numbers
            is_comment = is_numpy_header or normalize_column_name(name) in grid.expected_names
            grid.rows[row] = [name if is_comment else first_cell, *other_cells]


def find_top_row(grid: Grid) -> int:
    """Return the header row, or if there is none, the first mostly filled data row."""

    def count_names(row: int) -> int:
        return len(grid.find_expected_names(row))

    rows = grid.nonempty_rows[:HEADER_SEARCH_ROWS]
    first_row = next((row for row in rows if grid.is_mostly_filled(row) or count_names(row) > 1), rows[0])
    candidates = [first_row]
    data_row_count = 0
    for row in rows[rows.index(first_row) + 1 :]:
        mismatch_count = grid.count_mismatches(row)
        repeated_fraction = grid.compute_repeated_fraction(row)
        has_only_labels = not grid.count_numbers(row) and (mismatch_count > 1 or not repeated_fraction)
        may_be_header = has_only_labels or (not data_row_count and repeated_fraction < 1)
        if may_be_header and count_names(row) > count_names(first_row):
            candidates.append(row)
        elif has_only_labels and grid.is_mostly_filled(row) and data_row_count < 3:
            is_wider = grid.count_filled_cells(row) > grid.count_filled_cells(first_row)
            if (is_wider and not data_row_count) or (mismatch_count and grid.follows_empty_row(row)):
                candidates.append(row)
        if grid.matches_schema(row) and grid.is_mostly_filled(row) and not has_only_labels:
            data_row_count += 1

    def score_candidate(row: int) -> tuple[int, ...]:
        unit_count = sum(bool(UNIT_PATTERN.fullmatch(text)) for text in grid.get_texts(row))
        starts_block = row > 0 and grid.follows_empty_row(row)
        return count_names(row), grid.count_filled_cells(row) - unit_count, starts_block, -row

    return max(candidates, key=score_candidate)


def is_data_row(grid: Grid, top_row: int) -> bool:
    """Return whether `top_row` holds values rather than column names."""
    names = grid.find_expected_names(top_row)
    has_all_names = len(names) == len(grid.expected_names) > 1
    if not grid.has_table_width(top_row) or has_all_names or top_row == grid.nonempty_rows[-1]:
        return False
    number_count = grid.count_numbers(top_row)
    mismatch_count = grid.count_mismatches(top_row)
    repeated_fraction = grid.compute_repeated_fraction(top_row)
    if not number_count:
        min_fraction = 0.5 if names else 0  # a header may name a column after one of its values
        return not mismatch_count and repeated_fraction > min_fraction and len(names) < grid.count_filled_cells(top_row)
    if repeated_fraction and number_count > mismatch_count:
        return True
    if mismatch_count or any(classify_cell(name) == "text" for name in names):
        return False
    return not _has_numeric_names(grid, top_row)


def _is_increasing(values: Sequence[float]) -> bool:
    return all(previous < value for previous, value in pairwise(values))


def _get_sample_numbers(grid: Grid, excluded_row: int) -> list[list[float]]:
    return [grid.get_numbers(row) for row in grid.sample_rows if row != excluded_row]


def _has_numeric_names(grid: Grid, row: int) -> bool:
    """Return whether the numbers in `row` are column names: years, wavelengths, or a data frame's 0, 1, 2."""
    numbers = grid.get_numbers(row)
    samples = _get_sample_numbers(grid, row)
    if len(numbers) < 2:
        return len(grid.numeric_types) > 1 and not grid.get_text(row, 0)
    if numbers in samples:
        return False
    if numbers == list(range(len(numbers))):
        return len(numbers) > 2 or any(value % 1 for sample in samples for value in sample)
    if are_years(numbers) and len(set(numbers)) == len(numbers):
        return not all(map(are_years, samples))
    return len(numbers) > 7 and _is_increasing(numbers) and sum(map(_is_increasing, samples)) < len(samples) / 4


def _is_horizontal_rule(texts: Sequence[str]) -> bool:
    """Return whether `texts` are a rule under a header. "--" is a missing value, except between Markdown's bars."""
    nonempty_texts = list(filter(None, texts))
    has_outer_bars = not (texts[0] or texts[-1])
    return all(map(HORIZONTAL_RULE_PATTERN.fullmatch, nonempty_texts)) and (
        set(nonempty_texts) != {"--"} or has_outer_bars
    )


def _has_column_numbers_or_years(grid: Grid, row: int) -> bool:
    """Return whether `row` enumerates the columns or gives each a year, unlike every sample row."""
    texts = grid.get_nonempty_texts(row)
    numbers = grid.get_numbers(row)
    samples = _get_sample_numbers(grid, row)
    fills_text_column = bool(grid.find_text_columns(row))
    if len(texts) > 2 and all(text.strip("()[]") == str(number) for number, text in enumerate(texts, 1)):
        is_outlier = fills_text_column or (len(numbers) > 4 and not any(map(_is_increasing, samples)))
        return (grid.has_reliable_sample and is_outlier) or not texts[0].isdecimal()
    has_years = len(numbers) > 1 and are_years(numbers) and not fills_text_column
    samples_have_years = any(1000 < value < 4000 for sample in samples for value in sample)
    return has_years and grid.has_reliable_sample and not samples_have_years


def is_header_continuation(grid: Grid, row: int) -> bool:
    """Return whether `row` is a horizontal rule, or holds units, descriptions or other column labels."""
    if _is_horizontal_rule(grid.get_texts(row)) or _has_column_numbers_or_years(grid, row):
        return True
    texts = grid.get_nonempty_texts(row)
    text_columns = grid.find_text_columns(row)
    column_count = len(grid.used_columns)
    if set(texts) == {"-"}:  # the unit of dimensionless columns
        return not text_columns and 1 < len(texts) <= len(grid.numeric_types) < column_count
    if len(set(texts)) == 1 and len(texts) == len(text_columns) > 2:  # such as "Response" under each question
        return grid.has_reliable_sample and classify_cell(texts[0]) == "text" and not grid.has_repeated_values(row)

    numeric_cells = (grid.get_text(row, column) for column in grid.numeric_types)
    labels = [text for text in numeric_cells if classify_cell(text) not in ("missing", "blank")]
    has_values = any(classify_cell(text) != "text" and not THOUSANDS_UNIT_PATTERN.fullmatch(text) for text in labels)
    has_labels = any(classify_cell(text) == "text" or "$0" in text for text in labels)
    if has_values or not has_labels or grid.has_repeated_values(row):
        return False
    has_short_units = not text_columns and column_count > 1 and max(map(len, labels)) <= MAX_UNIT_LENGTH
    if has_short_units or any(map(UNIT_PATTERN.fullmatch, texts)):
        return True
    samples = (grid.sample_texts[column] for column in text_columns)
    fills_categorical_column = any(len(set(sample)) < len(sample) / 2 for sample in samples)
    is_single_label = column_count > len(texts) == 1
    return len(set(labels)) > 1 or (grid.has_reliable_sample and (fills_categorical_column or is_single_label))


def may_be_units_row(grid: Grid, row: int) -> bool:
    """Return whether `row` has only dashes, which mean "no unit" as well as "no value", and no later row has any."""
    texts = grid.get_nonempty_texts(row)
    later_rows = [other for other in grid.nonempty_rows if other > row]
    if not (texts and later_rows and DASHES.issuperset(texts) and (len(texts) > 1 or grid.has_reliable_sample)):
        return False
    return all(DASHES.isdisjoint(grid.get_texts(other)) for other in later_rows)


def extract_column_names(grid: Grid, header_row: int, continuation_rows: Sequence[int]) -> list[str]:
    """Return the names in `header_row`. Empty and duplicate names are completed from the adjacent header rows."""
    names = grid.get_texts(header_row)
    while len(names) > grid.width and not names[-1]:
        names.pop()
    for row in (header_row - 1, *continuation_rows):
        if not (grid.is_nonempty(row) and grid.has_table_width(row)):
            continue
        labels = grid.get_texts(row)
        if sum(map(bool, labels)) < 2 or any(map(HORIZONTAL_RULE_PATTERN.fullmatch, labels)):
            continue
        name_counts = Counter(map(normalize_column_name, names))
        group_label = ""  # a label applies to the empty cells on its right too
        for column, (name, label) in enumerate(zip(names, labels, strict=False)):
            group_label = label or group_label
            if not name:
                names[column] = label
            elif name_counts[normalize_column_name(name)] > 1:
                names[column] = f"{group_label} {name}".strip()
    return names


def extends_header(configured_names: Sequence[str], header_names: Sequence[str], width: int) -> bool:
    """Return whether `configured_names` equal `header_names`, except for suffixes and names added at one end."""
    return len(configured_names) == width >= len(header_names) and any(
        all(map(str.startswith, configured_names[start:], header_names)) for start in (0, width - len(header_names))
    )
