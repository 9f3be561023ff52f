"""Converts the rows of a table to time series: sorted, one row per step, with NaN for missing values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, warn
from leafsolve.config import Options
from leafsolve.config.types import NameList
from leafsolve.data.dates.formats import SECONDS_PER_DAY, DateFormat
from leafsolve.data.sequences.frequency import (
    FIRST_MONDAY,
    MAX_JITTER,
    SECONDS_PER_WEEK,
    Frequency,
    find_typical_index,
    has_arbitrary_times_of_day,
    to_datetime64,
)
from leafsolve.data.sequences.frequency_inference import MAX_IRREGULAR_FRACTION, RECENT_WEEK_COUNT, SeriesTimes
from leafsolve.data.tables.columns import Column, ColumnReader
from leafsolve.data.tables.dates import read_times
from leafsolve.data.tables.options import ParseOptions, format_set_argument
from leafsolve.data.tables.table import Table

DuplicateAggregation = Literal["mean", "sum", "last"]

MAX_STEPS_PER_ROW = 20
MAX_STEPS_PER_SUMMED_ROW = 2000
ROUNDING_TOLERANCE = 1e-3  # of a fractional step
RECENT_ROW_COUNT = 12  # the rows whose day of the month and time of day a forecast continues
SECONDS_PER_HOUR = 3600
CLOCK_CHANGE_MONTHS = (3, 4, 9, 10, 11)  # in which daylight saving ends, in either hemisphere


class KnownRows(NamedTuple):
    """The known covariates of each row of a table."""

    columns: Sequence[Column]
    values: Array  # (rows, columns)


class KnownSteps(NamedTuple):
    """The known covariates of one series, which may continue after its last target."""

    first_tick: float
    step: float
    values: Array  # (steps, columns)

    def select_steps(self, first_tick: float, step_count: int) -> Array:
        """Return the values of `step_count` steps from `first_tick`, with NaN for those outside `values`."""
        indices = round((first_tick - self.first_tick) / self.step) + np.arange(step_count)
        is_inside = (indices >= 0) & (indices < len(self.values))
        return np.where(is_inside[:, None], self.values.take(indices, axis=0, mode="clip"), np.nan)


@dataclass(frozen=True, eq=False)
class Series:
    key: tuple[str, ...]  # the values of the columns that identify the series
    values: Array  # (steps, columns)
    first_tick: float  # of the first step
    tick_offset: float  # from the start of a bin to its rows, if that is the same for all
    recent_times: Array  # of the last rows
    date_format: DateFormat  # of the file
    known: KnownSteps | None = None
    saved_negative_ticks: Array | float = np.inf  # `find_negative_ticks` of the same series in the training file

    def find_negative_ticks(self, target_count: int, step: float) -> Array:
        """Return the tick of each target's first negative value, or infinity."""
        is_negative = self.values[:, :target_count] < 0
        ticks = np.where(is_negative.any(axis=0), self.first_tick + step * is_negative.argmax(axis=0), np.inf)
        return np.asarray(np.minimum(ticks, self.saved_negative_ticks))


class TimeIndex(Options):
    """The time columns, key columns and frequency that arrange the rows of a table as series."""

    time: Column  # of dates or numbers
    time_parts: NameList = []  # noqa: RUF012 (further columns, such as the time of day)
    date_format: DateFormat | None = None  # of the training file
    series: NameList = []  # noqa: RUF012
    folds_case: bool = False  # whether keys that differ only in case are one series
    clock: Frequency
    repeats: DuplicateAggregation | None = None
    has_zero_sums: bool = True  # whether a sum of no rows is 0; in format 2 it was missing
    bin_tolerance: float = 0.0  # the fraction of a step by which a bin starts early; in format 2 it was positive

    @property
    def time_names(self) -> list[str]:
        return [self.time.name, *self.time_parts]

    @property
    def is_zero_without_rows(self) -> bool:
        """Whether a step that has no rows is 0, rather than missing."""
        return self.repeats == "sum" and self.has_zero_sums

    def normalize_key(self, key: Sequence[str]) -> tuple[str, ...]:
        """Return the form in which the keys of series are compared."""
        return tuple(map(str.casefold, key) if self.folds_case else key)

    def group_rows(self, table: Table) -> tuple[Array, list[tuple[str, ...]]]:
        """Return the series index of each row of `table`, and the most frequent spelling of each series' key."""
        indices, keys = assign_series_indices(table, self.series)
        index_by_key: dict[tuple[str, ...], int] = {}
        for index in np.argsort(-np.bincount(indices), kind="stable").tolist():
            index_by_key.setdefault(self.normalize_key(keys[index]), index)
        kept, merged = np.unique([index_by_key[self.normalize_key(key)] for key in keys], return_inverse=True)
        return merged[indices], [keys[index] for index in kept]

    def read_times(self, table: Table, parse_options: ParseOptions) -> SeriesTimes:
        """Return the time of each row of `table`, as a number or a Unix timestamp, and its series."""
        date_format = None
        if self.time.type == "number":
            times = ColumnReader(table, [self.time], parse_options).read_numbers(self.time)
        else:
            times, date_format = read_times(table, self.time_names, parse_options, self.date_format)
        if np.isnan(times).any():
            index = int(np.isnan(times).argmax())
            row = index if table.row_indices is None else table.row_indices[index]
            names = ", ".join(self.time_names)
            raise InputError(f"{table.source}: row {row + 1} has no time in '{names}': complete or remove the row")
        if date_format and not date_format.has_year:
            raise InputError(
                f"{table.describe_cell(self.time.name, 0)}, which has no year: name all the columns that make up the "
                f"time, as in {format_set_argument('time', value=['DATE', self.time.name])}"
            )
        return SeriesTimes(times, self.group_rows(table)[0], date_format, bool(self.repeats))

    def read_series(
        self,
        table: Table,
        columns: Sequence[Column],
        parse_options: ParseOptions,
        rows: SeriesTimes | None = None,
        known: KnownRows | None = None,
    ) -> list[Series]:
        """Return the series of `columns` in `table`, each from the first to the last value of the first column.

        `rows` is the result of `read_times` for the training table, or None for any other.
        """
        for name in (*self.time_names, *self.series, *(column.name for column in columns)):
            table.get_column_index(name)  # raises if the column is missing
        reader = ColumnReader(table, columns, parse_options, fitting=rows is not None)
        values = np.stack([reader.read_numbers(column) for column in columns], axis=1)
        all_series = _Aligner(
            self, table, columns, rows or self.read_times(table, parse_options), values, known
        ).align()
        if missing_count := sum(np.isnan(series.values).any(axis=1).sum() for series in all_series):
            warn(
                f"{table.source}: {format_count(missing_count, 'step')} of {self.clock} "
                f"{'was' if missing_count == 1 else 'were'} forward-filled as inputs, "
                "and excluded from the labels"
            )
        if known and (incomplete := np.isnan(known.values) & ~np.isnan(values[:, :1])).any():
            row, index = np.argwhere(incomplete)[0].tolist()
            warn(
                f"{table.describe_cell(known.columns[index].name, row)}: known covariates were forward-filled in "
                f"{format_count(int(incomplete.any(axis=1).sum()), 'row')} with a target"
            )
        return all_series

    def format_future_times(self, series: Series, step_count: int) -> list[str]:
        """Return the times of the `step_count` steps that follow `series`, as text."""
        steps = len(series.values) + np.arange(step_count)
        ticks = series.first_tick + series.tick_offset + steps * self.clock.step
        return self.clock.format_ticks(ticks, series.recent_times, series.date_format)


def assign_series_indices(table: Table, key_columns: Sequence[str]) -> tuple[Array, list[tuple[str, ...]]]:
    """Group the rows of `table` by `key_columns`. Return the series index of each row, and the key of each series."""
    indices: Array = np.zeros(table.row_count, int)
    keys: list[tuple[str, ...]] = [()]
    for name in key_columns:
        column = table[name].as_text
        texts, text_indices = np.unique([*column.texts, ""], return_inverse=True)
        pairs, indices = np.unique(indices * len(texts) + text_indices[column.codes], return_inverse=True)
        keys = [(*keys[pair // len(texts)], str(texts[pair % len(texts)])) for pair in pairs.tolist()]
    return indices, keys


class _Aligner:
    """Assigns the rows of `table`, which have the times `rows` and the `values` of `columns`, to steps."""

    def __init__(
        self,
        time_index: TimeIndex,
        table: Table,
        columns: Sequence[Column],
        rows: SeriesTimes,
        values: Array,
        known: KnownRows | None,
    ) -> None:
        self._known = known
        self._time_index, self._table, self._columns, self._values = time_index, table, columns, values
        self._frequency, self._aggregation = time_index.clock, time_index.repeats
        self._has_zero_sums = time_index.is_zero_without_rows
        self._date_format = rows.date_format or DateFormat()
        is_rounded = self._frequency.step < 1 or self._frequency.unit == "number"
        self._tolerance = ROUNDING_TOLERANCE if is_rounded else time_index.bin_tolerance
        self._series_indices = rows.series_indices
        self._times, self._is_repeated_hour = rows.times, np.zeros(table.row_count, bool)
        if self._frequency.unit == "second" and self._frequency.step <= SECONDS_PER_HOUR and not self._aggregation:
            all_values = np.hstack([values, known.values]) if known else values
            self._times, self._is_repeated_hour = _resolve_repeated_hours(rows, all_values)
        self._ticks, self._deviations = self._frequency.to_ticks(self._times, self._date_format, rows.is_binned)
        self._last_tick = self._ticks[~np.isnan(values[:, 0])].max(initial=-np.inf)
        self._is_irregular = np.zeros(table.row_count, bool)
        self._is_future = np.zeros(table.row_count, bool)

    def align(self) -> list[Series]:
        order = np.lexsort((self._times, self._series_indices))
        order = order[~self._is_repeated_hour[order]]
        groups = np.split(order, np.flatnonzero(np.diff(self._series_indices[order])) + 1)
        keys = self._time_index.group_rows(self._table)[1]
        all_series = [self._align_series(key, rows) for key, rows in zip(keys, groups, strict=True)]
        self._report_unused_rows()
        return all_series

    def _align_series(self, key: tuple[str, ...], all_rows: Array) -> Series:
        rows = self._trim_rows(key, all_rows)
        step = self._frequency.step
        origin, is_binned = self._find_origin(rows)
        steps, is_regular = self._find_steps(rows, origin, is_binned)
        self._is_irregular[rows[~is_regular]] = True
        if not is_regular.any():
            raise self._create_misalignment_error(rows[0])
        rows, steps = rows[is_regular], steps[is_regular]
        first_tick, steps = origin + steps[0] * step, steps - steps[0]

        self._validate_density(rows, steps)
        step_values = _aggregate_rows(self._values[rows], steps, self._aggregation)
        if self._has_zero_sums:  # up to the end of the table, since a series has no rows where its sum is 0
            step_values[np.bincount(steps) == 0] = 0
            step_count = int((self._last_tick - first_tick) / step + self._tolerance) + 1
            step_values = np.pad(step_values, ((0, max(step_count - len(step_values), 0)), (0, 0)))
        elif not self._aggregation:
            self._validate_duplicates(rows, self._values[rows], step_values[steps])
        offsets = self._ticks[rows] - (first_tick + steps * step)
        offset = offsets[0] if self._aggregation and (offsets == offsets[0]).all() else 0
        known = self._align_known(key, all_rows, first_tick, len(step_values), is_binned)
        recent_times = self._times[rows[-RECENT_ROW_COUNT:]]
        return Series(key, step_values, first_tick, offset, recent_times, self._date_format, known)

    def _align_known(
        self, key: tuple[str, ...], rows: Array, first_tick: float, step_count: int, is_binned: bool
    ) -> KnownSteps | None:
        """Return the known covariates of the `step_count` steps from `first_tick`, and of the future `rows`.

        They are never summed, since a sum would reveal the number of rows in a step, and so its target.
        """
        if not self._known:
            return None
        steps, is_regular = self._find_steps(rows, first_tick, is_binned)
        is_used = is_regular & (steps >= 0) & (steps < step_count + len(rows))
        rows, steps = rows[is_used], steps[is_used]
        row_values = self._known.values[rows]
        self._require_values(key, self._known.columns, row_values)
        step_values = _aggregate_rows(row_values, steps, "last")
        if not self._aggregation:
            self._validate_duplicates(rows, row_values, step_values[steps])
        elif self._aggregation != "last":
            is_number = [not column.categories for column in self._known.columns]
            step_values = np.where(is_number, _aggregate_rows(row_values, steps, "mean"), step_values)
        return KnownSteps(first_tick, self._frequency.step, step_values)

    def _trim_rows(self, key: tuple[str, ...], rows: Array) -> Array:
        """Return the `rows` of one series from the first to the last value of the first column."""
        observed = np.flatnonzero(~np.isnan(self._values[rows, 0]))
        if len(observed):
            self._is_future[rows[observed[-1] + 1 :]] = True
            rows = rows[observed[0] : observed[-1] + 1]
        self._require_values(key, self._columns, self._values[rows])
        return rows

    def _require_values(self, key: tuple[str, ...], columns: Sequence[Column], values: Array) -> None:
        if (is_empty := np.isnan(values).all(axis=0)).any():
            name, suffix = columns[int(is_empty.argmax())].name, f" for {', '.join(key)}" if key else ""
            raise InputError(f"{self._table.source}: column '{name}' has no number{suffix}")

    def _find_origin(self, rows: Array) -> tuple[float, bool]:
        """Return the tick of a step of `rows`, and whether a row belongs to the step before it, not the nearest."""
        ticks, step = self._ticks[rows], self._frequency.step
        if not self._aggregation:
            origin = ticks[find_typical_index((ticks - ticks[0]) / step)]
            positions = (ticks - origin) / step
            jitter = np.abs(positions - np.round(positions))
            is_daily = self._frequency.unit == "local second" and has_arbitrary_times_of_day(jitter, step)
            if not (is_daily and len(np.unique(ticks // step)) == len(np.unique(ticks))):
                return origin, False
        return self._frequency.get_bin_origin(self._times[rows[0]], self._date_format), True

    def _find_steps(self, rows: Array, origin: float, is_binned: bool) -> tuple[Array, Array]:
        """Return the step of each of `rows`, counted from the tick `origin`, and whether it is aligned to that."""
        positions = (self._ticks[rows] - origin) / self._frequency.step
        steps = (np.floor(positions + self._tolerance) if is_binned else np.round(positions)).astype(int)
        deviations = self._deviations[rows] + (0 if is_binned else np.abs(positions - steps))
        is_regular = deviations <= MAX_JITTER
        if not self._aggregation:  # a step belongs to the time that is nearest to it
            order = np.lexsort((deviations, steps))
            nearest = order[np.searchsorted(steps[order], steps)]
            is_regular &= self._times[rows] == self._times[rows[nearest]]
        return steps, is_regular

    def _format_resample_hint(self) -> str:
        step_hint = format_set_argument("step", value=str(self._frequency))
        return f"{step_hint} {format_set_argument('repeats', value='mean')}"

    def _describe_time(self, row: int) -> str:
        return self._table.describe_cell(self._time_index.time.name, row)

    def _validate_density(self, rows: Array, steps: Array) -> None:
        if steps[-1] > (MAX_STEPS_PER_SUMMED_ROW if self._has_zero_sums else MAX_STEPS_PER_ROW) * len(rows):
            intervals = np.diff(steps)
            raise InputError(
                f"{self._describe_time(rows[intervals.argmax() + 1])}, {intervals.max():,} steps of {self._frequency} "
                "after the previous time, so most steps have no row: correct it, or train with a longer step than in "
                f"{self._format_resample_hint()}"
            )

    def _validate_duplicates(self, rows: Array, row_values: Array, step_values: Array) -> None:
        """Require the `row_values` of `rows` to equal the `step_values` that were kept for their steps."""
        is_equal = _compare_rows(step_values, row_values)
        if not is_equal.all():
            raise InputError(
                f"{self._describe_time(rows[is_equal.argmin()])}, as does a row with other values. If a column "
                f"identifies several series, train with {format_set_argument('series', value='COLUMN')}; to aggregate "
                f"such rows, with {format_set_argument('repeats', value='mean')}, or sum or last, and with a "
                f"step, as in {format_set_argument('step', value='1 day')}"
            )

    def _create_misalignment_error(self, row: int) -> InputError:
        return InputError(
            f"{self._describe_time(row)}, which is not aligned to the step of {self._frequency}. To resample the rows, "
            f"train with {self._format_resample_hint()}, or another step, or sum"
        )

    def _find_former_calendar_rows(self) -> Array:
        """Return a mask of the rows outside business hours that precede the weeks from which those are inferred."""
        is_recent = self._times > self._times.max() - RECENT_WEEK_COUNT * SECONDS_PER_WEEK
        return np.asarray(np.isinf(self._deviations) & ~is_recent & (not self._aggregation))

    def _report_unused_rows(self) -> None:
        """Warn of each kind of row whose values are in no series, and reject many irregular rows."""
        has_value = ~np.isnan(self._values)
        irregular_rows = np.flatnonzero(self._is_irregular & has_value.any(axis=1))
        misaligned_rows = irregular_rows[~self._find_former_calendar_rows()[irregular_rows]]
        if len(misaligned_rows) > max(2, MAX_IRREGULAR_FRACTION * self._table.row_count):
            raise self._create_misalignment_error(misaligned_rows[0])
        if len(irregular_rows):
            warn(
                f"{self._describe_time(irregular_rows[0])}, which is not a step of {self._frequency}: left out "
                f"{format_count(len(irregular_rows), 'such row')}. To use all rows, train with another data.step and "
                "with data.repeats"
            )
        if len(repeated_rows := np.flatnonzero(self._is_repeated_hour)):
            warn(
                f"{self._describe_time(repeated_rows[0])} a second time, as when daylight saving ends: left out "
                f"{format_count(len(repeated_rows), 'such row')}. To use all rows, name the zone, as in "
                f"{format_set_argument('time_zone', value='America/New_York')}"
            )
        future_values = has_value[self._is_future]
        if names := [column.name for column, mask in zip(self._columns, future_values.T, strict=True) if mask.any()]:
            warn(
                f"{self._table.source}: the future values of {', '.join(names)}, in "
                f"{format_count(int(future_values.any(axis=1).sum()), 'row')} after the last value of "
                f"{self._columns[0].name}, are not used: the model reads only past values, except of "
                "data.known_covariates"
            )


def _compare_rows(first: Array, second: Array) -> Array:
    """Return whether each pair of rows is equal, with NaN equal to itself."""
    return np.asarray(((first == second) | (np.isnan(first) & np.isnan(second))).all(axis=1))


def _resolve_repeated_hours(rows: SeriesTimes, values: Array) -> tuple[Array, Array]:
    """Find the second occurrences of wall-clock times in the hour that repeats when daylight saving ends.

    Return the times, in which those rows are an hour later if the zone is known, and else a mask of them.
    """
    assert rows.date_format
    times, is_repeated = rows.times.copy(), np.zeros(len(rows.times), bool)
    file_order = np.arange(len(times)) * (1 if np.sign(np.diff(times)).sum() >= 0 else -1)
    order = np.lexsort((file_order, times, rows.series_indices))
    is_duplicate = (np.diff(times[order]) == 0) & (np.diff(rows.series_indices[order]) == 0)
    first_rows, second_rows = order[:-1][is_duplicate], order[1:][is_duplicate]
    if rows.date_format.zone:
        later_times = times[second_rows] + SECONDS_PER_HOUR
        is_same_local_time = rows.date_format.to_local(later_times) == rows.date_format.to_local(times[second_rows])
        times[second_rows[is_same_local_time & ~np.isin(later_times, times)]] += SECONDS_PER_HOUR
    else:
        seconds_of_week = (times[second_rows] - FIRST_MONDAY) % (7 * SECONDS_PER_DAY)
        sunday_hours = (seconds_of_week - 6 * SECONDS_PER_DAY) // SECONDS_PER_HOUR
        is_change = np.isin(sunday_hours, (1, 2, 3)) & ~_compare_rows(values[first_rows], values[second_rows])
        months = to_datetime64(times[second_rows], "M").astype(int) % 12 + 1
        is_repeated[second_rows] = is_change & np.isin(months, CLOCK_CHANGE_MONTHS)
    return times, is_repeated


def _aggregate_rows(row_values: Array, steps: Array, aggregation: DuplicateAggregation | None) -> Array:
    """Return one row per step, or NaN for a step without values. By default the last row of a step is kept."""
    shape = (steps[-1] + 1, row_values.shape[1])
    if aggregation not in ("mean", "sum"):
        step_values = np.full(shape, np.nan)
        step_values[steps] = row_values
        return step_values
    totals, counts = np.zeros((2, *shape))
    np.add.at(totals, steps, np.nan_to_num(row_values))
    np.add.at(counts, steps, ~np.isnan(row_values))
    return np.where(counts > 0, totals / (np.maximum(counts, 1) if aggregation == "mean" else 1), np.nan)


def forward_fill(values: Array) -> Array:
    """Replace each NaN by the previous value of its column, to avoid leakage. Leading NaNs take the first value."""
    is_observed = ~np.isnan(values)
    indices = np.where(is_observed, np.arange(len(values))[:, None], is_observed.argmax(axis=0))
    return np.take_along_axis(values, np.maximum.accumulate(indices, axis=0), axis=0)
