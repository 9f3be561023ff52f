"""What a forecast model records of its training series, so that evaluation scores only later steps."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn
from leafsolve.config import Options
from leafsolve.data.sequences.forecast import ForecastOptions, get_windows
from leafsolve.data.sequences.series import KnownSteps, Series, forward_fill

MAX_SAVED_VALUES = 2**21  # of all series; they are part of the JSON header of a model file


class SeriesHistory(Options):
    """The end of one series of the training file."""

    key: list[str]
    last_tick: float  # of its last step
    trained_tick: float  # of the last step that was a training label, and so precedes the validation steps
    values: str = ""  # the last window, as base64 of little-endian float64
    known: str = ""  # the known covariates of that window, likewise
    negative_ticks: list[float | None]  # of each target's first negative value

    def get_negative_ticks(self) -> Array:
        """Return `negative_ticks`, with infinity for a target that is never negative."""
        return np.array([np.inf if tick is None else tick for tick in self.negative_ticks])

    def prepend_known(self, series: Series) -> Series:
        """Return `series`, with the saved known covariates for the steps that were prepended to it."""
        if not (series.known and self.known):
            return series
        first_tick, step, values = series.known
        saved = _decode_values(self.known, values.shape[1])
        saved_steps = KnownSteps(self.last_tick - (len(saved) - 1) * step, step, saved)
        prefix = saved_steps.select_steps(series.first_tick, round((first_tick - series.first_tick) / step))
        return replace(series, known=KnownSteps(series.first_tick, step, np.concatenate([prefix, values])))

    def decode_values(self, column_count: int) -> Array:
        """Return the (steps, columns) values of the last window."""
        return _decode_values(self.values, column_count)

    def prepend_to(self, series: Series, step: float) -> Series:
        """Return `series`, preceded by the steps of the last window that it lacks."""
        saved = self.decode_values(series.values.shape[1])
        gap = round((series.first_tick - self.last_tick) / step) - 1  # negative if they overlap
        if abs(gap) >= len(saved):
            return series
        prefix = np.pad(saved[: len(saved) + gap], ((0, max(gap, 0)), (0, 0)), constant_values=np.nan)
        return _prepend_steps(series, prefix, step)

    def matches(self, series: Series, step: float) -> bool:
        """Return whether the first column of `series` has the value at the last step that this history has."""
        index = round((self.last_tick - series.first_tick) / step)
        saved = self.decode_values(series.values.shape[1])
        return 0 <= index < len(series.values) and (not len(saved) or saved[-1, 0] == series.values[index, 0])


def _encode_values(values: Array) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


def _decode_values(text: str, column_count: int) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f8").reshape(-1, column_count)


def _encode_last_known(series: Series, length: int) -> str:
    if not series.known:
        return ""
    return _encode_values(forward_fill(series.known.select_steps(series.first_tick, len(series.values)))[-length:])


def add_saved_signs(
    forecast: ForecastOptions, all_series: Sequence[Series], histories: Sequence[SeriesHistory]
) -> list[Series]:
    """Return `all_series` with the negative values that training saw, which a later file may not include."""
    normalize_key = forecast.timing.normalize_key
    ticks_by_key = {normalize_key(history.key): history.get_negative_ticks() for history in histories}
    return [
        replace(series, saved_negative_ticks=ticks_by_key.get(normalize_key(series.key), np.inf))
        for series in all_series
    ]


def _prepend_steps(series: Series, values: Array, step: float) -> Series:
    first_tick = series.first_tick - len(values) * step
    return replace(series, values=np.concatenate([values, series.values]), first_tick=first_tick)


def record_histories(train: Dataset) -> list[SeriesHistory]:
    """Return the history of each series that the windows `train` were cut from."""
    windows = get_windows(train)
    forecast, indices = windows.forecast, train.get_source_indices(np.arange(len(train)))
    step = forecast.timing.clock.step
    trained_ticks = np.array([series.first_tick for series in windows.series]) - step
    label_ticks = windows.ticks[windows.ends[indices] + forecast.horizon - 1]
    np.maximum.at(trained_ticks, windows.series_indices[indices], label_ticks)
    last_windows = (forecast.fill_missing_steps(series.values)[-forecast.length :] for series in windows.series)
    known = windows.series[0].known
    column_count = windows.values.shape[1] + (known.values.shape[1] if known else 0)
    has_values = len(windows.series) * forecast.length * column_count <= MAX_SAVED_VALUES
    return [
        SeriesHistory(
            key=list(series.key),
            last_tick=series.first_tick + (len(series.values) - 1) * step,
            trained_tick=trained_tick,
            values=_encode_values(last_window) if has_values else "",
            known=_encode_last_known(series, forecast.length) if has_values else "",
            negative_ticks=[
                None if tick == np.inf else tick for tick in series.find_negative_ticks(forecast.targets, step).tolist()
            ],
        )
        for series, trained_tick, last_window in zip(windows.series, trained_ticks.tolist(), last_windows, strict=True)
    ]


def select_later_windows(dataset: Dataset, boundary_ticks: Sequence[float]) -> Dataset:
    """Return the windows of `dataset` whose horizons start after the one of `boundary_ticks` for their series."""
    windows, indices = get_windows(dataset), dataset.get_source_indices(np.arange(len(dataset)))
    distances = windows.ticks[windows.ends[indices]] - np.take(boundary_ticks, windows.series_indices[indices])
    return replace(dataset, indices=indices[distances > windows.forecast.timing.clock.step / 2])


def build_evaluation_windows(
    forecast: ForecastOptions, all_series: Sequence[Series], histories: Sequence[SeriesHistory], source_name: str
) -> Dataset:
    """Return the windows that forecast steps after the training file, or if there are none, the untrained steps."""
    step = forecast.timing.clock.step
    history_by_key = {forecast.timing.normalize_key(history.key): history for history in histories}
    final_tick = max(history.last_tick for history in histories)
    start_tick = min(series.first_tick for series in all_series)
    extended, last_ticks, trained_ticks = [], [], []
    for series in all_series:
        history = history_by_key.get(forecast.timing.normalize_key(series.key))
        last_ticks.append(max(history.last_tick, history.trained_tick) if history else final_tick)
        trained_ticks.append(history.trained_tick if history else -np.inf)
        if history and forecast.timing.is_zero_without_rows:
            zero_count = max(round((series.first_tick - max(start_tick, history.last_tick + step)) / step), 0)
            series = _prepend_steps(series, np.zeros((zero_count, series.values.shape[1])), step)
        series = history.prepend_known(history.prepend_to(series, step)) if history else series
        earlier_count = round((last_ticks[-1] - series.first_tick) / step) + 1
        later_count = len(series.values) - max(earlier_count, forecast.min_length)
        padding = forecast.horizon - later_count if 0 < later_count < forecast.horizon else 0  # completes one horizon
        extended.append(replace(series, values=np.pad(series.values, ((0, padding), (0, 0)), constant_values=np.nan)))
    dataset = forecast.build_labelled_windows(extended, source_name)
    if later := select_later_windows(dataset, last_ticks):
        return later
    if untrained := select_later_windows(dataset, trained_ticks):
        warn(f"{source_name}: has no steps after the training file, so those that were not trained on are scored")
        return untrained
    raise InputError(
        f"{source_name}: the model was trained on all of its times, so there is nothing to score: pass a file with "
        "steps after the end of the training file"
    )
