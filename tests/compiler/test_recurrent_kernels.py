"""Recurrent loops inside one GPU kernel, against the float64 reference."""

import random

import numpy as np
import pytest

from benchmarks.nets import CASES, Case, linear, recurrent
from benchmarks.offline import build_step_plan
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.launch import HostLoop
from leafsolve.compiler.plan import Plan
from leafsolve.net.probe import run_layers
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, ReferenceBackend, Tensor, axes, dot_over, tanh
from leafsolve.ops.recurrence import RecurrentState, build_loop
from tests.helpers import assert_close, sample_normal

TARGET = GpuTarget(cores=80, max_group_size=256, registers=255)


def create_backend(target=TARGET):
    return OpenCLBackend(open_backend().queue, target, verify_kernels=False)


def count_host_loops(plan):
    return sum(isinstance(step, HostLoop) for step in plan.phases[0])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["lstm", "odd-gru"])
def test_both_passes_loop_inside_a_kernel(name, precision):
    plan = build_step_plan(CASES[name], TARGET, precision)
    assert count_host_loops(plan) == 0
    assert KernelFeature.RECURRENT_KERNELS in plan.features


def test_a_wide_state_is_left_to_tiled_matmuls():
    case = Case((16, 8), 64, "Adam", [recurrent("LSTM", 512), linear(10)])
    assert count_host_loops(build_step_plan(case, TARGET)) == 2


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough
def test_random_recurrent_layers_match_the_reference(seed, monkeypatch):
    choose = random.Random(seed).choice
    batch_size, length = choose([1, 3, 5]), choose([2, 7])
    layer = {
        "type": ["LSTM", "GRU", "RNN"][seed % 3],
        "num_output": [70, 5, 128, 16, 130, 33][seed],
        "bidirectional": choose([True, False]),
        "output": choose(["last", "sequence"]),
    }
    arrays = {"data": sample_normal(batch_size, 4, length)}
    if seed % 2:
        layer["lengths"] = "lengths"
        arrays["lengths"] = np.random.default_rng(seed).integers(1, length + 1, batch_size)
    precision, tolerance = ("bfloat16", 2e-2) if seed == 3 else ("float32", 1e-4)
    sources, build_program = [], OpenCLBackend.build_program
    monkeypatch.setattr(
        OpenCLBackend, "build_program", lambda self, source: sources.append(source) or build_program(self, source)
    )
    actual = run_layers(create_backend(), [layer], arrays, precision=precision)[0]
    assert_close(actual, run_layers(ReferenceBackend(), [layer], arrays, precision=precision)[0], tolerance)
    assert "idx step0 = " in "".join(sources)


@pytest.mark.parametrize("shift", [0, 1])
def test_nested_products_and_states_that_cross_features(shift):
    """With a shift, a feature reads its neighbour's state, so the loop must stay on the host."""
    x, u, w = (
        Tensor.constant(sample_normal(*shape, seed=seed)) for seed, shape in enumerate([(2, 9, 5), (9, 9), (9, 9)])
    )
    previous, hidden, state = (Tensor(x.shape, order=(2, 0, 1)) for _ in range(3))
    n, o, t, c = axes((*x.shape, 9))
    body, graph = Graph(), Graph()
    body.store([n, o, t], (hidden[n, o, t], tanh(dot_over([c], previous[n, c, t], u[o, c]) + x[n, o, t])))
    mixed = dot_over([c], hidden[n, c, t], w[o, c]) + previous.at(n, o + shift, t)
    body.store([n, o, t], (state[n, o, t], tanh(mixed / 4)))
    graph.ops += build_loop(body.ops, [RecurrentState(previous, state)], reverse=True, label="")
    graph.fill(output := state.create_like(persistent=True), state.at)
    backends = create_backend(), ReferenceBackend()
    for backend in backends:
        backend.compile(graph.ops)[0]()
    np.testing.assert_allclose(*(backend.read(output) for backend in backends), atol=1e-5)
    assert count_host_loops(Plan([graph.ops], TARGET)) == shift
