"""Sums of products, as MatMul, so that no array has all the axes of both operands."""

from collections.abc import Iterator, Sequence

from leafsolve.interop.onnx.lowering.arrays import LabelledArray, list_singletons
from leafsolve.ops import Expr
from leafsolve.ops.index import Axis


def list_factors(term: Expr, reduced_axes: Sequence[Axis]) -> Iterator[Expr]:
    """Yield expressions whose product is `term`. Squares, and factors without `reduced_axes`, are not split."""
    if term.axes.isdisjoint(reduced_axes):
        yield term
    elif term.op == "multiply" and term.args[0] is not term.args[1]:
        for factor in term.args:
            yield from list_factors(factor, reduced_axes)
    elif term.op == "divide" and term.args[1].axes.isdisjoint(reduced_axes):
        yield from list_factors(term.args[0], reduced_axes)
        yield 1 / term.args[1]
    else:
        yield term


def contract_arrays(a: LabelledArray, b: LabelledArray, reduced_axes: Sequence[Axis]) -> LabelledArray:
    """Return the sum of `a * b` over those of `reduced_axes` that either has."""
    if a.is_constant and not b.is_constant:  # runtimes prepack a constant second operand
        a, b = b, a
    inner_axes = [axis for axis in a.axes if axis in reduced_axes and axis in b.axes]
    exclusive_axes = [axis for axis in reduced_axes if axis not in inner_axes]
    a, b = (x.reduce_axes("ReduceSum", exclusive_axes) for x in (a, b))
    batch_axes = [axis for axis in a.axes if axis in b.axes and axis not in inner_axes]
    row_axes = [axis for axis in a.axes if axis not in b.axes]
    column_axes = [axis for axis in b.axes if axis not in a.axes]
    if not (inner_axes and (row_axes or column_axes)):
        return a.apply_operator("Mul", b).reduce_axes("ReduceSum", inner_axes)
    batch_groups = list_singletons(batch_axes)
    row_groups = list_singletons(row_axes) if row_axes and not batch_axes else [row_axes]
    left = a.merge_axes([*batch_groups, *row_groups, inner_axes])
    right = b.merge_axes([*batch_groups, inner_axes, column_axes])
    product = a.graph.add_node("MatMul", left, right)
    return LabelledArray.split_dims(a.graph, product, [*batch_groups, *row_groups, column_axes])
