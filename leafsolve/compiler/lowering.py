"""Lowers an op for the kernel templates: addresses instead of logical indices, and as few loops as possible."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

from leafsolve.compiler.layout import get_address, lower_load
from leafsolve.ops import Expr, Index, Map, exp, to_expr, where
from leafsolve.ops.expr import REDUCTIONS
from leafsolve.ops.index import Axis, count_points
from leafsolve.ops.rewriting import rewrite_exprs

# A minimax fit of erf(x) / x as a ratio of polynomials in x², up to x = 3.9. Its relative error in float32 is < 5e-7.
ERF_NUMERATOR = (1.12837915, 0.18966897, 0.0526683429, 0.00373843235, 0.000285063105, 2.06644254e-06)
ERF_DENOMINATOR = (1.0, 0.50142253, 0.113819824, 0.0149144497, 0.00115739523, 3.82697517e-05)
# A fit of tanh(x) / x in the same form, up to x = 9.
TANH_NUMERATOR = (1.0, 0.133839806, 0.00349899649, 2.06612694e-05, 1.34198316e-08)
TANH_DENOMINATOR = (1.0, 0.467173021, 0.0258902079, 0.000329103905, 7.80473331e-07)


def lower_op(op: Map) -> Map:
    """Return `op` with lowered loads, approximated functions, and its loops collapsed and sorted in memory order."""
    op = op.transform_exprs(partial(rewrite_exprs, rule=lambda node: _approximate_function(lower_load(node))))
    return _sort_loops(collapse_loops(op))


def collapse_loops(op: Map) -> Map:
    """Merge pairs of loops that every index traverses as one."""
    while pair := _find_collapsible_axes(op):
        outer, inner = pair
        merged = Axis(outer.size * inner.size)
        op = op.transform_exprs(partial(rewrite_exprs, axis_map={outer: Index.of(0), inner: Index.of(merged)}))
        op = replace(op, axes=tuple(merged if axis is inner else axis for axis in op.axes if axis is not outer))
    return op


def _find_collapsible_axes(op: Map) -> tuple[Axis, Axis] | None:
    """Return (outer, inner) such that, in every index, one step of `outer` equals a full pass over `inner`."""
    indices = [index for node in (*op.nodes, *op.targets) for index in node.indices]
    parallel_axes = tuple(axis for axis in op.axes if axis not in op.ordered_axes)
    nests = [parallel_axes, *(node.data for node in op.reductions)]
    for nest in nests:
        for outer, inner in permutations(nest, 2):
            if any((outer in other) != (inner in other) for other in nests):
                continue
            if all(index.get_coefficient(outer) == index.get_coefficient(inner) * inner.size for index in indices):
                return outer, inner
    return None


def _sort_loops(op: Map) -> Map:
    """Sort each loop nest by decreasing stride in the largest access of `op`."""

    def count_elements(access: Expr) -> int:
        return count_points(axis for axis in access.axes if axis not in op.bound_axes)

    address = get_address(max([*op.targets, *op.loads], key=count_elements))

    def sort_axes(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -abs(address.get_coefficient(axis))))

    def sort_reduction_axes(node: Expr) -> Expr:
        return Expr(node.op, node.args, data=sort_axes(node.data)) if node.op in REDUCTIONS else node

    return replace(op.transform_exprs(partial(rewrite_exprs, rule=sort_reduction_axes)), axes=sort_axes(op.axes))


def _approximate_function(node: Expr) -> Expr:
    """Replace a function that OpenCL libraries compute slowly or inaccurately, to about float32 precision."""
    if node.is_uniform:
        return node
    match node.op:
        case "erf":
            return _approximate_sigmoidal(node.args[0], ERF_NUMERATOR, ERF_DENOMINATOR, saturation_point=3.9)
        case "tanh":
            return _approximate_sigmoidal(node.args[0], TANH_NUMERATOR, TANH_DENOMINATOR, saturation_point=9)
        case "expm1":
            return _approximate_expm1(node.args[0])
    return node


def _approximate_sigmoidal(
    x: Expr, numerator: Sequence[float], denominator: Sequence[float], saturation_point: float
) -> Expr:
    """Return an odd rational function that is exactly ±1 past `saturation_point`, so that gradients there are 0."""
    ratio = x * _evaluate_polynomial(x * x, numerator) / _evaluate_polynomial(x * x, denominator)
    return where((abs(x) > saturation_point) | (abs(ratio) > 1), where(x < 0, -1, 1), ratio)


def _approximate_expm1(x: Expr) -> Expr:
    taylor_series = x * _evaluate_polynomial(x, [1 / math.factorial(k) for k in range(1, 8)])
    return where(abs(x) < 0.4, taylor_series, exp(x) - 1)


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Apply Horner's rule to `coefficients`, lowest degree first."""
    return coefficients[0] + x * _evaluate_polynomial(x, coefficients[1:]) if coefficients else to_expr(0)
