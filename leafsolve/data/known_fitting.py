"""Fits the known covariates and the calendar features of a forecast to its training table."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import format_list
from leafsolve.data.column_fitting import fit_standardization
from leafsolve.data.column_formats import get_input_names, infer_formats
from leafsolve.data.options import DataOptions
from leafsolve.data.sequences.calendar import CalendarField, list_applicable_fields
from leafsolve.data.sequences.frequency import Frequency
from leafsolve.data.sequences.known import KnownInputs
from leafsolve.data.sequences.series import TimeIndex
from leafsolve.data.tables.categories import count_values, list_categories
from leafsolve.data.tables.columns import MAX_CATEGORIES, MISSING_CODE, Column, ColumnReader
from leafsolve.data.tables.options import format_set_argument
from leafsolve.data.tables.table import Table

MIN_SPARSE_FRACTION = 0.2  # of a categorical column's cells that are empty, from which that is a value


def fit_known_covariates(table: Table, options: DataOptions, names: Sequence[str], target: Column) -> KnownInputs:
    """Fit the columns `names` to the rows of `table` that have a `target`."""
    formats = infer_formats(table, options, lambda _: "number", names) if names else {}
    columns = [Column(name=name, **formats[name].to_config()) for name in names]
    reader = ColumnReader(table, [target, *columns], options, fitting=True)
    rows = np.flatnonzero(~np.isnan(reader.read_numbers(target)))
    fitted = [_fit_known_column(reader, column, rows) for column in columns]
    sparse_names = [column.name for column in fitted if column.categories and _is_sparse(reader, column, rows)]
    return KnownInputs(columns=fitted, sparse_names=sparse_names)


def _is_sparse(reader: ColumnReader, column: Column, rows: Array) -> bool:
    missing_fraction = np.mean(reader.read_codes(column)[rows] == MISSING_CODE)
    return bool(missing_fraction > (MIN_SPARSE_FRACTION if len(column.categories or ()) > 1 else 0))


def _fit_known_column(reader: ColumnReader, column: Column, rows: Array) -> Column:
    if column.type == "identifier":  # a counter, such as a trend, or codes
        column = column.copy_with(type="category" if np.isnan(reader.table[column.name].numbers).all() else "number")
    if column.type == "number":
        numbers = reader.read_numbers(column)[rows]
        if np.isnan(numbers).any() and len(np.unique(numbers)) == 2:  # a flag that is 1 or empty
            column = column.copy_with(type="category")
    if column.type not in ("number", "category", "empty"):
        argument = format_set_argument("columns", column.name, "type", value="category")
        message = f"known_covariates should be numbers or categories, but '{column.name}' has the type {column.type}"
        raise OptionError(f"{message}: remove it, or pass {argument}", "known_covariates")
    if column.type == "category":
        counts = count_values(reader.table[column.name])
        column = column.copy_with(categories=list_categories(counts, bool(column.exact)))
        codes = reader.read_codes(column)[rows]
        frequent_codes = sorted(code for code, _ in Counter(codes[codes >= 0].tolist()).most_common(MAX_CATEGORIES))
        if frequent_codes:
            return column.copy_with(categories=np.take(column.categories or [], frequent_codes).tolist())
    elif not np.isnan(numbers := reader.read_numbers(column)[rows]).all():
        return fit_standardization(column, numbers)
    raise OptionError(f"the known covariate '{column.name}' has no value in the rows with a target", "known_covariates")


def validate_calendar(fields: Sequence[CalendarField], frequency: Frequency) -> None:
    """Raise `OptionError` if one of `fields` does not apply to `frequency`."""
    applicable_fields = list_applicable_fields(frequency)
    for field in fields:
        if field not in applicable_fields:
            choices = f"choose from {format_list(applicable_fields)}" if applicable_fields else "set calendar to []"
            raise OptionError(f"calendar: {field} does not apply to steps of {frequency}: {choices}", "calendar")


def find_future_columns(table: Table, options: DataOptions, time_index: TimeIndex, target: Column) -> list[str]:
    """Return the columns, other than times and keys, that have a value after the last `target` of a series."""
    has_target = ~np.isnan(ColumnReader(table, [target], options).read_numbers(target))
    if has_target.all():
        return []
    rows = time_index.read_times(table, options)
    last_times = np.full(rows.series_indices.max() + 1, -np.inf)
    np.maximum.at(last_times, rows.series_indices[has_target], rows.times[has_target])
    is_future = rows.times > last_times[rows.series_indices]

    def has_future_value(name: str) -> bool:
        column = Column(name=name, categories=list(count_values(table[name])), exact=True)
        return bool((ColumnReader(table, [column], options).read_codes(column)[is_future] >= 0).any())

    index_names = {*time_index.time_names, *time_index.series}
    return [name for name in get_input_names(table, options) if name not in index_names and has_future_value(name)]
