"""The panels of a constant weight are packed in the setup phase, and the products keep their bits."""

import numpy as np
import pytest

from leafsolve.compiler.cpu import prepacking
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, Tensor, axes, dot_over
from leafsolve.ops.tensor import treat_as_constant


def build_matmul(row_count, depth, column_count, order=(0, 1)):
    """Return the ops of `y = x @ weight`, then x, weight and y."""
    graph = Graph()
    x, y = (Tensor.row_major((row_count, size), persistent=True) for size in (depth, column_count))
    weight = Tensor((depth, column_count), order=order, row_axis=None, persistent=True)
    i, j, k = axes([row_count, column_count, depth])
    graph.store([i, j], (y[i, j], dot_over([k], x[i, k], weight[k, j])))
    return graph.ops, x, weight, y


@pytest.mark.parametrize(
    ("shape", "order"), [((1, 1501, 75), (0, 1)), ((19, 1501, 301), (0, 1)), ((3, 333, 257), (1, 0))]
)
def test_prepacked_matmul_equals_unpacked_matmul_after_each_write(shape, order):
    backend = open_backend("cpu", "cpu")
    ops, x, weight, y = build_matmul(*shape, order)
    programs = backend.compile(ops)
    with treat_as_constant([weight]):
        assert Plan([ops], backend.target).setup_inputs == [weight]
        programs += backend.compile(ops)
    generator = np.random.default_rng(0)
    for _ in range(2):
        x_values, weight_values = generator.normal(size=x.shape), generator.normal(size=weight.shape)
        backend.write(x, x_values)
        backend.write(weight, weight_values)
        results = []
        for program in programs:
            backend.write(y, np.nan)
            program()
            results.append(backend.read(y))
        np.testing.assert_allclose(results[1], x_values @ weight_values, atol=1e-3)
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("shape", "is_prepacked"),
    [((4, 512, 512), True), ((4, 64, 64), False), ((4096, 512, 512), False), ((4, 512, 1024), False)],
)
def test_prepacking_needs_few_rows_and_a_large_weight_within_the_limit(shape, is_prepacked, monkeypatch):
    monkeypatch.setattr(prepacking, "MAX_PREPACKED_FLOATS", 512 * 512)
    ops, _, weight, _ = build_matmul(*shape)
    with treat_as_constant([weight]):
        assert Plan([ops], CpuTarget()).setup_inputs == ([weight] if is_prepacked else [])
