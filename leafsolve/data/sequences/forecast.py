"""Windows of time series. Each is labelled with the following steps, and standardized by its own statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from leafsolve.base.arrays import LABEL_MASK_NAME, Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn
from leafsolve.config import Options
from leafsolve.config.types import FloatList, PositiveInt
from leafsolve.data.sequences.baseline import Baseline
from leafsolve.data.sequences.series import Series, TimeIndex, forward_fill

MAX_BASELINE_CHUNK_SIZE = 2**16  # steps of all the windows in one call


class ForecastOptions(Options):
    """The first `targets` columns are forecast for `horizon` steps, from `length` steps of all columns."""

    timing: TimeIndex
    targets: PositiveInt
    length: PositiveInt
    horizon: PositiveInt
    season: PositiveInt
    floors: FloatList  # added to the standard deviation of each column's window, which may be 0
    fills_by_season: bool = False  # whether a missing input takes the value of the last season, not of the last step
    masks_labels: bool = True  # in format 2, a missing step of a mostly observed horizon was a forward-filled label
    clips_negative: bool = True  # whether a target that has never been negative is forecast as at least 0
    baseline: Baseline | None = None  # if set, the net's output is a correction of its forecast

    @property
    def min_length(self) -> int:
        """The number of steps of a series that a window needs before its horizon. The rest may be padding."""
        return self.baseline.min_length if self.baseline else self.length

    @property
    def output_count(self) -> int:
        return self.targets * self.horizon

    def fill_missing_steps(self, values: Array) -> Array:
        """Return the (steps, columns) `values` of one series, with earlier values in place of NaN."""
        if self.fills_by_season:
            padded = np.pad(values, ((0, -len(values) % self.season), (0, 0)), constant_values=np.nan)
            seasons = padded.reshape(-1, self.season * values.shape[1])
            has_earlier_value = np.logical_or.accumulate(~np.isnan(seasons))
            values = np.where(has_earlier_value, forward_fill(seasons), np.nan).reshape(padded.shape)[: len(values)]
        return forward_fill(values)

    def build_last_windows(self, all_series: Sequence[Series], source_name: str) -> Dataset:
        """Return the last window of each series. A shorter series is padded with its first row."""
        padded = [np.pad(series.values, ((self.length, 0), (0, 0)), constant_values=np.nan) for series in all_series]
        if short_count := sum(len(series.values) < self.min_length for series in all_series):
            warn(f"{source_name}: the model reads {self.min_length} steps, so {short_count} of the series were padded")
        ends = np.cumsum(list(map(len, padded)))
        return Dataset({"data": self._create_windows(all_series, padded, ends, np.arange(len(ends)))}, source_name)

    def build_labelled_windows(self, all_series: Sequence[Series], source_name: str) -> Dataset:
        """Return every window that has a value among its inputs and one in its horizon."""
        series_values = [series.values for series in all_series]
        step_counts = np.array(list(map(len, series_values)))
        ends, series_indices = self._find_labelled_windows(step_counts, np.concatenate(series_values))
        if not len(ends):
            raise InputError(
                f"{source_name}: a window and its horizon need {self.min_length} + {self.horizon} steps with values, "
                f"but the longest series has {step_counts.max()}"
            )
        windows = self._create_windows(all_series, series_values, ends, series_indices)
        arrays = {"data": windows, "label": replace(windows, content="labels")}
        if self.masks_labels:
            arrays[LABEL_MASK_NAME] = replace(windows, content="mask")
        return Dataset(arrays, source_name)

    def _create_windows(
        self, all_series: Sequence[Series], series_values: Sequence[Array], ends: Array, series_indices: Array
    ) -> ForecastWindows:
        values = np.concatenate(list(map(self.fill_missing_steps, series_values)))
        raw_targets = np.concatenate(series_values)[:, : self.targets]
        boundaries = np.cumsum([0, *map(len, series_values)])
        starts, remaining_counts = boundaries[series_indices], boundaries[series_indices + 1] - ends
        lower_bounds = self._compute_lower_bounds(all_series, series_indices, remaining_counts)
        baselines = np.full((len(ends), self.output_count if self.baseline else 0), np.nan)
        return ForecastWindows(
            self, all_series, values, raw_targets, starts, ends, series_indices, lower_bounds, baselines
        )

    def _compute_lower_bounds(
        self, all_series: Sequence[Series], series_indices: Array, remaining_counts: Array
    ) -> Array:
        """Return (windows, targets) bounds, for windows that end `remaining_counts` steps before their series."""
        step = self.timing.clock.step
        end_ticks = np.array([series.first_tick + step * len(series.values) for series in all_series])
        horizon_ticks = end_ticks[series_indices] - step * remaining_counts
        negative_ticks = np.array([series.find_negative_ticks(self.targets, step) for series in all_series])
        is_signed = negative_ticks[series_indices] < horizon_ticks[:, None] - step / 2
        return np.where(is_signed | (not self.clips_negative), -np.inf, 0)

    def _find_labelled_windows(self, step_counts: Array, values: Array) -> tuple[Array, Array]:
        """Return the end of each window within the concatenated series `values`, and the index of its series."""
        series_indices = np.repeat(np.arange(len(step_counts)), step_counts)
        series_ends = np.cumsum(step_counts)[series_indices]
        series_starts = series_ends - step_counts[series_indices]
        steps = np.arange(len(values))
        ends = steps[(steps >= series_starts + self.min_length) & (steps + self.horizon <= series_ends)]
        is_observed = ~np.isnan(values[:, : self.targets])
        counts = np.cumsum(np.append(0, is_observed.any(axis=1) if self.masks_labels else is_observed.all(axis=1)))
        label_counts = counts[ends + self.horizon] - counts[ends]
        if self.masks_labels:
            window_starts = np.maximum(ends - self.length, series_starts[ends])
            ends = ends[(label_counts > 0) & (counts[ends] > counts[window_starts])]
        else:
            ends = ends[2 * label_counts > self.horizon]
        return ends, series_indices[ends]


@dataclass(frozen=True, eq=False)
class ForecastWindows:
    """A lazy array of (columns, length) windows, or of the targets' concatenated horizons or their masks."""

    forecast: ForecastOptions
    series: Sequence[Series]
    values: Array  # all series concatenated and forward-filled
    raw_targets: Array  # the target columns of all series, with NaN for missing values
    starts: Array  # the first step of each window's series, which pads a window that starts before it
    ends: Array  # the first step of each window's horizon
    series_indices: Array  # the series of each window
    lower_bounds: Array  # (windows, targets): 0 if the target has no negative value before the horizon, else -inf
    baselines: Array  # (windows, outputs): caches the baseline forecasts, and is NaN until they are computed
    content: Literal["inputs", "labels", "mask"] = "inputs"

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.content != "inputs":
            return len(self.ends), self.forecast.output_count
        return len(self.ends), self.values.shape[1], self.forecast.length

    @property
    def ticks(self) -> Array:
        """The time of each of the concatenated steps of labelled windows."""
        step = self.forecast.timing.clock.step
        return np.concatenate([series.first_tick + step * np.arange(len(series.values)) for series in self.series])

    def _gather_steps(self, values: Array, indices: Any, offsets: Array) -> Array:
        """Return (windows, columns, steps) of `values`, at `offsets` from the ends of the windows `indices`."""
        steps = np.maximum(self.ends[indices, None] + offsets, self.starts[indices, None])
        return np.asarray(values[steps]).swapaxes(-1, -2)

    def _gather_targets(self, values: Array, indices: Any, offsets: Array) -> Array:
        targets = self._gather_steps(values[:, : self.forecast.targets], indices, offsets)
        return targets.reshape(*targets.shape[:-2], self.forecast.output_count)

    def _read_windows(self, indices: Any) -> tuple[Array, Array, Array]:
        """Return the raw windows `indices`, their standard deviations and their means."""
        windows = self._gather_steps(self.values, indices, np.arange(-self.forecast.length, 0))
        stds = windows.std(axis=-1, keepdims=True) + np.array(self.forecast.floors)[:, None]
        return windows, stds, windows.mean(axis=-1, keepdims=True)

    def _read_target_windows(self, indices: Any) -> Array:
        return self._gather_steps(self.values[:, : self.forecast.targets], indices, np.arange(-self.forecast.length, 0))

    def _predict_baseline(self, baseline: Baseline, indices: Any) -> Array:
        """Return the forecasts for `indices`. Chunks are fixed, so their rounding does not depend on the batches."""
        chunk_size = max(MAX_BASELINE_CHUNK_SIZE // (self.forecast.length * self.forecast.targets), 1)
        positions = np.arange(*indices.indices(len(self.ends))) if isinstance(indices, slice) else np.ravel(indices)
        for index in np.unique(positions[np.isnan(self.baselines[positions, 0])] // chunk_size):
            chunk = slice(index * chunk_size, (index + 1) * chunk_size)
            windows = self._read_target_windows(chunk)
            forecasts = baseline.predict(windows.reshape(-1, self.forecast.length), self.forecast.horizon)
            self.baselines[chunk] = forecasts.reshape(len(windows), -1)
        return np.array(self.baselines[indices])

    def get_output_scaling(self, indices: Any) -> tuple[Array, Array]:
        """Return the factor and the offset that convert the outputs for `indices` to the targets' units."""
        if baseline := self.forecast.baseline:
            errors = baseline.compute_naive_error(self._read_target_windows(indices), self.forecast.season)
            factor = (errors + self.forecast.floors[: self.forecast.targets]).repeat(self.forecast.horizon, axis=-1)
            return factor, self._predict_baseline(baseline, indices)
        factor, offset = (
            statistic[..., : self.forecast.targets, 0].repeat(self.forecast.horizon, axis=-1)
            for statistic in self._read_windows(indices)[1:]
        )
        return factor, offset

    def get_lower_bounds(self, indices: Any) -> Array:
        """Return the smallest valid forecast for each output of the windows `indices`."""
        return np.asarray(self.lower_bounds[indices].repeat(self.forecast.horizon, axis=-1))

    def decode_output(self, output: Array, indices: Any) -> Array:
        """Return the net's `output` for the windows `indices` in the targets' units. Only finite values are clipped."""
        factor, offset = self.get_output_scaling(indices)
        values = output.reshape(factor.shape) * factor + offset
        clipped = np.maximum(values, self.get_lower_bounds(indices))
        return np.asarray(np.where(np.isfinite(values), clipped, values))

    def get_future_targets(self, indices: Any) -> Array:
        """Return the horizons of the windows `indices` in the targets' units, with NaN for missing values."""
        return self._gather_targets(self.raw_targets, indices, np.arange(self.forecast.horizon))

    def predict_seasonal_naive(self, indices: Any) -> Array:
        """Return the forecast that repeats the last season, for the windows `indices`."""
        season = self.forecast.season
        return self._gather_targets(self.values, indices, np.arange(self.forecast.horizon) % season - season)

    def __getitem__(self, indices: Any) -> Array:
        if self.content == "mask":
            return np.asarray(~np.isnan(self.get_future_targets(indices)), np.float32)
        if self.content == "labels":
            factor, offset = self.get_output_scaling(indices)
            targets = self._gather_targets(self.values, indices, np.arange(self.forecast.horizon))
            return np.asarray((targets - offset) / factor, np.float32)
        windows, stds, means = self._read_windows(indices)
        return np.asarray((windows - means) / stds, np.float32)


def get_windows(dataset: Dataset) -> ForecastWindows:
    """Return the inputs of a dataset of time series."""
    windows = dataset.arrays["data"]
    assert isinstance(windows, ForecastWindows)
    return windows
