"""Infers the type and the format of each column at training time, and rejects columns that are ambiguous."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.tables.categories import count_values, find_ambiguous_spellings, may_be_category
from leafsolve.data.tables.cell_parsing import (
    are_years,
    is_missing_marker,
    may_be_missing_marker,
    parse_number_with_any_unit,
)
from leafsolve.data.tables.dates import has_compact_days, has_date_texts
from leafsolve.data.tables.lists import choose_label_separator, infer_list_column_type
from leafsolve.data.tables.options import IDENTIFIER_NAME_PATTERN, ColumnFormat, ColumnType, format_set_argument
from leafsolve.data.tables.table import ColumnData, Table
from leafsolve.data.tables.units import find_unit_family, is_currency, is_same_unit

INDEX_NAME_PATTERN = re.compile(r"(?i)unnamed: ?0[\w.]*|index|level_0|__index_level_\d+__|row ?names?|\.\.\.1|_c0")
COORDINATE_NAME_PATTERN = re.compile(
    r"(?i)year|yr|jahr|ann[eé]e|a[ñn]o|month|week|day|date|hour|minute|second|time|period|^(age|[txyz])$"
)
PHRASE_PATTERN = re.compile(r" |[\u0e00-\u0eff\u3040-\u9fff]{4}")  # Thai, Japanese and Chinese have no spaces
PREFIXED_NUMBER_PATTERN = re.compile(r"[A-Z]{3} [1-9]\d*")  # an amount of a currency, or a product code
LOW_CARDINALITY = 12  # distinct values
MIN_ROWS_FOR_UNIQUENESS = 10  # in fewer rows, unique values do not indicate an identifier
MAX_INFERRED_MARKERS = 3  # more markers, such as *, ** and ***, are the values of a rating scale


def infer_column_type(table: Table, name: str, column_format: ColumnFormat, is_target: bool = False) -> ColumnType:
    """Infer the type of column `name` from its cells and from the options that `column_format` already sets."""
    cells = table[name]
    if cells.declared_type and not (is_target and cells.declared_type == "identifier"):
        return cells.declared_type
    if column_format.unit:
        return "number"
    if column_format.separator:
        return "labels"

    markers = {*(column_format.gaps or ()), *(column_format.zeros or ())}
    if has_date_texts(cells, markers) or (not is_target and has_compact_days(cells, markers)):
        return "date"
    if list_type := infer_list_column_type(cells, is_target):
        return list_type
    value_codes = [
        code for code, text in enumerate(cells.texts) if not (text in markers or may_be_missing_marker(text))
    ]
    number_codes = [code for code in value_codes if cells.parsed_numbers[code]]
    typed_count = np.count_nonzero(~np.isnan(cells.numbers))
    value_count = typed_count + sum(cells.counts[code] for code in value_codes)
    number_count = typed_count + sum(cells.counts[code] for code in number_codes)
    if not value_count and all(is_missing_marker(text) or text in markers for text in cells.texts):
        return "empty" if len(set(cells.texts) - {""}) < 2 else "category"
    if not is_target and _is_frame_index(table, name):
        return "identifier"

    is_numeric = 2 * number_count > value_count or _has_many_numbers(cells, len(value_codes) - len(number_codes))
    if is_numeric and not _are_numeric_labels(table, cells, value_codes):
        return "identifier" if not is_target and _is_row_identifier(table, name) else "number"

    _reject_ambiguous_prefix(table, name, [cells.texts[code] for code in value_codes])
    counts = count_values(cells)
    if is_target or counts.total() < MIN_ROWS_FOR_UNIQUENESS or not _are_mostly_unique(counts):
        return "category"
    phrase_count = sum(bool(PHRASE_PATTERN.search(text)) for text in counts)
    return "text" if 2 * phrase_count > len(counts) else "identifier"


def _are_mostly_unique(counts: Counter[str]) -> bool:
    return sum(count == 1 for count in counts.values()) > counts.total() / 2


def _has_many_numbers(cells: ColumnData, distinct_word_count: int) -> bool:
    """Return whether distinct numbers far outnumber distinct words, however frequent a word like "not sold" is."""
    values = set(np.unique(cells.numbers[~np.isnan(cells.numbers)]))
    values.update(number.value for number in cells.parsed_numbers if number)
    threshold = 3 if any(value % 1 for value in values) else LOW_CARDINALITY
    return len(values) > max(threshold, 4 * distinct_word_count)


def _reject_ambiguous_prefix(table: Table, name: str, texts: list[str]) -> None:
    """Reject repeated values such as "GEL 47" (an amount) or "SKU 47" (a category). Unique ones are identifiers."""
    if not LOW_CARDINALITY < len(texts) < table.row_count:
        return
    prefix = texts[0][:3]
    if all(PREFIXED_NUMBER_PATTERN.fullmatch(text) and text.startswith(prefix) for text in texts):
        raise InputError(
            f"{table.describe_first_match(name, texts[0])}, which could be an amount or a category. "
            f"For an amount, pass {format_set_argument('columns', name, 'unit', value=prefix)}; "
            f"for a category, {format_set_argument('columns', name, value='category')}"
        )


def _are_numeric_labels(table: Table, cells: ColumnData, value_codes: list[int]) -> bool:
    """Return whether values that mostly parse as numbers are labels, such as seats, ticket numbers or postcodes."""
    texts = [cells.texts[code] for code in value_codes]
    if table.is_typed and all(map(str.isdecimal, texts)):
        return any(len(text) > 1 and text.startswith("0") for text in texts)
    numbers = [number for code in value_codes if (number := cells.parsed_numbers[code])]
    if any(number.decimal_separator or is_currency(number.unit) for number in numbers) or _has_fractions(cells.numbers):
        return False

    unparsed_texts = [cells.texts[code] for code in value_codes if not cells.parsed_numbers[code]]
    units = {number.unit.lower() for number in numbers}
    all_have_units = "" not in units and np.isnan(cells.numbers).all()
    if all_have_units and (
        len(texts) <= LOW_CARDINALITY / 4 or not find_unit_family({number.unit for number in numbers})
    ):
        has_mixed_units = bool(unparsed_texts) or not all(is_same_unit(unit, min(units)) for unit in units)
        return has_mixed_units and (len(units) > 4 or len(texts) <= LOW_CARDINALITY)
    alphanumeric_count = sum(bool(re.search(r"[^\W\d]", text) and re.search(r"\d", text)) for text in unparsed_texts)
    return alphanumeric_count > LOW_CARDINALITY and _are_mostly_unique(count_values(cells))


def _has_fractions(numbers: Array) -> bool:
    return any((np.floor(part) < part).any() for part in (numbers[:100], numbers))  # the first 100 usually decide


def read_integers(cells: ColumnData) -> Array | None:
    """Return the values of the nonempty cells if all are integers, or else None."""
    if _has_fractions(cells.numbers):
        return None
    values = cells.to_numbers(
        number.grouped_value if number and not number.unit else np.inf if text else np.nan
        for text, number in zip(cells.texts, cells.parsed_numbers, strict=True)
    )
    values = values[~np.isnan(values)]
    return values if len(values) and np.isfinite(values).all() and not _has_fractions(values) else None


def _is_frame_index(table: Table, name: str) -> bool:
    """Return whether column `name` is the index that a data frame was saved with."""
    index = table.get_column_index(name)
    is_unnamed = table.detected_options.header is not False and not any(table.header[: index + 1])
    has_index_name = bool(INDEX_NAME_PATTERN.fullmatch(name)) and (index == 0 or name.lower() != "index")
    if not (is_unnamed or has_index_name) or len(table.names) <= 2:
        return False
    values = read_integers(table[name])
    if values is None or are_years([values.min(), values.max()]):
        return False
    return name.lower() != "index" or len(np.unique(values)) == len(values)  # a measurement can be named "index"


def _is_row_identifier(table: Table, name: str) -> bool:
    """Return whether column `name` holds unique integers, and is named like an identifier or enumerates the rows."""
    values = read_integers(table[name])
    if values is None or len(values) < max(MIN_ROWS_FOR_UNIQUENESS, 0.9 * table.row_count):
        return False
    minimum, maximum = values.min(), values.max()
    has_identifier_name = bool(IDENTIFIER_NAME_PATTERN.search(name))
    if are_years([minimum, maximum]) and (not has_identifier_name or INDEX_NAME_PATTERN.fullmatch(name)):
        return False
    enumerates_rows = (
        maximum - minimum == len(values) - 1
        and (minimum % 1000 == 0 or minimum % 100 == 1)
        and (table.get_column_index(name) == 0 or (np.diff(values) == 1).all())
        and len(table.names) > 2
        and not COORDINATE_NAME_PATTERN.search(name)
    )
    return bool(has_identifier_name or enumerates_rows) and len(np.unique(values)) == len(values)


def infer_category_format(
    table: Table, name: str, column_format: ColumnFormat, is_target: bool, table_markers: Collection[str]
) -> ColumnFormat:
    """Return `column_format` with the missing-value markers and the case sensitivity of a categorical column.

    In an input, an ambiguous value becomes its own category, which loses no information. In a target it is an error.
    `table_markers` are the missing-value markers of every column.
    """
    counts = count_values(table[name])
    markers = column_format.gaps
    if markers is None:
        markers = _infer_category_markers(table, name, counts, is_target, table_markers)
    exact = column_format.exact
    if exact is None and (spellings := find_ambiguous_spellings(counts.keys() - {*markers, *table_markers})):
        if is_target:
            raise InputError(
                f"{table.source}: column '{name}' holds '{spellings[0]}' and '{spellings[1]}', which differ only in "
                f"case. For two classes, pass {format_set_argument('columns', name, 'exact', value='true')}; "
                f"for one, {format_set_argument('columns', name, 'exact', value='false')}"
            )
        exact = True
    has_markers = markers or any(map(is_missing_marker, counts))
    return column_format.copy_with(type="category", gaps=markers if has_markers else column_format.gaps, exact=exact)


def _infer_category_markers(
    table: Table, name: str, counts: Counter[str], is_target: bool, table_markers: Collection[str]
) -> list[str]:
    pairs = zip(table[name].texts, table[name].parsed_numbers, strict=True)
    is_numeric = all(number or may_be_missing_marker(text) for text, number in pairs)
    accepts_nonstandard = is_numeric and not all(map(may_be_missing_marker, counts))
    candidates = sorted(filter(may_be_missing_marker if accepts_nonstandard else is_missing_marker, counts))
    ambiguous = [
        text for text in candidates if text not in table_markers and may_be_category(text, counts, table.is_typed)
    ]
    markers = [text for text in candidates if text not in ambiguous]
    if ambiguous and is_target and not table.is_typed:
        raise InputError(
            f"{table.describe_first_match(name, ambiguous[0])}, which could be a class or a missing value. "
            f"For a class, pass {format_set_argument('columns', name, 'gaps', value=markers)}; "
            f"for a missing value, {format_set_argument('columns', name, 'gaps', value=candidates)}"
        )
    return markers


def infer_label_format(table: Table, name: str, column_format: ColumnFormat) -> ColumnFormat:
    """Return `column_format` with the separator of a column of labels. Lists in brackets need none."""
    return column_format.copy_with(separator=column_format.separator or choose_label_separator(table[name]))


def infer_number_format(table: Table, name: str, column_format: ColumnFormat) -> ColumnFormat:
    """Return `column_format` with the markers and the unit of a numeric column, but not its decimal separator."""
    cells = table[name]
    markers, zeros, unit = column_format.gaps, column_format.zeros, column_format.unit
    if zeros is None and "-" not in (markers or ()) and _uses_dash_for_zero(cells):
        zeros = ["-"]
    if markers is None:
        nonstandard = {text for text in cells.texts if may_be_missing_marker(text) and not is_missing_marker(text)}
        nonstandard -= set(zeros or ())
        if 0 < len(nonstandard) <= MAX_INFERRED_MARKERS:
            markers = sorted(nonstandard)
    if unit is None:
        unit = _infer_unit(cells)
    return column_format.copy_with(type="number", gaps=markers, zeros=zeros, unit=unit)


def _uses_dash_for_zero(cells: ColumnData) -> bool:
    """Return whether the column has an accounting format: no zeros, and a padded dash or negatives in parentheses."""
    if "-" not in cells.texts:
        return False
    if (cells.numbers == 0).any() or any(number and not number.value for number in cells.parsed_numbers):
        return False
    number_codes = [code for code, number in enumerate(cells.parsed_numbers) if number]
    has_padded_dash = any(re.fullmatch(r" *- {2,}", text) for text in cells.raw_texts)
    has_padded_numbers = any(cells.raw_texts[code].endswith("  ") for code in number_codes)
    has_parentheses = any(cells.texts[code].endswith(")") for code in number_codes)
    return has_parentheses or (has_padded_dash and not has_padded_numbers)


def _infer_unit(cells: ColumnData) -> str | None:
    """Return the column's unit family or majority unit. A currency or a percent sign needs no majority."""
    unit_counts: Counter[str] = Counter({"": np.count_nonzero(~np.isnan(cells.numbers))})
    for text, number, count in zip(cells.texts, cells.parsed_numbers, cells.counts, strict=True):
        if number := number or parse_number_with_any_unit(text):
            unit_counts[number.unit] += count
    if family := find_unit_family(+unit_counts):
        return family
    unitless_count = unit_counts.pop("")
    unit = max(unit_counts, key=unit_counts.__getitem__, default=None)
    return unit if unit and (unit_counts.total() > unitless_count or unit == "%" or is_currency(unit)) else None
