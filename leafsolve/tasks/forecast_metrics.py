"""A forecast's errors, the calibration of its intervals, and the examples that plots show."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.sequences.forecast import ForecastWindows, get_windows
from leafsolve.tasks.calibration import MAX_CALIBRATION_SCORES, Calibration, IntervalBasis
from leafsolve.tasks.intervals import describe_calibration

PRIOR_GROWTH_EXPONENT = 0.25  # without evidence, errors grow with this power of the horizon step
PRIOR_WINDOW_COUNT = 10  # the number of non-overlapping windows whose evidence equals that prior
SHORT_VALIDATION_MARGIN = 2.0  # intervals widen by this fraction, divided by the square root of the sample count
MAX_PLOTTED_SERIES = 6
PLOTTED_LEVEL = 0.9


def compute_forecast_basis(
    windows: ForecastWindows, indices: Any, predictions: Array, calibration: Calibration | None
) -> IntervalBasis:
    """Return intervals that scale with each of the windows `indices`, and by `calibration` with the horizon step."""
    step_scales = np.array((calibration and calibration.step_scales) or 1.0)
    scale = windows.get_output_scaling(indices)[0] * step_scales
    return IntervalBasis(predictions, predictions, scale, windows.get_lower_bounds(indices))


def fit_forecast_calibration(windows: ForecastWindows, indices: Array, predictions: Array) -> Calibration | None:
    """Pool the scores of all steps and series. A target value that several windows share counts as one sample."""
    horizon, target_count = windows.forecast.horizon, windows.forecast.targets
    if not np.isfinite(predictions).all():
        return None
    scores = compute_forecast_basis(windows, indices, predictions, None).compute_scores(
        windows.get_future_targets(indices)
    )
    steps = np.unique(windows.ends[indices, None] + np.arange(horizon))
    sample_counts = (~np.isnan(windows.raw_targets[steps])).sum(axis=0)
    step_scales, calibrations = [], []
    for target_scores in scores.reshape(-1, target_count, horizon).swapaxes(0, 1):
        step_scales.append(_fit_step_scales(target_scores, sample_counts.min() / horizon))
        pooled = (target_scores / step_scales[-1])[~np.isnan(target_scores)]
        if not (calibration := Calibration.from_scores(pooled[:, None], np.ones(len(pooled)), sample_counts.min())):
            return None
        calibrations.append(calibration)
    # A short validation period, which also selected the weights, understates the errors of later periods.
    inflation = 1 + SHORT_VALIDATION_MARGIN / np.sqrt(sample_counts.min())
    return Calibration(
        ranks=calibrations[0].ranks,
        scores=np.hstack([calibration.scores for calibration in calibrations]).tolist(),
        step_scales=(inflation * np.concatenate(step_scales)).tolist(),
    )


def _fit_step_scales(scores: Array, window_count: float) -> Array:
    """Return the relative mean of `scores` at each step, shrunk toward the prior by how small `window_count` is."""
    prior = np.arange(1, scores.shape[1] + 1) ** PRIOR_GROWTH_EXPONENT
    prior /= prior.mean()
    means = np.ma.masked_invalid(scores).mean(axis=0)
    measured = (means / means.mean()).filled(prior) if means.count() and means.any() else prior
    return np.asarray(np.average([measured, prior], axis=0, weights=[window_count, PRIOR_WINDOW_COUNT]).round(6))


def describe_forecasts(
    dataset: Dataset, indices: Array, predictions: Array, calibration: Calibration | None, target_names: list[str]
) -> list[dict[str, Any]]:
    """Return the plot data of each target of the windows `indices`, up to `MAX_PLOTTED_SERIES`."""
    windows = get_windows(dataset)
    options, time_index = windows.forecast, windows.forecast.timing
    curves = {"forecast": predictions, "naive": windows.predict_seasonal_naive(indices)}
    if calibration and calibration.supports_level(PLOTTED_LEVEL):
        margins = calibration.get_margins(PLOTTED_LEVEL).repeat(options.horizon)
        basis = compute_forecast_basis(windows, indices, predictions, calibration)
        curves["lower"], curves["upper"] = basis.widen(margins)
    history_length = max(3 * options.horizon, 2 * options.season, 16)
    examples = []
    for row, target in list(np.ndindex(len(indices), options.targets))[:MAX_PLOTTED_SERIES]:
        series = windows.series[int(windows.series_indices[indices[row]])]
        end = len(series.values)
        if "label" in dataset.arrays:
            elapsed_ticks = windows.ticks[windows.ends[indices[row]]] - series.first_tick
            end = round(float(elapsed_ticks / time_index.clock.step))
        values = [None if np.isnan(value) else value for value in series.values[:, target].tolist()]
        example = {
            "series": ", ".join(series.key),
            "target": target_names[target],
            "start": time_index.format_future_times(replace(series, values=series.values[:end]), 1)[0],
            "level": PLOTTED_LEVEL,
            "history": values[:end][-history_length:],
            "actual": values[end : end + options.horizon],
        }
        horizons = {name: curve[row].reshape(options.targets, -1)[target].tolist() for name, curve in curves.items()}
        examples.append(example | horizons)
    return examples


class ForecastMetrics:
    """MAE and RMSE in the targets' units over the steps that have a value, and those of the seasonal naive forecast.

    `calibration` is the model's own, which its plotted intervals use if it has one.
    """

    def __init__(
        self, dataset: Dataset, group: ProcessGroup, calibration: Calibration | None, target_names: list[str]
    ) -> None:
        self._dataset, self._windows = dataset, get_windows(dataset)
        self._group = group
        self._calibration = calibration
        self._target_names = target_names
        self._pending_indices = np.asarray(dataset.select_range(group.get_local_range(len(dataset))).indices)
        self._sums = np.zeros((3, 2))  # of |error| to the powers 0, 1 and 2, for the model and the naive forecast

        indices = np.sort(np.asarray(dataset.select_range(range(len(dataset))).indices))
        output_count = self._windows.forecast.output_count
        is_last = np.diff(self._windows.series_indices[indices], append=-1) != 0
        self._plotted_indices = indices[is_last][:MAX_PLOTTED_SERIES]
        sampled_indices = np.random.default_rng(0).permutation(indices)[: MAX_CALIBRATION_SCORES // output_count]
        self._saved_indices = np.union1d(sampled_indices, self._plotted_indices)
        self._predictions = np.zeros((len(self._saved_indices), output_count))

    def add_batch(self, output: Array) -> None:
        indices, self._pending_indices = np.split(self._pending_indices, [len(output)])
        predictions = self._windows.decode_output(output, indices)
        targets = self._windows.get_future_targets(indices)
        errors = np.stack([predictions, self._windows.predict_seasonal_naive(indices)]) - targets
        absolute_errors = np.abs(errors)[:, ~np.isnan(targets)]
        self._sums += [(absolute_errors**power).sum(axis=1) for power in range(3)]
        rows = np.searchsorted(self._saved_indices, indices).clip(max=len(self._saved_indices) - 1)
        is_saved = self._saved_indices[rows] == indices
        self._predictions[rows[is_saved]] = predictions[is_saved]

    def compute_results(self) -> dict[str, Any]:
        counts, absolute_sums, squared_sums = self._group.all_reduce_sum(self._sums)
        mae, naive_mae = (absolute_sums / counts).tolist()
        rmse, naive_rmse = np.sqrt(squared_sums / counts).tolist()
        predictions = self._group.all_reduce_sum(self._predictions)
        calibration = fit_forecast_calibration(self._windows, self._saved_indices, predictions)
        plotted = predictions[np.searchsorted(self._saved_indices, self._plotted_indices)]
        examples = describe_forecasts(
            self._dataset, self._plotted_indices, plotted, self._calibration or calibration, self._target_names
        )
        metrics = {"mae": mae, "naive_mae": naive_mae, "rmse": rmse, "naive_rmse": naive_rmse}
        return metrics | describe_calibration(calibration) | {"forecasts": examples}
