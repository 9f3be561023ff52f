"""Traced expressions compute what NumPy computes, and have correct derivatives."""

import math

import numpy as np
import pytest

from leafsolve import check_layer
from leafsolve.layers import Elementwise
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, ReferenceBackend, Tensor, erf, runtime_scalar
from leafsolve.ops.expr import COMPOSITES, PRIMITIVES

A, B = np.random.default_rng(0).uniform(0.1, 1.4, (2, 3, 37)).astype(np.float32)


def make_formula(name):
    """Return a function of two values that calls the NumPy function `name`."""
    if name == "clip":
        return lambda a, b: np.clip(a, 0.5, b)
    if name == "where":
        return lambda a, b: np.where(a > b, a * b, -b)
    function = getattr(np, name)
    if name in ("arcsin", "arccos", "arctanh", "arccosh"):  # shift the operand into the domain
        return lambda a, b: function(a + 1 if name == "arccosh" else a - 0.75) * b
    return function if getattr(function, "nin", 1) == 2 else lambda a, b: function(a) * b


FORMULAS = {name: make_formula(name) for name in PRIMITIVES | COMPOSITES if hasattr(np, name)} | {
    "small powers": lambda a, b: a**3 + a**-2 + b**0.75 + 2**a,
    "logic": lambda a, b: ((a > 1) & (b < 1) | ~(a >= 0.5)) * a,
}


def evaluate_formulas(backend, formulas, *arrays, **scalars):
    """Apply each of `formulas` elementwise to `arrays` on `backend`, and return the results."""
    graph = Graph()
    inputs = [Tensor.constant(array) for array in arrays]
    outputs = [Tensor.row_major(inputs[0].shape, persistent=True) for _ in formulas]
    for formula, output in zip(formulas, outputs, strict=True):
        graph.fill(output, lambda *indices, formula=formula: formula(*(x[indices] for x in inputs)))
    backend.compile(graph.ops)[0](**scalars)
    return list(map(backend.read, outputs))


@pytest.mark.parametrize("create_backend", [ReferenceBackend, open_backend])
def test_formulas_match_numpy(create_backend):
    results = evaluate_formulas(create_backend(), FORMULAS.values(), A, B)
    for (name, formula), actual in zip(FORMULAS.items(), results, strict=True):
        np.testing.assert_allclose(actual, formula(A, B), rtol=2e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", FORMULAS)
def test_derivatives_match_finite_differences(name):
    class Formula(Elementwise):
        def formula(self, a, b):
            return FORMULAS[name](a, b)

    assert check_layer(Formula(), A, B) < 1e-4


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_floor_division_and_remainder_equal_numpy_exactly(kernels):
    values = np.float32([0, 0.1, 0.3, 1, 2.5, 7, 40, 41, 42, 82, 41 * 9973])
    a, b = np.meshgrid(*[np.concatenate([values, -values])] * 2)
    formulas = [np.floor_divide, np.remainder, lambda a, b: a // 41, lambda a, b: a % -41, lambda a, b: 82 % b]
    results = evaluate_formulas(open_backend(kernels=kernels), formulas, a, b)
    for formula, actual in zip(formulas, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(actual, formula(a, b))


@pytest.mark.parametrize("relative_error", [-3e-7, 3e-7])
def test_floor_division_tolerates_an_inexact_division(relative_error, monkeypatch):
    """OpenCL allows a division an error of 2.5 ulp."""
    monkeypatch.setitem(PRIMITIVES, "divide", lambda a, b: a / b * (1 + relative_error))
    x = np.float32([-82, -41, 40, 41, 42, 82])
    quotient, remainder = evaluate_formulas(ReferenceBackend(), [lambda x: x // 41, lambda x: x % 41], x)
    np.testing.assert_array_equal(quotient, x // 41)
    np.testing.assert_array_equal(remainder, x % 41)


def test_maximum_and_minimum_propagate_nan():
    (actual,) = evaluate_formulas(open_backend(), [lambda x: np.minimum(5, np.maximum(x, 0))], [math.nan, 1.0])
    np.testing.assert_array_equal(actual, [math.nan, 1])


def test_runtime_scalars_are_combined_in_float64():
    (actual,) = evaluate_formulas(open_backend(), [lambda x: 1 - (1 - 1e-10) ** runtime_scalar("t")], [0.0], t=3)
    assert actual[0] == pytest.approx(3e-10, rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "message"),
    [(bool, "np.where"), (math.exp, "np.exp"), (np.cumsum, "cannot be traced"), (lambda x: x * A, "single values")],
)
def test_untraceable_operations_name_an_alternative(formula, message):
    with pytest.raises(TypeError, match=message):
        formula(runtime_scalar("x"))


def test_inlined_math_functions_are_accurate_for_small_and_large_arguments():
    x = np.float32(np.outer([-1, 1], np.geomspace(1e-20, 30, 2000))).ravel()
    results = evaluate_formulas(open_backend(), [erf, np.expm1, np.exp, np.tanh], x)
    for actual, reference in zip(results, (math.erf, math.expm1, math.exp, math.tanh), strict=True):
        np.testing.assert_allclose(actual, list(map(reference, x)), rtol=1e-6)
