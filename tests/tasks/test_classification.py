"""Classification: its metrics against scikit-learn's, class weights, and the decoding of outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.ops import ReferenceBackend
from leafsolve.tasks.classification import Classification
from leafsolve.tools.plots.figure import plot_runs
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples, sample_normal


def make_imbalanced_samples(sample_count=300):
    features = sample_normal(sample_count, 7)
    is_fraud = features[:, 0] + sample_normal(sample_count, seed=1) > 2
    return {"data": features, "label": np.where(is_fraud, "fraud", "ok")}


def make_binary_config(loss_options=(), **train_options):
    net = [*MLP[:2], MLP[2] | {"num_output": 2}, MLP[3] | dict(loss_options)]
    return make_config(data={"train": make_imbalanced_samples(), "val": 0.3}, net=net, train=train_options)


def test_binary_metrics_are_those_of_the_rare_class():
    model = leafsolve.train(make_binary_config({"class_weights": "balanced"})).model
    samples = make_imbalanced_samples()
    labels, predictions = samples["label"], model.classify(samples)
    fraud_probabilities = model.probabilities(model.predict(samples))[:, 0]
    results = model.evaluate(samples)
    assert results["auc"] == pytest.approx(metrics.roc_auc_score(labels == "fraud", fraud_probabilities))
    assert results["f1"] == pytest.approx(metrics.f1_score(labels, predictions, pos_label="fraud"))
    assert results["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
    assert [results[f"baseline_{name}"] for name in ("accuracy", "f1", "auc")] == [(labels == "ok").mean(), 0, 0.5]


def test_multiclass_metrics_are_macro_averages():
    model, samples = leafsolve.train(make_config()).model, make_samples()
    results = model.evaluate(samples)
    probabilities = model.probabilities(model.predict(samples))
    assert results["auc"] == pytest.approx(metrics.roc_auc_score(samples["label"], probabilities, multi_class="ovr"))
    assert results["f1"] == pytest.approx(metrics.f1_score(samples["label"], probabilities.argmax(1), average="macro"))


def test_class_weights_are_resolved_from_the_data():
    job = Job(make_binary_config({"class_weights": "balanced"}))
    class_counts = np.bincount(job.data.train.get_batch(np.arange(210))["label"])
    np.testing.assert_allclose(job.config.net[-1].class_weights, 105 / class_counts)
    assert Job(make_binary_config({"class_weights": {"fraud": 9}})).config.net[-1].class_weights == [9, 1]
    with pytest.raises(InputError, match=r"no class 'Fraud' \(did you mean 'fraud'"):
        Job(make_binary_config({"class_weights": {"Fraud": 9}}))


def test_monitored_metric_selects_the_best_model_and_stops_the_run():
    run = leafsolve.train(make_binary_config(max_iter=900, val_interval=5, early_stopping=4, monitor="auc"))
    auc_values = [record["auc"] for record in run.metrics if record["phase"] == "val"]
    assert run.iterations < 900
    assert np.argmax(auc_values[::-1]) == 4
    assert json.loads((run.folder / "best.json").read_text())["auc"] == max(auc_values)
    assert "predicted" in plot_runs([run.folder], Path("p.svg")).read_text()
    with pytest.raises(InputError, match=r"no metric 'auk' \(did you mean 'auc'"):
        leafsolve.train(make_binary_config(monitor="auk"))


@pytest.mark.parametrize(
    ("last_layer", "logits"),
    [
        ("SoftmaxCrossEntropy", [0, np.log(3)]),
        ("LogSoftmax", [0, np.log(3)]),
        ("Softmax", [0, np.log(3)]),
        ("SigmoidCrossEntropy", [np.log(3)]),
    ],
)
def test_each_type_of_output_gives_the_same_probabilities(last_layer, logits):
    layers = [{"type": "Power"}, {"type": last_layer}]
    net = leafsolve.Net(layers, {"data": (1, len(logits)), "label": (1,)}, backend=ReferenceBackend())
    model = leafsolve.Model(net)
    np.testing.assert_allclose(model.probabilities(model.predict(np.array([logits]))), [[0.25, 0.75]], rtol=1e-6)
    assert model.classify(np.array([logits])).tolist() == [1]


@pytest.mark.parametrize("class_count", [2, 4])
def test_log_odds_order_samples_whose_probabilities_saturate(class_count):
    task = Classification(class_names=list("abcd")[:class_count], output_size=class_count)
    logits = np.random.default_rng(0).normal(scale=[[1], [30], [900]] * 20, size=(60, class_count)).astype(np.float32)
    expected = [
        [row[index] - np.logaddexp.reduce(np.delete(row, index)) for index in range(class_count)]
        for row in logits.astype(float)
    ]
    np.testing.assert_allclose(task.compute_log_odds(logits), expected, atol=1e-9)
