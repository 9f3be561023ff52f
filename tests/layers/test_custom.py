"""Plug-in layers."""

from pathlib import Path

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError, Net, check_layer
from leafsolve.layers import Elementwise, Layer, Loss, Metric, NumpyLayer, Param, SoftmaxCrossEntropy
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend, axis, sum_over
from tests.helpers import MLP, assert_close, make_config, make_samples, run_cli


class Gain:
    def weights(self, shape):
        return {"gain": Param(shape[1:2], init=2.0)}


class FormulaGain(Gain, Elementwise, abstract=True):
    def formula(self, x, gain):
        return x * gain


class NumpyGain(Gain, NumpyLayer, abstract=True):
    def forward(self, x, gain):
        return x * gain[:, None]

    def backward(self, grad, x, gain):
        return grad * gain[:, None], (grad * x).sum(axis=(0, 2))


class EmittedGain(Gain, Layer, abstract=True):
    def emit(self, tape, x, gain):
        y = tape.map(x.shape, lambda n, c, i: x[n, c, i] * gain[c])

        @tape.backward_of(y)
        def _(dy):
            n, i = axis(x.shape[0]), axis(x.shape[2])
            yield gain, tape.map(gain.shape, lambda c: sum_over([n, i], dy[n, c, i] * x[n, c, i]))
            yield x, tape.map(x.shape, lambda n, c, i: dy[n, c, i] * gain[c])

        return y


@pytest.mark.parametrize("layer_type", [FormulaGain, NumpyGain, EmittedGain])
def test_each_base_class_supports_weights(layer_type):
    x = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
    results, initial_weights, output_gradient = run_layers(open_backend(), [layer_type(name="it")], {"data": x})
    gain = initial_weights["it.gain"][:, None]
    assert_close(
        results,
        {"output": x * gain, "d data": output_gradient * gain, "d it.gain": (output_gradient * x).sum((0, 2))},
        1e-5,
    )
    assert check_layer(layer_type(), x.shape) < 1e-6


def test_numpy_layer_with_two_inputs_and_a_different_output_shape():
    class Outer(NumpyLayer):
        def forward(self, a, b):
            return a[:, :, None] * b[:, None, :]

        def backward(self, grad, a, b):
            return np.einsum("nij,nj->ni", grad, b), np.einsum("nij,ni->nj", grad, a)

    assert check_layer(Outer(), (2, 3), (2, 4)) < 1e-6
    net = Net([Outer(inputs=["data", "data"])], {"data": (2, 2)})
    assert net.predict([[1, 2]]).tolist() == [[[1, 2], [2, 4]]]


def test_custom_losses_and_metrics():
    class Quartic(Loss):
        def formula(self, x, y):
            return (x - y) ** 4

    class MaxError(NumpyLayer, Metric):
        def forward(self, x, y):
            return np.abs(x - y).max(axis=1)

    x, y = np.random.default_rng(0).standard_normal((2, 11, 3))
    metrics = Net([Quartic(), MaxError(name="max_error")], {"data": (4, 3), "label": (4, 3)}).evaluate(data=x, label=y)
    assert metrics == pytest.approx(
        {"loss": ((x - y) ** 4).mean(), "max_error": np.abs(x - y).max(1).mean(), "samples": 11}, rel=1e-5
    )


def test_check_layer_detects_a_small_error():
    class InexactGradient(NumpyLayer):
        def forward(self, x):
            return x**2

        def backward(self, grad, x):
            return grad * x * 2.01

    with pytest.raises(AssertionError, match=r"layer InexactGradient: .*input 1"):
        check_layer(InexactGradient(), (3, 4))


def test_missing_backward_is_an_error_only_if_a_gradient_is_required():
    class ForwardOnly(NumpyLayer):
        def forward(self, x):
            return x * 2

    def compute_loss(layers):
        net = Net(layers, {"data": (5, 7), "label": (5,)}, backend=ReferenceBackend())
        return float(net.forward(**make_samples(5)))

    assert compute_loss([ForwardOnly(), *MLP]) > 0
    with pytest.raises(InputError, match=r"forwardonly2: .*test_custom.py:\d+ defines no backward"):
        compute_loss([MLP[0], ForwardOnly(), SoftmaxCrossEntropy()])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "class Mine(Elementwise):\n def formula(self, x):\n  return x if x > 0 else 0",
            r"mine.py:4: layer mine2: .*np.where",
        ),
        (
            "class Mine(NumpyLayer):\n def forward(self, x):\n  return x.nothing",
            r"mine.py:4: layer mine2: AttributeError",
        ),
        (
            "class Mine(NumpyLayer):\n forward = lambda self, x: x\n backward = lambda self, g, x: g.T",
            r"mine.py:2: layer mine2: backward returned shape",
        ),
        ("class Mine(Elementwise):\n pass", r"mine.py:2: layer mine2: Mine should define formula"),
        ("class Mine(Elementwise:", r"mine.py:2: plug-in: SyntaxError"),
        ("import not_a_module", r"mine.py:2: plug-in: ModuleNotFoundError"),
    ],
)
def test_error_names_the_plugin_line(body, message):
    Path("mine.py").write_text(f"from leafsolve.layers import *\n{body}\n")
    with pytest.raises(InputError, match=message):
        leafsolve.train(make_config(plugins=["mine.py"], net=[MLP[0], {"type": "Mine"}, *MLP[2:]]))


def test_model_names_its_plugin_and_executes_it_only_on_request():
    Path("twice.py").write_text(
        "from leafsolve.layers import Elementwise\nopen('ran', 'w').close()\n"
        "class Scaled(Elementwise):\n    by: float = 2\n    def formula(self, x):\n        return x * self.by\n"
    )
    run = leafsolve.train(make_config(plugins="twice.py", net=[{"type": "scaled", "by": 3}, *MLP]), "run")
    np.savez("data.npz", **make_samples())
    Path("ran").unlink()
    assert "--plugin twice.py" in run_cli("predict", "run/model.safetensors", "data.npz", status=2).stderr
    assert not Path("ran").exists()
    run_cli("predict", "run/model.safetensors", "data.npz", "--plugin", "twice.py", "--out", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), run.model.predict(make_samples()["data"]))


def test_plugin_class_does_not_change_a_model_saved_without_it():
    run = leafsolve.train(make_config(), "run")

    class TanH(Elementwise):
        def formula(self, x):
            return -x

    x = make_samples()["data"]
    np.testing.assert_array_equal(leafsolve.load("run").predict(x), run.model.predict(x))


def test_each_repeat_of_a_numpy_layer_keeps_its_own_state():
    class Mask(NumpyLayer):
        def forward(self, x):
            self.mask = x > 0
            return x * self.mask

        def backward(self, grad, x):
            return grad * self.mask

    assert check_layer({"type": "Sequential", "repeat": 3, "layers": [MLP[0], Mask()]}, (4, 9)) < 1e-4
