"""List columns: vectors of numbers, and labels."""

import json

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.data.sources import open_source
from leafsolve.training.job import Job
from tests.data.tables.helpers import (
    FLOATS,
    ROW_COUNT,
    extract_overrides,
    init_and_load,
    load_unlabelled,
    write_columns,
    write_text,
)
from tests.helpers import make_config

RNG = np.random.default_rng(0)
VECTORS = RNG.standard_normal((ROW_COUNT, 3)).round(2)
TAG_NAMES = ["art", "local news", "sport"]
INDICATORS = RNG.integers(2, size=(ROW_COUNT, 3))
TAGS = [RNG.permutation(np.compress(row, TAG_NAMES)).tolist() for row in INDICATORS]
COLUMNS = {"embedding": VECTORS.tolist(), "tags": TAGS}
MULTILABEL_NET = [{"type": "Linear", "num_output": 3}, "SigmoidCrossEntropy"]
REGRESSION_NET = [{"type": "Linear", "num_output": 3}, "MeanSquaredError"]


def write_frame(method_name, path, columns=COLUMNS, **options):
    getattr(pd.DataFrame(columns), method_name)(path, **options)
    return path


def write_duckdb_csv():
    duckdb.read_parquet(write_frame("to_parquet", "t.parquet")).write_csv("t.csv")
    return "t.csv"


def write_delimited(separator):
    return write_frame("to_csv", "t.csv", COLUMNS | {"tags": list(map(separator.join, TAGS))}, index=False)


SOURCES = {
    "dict": lambda: COLUMNS | {"embedding": VECTORS},
    "pandas": lambda: pd.DataFrame(COLUMNS | {"embedding": list(VECTORS)}),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "parquet": lambda: write_frame("to_parquet", "t.parquet"),
    "JSON Lines": lambda: write_frame("to_json", "t.jsonl", orient="records", lines=True),
    "Python lists in CSV": lambda: write_frame("to_csv", "t.csv", index=False),
    "NumPy arrays in CSV": lambda: write_frame(
        "to_csv", "t.csv", {"embedding": list(VECTORS), "tags": list(map(np.array, TAGS))}, index=False
    ),
    "DuckDB lists in CSV": write_duckdb_csv,
    "bars": lambda: write_delimited("|"),
    "commas": lambda: write_delimited(", "),
}


def load_data(source, target="tags", net=MULTILABEL_NET, **options):
    return Job(make_config(data={"train": source, "target": target, "val": 0, **options}, net=net)).data


def standardize(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


@pytest.mark.parametrize("variant", SOURCES)
def test_every_format_gives_the_same_vectors_and_labels(variant):
    data = load_data(SOURCES[variant]())
    batch = data.train.get_batch(np.arange(ROW_COUNT))
    assert [column.element for column in data.preprocessing.targets.columns] == TAG_NAMES
    np.testing.assert_array_equal(batch["label"], INDICATORS)
    np.testing.assert_allclose(batch["data"], standardize(VECTORS), atol=1e-5)


def test_vector_may_be_the_target_and_labels_an_input():
    data = init_and_load(SOURCES["parquet"](), "data.target=embedding")
    batch = data.train.get_batch(np.arange(ROW_COUNT))
    np.testing.assert_allclose(batch["data"], standardize(INDICATORS), atol=1e-5)
    np.testing.assert_allclose(
        data.preprocessing.targets.get_output_scaling().apply(batch["label"]), VECTORS, atol=1e-5
    )
    np.testing.assert_array_equal(load_unlabelled(data.preprocessing, INDICATORS).arrays["data"][:], batch["data"])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a|b", "b|a", "a", "c", "b|c"], ["a", "b", "c"]),
        (["art|news", "news|Art", "art", "news"], ["art", "news"]),
        (["10;2", "2", "10", "2;10;3", "3"], ["2", "3", "10"]),
        (["[4]", "[4, 12]", "[]"], ["4", "12"]),
        (["agree", "strongly agree", "disagree", "strongly disagree"], [None]),
        (["Paris, TX", "Austin, TX", "Paris", "Rome, NY", "Bath, ME"], [None]),
        (["red|S", "red|L", "blue|S", "blue|L"], [None]),
    ],
)
def test_init_tells_labels_from_classes(values, expected):
    data = init_and_load(write_columns(a=FLOATS, y=values))
    assert [column.element for column in data.preprocessing.targets.columns] == expected


def test_one_row_of_a_data_frame_keeps_its_lists():
    data = load_data(COLUMNS)
    dataset = load_unlabelled(data.preprocessing, pd.DataFrame(COLUMNS).iloc[1])
    np.testing.assert_array_equal(dataset.arrays["data"][:], data.train.arrays["data"][1:2])


def test_task_option_keeps_combinations_as_classes():
    data = init_and_load(write_columns(a=FLOATS, y=["a|b", "a", "b"]), task="classes")
    assert data.preprocessing.classes == ["a", "a|b", "b"]


@pytest.mark.parametrize("use_parquet", [False, True])
def test_null_lists_and_items_are_missing_values(use_parquet):
    columns = {"embedding": [None, [], [None, 1.0, 2.0], *VECTORS[3:].tolist()], "tags": [*TAGS[:-1], None]}
    data = load_data(write_frame("to_parquet", "t.parquet", columns) if use_parquet else columns)
    assert len(data.train) == ROW_COUNT - 1
    assert (data.train.arrays["data"][:3] == 0).sum(axis=1).tolist() == [3, 3, 1]


def test_vectors_of_different_lengths_are_rejected_with_a_remedy():
    columns = COLUMNS | {"a": FLOATS, "embedding": [*VECTORS[:-1].tolist(), [0.5]]}
    path = write_frame("to_parquet", "t.parquet", columns)
    with pytest.raises(InputError, match=r"row 60 of column 'embedding' .* a list of 3 numbers") as error:
        init_and_load(path, "data.target=tags")
    assert len(init_and_load(path, "data.target=tags", *extract_overrides(error.value)).train) == ROW_COUNT


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"embedding": [1.5, 2], "tags": []}, "new.jsonl:1: .* a list of 3 numbers"),
        ({"embedding": 1.5, "tags": []}, "new.jsonl:1: .* a list of 3 numbers"),
        ({"embedding": [1, 2, 3], "tags": ["film"]}, "did not see the label 'film'"),
    ],
)
def test_lists_that_differ_from_training_are_rejected(row, message):
    preprocessing = load_data(COLUMNS).preprocessing
    with pytest.raises(InputError, match=message):
        preprocessing.load_dataset(open_source(write_text(json.dumps(row), "new.jsonl")), labelled=True)


def test_labels_are_rejected_by_other_losses():
    with pytest.raises(InputError, match="lists of labels"):
        load_data(COLUMNS, net=[MULTILABEL_NET[0], "SoftmaxCrossEntropy"])


def test_list_columns_resume_and_export_with_one_input_each():
    path = write_frame("to_parquet", "t.parquet", COLUMNS | {"y": VECTORS[::-1].tolist()})
    config = make_config(data={"train": path, "target": "y"}, net=REGRESSION_NET, train={"max_iter": 1})
    leafsolve.train(config, "run", quiet=True)
    model = leafsolve.train(config, "run", resume=True, overrides=["train.max_iter=2"], quiet=True).model
    model.export("m.onnx")
    padded_tags = np.array([[*tags, "", "", ""][:3] for tags in TAGS], object)
    inputs = {"embedding": VECTORS.astype(np.float32), "tags": padded_tags}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(None, inputs)[0], model.predict(path), atol=1e-5
    )
