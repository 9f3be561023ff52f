"""Functions of constant tensors run once, and again after each kind of write to those tensors."""

import numpy as np
import pytest

from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.layers import BatchNorm, Convolution, ReLU
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import Trace
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.profiling import Profiler
from leafsolve.ops import DType, Graph, Tensor, axes, dot_over, runtime_scalar
from leafsolve.ops.tensor import treat_as_constant

SIZE = 8


def build_ops(weight, transform=lambda value: value * value):
    """Return the ops of `y = x @ transform(weight)`, then x and y."""
    graph = Graph()
    x, y = (Tensor.row_major((SIZE, SIZE), persistent=True) for _ in range(2))
    transformed = graph.map(weight.shape, lambda *indices: transform(weight[indices]))
    i, j, k = axes([SIZE] * 3)
    graph.store([i, j], (y[i, j], dot_over([k], x[i, k], transformed[k, j])))
    return graph.ops, x, y


def build_increment_ops(weight):
    graph = Graph()
    graph.fill(weight, lambda *indices: weight[indices] + 1)
    return graph.ops


def test_setup_runs_only_after_a_write_to_its_inputs():
    backend = Profiler(open_backend("cpu", "cpu"))
    flat = Tensor.row_major([2 * SIZE * SIZE], persistent=True)
    weight = Tensor.row_major((SIZE, SIZE)).set_base(flat, SIZE * SIZE)
    ops, x, y = build_ops(weight)
    with treat_as_constant([weight]):
        (program,) = backend.compile(ops)
    (increment,) = backend.compile(build_increment_ops(flat))
    backend.recording = True
    generator = np.random.default_rng(0)

    def check_result(weight_values):
        for x_values in generator.normal(size=(2, SIZE, SIZE)):
            backend.write(x, x_values)
            program()
            np.testing.assert_allclose(backend.read(y), x_values @ weight_values**2, rtol=1e-5, atol=1e-5)

    for values in generator.normal(size=(2, SIZE, SIZE)):
        backend.write(weight, values)
        check_result(values)
    increment()
    check_result(values + 1)
    assert [len(durations) for _, durations in backend.get_timings()] == [3, 6, 1]  # setup, matmul, increment
    assert not weight.is_constant


@pytest.mark.parametrize("case", ["constant", "variable", "written", "scalar", "upcast"])
def test_only_functions_of_unchanged_constants_are_hoisted(case):
    weight = Tensor.row_major(
        (SIZE, SIZE), dtype=DType.BFLOAT16 if case == "upcast" else DType.FLOAT32, persistent=True
    )
    weight.is_constant = case != "variable"
    ops, _, _ = build_ops(weight, lambda value: value * (runtime_scalar("step") if case == "scalar" else 2))
    plan = Plan([ops, build_increment_ops(weight)] if case == "written" else [ops], CpuTarget())
    assert plan.setup_inputs == ([weight] if case == "constant" else [])


def test_a_constant_batch_norm_is_the_epilogue_of_its_convolution():
    graph = NetGraph([Convolution(num_output=8, kernel_size=1), BatchNorm(), ReLU()], {"data": (2, 8, 5, 5)})
    trace = Trace(graph, training=False)
    trace.copy_to_persistent(trace.topology.output.tensor)
    with treat_as_constant(parameter.data for parameter in graph.parameters.values()):
        setup, (launch,) = Plan([trace.tape.take_ops()], CpuTarget()).phases
    assert [function.label for step in setup for function in step.functions] == ["batchnorm2"]
    assert "batchnorm2" not in [function.label for function in launch.functions]
