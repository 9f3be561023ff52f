"""Conformal intervals, and the quantile and Poisson tasks, against direct computations and scikit-learn."""

import math

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.model.predictions import write_predictions
from leafsolve.tasks.calibration import Calibration, IntervalBasis
from leafsolve.tools.plots.figure import plot_forecasts, plot_runs
from leafsolve.training.job import Job
from tests.helpers import make_config

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=900)})
TABLE["a"], TABLE["b"] = RNG.poisson(np.exp(1 + TABLE.x)), RNG.poisson(50, 900)
TRAIN, VAL, TEST = TABLE[:200], TABLE[200:299], TABLE[299:]
TARGETS = ["a", "b"]


def create_config(loss, output_count=2, **data_options):
    data = {"train": TRAIN, "val": VAL, "target": TARGETS, "features": "plain"} | data_options
    return make_config(data=data, net=[{"type": "Linear", "num_output": output_count}, loss], train={"max_iter": 60})


def run_exported_model(model, path):
    model.export(path)
    session = onnxruntime.InferenceSession(path)
    shape = [-1, *session.get_inputs()[0].shape[1:]]
    return session.run(None, {"x": TEST.x.to_numpy(np.float32).reshape(shape)})[0]


@pytest.mark.parametrize("count", [9, 10, 19, 99, 200, 1234, 3000])
@pytest.mark.parametrize("level", [0.5, 0.8, 0.9, 0.333])
def test_margin_is_the_order_statistic_with_the_finite_sample_correction(count, level):
    scores = np.random.default_rng(count).exponential(size=(count, 1))
    margin = Calibration.from_scores(scores, np.ones(count), count).get_margins(level)[0]
    rank = math.ceil(round((count + 1) * level, 6))
    slack = count // 200 + 1 if level == 0.333 and count > 199 else 0  # between the saved levels
    expected = np.sort(scores[:, 0])
    assert expected[rank - 1] <= margin * (1 + 1e-12) <= 1.011 * expected[rank - 1 + slack]


def test_too_few_samples_are_an_error_with_a_level_that_works():
    calibration = Calibration.from_scores(np.arange(8.0)[:, None], np.ones(8), 8)
    with pytest.raises(InputError, match=r"needs 9 validation targets, .* on 8: request at most 0\.888"):
        calibration.get_margins(0.9)
    assert calibration.get_margins(0.888) == [7]


def test_negative_margin_does_not_invert_an_interval():
    lower, upper = IntervalBasis(np.array([0.0, 0]), np.array([10.0, 2])).widen(np.array(-2))
    assert (lower.tolist(), upper.tolist()) == ([2, 1], [8, 1])


def test_regression_is_calibrated_on_the_validation_errors_of_the_saved_weights(tmp_path):
    run = leafsolve.train(create_config({"type": "MeanSquaredError"}))
    for model in (run.model, run.best, leafsolve.load(run.folder / "model.safetensors")):
        margins = np.sort(np.abs(model.predict(VAL) - VAL[TARGETS].to_numpy()), axis=0)[89]
        prediction, lower, upper = model.predict_interval(TEST, 0.9)
        np.testing.assert_allclose([prediction - lower, upper - prediction], np.tile(margins, (2, 601, 1)), rtol=0.011)
    results, targets = model.evaluate(TEST, interval=0.9), TEST[TARGETS].to_numpy()
    assert results["coverage"] == pytest.approx(np.mean((lower <= targets) & (targets <= upper)))
    assert results["interval_width"] == pytest.approx(np.mean(upper - lower))

    for name in ("out.csv", "out.npz"):
        write_predictions(model, TEST, tmp_path / name, level=0.9)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")[["lower_a", "lower_b"]], lower, rtol=1e-5)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["upper"], upper)
    with pytest.raises(InputError, match="between 0 and 1"):
        model.predict_interval(TEST, 90)
    with pytest.raises(InputError, match=r"no calibration.*data\.val=0\.1"):
        leafsolve.train(create_config({"type": "MeanSquaredError"}, val=0)).model.predict_interval(TEST)


def test_quantiles_are_sorted_named_scored_and_exported(tmp_path):
    levels = [0.1, 0.5, 0.55]
    model = leafsolve.train(create_config({"type": "Quantile", "quantiles": levels}, 6)).best
    write_predictions(model, TEST, tmp_path / "out.csv", level=0.9)
    frame, predictions = pd.read_csv(tmp_path / "out.csv"), model.predict(TEST)
    assert (np.diff(predictions.reshape(-1, 2, 3)) >= 0).all()
    losses = [
        metrics.mean_pinball_loss(TEST[name], frame[f"prediction_{name}_q{level}"], alpha=level)
        for name in TARGETS
        for level in levels
    ]
    assert model.evaluate(TEST)["pinball_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert model.evaluate(VAL, interval=0.9)["coverage"] == pytest.approx(90 / 99, abs=0.011)
    np.testing.assert_allclose(run_exported_model(model, tmp_path / "model.onnx"), predictions, atol=1e-4)
    with pytest.raises(InputError, match="ascending numbers between 0 and 1"):
        Job(create_config({"type": "Quantile", "quantiles": [0.9, 0.1]}, 4))


def test_poisson_predicts_rates_in_the_units_of_the_counts(tmp_path):
    model = leafsolve.train(create_config({"type": "Poisson"})).best
    rates, lower, upper = model.predict_interval(TEST)
    results = model.evaluate(TEST)
    expected = metrics.mean_poisson_deviance(TEST[TARGETS].to_numpy().ravel(), rates.ravel())
    assert results["poisson_deviance"] == pytest.approx(expected, rel=1e-4)
    assert results["loss"] == pytest.approx(np.mean(rates - TEST[TARGETS].to_numpy() * np.log(rates)), rel=1e-4)
    assert lower.min() == 0
    assert np.ptp((upper - rates) / np.sqrt(rates), axis=0) == pytest.approx(0, abs=1e-3)
    np.testing.assert_allclose(run_exported_model(model, tmp_path / "model.onnx"), rates, rtol=1e-4)
    with pytest.raises(InputError, match="has the value -1, but the loss Poisson"):
        Job(create_config({"type": "Poisson"}, train=TRAIN.assign(b=np.arange(200) - 1)))
    with pytest.raises(InputError, match="has the value -2, but the loss Poisson"):
        model.evaluate(TEST.assign(b=-2))


def test_forecast_intervals_follow_the_scale_of_each_series_and_are_plotted(tmp_path):
    noise = np.random.default_rng(1).exponential(size=(2, 600)) * [[1], [100]]
    frame = pd.DataFrame({"item": np.repeat(["s", "t"], 600), "time": np.tile(np.arange(600), 2), "y": noise.ravel()})
    history = frame[frame.time < 400]
    data = {"train": history, "task": "forecast", "target": "y", "time": "time", "series": "item", "val": 0.4}
    net = [{"type": "Linear", "num_output": 2}, {"type": "MeanAbsoluteError"}]
    run = leafsolve.train(make_config(data=data | {"horizon": 2, "length": 16}, net=net, train={"max_iter": 60}))
    assert 0.85 < run.best.evaluate(frame, interval=0.9)["coverage"] < 0.95
    write_predictions(run.best, history, tmp_path / "out.csv", level=0.9)
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table) == ["item", "time", "prediction", "lower", "upper"]
    np.testing.assert_allclose(table.upper, run.best.predict_interval(history).upper.ravel(), rtol=1e-5)
    assert table.lower.min() >= 0
    assert table.upper[2] > 20 * table.upper[0]

    plot_runs([run.folder], tmp_path / "run.svg")
    plot_forecasts(run.best, history, tmp_path / "new.svg")
    for name, start in (("run.svg", 398), ("new.svg", 400)):
        svg = (tmp_path / name).read_text()
        assert "naive_mae" not in svg  # it is a line in the panel of mae
        assert all(text in svg for text in ("seasonal naive", "90% interval", f"steps from {start}"))
