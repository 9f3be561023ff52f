"""Which steps of a forecast are labels, which ones evaluation scores, and what fine-tuning inherits."""

import numpy as np
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.data.sequences.forecast import get_windows
from leafsolve.layers import Linear, MeanSquaredError
from leafsolve.training.job import Job
from tests.data.test_series import make_sales, write_forecast_config


def test_missing_labels_affect_neither_the_loss_nor_the_gradient():
    rng = np.random.default_rng(0)
    x, y, mask = rng.normal(size=(4, 3)), rng.normal(size=(4, 2)), np.array([[1, 0], [0, 0], [1, 1], [0, 1.0]])
    arrays = {"data": x, "label": y, "label.mask": mask}
    net = leafsolve.Net(
        [Linear(num_output=2, bias=False), MeanSquaredError()], inputs={name: arrays[name].shape for name in arrays}
    )
    errors = (x @ net.learnable_weights_data()[0].numpy().T - y) * mask
    assert float(net.forward(**arrays)) == pytest.approx((errors**2).sum() / 4, rel=1e-5)
    net.backward()
    np.testing.assert_allclose(net.learnable_weights_gradients()[0].numpy(), 2 * errors.T @ x / 4, rtol=1e-4)


def test_mostly_missing_weekday_is_learned_from_its_values():
    dates = pd.date_range("2022-01-03", periods=700)
    is_missing = (dates.day_of_week == 5) & (np.random.default_rng(0).random(700) < 0.7)
    frame = pd.DataFrame({"date": dates, "sold": np.where(dates.day_of_week > 4, 100.0, 10)})[~is_missing]
    model = leafsolve.train(write_forecast_config(frame), overrides=["train.max_iter=600"]).model
    for end in range(-21, 0, 3):
        future_dates = pd.date_range(frame["date"].iloc[end - 1], periods=8)[1:]
        expected = np.where(future_dates.day_of_week > 4, 100, 10)
        np.testing.assert_allclose(model.predict(frame[:end])[0], expected, atol=10)


def test_sum_of_no_rows_is_zero_up_to_the_end_of_the_table():
    frame = make_sales(60).assign(sold=2.0).drop([10, 117, 118, 119])
    frame.loc[20, "sold"] = np.nan
    first, second = get_windows(Job(write_forecast_config(frame, repeats="sum")).data.train).series
    np.testing.assert_array_equal(first.values[[9, 10, 20], 0], [2, 0, np.nan])
    assert second.values[55:, 0].tolist() == [2, 2, 0, 0, 0]


def test_keys_that_differ_in_case_are_one_series_unless_their_times_collide():
    frame = make_sales(60)
    frame.loc[0, "shop"] = "A"
    for table, expected_keys in ((frame, ["a", "b"]), (make_sales(60, "Aa"), ["A", "a"])):
        all_series = get_windows(Job(write_forecast_config(table)).data.train).series
        assert [(*series.key, len(series.values)) for series in all_series] == [(key, 60) for key in expected_keys]


def test_future_covariates_are_reported(capsys):
    frame = make_sales(shops="a").assign(heat=np.arange(200.0))
    frame.loc[193:, "sold"] = np.nan
    Job(write_forecast_config(frame, covariates="heat"))
    assert "future values of heat, in 7 rows after the last value of sold, are not used" in capsys.readouterr().err


@pytest.mark.parametrize("holdout_count", [3, 7, 10])
def test_evaluation_scores_only_steps_after_training(holdout_count):
    frame = make_sales(200 + holdout_count).sort_values(["date", "shop"], ignore_index=True)
    frame.loc[400:, "sold"] += 500
    model = leafsolve.train(write_forecast_config(frame[:400])).model
    errors = [
        model.predict(frame[:end])[:, :holdout_count] - frame["sold"][end : end + 14].to_numpy().reshape(-1, 2).T
        for end in range(400, max(len(frame) - 14, 400) + 1, 2)
    ]
    for first_row in (0, 390, 400):
        assert model.evaluate(frame[first_row:])["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


def test_sums_of_no_rows_are_scored_in_a_file_of_later_steps():
    frame = make_sales(207).sort_values(["date", "shop"], ignore_index=True).drop([401, 403, 413])
    model = leafsolve.train(write_forecast_config(frame[:400], repeats="sum")).model
    assert model.evaluate(frame[400:]) == pytest.approx(model.evaluate(frame))


def test_evaluation_of_the_training_file_scores_the_validation_steps(capsys):
    config = write_forecast_config(make_sales())
    run = leafsolve.train(config)
    assert run.model.evaluate("t.csv")["mae"] == pytest.approx(run.metrics[-1]["mae"])
    assert "no steps after the training file" in capsys.readouterr().err
    with pytest.raises(InputError, match="trained on all of its times"):
        run.model.evaluate(make_sales(100))


def test_validation_file_needs_only_later_steps():
    frame = make_sales(shops="a")
    frame[190:].to_csv("val.csv", index=False)
    val = Job(write_forecast_config(frame[:190], val="val.csv")).data.val
    np.testing.assert_allclose(get_windows(val).get_future_targets(val.indices)[0], frame["sold"][190:197])
    assert len(val) == 4


def test_fine_tuning_follows_the_config_and_validates_on_untrained_steps():
    frame = make_sales(shops="a").assign(returned=np.arange(200) % 7 + 5.0)
    leafsolve.train(write_forecast_config(frame), "sales")
    config = write_forecast_config(frame, target="returned", length=None, horizon=None, season=2)
    model = leafsolve.train(config, overrides=["train.weights=sales"]).model
    assert 4 < model.predict(frame).min() < model.predict(frame).max() < 13
    windows = model.preprocessing.inputs.windows
    assert (windows.length, windows.horizon, windows.season) == (14, 7, 2)

    val = Job(write_forecast_config(frame, val=0.5), ["train.weights=sales"]).data.val
    assert get_windows(val).ends[val.indices].min() == 180
