"""`data.sample_weight` and soft labels, from a source to the metrics and the trained weights."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import leafsolve
from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME
from leafsolve.base.errors import InputError
from leafsolve.base.ranks import ProcessGroup
from leafsolve.data.sources import open_source
from leafsolve.tasks.metrics import select_scalar_metrics
from leafsolve.tasks.regression import CalibrationMetrics
from leafsolve.tools.compare.scales import choose_comparable_metric
from leafsolve.tools.init.writer import build_config
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(60, 3))
PROBABILITIES = np.exp(FEATURES) / np.exp(FEATURES).sum(axis=1, keepdims=True)
CLASSES = FEATURES.argmax(axis=1)
COUNTS = RNG.integers(0, 4, 60)
OUTPUTS = (FEATURES + RNG.normal(size=(60, 3))).round(1)  # with ties
SOFT_TARGETS = ["cat", "dog", "ant"]


def create_job(train, loss="SoftmaxCrossEntropy", loss_options=None, **options):
    net = [{"type": "Linear", "num_output": 3}, {"type": loss, **(loss_options or {})}]
    return Job(make_config(data={"train": train, **options}, net=net))


def create_weighted_job(labels, weights, **options):
    return create_job({"data": FEATURES, "label": labels, "w": weights}, sample_weight="w", **options)


def compute_metrics(job, outputs):
    accumulator = job.task.create_metrics(job.graph, job.data.preprocessing, job.data.train, ProcessGroup())
    accumulator.add_batch(outputs)
    return accumulator.compute_results()


def write_table(**cells):
    frame = pd.DataFrame(np.c_[FEATURES, PROBABILITIES], columns=["a", "b", "c", *SOFT_TARGETS]).round(6)
    frame = frame.assign(y=CLASSES, w=COUNTS).astype(object)
    for name, value in cells.items():
        frame.loc[7, name] = value  # row 8 in messages
    frame.to_csv("t.csv", index=False)
    return Path("t.csv")


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (CLASSES, {}),
        (PROBABILITIES, {}),
        (FEATURES > 0.3, {"loss": "SigmoidCrossEntropy"}),
        (FEATURES, {"loss": "MeanSquaredError", "label_std": 2}),
    ],
)
def test_integer_weights_give_the_metrics_of_repeated_samples(labels, options):
    repeated = {"data": FEATURES.repeat(COUNTS, 0), "label": labels.repeat(COUNTS, 0)}
    expected = compute_metrics(create_job(repeated, **options), OUTPUTS.repeat(COUNTS, 0))
    results = compute_metrics(create_weighted_job(labels, COUNTS, **options), OUTPUTS)
    assert select_scalar_metrics(results) == pytest.approx(select_scalar_metrics(expected))
    assert results.get("confusion") == expected.get("confusion")


def test_fractional_weights_match_scikit_learn():
    weights = np.random.default_rng(1).uniform(0, 2, 60)
    job = create_weighted_job(CLASSES, weights, loss_options={"class_weights": "balanced"})
    results, predictions = compute_metrics(job, OUTPUTS), OUTPUTS.argmax(axis=1)
    probabilities = job.task.compute_probabilities(OUTPUTS)
    assert results["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(CLASSES, predictions, sample_weight=weights)
    )
    assert results["f1"] == pytest.approx(
        metrics.f1_score(CLASSES, predictions, average="macro", sample_weight=weights)
    )
    assert results["auc"] == pytest.approx(
        metrics.roc_auc_score(CLASSES, probabilities, multi_class="ovr", sample_weight=weights), abs=1e-3
    )
    expected_weights = compute_class_weight("balanced", classes=np.arange(3), y=CLASSES, sample_weight=weights)
    assert job.graph.losses[0].layer.class_weights == pytest.approx(expected_weights)

    results = compute_metrics(create_weighted_job(FEATURES, weights, loss="Huber", label_std=1), OUTPUTS)
    assert results["r2"] == pytest.approx(metrics.r2_score(FEATURES, OUTPUTS, sample_weight=weights))
    assert results["mae"] == pytest.approx(metrics.mean_absolute_error(FEATURES, OUTPUTS, sample_weight=weights))


def test_accumulated_training_equals_training_on_repeated_samples():
    samples, counts = make_samples(15), np.array([0] * 5 + [1, 2, 0, 1, 1] + [3, 0, 2, 4, 1])
    repeated = {name: array.repeat(counts, 0) for name, array in samples.items()}
    weighted_run, repeated_run = (
        leafsolve.train(
            make_config(data=data | {"shuffle": False}, solver={"iter_size": 3}, train={"max_iter": 4}), quiet=True
        )
        for data in ({"train": samples | {"w": counts}, "sample_weight": "w"}, {"train": repeated})
    )
    for name, expected in repeated_run.model.weights().items():
        np.testing.assert_allclose(weighted_run.model.weights()[name], expected, atol=1e-5)
    model = leafsolve.load(weighted_run.folder)
    assert model.evaluate(samples | {"w": counts}) == pytest.approx(model.evaluate(repeated), rel=1e-5)
    assert model.predict(samples["data"]).shape == (15, MLP[2]["num_output"])


def test_init_keeps_the_weight_column_out_of_the_inputs(capsys):
    job = Job(build_config(write_table(), {"target": ["y"], "sample_weight": "W"}, None))
    train, preprocessing = job.data.train, job.data.preprocessing
    assert [column.name for column in preprocessing.inputs.columns] == ["a", "b", "c", *SOFT_TARGETS]
    np.testing.assert_array_equal(train.read_sample_weights(), COUNTS[train.indices])

    source = open_source(pd.read_csv("t.csv").drop(columns="w"))
    assert SAMPLE_WEIGHT_NAME not in preprocessing.load_dataset(source, labelled=False).arrays
    assert (preprocessing.load_dataset(source, labelled=True).read_sample_weights() == 1).all()
    assert "has no sample weights 'w'" in capsys.readouterr().err


@pytest.mark.parametrize("cell", [-1, "", "heavy", 1e30])
def test_invalid_weight_is_rejected_with_its_row(cell):
    with pytest.raises(InputError, match=r"t\.csv: row 8 of column 'w' holds"):
        create_job(write_table(w=cell), target="y", sample_weight="w")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.zeros(60), "zero for every training sample"),
        (np.where(np.arange(60) == 4, np.nan, 1), "row 4 of 'w' holds nan"),
        (np.ones((60, 2)), r"should be numbers of shape \(60,\)"),
    ],
)
def test_invalid_weight_array_is_rejected(weights, message):
    with pytest.raises(InputError, match=message):
        create_weighted_job(CLASSES, weights)


@pytest.mark.parametrize("task", ["forecast", "language", "chat"])
def test_task_without_one_sample_per_row_rejects_weights(task):
    with pytest.raises(InputError, match="sample_weight does not apply"):
        create_job(write_table(), task=task, sample_weight="w")


def test_metrics_that_ignore_weights_are_rejected(monkeypatch):
    monkeypatch.delattr(CalibrationMetrics, "applies_sample_weights")
    with pytest.raises(InputError, match="does not set applies_sample_weights"):
        create_weighted_job(FEATURES, COUNTS, loss="Huber", label_std=1)


def test_runs_with_different_weights_are_not_ranked():
    configs = [make_config(data={"sample_weight": name}) for name in ("w", None)]
    with pytest.raises(InputError, match=r"differ in data\.sample_weight"):
        choose_comparable_metric(configs, ["loss", "accuracy"], ["loss"])


def test_soft_masks_give_weighted_pixel_metrics():
    rng = np.random.default_rng(2)
    labels, outputs = rng.dirichlet(np.ones(3), (60, 2, 2)).transpose(0, 3, 1, 2), rng.normal(size=(60, 3, 2, 2))
    data = {"train": {"data": outputs, "label": labels, "w": COUNTS}, "sample_weight": "w"}
    net = [{"type": "Convolution", "num_output": 3, "kernel_size": 1}, {"type": "SoftmaxCrossEntropy"}]
    actual, predicted = labels.argmax(axis=1).ravel(), outputs.argmax(axis=1).ravel()
    expected = metrics.jaccard_score(actual, predicted, average="macro", sample_weight=COUNTS.repeat(4))
    assert compute_metrics(Job(make_config(data=data, net=net)), outputs)["iou"] == pytest.approx(expected)


def test_soft_labels_are_inferred_and_stratified():
    table_config = build_config(write_table(), {"target": [",".join(SOFT_TARGETS)], "val": 0.5}, None)
    array_config = build_config({"data": FEATURES, "label": PROBABILITIES}, {"val": 0.5}, None)
    for config, classes in ((table_config, SOFT_TARGETS), (array_config, ["0", "1", "2"])):
        job = Job(config)
        train, val = job.data.train, job.data.val
        assert job.task.classes == classes
        np.testing.assert_allclose(val.get_batch(np.arange(len(val)))["label"], PROBABILITIES[val.indices], atol=1e-6)
        assert np.abs(np.bincount(CLASSES[val.indices]) - np.bincount(CLASSES[train.indices])).max() <= 1


def test_balanced_class_weights_sum_the_soft_labels():
    job = create_weighted_job(PROBABILITIES, COUNTS, loss_options={"class_weights": "balanced"})
    assert job.graph.losses[0].layer.class_weights == pytest.approx(COUNTS.sum() / 3 / (COUNTS @ PROBABILITIES))


@pytest.mark.parametrize("cell", [-0.1, 2, ""])
def test_table_row_that_is_no_distribution_is_rejected_with_its_row(cell):
    with pytest.raises(InputError, match=r"t\.csv: row 8 .*sum to 1"):
        create_job(write_table(dog=cell), target=SOFT_TARGETS)


def test_logits_are_rejected_as_soft_labels():
    layers = [{"type": "Linear", "name": name, "inputs": "data", "num_output": 3} for name in ("teacher", "student")]
    with pytest.raises(InputError, match="pass that through a Softmax"):
        Job(make_config(net=[*layers, {"type": "SoftmaxCrossEntropy", "inputs": ["student", "teacher"]}]))
