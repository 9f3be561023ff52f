"""`Net.backward` returns the gradients of the inputs listed in `input_gradients`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from leafsolve import InputError, Model, Net
from leafsolve.ops import ReferenceBackend
from tests.helpers import MLP, assert_close, make_samples, sample_normal

INPUTS = {"data": (5, 7), "label": (5,)}


@pytest.mark.parametrize("lr_mult", [1, 0])
@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_input_gradients_match_pytorch(kernels, lr_mult):
    layers = [
        {"type": "Convolution", "name": "conv", "num_output": 4, "kernel_size": 3, "lr_mult": lr_mult},
        {"type": "TanH"},
        {"type": "Linear", "name": "head", "num_output": 2, "lr_mult": lr_mult},
        {"type": "MeanSquaredError", "loss_weight": 3},
    ]
    shapes = {"data": (5, 3, 6, 7), "label": (5, 2)}
    net = Net(layers, shapes, kernels=kernels, input_gradients=["data", "label"])
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in Model(net).weights().items()}
    for seed in range(2):  # unlike the parameters' gradients, they do not accumulate
        batch = {name: sample_normal(*shape, seed=seed) for name, shape in shapes.items()}
        inputs = {name: torch.tensor(array, requires_grad=True) for name, array in batch.items()}
        hidden = functional.conv2d(inputs["data"], weights["conv.weight"], weights["conv.bias"]).tanh()
        output = functional.linear(hidden.flatten(1), weights["head.weight"], weights["head.bias"])
        (3 * functional.mse_loss(output, inputs["label"])).backward()
        net.forward(**batch)
        assert_close(net.backward(), {name: tensor.grad.numpy() for name, tensor in inputs.items()}, 1e-5)
    gradients = {gradient.name: gradient.numpy() for gradient in net.learnable_weights_gradients()}
    assert_close(gradients, {name: lr_mult * tensor.grad.numpy() for name, tensor in weights.items()}, 1e-5)


def test_input_gradient_in_bfloat16_is_close_to_float32():
    def compute_gradient(precision):
        net = Net(MLP, INPUTS, precision=precision, input_gradients="data")
        net.forward(**make_samples(5))
        return net.backward()

    assert_close(compute_gradient("bfloat16"), compute_gradient("float32"), 0.03)


def test_input_that_the_objective_ignores_has_zero_gradient():
    layers = [*MLP, {"type": "ReLU", "inputs": "extra"}]
    net = Net(layers, INPUTS | {"extra": (5, 2)}, input_gradients="extra")
    net.forward(**make_samples(5), extra=np.ones((5, 2)))
    np.testing.assert_array_equal(net.backward()["extra"], np.zeros((5, 2), np.float32), strict=True)


def test_backward_returns_no_input_gradients_by_default():
    net = Net(MLP, INPUTS, backend=ReferenceBackend())
    net.forward(**make_samples(5))
    assert net.backward() == {}


@pytest.mark.parametrize(
    ("name", "message"), [("dat", "did you mean 'data'"), ("label", "layer softmaxcrossentropy4 reads it as integers")]
)
def test_input_without_a_gradient_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        Net(MLP, INPUTS, backend=ReferenceBackend(), input_gradients=name)
