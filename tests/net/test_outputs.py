"""Layers and nets with several outputs, nested nets, and noise."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import scipy.stats
import torch

import leafsolve
from leafsolve import InputError, Model, Net, check_layer
from leafsolve.layers import Dropout, Linear, NumpyLayer
from leafsolve.layers.base import Layer
from leafsolve.net.probe import run_layers
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from leafsolve.training.job import Job
from tests.helpers import MLP, assert_close, assert_same_bits, make_config, make_layer, make_samples, run_cli

X = make_samples()["data"]
BRANCHING_LAYERS = [
    Linear(num_output=3, name="trunk"),
    Linear(num_output=2, name="file"),
    Linear(num_output=1, name="b", inputs="trunk"),
]


class DeviceLayer(Layer, abstract=True):
    def emit(self, tape, x):
        return {"squares": tape.elementwise(np.square, x), "total": tape.sum(x, 1, keepdims=True)}


class HostLayer(NumpyLayer, abstract=True):
    def forward(self, x):
        return {"squares": x**2, "total": x.sum(1, keepdims=True)}

    def backward(self, grad, x):
        return 2 * x * grad["squares"] + grad["total"]


@pytest.mark.parametrize("layer_type", [DeviceLayer, HostLayer])
@pytest.mark.parametrize("input_names", [["it", "it.total"], ["it.total", "it.total"], ["it", "it"]])
def test_secondary_outputs_are_named_and_propagate_gradients(layer_type, input_names):
    assert check_layer(layer_type(), (3, 4)) < 1e-4
    results, _, output_gradient = run_layers(
        open_backend(), [layer_type(name="it"), {"type": "Multiply", "inputs": input_names}], {"data": X}
    )
    x = torch.tensor(X, requires_grad=True)
    outputs = {"it": x**2, "it.total": x.sum(1, keepdim=True)}
    y = outputs[input_names[0]] * outputs[input_names[1]]
    y.backward(torch.tensor(output_gradient))
    assert_close(results, {"output": y.detach().numpy(), "d data": x.grad.numpy()}, 1e-5)


def test_secondary_output_name_may_not_collide_with_a_layer_name():
    colliding_layer = Linear(num_output=1, name="it.total")
    for layers in ([DeviceLayer(name="it"), colliding_layer], [colliding_layer, DeviceLayer(name="it")]):
        with pytest.raises(InputError, match="another layer has"):
            Net(layers, {"data": (2, 7)}, backend=ReferenceBackend())


@pytest.mark.thorough
def test_net_returns_all_outputs_and_requires_a_choice_for_one():
    model = Model(Net(BRANCHING_LAYERS, {"data": (5, 7)}))
    weights = model.weights()
    trunk = X @ weights["trunk.weight"].T
    expected = {"b": trunk @ weights["b.weight"].T, "file": trunk @ weights["file.weight"].T}
    model.save("m.safetensors")
    model.export("m.onnx")
    np.savez("x.npz", data=X)
    run_cli("predict", "m.safetensors", "x.npz", "--out", "all.npz")
    exported = onnxruntime.InferenceSession("m.onnx").run(list(expected), {"data": X})
    for actual in (
        model.outputs(X),
        model.net.outputs(X),
        np.load("all.npz"),
        dict(zip(expected, exported, strict=True)),
    ):
        assert list(actual) == list(expected)
        assert_close(actual, expected, 1e-5)
    run_cli("predict", "m.safetensors", "x.npz", "--layer", "trunk", "--out", "one.npy")
    np.testing.assert_allclose(np.load("one.npy"), trunk, atol=1e-5)
    assert run_cli("predict", "m.safetensors", "x.npz", "--layer", "file").stdout.startswith("file_0,file_1\n")
    for arguments, message in (
        ([], "outputs b, file: choose one with --layer"),
        (["--layer", "trunck"], "did you mean 'trunk'"),
        (["--layer", "b", "--layer", "file"], "ends in .npz"),
    ):
        assert message in run_cli("predict", "m.safetensors", "x.npz", "--out", "no.npy", *arguments, status=2).stderr
    assert not Path("no.npy").exists()


def test_outputs_are_loss_inputs_and_unconsumed_tensors():
    autoencoder_head = [
        {"type": "Linear", "name": "reconstruction", "num_output": 7},
        {"type": "Huber", "inputs": ["reconstruction", "data"]},
    ]
    model = leafsolve.train(
        make_config(net=[*MLP, *autoencoder_head, {"type": "Softmax", "name": "probabilities", "inputs": "scores"}])
    ).model
    outputs = model.outputs(X)
    assert set(outputs) == {"scores", "reconstruction", "probabilities"}
    np.testing.assert_array_equal(outputs["scores"], model.predict(X))


def test_nested_net_keeps_its_weights_and_names_and_is_saved():
    block = {"type": "Sequential", "name": "block", "layers": [Linear(num_output=7, name="fc"), "TanH"]}
    tied = Linear(num_output=7, params={"weight": {"share": "block.fc"}})
    inner = Net([block, tied, {"type": "Add", "inputs": ["data", "block.fc", "linear2"]}], {"data": (5, 7)}, seed=3)
    outer = Net(["TanH", inner], {"data": (5, 7)})
    np.testing.assert_allclose(outer.predict(X), inner.predict(np.tanh(X)), atol=1e-5)
    before = Model(inner).weights()
    run = leafsolve.train(make_config(net=["TanH", inner, *MLP]))
    np.testing.assert_array_equal(leafsolve.load(run).predict(X), run.model.predict(X))
    assert_same_bits({array.name: array.numpy() for array in inner.learnable_weights_data()}, before)
    assert (run.model.weights()["net2.block.fc.weight"] != before["block.fc.weight"]).all()


def test_each_noise_tensor_is_independent():
    double_dropout = make_layer(lambda tape, x: Dropout().emit(tape, Dropout().emit(tape, x)))
    results = run_layers(open_backend(), [double_dropout], {"data": np.ones((100, 100))})[0]
    assert (results["output"] == 0).mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_noise_has_its_distribution_and_backward_reuses_it(kernels):
    def emit_noise(tape, x):
        normals = tape.elementwise(np.multiply, x, tape.normal(x.shape))
        return {"": normals, "uniform": tape.uniform(x.shape), "second": tape.normal(x.shape)}

    results, _, output_gradient = run_layers(
        open_backend(kernels=kernels), [make_layer(emit_noise)], {"data": np.ones((200, 100))}
    )
    for name, distribution in (("output", "norm"), ("output.uniform", "uniform"), ("output.second", "norm")):
        assert scipy.stats.kstest(results[name].ravel(), distribution).pvalue > 0.01
    assert abs(np.corrcoef([results[name].ravel() for name in results if "output" in name]) - np.eye(3)).max() < 0.03
    np.testing.assert_allclose(results["d data"], output_gradient * results["output"], rtol=1e-5)


def test_container_is_not_an_output_if_its_last_layer_is_consumed():
    net = Net(
        [{"type": "Sequential", "name": "s", "layers": BRANCHING_LAYERS[:1]}, {"type": "ReLU", "inputs": "s.trunk"}],
        {"data": (5, 7)},
    )
    assert list(net.outputs(X)) == ["relu2"]


def test_output_need_not_read_the_data():
    net = Net([make_layer(lambda tape, x: tape.map(x.shape, lambda n, c: c))], {"data": (5, 7)})
    assert net.predict(X).tolist() == [list(range(7))] * len(X)


@pytest.mark.parametrize("sample_count", [1, 3, 4, 11])
def test_layer_that_mixes_samples_gets_unpadded_batches_of_training_size(sample_count):
    def add_batch_sum(tape, x):
        return tape.elementwise(np.add, x, tape.sum(x, 0, keepdims=True))

    def sum_pairwise_products(tape, x):
        return tape.einsum("nc,mc->n", x, x)

    batches = np.split(X[:sample_count], range(4, sample_count, 4))
    for function, expected_batches in (
        (add_batch_sum, [x + x.sum(0) for x in batches]),
        (sum_pairwise_products, [(x @ x.T).sum(1) for x in batches]),
    ):
        shapes = {"data": (4, 7), "label": (4, *expected_batches[0].shape[1:])}
        expected = np.concatenate(expected_batches)
        net = Net([make_layer(function), "MeanSquaredError"], shapes, backend=ReferenceBackend())
        np.testing.assert_allclose(net.predict(X[:sample_count]), expected, atol=1e-5)
        assert net.evaluate(X[:sample_count], 0 * expected)["loss"] == pytest.approx((expected**2).mean(), rel=1e-5)


def test_numpy_layer_gets_unpadded_batches_of_training_size():
    class SubtractBatchMean(NumpyLayer):
        def forward(self, x):
            return x - x.mean(axis=0)

    net = Net([SubtractBatchMean()], {"data": (4, 7)}, backend=ReferenceBackend())
    expected = np.concatenate([x - x.mean(axis=0) for x in np.split(X[:11], [4, 8])])
    np.testing.assert_allclose(net.predict(X[:11]), expected, atol=1e-6)


def test_each_evaluation_batch_has_its_own_noise():
    net = Net([make_layer(lambda tape, x: tape.uniform(x.shape))], {"data": (4, 7)}, backend=ReferenceBackend())
    data = np.zeros((3 * net.inference.batch_size, 7))
    noise = net.predict(data)
    assert len(np.unique(noise, axis=0)) == len(data)
    np.testing.assert_array_equal(net.predict(data), noise)


def test_only_small_samples_are_predicted_in_bulk_batches():
    for feature_count, expected_batch_size in (1100, 256), (7, 2048):
        net = Net([Linear(num_output=2, bias=False)], {"data": (4, feature_count)}, backend=ReferenceBackend())
        model = Model(net)
        data = np.random.default_rng(0).random((16_500, feature_count), np.float32)
        assert net.inference.choose_batch_size(model.load_dataset(data)) == expected_batch_size
    (weight,) = model.weights().values()
    np.testing.assert_allclose(model.predict(data), data @ weight.T, atol=1e-5)


def test_per_sample_layer_is_not_detected_as_mixing_samples():
    layer = make_layer(lambda tape, x, w: tape.max(tape.einsum("ni,nj,oj->nio", x, x, w), 2), w=(3, 7))
    assert not Net([layer], {"data": (1, 7)}, backend=ReferenceBackend()).graph.mixes_samples


def test_fixed_batch_size_is_rejected_before_training():
    with pytest.raises(InputError, match=r"layer it: .*the batch size of its input, which varies; not \(5, 7\)"):
        Job(make_config(net=[make_layer(lambda tape, x: tape.map((5, 7), x.at)), *MLP]))


@pytest.mark.parametrize(
    ("width", "sample_count", "batch_size"), [(1024, 1, 1), (1024, 5, 8), (1024, 300, 256), (4, 5, 256)]
)
def test_few_samples_of_a_large_net_run_in_a_small_batch(width, sample_count, batch_size, monkeypatch):
    backend = ReferenceBackend()
    net = Net([Linear(num_output=width, name="fc", bias=False)], {"data": (2, width)}, backend=backend)
    weight = net.table.get_arrays()["fc.weight"].numpy()
    write, shapes = backend.write, []
    monkeypatch.setattr(
        backend, "write", lambda x, *args, **options: shapes.append(x.shape) or write(x, *args, **options)
    )
    samples = np.random.default_rng(0).standard_normal((sample_count, width), np.float32)
    np.testing.assert_allclose(net.predict(samples), samples @ weight.T, atol=1e-4)
    assert set(shapes) == {(1, batch_size, width)}
