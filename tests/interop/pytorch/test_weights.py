"""Which weights go back into a module."""

from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from leafsolve import InputError, load_into_torch

BODY = {"body.graph.weight": np.full((2, 3), 5, np.float32), "body.graph.bias": np.full(2, 7, np.float32)}
HEAD = {"output.weight": np.ones((4, 2), np.float32)}


def create_model(weights):
    return SimpleNamespace(weights=lambda: weights)


def test_layer_selects_the_body_of_a_net_with_a_new_head():
    module = nn.Linear(3, 2).half()
    load_into_torch(module, create_model(BODY | HEAD), layer="body")
    assert module.weight.tolist() == [[5] * 3] * 2
    assert module.bias.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (BODY | HEAD, r"no tensor for the model's output.weight: .* layer='body.graph'"),
        (BODY | {"body.graph.bias": np.ones(1)}, r"bias has shape \(2,\), not \(1,\)"),
        (BODY | {"body.graph.scale": np.ones(1)}, "it has no scale"),
        (HEAD, "has no weights that import_torch wrote"),
    ],
)
def test_weights_that_cannot_go_back_leave_the_module_unchanged(weights, message):
    module = nn.Linear(3, 2)
    with pytest.raises(InputError, match=message):
        load_into_torch(module, create_model(weights))
    assert module.weight.max() < 1
