"""Ops lowered to ONNX, in ONNX Runtime against the reference backend."""

import numpy as np
import onnxruntime
import pytest

from leafsolve import InputError
from leafsolve.interop.onnx.graph import declare_value
from leafsolve.interop.onnx.lowering.programs import lower_program
from leafsolve.layers import ELU, GELU, ReLU, SiLU
from leafsolve.layers.blockwise_attention import BlockwiseAttention
from leafsolve.layers.tape import Tape
from leafsolve.ops import Index, ReferenceBackend, Tensor, axes, axis, dot_over, max_over, min_over, sum_over
from leafsolve.ops.expr import PRIMITIVES, Expr
from tests.interop.onnx.export_helpers import sample_normal


def run_lowered(emit, shape):
    """Return the result of `emit(tape, x)` in ONNX Runtime and in NumPy, and the ONNX operators."""
    tape, x, array = Tape(training=False), Tensor(shape), sample_normal(shape)
    y = emit(tape, x)
    graph, (input_name,), (output_name,) = lower_program(tape.ops, [x], [y], {})
    graph.inputs.append(declare_value(input_name, np.float32, shape))
    graph.add_alias("output", output_name)
    graph.outputs.append(declare_value("output", np.float32, y.shape))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.build_model().SerializeToString(), options)
    backend = ReferenceBackend()
    backend.write(x, array)
    (expected,) = backend.evaluate_ops(tape.ops, [y])
    return session.run(None, {input_name: array})[0], expected, [node.op_type for node in graph.nodes]


def assert_lowers(emit, shape=(3, 4, 6)):
    actual, expected, operators = run_lowered(emit, shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    return operators


def sample_index(rng, loop_indices, x):
    """Return a random affine function of `loop_indices`, at times with an indirect term."""
    index = Index.of(int(rng.choice([0, 0, 0, 1, -1, 3])))
    for choice in rng.choice(len(loop_indices), rng.choice([0, 1, 1, 1, 2]), replace=False):
        index += loop_indices[choice] * int(rng.choice([1, 1, 1, 2, 3, -1]))
    return index + Index.of(2 * x.at(loop_indices[0], 0, loop_indices[-1])) if rng.random() < 0.15 else index


@pytest.mark.parametrize("seed", range(60))
def test_random_loads_and_reductions(seed):
    rng = np.random.default_rng(seed)

    def emit(tape, x):
        indices = axes(rng.integers(1, 5, 5).tolist())
        a, b = (x.at(*(sample_index(rng, indices, x) for _ in x.shape), fill=rng.choice([0, 2.5])) for _ in range(2))
        reduced = indices[3:]
        values = dot_over(reduced, a, b), sum_over(reduced, a * b * 3), max_over(reduced, a + b), min_over(reduced, a)
        return tape.tensor(indices[:3], values[seed % 4])

    assert_lowers(emit)


@pytest.mark.parametrize("seed", range(40))
def test_random_partial_stores(seed):
    rng = np.random.default_rng(seed)

    def emit(tape, x):
        y = Tensor(x.shape, dtype=["float32", "int32"][seed % 2])
        for _ in range(3):
            indices = axes([rng.choice([size, size, rng.integers(1, size)]) for size in x.shape])
            target = [index * int(rng.choice([1, 1, 1, 2, -1])) + int(rng.choice([0, 0, 0, 2])) for index in indices]
            tape.store(indices, (y.at(*target), 5 * x[indices] + y.at(*target)))
        return y

    assert_lowers(emit)


def test_ordered_store_accumulates_at_indirect_indices():
    def emit(tape, x):
        y = tape.map((3, 2), lambda n, c: x[n, c, 0])
        n, c, t = axes(x.shape)
        tape.store([n, c, t], (y.at(n, 2 * x[n, c, t]), x[n, c, t]), ordered=[c, t])
        return y

    assert_lowers(emit)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_every_primitive(name):
    binary_names = {"add", "subtract", "multiply", "divide", "power", "less", "less_equal", "equal"}
    arity = 3 if name == "where" else 2 if name in binary_names else getattr(PRIMITIVES[name], "nin", 1)
    assert_lowers(lambda tape, x: tape.map((3, 6), lambda n, t: Expr(name, [x[n, c, t] for c in range(arity)])))


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "uint8"])
def test_store_rounds_to_its_dtype(dtype):
    assert_lowers(lambda tape, x: tape.map(x.shape, lambda *i: np.sqrt(x[i] + 1) * 256 - 64, dtype=dtype))


@pytest.mark.parametrize(
    ("layer", "operator"),
    [(ReLU(), "Relu"), (ReLU(negative_slope=0.1), "LeakyRelu"), (ELU(), "Elu"), (SiLU(), "Sigmoid"), (GELU(), "Div")],
)
def test_activation_is_recognized(layer, operator):
    assert operator in assert_lowers(layer.emit)


def test_sum_with_a_limit():
    t = axis(6)
    assert_lowers(lambda tape, x: tape.map((3, 4), lambda n, c: sum_over([t], x[n, c, t], limit=c.as_expr() + 1)))


@pytest.mark.parametrize("reduce_product", [dot_over, lambda indices, a, b: sum_over(indices, 2 * a * b)])
def test_contraction_is_a_matmul(reduce_product):
    c = axis(4)
    operators = assert_lowers(
        lambda tape, x: tape.map((3, 6, 6), lambda n, i, j: reduce_product([c], x[n, c, i], x[n, c, j]))
    )
    assert "MatMul" in operators
    assert not {"ReduceSum", "Gather"}.intersection(operators)


@pytest.mark.parametrize("reverse", [False, True])
def test_recurrence_with_two_states_and_a_concatenation(reverse):
    def emit(tape, x):
        def step(a, b):
            joined = tape.concat([x, a], 1)
            return [tape.map(a.shape, lambda n, c, t: np.tanh(joined[n, 2 * c, t] + b[n, c, t] + t / 5)), a]

        states = tape.recur(step, tape.sum(x, 2), x.shape[:2], length=x.shape[2], reverse=reverse)
        return tape.concat(states, 1)

    assert "Loop" in assert_lowers(emit)


def test_loop_over_blocks_is_unrolled():
    assert_lowers(lambda tape, x: BlockwiseAttention(tape, x, x, x, 2, True, 0, None).emit_forward(), (2, 4, 130))


def test_noise_is_uniform():
    actual, *_ = run_lowered(lambda tape, x: tape.uniform(x.shape), (50, 200))
    np.testing.assert_allclose(np.quantile(actual, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], atol=0.04)


def test_state_between_predictions_is_rejected():
    def emit(tape, x):
        total = Tensor(x.shape, persistent=True)
        tape.fill(total, lambda *indices: total[indices] + x[indices])
        return total

    with pytest.raises(InputError, match="keeps a state"):
        run_lowered(emit, (2, 2))
