"""Which arrays of an ONNX file are trained."""

import numpy as np
import pytest
from onnx.helper import make_node

from leafsolve.interop.onnx.reading.importer import read_definition
from tests.helpers import sample_normal
from tests.layers.graph.helpers import make_model

ANGLES = np.arange(4)[:, None] * [1, 0.01]


@pytest.mark.parametrize(
    ("op", "name", "array", "is_trained"),
    [
        ("Add", "position_embeddings", sample_normal(4, 4), True),
        ("Add", "fc.bias", np.zeros(4), True),
        ("Mul", "gamma", np.ones(4), True),
        ("Mul", "onnx::Mul_7", sample_normal(4, 1), True),
        ("MatMul", "onnx::MatMul_7", sample_normal(4, 4), True),
        ("Add", "bias", np.triu(np.full((4, 4), -np.inf), 1), False),
        ("Add", "causal", np.triu(np.full((4, 4), -1e4), 1), False),
        ("MatMul", "lower", np.tril(np.ones((4, 4))), False),
        ("Add", "positions", np.hstack([np.sin(ANGLES), np.cos(ANGLES)]), False),
        ("Sub", "pixel_mean", sample_normal(4), False),
        ("Add", "val_12", sample_normal(4, 4), False),
        ("Mul", "scale", np.float32(0.3), False),
        ("Pow", "exponents", sample_normal(4), False),
    ],
)
def test_operand_is_trained_unless_it_is_a_constant(op, name, array, is_trained):
    nodes = [make_node("MatMul", ["x", "weight"], ["hidden"]), make_node(op, ["hidden", name], ["y"])]
    model = make_model(nodes, {"x": sample_normal(1, 4, 4)}, weight=sample_normal(4, 4), **{name: np.float32(array)})
    definition, _ = read_definition(model, "m.onnx")
    assert definition.weights.keys() == ({"weight", name} if is_trained else {"weight"})


def test_batch_norm_statistics_are_saved_but_not_trained():
    arrays = {name: np.ones(4, np.float32) for name in "abcd"}
    model = make_model([make_node("BatchNormalization", ["x", *arrays], ["y"])], {"x": sample_normal(1, 4)}, **arrays)
    weights = read_definition(model, "m.onnx")[0].weights.values()
    assert [(weight.learnable, weight.decayed) for weight in weights] == [(True, False)] * 2 + [(False, False)] * 2
