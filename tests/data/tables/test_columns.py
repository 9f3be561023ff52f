"""Encoding with fitted columns, in training and in prediction."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sources import open_source
from leafsolve.storage.migrations import migrate_metadata
from leafsolve.training.job import Job
from tests.data.tables.helpers import (
    CITIES,
    CUSTOMER_HEADER,
    CUSTOMER_ROWS,
    FLOATS,
    INTEGERS,
    LABELS,
    extract_overrides,
    init_and_load,
    init_and_train,
    load_unlabelled,
    make_customer_config,
    write_columns,
    write_customers,
    write_rows,
    write_text,
)
from tests.helpers import run_cli


def test_encoding_is_fitted_to_the_training_rows_only(capsys):
    dataset = Job(make_customer_config(write_customers())).data.train
    warnings = capsys.readouterr().err
    assert "customer_id (an identifier), name (free text), joined (dates)" in warnings
    features = dataset.get_batch(np.arange(32))["data"]
    rows = [CUSTOMER_ROWS[index] for index in dataset.indices]
    sizes = np.array([row[2] or np.nan for row in rows])
    np.testing.assert_allclose(features[:, 0], np.nan_to_num((sizes - np.nanmean(sizes)) / np.nanstd(sizes)), atol=1e-6)
    assert features[:, 2:].tolist() == [[row[4] == city for city in sorted(CITIES)] for row in rows]


def test_prediction_matches_columns_by_name():
    leafsolve.train(make_customer_config(write_customers()), "run")
    model = leafsolve.load("run")
    expected = model.predict("t.csv")

    reordered_rows = [[row[4].upper(), 1, row[3], row[2]] for row in CUSTOMER_ROWS]
    reordered_path = write_rows([[" CITY", "extra", "Income", "size"], *reordered_rows], "new.csv")
    np.testing.assert_array_equal(model.predict(reordered_path), expected)

    first_row = {name: [cell] for name, cell in zip(CUSTOMER_HEADER, CUSTOMER_ROWS[0], strict=True)}
    np.testing.assert_allclose(model.predict(first_row), expected[:1], atol=1e-5)

    unseen, missing = model.predict({"size": [1, 1], "income": [1000, 1000], "city": ["Atlantis", None]})
    np.testing.assert_array_equal(unseen, missing)
    with pytest.raises(InputError, match="no column 'income'"):
        model.predict({"size": [1], "city": ["x"]})


def test_other_rows_do_not_change_the_value_of_a_row():
    path = write_columns("t.tsv", "\t", income=["6.729", "2.674"], rate=["0,09", "0,6", "0,26"], y=INTEGERS)
    model = init_and_train(path)
    expected = model.predict({"income": [4000], "rate": [1]})
    for other_rows in ("", "4.000\t0,5\n"):
        new_path = write_text(f"income\trate\n4.000\t1\n{other_rows}", "new.tsv")
        np.testing.assert_allclose(model.predict(new_path)[:1], expected, atol=1e-6)

    ambiguous_path = write_text("income\trate\n4,000\t1\n4,000\t0.5\n", "new.tsv")
    message = run_cli("predict", "run", ambiguous_path, status=2).stderr.strip()
    output = run_cli("predict", "run/model.safetensors", ambiguous_path, "--set", extract_overrides(message)[0]).stdout
    assert float(output.split()[1]) == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("separator", "cells", "new_text"),
    [
        (",", [20 * integer for integer in INTEGERS], "v;k\n1.050;p\n"),
        (",", FLOATS, "v;k\n1,050;p\n"),
        (";", ["1,5", "2,5"], "v,k\n1.050,p\n"),
    ],
)
def test_ambiguous_number_in_a_file_with_another_delimiter_is_rejected(separator, cells, new_text):
    preprocessing = init_and_load(write_columns("t.csv", separator, v=cells, k=["p", "q"], y=LABELS)).preprocessing
    new_path = write_text(new_text, "new.csv")
    with pytest.raises(InputError, match="could have a decimal or a thousands separator"):
        load_unlabelled(preprocessing, new_path)
    assert len(load_unlabelled(preprocessing.with_overrides({"decimal": ","}), new_path)) == 1


@pytest.mark.parametrize(("training_cell", "new_cell"), [("5 kg", "5 lb"), ("5%", "50"), ("50", "5%"), ("5", "..")])
def test_cell_in_another_format_is_rejected(training_cell, new_cell):
    model = init_and_train(write_columns(v=[training_cell, training_cell.replace("5", "7")], y=LABELS))
    with pytest.raises(InputError, match=f"row 1 of column 'v' holds '{new_cell}'"):
        model.predict({"v": [new_cell]})


def test_two_regression_targets_are_predicted_in_their_units():
    x = np.random.default_rng(0).uniform(size=(300, 2))
    y = np.c_[5000 + 1000 * x[:, 0], -0.01 * x[:, 1]]
    path = write_rows([["a", "b", "p", "q"], *np.c_[x, y].tolist()])
    net = [{"type": "Linear", "num_output": 2}, {"type": "MeanSquaredError"}]
    run = leafsolve.train(make_customer_config(path, net, target=["p", "q"]) | {"train": {"max_iter": 1000}})
    np.testing.assert_allclose(run.model.predict(x), y, rtol=1e-3, atol=1e-4)
    assert run.metrics[-1]["r2"] > 0.999


@pytest.mark.parametrize("path", ["t.csv", "t.npz"])
def test_large_values_keep_their_precision(path):
    offsets = np.random.default_rng(0).integers(600, size=600)
    starts, stops = 1_700_000_000 + offsets, 1_700_000_500 + 2 * offsets
    pd.DataFrame({"start": starts, "y": stops}).to_csv("t.csv", index=False)
    np.savez("t.npz", data=starts[:, None], label=stops)
    init_and_load(path)
    net = [{"type": "Linear", "num_output": 1}, "MeanSquaredError"]
    overrides = {"net": net, "solver.weight_decay": 0, "solver.base_lr": 0.05}
    model = leafsolve.train("config.yaml", "run", overrides=overrides).best
    rmse = model.evaluate(path)["rmse"]
    assert rmse < 1

    run_cli("predict", "run", path, "--out", "p.csv")
    model.export("m.onnx")
    onnx_inputs = {"start": np.float64(starts)} if path == "t.csv" else {"data": np.float64(starts[:, None])}
    onnx_predictions = onnxruntime.InferenceSession("m.onnx").run(None, onnx_inputs)
    for predictions in (model.predict(path), pd.read_csv("p.csv"), onnx_predictions):
        assert np.sqrt(np.mean((np.ravel(predictions) - stops) ** 2)) == pytest.approx(rmse, abs=1e-3)


def test_classes_that_format_1_trimmed_are_matched():
    saved = {
        "columns": [{"name": "a"}],
        "targets": [{"name": "y", "categories": ["1", "500"]}],
        "classes": ["1", "500"],
    }
    metadata = migrate_metadata({"format_version": 1, "preprocessing": saved})
    preprocessing = Preprocessing.from_config(metadata["preprocessing"])
    dataset = preprocessing.load_dataset(open_source(write_columns(a=FLOATS, y=["1,000", "500"])), labelled=True)
    assert dataset.arrays["label"][:2].tolist() == [0, 1]
