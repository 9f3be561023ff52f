"""Average precision and the curves, against scikit-learn."""

import numpy as np
import pytest
from sklearn import calibration, metrics

from leafsolve.tasks.ranking import compute_sigmoid, summarize_rankings


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_matches_scikit_learn_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    scores, is_positive = rng.integers(0, 2 + 3 * seed, (80, 3)).astype(float), rng.random((80, 3)) < 0.3
    weights = rng.integers(0, 4, 80) / 3
    per_column, results = summarize_rankings("abc", scores, is_positive, weights)
    expected = metrics.average_precision_score(is_positive, scores, average=None, sample_weight=weights)
    np.testing.assert_allclose(per_column, expected)
    assert results["average_precision"] == pytest.approx(expected.mean())
    baseline = metrics.average_precision_score(is_positive, 0 * scores, sample_weight=weights)
    assert results["baseline_average_precision"] == pytest.approx(baseline)


def test_column_without_positives_is_left_out():
    is_positive = np.array([[True, False], [False, False]])
    per_column, results = summarize_rankings("ab", np.eye(2), is_positive, np.ones(2))
    assert (per_column, results["average_precision"], list(results["curves"])) == ([1, None], 1, ["a"])


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(size=1000)
    is_positive = rng.random(1000) < compute_sigmoid(log_odds)
    curve = summarize_rankings("a", log_odds[:, None], is_positive[:, None], np.ones(1000))[1]["curves"]["a"]
    expected = calibration.calibration_curve(is_positive, compute_sigmoid(log_odds), n_bins=10, strategy="quantile")
    np.testing.assert_allclose([curve["observed"], curve["predicted"]], expected)
    precisions, recalls, _ = metrics.precision_recall_curve(is_positive, log_odds)
    expected_points = set(zip(recalls.round(5), precisions.round(5), strict=True))
    assert len(curve["recall"]) == 200
    assert set(zip(curve["recall"], curve["precision"], strict=True)) <= expected_points
