"""Compares the convolution, pooling, resizing, normalization and recurrent operators with ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from leafsolve.base.errors import InputError
from leafsolve.interop.onnx.reading.importer import read_definition
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.tape import Tape
from leafsolve.ops import ReferenceBackend, Tensor
from tests.layers.graph.helpers import evaluate_model, make_model


def sample_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_node_model(op, x, arguments=(), output_count=1, opset=21, **attributes):
    """Return a model of one node on the input `x`. `arguments` are its other inputs, with None for an omitted one."""
    names = ["" if argument is None else f"input{index}" for index, argument in enumerate(arguments)]
    outputs = [f"y{index}" for index in range(output_count)]
    node = helper.make_node(op, ["x", *names], outputs, **attributes)
    initializers = {name: argument for name, argument in zip(names, arguments, strict=True) if name}
    return make_model([node], {"x": x}, outputs, opset, **initializers)


def assert_matches_runtime(op, x, *arguments, **options):
    assert_model_matches_runtime(make_node_model(op, x, *arguments, **options), x)


def assert_model_matches_runtime(model, x):
    expected_outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    for actual, expected in zip(evaluate_model(model, {"x": x}), expected_outputs, strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=5e-5, rtol=1e-4)


def sample_geometry(rng):
    """Return spatial sizes and window attributes, for 1 to 3 axes."""
    rank = rng.integers(1, 4)
    kernel_shape = rng.integers(2, 4, rank)
    attributes = {"kernel_shape": kernel_shape.tolist(), "strides": rng.integers(1, kernel_shape + 1).tolist()}
    if rng.random() < 0.4:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes |= {"pads": rng.integers(0, 2, 2 * rank).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    return rng.integers(5, 9, rank).tolist(), attributes


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_match_the_runtime(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = sample_geometry(rng)
    x, weight = sample_array(2, 4, *sizes), sample_array(4, 2, *attributes["kernel_shape"])
    assert_matches_runtime("Conv", x, [weight, sample_array(4)], group=2, **attributes)
    output_padding = rng.integers(0, attributes["strides"]).tolist() if "pads" in attributes else None
    assert_matches_runtime("ConvTranspose", x, [weight], group=2, output_padding=output_padding, **attributes)


@pytest.mark.parametrize(
    ("pads", "value"), [([0, 0, 1, 0, 0, 0, 2, 3], 0), ([0, 1, -1, 2, 0, -1, 1, 0], 0), ([0, 0, 1, 1, 0, 0, 1, 1], 2)]
)
def test_convolution_of_a_padded_input_matches_the_runtime(pads, value):
    nodes = [
        helper.make_node("Pad", ["x", "pads", "value"], ["padded"]),
        helper.make_node("Conv", ["padded", "weight"], ["y"], strides=[2, 1], pads=[1, 0, 0, 1]),
    ]
    x = sample_array(2, 3, 6, 5)
    initializers = {"pads": pads, "value": np.float32(value), "weight": sample_array(4, 3, 3, 3)}
    assert_model_matches_runtime(make_model(nodes, {"x": x}, **initializers), x)


@pytest.mark.parametrize("seed", range(8))
def test_pooling_matches_the_runtime(seed):
    rng = np.random.default_rng(seed)
    sizes, attributes = sample_geometry(rng)
    x = sample_array(2, 2, *sizes)
    attributes["ceil_mode"] = int(rng.integers(2)) if "pads" in attributes else 0
    assert_matches_runtime("MaxPool", x, output_count=2, storage_order=seed % 2, **attributes)
    assert_matches_runtime("LpPool", x, p=3, **attributes)
    assert_matches_runtime("AveragePool", x, **attributes)
    assert_matches_runtime("AveragePool", x, count_include_pad=1, **attributes | {"dilations": None})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize_matches_the_runtime(mode, coordinates):
    x = sample_array(2, 2, 10, 6)
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    assert_matches_runtime("Resize", x, [None, np.float32([1, 1, 0.7, 2])], nearest_mode="floor", **options)
    assert_matches_runtime("Resize", x, [None, None, np.array([13, 5])], axes=[2, 3], **options)


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_resize_matches_the_runtime(op, opset, mode):
    assert_matches_runtime(op, sample_array(1, 2, 4, 5), [np.float32([1, 1, 2, 1.5])], opset=opset, mode=mode)


@pytest.mark.parametrize(
    ("op", "arguments", "options"),
    [
        ("BatchNormalization", [*sample_array(3, 6), np.exp(sample_array(6))], {"epsilon": 0.1}),
        ("InstanceNormalization", sample_array(2, 6), {}),
        ("GroupNormalization", sample_array(2, 6), {"num_groups": 2}),
        ("LayerNormalization", sample_array(2, 3, 4), {"axis": -2, "output_count": 3}),
        ("LpNormalization", [], {"p": 1, "axis": 1}),
        ("MeanVarianceNormalization", [], {}),
        ("LRN", [], {"size": 3, "alpha": 0.5, "bias": 2.0}),
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("GlobalLpPool", [], {"p": 3}),
    ],
)
def test_normalization_matches_the_runtime(op, arguments, options):
    assert_matches_runtime(op, sample_array(2, 6, 3, 4), list(arguments), **options)


@pytest.mark.parametrize("group_count", [2, 6, 4])
def test_instance_normalization_of_a_reshape_matches_the_runtime(group_count):
    nodes = [
        helper.make_node("Reshape", ["x", "group_shape"], ["groups"]),
        helper.make_node("InstanceNormalization", ["groups", "scale", "bias"], ["normalized"]),
        helper.make_node("Reshape", ["normalized", "shape"], ["y"]),
    ]
    x = sample_array(2, 6, 4, 3)
    scale, bias = (np.full(group_count, value, np.float32) for value in (1, 0))
    model = make_model(nodes, {"x": x}, group_shape=[0, group_count, -1], shape=x.shape, scale=scale, bias=bias)
    assert_model_matches_runtime(model, x)


@pytest.mark.parametrize("is_shared", [False, True])
def test_training_updates_only_the_statistics_of_one_batch_normalization(is_shared):
    x = sample_array(8, 3) + 5
    nodes = [
        helper.make_node("Identity", ["mean" if is_shared else "zeros"], ["bias"]),
        helper.make_node("BatchNormalization", ["x", "scale", "bias", "mean", "var"], ["y"], momentum=0.75),
    ]
    zeros, ones = np.zeros(3, np.float32), np.ones(3, np.float32)
    model = make_model(nodes, {"x": x}, batch_size=1, scale=ones, zeros=zeros, mean=zeros, var=ones)
    definition, weights = read_definition(model, "model.onnx")
    parameters = {name: Tensor.constant(array) for name, array in weights.items()}
    tape, backend, batch = Tape(training=True), ReferenceBackend(), Tensor(x.shape, persistent=True)
    backend.write(batch, x)
    Graph(definition=definition.model_copy(update={"batch_size": 1})).emit(tape, batch, **parameters)
    backend.compile(tape.take_ops())[0](seed=0, draw=0)
    np.testing.assert_allclose(backend.read(parameters["mean"]), 0 if is_shared else x.mean(0) / 4, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "gate_count", "options"),
    [
        ("RNN", 1, {"activations": ["Relu", "Tanh"]}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Relu"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrence_with_lengths_and_initial_states_matches_the_runtime(op, gate_count, options):
    states = list(sample_array(2 if op == "LSTM" else 1, 2, 3, 4))
    weights = [sample_array(2, 4 * gate_count, 6), sample_array(2, 4 * gate_count, 4), sample_array(2, 8 * gate_count)]
    arguments = [*weights, np.int32([5, 1, 3]), *states]
    options = options | {"direction": "bidirectional", "hidden_size": 4, "output_count": 1 + len(states)}
    assert_matches_runtime(op, sample_array(5, 3, 6), arguments, **options)


@pytest.mark.parametrize(
    ("op", "arguments", "attributes", "message"),
    [
        ("Conv", [sample_array(1, 2, 7)], {}, "its kernel covers 7 positions"),
        ("MaxPool", [], {"kernel_shape": [2], "auto_pad": "SAME"}, "auto_pad must be one of"),
        (
            "AveragePool",
            [],
            {"kernel_shape": [2], "strides": [2], "dilations": [2], "ceil_mode": 1, "count_include_pad": 1},
            "runtimes differ",
        ),
        ("Resize", [None, np.float32([1, 1, 2])], {"mode": "area"}, "mode must be one of"),
        ("RNN", [sample_array(1, 3, 4), sample_array(1, 3, 3)], {"hidden_size": 3, "clip": 1.0}, "attribute clip"),
        ("Dropout", [np.float32(0.5), np.True_], {}, "training_mode is not supported"),
    ],
)
def test_unsupported_node_is_rejected_by_name(op, arguments, attributes, message):
    x = sample_array(1, 2, 4)
    with pytest.raises(InputError, match=message):
        evaluate_model(make_node_model(op, x, arguments, **attributes), {"x": x})
