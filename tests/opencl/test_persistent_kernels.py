"""Persistent kernels compute the bits of separate launches, never hang, and report a timeout."""

import numpy as np
import pytest

import leafsolve
from leafsolve.compiler.gpu import persistent
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.serialized_plan import get_serialized_plan, list_launches
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.opencl import verification
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.self_tests import build_grid_barrier_test
from leafsolve.ops import Graph, ReferenceBackend, Tensor, axes
from leafsolve.ops.recurrence import RecurrentState, build_loop
from tests.helpers import assert_same_bits, make_config, sample_normal
from tests.opencl.faulty_driver import patch_source, read_warnings

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("new_driver")]


def merge_ops(ops, cores=2, max_arguments=128):
    target, symbols = GpuTarget(cores=cores, max_group_size=128), SymbolTable([ops])
    plan = get_serialized_plan([ops], symbols, target, optimized=False)
    return target, symbols, persistent.merge_launches(plan, target, max_arguments)


def run_merged(ops, output, step_count=1, **options):
    target, symbols, plan = merge_ops(ops, **options)
    backend = OpenCLBackend(open_backend().queue, target, verify_kernels=False)
    (program,) = backend.bind_plan(plan, symbols, backend.allocate_scratch(plan, symbols))
    program([{}] * step_count)
    return backend.read(output), list_launches(plan)


def run_reference(ops, output, step_count=1):
    backend = ReferenceBackend()
    backend.compile_series(ops)([{}] * step_count)
    return backend.read(output)


def train_weights(launch_mode, out=None, resume=False, max_iter=40):
    config = make_config(kernels="gpu", launch_mode=launch_mode, train={"max_iter": max_iter})
    return leafsolve.train(config, out, resume=resume, quiet=True).model.weights()


@pytest.mark.parametrize("cores", [1, 2, 100])
def test_any_number_of_resident_groups_gives_the_exact_result(cores):
    """The device runs few work-groups at once, so with 100 compute units most of them start too late to join."""
    ops, (output,) = build_grid_barrier_test(500 * cores)
    actual, launches = run_merged(ops, output, step_count=3, cores=cores)
    np.testing.assert_array_equal(actual, run_reference(ops, output))
    assert len(launches) == 1


def test_concurrent_work_groups_give_the_exact_result(monkeypatch):
    """The last work-group to exit records how many were resident, in an unused word of the grid state."""
    patch_source(monkeypatch, lambda source: source.replace("*JOINED = 0,", "grid[100] = *RESIDENT, *JOINED = 0,"))
    backend = open_backend(kernels="gpu")
    cores = backend.target.cores
    ops, (output,) = build_grid_barrier_test(128 * cores)
    _, symbols, plan = merge_ops(ops, cores)
    (program,) = backend.bind_plan(plan, symbols, backend.allocate_scratch(plan, symbols))
    expected, resident_counts = run_reference(ops, output), set()
    for _ in range(50):
        program([{}])
        np.testing.assert_array_equal(backend.read(output), expected)
        resident_counts.add(backend.read_buffer_async(backend.get_grid_state(), np.empty(101, np.uint32))()[100])
    assert max(resident_counts) >= min(cores, 2)


def test_miscounted_arrivals_are_reported_instead_of_a_result(monkeypatch):
    ops, (output,) = build_grid_barrier_test(100)
    patch_source(monkeypatch, lambda source: source.replace("INCREMENT_RELEASE(ARRIVED);", "atomic_add(ARRIVED, 128);"))
    with pytest.raises(leafsolve.DeviceError, match="failed to synchronize"):
        run_merged(ops, output)


def test_a_series_and_a_host_loop_run_inside_one_kernel():
    x = Tensor.constant(sample_normal(3, 300, 4))
    total = x.create_like(persistent=True)
    previous, state = x.create_like(), x.create_like()
    n, c, t = axes(x.shape)
    body, graph = Graph(), Graph()
    body.store([n, c, t], (state[n, c, t], previous[n, 299 - c, t] / 2 + x[n, c, t]))
    graph.ops += build_loop(body.ops, [RecurrentState(previous, state)], reverse=True, label="")
    graph.store([n, c, t], (total[n, c, t], total[n, c, t] + state[n, c, t]))
    actual, (launch,) = run_merged(graph.ops, total, step_count=20, cores=4)
    np.testing.assert_allclose(actual, run_reference(graph.ops, total, step_count=20), atol=1e-4)
    assert launch["series_length"] > 1


def test_a_kernel_is_limited_in_work_and_large_launches_stay_separate(monkeypatch):
    ops, (output,) = build_grid_barrier_test(100)
    monkeypatch.setattr(persistent, "MAX_KERNEL_WORK", 5 * persistent.BARRIER_WORK)
    actual, launches = run_merged(ops, output)
    np.testing.assert_array_equal(actual, run_reference(ops, output))
    assert [len(launch["functions"]) for launch in launches] == [4, 4, 4, 1]
    large_plan = merge_ops(build_grid_barrier_test(10**5)[0])[2]
    assert all(name.startswith("kernel") for name in large_plan["kernels"])


def lose_arrivals(source):
    """Simulate work-groups that stall: no arrival at a barrier is ever seen."""
    return source.replace("INCREMENT_RELEASE(ARRIVED);", "").replace("20000000000ul", "1000")


def test_a_wait_that_times_out_is_reported_instead_of_a_result(monkeypatch):
    ops, (output,) = build_grid_barrier_test(100)
    patch_source(monkeypatch, lose_arrivals)
    with pytest.raises(leafsolve.DeviceError, match=r"timed out.*launch_mode: separate"):
        run_merged(ops, output)


def test_training_has_the_same_bits_in_both_modes_and_resumes_across_them(monkeypatch, capsys):
    expected = train_weights("separate")
    sources = patch_source(monkeypatch, str)
    assert_same_bits(train_weights("persistent"), expected)
    assert "join_grid" in sources[-1]
    train_weights("persistent", "run", max_iter=17)
    assert_same_bits(train_weights("separate", "run", resume=True), expected)
    assert "persistent" not in read_warnings(capsys)


def test_recurrent_net_has_the_same_bits_in_both_modes(monkeypatch):
    samples = {"data": sample_normal(16, 8, 24), "label": np.arange(16) % 2}
    layers = [{"type": "GRU", "num_output": 16}, {"type": "Linear", "num_output": 2}, {"type": "SoftmaxCrossEntropy"}]
    config = make_config(kernels="gpu", data={"train": samples, "batch_size": 8}, net=layers, train={"max_iter": 4})
    expected = leafsolve.train(config | {"launch_mode": "separate"}, quiet=True).model.weights()
    sources = patch_source(monkeypatch, str)
    assert_same_bits(leafsolve.train(config | {"launch_mode": "persistent"}, quiet=True).model.weights(), expected)
    assert "join_grid" in sources[-1]


def test_a_driver_that_fails_the_self_test_keeps_separate_launches(monkeypatch, capsys):
    expected = train_weights("separate")
    patch_source(monkeypatch, lose_arrivals)
    assert_same_bits(train_weights("persistent"), expected)
    assert f"fails a test of {verification.PERSISTENT_KERNELS}" in read_warnings(capsys)


def test_launch_mode_is_rejected_for_the_cpu_kernels():
    with pytest.raises(leafsolve.InputError, match="launch_mode: persistent applies to the GPU kernels only"):
        leafsolve.train(make_config(kernels="cpu", launch_mode="persistent"))
