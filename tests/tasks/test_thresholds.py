"""Decision thresholds: their selection, and everything that they apply to."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.interop.onnx.metadata import create_metadata
from leafsolve.model.predictions import write_predictions
from leafsolve.ops import ReferenceBackend
from leafsolve.storage.model_file import read_model
from leafsolve.tasks.classification import Classification
from leafsolve.tasks.thresholds import DecisionOptions, select_threshold
from leafsolve.tools.init.writer import build_config
from leafsolve.tools.plots.figure import plot_results, plot_runs
from leafsolve.training.job import Job
from tests.helpers import make_config, run_cli, sample_normal
from tests.tasks.test_classification import make_binary_config, make_imbalanced_samples


def compute_objective(rule, is_positive, is_predicted, weights):
    hits = weights[is_positive & is_predicted].sum()
    precision, recall = hits / max(weights[is_predicted].sum(), 1), hits / weights[is_positive].sum()
    return {
        "f1": 2 * precision * recall / max(precision + recall, 1e-9),
        "balanced_accuracy": (recall + np.average(~is_predicted[~is_positive], weights=weights[~is_positive])) / 2,
        "recall=0.8": precision if recall >= 0.8 else -1,
        "precision=0.6": recall if precision >= 0.6 else -1,
    }[rule]


@pytest.mark.parametrize("rule", ["f1", "balanced_accuracy", "recall=0.8", "precision=0.6"])
@pytest.mark.parametrize("seed", range(5))
def test_rule_selects_what_an_exhaustive_search_does(rule, seed):
    rng = np.random.default_rng(seed)
    probabilities, weights = rng.random(60).round(1), rng.integers(0, 4, 60)
    is_positive = rng.random(60) < probabilities**2
    selected = select_threshold(rule, probabilities, is_positive, weights)
    values = [compute_objective(rule, is_positive, probabilities >= t, weights) for t in (selected, *probabilities)]
    assert values[0] == pytest.approx(max(values))


def create_identity_model(output_size, loss, label_shape=(), **options):
    shapes = {"data": (8, output_size), "label": (8, *label_shape)}
    model = leafsolve.Model(leafsolve.Net(["Power", loss], shapes, backend=ReferenceBackend()))
    model.task = model.task.with_decision_options(DecisionOptions(**options))
    return model


@pytest.mark.parametrize(("output_size", "loss"), [(2, "SoftmaxCrossEntropy"), (1, "SigmoidCrossEntropy")])
@pytest.mark.parametrize("positive", [0, 1])
def test_threshold_decides_classes_and_leaves_probabilities(output_size, loss, positive):
    model = create_identity_model(output_size, loss, threshold=0.2, positive_class=positive)
    logits, labels = sample_normal(50, output_size), np.arange(50) % 2
    probabilities = create_identity_model(output_size, loss).probabilities(logits)
    expected = np.where(probabilities[:, positive] >= 0.2, positive, 1 - positive)
    assert model.classify(logits).tolist() == expected.tolist()
    write_predictions(model, logits, Path("p.csv"))
    np.testing.assert_allclose(pd.read_csv("p.csv"), np.c_[expected, probabilities], atol=1e-6)
    results = leafsolve.assess(model, (logits, labels))
    assert results["confusion"] == metrics.confusion_matrix(labels, expected).tolist()
    assert results["accuracy"] == pytest.approx((labels == expected).mean())
    assert results["f1"] == pytest.approx(metrics.f1_score(labels, expected, pos_label=positive))
    expected_precision = metrics.average_precision_score(labels == positive, probabilities[:, positive])
    assert (results["positive_class"], results["average_precision"]) == (
        str(positive),
        pytest.approx(expected_precision),
    )


def test_each_label_has_its_own_threshold():
    model = create_identity_model(3, "SigmoidCrossEntropy", (3,), threshold={0: 0.2, 2: 0.7})
    logits, labels = sample_normal(40, 3), sample_normal(40, 3, seed=1) > 0
    expected = model.probabilities(logits) >= [0.2, 0.5, 0.7]
    np.testing.assert_array_equal(model.classify(logits), expected)
    write_predictions(model, logits, Path("p.csv"))
    cells = pd.read_csv("p.csv", dtype=str, keep_default_na=False)["prediction"]
    assert cells.tolist() == ["|".join(map(str, np.flatnonzero(row))) for row in expected]
    results = model.evaluate(logits, labels.astype(np.float32))
    assert results["accuracy"] == pytest.approx((labels == expected).mean())
    assert results["f1"] == pytest.approx(metrics.f1_score(labels, expected, average="macro"))
    assert results["average_precision"] == pytest.approx(metrics.average_precision_score(labels, logits))


def test_rule_selects_a_threshold_for_each_label():
    model = create_identity_model(2, "SigmoidCrossEntropy", (2,), threshold="f1")
    logits = sample_normal(40, 2)
    labels = logits > [-1, 1]
    with pytest.raises(InputError, match="has no threshold yet"):
        model.classify(logits)
    samples = logits, labels.astype(np.float32)
    with pytest.raises(InputError, match="has no threshold yet"):
        model.evaluate(*samples)
    model.task = model.task.fit_validation(model.compute_metrics(model.load_dataset(samples)))
    np.testing.assert_array_equal(model.classify(logits), labels)


@pytest.mark.parametrize(("overrides", "expected"), [({}, "0"), ({"data.positive_class": "good"}, "1")])
def test_estimator_takes_the_positive_class_from_the_names(overrides, expected, monkeypatch):
    def raise_job(config, *_, overrides, **__):
        raise InterruptedError(Job(config, overrides))

    monkeypatch.setattr("leafsolve.tools.estimators.train", raise_job)
    with pytest.raises(InterruptedError) as stop:
        leafsolve.Classifier(threshold="f1", overrides=overrides).fit(
            sample_normal(100, 2), ["bad"] * 9 + ["good"] * 91
        )
    assert stop.value.args[0].task.positive_class == expected


def test_saved_models_have_the_thresholds_of_their_own_weights(capsys):
    samples = make_imbalanced_samples()
    np.savez("val.npz", **samples)
    config = make_binary_config(max_iter=40, val_interval=5, monitor="average_precision")
    run = leafsolve.train(config, "run", overrides={"data.threshold": "recall 0.9", "data.val": "val.npz"})
    assert "for 'fraud', selected by recall=0.9: validation precision" in capsys.readouterr().out
    is_fraud = samples["label"] == "fraud"
    for model in (run.best, run.model, leafsolve.load("run/model.safetensors")):
        probabilities = model.probabilities(model.predict(samples))[:, 0]
        precisions, recalls, _ = metrics.precision_recall_curve(is_fraud, probabilities)
        is_predicted = model.classify(samples) == "fraud"
        assert metrics.recall_score(is_fraud, is_predicted) >= 0.9
        assert metrics.precision_score(is_fraud, is_predicted) == pytest.approx(precisions[recalls >= 0.9].max())
    assert {"phase": "val", "iter": 40} | run.model.evaluate(samples) == pytest.approx(run.metrics[-1])
    assert json.loads(create_metadata(read_model("run"))["task"])["threshold"] == run.best.task.threshold
    assert "calibration" in plot_runs([run.folder], Path("p.svg")).read_text()

    predictions = pd.read_csv(io.StringIO(run_cli("predict", "run", "val.npz", "--threshold", "0.3").stdout))
    assert (predictions["prediction"] == "fraud").equals(predictions["fraud"] >= 0.3)
    flipped = leafsolve.load("run", overrides={"data.positive_class": "ok"})
    np.testing.assert_array_equal(flipped.classify(samples), run.best.classify(samples))
    with pytest.raises(InputError, match="a saved model lacks"):
        leafsolve.load("run", overrides={"data.threshold": "f1"})

    overrides = {"data.threshold": 0.25, "data.val": "val.npz"}
    resumed = leafsolve.train(config, "run", resume=True, overrides=overrides)
    assert resumed.best.task.threshold == resumed.model.task.threshold == 0.25


def test_class_names_stay_text_in_plots():
    model = create_identity_model(2, "SoftmaxCrossEntropy")
    model.task = Classification(class_names=["a", "_$\\x$<b>\x01"], output_size=2)
    plot_results(model.compute_finite_metrics((sample_normal(20, 2), np.arange(20) % 2)), Path("p.svg"), "$\\x$")
    assert "_$\\x$&lt;b&gt;\\x01: AP" in Path("p.svg").read_text()


@pytest.mark.parametrize(
    ("create_config", "overrides", "message"),
    [
        (make_config, {"data.threshold": 0.3}, "threshold applies to two classes"),
        (make_config, {"data.positive_class": 1}, "positive_class applies to two classes"),
        (make_binary_config, {"data.threshold": "f1", "data.val": 0}, "selected on validation data"),
        (make_binary_config, {"data.threshold": 1.5}, "should be a probability"),
        (make_binary_config, {"data.threshold": "recall=90"}, "should be a probability"),
        (make_binary_config, {"data.positive_class": "frod"}, "did you mean 'fraud'"),
    ],
)
def test_inapplicable_option_is_rejected(create_config, overrides, message):
    with pytest.raises(InputError, match=message):
        Job(create_config(), overrides)


def test_regression_has_no_threshold():
    with pytest.raises(InputError, match="threshold does not apply to the task values"):
        create_identity_model(1, "MeanSquaredError", (1,), threshold=0.5)


@pytest.mark.parametrize(
    ("yes_count", "options", "expected"),
    [(30, {}, "f1"), (370, {}, "balanced_accuracy"), (150, {}, None), (5, {}, None), (30, {"val": 0}, None)],
)
def test_init_writes_a_threshold_for_a_rare_class(yes_count, options, expected):
    frame = pd.DataFrame({"x": sample_normal(400), "y": np.where(np.arange(400) < yes_count, "Yes", "No")})
    assert build_config(frame, {"target": ["y"]} | options, "classes")["data"].get("threshold") == expected
