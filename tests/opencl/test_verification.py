"""Self-tests of kernel features, and the check of a net's first step, on correct and faulty drivers."""

import re

import numpy as np
import pyopencl as cl
import pytest

import leafsolve
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.plan import Plan
from leafsolve.net.probe import run_layers
from leafsolve.opencl import step_check, verification
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.runner import PlanRunner
from leafsolve.opencl.self_tests import build_self_test
from leafsolve.ops import ReferenceBackend
from tests.compiler.emulation import EmulatedGpuTarget
from tests.helpers import assert_close, assert_same_bits, make_config, sample_normal
from tests.opencl.faulty_driver import patch_source, read_warnings

pytestmark = pytest.mark.usefixtures("new_driver")

TARGET = EmulatedGpuTarget(cores=80, max_group_size=256)
INT16_TARGETS = CpuTarget(int16_extension="avx2"), CpuTarget(int16_extension="avx512_vnni", lanes=16, registers=32)
LAYERS = [{"type": "Linear", "num_output": 32}, {"type": "Softmax"}]
ARRAYS = {"data": sample_normal(16, 64)}


def assert_layers_are_correct():
    actual = run_layers(open_backend(kernels="gpu"), LAYERS, ARRAYS)[0]
    assert_close(actual, run_layers(ReferenceBackend(), LAYERS, ARRAYS)[0], 1e-4)


def train_weights(**sections):
    return leafsolve.train(make_config(**sections), quiet=True).model.weights()


@pytest.mark.parametrize("feature", KernelFeature)
def test_each_self_test_uses_its_feature(feature):
    is_cpu_feature = feature in (KernelFeature.INT16_MATMULS, KernelFeature.MATRIX_VECTOR_PRODUCTS)
    for target in INT16_TARGETS if is_cpu_feature else [TARGET]:
        assert feature in Plan([build_self_test([feature])[0]], target).features


@pytest.mark.thorough
def test_a_correct_driver_passes_and_is_not_tested_again(monkeypatch):
    def find_failures():
        return verification.find_failing_features(
            "correct", TARGET, list(KernelFeature), lambda target: OpenCLBackend(queue, target, verify_kernels=False)
        )

    queue = open_backend().queue
    assert find_failures() == []
    verification._load_results.cache_clear()
    monkeypatch.setattr(verification, "build_self_test", None)
    assert find_failures() == []


@pytest.mark.parametrize("replacement", ["2 * *(global const float4 *)", "*(no such type *)"])
@pytest.mark.thorough
def test_a_failing_feature_is_disabled(replacement, monkeypatch, capsys):
    patch_source(monkeypatch, lambda source: source.replace("*(global const float4 *)", replacement))
    assert_layers_are_correct()
    assert f"fails a test of {KernelFeature.VECTORS}" in read_warnings(capsys)


@pytest.mark.thorough
def test_a_fault_that_surfaces_at_a_read_disables_its_feature(monkeypatch, capsys):
    sources, enqueue_copy = patch_source(monkeypatch, str), cl.enqueue_copy

    def fail_after_tiled_matmuls(queue, destination, source, **options):
        if isinstance(destination, np.ndarray) and sources and "float sums[" in sources[-1]:
            raise cl.RuntimeError("clEnqueueReadBuffer failed: OUT_OF_RESOURCES")
        return enqueue_copy(queue, destination, source, **options)

    monkeypatch.setattr(cl, "enqueue_copy", fail_after_tiled_matmuls)
    assert_layers_are_correct()
    assert f"fails a test of {KernelFeature.TILED_MATMULS}" in read_warnings(capsys)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_wrong_plain_kernels_stop_the_run(kernels, monkeypatch):
    patch_source(monkeypatch, lambda source: source.replace("sqrt(", "cbrt("))
    with pytest.raises(leafsolve.DeviceError, match="even plain kernels wrongly"):
        train_weights(kernels=kernels)


def test_the_build_log_of_plain_kernels_reaches_the_user(monkeypatch):
    patch_source(monkeypatch, lambda source: f"#error an unsupported construct\n{source}")
    with pytest.raises(leafsolve.DeviceError, match=r"could not compile[\s\S]*an unsupported construct"):
        train_weights()


def test_the_first_step_check_has_no_effect_and_is_cached(monkeypatch, capsys):
    checked = train_weights(kernels="gpu")
    monkeypatch.setattr(step_check, "find_safe_fallback", None)
    assert_same_bits(train_weights(kernels="gpu"), checked)
    assert "incorrectly" not in read_warnings(capsys)


@pytest.mark.thorough
def test_a_miscompiled_step_falls_back_although_the_self_tests_pass(monkeypatch, capsys):
    """Only the net's own fused kernels are wrong: they skip every call that follows a barrier."""
    expected = train_weights(kernels="cpu")
    fused_call = re.compile(r"(?<=CLK_GLOBAL_MEM_FENCE\);\n) +stage\d+\(.*")
    patch_source(
        monkeypatch,
        lambda source: (
            fused_call.sub("", source) if "log(" in source and "sqrt(" in source and "uchar" not in source else source
        ),
    )
    for _ in range(2):  # the second run takes the decision from the cache
        assert_close(train_weights(kernels="gpu"), expected, 1e-4)
        assert "computed this net's first step incorrectly" in read_warnings(capsys)


def test_a_step_that_depends_on_stale_memory_falls_back(monkeypatch, capsys):
    """The first plan's results are nearly right, but change with what was in its scratch memory."""
    bind_plan, faulty_plans = PlanRunner.bind_plan, []

    def bind_faulty_plan(runner, plan, symbols, scratch):
        programs = bind_plan(runner, plan, symbols, scratch)
        if faulty_plans or not runner._training_results:
            return programs
        faulty_plans.append(plan)

        def run(series):
            stale = runner.read_buffer_async(scratch[0], np.empty(1, np.uint8))()
            programs[0](series)
            gradients = runner._training_results[1]
            runner.write(gradients, runner.read(gradients) * (1 + 1e-6 * bool(stale[0])))

        return [run]

    monkeypatch.setattr(PlanRunner, "bind_plan", bind_faulty_plan)
    assert_close(train_weights(kernels="gpu"), train_weights(kernels="cpu"), 1e-4)
    assert "computed this net's first step incorrectly" in read_warnings(capsys)
