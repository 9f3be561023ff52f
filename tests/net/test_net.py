"""The Python API of `Net`."""

import numpy as np
import pytest

from leafsolve import InputError, Net
from leafsolve.layers import Layer
from leafsolve.solvers import SGD
from tests.helpers import MLP, make_samples


@pytest.fixture
def net():
    return Net(MLP, {"data": (5, 7), "label": (5,)})


def test_weights_are_listed_in_one_order_and_the_saved_layout():
    net = Net([{"type": "Convolution", "num_output": 2, "kernel_size": 2}, MLP[0]], {"data": (1, 3, 4, 5)})
    assert isinstance(net, Layer)
    assert net.learnable_weights_names() == ["convolution1.weight", "convolution1.bias", "hidden.weight", "hidden.bias"]
    assert [array.shape for array in net.learnable_weights_gradients()] == [(2, 3, 2, 2), (2,), (9, 24), (9,)]
    values = np.arange(9 * 24).reshape(9, 24)
    net.layers[1].learnable_weights_data()[0].assign(values)
    np.testing.assert_array_equal(net.learnable_weights_data()[2].numpy(), values)
    with pytest.raises(InputError, match=r"has shape \(9, 24\)"):
        net.learnable_weights_data()[2].assign(values.T)


def test_forward_copies_its_inputs_and_its_loss_keeps_its_value(net):
    batch = make_samples(5)
    first = net.forward(**batch)
    batch["data"] *= 3
    second = net.forward(**batch)
    assert float(second) != float(first) == float(net.forward(**make_samples(5)))


def test_gradients_accumulate_and_each_update_averages_and_resets_them(net):
    solver = SGD(base_lr=1)
    weight = net.learnable_weights_data()[0]
    gradient = net.learnable_weights_gradients()[0]
    solver.init(net)
    for iteration in range(2):
        net.forward(**make_samples(5))
        net.backward()
        previous_weight = weight.numpy()
        single_gradient = gradient.numpy()
        net.backward()
        np.testing.assert_array_equal(gradient.numpy(), 2 * single_gradient)
        solver.compute_update(net, iteration)
        np.testing.assert_allclose(weight.numpy(), previous_weight - single_gradient, atol=1e-7)
    assert not gradient.numpy().any()
    previous_weight = weight.numpy()
    gradient.assign(np.ones(gradient.shape))
    solver.compute_update(net, 2)
    np.testing.assert_array_equal(weight.numpy(), previous_weight - 1)


@pytest.mark.parametrize("sample_count", [1, 5, 300])
def test_prediction_and_evaluation_count_each_sample_once(net, sample_count):
    data = make_samples(sample_count)
    w1, b1, w2, b2 = (array.numpy() for array in net.learnable_weights_data())
    logits = np.tanh(data["data"] @ w1.T + b1) @ w2.T + b2
    loss = (np.log(np.exp(logits).sum(1)) - logits[np.arange(sample_count), data["label"]]).mean()
    np.testing.assert_allclose(net.predict(data["data"]), logits, atol=1e-5)
    assert net.evaluate(**data) == pytest.approx(
        {"loss": loss, "accuracy": (logits.argmax(1) == data["label"]).mean(), "samples": sample_count}, rel=1e-5
    )


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (make_samples(4), "should have 5 samples"),
        ({"data": np.ones((5, 7))}, "needs the array 'label'"),
        (make_samples(5) | {"data": np.ones((5, 6))}, r"should have shape \(7,\)"),
        (make_samples(5) | {"label": [0, 1, 2, 9, 0]}, "9 in row 3"),
    ],
)
def test_invalid_batch_is_rejected(net, batch, message):
    with pytest.raises(InputError, match=message):
        net.forward(**batch)
