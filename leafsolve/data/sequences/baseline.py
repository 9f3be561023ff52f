"""The baseline forecast: an average of structural time series models, weighted by their likelihood on a window.

Each model makes the first differences a stationary Gaussian process. Its likelihood and its forecast then follow from
constant matrices. Differences are ordered from the latest to the earliest, so that the whitened differences of a
shorter history are a prefix of those of the window, and masking the padding is exact.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.config import Options
from leafsolve.config.types import PositiveInt
from leafsolve.data.dates.formats import SECONDS_PER_DAY
from leafsolve.data.sequences.frequency import Frequency

MAX_DEFAULT_LENGTH = 1024
MAX_WHITENING_SIZE = 2**22  # elements of all models' matrices; a long window uses only the first models
MIN_MODEL_COUNT = 4
LIKELIHOOD_POWER = 0.5  # below 1, more models contribute to the average
MAX_LOG_GROWTH = 5.0  # over the horizon; prevents overflow
MIN_SQUARED_ERROR = 1e-20


class StructuralModel(NamedTuple):
    """The variances of a series' components, relative to that of a step of its random walk, and their dynamics."""

    noise: float
    cycle: float  # an AR(1) process
    cycle_damping: float
    slope: float  # an AR(1) process that is added to each difference
    slope_damping: float
    drift: float  # a constant slope
    seasonal: float
    harmonic_decay: float  # the variance of harmonic j is proportional to j ** -harmonic_decay
    seasonal_change: float  # 1 minus the correlation of consecutive seasons

    def compute_autocovariance(self, seasons: Sequence[int], lag_count: int) -> Array:
        """Return the autocovariance of the first differences at the lags below `lag_count`."""
        lags = np.abs(np.arange(-1, lag_count + 1))
        stationary = self.noise * (lags == 0) + self.cycle * self.cycle_damping**lags
        for season in seasons:
            harmonics = np.arange(1.0, season // 2 + 1)
            variances = harmonics**-self.harmonic_decay
            pattern = np.cos(2 * np.pi * np.outer(lags, harmonics) / season) @ (variances / variances.sum())
            stationary += self.seasonal * pattern * (1 - self.seasonal_change) ** (lags / season)
        trend = (lags == 0) + self.slope * self.slope_damping**lags + self.drift
        return np.asarray(trend[1:-1] - np.diff(stationary, 2))


# In the order of greedy selection from 600 random models, by their average's error on 29 sets from Rdatasets.
MODELS = (
    StructuralModel(10, 10, 0.8, 0.006, 0.9, 4, 400, 2, 0.001),
    StructuralModel(0.3, 0, 0.5, 1, 0.7, 1, 100, 0, 0.03),
    StructuralModel(1, 10, 0.5, 0.03, 0.7, 0, 50, 1, 0.0003),
    StructuralModel(0.3, 1, 0.8, 1, 0.9, 0, 0, 2, 0.001),
    StructuralModel(1000, 1000, 0.5, 5, 0.7, 0, 10000, 1, 0.0003),
    StructuralModel(3, 30, 0.8, 0, 0.98, 0, 400, 2, 0.003),
    StructuralModel(1000, 0, 0.5, 10, 0.9, 3, 10000, 0, 0.0003),
    StructuralModel(3, 0, 0.8, 0.3, 0.98, 2, 1000, 1, 0.003),
    StructuralModel(100, 300, 0.8, 0, 0.7, 1, 600, 0, 0.001),
    StructuralModel(0, 1, 0.8, 1, 0.7, 1, 0.4, 1, 0.1),
    StructuralModel(10, 100, 0.5, 0.4, 0.98, 6, 1000, 0, 0.001),
    StructuralModel(30, 90, 0.8, 0.5, 0.98, 8, 0, 1, 0.03),
    StructuralModel(10, 300, 0.8, 0, 0.98, 0.1, 300, 2, 0.03),
    StructuralModel(0, 10, 0.8, 0.8, 0.7, 0.2, 400, 1, 0.001),
    StructuralModel(30, 0, 0.8, 0.3, 0.7, 0.06, 900, 0, 0.003),
    StructuralModel(30, 0, 0.5, 0, 0.98, 0.06, 0, 1, 0.03),
    StructuralModel(0, 0, 0.5, 0.001, 0.98, 0, 30, 2, 0.03),
    StructuralModel(100, 3000, 0.8, 0, 0.7, 30, 300, 2, 0.0003),
    StructuralModel(0.3, 0, 0.5, 1, 0.9, 1, 0.4, 1, 0.001),
    StructuralModel(0, 1, 0.8, 0.001, 0.7, 0.1, 4, 2, 0.1),
    StructuralModel(10, 0, 0.8, 0.2, 0.98, 3, 1000, 1, 0.0003),
    StructuralModel(100, 300, 0.8, 0, 0.9, 0, 0, 0, 0.0003),
    StructuralModel(1, 10, 0.8, 0, 0.9, 2, 2, 0, 0.1),
    StructuralModel(100, 0, 0.5, 0, 0.7, 10, 3000, 0, 0.0003),
    StructuralModel(1000, 0, 0.8, 0, 0.9, 30, 0, 1, 0.003),
    StructuralModel(0.3, 30, 0.5, 0, 0.98, 3, 1000, 0, 0.0003),
    StructuralModel(0.3, 0, 0.5, 0.04, 0.9, 0, 40, 2, 0.03),
    StructuralModel(3, 30, 0.8, 0.2, 0.9, 0, 1000, 2, 0.01),
    StructuralModel(30, 0, 0.5, 0.03, 0.7, 0.06, 300, 1, 0.001),
    StructuralModel(1000, 3000, 0.5, 6, 0.9, 0, 600000, 0, 0.03),
    StructuralModel(100, 1000, 0.5, 0, 0.9, 0, 40000, 2, 0.01),
    StructuralModel(1000, 0, 0.8, 0, 0.9, 3, 100000, 2, 0.003),
)


class FilterBank(NamedTuple):
    """The matrices of the models, for the differences of a window from the latest to the earliest."""

    whitening: Array  # (differences, models × differences): maps them to independent errors of equal variance
    log_stds: Array  # (differences, models): of each difference, given the later ones
    gains: Array  # (models, differences, horizon): maps the errors to the change from the last value


@lru_cache(maxsize=2)
def build_filter_bank(seasons: tuple[int, ...], length: int, horizon: int) -> FilterBank:
    """Return the matrices for windows of `length` steps, with a seasonal component for each of `seasons`."""
    steps = np.arange(length - 1)
    whitenings, gains = [], []
    for model in MODELS[: max(MAX_WHITENING_SIZE // length**2, MIN_MODEL_COUNT)]:
        autocovariance = model.compute_autocovariance(seasons, length + horizon)
        whitening = np.linalg.inv(np.linalg.cholesky(autocovariance[np.abs(steps[:, None] - steps)]))
        gains.append((whitening @ autocovariance[steps[:, None] + 1 + np.arange(horizon)]).cumsum(axis=1))
        whitenings.append(whitening.round(15).astype(np.float32))  # denormal numbers would slow the matmul
    log_stds = -np.log(np.diagonal(whitenings, axis1=1, axis2=2), dtype=float)
    return FilterBank(np.concatenate(whitenings).T, log_stds.T, np.array(gains).round(15).astype(np.float32))


class Baseline(Options):
    """The baseline of a model. A constant prefix of a window is padding, except in its last `min_length` steps."""

    seasons: list[PositiveInt]
    min_length: PositiveInt

    @classmethod
    def create(cls, seasons: Sequence[int], length: int, step_count: int) -> Self:
        """Return the baseline for windows of `length` steps, cut from series with a median of `step_count` steps."""
        season = min(seasons, default=1)
        min_length = max(min(max(2 * season, 16), step_count // 4), season, 2)
        longer_seasons = [period for period in seasons[1:] if period < length]
        return cls(seasons=[*seasons[:1], *longer_seasons], min_length=min(min_length, length))

    def _mask_differences(self, windows: Array) -> Array:
        """Return whether each first difference of `windows` follows the padding."""
        mask = np.logical_or.accumulate(np.diff(windows) != 0, axis=-1)
        mask[..., windows.shape[-1] - self.min_length :] = True
        return mask

    def compute_naive_error(self, windows: Array, season: int) -> Array:
        """Return the seasonal naive forecast's mean absolute error along the last axis of `windows`."""
        errors = np.abs(windows[..., season:] - windows[..., :-season])
        mask = self._mask_differences(windows)[..., : errors.shape[-1]]  # whether the earlier step is no padding
        return np.asarray((errors * mask).sum(axis=-1) / np.maximum(mask.sum(axis=-1), 1))

    def predict(self, windows: Array, horizon: int) -> Array:
        """Return the (N, `horizon`) forecasts of (N, length) `windows`. Models also run on a positive window's log."""
        bank = build_filter_bank(tuple(self.seasons), windows.shape[1], horizon)
        mask, last_values = self._mask_differences(windows)[:, ::-1], windows[:, -1:]
        is_positive = np.asarray((windows > 0).all(axis=1))
        logs = np.log(np.where(is_positive[:, None], windows, 1))
        changes, likelihoods = _apply_models(windows, mask, bank)
        log_changes, log_likelihoods = _apply_models(logs, mask, bank)
        log_jacobians = -(logs[:, :0:-1] * mask).sum(axis=1)
        likelihoods = np.concatenate([likelihoods, np.where(is_positive, log_likelihoods + log_jacobians, -np.inf)])
        changes = np.concatenate([changes, last_values * np.expm1(np.minimum(log_changes, MAX_LOG_GROWTH))])
        weights = np.exp(LIKELIHOOD_POWER * (likelihoods - likelihoods.max(axis=0)))
        return np.asarray(last_values + np.einsum("kn,knh->nh", weights / weights.sum(axis=0), changes))


def _apply_models(windows: Array, mask: Array, bank: FilterBank) -> tuple[Array, Array]:
    """Return the (models, N, horizon) changes from the last value, and the (models, N) profile log-likelihoods."""
    differences = np.diff(windows)[:, ::-1]
    scales = np.abs(differences).max(axis=1, keepdims=True)
    scales[scales == 0] = 1
    errors = (differences / scales).astype(np.float32) @ bank.whitening
    errors = errors.reshape(len(windows), *bank.gains.shape[:2]).swapaxes(0, 1) * mask
    log_norms = np.log(np.square(errors).sum(axis=2, dtype=float) + MIN_SQUARED_ERROR) / 2 + np.log(scales.T)
    return errors @ bank.gains * scales, -mask.sum(axis=1) * log_norms - (mask @ bank.log_stds).T


def list_seasons(season: int, frequency: Frequency) -> list[int]:
    """Return `season` unless it is 1, and then the week if `season` is a day."""
    week = 0.0
    if frequency.unit == "business":
        week = len(frequency.slots) / frequency.step
    elif frequency.unit in ("second", "local second") and season * frequency.step == SECONDS_PER_DAY:
        week = 7 * season
    return [] if season == 1 else [season, round(week)] if week > season else [season]


def choose_baseline_length(seasons: Sequence[int], horizon: int, max_step_count: int) -> int:
    """Return the default window length, for series of at most `max_step_count` steps."""
    season, longest_season = min(seasons, default=1), max(seasons, default=1)
    return min(max(12 * season, 2 * longest_season + season, 2 * horizon, 96), MAX_DEFAULT_LENGTH, max_step_count)
