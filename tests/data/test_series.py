"""Forecasting: time parsing, windows, validation and predictions."""

import io
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.model.predictions import write_predictions
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import assert_same_bits, run_cli


def make_sales(days=200, shops="ab"):
    rng, dates = np.random.default_rng(0), pd.date_range("2023-01-01", periods=days)
    week = np.array([0, 1, 2, 3, 4, 9, 8])[dates.day_of_week]
    return pd.concat(
        pd.DataFrame({"date": dates, "shop": shop, "sold": 10**k * (50 + week + rng.normal(0, 1, days))})
        for k, shop in enumerate(shops)
    ).reset_index(drop=True)


def write_forecast_config(frame, outputs=7, **data):
    frame.to_csv("t.csv", index=False)
    return {
        "data": {"train": "t.csv", "task": "forecast", "target": "sold", "length": 14, "horizon": 7} | data,
        "net": [{"type": "Linear", "num_output": outputs}, {"type": "MeanAbsoluteError"}],
        "solver": {"type": "Adam", "base_lr": 0.01},
        "train": {"max_iter": 20},
    }


def predict_forecast_table(model, source):
    write_predictions(model, source, Path("out.csv"))
    return pd.read_csv("out.csv")


def test_init_train_and_predict_beat_the_naive_forecast():
    make_sales().sample(frac=1, random_state=0).to_csv("t.csv", index=False)
    assert "a series for each shop" in run_cli("init", "t.csv", "--target", "sold", "--task", "forecast").stdout
    metrics = leafsolve.train("config.yaml", "run").metrics[-1]
    assert metrics["mae"] < 0.9 * metrics["naive_mae"]
    predicted = pd.read_csv(io.StringIO(run_cli("predict", "run", "t.csv").stdout), parse_dates=["date"])
    expected = make_sales(207).groupby("shop").tail(7)
    assert predicted[["shop", "date"]].values.tolist() == expected[["shop", "date"]].values.tolist()
    np.testing.assert_allclose(predicted["prediction"], expected["sold"], rtol=0.08)


def test_validation_uses_latest_steps_and_metrics_match_pandas():
    frame = make_sales(shops="a")
    run = leafsolve.train(write_forecast_config(frame))
    data, sold = Job(write_forecast_config(frame)).data, frame["sold"]
    ends = data.train.arrays["data"].ends
    assert ends[data.train.indices].max() + 7 == ends[data.val.indices].min() == 180
    naive_errors = (sold - sold.shift(7)).abs().to_numpy()
    assert run.metrics[-1]["naive_mae"] == pytest.approx(
        np.mean([naive_errors[end : end + 7] for end in range(180, 194)])
    )
    errors = [run.model.predict(frame[:end])[0] - sold[end : end + 7].to_numpy() for end in range(180, 194)]
    assert run.metrics[-1]["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%Y%m%d", "%Y-%m-%dT00:00:00Z"])
def test_date_format_and_row_order_do_not_change_the_data(pattern):
    frame = make_sales()
    expected = Job(write_forecast_config(frame)).data.train.compute_digest()
    frame["date"] = frame["date"].dt.strftime(pattern)
    assert Job(write_forecast_config(frame.sample(frac=1, random_state=1))).data.train.compute_digest() == expected


@pytest.mark.parametrize(
    ("step", "step_name", "season", "first_time"),
    [
        ("15min", "15 minutes", 96, "2020-01-05 04:00:00"),
        ("B", "1 weekday", 5, "2021-07-14"),
        ("W", "1 week", 52, "2027-09-05"),
        ("ME", "1 month", 12, "2053-05-31"),
        ("QS", "1 quarter", 4, "2120-01-01"),
    ],
)
def test_frequency_season_and_future_times_are_inferred(step, step_name, season, first_time):
    frame = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=400, freq=step), "sold": np.arange(400.0)})
    model = leafsolve.train(write_forecast_config(frame, length=100)).model
    forecast = model.preprocessing.inputs.windows
    assert (str(forecast.timing.clock), forecast.season, predict_forecast_table(model, frame)["when"][0]) == (
        step_name,
        season,
        first_time,
    )


def test_duplicate_times_are_rejected_or_aggregated():
    frame = make_sales(shops="a")
    assert len(Job(write_forecast_config(pd.concat([frame, frame[5:6]]))).data.train) == len(
        Job(write_forecast_config(frame)).data.train
    )
    duplicated = pd.concat([frame, frame[5:6].assign(sold=1.0)])
    with pytest.raises(InputError, match=r"2023-01-06.*other values.*data.repeats=mean"):
        Job(write_forecast_config(duplicated))
    assert (
        Job(write_forecast_config(duplicated, repeats="sum")).data.train.arrays["data"].values[5, 0]
        == frame["sold"][5] + 1
    )


def test_missing_steps_are_forward_filled_and_not_evaluated(capsys):
    frame = make_sales(shops="a")
    windows = Job(write_forecast_config(frame.drop([20, 21, 190]))).data.train.arrays["data"]
    assert "3 steps of 1 day were forward-filled" in capsys.readouterr().err
    np.testing.assert_allclose(windows.values[19:23, 0], frame["sold"][[19, 19, 19, 22]])
    assert np.isnan(windows.raw_targets[190, 0])


def test_future_rows_without_targets_do_not_change_the_forecast():
    frame = make_sales(shops="a")
    model = leafsolve.train(write_forecast_config(frame)).model
    with_future_rows = make_sales(207, "a").assign(sold=frame["sold"])
    assert predict_forecast_table(model, with_future_rows).equals(predict_forecast_table(model, frame))


@pytest.mark.parametrize(
    ("make_invalid_config", "message"),
    [
        (
            lambda frame: write_forecast_config(frame, outputs=3),
            r"\(64, 3\) from linear1 and \(64, 7\) from label",
        ),
        (lambda frame: write_forecast_config(frame[:15]), "the longest series has 15"),
        (
            lambda frame: write_forecast_config(frame.assign(date=[*frame["date"].astype(str)[:-1], "soon"])),
            "row 400.*soon",
        ),
        (lambda frame: write_forecast_config(frame.assign(sent=frame["date"])), "data.time=COLUMN: date, sent"),
        (lambda frame: write_forecast_config(frame, step="fortnight"), "step should be such as"),
    ],
)
def test_invalid_forecast_configs_are_rejected(make_invalid_config, message):
    with pytest.raises(InputError, match=message):
        Job(make_invalid_config(make_sales()))


def test_forecast_with_covariates_resumes_and_exports():
    frame = make_sales(shops="a").assign(heat=np.sin(np.arange(200)))
    config = write_forecast_config(frame, covariates="heat")
    uninterrupted = leafsolve.train(config).model
    leafsolve.train(config, "parts", overrides=["train.max_iter=9"])
    assert_same_bits(leafsolve.train(config, "parts", resume=True).model.weights(), uninterrupted.weights())
    uninterrupted.export("m.onnx")
    inputs = {name: frame[name].to_numpy()[None, -14:] for name in ("sold", "heat")}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(None, inputs)[0], uninterrupted.predict(frame), 1e-5
    )


def test_init_writes_inferred_options():
    pd.DataFrame({"year": 1950 + np.arange(240) / 12, "y": np.arange(240) % 12}).round(4).to_csv("t.csv", index=False)
    write_initial_config(Path("c.yaml"), Path("t.csv"), task="forecast")
    options = Job("c.yaml").config.data
    assert (options.time, options.season, options.horizon, options.length) == (["year"], 12, 12, 144)
