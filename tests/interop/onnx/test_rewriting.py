"""The loops and the Erfc of Keras' files, against ONNX Runtime and the standard library."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from leafsolve import InputError
from leafsolve.interop.onnx.reading.rewriting import rewrite_graph
from tests.layers.graph.helpers import evaluate_model, make_model

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def make_loop(trip_count, stop_index):
    """Return a recurrence over the rows of x that also stops before `stop_index`."""
    inputs = {"index": np.int64(0), "condition": np.True_, "state": X[0]}
    nodes = [
        helper.make_node("Gather", ["x", "index"], ["row"]),
        helper.make_node("MatMul", ["state", "weight"], ["product"]),
        helper.make_node("Add", ["product", "row"], ["next_state"]),
        helper.make_node("Tanh", ["next_state"], ["output"]),
        helper.make_node("Less", ["index", "last_index"], ["next_condition"]),
    ]
    body = make_model(nodes, inputs, ["next_condition", "next_state", "output"], last_index=stop_index - 1).graph
    loop = helper.make_node("Loop", ["count", "true", "initial"], ["final", "y"], body=body)
    return make_model([loop], {"x": X}, ["final", "y"], count=trip_count, true=True, initial=X[1], weight=X[:3])


@pytest.mark.parametrize("trip_count", [1, 4])
def test_loop_with_constant_trip_count_is_unrolled(trip_count):
    model = make_loop(trip_count, stop_index=4)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    rewrite_graph(model)
    for actual_output, expected_output in zip(evaluate_model(model, {"x": X}), expected, strict=True):
        np.testing.assert_allclose(actual_output, expected_output, atol=1e-5)


def test_loop_that_stops_early_is_rejected():
    model = make_loop(4, stop_index=2)
    rewrite_graph(model)
    with pytest.raises(InputError, match="Loop"):
        evaluate_model(model, {"x": X})


def test_erfc():
    model = make_model([helper.make_node("Erfc", ["x"], ["y"])], {"x": X})
    rewrite_graph(model)
    np.testing.assert_allclose(evaluate_model(model, {"x": X})[0], np.vectorize(math.erfc)(X), atol=1e-6)
