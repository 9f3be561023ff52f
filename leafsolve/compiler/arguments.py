"""Splits the ops that use more tensors than a kernel may have arguments."""

from collections.abc import Iterator, Sequence
from functools import partial

from leafsolve.ops import Expr, Index, Map, Op, Tensor
from leafsolve.ops.graph import infer_output_tensor
from leafsolve.ops.index import collect_axes
from leafsolve.ops.rewriting import substitute_nodes


def split_by_argument_limit(ops: Sequence[Op], max_arguments: int) -> list[Op]:
    """Return `ops`, with each op that could exceed `max_arguments` split into several."""
    max_tensors = max_arguments // 3  # a tensor may take two arguments, and scalars need some too
    return [part for op in ops for part in (_split_op(op, max_tensors) if isinstance(op, Map) else [op])]


def _split_op(op: Map, max_tensors: int) -> Iterator[Map]:
    """Yield ops that store subexpressions of `op` until it uses at most `max_tensors`, and then the rest of `op`."""
    while len({*op.inputs, *op.outputs}) > max_tensors:
        subexpr = _find_subexpression(op, min_tensors=max(max_tensors // 2, 2))
        if subexpr is None:
            break
        loop_axes = dict.fromkeys([*op.axes, *(axis for node in op.reductions for axis in node.data)])
        indices = [Index.of(axis) for axis in loop_axes if axis in subexpr.axes]
        temporary = infer_output_tensor(indices, [subexpr]).at(*indices)
        yield Map(collect_axes(indices), (temporary,), (subexpr,), op.label, allows_rounding=op.allows_rounding)
        op = op.transform_exprs(partial(substitute_nodes, replacements={subexpr: temporary}))
    yield op


def _find_subexpression(op: Map, min_tensors: int) -> Expr | None:
    """Return the first node of `op`, leaves first, that reads at least `min_tensors` tensors."""
    inputs: dict[Expr, set[Tensor]] = {}
    for node in op.nodes:
        inputs[node] = {node.data.tensor} if node.op == "load" else set()
        inputs[node].update(*(inputs[child] for child in node.children))
        if len(inputs[node]) >= min_tensors:
            return node
    return None
