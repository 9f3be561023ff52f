"""The `precision` option. TF32 itself is tested in tests/compiler/gpu/test_matmul.py."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import leafsolve
from benchmarks.nets import MAIN, conv, linear, pool
from benchmarks.offline import build_step_plan
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import run_layers
from leafsolve.net.trace import TrainingTrace
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from leafsolve.ops.graph import flatten_loops
from tests.helpers import assert_close, assert_same_bits, make_config, sample_normal


def round_to_bfloat16(array):
    return torch.tensor(array).bfloat16().double().numpy()


def train_weights(run_directory, precision, max_iter=20, **options):
    leafsolve.train(make_config(precision=precision, train={"max_iter": max_iter}), run_directory, **options)
    return load_file(f"{run_directory}/model.safetensors")


def test_bfloat16_rounds_operands_but_not_sums():
    inputs, layers = sample_normal(6, 50), [linear(9) | {"name": "fc"}]
    actual, weights, output_gradient = run_layers(ReferenceBackend(), layers, {"data": inputs}, precision="bfloat16")
    inputs, weight, output_gradient = map(round_to_bfloat16, (inputs, weights["fc.weight"], output_gradient))
    np.testing.assert_array_equal(actual["output"], round_to_bfloat16(inputs @ weight.T + weights["fc.bias"]))
    np.testing.assert_allclose(actual["d fc.weight"], output_gradient.T @ inputs, rtol=1e-9)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_bfloat16_rounds_alike_on_all_targets(kernels):
    def compute_gradient(backend, precision):
        layers = [conv(16, 3, 1), {"type": "TanH"}, pool("average"), linear(7)]
        results = run_layers(backend, layers, {"data": sample_normal(8, 16, 8, 8)}, precision=precision)[0]
        return results["d convolution1.weight"]

    expected = compute_gradient(ReferenceBackend(), "bfloat16")
    kernel_error = np.abs(compute_gradient(open_backend(kernels=kernels), "bfloat16") - expected).mean()
    rounding_error = np.abs(compute_gradient(ReferenceBackend(), "float32") - expected).mean()
    assert kernel_error < 0.1 * rounding_error


def test_bfloat16_nearly_halves_activation_memory():
    def count_scratch_bytes(precision):
        return sum(build_step_plan(MAIN["resnet20"], precision=precision).assign_buffers().sizes)

    assert count_scratch_bytes("bfloat16") < 0.6 * count_scratch_bytes("float32")


def test_bfloat16_run_stays_near_float32_and_saves_float32():
    actual, expected = train_weights("bfloat16", "bfloat16"), train_weights("float32", "float32")
    assert_close(actual, expected, 0.05)
    assert all(array.dtype == np.float32 and np.any(array != expected[name]) for name, array in actual.items())


@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_run_resumes_exactly(precision):
    train_weights("resumed", precision, max_iter=7)
    assert_same_bits(train_weights("resumed", precision, resume=True), train_weights("uninterrupted", precision))


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_only_mixed_allows_rounding_in_all_contractions(precision):
    configs = [{"type": "LSTM", "num_output": 8, "output": "last"}, linear(3), {"type": "SoftmaxCrossEntropy"}]
    graph = NetGraph(list(map(Layer.from_config, configs)), {"data": (4, 5, 6), "label": (4,)}, precision)
    contractions = [op for op in flatten_loops(TrainingTrace(graph).ops) if op.has_contraction]
    assert {op.allows_rounding for op in contractions} == {precision == "mixed"}
