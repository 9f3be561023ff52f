"""Matrix-vector products on a CPU, and the chains that run them in few launches."""

from dataclasses import replace

import numpy as np
import pytest

from leafsolve.compiler.cpu.chaining import Chain
from leafsolve.compiler.plan import Plan
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import DType, Graph, Tensor, axes, dot_over, runtime_scalar, sum_over, tanh

WIDTH, HIDDEN_WIDTH, BLOCK_COUNT = 256, 333, 6  # the rows of the first matrix end in a partial vector


@pytest.mark.parametrize("cores", [2, 16])  # with more workers than cores, some start late or stop waiting
def test_chained_products_match_numpy(cores):
    generator = np.random.default_rng(0)
    expected = generator.normal(size=WIDTH)
    graph, x = Graph("test"), Tensor.constant(expected)
    for index in range(BLOCK_COUNT):
        values = generator.integers(-16, 16, (HIDDEN_WIDTH, WIDTH))
        matrix = Tensor.constant(values)
        matrix.dtype = [DType.FLOAT32, DType.BFLOAT16][index % 2]
        o, c = axes(matrix.shape)
        hidden = graph.tensor([o], tanh(dot_over([c], x[c], matrix[o, c]) / 200))
        total = graph.tensor(axes([1]), sum_over([o], hidden[o]))
        x = graph.tensor([c], hidden[c + HIDDEN_WIDTH - WIDTH] + total[0] / 50)
        expected = np.tanh(values @ expected / 200)
        expected = expected[-WIDTH:] + expected.sum() / 50
    output = x.create_like(persistent=True)
    graph.fill(output, x.at)
    default_backend = open_backend(kernels="cpu")
    target = replace(default_backend.target, cores=cores, max_arguments=16)
    chains = [launch for launch in Plan([graph.ops], target).launches if isinstance(launch, Chain)]
    assert 1 < len(chains) < BLOCK_COUNT
    backend = OpenCLBackend(default_backend.queue, target, verify_kernels=False)
    (program,) = backend.compile(graph.ops)
    for _ in range(20):
        backend.write(output, np.nan)
        program()
        np.testing.assert_allclose(backend.read(output), expected, atol=1e-5)


@pytest.mark.parametrize(("scalar_count", "is_chained"), [(13, True), (14, False)])
def test_counters_stay_within_the_argument_limit(scalar_count, is_chained):
    graph, x = Graph("test"), Tensor.constant(np.ones(WIDTH))
    matrix = Tensor.constant(np.ones((WIDTH, WIDTH)))
    o, c = axes(matrix.shape)
    for _ in range(2):
        x = graph.tensor([o], dot_over([c], x[c], matrix[o, c]))
    terms = (x[index] * runtime_scalar(f"scale {index}") for index in range(scalar_count))
    graph.fill(Tensor.row_major([1], persistent=True), lambda _: sum(terms))
    launches = Plan([graph.ops], replace(open_backend(kernels="cpu").target, max_arguments=16)).launches
    assert max(launch.argument_count for launch in launches) == 16
    assert any(isinstance(launch, Chain) for launch in launches) == is_chained


def test_product_in_a_fusion_group_computes_every_row():
    generator = np.random.default_rng(0)
    x, matrix, vector = (generator.normal(size=shape) for shape in [(256, 35, 6), (6, 32), (32,)])
    graph, (n, t, c, h) = Graph("test"), axes((256, 35, 6, 32))
    inputs = Tensor.constant(x)
    inputs.row_axis = 0
    hidden = graph.tensor([n, t, h], tanh(dot_over([c], inputs[n, t, c], Tensor.constant(matrix)[c, h])))
    product = graph.tensor([n, t], dot_over([h], hidden[n, t, h], Tensor.constant(vector)[h]))
    output = product.create_like(persistent=True)
    graph.fill(output, product.at)
    backend = open_backend(kernels="cpu")
    (program,) = backend.compile(graph.ops)
    backend.write(output, np.nan)
    program()
    np.testing.assert_allclose(backend.read(output), np.tanh(x @ matrix) @ vector, atol=1e-4)
