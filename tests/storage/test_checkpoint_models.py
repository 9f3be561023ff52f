"""A checkpoint serves wherever a model does."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import leafsolve
from leafsolve.interop.pretrained import open_model
from tests.helpers import ROOT, assert_same_bits, make_config
from tests.storage.test_frozen_tensors import make_frozen_config

CHECKPOINT = "run/checkpoints/iter-000000010.safetensors"


@pytest.mark.parametrize(
    "config",
    [make_frozen_config(10), make_config(solver={"type": "ScheduleFree"}, train={"max_iter": 10})],
    ids=["frozen with ema", "ScheduleFree"],
)
def test_checkpoint_is_the_model_of_its_iteration(config):
    leafsolve.train(config, "run")
    expected = load_file("run/model.safetensors")
    model = leafsolve.load(CHECKPOINT)
    assert_same_bits(model.weights(), expected)
    assert_same_bits(open_model(CHECKPOINT).weights, expected)
    net = leafsolve.Net(config["net"], {"data": (5, 7), "label": (5,)}, weights=CHECKPOINT)
    assert_same_bits({name: array.numpy() for name, array in net.table.get_arrays().items()}, expected)
    for name, source in [("from_checkpoint", CHECKPOINT), ("from_model", "run/model.safetensors")]:
        leafsolve.train(config, name, overrides=[f"train.weights={source}"])
    assert_same_bits(load_file("from_checkpoint/model.safetensors"), load_file("from_model/model.safetensors"))


@pytest.mark.parametrize(("case", "data_name"), [("format-1", "table.csv"), ("format-2/array_regression", "data.npz")])
def test_released_checkpoint_predicts(case, data_name):
    shutil.copytree(ROOT / "tests/fixtures" / case, ".", dirs_exist_ok=True)
    checkpoint_path = max((ROOT / "tests/fixtures" / case).glob("run/checkpoints/iter-*"))
    np.testing.assert_allclose(
        leafsolve.load(checkpoint_path).predict(data_name), np.load("predictions.npy"), 1e-5, 1e-5
    )
