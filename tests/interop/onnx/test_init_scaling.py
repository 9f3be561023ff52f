"""The input scaling that `init --from` writes for an imported graph that specifies none."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from onnx import helper

import leafsolve
from leafsolve.tools.init.writer import write_initial_config
from tests.layers.graph.helpers import make_model


@pytest.mark.parametrize(("dtype", "is_standardized"), [(np.float32, False), (np.uint8, True)])
def test_only_pixels_are_standardized_and_with_a_warning(capsys, dtype, is_standardized):
    x = np.random.default_rng(0).uniform(0, 255, (40, 3, 8, 8)).astype(dtype)
    nodes = [helper.make_node("Conv", ["x", "w"], ["features"]), helper.make_node("Relu", ["features"], ["y"])]
    onnx.save(make_model(nodes, {"x": x[:1].astype(np.float32)}, w=np.ones((2, 3, 3, 3), np.float32)), "model.onnx")
    leafsolve.import_onnx("model.onnx", "imported")
    np.savez("data.npz", data=x, label=np.arange(len(x)) % 2)

    write_initial_config(Path("config.yaml"), Path("data.npz"), base_model="imported")

    assert ("mean" in yaml.safe_load(Path("config.yaml").read_text())["data"]) == is_standardized
    assert ("does not specify how pixels are scaled" in capsys.readouterr().err) == is_standardized
