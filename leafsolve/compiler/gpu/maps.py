"""The GPU kernel template of elementwise ops and reductions. Adjacent threads access adjacent vectors."""

from typing import NamedTuple

from leafsolve.compiler.block_builder import Scope
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.gpu.matmul_tiling import RESERVED_REGISTERS
from leafsolve.compiler.gpu.work_group import (
    BARRIER,
    GROUPS_PER_UNIT,
    MAX_VECTOR_WIDTH,
    GpuProperties,
    WorkGroupBuilder,
    list_direct_loads,
)
from leafsolve.compiler.layout import ceil_div, get_address, next_power_of_two
from leafsolve.compiler.reductions import has_dynamic_length, is_splittable
from leafsolve.compiler.syntax import format_literal, get_vector_type
from leafsolve.ops import Expr, Map
from leafsolve.ops.expr import REDUCTIONS, get_reduction_term
from leafsolve.ops.index import Axis, count_points

THREADS_PER_UNIT = 1024  # for full occupancy of a compute unit
MIN_TREE_DEPTH = 32  # terms of a reduction that several threads share
MIN_COALESCED_THREADS = 8  # threads that must read adjacent addresses to use whole cache lines
TREE_RADIX = 16
MAX_BATCH_SIZE = 4  # vectors that a thread of an elementwise op loads before it stores any


class ThreadMapping(NamedTuple):
    """The distribution of an op over threads. The threads of one point each compute a part of its reductions."""

    vector: Axis | None
    width: int
    threads_per_point: int = 1
    vectorizes_reduction: bool = False  # whether `vector` is a reduction axis, and not an output axis

    def count_vectors(self, op: Map) -> int:
        """Return the number of parallel points of `op`, counting a vector of points as one."""
        point_count = count_points(_get_parallel_axes(op))
        return point_count if self.vectorizes_reduction else point_count // self.width

    def count_threads(self, op: Map) -> int:
        return self.count_vectors(op) * self.threads_per_point


def _get_parallel_axes(op: Map) -> list[Axis]:
    return [axis for axis in op.axes if axis not in op.ordered_axes]


def choose_thread_mapping(op: Map, gpu: GpuProperties, single_group: bool = False) -> ThreadMapping:
    """Return the mapping of a lowered op. If `single_group`, one work-group computes the whole op."""
    serial_mapping = _choose_serial_mapping(op, gpu)
    depth = op.work_estimate // op.point_count
    if not (is_splittable(op) and depth >= MIN_TREE_DEPTH and gpu.is_enabled(KernelFeature.TREE_REDUCTIONS)):
        return serial_mapping
    total_threads = gpu.group_size if single_group else gpu.cores * THREADS_PER_UNIT
    accesses = [*op.targets, *op.loads]
    address = get_address(max(accesses, key=lambda access: count_points(access.axes - set(op.bound_axes))))
    reduction_axis = op.reductions[0].data[-1]
    is_output_contiguous = serial_mapping.vector and address.get_coefficient(serial_mapping.vector) == 1
    if address.get_coefficient(reduction_axis) == 1 and not is_output_contiguous:
        mapping = ThreadMapping(reduction_axis, gpu.choose_vector_width(reduction_axis.size), vectorizes_reduction=True)
        target_count = max(total_threads // op.point_count, 1 if single_group else 32)
        max_count = min(gpu.group_size, depth // mapping.width // 2)
    else:
        mapping = serial_mapping
        vector_count = mapping.count_vectors(op)
        coalesced_threads = min(next_power_of_two(vector_count), MIN_COALESCED_THREADS, gpu.group_size)
        target_count = total_threads // vector_count
        max_count = min(gpu.group_size // coalesced_threads, depth // 4)
    if len(op.reductions) * mapping.width * gpu.group_size > gpu.local_floats:
        return serial_mapping
    threads_per_point = next_power_of_two(max(min(target_count, max_count), 1) + 1) // 2  # rounded down
    return mapping._replace(threads_per_point=threads_per_point) if threads_per_point > 1 else serial_mapping


def _choose_serial_mapping(op: Map, gpu: GpuProperties) -> ThreadMapping:
    """Return the mapping with one thread for each vector of points."""
    parallel_axes = _get_parallel_axes(op)
    lengths = [node.args[1] for node in op.reductions if has_dynamic_length(node)]
    if not parallel_axes or any(parallel_axes[-1] in length.axes for length in lengths):
        return ThreadMapping(None, 1)
    axis = parallel_axes[-1]
    is_contiguous = any(get_address(access).get_coefficient(axis) == 1 for access in (*op.targets, *op.loads))
    return ThreadMapping(axis, gpu.choose_vector_width(axis.size) if is_contiguous else 1)


def generate_map(op: Map, gpu: GpuProperties, single_group: bool = False) -> DeviceFunction:
    """Return the function of a lowered op. If `single_group`, one work-group computes the whole op."""
    mapping = choose_thread_mapping(op, gpu, single_group)
    builder = WorkGroupBuilder(op, gpu.group_size, mapping.vector, mapping.width)
    features = [KernelFeature.VECTORS] if mapping.width > 1 else []
    thread_count = mapping.count_threads(op)
    group_count = ceil_div(thread_count, gpu.group_size)
    if mapping.threads_per_point > 1:
        local_floats = _emit_tree_reductions(builder, mapping)
        return builder.finish_function(group_count, local_floats, KernelFeature.TREE_REDUCTIONS, *features)

    concurrent_groups = 1 if single_group else GROUPS_PER_UNIT * gpu.cores
    batch_size = _choose_batch_size(op, gpu, ceil_div(group_count, concurrent_groups))
    stride = batch_size * gpu.group_size
    if single_group and thread_count > stride:
        with builder.loop(None, 0, thread_count, stride) as first_index:
            _emit_point_batch(builder, mapping, first_index, batch_size)
    else:
        _emit_point_batch(builder, mapping, "0" if single_group else f"{builder.group_index} * {stride}", batch_size)
    return builder.finish_function(1 if single_group else ceil_div(thread_count, stride), 0, *features)


def _choose_batch_size(op: Map, gpu: GpuProperties, round_count: int) -> int:
    """Return the vectors in a thread's batch: an even share of `round_count` that fits half its free registers."""
    if op.reductions or op.ordered_axes:
        return 1
    vector_registers = MAX_VECTOR_WIDTH * (len(op.loads) + 1)
    max_size = min(max((gpu.registers - RESERVED_REGISTERS) // 2 // vector_registers, 1), MAX_BATCH_SIZE)
    return ceil_div(round_count, ceil_div(round_count, max_size))


def _emit_point_batch(builder: WorkGroupBuilder, mapping: ThreadMapping, first_index: str, batch_size: int) -> None:
    """Emit `batch_size` vectors of points for each thread. All loads precede all stores, so their latencies overlap."""
    op, thread_count = builder.op, mapping.count_threads(builder.op)
    axes, vector = _get_parallel_axes(op), mapping.vector if mapping.width > 1 else None
    is_ragged = thread_count % (batch_size * builder.group_size) != 0
    early_loads = list_direct_loads(op) if batch_size > 1 else []
    points = []
    for offset in range(0, batch_size * builder.group_size, builder.group_size):
        index = builder.declare("idx", f"{first_index} + {offset} + thread")
        names = builder.unravel_axes(axes, index, mapping.width)  # an index past the end wraps around
        with builder.bind_axes(names, vector, mapping.width):
            values = {load: builder.emit_value(load) for load in early_loads}
        header = f"if ({index} < {thread_count})" if is_ragged else ""
        points.append((header, Scope(names, vector, mapping.width, values=values)))
    for header, scope in points:
        with builder.block(header, scope):
            builder.emit_loop_nest({axis: (0, axis.size) for axis in op.ordered_axes}, builder.emit_stores)


def _emit_tree_reductions(builder: WorkGroupBuilder, mapping: ThreadMapping) -> int:
    """Emit an op whose points each have several threads, and return the floats of local memory that it needs."""
    op = builder.op
    point_count = mapping.count_vectors(op)
    points_per_group = builder.group_size // mapping.threads_per_point
    # `rank` is a thread's index among the threads of its point, which are `rank_stride` apart.
    if mapping.vectorizes_reduction:
        local_point, rank = builder.unravel_index("thread", [points_per_group, mapping.threads_per_point])
        lanes, rank_stride = 1, 1
    else:
        rank, local_point = builder.unravel_index("thread", [mapping.threads_per_point, points_per_group])
        lanes, rank_stride = mapping.width, points_per_group
    point = builder.declare("idx", f"{builder.group_index} * {points_per_group} + {local_point}")
    with builder.point_block(op.axes, f"MIN({point}, {point_count - 1})", lanes):
        totals = _emit_partial_reductions(builder, mapping, rank)
        _emit_combining_tree(builder, totals, lanes, mapping.threads_per_point, rank, rank_stride)
        results = {
            node: total if builder.get_lane_count(node.axes) == lanes else f"{total}.s0"
            for node, total in totals.items()
        }
        point_scope = builder.scopes[-1]
        store_scope = Scope(point_scope.names, point_scope.vector, lanes, values=results, blocks_hoisting=True)
        with builder.block(f"if ({rank} == 0 && {point} < {point_count})", store_scope):
            builder.emit_stores()
    return len(totals) * builder.group_size * lanes


def _emit_partial_reductions(builder: WorkGroupBuilder, mapping: ThreadMapping, rank: str) -> dict[Expr, str]:
    """Reduce every `threads_per_point`-th term, starting at `rank`, and return the variable of each reduction."""
    reductions = builder.op.reductions
    reduction_axes = reductions[0].data
    term_width = mapping.width if mapping.vectorizes_reduction else 1
    term_count = count_points(reduction_axes) // term_width
    accumulators = {
        node: builder.declare(get_vector_type(mapping.width), format_literal(REDUCTIONS[node.op]))
        for node in reductions
    }
    unroll = 4 if term_count > 4 * mapping.threads_per_point else False
    with (
        builder.loop(None, rank, term_count, mapping.threads_per_point, unroll) as term_index,
        builder.point_block(reduction_axes, term_index, term_width),
    ):
        for node, accumulator in accumulators.items():
            term = builder.emit_value(get_reduction_term(node), mapping.width)
            builder.emit_accumulation(node, accumulator, term, mapping.width)
    result_type = get_vector_type(mapping.width // term_width)
    return {
        node: builder.declare(result_type, builder.reduce_lanes(node, accumulator, term_width))
        for node, accumulator in accumulators.items()
    }


def _emit_combining_tree(
    builder: WorkGroupBuilder, totals: dict[Expr, str], lanes: int, rank_count: int, rank: str, rank_stride: int
) -> None:
    """Combine the `totals` of `rank_count` threads into those of rank 0, through local memory and in a fixed order."""
    vector_type = get_vector_type(lanes)
    array = f"((local {vector_type} *)shared)"
    slots = {node: f"{i * builder.group_size} + thread" for i, node in enumerate(totals)}
    while rank_count > 1:
        for node, total in totals.items():
            with builder.block(f"if ({rank} < {rank_count})"):
                builder.add_line(f"{array}[{slots[node]}] = {total};")
        builder.add_line(BARRIER)
        fan_in = min(rank_count, TREE_RADIX)
        rank_count //= fan_in
        with builder.block(f"if ({rank} < {rank_count})"), builder.loop(None, 1, fan_in, unroll=True) as child:
            for node, total in totals.items():
                term = builder.declare(vector_type, f"{array}[{slots[node]} + {child} * {rank_count * rank_stride}]")
                builder.emit_accumulation(node, total, term, lanes)
