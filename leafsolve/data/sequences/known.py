"""The inputs of a forecast whose future is known: known covariates and calendar features."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count
from leafsolve.config import Options
from leafsolve.data.sequences.calendar import CalendarField, compute_calendar_field, encode_calendar_field
from leafsolve.data.sequences.forecast import ForecastOptions, get_windows
from leafsolve.data.sequences.series import KnownRows, Series, forward_fill
from leafsolve.data.tables.columns import MISSING_CODE, Column, ColumnReader, FeatureMatrix, warn_if_uninformative
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.table import Table

KNOWN_ARRAY_NAME = "known"


class KnownInputs(Options):
    """Builds the array `known`, of shape (windows, features, length + horizon)."""

    columns: list[Column] = []  # noqa: RUF012
    sparse_names: list[str] = []  # noqa: RUF012 (of the categorical columns in which an empty cell means "none")
    calendar: list[CalendarField] = []  # noqa: RUF012

    @property
    def is_empty(self) -> bool:
        return not (self.columns or self.calendar)

    def read_rows(self, table: Table, parse_options: ParseOptions) -> KnownRows | None:
        """Return the standardized number or the category code of each cell of `columns`, with NaN if it is missing."""
        if not self.columns:
            return None
        reader = ColumnReader(table, self.columns, parse_options)
        return KnownRows(self.columns, np.stack([self._read_column(reader, column) for column in self.columns], axis=1))

    def _read_column(self, reader: ColumnReader, column: Column) -> Array:
        values = reader(column)
        if not column.categories:
            return values
        is_sparse, is_missing = column.name in self.sparse_names, values == MISSING_CODE
        if not is_missing.all():
            warn_if_uninformative(reader.table, column, values)
        return np.where(is_missing & (not is_sparse), np.nan, values)

    def add_to_windows(self, dataset: Dataset) -> Dataset:
        """Return the labelled windows `dataset` with the array `known`."""
        if self.is_empty:
            return dataset
        windows = get_windows(dataset)
        return self._add_array(dataset, windows.ticks[windows.ends])

    def add_to_last_windows(self, dataset: Dataset) -> Dataset:
        """Return the last windows `dataset` with the array `known`. Their horizons must have all of `columns`."""
        if self.is_empty:
            return dataset
        windows = get_windows(dataset)
        step = windows.forecast.timing.clock.step
        horizon_ticks = [series.first_tick + len(series.values) * step for series in windows.series]
        for series, tick in zip(windows.series, horizon_ticks, strict=True):
            self._require_future(windows.forecast, series, tick, dataset.source)
        return self._add_array(dataset, np.array(horizon_ticks))

    def _require_future(self, forecast: ForecastOptions, series: Series, horizon_tick: float, source_name: str) -> None:
        if not series.known:
            return
        missing = np.argwhere(np.isnan(series.known.select_steps(horizon_tick, forecast.horizon)))
        if len(missing):
            step_index, column_index = missing[0].tolist()
            times = forecast.timing.format_future_times(series, forecast.horizon)
            suffix = f" for {', '.join(series.key)}" if series.key else ""
            raise InputError(
                f"{source_name}: the known covariate '{self.columns[column_index].name}' has no value at "
                f"{times[step_index]}{suffix}. Give it in rows with an empty target, for the "
                f"{format_count(forecast.horizon, 'step')} from {times[0]} to {times[-1]}"
            )

    def _add_array(self, dataset: Dataset, horizon_ticks: Array) -> Dataset:
        """`horizon_ticks` has the first step of each window's horizon."""
        windows = get_windows(dataset)
        forecast, step = windows.forecast, windows.forecast.timing.clock.step
        first_ticks = np.array([series.first_tick for series in windows.series]) - forecast.length * step
        step_counts = np.array([forecast.length + len(series.values) + forecast.horizon for series in windows.series])
        parts = [
            self._encode_steps(forecast, series, first_tick, step_count)
            for series, first_tick, step_count in zip(windows.series, first_ticks, step_counts, strict=True)
        ]
        columns = np.concatenate(parts, axis=1)
        widths = [len(column.categories or ()) for column in self.columns]
        features = FeatureMatrix(columns.shape[1], widths + [0] * (len(columns) - len(widths)), columns)
        offsets = np.round((horizon_ticks - first_ticks[windows.series_indices]) / step).astype(int)
        starts = (np.cumsum(step_counts) - step_counts)[windows.series_indices] + offsets - forecast.length
        known = KnownWindows(features, starts, forecast.length + forecast.horizon)
        return replace(dataset, arrays={**dataset.arrays, KNOWN_ARRAY_NAME: known})

    def _encode_steps(self, forecast: ForecastOptions, series: Series, first_tick: float, step_count: int) -> Array:
        """Return (columns, steps) of `columns`, forward-filled, followed by the calendar features."""
        frequency = forecast.timing.clock
        parts = [forward_fill(series.known.select_steps(first_tick, step_count)).T] if series.known else []
        ticks = first_tick + frequency.step * np.arange(step_count)
        for field in self.calendar:
            parts.append(
                encode_calendar_field(field, compute_calendar_field(field, ticks, frequency, series.date_format))
            )
        return np.concatenate(parts, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class KnownWindows:
    """A lazy array, whose sample i is the transpose of `features[starts[i] : starts[i] + size]`."""

    features: FeatureMatrix
    starts: Array
    size: int

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts), self.features.shape[1], self.size

    def __getitem__(self, indices: Any) -> Array:
        steps = self.starts[indices, None] + np.arange(self.size)
        return np.asarray(self.features[steps.ravel()]).reshape(*steps.shape, -1).swapaxes(-1, -2)
