import numpy as np

from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, Tensor
from leafsolve.ops.tensor import treat_as_constant


def build_phases(length):
    """Return two phases that store `y = (x + 1) * weight**2`, the weight, x + 1 and y. The square is hoisted."""
    graph = Graph()
    x, weight, y = (Tensor.row_major((length,), persistent=True) for _ in range(3))
    shifted, squared = graph.map((length,), lambda i: x[i] + 1), graph.map((length,), lambda i: weight[i] * weight[i])
    first_ops = graph.take_ops()
    graph.fill(y, lambda i: shifted[i] * squared[i])
    return [first_ops, graph.ops], weight, shifted, y


def test_plans_share_scratch_memory_but_not_hoisted_results():
    backend = open_backend("cpu", "cpu")
    compile_phases, cases = backend.create_sharing_compiler(), []
    for length, value in (512, 2), (256, 3):
        phases, weight, shifted, y = build_phases(length)
        backend.write(weight, np.full(length, value))
        with treat_as_constant([weight]):
            cases.append((compile_phases(*phases), backend.buffers[shifted], y, value**2))
    assert cases[0][1] is cases[1][1]
    for programs, _, y, expected in cases * 2:
        for program in programs:
            program()
        np.testing.assert_array_equal(backend.read(y), expected)
