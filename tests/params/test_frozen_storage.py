"""Frozen parameters: their buffers, their dtypes, and the state that they do not have."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import leafsolve
from leafsolve import InputError, Model, Net
from leafsolve.layers import Loss
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import Adam
from leafsolve.tools.memory_estimate import estimate_memory
from leafsolve.training.job import Job
from tests.helpers import MLP, assert_close, assert_same_bits, make_config, make_samples, sample_normal

INPUTS = {"data": (5, 7), "label": (5,)}
BFLOAT16_PARAMS = {"*": {"lr_mult": 0, "dtype": "bfloat16"}}


class MeanLoss(Loss, abstract=True):
    def formula(self, x):
        return x


def make_backbone(width, dtype="float32"):
    """Return a frozen stack of Linear layers whose size is dominated by two `width` × `width` matrices."""
    layer = {"type": "Linear", "num_output": width}
    return {
        "type": "Sequential", "name": "body", "repeat": 3, "layers": [layer, "TanH"], "lr_mult": 0,
        "params": {"*.weight": {"dtype": dtype}},
    }  # fmt: skip


def round_to_bfloat16(array):
    return torch.tensor(array).bfloat16().float().numpy()


@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
def test_adam_and_ema_hold_one_copy_of_frozen_parameters(dtype, itemsize):
    width = 1024
    config = make_config(net=[make_backbone(width, dtype), *MLP[2:]], train={"ema": 0.9})
    memory = estimate_memory(Job(config))
    assert memory.weights + memory.solver_state == pytest.approx(2 * width**2 * itemsize, rel=0.12)


def test_no_buffer_holds_more_than_one_frozen_matrix():
    width, backend = 256, open_backend()
    earlier_buffers = dict(backend.buffers)
    net = Net([make_backbone(width), *MLP[2:]], INPUTS, backend=backend)
    solver = Adam()
    solver.init(net)
    net.forward(**make_samples(5))
    net.backward()
    solver.compute_update(net, 0)
    sizes = [buffer.size for tensor, buffer in backend.buffers.items() if tensor not in earlier_buffers]
    matrix_size = 4 * width**2
    assert max(sizes) < 1.1 * matrix_size
    assert sum(size >= matrix_size for size in sizes) >= 2


def test_frozen_parameter_has_zero_gradient_and_no_history():
    net = Net([MLP[0] | {"lr_mult": 0}, *MLP[1:]], INPUTS, backend=ReferenceBackend())
    solver = Adam()
    solver.init(net)
    assert {array.name.partition(".")[0] for array in solver.history} == {"scores"}
    before = Model(net).weights()
    net.forward(**make_samples(5))
    net.backward()
    gradients = net.learnable_weights_gradients()
    gradients[0].assign(np.ones((9, 7)))
    assert [gradient.numpy().any() for gradient in gradients] == [False, False, True, True]
    solver.compute_update(net, 0)
    changed = [name for name, array in Model(net).weights().items() if (array != before[name]).any()]
    assert changed == ["scores.weight", "scores.bias"]


def test_only_assigning_a_frozen_parameter_calls_the_hook():
    net = Net([MLP[0] | {"lr_mult": 0}, *MLP[1:]], INPUTS, backend=ReferenceBackend())
    frozen, _, trained, _ = net.learnable_weights_data()
    net.table.before_frozen_assignment = hook = Mock()
    trained.assign(trained.numpy())
    hook.assert_not_called()
    frozen.assign(frozen.numpy())
    hook.assert_called_once()


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"type": "Linear", "num_output": 19}, (6, 37)),
        ({"type": "Convolution", "num_output": 32, "kernel_size": 3, "pad": 1}, (4, 32, 12, 12)),
        ({"type": "Transformer", "num_heads": 2}, (3, 8, 5)),
        ({"type": "LSTM", "num_output": 6}, (3, 4, 5)),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
@pytest.mark.thorough
def test_bfloat16_parameters_equal_rounded_float32_parameters(layer, shape, kernels):
    x, layer = sample_normal(*shape), layer | {"name": "it"}
    results, initial_weights, output_gradient = run_layers(
        open_backend(kernels=kernels), [layer | {"params": BFLOAT16_PARAMS}], {"data": x}
    )
    rounded = {name: round_to_bfloat16(array) for name, array in initial_weights.items()}
    assert_same_bits({name: results[name] for name in rounded}, rounded)

    # The gradient of a mean of products with `output_gradient` is the probe's, divided by the element count.
    product = {"type": "Multiply", "inputs": ["it", "label"]}
    shapes = {"data": shape, "label": output_gradient.shape}
    reference = Net(
        [layer, product, MeanLoss()], shapes, backend=ReferenceBackend(), weights=rounded, input_gradients="data"
    )
    reference.forward(x, output_gradient)
    expected = {
        "output": reference.outputs(x, "it")["it"],
        "d data": reference.backward()["data"] * output_gradient.size,
    }
    assert_close(results, expected, 2e-5)


def test_run_with_bfloat16_parameters_saves_loads_and_resumes():
    def train(out, max_iter, resume=False):
        config = make_config(net=[make_backbone(8, "bfloat16"), *MLP[2:]], train={"max_iter": max_iter})
        return leafsolve.train(config, out, resume=resume).model

    model = train("uninterrupted", 10)
    weight = model.weights()["body.1.linear1.weight"]
    np.testing.assert_array_equal(weight, round_to_bfloat16(weight))
    train("run", 5)
    assert_same_bits(train("run", 10, resume=True).weights(), model.weights())
    x = make_samples()["data"]
    np.testing.assert_array_equal(leafsolve.load("run").predict(x), model.predict(x))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (MLP[0] | {"params": {"weight": {"dtype": "bfloat16"}}}, "hidden.weight is not one: set its lr_mult to 0"),
        ({"type": "BatchNorm", "params": BFLOAT16_PARAMS}, "running_mean is not one: it is not learnable"),
        (MLP[0] | {"lr_mult": 0, "params": {"weight": {"dtype": "int32"}}}, "'float16' or 'int8'"),
    ],
)
def test_invalid_dtype_is_rejected(layer, message):
    with pytest.raises(InputError, match=message):
        Net([layer], INPUTS, backend=ReferenceBackend())


def test_net_that_was_loaded_with_narrow_matrices_trains_inside_another():
    layers, backend = (
        [{"type": "Linear", "name": "output", "num_output": 3}, {"type": "SoftmaxCrossEntropy"}],
        ReferenceBackend(),
    )
    weights = {"output.weight": sample_normal(3, 7).astype(np.float16)}
    reference = Net(layers, INPUTS, backend=backend, weights=weights)
    loaded = Net.from_graph(reference.graph, backend, weights=weights, is_trainable=False)
    batch = sample_normal(5, 7), np.arange(5) % 3
    with pytest.raises(InputError, match=r"create another with Net\(\[net\], inputs\)"):
        loaded.forward(*batch)
    gradients = []
    for net in reference, Net([loaded], INPUTS, backend=backend):
        net.forward(*batch)
        net.backward()
        gradients.append(net.learnable_weights_gradients()[0].numpy())
    assert gradients[0].any()
    np.testing.assert_array_equal(*gradients)
