"""Padding, scans and index reductions of traced arrays compute what NumPy computes, and have correct gradients."""

import numpy as np
import pytest

from leafsolve import check_layer
from leafsolve.ops import ReferenceBackend, Tensor
from leafsolve.ops.tensor_ops import TensorOps
from tests.helpers import make_layer, sample_normal

X = sample_normal(2, 3, 70)

FUNCTIONS = {
    "pad": lambda x: np.pad(x, [(0, 0), (2, 0), (1, 3)], constant_values=1.5),
    "pad a slice": lambda x: np.pad(x[..., 2:9:3], [(0, 0), (0, 0), (2, 2)]),
    "cumsum": lambda x: np.cumsum(x, -1),
    "cumprod with zeros": lambda x: np.cumprod(x * (np.arange(70) != 4), 2),
    "prod": lambda x: np.prod(x[..., :3], (1, 2), keepdims=True),
    "flip": lambda x: np.flip(x, (1, -1)),
    "argmax and argmin with ties": lambda x: x[:, 0] * np.argmax(np.floor(x), 1) + np.argmin(np.floor(x), 1),
}


def make_array_layer(function):
    layer = make_layer(lambda tape, x: function(tape.array(x)).to_tensor())
    layer.inputs = ["x"]
    return layer


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_match_numpy(name):
    graph = TensorOps()
    result = FUNCTIONS[name](graph.array(X))
    output = Tensor.row_major(result.shape, persistent=True)
    graph.fill(output, result.evaluate_at)
    backend = ReferenceBackend()
    backend.compile(graph.ops)[0]()
    np.testing.assert_allclose(backend.read(output), FUNCTIONS[name](X), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_finite_differences(name):
    assert check_layer(make_array_layer(FUNCTIONS[name]), X) < 1e-4


def test_scan_takes_logarithmically_many_passes():
    graph = TensorOps()
    np.cumsum(graph.array(Tensor((2, 4096))), 1)
    assert len(graph.ops) == 4
