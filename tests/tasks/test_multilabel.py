"""Multilabel classification."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.ops import ReferenceBackend
from leafsolve.tasks.metrics import MAX_SCORED_CLASSES
from leafsolve.tools.init.writer import write_initial_config
from tests.helpers import run_cli, sample_normal


def test_labels_are_learned_predicted_and_scored():
    a, b = sample_normal(300, 2).T
    frame = pd.DataFrame({"a": a, "b": b, "hot": (a > 0) * 1, "wet": np.where(b > 1, "yes", "no")})
    frame.to_csv("t.csv", index=False)
    assert "2 binary labels" in write_initial_config(Path("c.yaml"), Path("t.csv"), ["data.target=[hot, wet]"])
    leafsolve.train("c.yaml", "run", overrides=["train.max_iter=100"])

    predictions = pd.read_csv(io.StringIO(run_cli("predict", "run", "t.csv").stdout))
    assert list(predictions) == ["prediction_hot", "prediction_wet"]
    assert 0 <= predictions.values.min() < predictions.values.max() <= 1

    wet_results = leafsolve.assess(leafsolve.load("run"), "t.csv")["labels"]["wet"]
    expected_f1 = metrics.f1_score(frame["wet"] == "yes", predictions["prediction_wet"] > 0.5)
    assert wet_results["f1"] == pytest.approx(expected_f1)
    assert wet_results["auc"] > 0.95


@pytest.mark.parametrize("label_count", [2, MAX_SCORED_CLASSES + 1])
def test_any_number_of_labels_has_probabilities_but_no_single_class(label_count):
    shapes = {"data": (1, label_count), "label": (1, label_count)}
    model = leafsolve.Model(leafsolve.Net(["Power", "SigmoidCrossEntropy"], shapes, backend=ReferenceBackend()))
    logits = np.full((1, label_count), np.log(3))
    np.testing.assert_allclose(model.probabilities(model.predict(logits)), 0.75, rtol=1e-6)
    with pytest.raises(InputError, match="no classes to choose from: its task is multilabel"):
        model.classify(logits)
