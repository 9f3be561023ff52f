"""Contractions under a run-time mask, whose kernels skip the tiles that it excludes."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.masks import find_dot_mask
from leafsolve.compiler.plan import Plan
from leafsolve.compiler.reductions import split_into_parts
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import DType, Graph, ReferenceBackend, Tensor, axes, dot_over, exp, where
from leafsolve.ops.autodiff_graph import AutodiffGraph
from leafsolve.ops.backward import BackwardPass
from leafsolve.ops.graph import allow_rounding
from tests.compiler.helpers import create_backend
from tests.helpers import sample_normal

ROWS, DEPTH, COLUMNS = 203, 403, 277
X, GRADIENT = sample_normal(ROWS, DEPTH), sample_normal(ROWS, COLUMNS, seed=1)
WEIGHT = sample_normal(COLUMNS, DEPTH, seed=2).astype(DType.BFLOAT16.numpy_dtype)
MASKS = [np.arange(ROWS) < count for count in (ROWS, 77, 1, 0)] + [np.arange(ROWS) % 67 == 1]


def build_projection(is_frozen):
    """Return the ops of a masked projection and of its gradients, their inputs, and their outputs."""
    x, mask, gradient = (Tensor.row_major(shape, persistent=True) for shape in (X.shape, (ROWS,), GRADIENT.shape))
    weight = Tensor.row_major(WEIGHT.shape, dtype=DType.BFLOAT16, persistent=True)
    weight.is_constant = is_frozen
    t, o, c = axes((ROWS, COLUMNS, DEPTH))
    graph = AutodiffGraph()
    y = graph.tensor([t, o], where(mask[t], dot_over([c], x[t, c], weight[o, c]), 0), order=(0, 1))
    variables = [x] if is_frozen else [x, weight]
    backward = BackwardPass(graph, {y: gradient.at}, variables, lambda label: nullcontext())
    outputs = [graph.map(z.shape, z.at, persistent=True) for z in (y, *map(backward.get_gradient, variables))]
    return graph.ops, (x, weight, mask, gradient), outputs


def assert_projection_matches(backend, ops, inputs, outputs, tolerance):
    (program,) = backend.compile(ops)
    weight = WEIGHT.astype(float)
    for mask in MASKS:
        for tensor, values in zip(inputs, (X, WEIGHT, mask, GRADIENT), strict=True):
            backend.write(tensor, values)
        program()
        masked_gradient = GRADIENT * mask[:, None]
        expected_arrays = X @ weight.T * mask[:, None], masked_gradient @ weight, masked_gradient.T @ X.astype(float)
        for output, expected in zip(outputs, expected_arrays, strict=False):
            np.testing.assert_allclose(backend.read(output), expected, atol=tolerance * np.abs(expected).max())


def test_gradients_of_a_masked_contraction_are_contractions():
    ops, inputs, outputs = build_projection(is_frozen=False)
    assert_projection_matches(ReferenceBackend(), ops, inputs, outputs, 1e-6)
    masked = sorted(find_dot_mask(op) is not None for op in ops if op.has_contraction)
    assert masked == [False, True, True]


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_kernels_skip_only_masked_rows(kernels):
    assert_projection_matches(create_backend(open_backend(kernels=kernels).target), *build_projection(True), 1e-5)


def test_int16_matmuls_quantize_a_narrow_weight_without_a_copy():
    target = replace(open_backend(kernels="cpu").target, cores=2)
    if not target.int16_extension:
        pytest.skip("this processor has no fast int16 multiplication")
    ops, inputs, outputs = build_projection(is_frozen=True)
    plan = Plan([allow_rounding(ops)], target)
    readers = [function for launch in plan.launches for function in launch.functions if inputs[1] in function.tensors]
    assert [KernelFeature.INT16_MATMULS in function.features and function.flops > 0 for function in readers] == [1, 1]
    assert_projection_matches(create_backend(target), allow_rounding(ops), inputs, outputs, 1e-3)


def build_op(formula):
    x, weight, mask, y = map(Tensor.row_major, (X.shape, WEIGHT.shape, (ROWS,), GRADIENT.shape))
    t, o, c = axes((ROWS, COLUMNS, DEPTH))
    graph = Graph()
    graph.tensor([t, o], formula(dot_over([c], x[t, c], weight[o, c]), mask[t], y[t, o]))
    return graph.ops[0]


@pytest.mark.parametrize(
    ("formula", "is_masked"),
    [
        (lambda dot, mask, y: where(mask, exp(dot), y) + y, True),
        (lambda dot, mask, y: where(mask, dot, 0) * where(mask, dot + y, 1), True),
        (lambda dot, mask, y: where(mask, dot, 0) + dot, False),
        (lambda dot, mask, y: where(mask, 0, dot), False),
        (lambda dot, mask, y: where(dot > 0, dot, 0), False),
        (lambda dot, mask, y: where(y > 0, dot, 0), False),
    ],
)
def test_a_mask_guards_every_use_of_the_contraction(formula, is_masked):
    assert (find_dot_mask(build_op(formula)) is not None) == is_masked


def test_partial_sums_keep_the_mask():
    partial_op, _ = split_into_parts(build_op(lambda dot, mask, y: where(mask, dot, y)), 4)
    assert find_dot_mask(partial_op) is not None
