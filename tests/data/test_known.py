"""Known covariates, calendar features and the lower bounds of forecasts."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.data.sequences.forecast import get_windows
from leafsolve.data.sources import open_source
from leafsolve.tools.init.writer import build_config
from leafsolve.training.job import Job

LENGTH, HORIZON = 8, 3


def make_table(step_count=60, frequency="D", future_count=0):
    """Return two shops. Only shop b has a negative target, at its first step."""
    rng = np.random.default_rng(0)
    frames = []
    for shop in "ab":
        frame = pd.DataFrame({"shop": shop, "date": pd.date_range("2023-12-01", periods=step_count, freq=frequency)})
        frame["price"] = rng.normal(10, 2, step_count)
        frame["event"] = rng.choice(["fair", "sale", None], step_count)
        frame["y"] = 1 + rng.random(step_count) + 5 * (frame["event"] == "sale")
        frame.loc[0, "y"] = -1 if shop == "b" else 1
        frame.loc[step_count - future_count :, "y"] = np.nan
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def make_config(table, **options):
    data = {"task": "forecast", "train": table, "target": "y", "series": "shop", "length": LENGTH, "horizon": HORIZON}
    return {
        "data": data | {"known_covariates": ["price", "event"], "batch_size": 16} | options,
        "net": [
            {"type": "Linear", "name": "first", "num_output": HORIZON, "inputs": "data"},
            {"type": "Linear", "name": "second", "num_output": HORIZON, "inputs": "known"},
            {"type": "Add", "inputs": ["first", "second"]},
            {"type": "MeanAbsoluteError"},
        ],
        "solver": {"type": "Adam", "base_lr": 1e-3},
        "train": {"max_iter": 1},
    }


def load_dataset(job, table, labelled):
    return job.data.preprocessing.load_dataset(open_source(table), labelled)


def encode_rows(job, rows):
    price = job.data.preprocessing.inputs.known.columns[0]
    return np.array([(rows["price"] - price.mean) / price.std, rows["event"] == "fair", rows["event"] == "sale"], float)


def test_windows_hold_the_covariates_of_their_own_steps():
    table = make_table(future_count=5)
    job = Job(make_config(table.sample(frac=1, random_state=0)))
    for dataset in (job.data.train, job.data.val):
        windows = get_windows(dataset)
        for index in dataset.indices:
            start = pd.Timestamp(windows.ticks[windows.ends[index]], unit="s")
            rows = table[table["shop"] == "ab"[windows.series_indices[index]]].set_index("date")
            dates = pd.date_range(start - pd.Timedelta(days=LENGTH), periods=LENGTH + HORIZON)
            if dates[0] >= rows.index[0]:
                np.testing.assert_allclose(dataset.arrays["known"][index], encode_rows(job, rows.loc[dates]), atol=1e-6)
    actual = load_dataset(job, table, labelled=False).arrays["known"][1]
    np.testing.assert_allclose(actual, encode_rows(job, table[-5 - LENGTH : -5 + HORIZON]), atol=1e-6)


def test_incomplete_future_names_the_series_and_the_time():
    table = make_table(future_count=HORIZON)
    job = Job(make_config(table))
    for incomplete in (table.drop(118), table.assign(price=table["price"].mask(table.index == 118))):
        with pytest.raises(InputError, match="'price' has no value at 2024-01-28 for b"):
            load_dataset(job, incomplete, labelled=False)


def test_evaluation_takes_earlier_covariates_from_the_model():
    table = make_table()
    is_later = table["date"] > "2024-01-20"
    job = Job(make_config(table[~is_later]))
    whole, later = (load_dataset(job, rows, labelled=True) for rows in (table, table[is_later]))
    assert len(whole) == len(later) == 14
    np.testing.assert_array_equal(*(dataset.get_batch(np.arange(14))["known"] for dataset in (whole, later)))


def test_summed_rows_do_not_reveal_their_count():
    table = make_table()
    repeated = pd.concat([table, table[::3]])
    first, second = (Job(make_config(rows, repeats="sum", step="1 day")) for rows in (table, repeated))
    actual = load_dataset(second, repeated, labelled=True).arrays["known"][-1]
    np.testing.assert_allclose(actual, encode_rows(second, table[-LENGTH - HORIZON :]), atol=1e-6)
    assert len(first.data.train) == len(second.data.train)


def test_flag_that_is_one_or_empty_is_not_forward_filled():
    table = make_table()
    table["flag"] = np.where(table["event"] == "sale", 1, np.nan)
    job = Job(make_config(table, known_covariates="flag"))
    np.testing.assert_array_equal(job.data.val.arrays["known"][-1][0], table["flag"][-LENGTH - HORIZON :].notna())


@pytest.mark.parametrize(
    ("frequency", "field", "period"),
    [("h", "hour", 24), ("B", "weekday", 7), ("W", "day_of_year", 365.25), ("ME", "month", 12), ("QS", "month", 12)],
)
def test_calendar_features_match_pandas(frequency, field, period):
    table = make_table(frequency=frequency)
    job = Job(make_config(table, known_covariates=[], calendar=field))
    times = pd.date_range(table["date"].iloc[-LENGTH], periods=LENGTH + HORIZON, freq=frequency)
    angles = 2 * np.pi * np.outer([1, 2, 3], getattr(times, field)) / period
    actual = load_dataset(job, table, labelled=False).arrays["known"][0]
    np.testing.assert_allclose(actual, np.concatenate([np.sin(angles), np.cos(angles)]), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"known_covariates": "Y"}, "in both target and known_covariates"),
        ({"calendar": "hour"}, "hour does not apply to steps of 1 day"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        Job(make_config(make_table(), **options))


def test_net_must_read_the_known_inputs():
    config = make_config(make_table())
    with pytest.raises(InputError, match="no layer has the input 'known'"):
        Job(config | {"net": [config["net"][0], config["net"][-1]]})


def test_init_reports_future_columns(capsys):
    table = make_table(future_count=HORIZON).assign(visits=lambda frame: frame["y"] * 2)
    build_config(table, {"target": "y"}, "forecast")
    assert "price, event continue after the last target" in capsys.readouterr().err


def test_lower_bounds_depend_only_on_earlier_steps():
    table = make_table()
    table.loc[30, "y"] = -1
    windows = get_windows(Job(make_config(table)).data.train)
    is_signed = (windows.series_indices == 1) | (windows.ticks[windows.ends] > table["date"][30].timestamp())
    np.testing.assert_array_equal(windows.lower_bounds[:, 0], np.where(is_signed, -np.inf, 0))
    assert np.isinf(get_windows(Job(make_config(table, allow_negative=True)).data.train).lower_bounds).all()


def test_predictions_metrics_and_onnx_agree_on_negative_forecasts(tmp_path):
    table = make_table(future_count=HORIZON)
    model = leafsolve.train(make_config(table, calendar="weekday"), tmp_path / "run", quiet=True).model
    model.net.table.get_arrays()["first.bias"].assign(np.full(HORIZON, -1000, np.float32))
    recent = table.groupby("shop").tail(LENGTH + HORIZON)  # without the negative value
    predictions = model.predict(recent)
    assert (predictions[0] == 0).all()
    assert (predictions[1] < 0).all()
    shop = make_table(63).query("shop == 'a'")[57:60]
    assert model.evaluate(shop)["mae"] == pytest.approx(shop["y"].mean())

    model.export(tmp_path / "model.onnx")
    columns = {"price": recent["price"], "event": recent["event"].fillna(""), "y": recent["y"]}
    columns["calendar.weekday"] = recent["date"].dt.day_of_week.astype(float)
    inputs = {name: column.to_numpy().reshape(2, -1) for name, column in columns.items()}
    inputs |= {"y": inputs["y"][:, :LENGTH], "series.shop": np.array(["a", "b"], object)}
    actual = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(actual, predictions, rtol=1e-6)
