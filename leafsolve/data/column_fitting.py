"""Fits the statistics, categories and encodings of a table's columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.column_formats import (
    UNUSED_TYPES,
    create_column,
    get_exact_names,
    raise_column_errors,
)
from leafsolve.data.list_fitting import expand_list_column
from leafsolve.data.options import DataOptions
from leafsolve.data.robust import FeatureEncoding, read_raw_values
from leafsolve.data.tables.categories import count_values, list_categories
from leafsolve.data.tables.columns import MAX_CATEGORIES, MISSING_CODE, Column, ColumnReader
from leafsolve.data.tables.dates import DateParseError, Times, read_times
from leafsolve.data.tables.options import (
    DATE_OPTIONS,
    ColumnFormat,
    format_set_argument,
    normalize_column_name,
)
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import TargetPolicy

MAX_CLASSES_OF_SMALL_TABLE = 100  # with more, there must be two rows per class on average
MIN_CATEGORY_ROWS = 10  # robust features merge rarer categories; in a small table, those under 1% of the rows
MAX_EMBEDDED_CATEGORIES = 50_000


def fit_classes(reader: ColumnReader, target: Column, task: TargetPolicy) -> Column:
    """Return `target` with its categories, if it is categorical."""
    if target.type != "category":
        return target
    counts = _count_categories(reader, target)
    classes = list_categories(counts, bool(target.exact))
    if not classes:
        raise InputError(f"{reader.table.source}: no row has a target")
    if len(classes) > max(counts.total() / 2, MAX_CLASSES_OF_SMALL_TABLE):
        raise OptionError(
            f"'{target.name}' has {len(classes):,} values in {counts.total():,} rows, too many to be classes", "target"
        )
    target = target.copy_with(categories=classes)
    task.validate_target_column(target)
    return target


def _count_categories(reader: ColumnReader, column: Column) -> Counter[str]:
    markers = column.get_missing_markers(reader.options)
    counts = count_values(reader.table[column.name])
    return Counter({text: count for text, count in counts.items() if text not in markers})


def fit_standardization(column: Column, values: Array) -> Column:
    """Return `column` with the mean and standard deviation of `values`, in which NaN is a missing value."""
    is_missing = np.isnan(values)
    present = values[~is_missing] if is_missing.any() else values
    return column.copy_with(mean=float(present.mean()), std=float(present.std()) if np.ptp(present) else 1.0)


def fit_inputs(
    reader: ColumnReader,
    options: DataOptions,
    formats: Mapping[str, ColumnFormat],
    unfitted: Mapping[str, Column],
    train_rows: Array,
) -> TableInput:
    """Fit the columns of `formats` to `train_rows`. `unfitted` has those that are numbers or categories."""
    is_robust = options.features == "robust"
    dates = _read_date_inputs(reader.table, formats, options, train_rows) if is_robust else {}
    text_columns = {name: Column(name=name, type="text") for name in _choose_text_names(options, formats)}
    date_columns = {name: create_column(name, formats[name]) for name in dates}
    columns = _fit_columns(reader, formats, {**unfitted, **text_columns, **date_columns}, train_rows, is_robust)
    identifiers = [name for name in formats if formats[name].type == "identifier"]
    if options.group and (group_name := get_exact_names(reader.table, [options.group])[0]) not in formats:
        identifiers.append(group_name)
    inputs = TableInput(columns=columns, identifiers=identifiers or None)
    if not is_robust:
        if not options.time:
            options.reject_options("a table without features: robust", *DATE_OPTIONS)
        return inputs
    encodings = []
    for column in inputs.feature_columns:
        values, date_format = dates.get(column.name) or (read_raw_values(reader, column), None)
        encodings.append(FeatureEncoding.fit(column, values[train_rows], date_format))
    inputs.encodings = encodings
    return inputs


def list_used_names(
    options: DataOptions, formats: Mapping[str, ColumnFormat], previous: TableInput | None
) -> list[str]:
    """Return the columns that become inputs: those of `previous`, or else some of `formats`."""
    if previous:
        return [column.name for column in previous.columns]
    unused_types = UNUSED_TYPES.keys() - ({"date"} if options.features == "robust" else set())
    return [name for name in formats if formats[name].type not in unused_types] + _choose_text_names(options, formats)


def _choose_text_names(options: DataOptions, formats: Mapping[str, ColumnFormat]) -> list[str]:
    """Return the columns to tokenize: `options.text`, or else the free text if no other column is usable."""
    if options.text is not None:
        return [name for name in formats if normalize_column_name(name) in map(normalize_column_name, options.text)]
    if all(column_format.type in UNUSED_TYPES for column_format in formats.values()):
        return [name for name in formats if formats[name].type == "text"]
    return []


def _read_date_inputs(
    table: Table, formats: Mapping[str, ColumnFormat], options: DataOptions, train_rows: Array
) -> dict[str, Times]:
    """Return the times of each date column that has any in `train_rows`."""
    dates = {}
    for name in (name for name in formats if formats[name].type == "date"):
        try:
            times = read_times(table, name, options, markers=formats[name].gaps or ())
        except DateParseError as error:
            as_category = format_set_argument("columns", name, value="category")
            dropped = format_set_argument("drop", value=[*(options.drop or ()), name])
            raise InputError(f"{error}; if the column is categorical, {as_category}; to omit it, {dropped}") from None
        if not np.isnan(times.seconds[train_rows]).all():
            dates[name] = times
    return dates


def _fit_columns(
    reader: ColumnReader,
    formats: Mapping[str, ColumnFormat],
    unfitted: Mapping[str, Column],
    train_rows: Array,
    is_robust: bool,
) -> list[Column]:
    """Fit each of `unfitted` that has values in `train_rows`, and warn about the other columns of `formats`."""
    table = reader.table
    columns: list[Column] = []
    unused, errors = [], []
    for name, column_format in formats.items():
        try:
            elements = expand_list_column(reader, unfitted[name], is_target=False) if name in unfitted else []
            fitted = [_fit_column(reader, column, train_rows, is_robust) for column in elements]
        except InputError as error:
            errors.append(str(error))
            continue
        if any(fitted):
            columns += filter(None, fitted)
        elif column_format.type != "empty" or table.header[table.get_column_index(name)]:
            unused.append(f"{name} ({UNUSED_TYPES.get(column_format.type or '', 'empty')})")
    raise_column_errors(errors)
    if unused:
        warn(f"{table.source}: left out {format_list(unused, 30)}")
    if not columns:
        hint = ""
        if name := next((name for name in formats if formats[name].type != "empty"), ""):
            as_category = format_set_argument("columns", name, value="category")
            hint = f"; to use one after all, pass {as_category}, or {format_set_argument('text', value=[name])}"
        raise InputError(f"{table.source}: no column is left to learn from{hint}")
    return columns


def _fit_column(reader: ColumnReader, column: Column, train_rows: Array, is_robust: bool) -> Column | None:
    """Return `column` with its statistics or categories, or None if it has no values."""
    if column.type in ("text", "date"):
        return column
    if column.type != "category":
        numbers = reader.read_numbers(column)[train_rows]
        return None if np.isnan(numbers).all() else fit_standardization(column, numbers)

    categories = list_categories(_count_categories(reader, column), bool(column.exact))
    codes = reader.read_codes(column.copy_with(categories=categories))
    if not is_robust:  # robust features count all rows, so that the net's shapes do not depend on the split
        codes = codes[train_rows]
    counts = np.bincount(codes[codes > MISSING_CODE], minlength=len(categories))
    min_count = min(MIN_CATEGORY_ROWS, len(codes) // 100)
    if is_robust and len(categories) > 2 and counts.max() >= min_count:
        column = column.copy_with(merges=bool(counts.min() < min_count) or None)
        counts = counts * (counts >= min_count)
    if not counts.any():
        return None
    max_count = MAX_EMBEDDED_CATEGORIES if is_robust else MAX_CATEGORIES
    most_frequent = np.sort(np.argsort(-counts, kind="stable")[:max_count])
    indices = most_frequent[counts[most_frequent] > 0]
    return column.copy_with(categories=[categories[index] for index in indices], counts=counts[indices].tolist())
