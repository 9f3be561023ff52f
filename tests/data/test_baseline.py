"""The baseline forecast, and the windows whose output corrects it."""

import numpy as np
import onnxruntime
import pytest

import leafsolve
from leafsolve.data.sequences.baseline import LIKELIHOOD_POWER, MODELS, Baseline, StructuralModel, list_seasons
from leafsolve.data.sequences.forecast import get_windows
from leafsolve.data.sequences.frequency import Frequency
from leafsolve.training.job import Job
from tests.data.test_series import make_sales, write_forecast_config

QUARTERLY = Baseline(seasons=[4], min_length=4)


def condition_gaussian(model, values, horizon):
    """Return the forecast and the profile log-likelihood, from the joint covariance of the differences."""
    differences, count = np.diff(values), len(values) - 1
    steps = np.arange(count + horizon)
    covariance = model.compute_autocovariance([4], len(steps))[abs(steps[:, None] - steps)]
    coefficients = np.linalg.solve(covariance[:count, :count], differences)
    likelihood = -(count * np.log(differences @ coefficients) + np.linalg.slogdet(covariance[:count, :count])[1]) / 2
    return values[-1] + np.cumsum(covariance[count:, :count] @ coefficients), likelihood


@pytest.mark.parametrize(("offset", "padding"), [(0, 0), (0, 9), (30, 0), (30, 9)])
def test_forecast_is_the_weighted_conditional_mean_whatever_the_padding(offset, padding):
    values = offset + np.random.default_rng(0).normal(size=24).cumsum() + np.tile([3, -3, 1, 0], 6)
    results = [condition_gaussian(model, values, 5) for model in MODELS]
    if offset:
        logs = np.log(values)
        log_results = [condition_gaussian(model, logs, 5) for model in MODELS]
        results += [(np.exp(forecast), likelihood - logs[1:].sum()) for forecast, likelihood in log_results]
    forecasts, likelihoods = map(np.array, zip(*results, strict=True))
    expected = np.average(forecasts, axis=0, weights=np.exp(LIKELIHOOD_POWER * (likelihoods - likelihoods.max())))
    actual = QUARTERLY.predict(np.pad(values, (padding, 0), "edge")[None], 5)
    np.testing.assert_allclose(actual[0], expected, atol=1e-3)


def test_autocovariance_of_a_noisy_random_walk():
    model = StructuralModel(3, 0, 0.5, 0, 0.5, 0, 0, 0, 0)
    assert model.compute_autocovariance([], 3).tolist() == [7, -3, 0]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_regular_series_are_continued_at_any_scale(scale):
    steps, pattern = np.arange(48), np.tile([1.2, 0.7, 1, 1.1], 12)
    series = scale * np.array([0 * steps, 0 * steps + 5, 10 * pattern - steps, 1.03**steps * pattern])
    np.testing.assert_allclose(QUARTERLY.predict(series[:, :44], 4), series[:, 44:], rtol=0.01)


def test_one_event_after_zeros_is_not_a_trend():
    window = np.append(np.zeros(95), 5)[None]
    assert abs(Baseline.create([7], 96, 400).predict(window, 7)).max() < 8


def test_intraday_steps_have_a_weekly_season():
    hourly, monthly = Frequency(unit="second", step=3600), Frequency(unit="month")
    assert [list_seasons(24, hourly), list_seasons(12, hourly), list_seasons(1, monthly)] == [[24, 168], [12], []]


def test_windows_are_padded_within_their_series_and_labels_are_scaled_errors():
    frame = make_sales(60)
    train = Job(write_forecast_config(frame, baseline=True, length=40, val=0)).data.train
    windows, sold = get_windows(train), frame["sold"].to_numpy()[60:]
    assert len(train) == 2 * (60 - 15 - 7 + 1)
    index = len(train) // 2  # the first window of the second series
    forecast = windows.forecast.baseline.predict(sold[None, :15], 7)[0]
    scale = abs(sold[7:15] - sold[:8]).mean() + windows.forecast.floors[0]
    np.testing.assert_allclose(train.arrays["label"][[index]][0], (sold[15:22] - forecast) / scale, atol=1e-3)


def test_onnx_matches_predict_for_padded_signed_and_constant_series():
    frame = make_sales(60, "abc").assign(other=lambda frame: 55 - frame["sold"])
    frame.loc[frame["shop"] == "c", "other"] = 0
    config = write_forecast_config(frame, 14, baseline=True, length=40, target=["sold", "other"], allow_negative=True)
    model = leafsolve.train(config).model
    model.export("m.onnx")
    recent = frame.groupby("shop").tail(30)
    inputs = {name: np.pad(np.reshape(recent[name], (3, 30)), ((0, 0), (10, 0)), "edge") for name in ("sold", "other")}
    actual = onnxruntime.InferenceSession("m.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(actual, model.predict(recent), rtol=1e-5, atol=1e-3)
    later = make_sales(67, "abc").assign(other=0.0)
    later = later[later["date"] > frame["date"].max()]
    errors = model.predict(frame) - np.hstack([np.reshape(later[name], (3, 7)) for name in ("sold", "other")])
    assert model.evaluate(later)["mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)
