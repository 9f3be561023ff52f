"""Each layer matches PyTorch and finite differences, and its kernels match the reference backend."""

import numpy as np
import pytest
import torch

import leafsolve.interop.pretrained  # noqa: F401
from leafsolve import Net, check_layer
from leafsolve.layers import Layer, Metric
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from tests.helpers import assert_close
from tests.layer_cases import CRITERION_CASES, LAYER_CASES
from tests.reference import build_torch_module


def test_every_registered_layer_has_a_case():
    """The layers without a PyTorch equivalent have separate tests."""
    covered_types = {case.values[0]["type"] for case in LAYER_CASES + CRITERION_CASES}
    exempt_types = {"PriorBox", "Detections", "Graph", "Pretrained", "Members", "Ensemble"}
    assert covered_types | exempt_types == {cls.__name__ for cls in Layer.get_registry().values()}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("config", "arrays"), LAYER_CASES)
def test_layer_matches_pytorch(config, arrays, training):
    training &= config["type"] != "Dropout"
    actual, initial_weights, upstream = run_layers(ReferenceBackend(), [config], arrays, training)
    module = build_torch_module(config, arrays["data"].shape).double()
    module = module if training else module.eval()
    tensors = {name: value for name, value in module.state_dict(keep_vars=True).items() if "num_batches" not in name}
    if config["type"] == "Transformer":  # PyTorch orders its tensors differently
        tensors = {name: tensors[name.replace("it", "blocks.0", 1)] for name in initial_weights}
    tensors = dict(zip(initial_weights, tensors.values(), strict=True))
    for name, tensor in tensors.items():
        tensor.data.copy_(torch.tensor(initial_weights[name]))
    inputs = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays.items()}
    output = module(*inputs.values())
    output.backward(torch.tensor(upstream))
    gradients = {f"d {name}": tensor.grad for name, tensor in (inputs | tensors).items() if tensor.grad is not None}
    expected = {"output": output} | tensors | gradients
    assert_close(actual, {name: tensor.detach().numpy() for name, tensor in expected.items()}, 1e-9)


@pytest.mark.parametrize(("config", "arrays"), CRITERION_CASES)
def test_loss_or_metric_matches_pytorch(config, arrays):
    """The gradient of the loss is observed through the per-channel weight of a preceding PReLU."""
    layers = [{"type": "PReLU", "name": "x"}, config | {"inputs": ["x", *config["inputs"][1:]]}]
    net = Net(layers, {name: array.shape for name, array in arrays.items()}, backend=ReferenceBackend())
    x, *others = (torch.tensor(array, dtype=torch.float64) for array in arrays.values())
    prelu = build_torch_module(layers[0], x.shape).double()
    expected = build_torch_module(config, x.shape)(prelu(x), *others) * config.get("loss_weight", 1)
    if isinstance(net.layers[1], Metric):
        assert net.evaluate(**arrays)["it"] == pytest.approx(expected.item())
        return
    assert net.evaluate(**arrays)["loss"] == pytest.approx(expected.item())
    assert float(net.forward(**arrays)) == pytest.approx(expected.item())
    net.backward()
    expected.backward()
    np.testing.assert_allclose(net.learnable_weights_gradients()[0].numpy(), prelu.weight.grad, atol=1e-12)


@pytest.mark.parametrize(
    ("config", "arrays"), [case for case in LAYER_CASES + CRITERION_CASES if "Accuracy" not in case.id]
)
def test_backward_matches_finite_differences(config, arrays):
    assert check_layer(config, *(arrays[name].shape for name in config["inputs"])) < 1e-4


@pytest.mark.parametrize("kernels", ["cpu", pytest.param("gpu", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("config", "arrays"), LAYER_CASES + CRITERION_CASES)
def test_kernels_match_the_reference_backend(config, arrays, kernels):
    actual, expected = (
        run_layers(backend, [config], arrays)[0] for backend in (open_backend(kernels=kernels), ReferenceBackend())
    )
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("layer_type", ["Softmax", "LogSoftmax", "Sigmoid", "Softplus", "SiLU", "TanH", "ELU", "GELU"])
def test_extreme_inputs_stay_accurate(layer_type):
    x = np.float32(
        [[-1e30, -1e4, -200, -20, 0, 20, 200, 1e4], [1e30, 1e30, 0, 1, 2, 3, 4, -1e30], [1e4 + 1] + [1e4] * 7]
    )
    actual, _, upstream = run_layers(open_backend(), [{"type": layer_type}], {"data": x})
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    output = build_torch_module({"type": layer_type}, x.shape)(tensor)
    output.backward(torch.tensor(upstream))
    np.testing.assert_allclose(actual["output"], output.detach(), rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(actual["d data"], tensor.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("config", [{"type": "BatchNorm"}, {"type": "LayerNorm"}, {"type": "GroupNorm", "group": 2}])
def test_variance_is_accurate_with_a_large_offset(config):
    arrays = {"data": 3000 + np.random.default_rng(0).standard_normal((32, 4, 40, 40), np.float32)}
    actual, expected = (run_layers(backend, [config], arrays)[0] for backend in (open_backend(), ReferenceBackend()))
    assert_close(actual, {name: expected[name] for name in ("output", "d data")}, 2e-3)


def test_saturated_tanh_has_zero_gradient():
    layers = [{"type": "Scale", "name": "scale"}, {"type": "TanH"}]
    x = np.float32([[20, -100, 1e9]])
    assert not run_layers(open_backend(), layers, {"data": x})[0]["d scale.weight"].any()
