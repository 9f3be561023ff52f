"""Matmul schedules of the GPU target. Tensor cores and asynchronous copies are emulated."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.nets import MAIN, conv, linear
from benchmarks.offline import INTEL_TARGET, NVIDIA_TARGET, build_step_plan
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu import matmul_schedule
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.lowering import lower_op
from leafsolve.compiler.plan import Plan
from leafsolve.ops import Graph, Tensor, axes, dot_over
from leafsolve.ops.graph import allow_rounding
from tests.compiler.emulation import EmulatedGpuTarget
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_close, mark_thorough_except, sample_normal

# Each op gets its own kernel, since PoCL's compile time grows faster than the size of a kernel.
EMULATED_TARGET = EmulatedGpuTarget(
    cores=16, max_group_size=256, registers=255, local_floats=12288, disabled_features=(KernelFeature.FUSION_GROUPS,)
)
PORTABLE_TARGET = GpuTarget(cores=4, max_group_size=256, registers=255)
TOLERANCES = {"float32": 1e-5, "mixed": 2e-3, "bfloat16": 1e-2}
INSTRUCTION_CALLS = {"float32": "COPY_ASYNC(c", "mixed": "= load_tf32(", "bfloat16": "= load_bfloat16("}
LAYER_CASES = {
    "linear": (linear(72), (48, 104)),
    "odd-linear": (linear(67), (45, 101)),
    "padded": (conv(24, 3, 1), (4, 16, 9, 8)),
    "strided": (conv(64, 3, 0, 2), (3, 8, 11, 11)),
    "three-channels": (conv(30, 5, 2), (2, 3, 9, 10)),
}


def build_matmul(left, right):
    """Return the ops of `left @ right`, which allow rounding, and the tensor that receives the result."""
    graph, output = Graph(), Tensor.row_major((len(left), right.shape[1]), persistent=True)
    row, term, column = axes((*left.shape, right.shape[1]))
    value = dot_over([term], Tensor.constant(left)[row, term], Tensor.constant(right)[term, column])
    graph.store([row, column], (output[row, column], value))
    return allow_rounding(graph.ops), output


def multiply(left, right, target):
    backend, (ops, output) = create_backend(target), build_matmul(left, right)
    backend.compile(ops)[0]()
    return backend.read(output)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", mark_thorough_except(list(LAYER_CASES), "linear", "padded", "strided"))
def test_nvidia_kernels_match_reference(case, precision, built_sources):
    layer, shape = LAYER_CASES[case]
    layers, arrays = [layer, {"type": "TanH"}, linear(40)], {"data": sample_normal(*shape)}
    actual, expected = run_with_reference(create_backend(EMULATED_TARGET), layers, arrays, precision)
    assert_close(actual, expected, TOLERANCES[precision])
    assert INSTRUCTION_CALLS[precision] in built_sources[-1]


@pytest.mark.parametrize("seed", mark_thorough_except(range(40), 0, 1, 2, 3))
def test_randomly_chosen_schedules_match_reference(seed, monkeypatch):
    """The estimate prefers few schedules at test sizes, so it is replaced by a random choice among all that fit."""

    def sample_schedule(shape, panels, gpu, single_group, split_counts):
        schedules = matmul_schedule.list_schedules(shape, panels, gpu, single_group)
        return random.Random(seed).sample(schedules, min(len(schedules), 1))

    monkeypatch.setattr(matmul_schedule, "_rank_candidates", sample_schedule)
    precision, target = [*((name, EMULATED_TARGET) for name in TOLERANCES), ("float32", PORTABLE_TARGET)][seed % 4]
    layer, shape = list(LAYER_CASES.values())[seed % len(LAYER_CASES)]
    actual, expected = run_with_reference(create_backend(target), [layer], {"data": sample_normal(*shape)}, precision)
    assert_close(actual, expected, TOLERANCES[precision])


def test_tf32_rounds_to_nearest():
    """Truncation would shrink every product of positive operands by about 7e-4."""
    left, right = np.abs(sample_normal(64, 128)), np.abs(sample_normal(128, 64, seed=1))
    relative_errors = multiply(left, right, EMULATED_TARGET) / (left.astype(float) @ right) - 1
    assert abs(relative_errors.mean()) < 2e-5 < np.abs(relative_errors).max()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_tf32_relative_error_is_below_bound(scale):
    left, right = sample_normal(64, 128) * np.float32(scale), sample_normal(128, 64, seed=1)
    expected = left.astype(float) @ right
    assert 1e-5 < np.linalg.norm(multiply(left, right, EMULATED_TARGET) - expected) / np.linalg.norm(expected) < 1e-3


def test_tf32_propagates_nan_and_infinity():
    left, right = np.ones((64, 128), np.float32), np.ones((128, 64), np.float32)
    left.view(np.uint32)[:4, 5] = 0x7FFFFFFF, 0xFFC00000, 0x7F800000, 0xFF800000
    expected = np.array([np.nan, np.nan, np.inf, -np.inf, *[128] * 60])
    np.testing.assert_array_equal(multiply(left, right, EMULATED_TARGET), np.tile(expected[:, None], 64))


@pytest.mark.parametrize(
    ("target", "precision", "uses_tf32"),
    [
        (NVIDIA_TARGET, "mixed", True),
        (NVIDIA_TARGET, "float32", False),
        (replace(NVIDIA_TARGET, disabled_features=(KernelFeature.TF32_MATMULS,)), "mixed", False),
        (INTEL_TARGET, "mixed", False),
    ],
)
def test_tf32_requires_mixed_precision_and_tensor_cores(target, precision, uses_tf32):
    launches = build_step_plan(MAIN["wide"], target, precision).launches
    matmuls = [function for launch in launches for function in launch.functions if function.tiling]
    assert {KernelFeature.TF32_MATMULS in function.features for function in matmuls} == {uses_tf32}


@pytest.mark.parametrize("target", [EMULATED_TARGET, PORTABLE_TARGET], ids=["tf32", "float32"])
def test_candidate_tilings_differ_in_code_but_not_in_bits(target, built_sources):
    left, right = sample_normal(100, 72), sample_normal(72, 88, seed=1)
    (launch,) = Plan([build_matmul(left, right)[0]], target).launches
    ((key, count),) = launch.tilings.items()
    results = [multiply(left, right, replace(target, tilings=((key, index),))) for index in range(count)]
    assert len(set(built_sources)) == count > 1
    assert len({result.tobytes() for result in results}) == 1


def test_candidate_tilings_keep_the_launches():
    def describe_launches(plan):
        return [(launch.tilings, [function.label for function in launch.functions]) for launch in plan.launches]

    plan = build_step_plan(MAIN["lenet"], NVIDIA_TARGET)
    keys = {key for launch in plan.launches for key in launch.tilings}
    tuned_plan = build_step_plan(MAIN["lenet"], replace(NVIDIA_TARGET, tilings=tuple((key, 1) for key in sorted(keys))))
    assert describe_launches(tuned_plan) == describe_launches(plan)
    assert tuned_plan.generate_source()[0] != plan.generate_source()[0]


def test_tiles_follow_the_devices_registers_and_local_memory():
    (op,), _ = build_matmul(np.zeros((2048, 512)), np.zeros((512, 2048)))
    float32_op = lower_op(replace(op, allows_rounding=False))
    assert matmul_schedule.choose_schedule(float32_op, NVIDIA_TARGET).tile.block == (8, 8)
    assert np.prod(matmul_schedule.choose_schedule(float32_op, INTEL_TARGET).tile.block) <= 32
    (launch,) = Plan([[op]], replace(INTEL_TARGET, local_floats=1024)).launches
    assert KernelFeature.TILED_MATMULS in launch.features
    assert launch.functions[0].local_floats <= 1024
