"""The products of a low-rank adapter, whose time is that of their memory accesses."""

import numpy as np
import pytest

from leafsolve.compiler.fusion import fuse_epilogues
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, Tensor, axes, dot_over
from tests.compiler.helpers import create_backend
from tests.helpers import sample_normal

ROWS, COLUMNS, RANK = 461, 589, 8


def emit_product(graph, a, b, **attributes):
    i, j, k = axes((a.shape[0], b.shape[1], b.shape[0]))
    return graph.tensor([i, j], dot_over([k], a[i, k], b[k, j]), order=(0, 1), **attributes)


@pytest.mark.parametrize("shape", [(ROWS, RANK, COLUMNS), (RANK, ROWS, COLUMNS)], ids=["update", "gradient"])
def test_products_match_numpy(shape):
    a, b = sample_normal(*shape[:2]), sample_normal(*shape[1:], seed=1)
    graph, backend = Graph(), create_backend(open_backend(kernels="cpu").target)
    product = emit_product(graph, Tensor.constant(a), Tensor.constant(b), persistent=True)
    backend.compile(graph.ops)[0]()
    np.testing.assert_allclose(backend.read(product), a.astype(float) @ b, atol=1e-4)


def test_a_sum_of_products_is_the_epilogue_of_the_longer():
    graph, shapes = Graph(), [(ROWS, COLUMNS), (COLUMNS, COLUMNS), (COLUMNS, RANK), (RANK, COLUMNS)]
    x, weight, a, b = (Tensor.row_major(shape, persistent=True) for shape in shapes)
    product, update = emit_product(graph, x, weight), emit_product(graph, emit_product(graph, x, a), b)
    total = graph.map(x.shape, lambda i, j: product[i, j] + update[i, j], persistent=True)
    (ops,) = fuse_epilogues([graph.ops])
    assert [(weight in op.inputs, total in op.outputs) for op in ops] == [(False, False), (False, False), (True, True)]
