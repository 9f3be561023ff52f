"""Replaces loads by the expressions that recorded ops stored, which removes intermediate tensors."""

from collections.abc import Callable
from functools import cache

from leafsolve.ops.autodiff_graph import AutodiffGraph
from leafsolve.ops.expr import Expr
from leafsolve.ops.graph import Map
from leafsolve.ops.index import Axis, Index, collect_axes
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import DType
from leafsolve.ops.transposition import is_mixed_radix


def find_stored_value(graph: AutodiffGraph, load: Expr) -> Expr | None:
    """Return the expression of the element that `load` reads, or None if it cannot replace the load.

    That requires a tensor that one op writes once, from tensors that do not change later, with a derived gradient.
    """
    tensor = load.data.tensor
    op_indices = graph.writers.get(tensor, ())
    if len(op_indices) != 1 or tensor.persistent or tensor in graph.custom_gradients:
        return None
    op = graph.forward_ops[op_indices[0]]
    if not isinstance(op, Map) or len(op.targets) > 1 or op.ordered_axes or tensor.dtype is not DType.FLOAT32:
        return None
    if any(graph.writers.get(source, [-1])[-1] >= op_indices[0] for source in op.inputs):
        return None
    axis_map: dict[Axis, Index] = {}
    for stored_index, loaded_index, size in zip(op.targets[0].indices, load.indices, tensor.shape, strict=True):
        digits = _split_digits(loaded_index, stored_index) if is_mixed_radix(stored_index, size) else None
        if digits is None or not axis_map.keys().isdisjoint(digits):
            return None
        axis_map |= digits
    return rewrite_exprs(op.values, axis_map=axis_map)[0]


def _split_digits(index: Index, number: Index) -> dict[Axis, Index] | None:
    """Return the values of the axes of the mixed-radix `number` at which it equals `index`, if they are affine."""
    digits = {}
    for axis in sorted(collect_axes([number]), key=number.get_coefficient, reverse=True):
        stride = number.get_coefficient(axis)
        terms = {term: factor // stride for term, factor in index.terms.items() if factor % stride == 0}
        digits[axis] = Index(terms, index.offset // stride)
        if not digits[axis].is_within(axis.size):
            return None
        index -= digits[axis] * stride
    return None if index.terms or index.offset else digits


def inline_loads(graph: AutodiffGraph, value: Expr, should_inline: Callable[[Expr, Expr], bool]) -> Expr:
    """Recursively replace each load in `value` by its stored value, where `should_inline(load, stored value)`."""

    @cache
    def inline_node(node: Expr) -> Expr:
        stored_value = find_stored_value(graph, node) if node.op == "load" else None
        if stored_value is None or not should_inline(node, stored_value):
            return node
        return rewrite_exprs([stored_value], inline_node)[0]

    return rewrite_exprs([value], inline_node)[0]
