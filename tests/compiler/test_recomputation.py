import math

import numpy as np
import pytest

import leafsolve
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.compiler.recomputation import (
    _collect_outputs,
    _list_tensors,
    assign_buffers,
    choose_scratch_limit,
    schedule_once,
    schedule_recomputation,
)
from leafsolve.net.trace import TrainingTrace
from leafsolve.opencl.devices import open_backend
from leafsolve.solvers import SGD
from leafsolve.solvers.update_fusion import fuse_update
from leafsolve.tools.dry_run import NullBackend
from tests.helpers import assert_same_bits, sample_normal

HEAD = [{"type": "Linear", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}]
CONVOLUTION = {"type": "Convolution", "num_output": 8, "kernel_size": 3, "pad": 1}
HIDDEN = [{"type": "Linear", "num_output": 600}, {"type": "TanH"}, {"type": "Dropout"}]
NETS = {
    "blocks": ({"type": "Transformer", "num_heads": 2, "dropout": 0.1, "causal": True, "repeat": 6}, (1, 16, 200)),
    "norms": ({"type": "Residual", "layers": [CONVOLUTION, "BatchNorm", "SiLU"], "repeat": 6}, (32, 8, 16, 16)),
    "dense": ({"type": "Sequential", "layers": HIDDEN, "repeat": 8}, (512, 600)),
}


def evaluate_symbolically(schedule):
    """Return a hash of the computation that each persistent tensor receives, through the assigned buffers."""
    slots, memory = assign_buffers(schedule).slots, {}
    for scheduled in (scheduled for steps in schedule for scheduled in steps):
        tensors = _list_tensors(scheduled.step)
        owners = {x: x if x.persistent else scheduled.get_buffer_owner(x.root) for x in tensors}
        contents = [memory.get(slots.get(owner, owner), (None, None)) for owner in owners.values()]
        values = [
            value if stored is owner else None for (stored, value), owner in zip(contents, owners.values(), strict=True)
        ]
        for y in _collect_outputs(scheduled.step) & owners.keys():
            memory[slots.get(owners[y], owners[y])] = owners[y], hash((scheduled.step, y, *values))
    return {key: value for key, value in memory.items() if not isinstance(key, int)}


@pytest.mark.parametrize(
    ("name", "target", "is_fused"),
    [("blocks", CpuTarget, False), ("norms", GpuTarget, False), ("dense", CpuTarget, True)],
)
def test_repeated_steps_read_the_same_values_in_less_memory(name, target, is_fused):
    layer, shape = NETS[name]
    net = leafsolve.Net([layer, *HEAD], {"data": shape, "label": shape[:1]}, backend=NullBackend())
    trace, solver = TrainingTrace(net.graph), SGD()
    solver.init(net)
    phases = (
        [fuse_update(trace.ops, solver.static_ops, net.table)] if is_fused else [trace.forward_ops, trace.backward_ops]
    )
    plan = Plan(phases, target(cores=4))
    plain, recomputing = schedule_once(plan.phases), schedule_recomputation(plan.phases, bool(plan.setup_inputs))
    assert evaluate_symbolically(recomputing) == evaluate_symbolically(plain)
    assert sum(assign_buffers(recomputing).sizes) < 0.8 * sum(assign_buffers(plain).sizes)


def test_gradients_keep_their_bits_with_dropout():
    def compute_gradients(recompute):
        backend = open_backend(recompute=recompute)
        layer, shape = NETS["dense"]
        net = leafsolve.Net([layer, *HEAD], {"data": shape, "label": shape[:1]}, backend=backend)
        net.forward(sample_normal(*shape), np.ones(shape[0]))
        net.backward()
        return {array.name: array.numpy() for array in net.learnable_weights_gradients()}, backend.allocated_bytes

    (expected, plain_bytes), (actual, recomputing_bytes) = map(compute_gradients, (False, True))
    assert_same_bits(actual, expected)
    assert recomputing_bytes < plain_bytes


@pytest.mark.parametrize(
    ("recompute", "host_bytes", "expected"),
    [("auto", math.inf, 6e9), ("auto", 6e9, 2e9), (True, 6e9, 0), (False, 6e9, math.inf)],
)
def test_scratch_limit(recompute, host_bytes, expected):
    assert choose_scratch_limit(recompute, 9e9, host_bytes) == pytest.approx(expected)
