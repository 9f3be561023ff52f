"""Operators agree with ONNX Runtime where ONNX's node tests have no case, and their gradients are correct."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from leafsolve import InputError, check_layer
from leafsolve.interop.onnx.reading.importer import read_definition
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.graph.registry import get_operators
from tests.helpers import sample_normal
from tests.layers.graph.helpers import evaluate_model, make_model

X = sample_normal(2, 3, 4)
SPECIAL = np.float32([0, 0.3, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-20, 30, -30, 1e30, -1e30, np.inf, -np.inf, np.nan])
INTEGERS = np.int64([[-49, -8, -7, -1, 0, 1, 6, 7, 49, 98, 4097]])
INT64_MAX = np.iinfo(np.int64).max


def make_case(op, *inputs, opset=18, **attributes):
    """Return a model of one node, and its feeds. The first of `inputs` and arrays are data, and lists initializers."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)}
    constants = {name: x for name, x in zip(names, inputs, strict=True) if name and name not in feeds}
    outputs = ["y", "z"] if op in ("Split", "TopK") else ["y"]
    return make_model([helper.make_node(op, names, outputs, **attributes)], feeds, outputs, opset, **constants), feeds


def assert_matches_runtime(model, feeds):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for constant_inputs in ((), True):
        for actual, output in zip(evaluate_model(model, feeds, constant_inputs), expected, strict=True):
            assert actual.shape == output.shape
            with np.errstate(over="ignore"):
                np.testing.assert_allclose(np.float32(actual), output, 1e-5 * (output.dtype.kind == "f"), 1e-6)


DIFFERENTIABLE_CASES = {
    "Softmax before 13": make_case("Softmax", X, opset=11),
    "LogSoftmax before 13": make_case("LogSoftmax", X, opset=9, axis=0),
    "Softmax": make_case("Softmax", X, axis=1),
    "Clip before 11": make_case("Clip", X, opset=9, min=-0.5),
    "Slice before 10": make_case("Slice", X, opset=9, starts=[1, -3], ends=[99, -1], axes=[1, 2]),
    "Slice backwards": make_case("Slice", X, [-1, -99], [-INT64_MAX, -99], [2, 1], [-2, -1]),
    "Pad before 11": make_case("Pad", X, opset=9, pads=[0, 1, 0, 0, 0, 2], value=1.5),
    "Pad and crop": make_case("Pad", X, [-1, 2, 1, -3], None, [1, -1]),
    "Pad by reflection": make_case("Pad", X, [0, 2, -1, 0, 1, 2], mode="reflect"),
    "Pad with a run-time value": make_case("Pad", X, [0, 0, 1, 1, 0, 0], np.array(2, np.float32)),
    "Split before 13": make_case("Split", X, opset=11, split=[1, 3], axis=-1),
    "Split unevenly": make_case("Split", X, axis=1, num_outputs=2),
    "Squeeze before 13": make_case("Squeeze", X[:, :1, :1], opset=9, axes=[2]),
    "Unsqueeze before 13": make_case("Unsqueeze", X, opset=11, axes=[-1, 0]),
    "Tile": make_case("Tile", X, [2, 1, 3]),
    "Expand": make_case("Expand", X[:, :1], [2, 1, 3, 1]),
    "DepthToSpace": make_case("DepthToSpace", sample_normal(1, 8, 2, 3), blocksize=2, mode="CRD"),
    "ReduceSum before 13": make_case("ReduceSum", X, opset=9, axes=[0, 2], keepdims=0),
    "ReduceProd": make_case("ReduceProd", X, [0, -1]),
    "ReduceLogSumExp": make_case("ReduceLogSumExp", X, [1], keepdims=0),
    "ReduceL2": make_case("ReduceL2", X, [1]),
    "ReduceMax of a scalar": make_case("ReduceMax", np.array(2, np.float32)),
    "CumSum": make_case("CumSum", sample_normal(2, 19), -1, exclusive=1, reverse=1),
    "Trilu": make_case("Trilu", X, -1, upper=0),
    "Einsum with an implicit output": make_case("Einsum", X, X + 1, equation="...ji,...jk"),
    "Gemm": make_case("Gemm", X[0], X[1], X[0, 0], alpha=0.5, beta=2.0, transA=1),
    "Pow": make_case("Pow", X, 3),
    "GatherElements": make_case("GatherElements", X, [[[2, -1], [0, 0]]], axis=2),
    "GatherND": make_case("GatherND", X, [[[1, -1], [1, 3]], [[0, 0], [2, 1]]], batch_dims=1),
    "ScatterND": make_case("ScatterND", X, [[1, -1], [0, 1]], X[0, :2] * 2),
    "ScatterND with add": make_case("ScatterND", X, [[1], [1]], X * 2, reduction="add"),
    "ScatterElements on a region": make_case("ScatterElements", X, [[[2, 0]]], X[:1, :1, :2] * 2, axis=1),
    "TopK before 10": make_case("TopK", X, opset=9, k=2, axis=1),
}
OTHER_CASES = {
    "Div of integers": make_case("Div", INTEGERS, np.int64([[7], [-7], [49]])),
    "Div by a constant": make_case("Div", INTEGERS, -49),
    "Mod": make_case("Mod", INTEGERS, np.int64([[7], [-7]])),
    "Mod with fmod": make_case("Mod", INTEGERS, -7, fmod=1),
    "Pow of integers": make_case("Pow", INTEGERS[:, :-1], np.int64([[0], [1], [3]])),
    "ReduceMean of integers": make_case("ReduceMean", np.int32([[-7, 0, 0], [49, 49, 49]]), [1]),
    "Cast truncates": make_case("Cast", SPECIAL[:12], to=TensorProto.INT32),
    "Cast wraps": make_case("Cast", INTEGERS * 9, to=TensorProto.INT8),
    "Cast to bool": make_case("Cast", SPECIAL, to=TensorProto.BOOL),
    "Cast to float16": make_case(
        "Cast", np.float32([*SPECIAL, 2049, 2051, 65519, 65520, 1e-7]), to=TensorProto.FLOAT16
    ),
    "Mul by zero": make_case("Mul", SPECIAL, np.float32(0)),
    "Clip with no upper bound": make_case("Clip", INTEGERS, 0, INT64_MAX),
    "BitwiseXor": make_case("BitwiseXor", INTEGERS, INTEGERS.T),
    "Softmax with a mask": make_case("Softmax", np.float32([[0, -np.inf, 1], [1e30, 0, -1e30]])),
    "ReduceLogSumExp of large values": make_case("ReduceLogSumExp", np.float32([[900, 901], [0, -np.inf]]), [1]),
    "ArgMax with ties": make_case("ArgMax", np.floor(X), axis=-1, select_last_index=1),
    "TopK with ties": make_case("TopK", np.floor(X), [3], largest=0),
    "Hardmax before 13": make_case("Hardmax", X, opset=11),
    "OneHot": make_case("OneHot", INTEGERS, 8, [3, 5], axis=1),
    "GatherND at run-time indices": make_case("GatherND", X, np.int64([[1, -1], [0, 2]])),
    "ScatterND at run-time indices": make_case("ScatterND", X, np.int64([[1, -1], [0, 2]]), X[0, :2] * 2),
    "ReverseSequence": make_case("ReverseSequence", X, np.int64([1, 3]), batch_axis=0, time_axis=1),
}
UNARY_OPERATORS = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Erf Exp Floor IsInf IsNaN LeakyRelu Log Reciprocal Round Sigmoid "
    "Sinh Softplus Sqrt Tanh"
)


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES | OTHER_CASES)
def test_values_match_onnx_runtime(name):
    assert_matches_runtime(*(DIFFERENTIABLE_CASES | OTHER_CASES)[name])


@pytest.mark.parametrize("op", UNARY_OPERATORS.split())
def test_special_values_match_onnx_runtime(op):
    assert_matches_runtime(*make_case(op, SPECIAL))


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_gradients_match_finite_differences(name):
    model, feeds = DIFFERENTIABLE_CASES[name]
    definition, _ = read_definition(model, "model.onnx")
    layer = Graph(definition=definition.select_outputs(["y"]))
    assert check_layer(layer, *(np.stack([x, x * 0.7 + 0.1]) for x in feeds.values())) < 1e-4


def test_empty_slice_is_skipped_by_concat():
    nodes = [
        helper.make_node("Slice", ["x", "end", "end", "axes"], ["empty"]),
        helper.make_node("Neg", ["empty"], ["negated"]),
        helper.make_node("Concat", ["negated", "x"], ["y"], axis=1),
    ]
    assert_matches_runtime(make_model(nodes, {"x": X}, end=[2], axes=[1]), {"x": X})


def test_sequences_are_split_edited_and_joined():
    nodes = [
        helper.make_node("SplitToSequence", ["x"], ["parts"], axis=1, keepdims=0),
        helper.make_node("SequenceAt", ["parts", "last"], ["part"]),
        helper.make_node("SequenceErase", ["parts", "first"], ["erased"]),
        helper.make_node("SequenceInsert", ["erased", "part", "first"], ["inserted"]),
        helper.make_node("ConcatFromSequence", ["inserted"], ["y"], axis=-1, new_axis=1),
    ]
    assert_matches_runtime(make_model(nodes, {"x": X}, first=0, last=-1), {"x": X})


@pytest.mark.parametrize("limit", [0.3, 0.7, 1.1, -1])
def test_range_of_floats_has_the_length_of_onnx_runtime(limit):
    nodes = [helper.make_node("Range", ["start", "limit", "delta"], ["range"])]
    nodes.append(helper.make_node("Concat", ["x", "range"], ["y"], axis=0))
    start, limit, delta = np.float32([0, limit, 0.1])
    assert_matches_runtime(make_model(nodes, {"x": X[0, 0]}, start=start, limit=limit, delta=delta), {"x": X[0, 0]})


def test_integer_result_that_float32_would_round_is_nan():
    (actual,) = evaluate_model(*make_case("Mul", np.int64([4095, 4097]), 4097))
    np.testing.assert_array_equal(actual, [4095 * 4097, np.nan])


def test_integer_constant_that_float32_would_round_is_rejected():
    with pytest.raises(InputError, match="integers beyond ±16,777,215"):
        evaluate_model(*make_case("Mod", INTEGERS, 2**31 - 1))


def test_docs_list_every_operator():
    words = re.findall(r"\w+", (Path(__file__).parents[3] / "docs/onnx-operators.md").read_text())
    assert set(get_operators()) <= set(words)
