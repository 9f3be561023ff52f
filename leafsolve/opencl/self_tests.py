"""Small ops for each kernel feature, whose results show whether a driver compiles that feature correctly."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.ops import DType, Graph, Op, Tensor, axes, dot_over, exp, log, max_over, sqrt, sum_over, tanh, where
from leafsolve.ops.graph import allow_rounding
from leafsolve.ops.recurrence import RecurrentState, build_loop

GRID_BARRIER_ROUNDS = 12


def _create_input(*shape: int, dtype: DType = DType.FLOAT32, limit: int = 0) -> Tensor:
    """Return random multiples of 1/8 in [−2, 2), which every float type holds, or else integers below `limit`."""
    generator = np.random.default_rng(shape)
    values = generator.integers(limit, size=shape) if limit else generator.integers(-16, 16, shape) / 8
    tensor = Tensor.constant(values)
    tensor.dtype = dtype
    return tensor


def _emit_expressions(graph: Graph) -> Iterator[Tensor]:
    x = _create_input(5, 24)
    pixels = _create_input(5, 24, dtype=DType.UINT8, limit=256)
    labels = _create_input(5, dtype=DType.INT32, limit=5)
    n, c, tap = axes((5, 24, 3))
    smooth = tanh(x[n, c]) + exp(x[n, c]) / sqrt(1 + pixels[n, c]) + log(3 + x[labels[n], c])
    yield graph.tensor([n, c], where(x[n, c] > 0, smooth, max_over([tap], x.at(n + tap - 1, c))))


def _emit_reductions(graph: Graph) -> Iterator[Tensor]:
    x = _create_input(70, 200)
    n, c = axes(x.shape)
    yield graph.tensor([n], max_over([c], x[n, c] * c))
    yield graph.tensor([c], sum_over([n], x[n, c]))


def _emit_scatter(graph: Graph) -> Iterator[Tensor]:
    x = _create_input(300, 8)
    indices = _create_input(300, dtype=DType.INT32, limit=90)
    n, c = axes(x.shape)
    table = graph.map((700, 8), lambda *_: 0)
    graph.store([n, c], (table[indices[n], c], x[n, c]), ordered=[n])
    yield table


def _emit_matmuls(graph: Graph, dtype: DType = DType.FLOAT32, batch_size: int = 3) -> Iterator[Tensor]:
    """Emit the three passes of a convolution, which cover padding, partial tiles, and each layout of each operand."""
    shapes = (batch_size, 13, 24), (3, 24, 20), (batch_size, 13, 20)
    x, w, dy = (_create_input(*shape, dtype=dtype) for shape in shapes)
    n, t, c, o, tap = axes((batch_size, 13, 24, 20, 3))
    yield graph.tensor([n, t, o], dot_over([tap, c], x.at(n, t + tap - 1, c), w[tap, c, o]), order=(0, 1, 2))
    yield graph.tensor([tap, o, c], dot_over([n, t], x.at(n, t + tap - 1, c), dy[n, t, o]), order=(0, 1, 2))
    yield graph.tensor([n, t, c], dot_over([tap, o], dy.at(n, t - tap + 1, o), w[tap, c, o]), order=(0, 1, 2))


def _emit_tf32_matmuls(graph: Graph) -> Iterator[Tensor]:
    """Emit matmuls that allow rounding, and are large enough for TF32."""
    matmuls = Graph(graph.label)
    outputs = list(_emit_matmuls(matmuls, batch_size=15))
    for op in allow_rounding(matmuls.ops):
        graph.add_op(op)
    yield from outputs


def _emit_int16_matmul(graph: Graph) -> Iterator[Tensor]:
    """Emit a matmul that is large enough for int16. It covers two blocks, partial strips and both operand layouts."""
    x, w = _create_input(251, 402), _create_input(402, 333)
    n, o, c = axes((251, 333, 402))
    matmul = Graph(graph.label)
    output = matmul.tensor([n, o], dot_over([c], x[n, c], w[c, o]), order=(0, 1))
    graph.add_op(*allow_rounding(matmul.ops))
    yield output


def _emit_matrix_vector_products(graph: Graph) -> Iterator[Tensor]:
    """Emit products that each read what several cores have written."""
    x, w = _create_input(256), _create_input(256, 256, dtype=DType.BFLOAT16)
    o, c = axes(w.shape)
    for _ in range(3):
        x = graph.tensor([o], dot_over([c], x[c], w[o, c]) / 16)
    yield x


def _emit_softmax(graph: Graph) -> Iterator[Tensor]:
    x = _create_input(12, 40)
    n, c = axes(x.shape)
    sums = graph.tensor([n], sum_over([c], exp(x[n, c])))
    yield graph.tensor([n, c], exp(x[n, c]) / sums[n])


def _emit_recurrence(graph: Graph) -> Iterator[Tensor]:
    x, w = _create_input(3, 21, 4), _create_input(21, 21)
    n, o, t, c = axes((*x.shape, 21))
    previous, state = (Tensor(x.shape, order=(2, 0, 1)) for _ in range(2))
    body = Graph(graph.label)
    body.store([n, o, t], (state[n, o, t], tanh(x[n, o, t] + dot_over([c], previous[n, c, t], w[o, c]) / 8)))
    for op in build_loop(body.ops, [RecurrentState(previous, state)], reverse=False, label=graph.label):
        graph.add_op(op)
    yield state


SELF_TESTS: dict[KernelFeature, Callable[[Graph], Iterator[Tensor]]] = {
    KernelFeature.VECTORS: _emit_expressions,
    KernelFeature.TREE_REDUCTIONS: _emit_reductions,
    KernelFeature.PARTITIONED_SCATTERS: _emit_scatter,
    KernelFeature.TILED_MATMULS: _emit_matmuls,
    KernelFeature.ASYNC_COPIES: _emit_matmuls,
    KernelFeature.MATRIX_INSTRUCTIONS: partial(_emit_matmuls, dtype=DType.BFLOAT16),
    KernelFeature.TF32_MATMULS: _emit_tf32_matmuls,
    KernelFeature.INT16_MATMULS: _emit_int16_matmul,
    KernelFeature.MATRIX_VECTOR_PRODUCTS: _emit_matrix_vector_products,
    KernelFeature.FUSION_GROUPS: _emit_softmax,
    KernelFeature.RECURRENT_KERNELS: _emit_recurrence,
}


def _copy_to_persistent(graph: Graph, tensor: Tensor) -> Tensor:
    output = tensor.create_like(persistent=True)
    graph.fill(output, tensor.at)
    return output


def build_self_test(features: Iterable[KernelFeature]) -> tuple[list[Op], list[Tensor]]:
    """Return the ops that test `features` and plain expressions, and their outputs."""
    graph = Graph("self-test")
    emitters = dict.fromkeys([_emit_expressions, *(SELF_TESTS[feature] for feature in features)])
    outputs = [_copy_to_persistent(graph, tensor) for emit in emitters for tensor in emit(graph)]
    return graph.ops, outputs


def build_grid_barrier_test(thread_count: int) -> tuple[list[Op], list[Tensor]]:
    """Return ops, and their output, in which each of `thread_count` threads reads what distant threads have written.

    The ops reuse their buffers, so a cache that a barrier leaves stale changes the output.
    """
    graph = Graph("self-test")
    x = _create_input(8 * thread_count)
    (i,) = axes(x.shape)
    for _ in range(GRID_BARRIER_ROUNDS):
        x = graph.tensor([i], x[x.size - 1 - i] + 2 * x.at(i + x.size // 3) - x[i])
    output = _copy_to_persistent(graph, x)
    return graph.ops, [output]
