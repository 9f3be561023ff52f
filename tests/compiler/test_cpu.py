"""Features of the CPU target."""

import os

import pytest

import leafsolve
from benchmarks.nets import conv, linear
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.series import SERIES_PARAMETER
from leafsolve.opencl.devices import open_backend
from leafsolve.training import batched_step
from tests.compiler.emulation import EmulatedCpuTarget
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_close, assert_same_bits, make_config, sample_normal


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([linear(1102), linear(137), linear(21)], (26, 70)),
        ([conv(24, 3, 1, 2), conv(130, 1), conv(18, 2, 0, 2)], (3, 6, 9, 8)),
    ],
)
def test_bfloat16_dot_instruction_matches_reference(layers, shape, built_sources):
    """The instruction is emulated if the processor lacks AVX512-BF16."""
    target_class = CpuTarget if open_backend(kernels="cpu").target.matrix_instructions else EmulatedCpuTarget
    target = target_class(lanes=16, registers=32, matrix_instructions=True)
    actual, expected = run_with_reference(create_backend(target), layers, {"data": sample_normal(*shape)}, "bfloat16")
    assert_close(actual, expected, 1e-2)
    assert target.get_preamble({KernelFeature.MATRIX_INSTRUCTIONS}) in built_sources[-1]


def test_multi_step_launches_match_single_step_launches(built_sources, monkeypatch):
    def get_metrics_without_times(run):
        return [record | {"seconds": 0} for record in run.metrics]

    train = {"max_iter": 300, "log_interval": 47, "val_interval": 70, "checkpoint_interval": 110, "keep": 9}
    solver = {"lr_policy": {"type": "cosine", "warmup": 9}}
    config = make_config(data={"val": 0.2}, solver=solver, train=train, kernels="cpu")
    multi_step = leafsolve.train(config, "multi")
    assert any(SERIES_PARAMETER in source for source in built_sources)
    monkeypatch.setattr(batched_step, "MAX_SERIES_LENGTH", 1)
    single_step = leafsolve.train(config, "single")
    assert_same_bits(multi_step.model.weights(), single_step.model.weights())
    assert get_metrics_without_times(multi_step) == get_metrics_without_times(single_step)
    assert sorted(os.listdir("multi/checkpoints")) == sorted(os.listdir("single/checkpoints"))
