"""Inverts a load: from the element that each loop point reads, to the loop points that read each element."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import permutations

from leafsolve.ops.expr import Expr, to_expr, where
from leafsolve.ops.index import Axis, Index, axis, collect_axes
from leafsolve.ops.reductions import dot_over, sum_over
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import is_int32_load
from leafsolve.ops.window import Window

MAX_EXACT_INTEGER = 2**24  # float32 represents every integer up to this value


@dataclass(eq=False)
class InverseAccess:
    """The loop points that read each element of a tensor.

    Attributes:
        indices: The element.
        reduction_indices: Indices that enumerate the points that read it.
        axis_map: The loop's axes at those points. A value out of its axis's range means that there is no such point.
        conditions: Further conditions for a point to read the element.
    """

    indices: list[Index] = field(default_factory=list)
    reduction_indices: list[Index] = field(default_factory=list)
    axis_map: dict[Axis, Index] = field(default_factory=dict)
    conditions: list[Expr] = field(default_factory=list)


def invert_access(load: Expr) -> InverseAccess | None:
    """Return the inverse of `load`, or None if it has no closed form, as for a diagonal or an embedding lookup."""
    direct_axes = [term for index in load.indices for term in index.terms if isinstance(term, Axis)]
    if len(direct_axes) != len(set(direct_axes)) or len(direct_axes) != len(load.axes):
        return None
    inverse = InverseAccess()
    for index, size in zip(load.indices, load.data.tensor.shape, strict=True):
        if index.indirect_values:
            label = index.indirect_values[0]
            if index.key != Index.of(label).key or not is_int32_load(label) or size > MAX_EXACT_INTEGER:
                return None
            inverse.indices.append(axis(size))
            inverse.conditions.append(label == inverse.indices[-1])
        elif is_mixed_radix(index, size):
            inverse.indices.append(index)
        elif len(index.terms) > 2:
            return None
        else:
            window, window_axis, tap_axis = _match_window(index, size)
            if window.skips_positions:
                return None
            window_indices = window.index_by_position()
            inverse.indices.append(window_indices.position)
            inverse.reduction_indices.append(window_indices.reduction_index)
            for loop_axis, value in ((window_axis, window_indices.window), (tap_axis, window_indices.tap)):
                is_reversed = index.get_coefficient(loop_axis) < 0
                inverse.axis_map[loop_axis] = loop_axis.size - 1 - value if is_reversed else value
    return inverse


def is_mixed_radix(index: Index, size: int) -> bool:
    """Return whether the axes of `index` are the digits of a number that takes each value in `range(size)` once."""
    stride = 1
    for digit in sorted(collect_axes([index]), key=index.get_coefficient):
        if index.get_coefficient(digit) != stride:
            return False
        stride *= digit.size
    return stride == size and not index.offset


def _match_window(index: Index, size: int) -> tuple[Window, Axis, Axis]:
    """Interpret an index of up to two axes as a sliding window, and return it with its window axis and tap axis.

    Of the two assignments of the axes, this chooses the one with fewer taps for each input position.
    """
    candidates = []
    for window_axis, tap_axis in permutations([*collect_axes([index]), Axis(1), Axis(1)][:2]):
        stride = abs(index.get_coefficient(window_axis)) or 1
        dilation = abs(index.get_coefficient(tap_axis)) or 1
        window = Window(size, window_axis.size, tap_axis.size, stride, -index.get_bounds()[0], dilation)
        cost = (-(-tap_axis.size // stride), dilation)
        candidates.append((cost, (window, window_axis, tap_axis)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


@dataclass(frozen=True, eq=False)
class GradientContribution:
    """The amount that one loop point adds to the gradient of an element that it reads."""

    upstream: Expr  # the gradient of the element that the point stores
    partial_derivative: Expr
    is_contraction: bool

    def sum_over_points(self, broadcast_indices: Sequence[Index], inverse: InverseAccess) -> Expr:
        """Return the sum over `broadcast_indices` and the points of `inverse`, excluding out-of-bounds points."""
        upstream = self.upstream
        derivative = self.partial_derivative
        conditions = inverse.conditions
        if derivative.op == "where" and derivative.args[2] is to_expr(0):  # a select is cheaper than a 0/1 factor
            conditions = [*conditions, derivative.args[0]]
            derivative = derivative.args[1]

        bounds = _get_load_bounds(upstream)
        bounds |= {(Index.of(axis).key, axis.size): Index.of(axis) for axis in inverse.axis_map}
        is_load = derivative.op == "load" and not derivative.data.fill
        if is_load or derivative.op == "constant":  # an out-of-bounds load is 0, and so is its product with these
            implied_bounds = _get_load_bounds(upstream) | _get_load_bounds(derivative)
            bounds = {key: index for key, index in bounds.items() if key not in implied_bounds}

        index_nodes = [Expr("index", indices=[index]) for index in bounds.values()]
        index_nodes = rewrite_exprs(index_nodes, axis_map=inverse.axis_map)
        upstream, derivative, *conditions = rewrite_exprs(
            [upstream, derivative, *conditions], axis_map=inverse.axis_map
        )
        for node, (_, size) in zip(index_nodes, bounds, strict=True):
            conditions += [node.indices[0] >= 0, node.indices[0] < size]
        is_valid = reduce(lambda a, b: where(a, b, 0), conditions, to_expr(1))

        reduction_indices = [*broadcast_indices, *inverse.reduction_indices]
        if self.is_contraction and is_load and is_valid is to_expr(1):
            return dot_over(reduction_indices, upstream, derivative)
        return sum_over(reduction_indices, where(is_valid, upstream * derivative, 0))


def _get_load_bounds(node: Expr) -> dict[tuple[Hashable, int], Index]:
    """Return the indices of `node` if it is a load, keyed by their `key` and the size of their dimension."""
    sizes = node.data.tensor.shape if node.op == "load" else ()
    return {(index.key, size): index for index, size in zip(node.indices, sizes, strict=True)}
