"""Decides whether a recurrent loop can run inside one kernel, and merges its body into one op for that.

One work-group then takes one sample through all iterations, and one thread owns each feature of its state. The
features exchange values only through matrix-vector products, which `recurrent_kernel.py` passes through local memory.
"""

from dataclasses import dataclass, replace
from functools import partial

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.gpu.matmul_tiling import LAUNCH_CYCLES
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.layout import ceil_div
from leafsolve.ops import DType, Expr, Index, Loop, Map, Tensor
from leafsolve.ops.graph import IterationSpace
from leafsolve.ops.index import Axis, collect_axes
from leafsolve.ops.rewriting import rewrite_exprs
from leafsolve.ops.tensor import is_in_bounds

MAX_GROUP_SIZE = 256
MIN_SPLIT_LENGTH = 8  # terms of a dot product for each thread
RESERVED_REGISTERS = 60  # of a thread, for everything but cached weights
ITERATION_CYCLES = 1500  # the latency of an iteration's loads, barriers and activation functions
LANES_PER_LOADED_FLOAT = 8  # a compute unit loads about one float a cycle from the L2 cache for this many lanes


@dataclass(frozen=True, eq=False)
class RecurrentSchedule:
    """A loop body as one op over the feature axis. Its sample axis, if it has one, is bound to the work-group."""

    op: Map
    iteration_space: IterationSpace
    group_size: int
    cache_registers: int  # of a thread, for weights

    @property
    def feature(self) -> Axis:
        return self.op.axes[0]

    @property
    def dots(self) -> list[Expr]:
        """The matrix-vector products. One that feeds another also occurs along that one's axis, and counts once."""
        return [dot for dot in self.op.reductions if self.feature in dot.axes]

    @property
    def split_count(self) -> int:
        """The number of threads that share each dot product."""
        size = self.feature.size
        return max(min(self.group_size // size, size // MIN_SPLIT_LENGTH), 1)

    @property
    def split_length(self) -> int:
        """The terms of a dot product for each thread, padded to whole vectors."""
        return 4 * ceil_div(self.feature.size, 4 * self.split_count)

    @property
    def cached_count(self) -> int:
        """The number of matrices that stay in registers for the whole loop."""
        return min(self.cache_registers // self.split_length, len(self.dots))

    @property
    def local_floats(self) -> int:
        """Each dot product has a region for its vector, and one for its partial sums."""
        return len(self.dots) * (self.split_count * self.split_length + self.group_size)


def choose_recurrent_schedule(loop: Loop, gpu: GpuProperties) -> RecurrentSchedule | None:
    """Return the schedule that runs `loop` in one kernel, or None if that is impossible or slower than launches."""
    op = _merge_body(loop) if gpu.is_enabled(KernelFeature.RECURRENT_KERNELS) else None
    if op is None or 3 * len({*op.inputs, *op.outputs}) > gpu.max_arguments:
        return None
    feature_count = op.point_count
    group_size = gpu.group_size if 2 * feature_count <= gpu.group_size else min(MAX_GROUP_SIZE, gpu.max_group_size)
    cache_registers = max(gpu.registers - RESERVED_REGISTERS, 0)
    schedule = RecurrentSchedule(op, loop.iteration_space, group_size, cache_registers)
    if feature_count > group_size or schedule.local_floats > gpu.local_floats:
        return None
    batch_size = op.bound_axes[0].size if op.bound_axes else 1
    matrix_cycles = feature_count**2 / gpu.lanes
    multiply_cycles = len(schedule.dots) * matrix_cycles
    load_cycles = (len(schedule.dots) - schedule.cached_count) * matrix_cycles * LANES_PER_LOADED_FLOAT
    kernel_cycles = ceil_div(batch_size, gpu.cores) * (max(multiply_cycles, load_cycles) + ITERATION_CYCLES)
    launch_cycles = len(loop.body) * LAUNCH_CYCLES + 2 * batch_size * multiply_cycles / gpu.cores
    return schedule if kernel_cycles <= launch_cycles else None


def _merge_body(loop: Loop) -> Map | None:
    """Return one op that performs an iteration of `loop`, with each stored value forwarded to its later loads."""
    first_axes = _classify_axes(loop.body[0])
    if len(loop.iteration_space.sizes) > 1 or not first_axes or _has_aliased_outputs(loop):
        return None
    common_axes = [Axis(axis.size) for axis in first_axes]
    *sample_axes, feature = common_axes
    stored: dict[Expr, Expr] = {}  # the value of each target so far
    accesses: list[Expr] = []
    for op in loop.body:
        axes = _classify_axes(op)
        if [axis.size for axis in axes] != [axis.size for axis in common_axes]:
            return None
        term_axes = {axis: Axis(axis.size) for node in op.reductions for axis in node.data}
        axis_map = {old: Index.of(new) for old, new in (*zip(axes, common_axes, strict=True), *term_axes.items())}
        op = op.transform_exprs(partial(rewrite_exprs, axis_map=axis_map))
        if not all(_is_matrix_vector_product(node, feature, loop) for node in op.reductions):
            return None
        state_loads = [load for load in op.loads if load.data.tensor in loop.outputs]
        owned = {load: move_to_axis(load, _get_feature_axis(load, term_axes, feature), feature) for load in state_loads}
        if not all(_is_independent(load, target) for load in owned.values() for target in stored):
            return None
        forwarded = {
            load: move_to_axis(stored[element], feature, _get_feature_axis(load, term_axes, feature))
            for load, element in owned.items()
            if element in stored
        }
        values = rewrite_exprs(op.values, lambda node: forwarded.get(node, node))  # noqa: B023
        stored |= {target: _round_as_stored(target, value) for target, value in zip(op.targets, values, strict=True)}
        accesses += [*op.targets, *owned.values()]
    if not _has_one_owner(accesses, common_axes):
        return None
    merged = Map((feature,), tuple(stored), tuple(stored.values()), loop.label)
    return replace(merged, bound_axes=tuple(sample_axes))


def _classify_axes(op: Map) -> list[Axis]:
    """Return the sample axis of `op`, if any, and then its one feature axis. The list is empty for any other op."""
    target = op.targets[0]
    batch_axis = target.data.tensor.row_axis
    is_forwardable = all(tensor.dtype in (DType.FLOAT32, DType.BFLOAT16) for tensor in op.outputs)
    if batch_axis is None or op.ordered_axes or not is_forwardable:
        return []
    sample_axes = collect_axes([target.indices[batch_axis]])
    feature_axes = [axis for axis in op.axes if axis not in sample_axes]
    return [*sample_axes, *feature_axes] if len(sample_axes) <= len(feature_axes) == 1 else []


def _has_aliased_outputs(loop: Loop) -> bool:
    """Return whether `loop` writes a tensor that it also accesses through a base tensor or a subtensor."""
    tensors = {*loop.inputs, *loop.outputs}
    return any(not tensors.isdisjoint((output.base, *output.subtensors)) for output in loop.outputs)


def _is_matrix_vector_product(node: Expr, feature: Axis, loop: Loop) -> bool:
    """Return whether `node` multiplies a vector by a square matrix that `loop` does not change."""
    if node.op != "dot" or [axis.size for axis in node.data] != [feature.size]:
        return False
    vector, matrix = split_operands(node, feature)
    return (
        vector.op == matrix.op == "load"
        and feature not in vector.axes
        and matrix.axes == {feature, *node.data}
        and matrix.data.tensor not in loop.outputs
        and not matrix.children
        and not any(index.loop_counters for index in matrix.indices)
    )


def split_operands(dot: Expr, feature: Axis) -> tuple[Expr, Expr]:
    """Return the vector and the matrix that `dot` multiplies."""
    left, right = dot.args
    return (left, right) if feature in right.axes else (right, left)


def move_to_axis(value: Expr, old: Axis, new: Axis) -> Expr:
    """Return `value` with the axis `new` in place of `old`."""
    return rewrite_exprs([value], axis_map={old: Index.of(new)})[0]


def _get_feature_axis(load: Expr, term_axes: dict[Axis, Axis], feature: Axis) -> Axis:
    """Return the axis along which `load` reads features: that of a dot product if it is an operand."""
    return next((axis for axis in term_axes.values() if axis in load.axes), feature)


def _is_independent(load: Expr, target: Expr) -> bool:
    """Return whether `load` reads exactly the element that was stored at `target`, or certainly another one."""
    if load.data.tensor is not target.data.tensor:
        return True
    if load is target:
        return is_in_bounds(load)
    pairs = zip(load.indices, target.indices, strict=True)
    return any(left.terms == right.terms and left.offset != right.offset and not left.axes for left, right in pairs)


def _round_as_stored(target: Expr, value: Expr) -> Expr:
    return Expr("bfloat16", [value]) if target.data.tensor.dtype is DType.BFLOAT16 else value


def _has_one_owner(accesses: list[Expr], axes: list[Axis]) -> bool:
    """Return whether, over all iterations, each element is accessed at a single point of `axes`."""
    patterns: dict[Tensor, list[object]] = {}
    for access in accesses:
        if access.children or access.axes != set(axes):
            return False
        if any(index.axes and index.loop_counters for index in access.indices):
            return False
        pattern: list[object] = [index.key if index.axes else None for index in access.indices]
        if patterns.setdefault(access.data.tensor, pattern) != pattern:
            return False
    return True
