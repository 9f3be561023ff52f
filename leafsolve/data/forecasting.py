"""Infers which columns of a table hold the time and identify the series, and the frequency of the steps."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.data.column_formats import get_declared_formats, get_exact_names, get_input_names, infer_numeric_columns
from leafsolve.data.options import DataOptions
from leafsolve.data.sequences.frequency import Frequency
from leafsolve.data.sequences.frequency_inference import SeriesTimes, infer_frequency, parse_step
from leafsolve.data.sequences.series import DuplicateAggregation, TimeIndex, assign_series_indices
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.dates import has_times, is_time_of_day
from leafsolve.data.tables.dates.numbers import SERIAL_RANGE
from leafsolve.data.tables.inference import infer_column_type
from leafsolve.data.tables.options import ColumnFormat, format_set_argument, normalize_column_name
from leafsolve.data.tables.table import Table

TIME_NAME_PATTERN = re.compile(r"(?i)time|date|year|month|week|day|hour|period|step|^(ds|t)$")
# The names of the columns that can follow a year, and of those that can follow a date, in order.
DATE_PART_NAMES = (["month", "day", "hour", "minute"], ["quarter"], ["week"])
TIME_PART_NAMES = ["hour", "minute"]
PART_ABBREVIATIONS = {"yr": "year", "mo": "month", "qtr": "quarter", "hr": "hour", "hour ending": "hour"}
MAX_EXAMINED_COLUMNS = 50
MAX_KEY_CANDIDATES = 12


def infer_time_index(
    table: Table,
    options: DataOptions,
    series_names: Sequence[str] | None,
    step: float | str | None,
    aggregation: DuplicateAggregation | None,
    covariate_names: Sequence[str],
) -> tuple[TimeIndex, SeriesTimes]:
    """Return how the rows of `table` form series, and their times.

    Args:
        table: The training table.
        options: The `data` section of the config. Without its `time`, the time columns are inferred.
        series_names: The columns that identify the series, or None to infer them.
        step: The interval between two steps, or None to infer it.
        aggregation: How the rows within one step are combined.
        covariate_names: Columns that are inputs, and so identify no series.
    """
    declared_formats = get_declared_formats(options)
    types = {}
    for name in get_input_names(table, options):
        declared = declared_formats.get(normalize_column_name(name), ColumnFormat())
        types[name] = declared.type or infer_column_type(table, name, declared)
    time_name, *part_names = get_exact_names(table, options.time) if options.time else _find_time_columns(table, types)

    time = Column(name=time_name, type="date")
    if not (
        part_names
        or types.get(time_name) == "date"
        or has_times(table, time_name)
        or _has_serial_dates(table, time_name)
    ):
        time = infer_numeric_columns(table, options, [time_name])[0]
    time_index = TimeIndex(time=time, time_parts=part_names, clock=Frequency(unit="number"), repeats=aggregation)
    rows = time_index.read_times(table, options)
    if isinstance(step, float) and rows.date_format and rows.date_format.number_unit:  # Unix times, in their own unit
        time_index.time = infer_numeric_columns(table, options, [time_name])[0]
        rows = time_index.read_times(table, options)
    time_index.date_format = rows.date_format

    if series_names is None:
        excluded_names = {*time_index.time_names, *get_exact_names(table, covariate_names)}
        candidates = {name: types[name] for name in types if name not in excluded_names}
        series_names = _find_series_columns(table, rows.times, candidates)
    time_index.series = get_exact_names(table, series_names)
    exact_indices = time_index.group_rows(table)[0]
    time_index.folds_case = True
    rows = rows._replace(series_indices=time_index.group_rows(table)[0])
    if rows.series_indices.max() < exact_indices.max() and (
        _count_pairs(rows.series_indices, rows.times) < _count_pairs(exact_indices, rows.times)
    ):  # two spellings have rows at the same time, so they are two series
        time_index.folds_case = False
        rows = rows._replace(series_indices=exact_indices)
    time_index.clock = parse_step(step, rows) if step else infer_frequency(rows, is_summed=aggregation == "sum")
    return time_index, rows


def _count_pairs(series_indices: Array, times: Array) -> int:
    """Return the number of distinct pairs of a series and a time."""
    return len(np.unique(series_indices + 1j * times))


def _has_serial_dates(table: Table, name: str) -> bool:
    """Return whether column `name` is named like a date, and holds a spreadsheet's day numbers."""
    numbers = table[name].numbers
    return "date" in name.lower() and bool(((numbers > SERIAL_RANGE[0]) & (numbers < SERIAL_RANGE[1])).all())


def _find_time_columns(table: Table, types: Mapping[str, str]) -> list[str]:
    """Return the only date column with its time of day, or the parts of a date, or the column named like a time."""
    keys = {name: normalize_column_name(name) for name in types}
    names_by_part = {PART_ABBREVIATIONS.get(key, key): name for name, key in keys.items()}

    def list_leading_parts(parts: Sequence[str]) -> list[str]:
        has_part = parts and parts[0] in names_by_part
        return [names_by_part[parts[0]], *list_leading_parts(parts[1:])] if has_part else []

    clock_names = [name for name in types if types[name] != "empty" and is_time_of_day(table, name)]
    names = [name for name in types if types[name] == "date" and name not in clock_names]
    if not names and "year" in names_by_part and (parts := max(map(list_leading_parts, DATE_PART_NAMES), key=len)):
        return [names_by_part["year"], *parts]
    names = names or [name for name in types if TIME_NAME_PATTERN.search(name) and name not in clock_names]
    if len(names) > 1 and len(dated_names := [name for name in names if has_times(table, name)]) == 1:
        names = dated_names
    if len(names) != 1:
        argument = format_set_argument("time", value="COLUMN")
        choices = format_list(names or list(types))
        raise InputError(f"{table.source}: say which column holds the time, with {argument}: {choices}")
    part_names = clock_names[:1] or list_leading_parts(TIME_PART_NAMES)
    if not part_names or names[0] in part_names or not has_times(table, names[0]):
        return names
    date_count, time_count = (len(assign_series_indices(table, key)[1]) for key in (names, names + part_names))
    return names + part_names if time_count >= 1.5 * date_count else names


def _find_series_columns(table: Table, times: Array, types: Mapping[str, str]) -> list[str]:
    """If many `times` repeat, return the one or two columns of `types` that distinguish the rows of one time."""
    distinct_times, time_indices = np.unique(times, return_inverse=True)
    if len(distinct_times) > 0.9 * table.row_count:
        return []
    candidates = [
        name
        for name in list(types)[:MAX_EXAMINED_COLUMNS]
        if types[name] != "date" and 1 < len(assign_series_indices(table, [name])[1]) <= table.row_count / 4
    ]
    candidates.sort(key=lambda name: types[name] == "number")
    max_series_count = 2 * np.bincount(time_indices).max()
    for column_count in (1, 2):
        for names in combinations(candidates[:MAX_KEY_CANDIDATES], column_count):
            series_indices, keys = assign_series_indices(table, names)
            distinct_pair_count = len(np.unique(series_indices * len(distinct_times) + time_indices))
            if len(keys) <= max_series_count and distinct_pair_count > 0.99 * table.row_count:
                return list(names)
    return []
