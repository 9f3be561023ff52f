"""Data, configs and assertions that several test modules share."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import leafsolve
from leafsolve.config.document import to_yaml
from leafsolve.layers.base import Layer
from leafsolve.ops import ReferenceBackend
from leafsolve.params import Param
from leafsolve.storage.model_file import read_model

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "leafsolve"]
MLP = [
    {"type": "Linear", "name": "hidden", "num_output": 9},
    {"type": "TanH"},
    {"type": "Linear", "name": "scores", "num_output": 4},
    {"type": "SoftmaxCrossEntropy"},
]


def make_samples(sample_count=46, seed=0):
    """Return samples of seven features, from which their four classes can be learned."""
    features = np.random.default_rng(seed).standard_normal((sample_count, 7), np.float32)
    return {"data": features, "label": features[:, :4].argmax(axis=1)}


def make_config(**sections):
    """Return a config that trains quickly. Mappings in `sections` are merged into the default sections."""
    config = {
        "data": {"train": make_samples(), "val": 0, "batch_size": 5},
        "net": copy.deepcopy(MLP),
        "solver": {"type": "Adam", "base_lr": 0.01},
        "train": {"max_iter": 20},
    }
    return config | {
        key: config[key] | value if isinstance(config.get(key), dict) else value for key, value in sections.items()
    }


def write_regression_table(path, min_value=0, column_order="aby"):
    """Write a table with y = 3a - b, and return a config that learns it."""
    a, b = np.random.default_rng(min_value).uniform(min_value, 100, (2, 200))
    pd.DataFrame({"a": a, "b": b, "y": 3 * a - b})[list(column_order)].to_csv(path, index=False)
    net = [*MLP[:2], MLP[2] | {"num_output": 1}, {"type": "MeanSquaredError"}]
    return make_config(data={"train": path, "target": "y", "val": 0.2}, net=net, train={"max_iter": 300})


def write_config_file(config, path="c.yaml"):
    """Write `config` as YAML, and return `path`."""
    Path(path).write_text(to_yaml(config))
    return path


def mark_thorough_except(cases, *default_keys, key=lambda case: case):
    """Return `cases` as parameters. Those whose key is not in `default_keys` are marked `thorough`."""
    assert set(default_keys) <= set(map(key, cases))
    parameters = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        parameters.append(pytest.param(*values, marks=[] if key(case) in default_keys else [pytest.mark.thorough]))
    return parameters


def run_cli(*arguments, status=0, cwd=None):
    """Run a command in a subprocess, and assert that it exits with `status` and prints no traceback."""
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def assert_close(actual, expected, tolerance):
    """Assert that `actual` has each array of `expected`, within `tolerance` times that array's largest magnitude."""
    for name, expected_array in expected.items():
        assert actual[name].shape == expected_array.shape, name
        assert np.abs(actual[name] - expected_array).max() <= tolerance * max(np.abs(expected_array).max(), 1e-2), name


def assert_same_bits(actual, expected):
    """Assert that two mappings of arrays have the same names and bytes."""
    actual_bytes = {name: array.tobytes() for name, array in actual.items()}
    assert actual_bytes == {name: array.tobytes() for name, array in expected.items()}


def read_net_inputs(data):
    """Return every sample of the Dataset `data` as a net receives it, after any scaling on the device."""
    layers = [{"type": "Power", "name": f"identity of {name}", "inputs": name} for name in data.arrays]
    net = leafsolve.Net(layers, data.get_batch_shapes(2), backend=ReferenceBackend())
    outputs = net.inference.predict(data, [layer["name"] for layer in layers])
    return dict(zip(data.arrays, outputs.values(), strict=True))


def make_layer(function, **weight_shapes):
    """Return a layer named "it" whose `emit` is `function`, with a weight of each shape in `weight_shapes`."""

    class Emitting(Layer, abstract=True):
        def weights(self, *shapes):
            return {name: Param(shape, "gaussian") for name, shape in weight_shapes.items()}

        def emit(self, tape, *inputs, **weights):
            return function(tape, *inputs, **weights)

    return Emitting(name="it")


def sample_normal(*shape, seed=0):
    """Return standard normal float32 values of `shape`."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def load_reference_model(path):
    """Load a model file on the float64 reference backend, which needs no compilation."""
    model_file = read_model(path)
    graph = model_file.graph
    net = leafsolve.Net(graph.layers, graph.input_shapes, backend=ReferenceBackend(), weights=model_file.weights)
    return leafsolve.Model(net, model_file.preprocessing, model_file.task)


def record_calls(monkeypatch, owner, name):
    """Wrap the function `name` of `owner`, and return the list of the positional arguments of its calls."""
    calls = []
    function = getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls
