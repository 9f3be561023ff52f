"""Substitution of nodes and axes in expression graphs."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from leafsolve.ops.expr import REDUCTIONS, Expr, collect_nodes
from leafsolve.ops.index import Axis, Index, IndexTerm, IndirectIndex, collect_axes, combine_indices


def rewrite_exprs(
    roots: Sequence[Expr], rule: Callable[[Expr], Expr] = lambda node: node, axis_map: Mapping[Axis, Index] = {}
) -> list[Expr]:
    """Rebuild `roots` bottom-up, replacing each axis by `axis_map[axis]` and then each node by `rule(node)`."""
    rewritten: dict[Expr, Expr] = {}
    rewritten_indices: dict[Hashable, Index] = {}  # by terms, in their order, and offset

    def rewrite_term(term: IndexTerm) -> Index:
        if isinstance(term, IndirectIndex):
            return Index.of(rewritten[term.value])
        return axis_map[term] if isinstance(term, Axis) and term in axis_map else Index.of(term)

    def rewrite_index(index: Index) -> Index:
        if not index.indirect_values and index.axes.isdisjoint(axis_map):
            return index
        key = *index.terms.items(), index.offset
        if key not in rewritten_indices:
            terms = map(rewrite_term, index.terms)
            rewritten_indices[key] = combine_indices(terms, index.terms.values(), index.offset)
        return rewritten_indices[key]

    for node in collect_nodes(roots):
        args = tuple(map(rewritten.__getitem__, node.args))
        if node.op in REDUCTIONS:
            rebuilt = Expr(node.op, args, data=collect_axes(map(rewrite_term, node.data)))
        else:
            indices = tuple(map(rewrite_index, node.indices)) if node.indices else ()
            is_unchanged = all(map(operator.is_, args + indices, node.args + node.indices))
            rebuilt = node if is_unchanged else Expr(node.op, args, indices, node.data)
        rewritten[node] = rule(rebuilt)
    return [rewritten[root] for root in roots]


def substitute_nodes(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Rebuild `roots` with `replacements` applied. No key of `replacements` may be a descendant of another."""
    return rewrite_exprs(roots, lambda node: replacements.get(node, node))


def reindex_expr(value: Expr, old_indices: Sequence[Index], *new_indices: Index) -> Expr:
    """Rebuild `value` with each of `old_indices`, a single axis or a constant, replaced by one of `new_indices`."""
    axis_map = {axis: new for old, new in zip(old_indices, new_indices, strict=True) for axis in old.axes}
    return rewrite_exprs([value], axis_map=axis_map)[0]
