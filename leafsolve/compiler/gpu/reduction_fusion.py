"""Fuses sums over a matmul's output, as for batch normalization and bias gradients, into the matmul's launch.

The work-group that stores a tile also sums over it, and a small op then combines the partial sums. The squares of a
variance are summed about each tile's own mean, and combined by the formula of Chan, Golub and LeVeque.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from leafsolve.compiler.fusion import AccessSet, DependencyTracker
from leafsolve.compiler.gpu.fusion_groups import FusionGroup
from leafsolve.compiler.gpu.matmul_analysis import classify_axes
from leafsolve.compiler.gpu.matmul_schedule import choose_schedule
from leafsolve.compiler.gpu.matmul_tiling import LAUNCH_CYCLES
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.lowering import lower_op
from leafsolve.compiler.reductions import is_splittable
from leafsolve.ops import Expr, Index, Map, Op, Tensor, axis, sum_over
from leafsolve.ops.expr import collect_nodes
from leafsolve.ops.index import Axis, collect_axes
from leafsolve.ops.rewriting import rewrite_exprs, substitute_nodes
from leafsolve.ops.tensor import covers_tensor, get_stride

MAX_SLOWDOWN = 1.1  # of a matmul with box-shaped tiles, which saving a pass over its output makes up for
MIN_FUSED_WORK = 2**14  # terms of a sum. A smaller one is cheap without fusion
MAX_GROUP_OPS = 4  # a matmul and its partial sums


def fuse_reductions(ops: Sequence[Op], gpu: GpuProperties) -> list[Op | FusionGroup]:
    """Return `ops`, with a fusion group in place of each matmul that also computes partial sums of its output."""
    dependencies = DependencyTracker()
    matmuls: dict[int, _TiledMatmul | None] = {}  # by index in `ops`
    steps: list[Op | FusionGroup] = list(ops)
    for index, op in enumerate(ops):
        if isinstance(op, Map) and _is_large_sum(op):
            terms = [(_match_squared_deviation(node) or node.args)[0] for node in op.reductions]
            producer_index = dependencies.find_last_dependency(AccessSet.from_tensors(_list_loaded_tensors(terms), ()))
            if producer_index >= 0 and producer_index not in matmuls:
                matmuls[producer_index] = _tile_matmul(ops[producer_index], gpu)
            matmul = matmuls.get(producer_index)
            if matmul and len(matmul.ops) < MAX_GROUP_OPS and (axis_map := matmul.match_axes(op)):
                steps[index] = matmul.fuse_sums(op, axis_map)
                steps[producer_index] = FusionGroup(matmul.ops)
        dependencies.record_step(AccessSet.from_tensors(op.inputs, op.outputs), index)
    return steps


def _is_large_sum(op: Map) -> bool:
    return is_splittable(op) and op.work_estimate >= MIN_FUSED_WORK and all(node.op == "sum" for node in op.reductions)


def _list_loaded_tensors(values: Sequence[Expr]) -> list[Tensor]:
    return [node.data.tensor for node in collect_nodes(values) if node.op == "load"]


def _match_squared_deviation(reduction: Expr) -> tuple[Expr, Expr] | None:
    """Return x and m if `reduction` sums (x − m)², with the same m for all terms."""
    (term,) = reduction.args
    if term.op == "multiply" and term.args[0] is term.args[1] and term.args[0].op == "subtract":
        value, center = term.args[0].args
        return (value, center) if center.axes.isdisjoint(reduction.data) else None
    return None


def _choose_box(axes: Sequence[Axis], max_points: int) -> dict[Axis, int]:
    """Return the largest box of at most `max_points` whose sizes divide `axes`, preferring long inner axes."""
    divisors = ([size for size in range(1, min(axis.size, max_points) + 1) if axis.size % size == 0] for axis in axes)
    boxes = (sizes for sizes in product(*divisors) if math.prod(sizes) <= max_points)
    return dict(zip(axes, max(boxes, key=lambda sizes: (math.prod(sizes), sizes[::-1])), strict=True))


def _tile_matmul(op: Op, gpu: GpuProperties) -> "_TiledMatmul | None":
    """Return `op` divided into boxes, if it is a matmul without split-K that the boxes hardly slow down."""
    if not (isinstance(op, Map) and op.has_contraction and covers_tensor(op.targets[0])):
        return None
    unfused = choose_schedule(lower_op(op), gpu, may_split=True)
    if unfused is None or unfused.split_count > 1:
        return None
    axes = sorted(op.axes, key=lambda axis: -get_stride(op.targets[0], axis))
    _, (rows, columns), batch = classify_axes(axes, op.reductions[0])
    box = dict.fromkeys(batch, 1) | _choose_box(rows, unfused.tile.size[0]) | _choose_box(columns, unfused.tile.size[1])
    matmul = _TiledMatmul(op, box)
    fused = choose_schedule(lower_op(matmul.ops[0]), gpu, single_group=True)
    max_cycles = MAX_SLOWDOWN * unfused.estimate_cycles(gpu) + LAUNCH_CYCLES
    return matmul if fused and fused.estimate_cycles(gpu) <= max_cycles else None


class _TiledMatmul:
    """A matmul in which each work-group computes one `box` of the output. `ops` are those that a work-group runs."""

    def __init__(self, op: Map, box: dict[Axis, int]) -> None:
        self.op, self.box = op, box
        self.outer = {output_axis: axis(output_axis.size // size) for output_axis, size in box.items()}
        self.inner = {output_axis: axis(size) for output_axis, size in box.items()}
        self.axis_map = {key: self.outer[key] * size + self.inner[key] for key, size in box.items()}
        self.group_axes = collect_axes(self.outer.values())
        tiled_op = op.transform_exprs(partial(rewrite_exprs, axis_map=self.axis_map))
        inner_axes = collect_axes(self.inner.values())
        self.ops = [replace(tiled_op, axes=inner_axes, bound_axes=self.group_axes, convolution=None)]
        self._partial_sums: dict[tuple[Expr, tuple[Axis, ...]], Expr] = {}

    def match_axes(self, op: Map) -> dict[Axis, Axis] | None:
        """Return the matmul's axis for each axis of `op`, if `op` reads every element of the matmul's outputs once."""
        targets = {target.data.tensor: target for target in self.op.targets}
        pairs: set[tuple[Axis, Axis]] = set()
        for load in op.loads:
            if (target := targets.get(load.data.tensor)) is not None:
                if not (covers_tensor(load) and covers_tensor(target)):
                    return None
                pairs.update(zip(collect_axes(load.indices), collect_axes(target.indices), strict=True))
        axis_map, loop_axes = dict(pairs), {*op.axes, *op.reductions[0].data}
        return axis_map if len(pairs) == len(loop_axes) == len(self.box) and axis_map.keys() == loop_axes else None

    def fuse_sums(self, op: Map, axis_map: dict[Axis, Axis]) -> Map:
        """Add the partial sums of `op` to `ops`, and return the op that combines them."""
        op = op.transform_exprs(partial(rewrite_exprs, axis_map={old: Index.of(new) for old, new in axis_map.items()}))
        summed_axes = tuple(axis for axis in self.box if axis in op.reductions[0].data)
        term_count = math.prod(self.box[axis] for axis in summed_axes)
        sum_tile = partial(self._add_partial_sum, summed_axes=summed_axes, label=op.label)
        totals = {}
        for node in op.reductions:
            if deviation := _match_squared_deviation(node):
                value, center = deviation
                tile_mean = sum_tile(value) / term_count
                term = sum_tile((value - tile_mean) ** 2) + term_count * (tile_mean - center) ** 2
            else:
                term = sum_tile(node.args[0])
            totals[node] = sum_over([self.outer[axis] for axis in summed_axes], term)
        combining_op = op.transform_exprs(partial(substitute_nodes, replacements=totals))
        return replace(combining_op, axes=tuple(axis_map[axis] for axis in op.axes))

    def _add_partial_sum(self, term: Expr, summed_axes: tuple[Axis, ...], label: str) -> Expr:
        """Have each work-group store the sum of `term` over its part of `summed_axes`. Return the load of that sum."""
        if (term, summed_axes) in self._partial_sums:
            return self._partial_sums[term, summed_axes]
        indices = [self.outer[axis] if axis in summed_axes else Index.of(axis) for axis in self.box]
        load = Tensor.row_major([index.get_bounds()[1] + 1 for index in indices])[*indices]
        self._partial_sums[term, summed_axes] = load
        target, tile_term = rewrite_exprs([load, term], axis_map=self.axis_map)
        value = sum_over([self.inner[axis] for axis in summed_axes], tile_term)
        last = self.ops[-1]
        shares_loop = len(self.ops) > 1 and last.reductions and last.reductions[0].data == value.data
        if shares_loop and set(last.outputs).isdisjoint(_list_loaded_tensors([value])):
            self.ops[-1] = replace(last, targets=(*last.targets, target), values=(*last.values, value))
        else:
            loop_axes = collect_axes(self.inner[axis] for axis in self.box if axis not in summed_axes)
            self.ops.append(Map(loop_axes, (target,), (value,), label, bound_axes=self.group_axes))
        return load
