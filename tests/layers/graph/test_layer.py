"""The Graph layer: batching, validation, inner values, training and fine-tuning."""

import base64
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from onnx import TensorProto
from onnx.helper import make_node

import leafsolve
from leafsolve import InputError, Net
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers import Graph
from leafsolve.layers.graph.heads import find_features
from leafsolve.ops import ReferenceBackend
from tests.helpers import assert_close, assert_same_bits, load_reference_model, make_config, make_samples, sample_normal
from tests.layers.graph.helpers import make_model

WEIGHTS = {
    "tied.weight": sample_normal(7, 7) / 3,
    "tied.bias": sample_normal(7, seed=1),
    "head.weight": sample_normal(4, 7, seed=2),
}
MASK = np.float32([0, 1, 1, 0, 1, 1, 1])
CLASSIFIER_NODES = [
    make_node("Gemm", ["x", "tied.weight", "tied.bias"], ["first"], transB=1),
    make_node("Tanh", ["first"], ["activation"]),
    make_node("Reshape", ["activation", "flat_shape"], ["flat"]),
    make_node("Reshape", ["flat", "batch_shape"], ["restored"]),
    make_node("MatMul", ["restored", "tied.weight"], ["second"]),
    make_node("Mul", ["second", "keep"], ["masked"]),
    make_node("Mul", ["masked", "half"], ["features"]),
    make_node("Gemm", ["features", "head.weight"], ["y"], transB=1),
]


def import_graph(nodes, x, name="imported", **options):
    onnx.save(make_model(nodes, {"x": x}, **options), "m.onnx")
    return leafsolve.import_onnx("m.onnx", name)


def import_classifier(batch_size=1):
    """Import a net with a tied weight, a mask and a scalar, whose reshapes have a hard-coded `batch_size`."""
    constants = {"keep": MASK, "half": np.float32(0.5), "flat_shape": [7 * batch_size], "batch_shape": [batch_size, 7]}
    return import_graph(CLASSIFIER_NODES, sample_normal(batch_size, 7), **WEIGHTS, **constants)


def compute_features(x, weights):
    activation = torch.tanh(torch.as_tensor(x) @ weights["tied.weight"].T + weights["tied.bias"])
    return activation @ weights["tied.weight"] * torch.tensor(MASK) / 2


def compute_initial_features(x):
    return compute_features(x, {name: torch.tensor(array) for name, array in WEIGHTS.items()}).numpy()


@pytest.mark.parametrize("file_batch_size", [1, 3])
def test_fixed_batch_size_gives_pytorchs_gradients_at_another_one(file_batch_size):
    model, samples = load_reference_model(import_classifier(file_batch_size)), make_samples(5)
    layers = [*model.net.graph.layers, {"type": "SoftmaxCrossEntropy"}]
    net = Net(layers, {"data": (5, 7), "label": (5,)}, backend=ReferenceBackend(), weights=model.weights())
    loss = float(net.forward(**samples))
    net.backward()

    weights = {name: torch.tensor(array, requires_grad=True) for name, array in WEIGHTS.items()}
    logits = compute_features(samples["data"], weights) @ weights["head.weight"].T
    expected_loss = torch.nn.functional.cross_entropy(logits, torch.tensor(samples["label"]))
    expected_loss.backward()
    gradients = dict(zip(net.learnable_weights_names(), net.learnable_weights_gradients(), strict=True))
    expected = {f"graph.{name}": weight.grad.numpy() for name, weight in weights.items()}
    assert loss == pytest.approx(expected_loss.item(), 1e-5)
    assert gradients.keys() == expected.keys()
    assert_close({name: gradient.numpy() for name, gradient in gradients.items()}, expected, 1e-5)
    assert [parameter.decay_mult for parameter in net.graph.parameters.values()] == [1, 0, 1]


@pytest.mark.parametrize("file_batch_size", [1, 3])
def test_inner_values_are_outputs_by_name(file_batch_size):
    x = sample_normal(4, 7)
    outputs = load_reference_model(import_classifier(file_batch_size)).outputs(x, ["features", "graph.features"])
    assert_close(outputs, dict.fromkeys(outputs, compute_initial_features(x)), 1e-5)


def test_pretrained_stops_at_the_value_that_feeds_the_head():
    path, x = import_classifier(), sample_normal(4, 7)
    assert find_features(load_reference_model(path).net.graph.layers[0].definition) == ("features", False)
    layer = Pretrained(model=str(path), until="features", params={"*.tied.bias": {"lr_mult": 0}})
    net = Net([layer], {"data": x.shape}, backend=ReferenceBackend())
    np.testing.assert_allclose(net.predict(x), compute_initial_features(x), atol=1e-5)
    is_trained = {name: parameter.is_trained for name, parameter in net.graph.parameters.items()}
    assert is_trained == {"body.graph.tied.weight": True, "body.graph.tied.bias": False}
    with pytest.raises(InputError, match="did you mean 'features'"):
        Net([Pretrained(model=str(path), until="feature")], {"data": x.shape}, backend=ReferenceBackend())


def test_net_file_trains_and_resumes_exactly():
    path = import_classifier(3)
    layers = [*yaml.safe_load(Path("imported/net.yaml").read_text()), {"type": "SoftmaxCrossEntropy"}]

    def train_model(directory, max_iter, **options):
        train_options = {"max_iter": max_iter, "weights": str(path), "reinit": ["graph.head"]}
        leafsolve.train(make_config(net=layers, train=train_options), out=directory, **options)
        return load_reference_model(f"{directory}/model.safetensors")

    whole = train_model("whole", 60)
    train_model("resumed", 25)
    assert_same_bits(train_model("resumed", 60, resume=True).weights(), whole.weights())
    assert whole.evaluate(make_samples())["accuracy"] > 0.5  # of four classes


@pytest.mark.parametrize("batch_size", ["n", 3])
@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        ([make_node("Softmax", ["x"], ["y"], axis=0)], lambda x: np.exp(x) / np.exp(x).sum(0)),
        (
            [make_node("ReduceMean", ["x"], ["m"], axes=[0]), make_node("Sub", ["x", "m"], ["y"])],
            lambda x: x - x.mean(0),
        ),
        ([make_node("ReduceMax", ["x"], ["y"], keepdims=0)], np.max),
        ([make_node("Transpose", ["x"], ["y"])], np.transpose),
        ([make_node("Flatten", ["x"], ["y"], axis=0)], lambda x: x.reshape(1, -1)),
    ],
)
def test_graph_that_mixes_samples_or_moves_them_gives_onnxs_result(nodes, formula, batch_size):
    x = sample_normal(3 if batch_size == 3 else 5, 4)
    actual = load_reference_model(import_graph(nodes, x, batch_size=batch_size)).predict(x)
    assert_close({"y": actual}, {"y": np.asarray(formula(x))}, 1e-6)


@pytest.mark.parametrize(
    ("nodes", "formula"),
    [
        (
            [make_node("ReduceMax", ["x"], ["m"]), make_node("Sub", ["m", "two"], ["floor"])],
            lambda x: np.maximum(x, x.max() - 2),
        ),
        (
            [make_node("Slice", ["x", "start", "stop"], ["s"]), make_node("ReduceMin", ["s"], ["floor"], axes=[0])],
            lambda x: np.maximum(x, x[:3].min(0)),
        ),
    ],
)
def test_dependence_on_other_samples_is_found_where_random_samples_hide_it(nodes, formula):
    x, nodes = sample_normal(9, 4), [*nodes, make_node("Max", ["x", "floor"], ["y"])]
    path = import_graph(nodes, x, batch_size="n", two=np.float32(2), start=[0], stop=[3])
    assert_close({"y": load_reference_model(path).predict(x)}, {"y": formula(x)}, 1e-6)


def test_value_computed_from_weights_is_no_dependence_on_other_samples():
    x, bias = sample_normal(9, 4), sample_normal(4)
    nodes = [make_node("Add", ["bias", "bias"], ["sum"]), make_node("Add", ["x", "sum"], ["y"])]
    model = load_reference_model(import_graph(nodes, x, batch_size="n", bias=bias))
    assert list(model.weights()) == ["graph.bias"]
    assert model.net.graph.input_shapes["data"][1:] == (4,)


def test_inputs_without_a_batch_axis_are_one_sample():
    inputs = {"x": sample_normal(2, 3), "row": sample_normal(3), "factor": np.float32(3)}
    nodes = [make_node("Add", ["x", "row"], ["sum"]), make_node("Mul", ["sum", "factor"], ["y"])]
    onnx.save(make_model(nodes, inputs), "m.onnx")
    np.savez("inputs.npz", **inputs)
    actual = load_reference_model(leafsolve.import_onnx("m.onnx", "out")).predict("inputs.npz")
    assert_close({"y": actual}, {"y": 3 * (inputs["x"] + inputs["row"])}, 1e-6)


@pytest.mark.parametrize(("value", "message"), [(5, "from -5 to 4"), (0.5, "whole numbers"), (2**24 + 1, "whole")])
def test_index_inputs_are_validated(value, message):
    table = sample_normal(5, 2)
    nodes = [make_node("Cast", ["x"], ["i"], to=TensorProto.INT32), make_node("Gather", ["table", "i"], ["y"])]
    model = load_reference_model(import_graph(nodes, np.int64([[0, 1]]), table=table))
    np.testing.assert_array_equal(model.predict(np.array([[4, -5], [-1, 0]])), table[[[4, 0], [4, 0]]])
    with pytest.raises(InputError, match=message):
        model.predict(np.array([[0, value]]))


def test_padded_input_is_rejected():
    layers = load_reference_model(import_classifier()).net.graph.layers
    with pytest.raises(InputError, match="mask_padding"):
        Net(layers, {"data": (2, 7), "data.length": (2,)}, backend=ReferenceBackend())


def make_config_node(op, inputs, version=13, **attributes):
    return {"op": op, "version": version, "inputs": inputs, "outputs": ["y"], "attributes": attributes}


ZIP_BOMB = base64.b64encode(zlib.compress(bytes(2**22))).decode()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": [make_config_node("Exp", ["x"], base=2)]}, "the attribute base of Exp"),
        ({"nodes": [make_config_node("Exp", ["x", "x"])]}, "input 2 of Exp"),
        ({"nodes": [make_config_node("Exp", ["x"], version=99)]}, "version 99 of the operator Exp"),
        ({"nodes": [make_config_node("eval", ["x"])]}, "the operator eval"),
        ({"nodes": [make_config_node("Exp", ["y"])]}, "no earlier node produces its input 'y'"),
        ({"nodes": [make_config_node("Exp", ["x"]) | {"outputs": ["z", "y"]}]}, "its output 2 is not supported"),
        ({"constants": {"c": {"dtype": "int64", "shape": [2**40], "data": ZIP_BOMB}}}, "exceeds the limit"),
        ({"constants": {"c": {"dtype": "int64", "shape": [2], "data": ZIP_BOMB}}}, "does not hold int64 values"),
        (
            {
                "constants": {"c": {"dtype": "int64", "shape": [2], "values": [2**20, 2**20]}},
                "nodes": [make_config_node("ConstantOfShape", ["c"])],
            },
            "exceeds the limit",
        ),
    ],
)
def test_damaged_definition_is_rejected(changes, message):
    definition = {"inputs": [{"name": "x", "shape": [2]}], "outputs": ["y"], "nodes": [make_config_node("Exp", ["x"])]}
    with pytest.raises(InputError, match=message):
        Net([Graph(definition=definition | changes)], {"data": (1, 2)}, backend=ReferenceBackend())
