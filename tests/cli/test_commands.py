"""The commands, run in subprocesses."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import datasets, linear_model, metrics, pipeline, preprocessing

import leafsolve
from leafsolve.storage.run_files import read_metrics
from tests.helpers import MLP, make_config, make_samples, run_cli, write_config_file


def write_array_config(**sections):
    np.savez("d.npz", **make_samples())
    return write_config_file(make_config(data={"train": "d.npz"}, **sections))


@pytest.mark.thorough
def test_digits_workflow_from_init_to_export():
    run_cli("init")
    assert "exists already" in run_cli("init", status=2).stderr
    assert "\x1b" not in run_cli("train", "config.yaml").stdout
    last_record = read_metrics(Path("runs/config"))[-1]
    assert last_record["accuracy"] >= 0.97 and last_record["samples"] == 359

    model = "runs/config/model.safetensors"
    assessment = json.loads(run_cli("evaluate", model, "digits", "--json").stdout)
    assert (assessment["loss"], assessment["accuracy"]) == (last_record["loss"], last_record["accuracy"])
    rows = list(csv.DictReader(run_cli("predict", model, "digits").stdout.splitlines()))
    labels = datasets.load_digits().target[4::5]
    predictions = [int(row["prediction"]) for row in rows]
    assert assessment["confusion"] == metrics.confusion_matrix(labels, predictions).tolist()
    assert [entry["precision"] for entry in assessment["classes"].values()] == pytest.approx(
        metrics.precision_score(labels, predictions, average=None)
    )
    assert sum(float(rows[0][str(digit)]) for digit in range(10)) == pytest.approx(1, abs=1e-5)
    assert "recall" in run_cli("evaluate", model, "digits").stdout

    run_cli("plot", "runs/config", "runs/config/", "--out", "curves.png")
    assert len(Image.open("curves.png").getcolors(10**6)) > 100
    run_cli("export", model, "--out", "model.onnx")
    assert Path("model.onnx").stat().st_size > Path(model).stat().st_size / 2


@pytest.mark.parametrize("name", ["wine", "iris", "diabetes"])
@pytest.mark.thorough
def test_init_fits_a_table_about_as_well_as_a_linear_model(name):
    table = getattr(datasets, f"load_{name}")()
    targets = table.target if name == "diabetes" else table.target_names[table.target]
    is_test = np.arange(len(targets)) % 3 == 0
    frame = pd.DataFrame(table.data, columns=table.feature_names).assign(outcome=targets)
    frame[~is_test].to_csv("train.csv", index=False)
    frame[is_test].to_csv("test.csv", index=False)
    assert "--target" in run_cli("init", "train.csv", status=2).stderr
    run_cli("init", "train.csv", "--target", "outcome")
    run_cli("train", "config.yaml", "--out", "run")
    run_cli("predict", "run/model.safetensors", "test.csv", "--out", "out.csv")
    predictions = pd.read_csv("out.csv")["prediction"].to_numpy(targets.dtype)
    if name == "diabetes":
        estimator, compute_metric = linear_model.Ridge(), metrics.r2_score
    else:
        estimator, compute_metric = linear_model.LogisticRegression(), metrics.accuracy_score
    baseline = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator)
    baseline.fit(table.data[~is_test], targets[~is_test])
    assert compute_metric(targets[is_test], predictions) > baseline.score(table.data[is_test], targets[is_test]) - 0.05


@pytest.mark.thorough
def test_init_fits_a_directory_of_images():
    digits = datasets.load_digits()
    for index, (image, label) in enumerate(zip(digits.images[:600], digits.target, strict=False)):
        Path(f"set/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image * 15)).save(f"set/{label}/{index}.png")
    run_cli("init", "set")
    assert leafsolve.train("config.yaml", "run").metrics[-1]["accuracy"] > 0.9
    (row,) = csv.DictReader(run_cli("predict", "run", "set/7/7.png").stdout.splitlines())
    assert (row["prediction"], row["file"]) == ("7", "set/7/7.png")


def test_check_needs_no_device_and_shows_names_as_text(monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "none")
    output = run_cli(
        "check", write_array_config(net=[MLP[0] | {"name": "[bold]x\x1b", "lr_mult": 2.5}, *MLP[1:]]), "--gradients"
    ).stdout
    assert all(
        part in output
        for part in ("[bold]x\\x1b", "(5, 9)", "2.5, 2.5", "112 parameters", "MiB", "layer scores: gradients are right")
    )


def test_check_gradients_names_the_wrong_layer():
    Path("bad.py").write_text(
        "from leafsolve.layers import NumpyLayer\nclass Bad(NumpyLayer):\n"
        " forward = lambda self, x: x * 2\n backward = lambda self, grad, x: grad"
    )
    config = write_array_config(plugins=["bad.py"], net=[MLP[0], {"type": "Bad", "name": "culprit"}, *MLP[1:]])
    assert "layer culprit: backward disagrees" in run_cli("check", config, "--gradients", status=1).stderr


@pytest.mark.thorough
def test_each_failure_has_its_exit_status():
    config = write_array_config()
    assert "missing.yaml" in run_cli("train", "missing.yaml", status=2).stderr
    assert "--set solver.bta1=0" in run_cli("train", config, "--set", "solver.bta1=0", status=2).stderr
    assert "smaller net" in run_cli("train", config, "--set", "net.0.num_output=1e11", status=2).stderr
    assert "abacus" in run_cli("train", config, "--device", "abacus", status=1).stderr
    assert "diverged" in run_cli("train", config, "--set", "solver.base_lr=1e38", status=1).stderr
    assert "d.npz" in run_cli("train", config, "--out", "d.npz/run", status=1).stderr
    assert "damaged" in run_cli("predict", "d.npz", "d.npz", status=2).stderr


@pytest.mark.thorough
def test_class_names_are_escaped_for_spreadsheets():
    names = np.array(["=1+1", "@sum", "-3", "plain"])
    leafsolve.train(make_config(data={"train": make_samples() | {"label": names[make_samples()["label"]]}}), "run")
    np.save("x.npy", make_samples()["data"])
    assert run_cli("predict", "run", "x.npy").stdout.splitlines()[0] == "prediction,-3,'=1+1,'@sum,plain"
    assert "is an input of this command" in run_cli("predict", "run", "x.npy", "--out", "x.npy", status=2).stderr


@pytest.mark.thorough
def test_time_devices_and_schema_commands():
    timing = json.loads(run_cli("time", write_array_config(), "--json").stdout)
    assert {"hidden", "hidden backward", "update"} <= {layer["name"] for layer in timing["layers"]}
    flops = 2 * 5 * (2 * 7 * 9 + 3 * 9 * 4)
    assert timing["step"]["gflops"] * timing["step"]["ms"] * 1e6 == pytest.approx(flops)
    assert "kernel void" in run_cli("time", "c.yaml", "--source").stdout
    assert "default" in run_cli("devices").stdout
    assert "solver" in json.loads(run_cli("schema").stdout)["required"]


@pytest.mark.thorough
def test_init_fits_arrays_with_large_targets_or_greyscale_images():
    features = make_samples(200)["data"]
    digits = datasets.load_digits()
    np.savez("large.npz", x=features, y=1000 + 100 * features[:, 0])
    np.savez("grey.npz", x=digits.images, y=digits.target)
    np.savez("channels_last.npz", x=digits.images[..., None], y=digits.target)
    for name in ("large", "grey"):
        run_cli("init", f"{name}.npz", "--out", f"{name}.yaml")
    assert leafsolve.train("large.yaml").metrics[-1]["loss"] < 100**2 / 50
    assert leafsolve.train("grey.yaml").metrics[-1]["accuracy"] > 0.97
    assert "Convolution" in Path("grey.yaml").read_text()
    assert "channels-last" in run_cli("init", "channels_last.npz", status=2).stderr
