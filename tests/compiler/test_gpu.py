"""Plans of the GPU target, and its kernels on the available device."""

import random

import numpy as np
import pyopencl as cl
import pytest

from benchmarks.nets import GLOBAL_POOL, MAIN, NORM, conv, linear, pool
from benchmarks.offline import DEFAULT_TARGET, build_step_plan
from leafsolve.compiler.gpu import work_group
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.plan import Plan
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.probe import run_layers
from leafsolve.net.trace import Trace
from leafsolve.opencl.devices import open_backend
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_close, assert_same_bits, sample_normal


@pytest.mark.parametrize(("name", "max_launches"), [("tabular", 8), ("lenet", 16), ("resnet20", 150)])
def test_step_has_few_launches_and_no_atomics(name, max_launches):
    source, kernel_names = build_step_plan(MAIN[name]).generate_source()
    assert len(kernel_names) <= max_launches
    assert "atom" not in source
    assert source.count("kernel void") == source.count("reqd_work_group_size")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough
def test_vectorized_and_fused_kernels_are_correct_and_deterministic(seed):
    choose, layers = random.Random(seed).choice, []
    for kernel_size in (choose([1, 3]), choose([3, 5])):
        convolution = conv(choose([8, 12, 32, 72]), kernel_size, choose([0, kernel_size // 2]), choose([1, 1, 2]))
        layers.append(convolution | {"bias": False})
        layers += choose([[NORM, {"type": "TanH"}], [NORM], [{"type": "LayerNorm"}], [{"type": "Softmax"}]])
    layers += [*choose([[GLOBAL_POOL], [pool("average")], []]), linear(choose([10, 64]))]
    arrays = {"data": sample_normal(choose([6, 16]), choose([3, 16]), 16, 12) + 3}
    target = GpuTarget(cores=choose([1, 8, 80]), max_group_size=256)
    actual, expected = run_with_reference(create_backend(target), layers, arrays)
    assert_close(actual, expected, 2e-3)
    assert_same_bits(run_layers(create_backend(target), layers, arrays)[0], actual)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
@pytest.mark.thorough
def test_kernels_stay_within_opencl_argument_limit(kernels, monkeypatch):
    argument_counts, create_kernel = [], cl.Kernel

    def record_argument_count(*arguments):
        kernel = create_kernel(*arguments)
        argument_counts.append(kernel.num_args)
        return kernel

    monkeypatch.setattr(cl, "Kernel", record_argument_count)
    arrays = {f"x{i}": sample_normal(3, 5, seed=i) for i in range(300)}
    actual = run_layers(open_backend(kernels=kernels), [{"type": "Add", "inputs": list(arrays)}], arrays)[0]
    np.testing.assert_allclose(actual["output"], sum(arrays.values()), atol=1e-4)
    assert max(argument_counts) <= 128


@pytest.mark.parametrize(("batch_size", "is_64_bit"), [(4, False), (50_000, True)])
def test_only_huge_tensors_use_64_bit_indices(batch_size, is_64_bit):
    graph = NetGraph([Layer.from_config(conv(1, 1025, 512))], {"data": (batch_size, 1, 48000)})
    trace = Trace(graph, training=False)
    trace.copy_to_persistent(trace.topology.output.tensor)
    source, _ = Plan([trace.tape.ops], DEFAULT_TARGET).generate_source()
    assert "get_global_id" not in source  # a launch may have over 2³² threads, but not as many work-groups
    assert ("typedef long idx" in source) == is_64_bit


@pytest.mark.thorough
def test_kernels_with_64_bit_indices_match_reference(monkeypatch):
    monkeypatch.setattr(work_group, "MAX_32_BIT_ELEMENTS", 0)
    layers = [conv(16, 3, 1), NORM, pool("max"), linear(5)]
    actual, expected = run_with_reference(create_backend(DEFAULT_TARGET), layers, {"data": sample_normal(4, 8, 6, 6)})
    del expected["d convolution1.bias"]  # batch normalization makes it zero, so it holds only rounding error
    assert_close(actual, expected, 1e-4)


def test_large_buffers_are_zeroed_without_enqueue_fill_buffer(monkeypatch):
    monkeypatch.setattr(cl, "enqueue_fill_buffer", None)
    backend, host_array = create_backend(DEFAULT_TARGET), np.ones(3 * 2**22 + 5, np.uint8)
    (buffer,) = backend.allocate_buffers([len(host_array)])
    cl.enqueue_copy(backend.queue, buffer, host_array)
    backend.fill_buffer(buffer, len(host_array) - 1)
    cl.enqueue_copy(backend.queue, host_array, buffer)
    assert np.flatnonzero(host_array).tolist() == [len(host_array) - 1]


@pytest.mark.parametrize("shape", [(3, 37, 11), (5, 7, 44)])
def test_threads_that_compute_several_vectors_cover_a_ragged_tensor(shape):
    """One compute unit gives each thread a batch of vectors, and neither size is a multiple of the batch."""
    arrays = {name: sample_normal(*shape, seed=seed) for seed, name in enumerate("ab")}
    layers = [{"type": "Add", "inputs": list(arrays)}, {"type": "TanH"}]
    assert_close(*run_with_reference(create_backend(GpuTarget(cores=1, max_group_size=64)), layers, arrays), 1e-5)
