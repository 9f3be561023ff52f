"""Attention that a graph spells out is fused, and keeps its values and gradients."""

import numpy as np
import onnx
import onnxruntime
import pytest

from leafsolve.compiler.fusion import fuse_epilogues
from leafsolve.compiler.views import eliminate_copies
from leafsolve.interop.onnx.reading.importer import read_definition
from leafsolve.layers import attention_blocks
from leafsolve.layers.graph.attention_fusion import AttentionFuser
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.tape import Tape
from leafsolve.ops import Loop, ReferenceBackend, Tensor, eliminate_dead_code
from leafsolve.ops.backward import BackwardPass
from leafsolve.ops.graph import flatten_loops

LENGTH = 10
BLOCK_SIZE = 4
MIN_FLOAT = np.finfo(np.float32).min
IS_EARLIER = np.tri(LENGTH, dtype=bool)
INITIALIZERS = {
    "weight": np.random.default_rng(0).standard_normal((2, 6, 6), np.float32),
    "position_bias": np.random.default_rng(1).standard_normal((3, LENGTH, LENGTH), np.float32),
    "is_earlier": IS_EARLIER,
    "causal_mask": np.where(IS_EARLIER, 0, MIN_FLOAT).astype(np.float32),
    "minus_infinity": np.float32(-np.inf),
    "min_float": MIN_FLOAT,
    "zero": np.float32(0),
    "scale": np.float32(0.7),
    "head_shape": np.array([0, 0, 3, 2]),
    "flat_shape": np.array([-1, LENGTH, LENGTH]),
    "logit_shape": np.array([-1, 3, LENGTH, LENGTH]),
}
# The nodes from `products` to `logits`, and how they run.
SPELLINGS = {
    "scaled": ("logits = Div(products, scale)", "full"),
    "trained bias": ("scaled = Mul(products, scale) logits = Add(position_bias, scaled)", "full"),
    "padding": ("mask = Where(is_valid, zero, minus_infinity) logits = Add(products, mask)", "full"),
    "finite padding": ("logits = Where(is_valid, products, min_float)", "full"),
    "causal": ("biased = Add(products, position_bias) logits = Where(is_earlier, biased, minus_infinity)", "causal"),
    "finite causal": ("logits = Add(products, causal_mask)", "causal"),
    "causal with padding": (
        "is_visible = And(is_earlier, is_valid) mask = Where(is_visible, zero, minus_infinity) "
        "logits = Add(products, mask)",
        "causal",
    ),
    "finite causal with padding": (
        "is_visible = And(is_earlier, is_valid) logits = Where(is_visible, products, min_float)",
        "full",
    ),
    "reshaped": (
        "flat = Reshape(products, flat_shape) scaled = Mul(flat, scale) logits = Reshape(scaled, logit_shape)",
        "full",
    ),
    "capped": ("logits = Tanh(products)", "unfused"),
    "trained slope": ("logits = Mul(products, position_bias)", "unfused"),
}


def make_attention_model(score_nodes):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        attention (float[2, {LENGTH}, 6] x, bool[2, 1, 1, {LENGTH}] is_valid) => (float[2, 3, {LENGTH}, 2] y) {{
            projected = MatMul(x, weight)
            projected_heads = Reshape(projected, head_shape)
            heads = Reshape(x, head_shape)
            queries = Transpose<perm = [0, 2, 1, 3]>(projected_heads)
            keys = Transpose<perm = [0, 2, 3, 1]>(heads)
            values = Transpose<perm = [0, 2, 1, 3]>(heads)
            products = MatMul(queries, keys)
            {score_nodes}
            probabilities = Softmax<axis = -1>(logits)
            is_nan = IsNaN(probabilities)
            guarded = Where(is_nan, zero, probabilities)
            y = MatMul(guarded, values)
        }}""")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in INITIALIZERS.items()
    )
    return model


def run_passes(model, feeds):
    """Return the live ops, and the output and gradients for a batch that holds `feeds` twice."""
    definition, weights = read_definition(model, "model.onnx", trained_names=["weight", "position_bias"])
    tape, backend = Tape(training=True), ReferenceBackend()
    inputs = [Tensor((2, *feeds[source.name].shape), persistent=True) for source in definition.inputs]
    for source, tensor in zip(definition.inputs, inputs, strict=True):
        backend.write(tensor, np.stack([feeds[source.name], np.flip(feeds[source.name])]).astype(float))
    parameters = {name: Tensor.constant(array) for name, array in weights.items()}
    y = Graph(definition=definition).emit(tape, *inputs, **parameters)["y"]
    variables = [inputs[0], *parameters.values()]
    backward = BackwardPass(tape, {y: y.at}, variables, lambda label: np.errstate(all="ignore"))
    results = [tape.map(x.shape, x.at, persistent=True) for x in (y, *map(backward.get_gradient, variables))]
    (ops,) = eliminate_dead_code([tape.take_ops()])
    (program,) = backend.compile(ops)
    program(seed=0, draw=0)
    return ops, list(map(backend.read, results))


def test_splitting_heads_and_a_spelled_out_activation_store_no_extra_tensors():
    model = make_attention_model("logits = Div(products, scale)")
    model.graph.node[0].output[0] = "preactivation"
    activation = [
        "a = Div(preactivation, scale)",
        "b = Erf(a)",
        "c = Add(b, scale)",
        "projected = Mul(preactivation, c)",
    ]
    for index, text in enumerate(activation, 1):
        model.graph.node.insert(index, onnx.parser.parse_node(text))
    ops, _ = run_passes(model, {"x": np.ones((2, LENGTH, 6), np.float32)})
    (fused_ops,) = fuse_epilogues(eliminate_copies([ops]))
    projection = next(op for op in flatten_loops(fused_ops) if op.has_contraction)
    assert len(projection.outputs) == 2  # the preactivation for the backward pass, and the activation


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_fused_attention_keeps_its_values_and_gradients(spelling, monkeypatch):
    monkeypatch.setattr(attention_blocks, "choose_block_size", lambda length: BLOCK_SIZE)
    score_nodes, expected_kind = SPELLINGS[spelling]
    model = make_attention_model(score_nodes)
    first_valid_key = 6 if spelling == "padding" else LENGTH
    feeds = {
        "x": np.random.default_rng(2).standard_normal((2, LENGTH, 6), np.float32),
        "is_valid": np.arange(LENGTH) >= np.reshape([6, first_valid_key], (2, 1, 1, 1)),
    }
    ops, actual = run_passes(model, feeds)
    (expected_output,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(actual[0][0], expected_output, atol=1e-5)

    kinds = {"causal" if op.iteration_space.triangular else "full" for op in ops if isinstance(op, Loop)}
    assert (kinds or {"unfused"}) == {expected_kind}
    if kinds and "position_bias" not in score_nodes:
        assert max(x.size for op in flatten_loops(ops) for x in op.outputs) < 4 * 3 * LENGTH**2

    monkeypatch.setattr(AttentionFuser, "fuse_logits", lambda *arguments: None)
    for actual_array, expected_array in zip(actual, run_passes(model, feeds)[1], strict=True):
        assert np.isfinite(actual_array).all()
        is_defined = np.isfinite(expected_array)  # the unfused gradient of a fully masked row is NaN
        np.testing.assert_allclose(actual_array[is_defined], expected_array[is_defined], atol=1e-9)
