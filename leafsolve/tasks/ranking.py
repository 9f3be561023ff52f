"""What follows from ranking samples by a score: average precision, and the precision-recall and calibration curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.tasks.metrics import average_defined, pair_with_baselines

MAX_CURVE_POINTS = 200
MAX_CURVES = 10
CALIBRATION_BIN_COUNT = 10


class Ranking(NamedTuple):
    """The weight of the positive and of the negative samples at or above each distinct score, from the highest."""

    scores: Array
    true_positives: Array
    false_positives: Array

    @property
    def precisions(self) -> Array:
        return np.asarray(self.true_positives / (self.true_positives + self.false_positives))

    @property
    def recalls(self) -> Array:
        return np.asarray(self.true_positives / self.true_positives[-1])

    @property
    def average_precision(self) -> float:
        """The mean of the precisions, weighted by the increase in recall."""
        return float(np.diff(self.recalls, prepend=0) @ self.precisions)

    @property
    def prevalence(self) -> float:
        """The fraction of positive samples, which is the average precision of a constant score."""
        return float(self.true_positives[-1] / (self.true_positives[-1] + self.false_positives[-1]))


def rank_samples(scores: Array, is_positive: Array, weights: Array) -> Ranking | None:
    """Return the ranking of the samples, or None if no positive one has a weight above 0."""
    if not weights[is_positive].any():
        return None
    order = np.argsort(-scores)
    order = order[weights[order] > 0]
    scores, weights, is_positive = scores[order], weights[order].astype(float), is_positive[order]
    is_last_tie = np.append(scores[1:] != scores[:-1], True)
    positives, negatives = np.cumsum(weights * is_positive), np.cumsum(weights * ~is_positive)
    return Ranking(scores[is_last_tie], positives[is_last_tie], negatives[is_last_tie])


def compute_sigmoid(log_odds: Array) -> Array:
    """Return the probabilities for `log_odds`, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def summarize_rankings(
    names: Sequence[str], log_odds: Array, is_positive: Array, weights: Array
) -> tuple[list[float | None], dict[str, Any]]:
    """Return the average precision of each column of `log_odds`, and the results over all columns.

    Those are the mean average precision, its baseline, and the curves of the `MAX_CURVES` most frequent `names`.
    """
    plotted_indices = np.argsort(-is_positive.sum(axis=0), kind="stable")[:MAX_CURVES]
    average_precisions: list[float | None] = []
    prevalences, curves = [], {}
    for index, name in enumerate(names):
        ranking = rank_samples(log_odds[:, index], is_positive[:, index], weights)
        average_precisions.append(ranking.average_precision if ranking else None)
        if ranking:
            prevalences.append(ranking.prevalence)
        if ranking and index in plotted_indices:
            curves[name] = _describe_precision_recall(ranking) | _describe_calibration(ranking)
    results = pair_with_baselines(
        {"average_precision": average_defined(average_precisions)}, {"average_precision": average_defined(prevalences)}
    )
    return average_precisions, results | {"curves": curves}


def _describe_precision_recall(ranking: Ranking) -> dict[str, Any]:
    """Return the precision-recall curve as JSON, with at most `MAX_CURVE_POINTS` evenly spaced recalls."""
    indices = np.unique(np.searchsorted(ranking.recalls, np.linspace(0, 1, MAX_CURVE_POINTS + 1)[1:]))
    return {
        "recall": ranking.recalls[indices].round(5).tolist(),
        "precision": ranking.precisions[indices].round(5).tolist(),
        "average_precision": ranking.average_precision,
        "prevalence": ranking.prevalence,
    }


def _describe_calibration(ranking: Ranking) -> dict[str, list[float]]:
    """Return the mean probability and the fraction of positives in bins of equal weight. The scores are log-odds."""
    cumulative_weights = ranking.true_positives + ranking.false_positives
    weights = np.diff(cumulative_weights, prepend=0)
    bins = ((cumulative_weights - weights / 2) / cumulative_weights[-1] * CALIBRATION_BIN_COUNT).astype(int)
    bin_weights = np.bincount(bins, weights)

    def average_in_bins(weighted_values: Array) -> list[float]:
        means = np.bincount(bins, weighted_values)[bin_weights > 0] / bin_weights[bin_weights > 0]
        return list(map(float, means[::-1]))

    return {
        "predicted": average_in_bins(weights * compute_sigmoid(ranking.scores)),
        "observed": average_in_bins(np.diff(ranking.true_positives, prepend=0)),
    }
