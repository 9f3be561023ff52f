"""Block-scaled int16 matmuls, which `precision: mixed` selects on x86."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import leafsolve
from benchmarks.nets import CASES, Case, conv, dense, linear, recurrent, transformer
from benchmarks.offline import build_step_plan
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.plan import Plan
from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.self_tests import build_self_test
from leafsolve.ops import Graph, Tensor, axes, dot_over
from leafsolve.ops.graph import allow_rounding
from tests.compiler.helpers import create_backend, run_with_reference
from tests.helpers import assert_same_bits, make_config, sample_normal

AVX2_TARGET = CpuTarget(int16_extension="avx2")
ROWS, DEPTH, COLUMNS = 203, 403, 277  # two blocks, an odd term, partial strips and an overlapping panel
A, B = sample_normal(ROWS, DEPTH), sample_normal(DEPTH, COLUMNS, seed=1)


def get_device_target(**properties):
    target = open_backend(kernels="cpu").target
    if not target.int16_extension:
        pytest.skip("this processor has no fast int16 multiplication")
    return replace(target, **properties)


def build_matmul(rows=ROWS, depth=DEPTH, columns=COLUMNS, epilogue=lambda total: total):
    """Return the ops of c = epilogue(a @ b), and the three tensors."""
    shapes = (rows, depth), (depth, columns), (rows, columns)
    a, b, c = (Tensor.row_major(shape, persistent=True) for shape in shapes)
    i, j, k = axes((rows, columns, depth))
    graph = Graph()
    graph.store([i, j], (c[i, j], epilogue(dot_over([k], a[i, k], b[k, j]))))
    return allow_rounding(graph.ops), a, b, c


@cache
def compile_matmul(cores):
    ops, *tensors = build_matmul()
    backend = create_backend(get_device_target(cores=cores))
    assert KernelFeature.INT16_MATMULS in Plan([ops], backend.target).features
    return backend, backend.compile(ops)[0], tensors


def multiply_matrices(a, b, cores=2):
    backend, program, (a_tensor, b_tensor, c_tensor) = compile_matmul(cores)
    backend.write(a_tensor, a)
    backend.write(b_tensor, b)
    program()
    return backend.read(c_tensor)


def measure_error(actual, expected, axis=None):
    """Return the largest relative L2 error along `axis`."""
    return np.max(np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis))


def list_int16_functions(plan):
    functions = (function for launch in plan.launches for function in launch.functions)
    return [function for function in functions if KernelFeature.INT16_MATMULS in function.features]


def test_rows_and_columns_of_any_magnitude_are_accurate():
    a = A * np.logspace(-30, 30, ROWS, dtype=np.float32)[:, None]
    assert measure_error(multiply_matrices(a, B), a.astype(float) @ B, axis=1) < 1e-3
    b = B * np.logspace(-30, 30, COLUMNS, dtype=np.float32)
    assert measure_error(multiply_matrices(A, b), A.astype(float) @ b, axis=0) < 1e-3


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e-30, 1e30), (1e30, 1e-30), (1e-15, 1e-15), (1e17, 1e17)])
def test_extreme_operands_neither_overflow_nor_underflow(a_scale, b_scale):
    a, b = A * a_scale, B * b_scale
    assert measure_error(multiply_matrices(a, b), a.astype(float) @ b) < 1e-3


@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e20])
def test_rows_with_outliers_are_accurate(outlier):
    a = A.copy()
    a[np.arange(ROWS), np.random.default_rng(0).integers(DEPTH, size=ROWS)] = outlier
    assert measure_error(multiply_matrices(a, B), a.astype(float) @ B, axis=1) < 1e-3


@pytest.mark.parametrize("row", [np.ones(DEPTH), np.eye(DEPTH)[7], np.eye(DEPTH)[:2].sum(0), A[0]])
@pytest.mark.parametrize("sign", [1, -1])
def test_parallel_rows_do_not_overflow_the_accumulators(row, sign):
    a, b = np.tile(row, (ROWS, 1)), np.tile(sign * row, (COLUMNS, 1)).T
    np.testing.assert_allclose(multiply_matrices(a, b), a @ b, rtol=1e-3)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, -np.inf])
def test_zeros_and_non_finite_values_reach_only_their_row_and_column(value):
    a, b = A.copy(), B.copy()
    terms = slice(None) if value == 0 else DEPTH - 1
    a[ROWS - 1, terms] = b[terms, 9] = value
    is_affected = np.zeros((ROWS, COLUMNS), bool)
    is_affected[ROWS - 1] = is_affected[:, 9] = True
    actual = multiply_matrices(a, b)
    np.testing.assert_array_equal(actual == 0 if value == 0 else ~np.isfinite(actual), is_affected)
    np.testing.assert_array_equal(actual[~is_affected], multiply_matrices(A, B)[~is_affected])


def test_epilogue_may_depend_only_on_the_sum():
    ops, a, b, c = build_matmul(epilogue=lambda total: abs(total) / 4)
    backend = create_backend(get_device_target())
    backend.write(a, A)
    backend.write(b, B)
    backend.compile(ops)[0]()
    assert 1e-5 < measure_error(backend.read(c), abs(A.astype(float) @ B) / 4) < 1e-3


def test_bits_do_not_depend_on_the_core_count():
    np.testing.assert_array_equal(multiply_matrices(A, B, cores=16), multiply_matrices(A, B))


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([linear(150) | {"flatten": False}], (4, 141, 77)),
        pytest.param([linear(301)], (133, 517), marks=pytest.mark.thorough),
        pytest.param([conv(136, 1), conv(150, 1, 0, 2)], (4, 130, 21, 19), marks=pytest.mark.thorough),
        pytest.param([recurrent("LSTM", 100, output="sequence")], (60, 70, 5), marks=pytest.mark.thorough),
        pytest.param([recurrent("GRU", 200)], (33, 70, 4), marks=pytest.mark.thorough),
        pytest.param([{"type": "Attention", "num_heads": 2}], (4, 136, 150), marks=pytest.mark.thorough),
    ],
)
def test_all_passes_match_reference(layers, shape, built_sources):
    backend = create_backend(get_device_target())
    actual, expected = run_with_reference(backend, layers, {"data": sample_normal(*shape)}, "mixed")
    assert any("add_int16_pairs(v" in source for source in built_sources)
    for name, expected_array in expected.items():
        assert measure_error(actual[name], expected_array) < 1e-3, name


@pytest.mark.thorough
def test_run_resumes_exactly(built_sources):
    def train_weights(run_directory, max_iter, **options):
        data = {"train": Case((300,), 128, "Adam", dense(3)).data(512), "batch_size": 128}
        net = [*dense(300, 3), {"type": "SoftmaxCrossEntropy"}]
        config = make_config(data=data, net=net, train={"max_iter": max_iter}, precision="mixed", kernels="cpu")
        return leafsolve.train(config, run_directory, **options).model.weights()

    get_device_target()
    train_weights("resumed", 3)
    assert any("add_int16_pairs(v" in source for source in built_sources)
    assert_same_bits(train_weights("resumed", 7, resume=True), train_weights("uninterrupted", 7))


@pytest.mark.parametrize(
    ("name", "target", "precision", "is_selected"),
    [
        ("mlp", AVX2_TARGET, "mixed", True),
        ("depthwise", AVX2_TARGET, "mixed", True),
        ("mlp", AVX2_TARGET, "float32", False),
        ("mlp", CpuTarget(), "mixed", False),
        ("mlp", AVX2_TARGET.disable_features([KernelFeature.INT16_MATMULS]), "mixed", False),
        ("tabular", AVX2_TARGET, "mixed", False),
    ],
)
def test_selection_requires_mixed_precision_an_extension_and_a_gain(name, target, precision, is_selected):
    assert bool(list_int16_functions(build_step_plan(CASES[name], target, precision))) == is_selected


def test_quantized_operand_is_reused_until_its_source_changes():
    def count_quantizations(ops):
        return sum(not function.flops for function in list_int16_functions(Plan([ops], AVX2_TARGET)))

    (matmul,), a, _, _ = build_matmul()
    update = Graph()
    update.fill(a, lambda i, j: a[i, j] * 2)
    assert count_quantizations([matmul, matmul]) == 2
    assert count_quantizations([matmul, *update.ops, matmul]) == 3


def test_frozen_operand_is_quantized_in_the_setup_phase():
    ops, _, b, _ = build_matmul()
    b.is_constant = True
    assert Plan([ops], AVX2_TARGET).setup_inputs == [b]


def test_setup_phase_does_not_keep_a_copy_of_a_large_frozen_model():
    ops, _, b, _ = build_matmul(depth=2**13, columns=2**14)
    b.is_constant = True
    plan = Plan([ops], AVX2_TARGET)
    assert list_int16_functions(plan)
    assert not plan.setup_inputs


@pytest.mark.parametrize(
    "case",
    [
        Case((16, 8), 64, "SGD", [recurrent("LSTM", 128), linear(10)]),
        Case((64,), 12, "SGD", [*transformer(65, 128, 4, 1, True), linear(65) | {"flatten": False}]),
    ],
)
def test_fusion_groups_do_not_quantize_weights(case):
    launches = build_step_plan(case, AVX2_TARGET, "mixed").launches
    groups = [sequence for launch in launches for sequence in launch.sequences if sequence.slice_count]
    functions = [function for group in groups for function in group.functions if "quantize_strip" in function.code]
    assert functions
    assert not any(tensor.persistent for function in functions for tensor in function.tensors)


@pytest.mark.thorough
def test_vnni_kernels_compile_on_any_x86():
    target = get_device_target(lanes=8, registers=16, int16_extension="avx_vnni")
    source, _ = Plan([build_self_test([KernelFeature.INT16_MATMULS])[0]], target).generate_source()
    assert "vpdpwssd" in source
    assert create_backend(target).build_program(source).binaries[0]
