"""Traced arrays compute what NumPy computes, under both layout policies, and have correct gradients."""

import numpy as np
import pytest

from leafsolve import InputError, check_layer
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import DType, Graph, ReferenceBackend, Tensor
from leafsolve.ops.arrays import ArrayBuilder
from leafsolve.ops.tensor_ops import TensorOps
from tests.helpers import assert_close, make_layer, sample_normal

X = sample_normal(3, 6, 5)
Y = sample_normal(3, 5, 4, seed=1)
CONSTANT = sample_normal(6, 1, seed=2)

FUNCTIONS = {
    "broadcast arithmetic": lambda x, y: np.tanh(x * y[:, None, :, 0] - CONSTANT) / 2,
    "where and clip": lambda x, y: np.where(x > 0, np.clip(x, None, 0.5), CONSTANT * x),
    "slices": lambda x, y: x[:, -2:0:-2, 1:],
    "integers, None and ellipsis": lambda x, y: (x * x)[..., None, -1],
    "slice of a slice": lambda x, y: x[:, 1:][:, ::2, 3],
    "batched matmul": lambda x, y: x @ y,
    "broadcast matmul": lambda x, y: x[:, None] @ np.stack([y, -y], 1),
    "matmul with vectors": lambda x, y: X[0, :, 0] @ x @ Y[0, :, 0],
    "einsum": lambda x, y: np.einsum("nci,nij,nkj->nck", x, y, np.sin(y)),
    "tensordot": lambda x, y: np.tensordot(x, X[0].T, ([2, 1], [0, 1])),
    "transpose": lambda x, y: np.transpose(x + 1, (0, 2, 1)),
    "moveaxis and swapaxes": lambda x, y: np.swapaxes(np.moveaxis(x[..., None], 1, -1), 1, 2),
    "expand_dims and squeeze": lambda x, y: np.squeeze(np.expand_dims(x, (1, -1)), 1) + x[:, :1, None].squeeze()[0, 0],
    "broadcast_to": lambda x, y: np.broadcast_to(x[:, :1], (3, 4, 5)) @ y,
    "reshape": lambda x, y: np.reshape(x, (3, -1, 2, 3)) * (x + 1).reshape(3, 5, 2, 3),
    "concatenate": lambda x, y: np.concatenate([2 * x, np.swapaxes(y, 1, 2), X], axis=-2),
    "reductions": lambda x, y: x.sum(1) + np.mean(y, -1) + x.max(1) * np.min(y, (1, 2))[:, None],
    "norm": lambda x, y: x / np.linalg.norm(x, axis=1, keepdims=True),
}


def make_array_layer(name):
    layer = make_layer(lambda tape, x, y: FUNCTIONS[name](tape.array(x), tape.array(y)).to_tensor())
    layer.inputs = ["x", "y"]
    return layer


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_match_numpy(name, has_template):
    graph = Graph()
    builder = ArrayBuilder(graph, Tensor(X.shape, order=(2, 1, 0)) if has_template else None)
    result = FUNCTIONS[name](builder.to_array(X), builder.to_array(Y))
    output = Tensor.row_major(result.shape, persistent=True)
    graph.fill(output, result.evaluate_at)
    backend = ReferenceBackend()
    backend.compile(graph.ops)[0]()
    assert_close({"output": backend.read(output)}, {"output": FUNCTIONS[name](X, Y)}, 1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_finite_differences(name):
    assert check_layer(make_array_layer(name), X, Y) < 1e-4


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels_match_the_reference_backend(name, kernels):
    actual, expected = (
        run_layers(backend, [make_array_layer(name)], {"x": X, "y": Y})[0]
        for backend in (open_backend(kernels=kernels), ReferenceBackend())
    )
    assert_close(actual, expected, 2e-5)


def test_elementwise_operations_and_indexing_emit_one_op():
    graph = TensorOps()
    x = graph.array(Tensor(X.shape))
    np.exp(x[:, ::2].swapaxes(1, 2) * 2 + 1).to_tensor()
    assert len(graph.ops) == 1


def test_data_movement_keeps_the_dtype_and_arithmetic_gives_float32():
    x = TensorOps().array(Tensor(X.shape, dtype="int32"))
    assert np.concatenate([x[:, 1:], x], 1).reshape(3, -1).T.to_tensor().dtype is DType.INT32
    assert (x + 1).to_tensor().dtype is DType.FLOAT32


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda x: x + x[..., :2], InputError, r"\(3, 6, 5\) and \(3, 6, 2\): axis 2 has sizes 5 and 2"),
        (lambda x: np.concatenate([x, x[:2]], 1), InputError, "equal sizes on all axes except 1"),
        (lambda x: x[[0, 1]], TypeError, "got list"),
        (lambda x: x[3], IndexError, "out of bounds"),
        (lambda x: x[:, 4:2], ValueError, "selects no elements"),
        (lambda x: x @ x, ValueError, "cannot be multiplied"),
        (lambda x: x.squeeze(1), ValueError, "must have size 1"),
        (lambda x: x.reshape(4, -1), ValueError, "cannot hold the 90 elements"),
    ],
)
def test_invalid_operations_raise(function, error_type, message):
    with pytest.raises(error_type, match=message):
        function(TensorOps().array(X))
