"""Models and checkpoints that earlier releases saved predict the same, and resume to the same weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from tests.helpers import ROOT, assert_close

FIXTURES = ROOT / "tests/fixtures"
FORMAT_2_CASES = [
    "array_classification",
    "array_regression",
    "forecast",
    "frozen",
    "images",
    "language",
    "multilabel",
    "segmentation",
    "table_binary",
    "table_classification",
    "table_regression",
    "text",
]


def copy_format_2_case(name):
    """Copy a case into the working directory, and return the path of its data."""
    shutil.copytree(FIXTURES / "format-2" / name, ".", dirs_exist_ok=True)
    return yaml.safe_load(Path("config.yaml").read_text())["data"]["train"]


@pytest.mark.parametrize("name", FORMAT_2_CASES)
def test_format_2_model_predicts_the_same_before_and_after_saving_again(name):
    data_path = copy_format_2_case(name)
    model = leafsolve.load("run/model.safetensors")
    predictions = model.predict(data_path)
    np.testing.assert_allclose(predictions, np.load("predictions.npy"), rtol=1e-5, atol=1e-5)
    model.save("migrated.safetensors")
    np.testing.assert_array_equal(leafsolve.load("migrated.safetensors").predict(data_path), predictions)


@pytest.mark.parametrize("name", FORMAT_2_CASES)
def test_format_2_checkpoint_resumes_to_the_same_weights_and_metrics(name, capsys):
    copy_format_2_case(name)
    run = leafsolve.train("config.yaml", "run", resume=True)
    output = capsys.readouterr().out
    assert "Resuming from iteration 4" in output
    changes = {line.split()[1] for line in output.splitlines() if line.startswith("  changed ")}
    assert changes == {"data.train:", "train.max_iter:"}  # the data has moved, and the run is longer
    assert_close(run.model.weights(), load_file("expected.safetensors"), 1e-4)
    record, expected_record = run.metrics[-1], json.loads(Path("expected.json").read_text())
    assert record.pop("phase") == expected_record.pop("phase")
    released_record = {key: value for key, value in record.items() if not key.endswith("average_precision")}
    assert released_record == pytest.approx(expected_record, rel=1e-3)


def test_format_2_checkpoint_rejects_changed_samples():
    data_path = copy_format_2_case("array_regression")
    arrays = dict(np.load(data_path))
    arrays["data"][5, 0] += 1
    np.savez(data_path, **arrays)
    with pytest.raises(InputError, match="another set of rows"):
        leafsolve.train("config.yaml", "run", resume=True)


def test_format_1_model_predicts_the_same_and_its_checkpoint_resumes():
    shutil.copytree(FIXTURES / "format-1", "saved")
    predictions = leafsolve.load("saved/run").predict("saved/table.csv")
    np.testing.assert_allclose(predictions, np.load("saved/predictions.npy"), atol=1e-5)
    run = leafsolve.train("saved/config.yaml", "saved/run", resume=True, overrides=["train.max_iter=20"])
    assert_close(run.model.weights(), load_file("saved/after-20.safetensors"), 1e-4)
