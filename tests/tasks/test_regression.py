"""Regression: the units of its predictions, and its metrics against scikit-learn's."""

import numpy as np
import pytest
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.training.job import Job
from tests.helpers import make_config, sample_normal

NET = [{"type": "Linear", "num_output": 2}, {"type": "MeanSquaredError"}]
FEATURES = sample_normal(60, 2)
LABELS = FEATURES * [10, 0.5] + [100, -3]


def make_regression_config(**data_options):
    data = {"train": (FEATURES, LABELS), "label_mean": [100, -3], "label_std": [10, 0.5]} | data_options
    return make_config(data=data, net=NET, train={"max_iter": 150})


def test_predictions_and_metrics_are_in_the_units_of_the_targets():
    model = leafsolve.train(make_regression_config()).model
    predictions, results = model.predict(FEATURES), model.evaluate(FEATURES, LABELS)
    assert results["rmse"] < results["baseline_rmse"]
    assert results["rmse"] == pytest.approx(metrics.mean_squared_error(LABELS, predictions) ** 0.5, rel=1e-3)
    assert results["mae"] == pytest.approx(metrics.mean_absolute_error(LABELS, predictions), rel=1e-3)
    assert results["r2"] == pytest.approx(metrics.r2_score(LABELS, predictions), rel=1e-3)
    assert results["baseline_mae"] == pytest.approx(np.abs(LABELS - np.median(LABELS, axis=0)).mean())


def test_label_scaling_applies_to_a_named_dataset():
    net = [{"type": "Linear", "num_output": 1}, {"type": "MeanSquaredError"}]
    config = make_config(data={"train": None, "dataset": "digits", "label_mean": 4.5, "label_std": 3}, net=net)
    labels = Job(config).data.train.get_batch(np.arange(100))["label"]
    assert (labels.min(), labels.max()) == (-1.5, 1.5)


def test_label_scaling_must_match_the_columns_and_the_task():
    with pytest.raises(InputError, match="one for each column of label, which has 2"):
        Job(make_regression_config(label_mean=[1, 2, 3]))
    with pytest.raises(InputError, match="label_mean does not apply"):
        Job(make_config(data={"label_mean": 1}))


def test_nonnegative_output_for_a_standardized_target_is_warned_about(capsys):
    Job(make_regression_config() | {"net": [NET[0], {"type": "ReLU", "name": "last"}, NET[1]]})
    assert "layer last gives nothing below 0" in capsys.readouterr().err
