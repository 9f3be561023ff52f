"""Nets with narrow frozen weights give the results of float32 nets whose weights are rounded by NumPy."""

import ml_dtypes
import numpy as np
import pytest

from leafsolve import Net
from leafsolve.ops import ReferenceBackend

INPUTS = {"data": (3, 6), "label": (3,)}
FROZEN_LAYERS = [
    {"type": "Embedding", "name": "table", "num_embeddings": 11, "num_output": 16},
    {"type": "PositionEmbedding", "name": "positions"},
    {"type": "Convolution", "name": "convolution", "num_output": 16, "kernel_size": 3, "pad": 1},
    {"type": "Attention", "name": "attention", "num_heads": 2},
    {"type": "RNN", "name": "rnn", "num_output": 16},
    {"type": "Linear", "name": "head", "num_output": 5},
]


def create_layers(dtype):
    options = {"lr_mult": 0, "params": {"*weight*": {"dtype": dtype}}}
    table, *others = (layer | options for layer in FROZEN_LAYERS)
    return [table, {"type": "LayerNorm", "name": "norm"}, *others, "SoftmaxCrossEntropy"]


def round_weight(array, dtype):
    if dtype != "int8":
        return array.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype).astype(np.float32)
    mantissas, exponents = np.frexp(np.abs(array).max(tuple(range(1, array.ndim)), keepdims=True) / 127)
    scales = np.ldexp(np.floor(mantissas * 2**16), exponents - 16)
    return np.rint(array / scales) * scales


def run_pass(net):
    generator = np.random.default_rng(0)
    loss = float(net.forward(generator.integers(11, size=(3, 6)), generator.integers(5, size=3)))
    net.backward()
    return loss, net.get_layers()["norm"].learnable_weights_gradients()[0].numpy()


@pytest.mark.parametrize(
    ("dtype", "kernels"),
    [
        *((dtype, None) for dtype in ("bfloat16", "float16", "int8")),
        ("int8", "cpu"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [("int8", "gpu"), ("float16", "cpu"), ("float16", "gpu")]
        ),
    ],
)
def test_every_layer_reads_the_rounded_weights_in_both_passes(dtype, kernels):
    original = Net(create_layers("float32"), INPUTS, backend=ReferenceBackend())
    weights = {name: array.numpy().astype(np.float32) for name, array in original.table.get_arrays().items()}
    rounded = {
        name: round_weight(array, dtype) if "weight" in name and "norm" not in name else array
        for name, array in weights.items()
    }
    expected = run_pass(Net(create_layers("float32"), INPUTS, backend=ReferenceBackend(), weights=rounded))
    device = {"kernels": kernels} if kernels else {"backend": ReferenceBackend()}
    net = Net(create_layers(dtype), INPUTS, weights=weights, **device)
    for name, array in net.table.get_arrays().items():
        np.testing.assert_array_equal(array.numpy(), rounded[name])
    for actual_value, expected_value in zip(run_pass(net), expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-4, atol=1e-6)
