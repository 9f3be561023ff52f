"""Expressions that reduce a value over loop axes."""

from collections.abc import Iterable, Sequence

from leafsolve.ops.expr import Expr, Value, get_reduction_term, to_expr
from leafsolve.ops.index import Axis, Index, collect_axes, count_points, ravel_index


def _get_reduced_axes(indices: Iterable[Index] | Index) -> tuple[Axis, ...]:
    return collect_axes([indices] if isinstance(indices, Index) else indices)


def _build_reduction(op: str, indices: Iterable[Index], *args: Value) -> Expr:
    node = Expr(op, list(map(to_expr, args)), data=_get_reduced_axes(indices))
    return node if node.data else get_reduction_term(node)


def sum_over(indices: Iterable[Index], body: Value, limit: Expr | None = None) -> Expr:
    """Return the sum of `body` over the axes of `indices`. `limit` is an exclusive upper bound for a single axis."""
    return _build_reduction("sum", indices, body, *([] if limit is None else [limit]))


def mean_over(indices: Sequence[Index], body: Value) -> Expr:
    """Return the mean of `body` over the axes of `indices`."""
    return sum_over(indices, body) / count_points(_get_reduced_axes(indices))


def max_over(indices: Iterable[Index], body: Value) -> Expr:
    """Return the maximum of `body` over the axes of `indices`."""
    return _build_reduction("max", indices, body)


def min_over(indices: Iterable[Index], body: Value) -> Expr:
    """Return the minimum of `body` over the axes of `indices`."""
    return _build_reduction("min", indices, body)


def dot_over(indices: Iterable[Index], a: Value, b: Value) -> Expr:
    """Return the sum of `a * b` over the axes of `indices` as a contraction, which runs on the matmul kernels."""
    return _build_reduction("dot", indices, a, b)


def get_term_index(reduction: Expr) -> Expr:
    """Return the row-major index of the current term among the terms of `reduction`."""
    indices = [Index.of(axis) for axis in reduction.data]
    return to_expr(ravel_index(indices, [axis.size for axis in reduction.data]))


def split_masked_dot(value: Expr) -> tuple[Expr, Expr]:
    """Return the mask and the contraction of `where(mask, dot, 0)`. Any other `value` has the mask 1."""
    if value.op == "where" and value.args[1].op == "dot" and value.args[2] is to_expr(0):
        return value.args[0], value.args[1]
    return to_expr(1), value
