"""Finds the run-time condition under which an op uses its contraction, so that a kernel can skip whole tiles.

In `where(mask, f(dot), other)`, a tile whose mask is false everywhere stores the same values whatever its sums are.
"""

from leafsolve.ops import Expr, Map
from leafsolve.ops.expr import REDUCTIONS, collect_nodes
from leafsolve.ops.index import count_points

MIN_SKIPPED_TERMS = 16  # a shorter reduction is about as fast as the test of its mask


def find_dot_mask(op: Map) -> Expr | None:
    """Return a cheap condition without which no value of `op` depends on its only reduction, a contraction."""
    if [node.op for node in op.reductions] != ["dot"] or count_points(op.reductions[0].data) < MIN_SKIPPED_TERMS:
        return None
    conditions = dict.fromkeys(node.args[0] for node in op.nodes if node.op == "where")
    return next((mask for mask in conditions if _guards_dot(mask, op) and _is_cheap(mask, op)), None)


def _guards_dot(mask: Expr, op: Map) -> bool:
    """Return whether the contraction reaches the stores of `op` only through branches that `mask` selects."""
    dependents = {op.reductions[0]}
    for node in op.nodes:
        is_guard = node.op == "where" and node.args[0] is mask
        if not dependents.isdisjoint((mask, node.args[2]) if is_guard else node.children):
            dependents.add(node)
    return dependents.isdisjoint((*op.values, *(value for target in op.targets for value in target.children)))


def _is_cheap(mask: Expr, op: Map) -> bool:
    """Return False for a mask that varies by element, as those of ReLU and dropout do: it would skip no tile."""
    return not any(
        node.op in (*REDUCTIONS, "random") or (node.op == "load" and node.axes.issuperset(op.axes))
        for node in collect_nodes([mask])
    )
