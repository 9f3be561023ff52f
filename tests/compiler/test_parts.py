"""Large plans are split into parts whose sources depend only on their own kernels."""

import numpy as np
import pytest

from leafsolve.compiler import parts
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.serialized_plan import get_serialized_plan, list_launches
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.net.probe import run_layers
from leafsolve.opencl import parallel_build, runner
from tests.compiler.deep_nets import CONVOLUTION, CONVOLUTION_BLOCK, trace_training_step
from tests.compiler.helpers import create_backend


def plan_layers(layers, target):
    phases = [trace_training_step(layers, (16, 8, 8))]
    return get_serialized_plan(phases, SymbolTable(phases), target, optimized=True)


def test_editing_a_layer_changes_only_the_parts_of_its_two_passes(monkeypatch):
    monkeypatch.setattr(parts, "MEAN_PART_BYTES", 8000)
    layers, target = [], CpuTarget()
    for width in (8, 12, 20, 24, 28, 32):
        layers += [{"type": "BatchNorm"}, CONVOLUTION | {"num_output": width, "kernel_size": 2}]
    before, after = (
        {part.source for part in parts.split_plan(plan_layers([first, *layers], target), target, True)[0]}
        for first in (CONVOLUTION | {"kernel_size": size, "pad": size // 2, "stride": 2} for size in (1, 3))
    )
    assert len(after - before) == 2 < len(after & before)


def test_dispatch_kernels_respect_the_argument_limit(monkeypatch):
    monkeypatch.setattr(parts, "MIN_SPLIT_BYTES", 0)
    plan = plan_layers([CONVOLUTION_BLOCK] * 2, CpuTarget())

    def count_arguments(launch):
        return len(launch["buffers"] + launch["offsets"] + launch["scalars"])

    limit = max(map(count_arguments, list_launches(plan)))
    _, entry_points = parts.split_plan(plan, CpuTarget(max_arguments=limit), merges_kernels=True)
    launches = [entry_points[launch["name"]].adapt_launch(launch) for launch in list_launches(plan)]
    assert max(map(count_arguments, launches)) == limit


@pytest.mark.parametrize("target", [CpuTarget(), GpuTarget(max_group_size=64)], ids=["cpu", "gpu"])
def test_parts_compute_the_bits_of_the_whole_program(target, monkeypatch, built_sources):
    target = target.disable_features(list(KernelFeature))  # each op is then a small kernel
    layers = [{"type": "Linear", "num_output": 4}, {"type": "TanH"}] * 2
    arrays = {"data": np.random.default_rng(0).standard_normal((8, 4), np.float32)}
    monkeypatch.setattr(parts, "MIN_SPLIT_BYTES", float("inf"))
    expected = run_layers(create_backend(target), layers, arrays)[0]
    program_count = len(built_sources)
    for name, size in {"MIN_SPLIT_BYTES": 0, "MIN_SHARED_BYTES": 0, "MEAN_PART_BYTES": 3000}.items():
        monkeypatch.setattr(parts, name, size)
    monkeypatch.setattr(parallel_build, "MAX_WORKERS", 0)
    monkeypatch.setattr(runner, "is_pocl_cpu", lambda device: target.name == "cpu")
    np.testing.assert_equal(run_layers(create_backend(target), layers, arrays)[0], expected)
    assert len(built_sources) > 2 * program_count
