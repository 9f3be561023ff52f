"""Rejects a column that counts the rows if it may be an input, such as a dose."""

import re
from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.tables.inference import INDEX_NAME_PATTERN, read_integers
from leafsolve.data.tables.options import IDENTIFIER_NAME_PATTERN, format_set_argument
from leafsolve.data.tables.table import ColumnData, Table

COUNTER_NAME_PATTERN = re.compile(
    r"(?i)(obs(ervation)?|case|record|sample|subject|participant|patient|person|respondent|entry|item|line|s\W?no?|.*id)\W?"
)
MAX_SAMPLED_ROWS = 100_000
SIGNIFICANT_STANDARD_ERRORS = 4
STRONG_CORRELATION = 0.9


def reject_informative_counter(table: Table, name: str, target_names: Sequence[str]) -> None:
    """Raise if the inferred identifier `name` is not named like one, and a target depends on it.

    It is then either an input, or the row number of a sorted table, which would leak the target.
    """
    is_named_identifier = (
        IDENTIFIER_NAME_PATTERN.search(name)
        or INDEX_NAME_PATTERN.fullmatch(name)
        or COUNTER_NAME_PATTERN.fullmatch(name)
    )
    if is_named_identifier or table[name].declared_type or not table.header[table.get_column_index(name)]:
        return
    counter = read_integers(table[name])
    if counter is None or len(counter) < table.row_count:
        return
    rows = np.argsort(counter)[:: table.row_count // MAX_SAMPLED_ROWS + 1]
    for target_name in target_names:
        if _depends_on_order(_rank_cells(table[target_name][rows])):
            raise InputError(
                f"{table.source}: '{name}' counts the rows, and '{target_name}' depends on it. "
                f"For an input, pass {format_set_argument('columns', name, value='number')}; "
                f"for row numbers, {format_set_argument('columns', name, value='identifier')}"
            )


def _rank_cells(cells: ColumnData) -> Array:
    """Return the rank of each cell among the distinct values. Texts are ranked by their first occurrence."""
    values = cells.to_numbers(number.value if number else code for code, number in enumerate(cells.parsed_numbers))
    return np.asarray(np.unique(values[~np.isnan(values)], return_inverse=True)[1])


def _depends_on_order(values: Array) -> bool:
    """Return whether `values` have a significant trend or autocorrelation."""
    if len(values) < 3 or not (np.ptp(values[1:]) and np.ptp(values[:-1])):
        return False
    trend = np.corrcoef(np.arange(len(values)), values)[0, 1]
    autocorrelation = np.corrcoef(values[1:], values[:-1])[0, 1]
    threshold = min(SIGNIFICANT_STANDARD_ERRORS / np.sqrt(len(values)), STRONG_CORRELATION)
    return bool(max(abs(trend), autocorrelation) > threshold)
