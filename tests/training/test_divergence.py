"""A run that diverges names the first bad iteration and layer, and saves no NaN."""

from pathlib import Path

import numpy as np
import pytest

import leafsolve
from leafsolve import DivergedError
from leafsolve.layers import Elementwise
from tests.helpers import MLP, make_config, make_samples


@pytest.mark.parametrize(
    ("function", "location"),
    [(np.log, "the output of layer faulty"), (lambda x: np.sqrt(np.abs(x) + x), "the gradients of layer faulty")],
)
def test_divergence_names_the_first_bad_iteration_and_layer(function, location):
    class Faulty(Elementwise):
        def formula(self, x):
            return function(x)

    samples = make_samples() | {"data": np.ones((46, 7), np.float32)}
    samples["data"][37] = -1  # in batch 8
    config = make_config(
        net=[{"type": "PReLU"}, Faulty(name="faulty"), *MLP],
        data={"train": samples, "shuffle": False},
        train={"max_iter": 10**7, "checkpoint_interval": 5},
    )
    with pytest.raises(DivergedError, match=f"at iteration 8: .* in {location}"):
        leafsolve.train(config, "run")
    assert [path.name for path in Path("run").glob("**/*.safetensors")] == ["iter-000000005.safetensors"]


def test_divergence_in_the_last_update_saves_nothing():
    config = make_config(solver={"type": "SGD", "base_lr": 1e30, "weight_decay": 1e30}, train={"max_iter": 1})
    with pytest.raises(DivergedError, match=r"at iteration 1: .* in the update of hidden.weight"):
        leafsolve.train(config, "run")
    assert not list(Path("run").glob("**/*.safetensors"))
