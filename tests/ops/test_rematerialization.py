import numpy as np
import pytest

from leafsolve.ops import Graph, ReferenceBackend, Tensor
from leafsolve.ops.rematerialization import rematerialize_activations


@pytest.mark.parametrize(("overwrites_input", "repeated_count"), [(False, 2), (True, 1)])
def test_ops_are_repeated_only_if_their_inputs_are_unchanged(overwrites_input, repeated_count):
    graph, shape = Graph(), (4,)
    x = graph.map(shape, lambda i: i + 1)
    square = graph.map(shape, lambda i: x[i] * x[i])
    shifted = graph.map(shape, lambda i: square[i] + 1)
    if overwrites_input:
        graph.fill(x, lambda i: 0)
    forward_ops, y = graph.take_ops(), Tensor.row_major(shape, persistent=True)
    graph.fill(y, lambda i: x[i] + square[i] * shifted[i])

    phases, backend = rematerialize_activations([forward_ops, graph.ops]), ReferenceBackend()
    assert len(phases[1]) == 1 + repeated_count
    for program in backend.compile(*phases):
        program()
    values = np.arange(1, 5)
    np.testing.assert_array_equal(backend.read(y), (0 if overwrites_input else values) + values**2 * (values**2 + 1))
