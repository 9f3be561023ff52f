"""Deterministic scatter-adds on a GPU, such as an Embedding's gradient, with no atomics.

If the output table is small, the updates are split into parts that each accumulate in a private table. Otherwise the
table's indices are partitioned among work-groups, and each applies the updates of its partition in order.
"""

from functools import partial

from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.gpu.maps import THREADS_PER_UNIT, choose_thread_mapping
from leafsolve.compiler.gpu.work_group import BARRIER, GpuProperties, WorkGroupBuilder
from leafsolve.compiler.layout import ceil_div, get_bounds
from leafsolve.ops import Graph, Index, Map, Tensor, axis, sum_over
from leafsolve.ops.index import count_points
from leafsolve.ops.rewriting import rewrite_exprs

MIN_PART_UPDATES = 32
MIN_PARTITION_UPDATES = 8
MIN_PREFERRED_PARTS = 32  # from this many parts on, private tables occupy a device better than partitions do


def _is_scatter_index(index: Index, op: Map) -> bool:
    """Return whether `index` is indirect, and the same for all threads at each update."""
    return bool(index.indirect_values) and index.axes <= set(op.ordered_axes)


def find_scatter_index(op: Map) -> tuple[Index, int] | None:
    """Return the indirect index of a large scatter-add with the size of its dimension, or None for any other op."""
    if op.ordered_axes and len(op.targets) == 1 and count_points(op.ordered_axes) >= 2 * MIN_PART_UPDATES:
        (target,) = op.targets
        for index, size in zip(target.indices, target.data.tensor.shape, strict=True):
            if _is_scatter_index(index, op):
                return index, size
    return None


def split_scatter(op: Map, gpu: GpuProperties) -> list[Map]:
    """Return ops that compute `op` through private tables, or `op` itself if those would not help."""
    (target,) = op.targets
    table, update_count = target.data.tensor, count_points(op.ordered_axes)
    split_axis = max(op.ordered_axes, key=lambda axis: axis.size)
    max_parts = min(
        split_axis.size,
        2 * op.point_count // table.size,  # the tables take at most twice the memory of the updates
        update_count // MIN_PART_UPDATES,
        gpu.cores * THREADS_PER_UNIT * update_count // op.point_count,
    )
    part_count = next((count for count in range(max_parts, 1, -1) if split_axis.size % count == 0), 1)
    if part_count == 1 or (part_count < MIN_PREFERRED_PARTS and choose_partition_count(op, gpu) > 1):
        return [op]

    part_length = split_axis.size // part_count
    part, offset = axis(part_count), axis(part_length)
    split_op = op.transform_exprs(partial(rewrite_exprs, axis_map={split_axis: part * part_length + offset}))
    loop_indices = {axis: offset if axis is split_axis else Index.of(axis) for axis in op.axes}
    order = (0, *(dimension + 1 for dimension in table.order))
    private_tables = Tensor((part_count, *table.shape), order=order, row_axis=None)

    graph = Graph(op.label)
    graph.fill(private_tables, lambda *indices: 0)
    update = private_tables.at(part, *split_op.targets[0].indices), split_op.values[0]
    graph.store([part, *loop_indices.values()], update, ordered=[loop_indices[axis] for axis in op.ordered_axes])
    graph.fill(table, lambda *indices: table[indices] + sum_over([part], private_tables[part, *indices]))
    return [new_op for new_op in graph.ops if isinstance(new_op, Map)]


def choose_partition_count(op: Map, gpu: GpuProperties) -> int:
    """Return the number of partitions of the table of `op`, which is 1 unless it is a large scatter-add."""
    scatter_index = find_scatter_index(op)
    if scatter_index is None or not gpu.is_enabled(KernelFeature.PARTITIONED_SCATTERS) or gpu.group_size < 4:
        return 1
    _, table_size = scatter_index
    update_count = count_points(op.ordered_axes)
    threads_per_partition = max(op.point_count // update_count // 4, gpu.group_size)
    target_count = gpu.cores * THREADS_PER_UNIT // threads_per_partition
    return min(target_count, table_size, update_count // MIN_PARTITION_UPDATES)


def generate_scatter(op: Map, partition_count: int, gpu: GpuProperties) -> DeviceFunction:
    """Generate the function of a lowered scatter-add.

    Each thread flags whether one update belongs to the work-group's partition. Then all threads apply the flagged
    updates in order, each to its own vector of the table's row.
    """
    mapping, group_size = choose_thread_mapping(op, gpu), gpu.group_size
    scatter_index = next(index for index, _ in get_bounds(op.targets[0]) if _is_scatter_index(index, op))
    parallel_axes = [axis for axis in op.axes if axis not in op.ordered_axes]
    vector_count, update_count = mapping.count_vectors(op), count_points(op.ordered_axes)
    groups_per_partition = ceil_div(vector_count, group_size)

    builder = WorkGroupBuilder(op, group_size, mapping.vector, mapping.width)
    partition, group = builder.unravel_index(builder.group_index, [partition_count, groups_per_partition])
    vector = builder.declare("idx", f"{group} * {group_size} + thread")
    flags = "((local int *)shared)"
    with builder.loop(None, 0, update_count, group_size) as start:
        with builder.point_block(op.ordered_axes, f"MIN({start} + thread, {update_count - 1})"):
            is_in_partition = f"(uidx)({builder.format_index(scatter_index)}) % {partition_count} == {partition}"
            builder.add_line(f"{flags}[thread] = {start} + thread < {update_count} && {is_in_partition};")
        builder.add_line(BARRIER)
        with (
            builder.point_block(parallel_axes, vector, mapping.width, f"{vector} < {vector_count}"),
            builder.loop(None, 0, group_size, 4) as first_flag,
        ):
            flag_vector = builder.declare("int4", f"*(local int4 *)({flags} + {first_flag})")
            with (
                builder.block(f"if ({' | '.join(f'{flag_vector}.{lane}' for lane in 'xyzw')})"),
                builder.loop(None, first_flag, f"{first_flag} + 4") as flag,
                builder.point_block(op.ordered_axes, f"{start} + {flag}", 1, f"{flags}[{flag}]"),
            ):
                builder.emit_stores()
        builder.add_line(BARRIER)
    features = [KernelFeature.PARTITIONED_SCATTERS, *[KernelFeature.VECTORS] * (mapping.width > 1)]
    return builder.finish_function(partition_count * groups_per_partition, group_size, *features)
