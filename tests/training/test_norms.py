"""The norms that `train.log_norms` logs."""

import numpy as np
import pytest

import leafsolve
from leafsolve.layers import Linear
from tests.helpers import sample_normal


def compute_norm(arrays):
    return np.sqrt(sum(np.square(array.numpy()).sum() for array in arrays))


@pytest.mark.parametrize("iter_size", [1, 2])
def test_logged_norms_match_tensors_in_callback(iter_size):
    layer = Linear(num_output=3, name="linear")
    config = {
        "data": {"train": (sample_normal(32, 4), np.arange(32) % 3), "batch_size": 8, "val": 0},
        "net": [layer, {"type": "SoftmaxCrossEntropy"}],
        "solver": {"type": "SGD", "base_lr": 0.5, "iter_size": iter_size},
        "train": {"max_iter": 3, "log_interval": 1, "log_norms": True},
    }
    callback_norms = []

    def record_norms(record):
        callback_norms.append(
            (compute_norm(layer.learnable_weights_data()), compute_norm(layer.learnable_weights_gradients()))
        )

    run = leafsolve.train(config, callbacks=record_norms)
    for record, (weight_norm, gradient_norm) in zip(run.metrics, callback_norms, strict=True):
        logged_norms = [record[f"{name}_norm/linear"] for name in ("weight", "gradient", "update")]
        assert gradient_norm > 0.01
        assert logged_norms == pytest.approx([weight_norm, gradient_norm, gradient_norm / 2], rel=1e-4)
