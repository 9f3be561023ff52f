"""The update of large weights in the epilogue of their gradient's matmul."""

import numpy as np
import pytest

import leafsolve
from benchmarks.nets import RELU, linear
from leafsolve.layers import Linear
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import update_fusion
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import assert_close, assert_same_bits, sample_normal

LAYERS = [
    linear(19) | {"name": "first", "lr_mult": 3},
    RELU,
    linear(19) | {"name": "owner"},
    linear(19) | {"name": "tied", "params": {"weight": {"share": "owner"}}},
    linear(19) | {"name": "hidden", "decay_mult": 0.5},
    linear(3) | {"name": "small"},
]


class FusingBackend(ReferenceBackend):
    prefers_update_fusion = True


@pytest.fixture(autouse=True)
def fused_names(monkeypatch):
    """Fuse small weights too, and collect the names of the fused ones."""
    names, replace_store = [], update_fusion._replace_gradient_store

    def record_name(store, update, parameter):
        names.append(parameter.name)
        return replace_store(store, update, parameter)

    monkeypatch.setattr(update_fusion, "MIN_FUSED_SIZE", 100)
    monkeypatch.setattr(update_fusion, "_replace_gradient_store", record_name)
    return names


def create_config(solver, **train):
    return {
        "data": {"train": (sample_normal(28, 2, 5), np.arange(28) % 3), "batch_size": 7, "val": 0},
        "net": [*LAYERS, {"type": "SoftmaxCrossEntropy"}],
        "solver": {"base_lr": 0.01, "weight_decay": 0.1} | solver,
        "train": {"max_iter": 4} | train,
        "kernels": "cpu",
    }


@pytest.mark.parametrize(
    ("solver", "is_fused"),
    [
        ({"type": "SGD"}, True),
        ({"type": "Momentum", "clip_value": 0.01}, True),
        ({"type": "AdamW"}, True),
        ({"type": "Adam", "clip_gradients": 0.1}, False),
        ({"type": "LAMB"}, False),
    ],
)
def test_fused_update_matches_separate_update(solver, is_fused, fused_names):
    states = []
    for backend in (FusingBackend(), ReferenceBackend()):
        step = create_train_step(Job(create_config(solver)), {}, backend)
        for _ in range(3):
            step.queue_iterations()
        states.append(step.model.weights())
    assert_close(*states, 1e-9)
    assert fused_names == (["first.weight", "hidden.weight"] if is_fused else [])


def test_callback_reads_fused_gradient_without_changing_bits(fused_names):
    layer = Linear(num_output=19, name="first")
    config = create_config({"type": "SGD", "weight_decay": 0}, log_interval=1)
    config["net"][0] = layer
    weights, gradients = [], []

    def record_tensors(record):
        weights.append(layer.learnable_weights_data()[0].numpy())
        gradients.append(layer.learnable_weights_gradients()[0].numpy())

    observed = leafsolve.train(config, "observed", callbacks=record_tensors)
    assert "first.weight" in fused_names
    assert np.abs(gradients).max() > 0.01
    np.testing.assert_allclose(-np.diff(weights, axis=0) / 0.01, gradients[1:], atol=1e-4)
    assert_same_bits(leafsolve.train(config, "plain").model.weights(), observed.model.weights())
