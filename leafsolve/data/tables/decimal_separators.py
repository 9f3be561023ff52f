"""Infers the decimal separator of each column, and rejects a column in which 1.234 or 1,234 stays ambiguous."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.data.tables.cell_parsing import OTHER_SEPARATOR
from leafsolve.data.tables.options import ColumnFormat, format_set_argument
from leafsolve.data.tables.table import ColumnData, Table
from leafsolve.data.tables.units import DECIMAL_POINT_CURRENCIES, THREE_DECIMAL_CURRENCIES, is_currency

MIN_DECIMAL_COMMA_VALUES = 3  # distinct values that must have a decimal comma before it applies to other columns


class SeparatorEvidence(NamedTuple):
    decimal_counts: Counter[str]  # the distinct values in which each separator is certainly decimal
    ambiguous: set[str]  # the separators that occur in ambiguous values


def collect_separator_evidence(cells: ColumnData) -> SeparatorEvidence:
    numbers = list(filter(None, cells.parsed_numbers))
    decimal_counts = Counter(number.decimal_separator for number in numbers if number.decimal_separator)
    if cells.decimal_separator:
        decimal_counts[cells.decimal_separator] += MIN_DECIMAL_COMMA_VALUES
    return SeparatorEvidence(decimal_counts, {number.ambiguous_separator for number in numbers} - {""})


def infer_decimal_separators(table: Table, formats: Mapping[str, ColumnFormat]) -> dict[str, ColumnFormat]:
    """Return `formats` with `decimal` set from each column's cells, or else from the other columns if they agree."""
    separators = {name: _infer_from_cells(table, name, column_format) for name, column_format in formats.items()}
    inferred_separators = set(filter(None, separators.values()))
    common_separator = min(inferred_separators) if len(inferred_separators) == 1 else None
    delimiter = table.detected_options.separator
    comma_count = sum(collect_separator_evidence(table[name]).decimal_counts[","] for name in formats)
    is_common_reliable = common_separator == "." or (delimiter != "," and comma_count >= MIN_DECIMAL_COMMA_VALUES)

    def infer_from_table(name: str) -> str | None:
        cells = table[name]
        ambiguous = collect_separator_evidence(cells).ambiguous
        if not ambiguous:
            return common_separator
        point_may_group = ambiguous == {"."} and (is_currency(formats[name].unit or "") or _looks_grouped(cells))
        if common_separator and len(ambiguous) == 1:
            is_supported = is_common_reliable or ambiguous == {common_separator}
            if is_supported and not (point_may_group and common_separator == "."):
                return common_separator
        suggests_grouping = delimiter == ";" or point_may_group or _has_three_digit_values(cells)
        if ambiguous == {"."} and not suggests_grouping and not inferred_separators:
            return "."
        pairs = zip(cells.texts, cells.parsed_numbers, strict=True)
        example = next(text for text, number in pairs if number and number.ambiguous_separator)
        option_path = ("columns", name, "decimal") if inferred_separators else ("decimal",)
        raise InputError(describe_ambiguous_number(table, name, example, *option_path))

    return {name: formats[name].copy_with(decimal=separators[name] or infer_from_table(name)) for name in formats}


def describe_ambiguous_number(table: Table, name: str, text: str, *option_path: str) -> str:
    """Return the error message for the cell `text`, with the `--set` argument for each interpretation."""
    return (
        f"{table.describe_first_match(name, text)}, which could have a decimal or a thousands separator. "
        f"If the decimal separator is a point, pass {format_set_argument(*option_path, value='.')}; "
        f"if a comma, {format_set_argument(*option_path, value=',')}"
    )


def _infer_from_cells(table: Table, name: str, column_format: ColumnFormat) -> str | None:
    """Return the decimal separator that is configured for column `name` or that its cells determine, or None."""
    cells = table[name]
    decimal_counts, ambiguous = collect_separator_evidence(cells)
    most_frequent = max(decimal_counts, key=decimal_counts.__getitem__, default=None)
    if separator := column_format.decimal or most_frequent:
        _validate_separator(table, name, separator, decimal_counts)
        return separator
    if len(ambiguous) != 1:
        return None

    (separator,) = ambiguous
    unit = column_format.unit or ""
    delimiter = table.detected_options.separator
    is_two_decimal_currency = is_currency(unit) and unit not in THREE_DECIMAL_CURRENCIES
    if _looks_grouped(cells) and (separator == "," or is_two_decimal_currency or delimiter != ","):
        return OTHER_SEPARATOR[separator]
    last_groups = [
        number.grouped_value % 1000 for number in cells.parsed_numbers if number and number.ambiguous_separator
    ]
    if unit in DECIMAL_POINT_CURRENCIES:  # $3.459 is a fuel price, but $15.000 may be pesos
        is_point_decimal = separator == "," or any(group % 10 for group in last_groups)
        return "." if is_point_decimal and delimiter != ";" else None
    return OTHER_SEPARATOR[separator] if is_two_decimal_currency and not any(last_groups) else None


def _validate_separator(table: Table, name: str, separator: str, decimal_counts: Counter[str]) -> None:
    """Reject column `name` if any of its cells has a decimal separator other than `separator`."""
    other = OTHER_SEPARATOR[separator]
    if not decimal_counts[other]:
        return
    pairs = zip(table[name].texts, table[name].parsed_numbers, strict=True)
    example = next((text for text, number in pairs if number and number.decimal_separator == other), None)
    location = table.describe_first_match(name, example) if example else f"{table.source}: column '{name}' has values"
    argument = format_set_argument("columns", name, "decimal", value=other)
    hint = "use one separator in all cells" if decimal_counts[separator] else f"pass {argument}"
    raise InputError(f"{location}, with the decimal separator '{other}' where '{separator}' is expected: {hint}")


def _has_three_digit_values(cells: ColumnData) -> bool:
    """Return whether an unambiguous value is between 100 and 1000, which suggests that 1.234 is above 1000."""
    values = cells.to_numbers(
        number.value if number and not number.ambiguous_separator else np.nan for number in cells.parsed_numbers
    )
    return bool(((np.abs(values) >= 100) & (np.abs(values) < 1000)).any())


def _looks_grouped(cells: ColumnData) -> bool:
    """Return whether a value like 1.200 occurs beside one like 950. As a fraction, it would be written 1.2."""
    has_trailing_zero = any(
        number and number.ambiguous_separator and number.grouped_value % 10 == 0 for number in cells.parsed_numbers
    )
    return has_trailing_zero and _has_three_digit_values(cells)
