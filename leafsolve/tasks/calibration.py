"""Split conformal calibration: the quantiles of validation scores from which an interval of any level follows."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
from pydantic import model_validator

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.config import Options
from leafsolve.config.types import PositiveFloat, PositiveInt

SAVED_LEVELS = np.append(np.arange(1, 200) / 200, 1 - np.outer(10.0 ** -np.arange(3, 7), [4, 3, 2, 1, 0.5]))
MAX_CALIBRATION_SCORES = 500_000  # with more, pooled scores come from a subset of the samples
SCORE_DIGITS = 3  # significant ones, so that a saved score does not determine a target
RANK_TOLERANCE = 1e-9  # for the rounding error of products with a level


class IntervalBasis(NamedTuple):
    """Uncalibrated intervals, which calibration widens on both sides by a multiple of `scale`."""

    lower: Array
    upper: Array
    scale: Array | float = 1.0
    minimum: Array | float = -np.inf  # the smallest possible target

    def compute_scores(self, targets: Array) -> Array:
        """Return the multiple of `scale` at which each interval reaches its target."""
        return np.asarray(np.maximum(self.lower - targets, targets - self.upper) / self.scale)

    def widen(self, margins: Array) -> tuple[Array, Array]:
        """Return the bounds for the scores `margins`. A negative margin narrows an interval, at most to its center."""
        center, widths = (self.lower + self.upper) / 2, margins * self.scale
        lower, upper = np.minimum(self.lower - widths, center), np.maximum(self.upper + widths, center)
        return np.maximum(lower, self.minimum), np.maximum(upper, self.minimum)


class Calibration(Options):
    """Order statistics of the scores of a validation set. It holds no prediction, target or order of samples."""

    ranks: list[PositiveInt]  # ascending, counted from 1; the last is the effective sample count
    scores: list[list[float]]  # (ranks, targets), or one column for all targets
    step_scales: list[PositiveFloat] | None = None  # of a forecast: the relative error of each output

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if len(self.ranks) != len(self.scores) or len(set(map(len, self.scores))) != 1:
            raise OptionError("scores should have one row for each of ranks, all of the same length", "scores")
        return self

    @classmethod
    def from_scores(cls, scores: Array, weights: Array, sample_count: int) -> Calibration | None:
        """Return the calibration for `scores`, or None if there are none or one is not finite.

        Args:
            scores: An array (rows, targets).
            weights: The weight of each row.
            sample_count: The number of independent samples that the rows amount to.
        """
        if not (sample_count and np.isfinite(scores).all()):
            return None
        ranks = np.unique(_compute_ranks(np.append(SAVED_LEVELS, 1), sample_count).clip(1, sample_count))
        fractions = (ranks - RANK_TOLERANCE * ranks) / sample_count
        quantiles = np.quantile(scores, fractions, axis=0, weights=weights, method="inverted_cdf")
        return cls(ranks=ranks.tolist(), scores=[list(map(_round_up, row)) for row in quantiles.tolist()])

    def supports_level(self, level: float) -> bool:
        """Return whether the validation set was large enough for `level`."""
        return bool(_compute_ranks(np.array(level), self.ranks[-1]) <= self.ranks[-1])

    def get_margins(self, level: float) -> Array:
        """Return each target's score of rank ⌈(n + 1) · `level`⌉, or of the next rank that is saved."""
        sample_count = self.ranks[-1]
        if not self.supports_level(level):
            max_level = math.floor(1000 * sample_count / (sample_count + 1)) / 1000
            raise InputError(
                f"an interval of {level} needs {math.ceil(level / (1 - level) - RANK_TOLERANCE):,} validation "
                f"targets, but the model was calibrated on {sample_count:,}: request at most {max_level}, or train "
                "again with a larger data.val"
            )
        return np.array(self.scores[np.searchsorted(self.ranks, _compute_ranks(np.array(level), sample_count))])


def count_effective_samples(weights: Array) -> int:
    """Return Kish's effective sample size, which is the number of `weights` if they are equal."""
    return round(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0


def _compute_ranks(levels: Array, sample_count: int) -> Array:
    return np.asarray(np.ceil((sample_count + 1) * levels - RANK_TOLERANCE), int)


def _round_up(score: float) -> float:
    """Return the lowest number of `SCORE_DIGITS` significant digits that is at least `score`."""
    if not score:
        return 0.0
    exponent = math.floor(math.log10(abs(score))) + 1 - SCORE_DIGITS
    return float(f"{math.ceil(score / 10.0**exponent)}e{exponent}")
