from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

from leafsolve import Net
from leafsolve.base.errors import DeviceMemoryError
from leafsolve.compiler import serialized_plan
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.fusion import fuse_epilogues
from leafsolve.compiler.plan import Plan, estimate_buffer_sizes
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import run_layers
from leafsolve.net.trace import TrainingTrace
from leafsolve.opencl import devices
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.self_tests import build_self_test
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import Adam
from tests.helpers import MLP, assert_close, make_samples


def build_training_trace(layers, **inputs):
    return TrainingTrace(NetGraph([Layer.from_config(layer) for layer in layers], inputs))


def list_contractions(ops):
    return [op for op in fuse_epilogues([ops])[0] if any(node.op == "dot" for node in op.reductions)]


def test_bias_and_activation_join_their_contraction():
    ops = fuse_epilogues([build_training_trace(MLP, data=(5, 7), label=(5,)).ops])[0]
    assert [op.label for op in ops if any(node.op == "tanh" for node in op.nodes)] == ["hidden"]


def test_gradients_that_nothing_needs_are_skipped():
    assert len(list_contractions(build_training_trace(MLP, data=(5, 7), label=(5,)).ops)) == 2 + 3
    assert (
        len(list_contractions(build_training_trace([MLP[0] | {"lr_mult": 0}, *MLP[1:]], data=(5, 7), label=(5,)).ops))
        == 2 + 1
    )


def test_buffers_are_reused():
    def measure_scratch_bytes(depth):
        layers = [{"type": "Linear", "num_output": 8, "lr_mult": 0}] * depth + MLP
        return sum(
            size
            for size in estimate_buffer_sizes(
                build_training_trace([dict(layer) for layer in layers], data=(4096, 8), label=(4096,)).ops
            )
            if size > 1e5
        )

    assert measure_scratch_bytes(30) == measure_scratch_bytes(3)


def test_a_step_neither_allocates_nor_compiles(monkeypatch):
    net, solver, batch = Net(MLP, {"data": (5, 7), "label": (5,)}), Adam(), make_samples(5)
    solver.init(net)
    losses = []
    for i in range(20):
        losses.append(net.forward(**batch))
        net.backward()
        solver.compute_update(net, i)
        for name in ("Buffer", "Program", "Kernel"):
            monkeypatch.setattr(cl, name, None)
    assert np.all(np.diff([float(loss) for loss in losses]) < 0)


def test_a_net_too_large_is_rejected_before_any_allocation(monkeypatch):
    devices.open_backend()
    monkeypatch.setattr(cl, "Buffer", None)
    with pytest.raises(DeviceMemoryError, match=r"needs [\d,.]+ GiB .* for its weights.* a smaller net"):
        Net([{"type": "Linear", "num_output": 10**7}], {"data": (4, 10**6)})


def test_names_never_reach_the_source():
    from leafsolve.tools.timing import generate_step_source
    from leafsolve.training.job import Job
    from tests.helpers import make_config

    source = generate_step_source(Job(make_config(net=[MLP[0] | {"name": "*/ #error odd"}, *MLP[1:]])))
    assert "kernel void" in source and "odd" not in source.replace(".odd", "")


def test_cached_plans_are_reused_only_for_the_same_ops(monkeypatch):
    def compute_loss(ratio=0.5, name="drop", rows=5):
        net = Net([{"type": "Dropout", "ratio": ratio, "name": name}, *MLP], {"data": (rows, 7), "label": (rows,)})
        return float(net.forward(**make_samples(rows)))

    monkeypatch.setattr(serialized_plan, "MIN_CACHED_SECONDS", 0)
    first = compute_loss()
    assert len({first, compute_loss(ratio=0.4), compute_loss(name="other"), compute_loss(rows=6)}) == 4
    with monkeypatch.context() as patch:
        patch.setattr(serialized_plan, "Plan", None)
        assert compute_loss() == first
    for path in Path("cache/plans").iterdir():
        path.write_text("{damaged")
    assert compute_loss() == first


def test_kernels_that_allow_only_tiny_groups_are_planned_again(monkeypatch):
    layers, arrays = [{"type": "LayerNorm"}, MLP[0]], {"data": np.random.default_rng(0).standard_normal((40, 300))}
    monkeypatch.setattr(OpenCLBackend, "_get_max_group_size", lambda *_: 1)
    backend = devices.open_backend(kernels="gpu")
    assert_close(run_layers(backend, layers, arrays)[0], run_layers(ReferenceBackend(), layers, arrays)[0], 1e-4)
    assert backend.target.max_group_size < 16


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_the_compiler_finds_nothing_to_warn_of(kernels):
    """PoCL 7.2 would count its warnings on stderr, despite -w."""
    backend = devices.open_backend(kernels=kernels)
    program = backend.build_program(Plan([build_self_test(KernelFeature)[0]], backend.target).generate_source()[0])
    assert "warning" not in program.get_build_info(backend.queue.device, cl.program_build_info.LOG)


def test_long_reductions_in_fusion_groups_compile_without_warnings():
    layers = [{"type": "GroupNorm", "group": 1}, {"type": "SiLU"}, {"type": "SoftmaxCrossEntropy"}]
    backend = devices.open_backend(kernels="gpu")
    plan = Plan([build_training_trace(layers, data=(7, 19, 21, 18), label=(7, 21, 18)).ops], backend.target)
    program = backend.build_program(plan.generate_source()[0])
    assert "warning" not in program.get_build_info(backend.queue.device, cl.program_build_info.LOG)
