"""Typed tables: pandas and Polars data frames, and Parquet files."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from leafsolve.training.job import Job
from tests.data.tables.helpers import FLOATS, INTEGERS, LABELS, ROW_COUNT, load_unlabelled
from tests.helpers import make_config

CLASSIFIER = [{"type": "Linear", "num_output": 3}, "SoftmaxCrossEntropy"]


def load_training_data(source, **data_options):
    return Job(make_config(data={"train": source, "target": "y", **data_options}, net=CLASSIFIER)).data


def summarize_inputs(data):
    """Return the categories or the rounded mean of each input column."""
    return [(column.name, column.categories or round(column.mean, 3)) for column in data.preprocessing.inputs.columns]


@pytest.mark.parametrize("use_parquet", [False, True])
def test_pandas_columns_keep_their_types(use_parquet):
    frame = pd.DataFrame(
        {
            "rate": np.resize([1.234, 1.5], ROW_COUNT),
            "zip": np.resize(["01234", "10115"], ROW_COUNT),
            "grade": pd.Categorical(np.resize(["1", "2", "3"], ROW_COUNT)),
            "count": pd.array(np.resize([1, None, 3], ROW_COUNT), "Int64"),
            "when": pd.to_datetime(np.resize(["2020-01-01", None], ROW_COUNT)),
            "y": np.resize([2**60, 2**60 + 1], ROW_COUNT),
        },
        index=pd.Index(np.arange(ROW_COUNT) ** 2, name="sample"),
    )
    frame.to_parquet("t.parquet")
    source = "t.parquet" if use_parquet else frame
    data = load_training_data(source, val=source, decimal=",")
    assert summarize_inputs(data) == [
        ("rate", 1.367),
        ("zip", ["01234", "10115"]),
        ("grade", ["1", "2", "3"]),
        ("count", 2),
    ]
    assert data.preprocessing.classes == [str(2**60), str(2**60 + 1)]


@pytest.mark.parametrize("use_parquet", [False, True])
def test_pandas_durations_periods_and_na_strings(use_parquet):
    units = ("s", "ms", "us", "ns")
    frame = pd.DataFrame({unit: 9 * pd.to_timedelta(INTEGERS, "D").as_unit(unit) for unit in units})
    frame["year"] = pd.period_range("1990", periods=ROW_COUNT, freq="Y")
    frame["month"] = pd.period_range("1990", periods=ROW_COUNT, freq="M")
    frame["y"] = np.resize(["NA", *["Pass", "Fail"] * 5], ROW_COUNT)
    frame.to_parquet("t.parquet")
    preprocessing = load_training_data("t.parquet" if use_parquet else frame).preprocessing
    mean_seconds = 9 * 86400 * np.mean(INTEGERS)
    assert [column.mean for column in preprocessing.inputs.columns] == pytest.approx([mean_seconds] * 4 + [2019.5])
    assert preprocessing.classes == ["Fail", "NA", "Pass"]


def test_polars_frame_gives_the_same_data_as_pandas():
    columns = {
        "a": FLOATS,
        "count": [1, None, 3] * 20,
        "grade": ["1", "2", "3"] * 20,
        "city": ["Oslo", None, "Bern", "Oslo"] * 15,
        "wait": [timedelta(minutes=integer) for integer in INTEGERS],
        "y": LABELS,
    }
    frame = pl.DataFrame(columns, schema_overrides={"grade": pl.Categorical})
    data = load_training_data(frame)
    assert summarize_inputs(data) == [
        ("a", round(FLOATS.mean(), 3)),
        ("count", 2),
        ("grade", ["1", "2", "3"]),
        ("city", ["Bern", "Oslo"]),
        ("wait", round(60 * np.mean(INTEGERS), 3)),
    ]
    indices = np.arange(ROW_COUNT)
    expected = load_training_data(pd.DataFrame(columns).astype({"grade": "category"})).train.get_batch(indices)
    np.testing.assert_equal(data.train.get_batch(indices), expected)
    np.testing.assert_array_equal(
        load_unlabelled(data.preprocessing, frame).get_batch(indices)["data"], expected["data"]
    )
