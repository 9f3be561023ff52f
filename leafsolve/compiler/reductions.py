"""Splits an op's reductions into partial reductions, which are then combined in a fixed order."""

from dataclasses import replace

from leafsolve.compiler.layout import ceil_div, get_address, lower_load
from leafsolve.compiler.masks import find_dot_mask
from leafsolve.ops import Expr, Index, Map, Tensor, axis, where
from leafsolve.ops.expr import REDUCTIONS, collect_nodes, get_reduction_term
from leafsolve.ops.index import Axis, collect_axes, count_points
from leafsolve.ops.rewriting import rewrite_exprs, substitute_nodes

MIN_SPLIT_LENGTH = 64  # terms in a partial reduction
MAX_SPLIT_LENGTH = 16 * 1024  # longer float32 sums lose precision


def has_dynamic_length(reduction: Expr) -> bool:
    """Return whether `reduction` is a sum whose second argument limits its number of terms."""
    return reduction.op == "sum" and len(reduction.args) > 1


def has_nested_reduction(reduction: Expr) -> bool:
    return any(node.op in REDUCTIONS for node in collect_nodes(reduction.args))


def is_splittable(op: Map) -> bool:
    """Return whether `op` has reductions, all over the same axes, none nested and none of dynamic length."""
    if not op.reductions or op.ordered_axes:
        return False
    return all(
        node.data == op.reductions[0].data and not has_dynamic_length(node) and not has_nested_reduction(node)
        for node in op.reductions
    )


def split_reduction(op: Map, split_axis: Axis, part: Index, position: Index, inner: Index) -> tuple[Map, Map]:
    """Return an op that computes partial reductions, and `op` rewritten to combine them.

    Args:
        op: A splittable op.
        split_axis: The reduction axis to split.
        part: The index of a partial result.
        position: The index that replaces `split_axis`.
        inner: The index that each partial result reduces over.
    """
    output_address = get_address(lower_load(op.targets[0]))
    output_axes = sorted(op.axes, key=lambda axis: -abs(output_address.get_coefficient(axis)))
    indices = (part, *map(Index.of, output_axes))
    shape = [index.get_bounds()[1] + 1 for index in indices]
    targets, values, totals = [], [], {}
    for node in op.reductions:
        reduction_axes = collect_axes(inner if axis is split_axis else Index.of(axis) for axis in node.data)
        args = rewrite_exprs(node.args, axis_map={split_axis: position})
        if node.op != "dot" and not position.is_within(split_axis.size):  # a dot's operands are zero out of bounds
            args = [where(position < split_axis.size, args[0], REDUCTIONS[node.op])]
        target = Tensor.row_major(shape)[indices]
        value = Expr(node.op, args, data=reduction_axes)
        targets.append(target)
        values.append(value if reduction_axes else get_reduction_term(value))
        totals[node] = Expr("sum" if node.op == "dot" else node.op, [target], data=collect_axes([part]))
    partial_op = Map(collect_axes(indices), tuple(targets), tuple(values), op.label, allows_rounding=op.allows_rounding)
    combine_op = op.transform_exprs(lambda roots: substitute_nodes(roots, totals))
    return partial_op, replace(combine_op, convolution=None)


def choose_split_count(depth: int, target_count: int, min_length: int = MIN_SPLIT_LENGTH) -> int:
    """Return the part count for a reduction of `depth` terms: `target_count`, unless parts are too short or long."""
    return min(max(target_count, ceil_div(depth, MAX_SPLIT_LENGTH)), depth // min_length)


def split_into_parts(op: Map, part_count: int, alignment: int = 1) -> tuple[Map, Map]:
    """Split the outermost reduction axis that is long enough, at multiples of `alignment` if it is contiguous."""
    largest_access = max((*op.loads, *op.targets), key=lambda access: count_points(access.axes))
    address = get_address(lower_load(largest_access))
    split_axis = max(
        op.reductions[0].data, key=lambda axis: (min(axis.size, part_count), abs(address.get_coefficient(axis)))
    )
    length = ceil_div(split_axis.size, part_count)
    if length > alignment and any(get_address(lower_load(load)).get_coefficient(split_axis) == 1 for load in op.loads):
        length = ceil_div(length, alignment) * alignment
    part = axis(ceil_div(split_axis.size, length))
    inner = axis(length)
    partial_op, combine_op = split_reduction(op, split_axis, part, part * length + inner, inner)
    if (mask := find_dot_mask(op)) is not None:
        partial_op = replace(partial_op, values=(where(mask, partial_op.values[0], 0),))
    return partial_op, combine_op


def find_affine_dot(op: Map) -> Expr | None:
    """Return the only reduction of `op` if it is a contraction of two tensors at affine indices."""
    if [node.op for node in op.reductions] != ["dot"] or op.ordered_axes:
        return None
    dot = op.reductions[0]
    return dot if all(map(_is_affine_load, dot.args)) else None


def _is_affine_load(node: Expr) -> bool:
    """Return whether `node` is a zero-padded load with no indirect index."""
    return node.op == "load" and not node.data.fill and not any(index.indirect_values for index in node.indices)
