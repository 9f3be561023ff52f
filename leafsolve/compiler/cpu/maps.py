"""The CPU kernel template of elementwise ops and reductions."""

import math
from typing import NamedTuple

from leafsolve.compiler.block_builder import LoopRange, Scope
from leafsolve.compiler.codegen import FunctionBuilder
from leafsolve.compiler.cpu.properties import CpuProperties
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.layout import CACHE_LINE, ceil_div, get_address, get_bounds, next_power_of_two
from leafsolve.compiler.reductions import has_dynamic_length
from leafsolve.compiler.syntax import get_vector_type, select_lanes
from leafsolve.ops import Expr, Index, Map
from leafsolve.ops.expr import REDUCTIONS, collect_nodes
from leafsolve.ops.index import Axis, count_points

HASH_MULTIPLIER = 2654435761  # about 2³² over the golden ratio
DEFAULT_OPERATION_CYCLES = 0.5
OPERATION_CYCLES = {
    "divide": 3,
    "sqrt": 4,
    "random": 10,
    **dict.fromkeys(("load", *REDUCTIONS), 2),
    **dict.fromkeys(("power", "exp", "log", "log1p", "tanh", "sin", "cos", "arctan", "fmod"), 20),
}


class TransposedLoad(NamedTuple):
    """A load that is contiguous along `load_axis`, in an op whose stores are contiguous along `store_axis`."""

    load: Expr
    load_axis: Axis
    store_axis: Axis


def generate_map(op: Map, cpu: CpuProperties) -> DeviceFunction:
    """Return the function of a lowered op. Each item computes one block of the op's points."""
    vector, cycles = choose_vector_axis(op, cpu)
    transposed = _find_transposed_load(op, cpu) if cpu.is_enabled(KernelFeature.VECTORS) else None
    if transposed:
        vector = transposed.store_axis
    builder = FunctionBuilder(op, vector, cpu.choose_vector_width(vector.size) if vector else 1)
    vector_axes = [vector, transposed.load_axis if transposed else None]
    steps = {axis: builder.width if axis in vector_axes else 1 for axis in op.axes}
    row_offset = _find_scattered_row(op)
    if row_offset is not None and vector in steps:
        steps[vector] = max(builder.width, CACHE_LINE)  # or two cores would write to each cache line
    item_count = cpu.choose_item_count(cycles)
    block_sizes = _choose_block_sizes(op, steps, item_count)
    block_counts = [ceil_div(axis.size, size) for axis, size in block_sizes.items()]
    block_count = math.prod(block_counts)
    partition_count = max(min(item_count, cpu.cores) // block_count, 1) if row_offset is not None else 1
    fixed_axes: dict[Axis, str] = {}
    ranges: dict[Axis, LoopRange] = {}
    for (axis, size), block in zip(block_sizes.items(), builder.unravel_index("item", block_counts), strict=True):
        if size >= axis.size:
            ranges[axis] = (0, axis.size)
        elif size == 1:
            fixed_axes[axis] = block
        else:
            ranges[axis] = (f"{block} * {size}", builder.declare("idx", f"MIN(({block} + 1) * {size}, {axis.size})"))
    with builder.block("", Scope(fixed_axes)):
        if transposed:
            _emit_transposing_loops(builder, ranges, transposed)
        elif row_offset is not None and partition_count > 1:
            partition = builder.declare("idx", f"item / {block_count}")
            _emit_partitioned_scatter(builder, ranges, row_offset, partition, partition_count)
        else:
            builder.emit_loop_nest(ranges, builder.emit_stores)
    features = [KernelFeature.VECTORS] if builder.width > 1 else []
    return builder.build_function(block_count * partition_count, cycles, *features)


def _find_scattered_row(op: Map) -> Index | None:
    """Return the offset of the row that `op` adds to, if it is a scatter of whole rows, as for an Embedding."""
    address = get_address(op.targets[0])
    columns = [axis for axis in op.axes if axis not in op.ordered_axes]
    offset = Index({term: stride for term, stride in address.terms.items() if term not in columns})
    is_scatter = op.ordered_axes and len(op.targets) == 1 and address.indirect_values
    return offset if is_scatter and offset.axes.isdisjoint(columns) else None


def _emit_partitioned_scatter(
    builder: FunctionBuilder, ranges: dict[Axis, LoopRange], row_offset: Index, partition: str, partition_count: int
) -> None:
    """Emit loops that add only to the rows whose hash selects `partition`. The order of each sum is unchanged."""
    ordered_ranges = {axis: ranges[axis] for axis in ranges if axis in builder.op.ordered_axes}
    column_ranges = {axis: ranges[axis] for axis in ranges if axis not in ordered_ranges}

    def emit_row() -> None:
        row_hash = f"((uint)({builder.format_index(row_offset)}) * {HASH_MULTIPLIER}u >> 16)"
        with builder.block(f"if (({row_hash} * {partition_count} >> 16) == {partition})"):
            builder.emit_loop_nest(column_ranges, builder.emit_stores)

    builder.emit_loop_nest(ordered_ranges, emit_row)


def _choose_block_sizes(op: Map, steps: dict[Axis, int], target_count: int) -> dict[Axis, int]:
    """Return block sizes, in multiples of `steps`, that give about `target_count` blocks. Outer axes split first."""
    sizes = {}
    for axis, step in steps.items():
        step_count = ceil_div(axis.size, step)
        sizes[axis] = step * (step_count if axis in op.ordered_axes else ceil_div(step_count, target_count))
        target_count = ceil_div(target_count, ceil_div(axis.size, sizes[axis]))
    return sizes


def _find_transposed_load(op: Map, cpu: CpuProperties) -> TransposedLoad | None:
    """Return a load of an elementwise op that can be transposed in registers, if there is one."""

    def find_contiguous_axis(access: Expr) -> Axis | None:
        address = get_address(access)
        return next((axis for axis in op.axes if address.get_coefficient(axis) == 1 and axis.size >= cpu.lanes), None)

    store_axis, *other_store_axes = {find_contiguous_axis(target) for target in op.targets}
    if store_axis is None or other_store_axes or op.reductions or op.ordered_axes:
        return None
    for load in op.loads:
        load_axis = find_contiguous_axis(load)
        is_plain_load = not get_bounds(load) and not get_address(load).indirect_values
        if is_plain_load and load_axis and load_axis is not store_axis and store_axis in load.axes:
            return TransposedLoad(load, load_axis, store_axis)
    return None


def _emit_transposing_loops(
    builder: FunctionBuilder, ranges: dict[Axis, LoopRange], transposed: TransposedLoad
) -> None:
    """Emit loops that read square tiles of the transposed load as vectors, and transpose them in registers."""
    load, load_axis, store_axis = transposed
    width = builder.width
    start, stop = ranges[load_axis]

    def emit_tile(tile_start: str) -> None:
        lanes = builder.scopes[-1].lanes
        rows = [builder.format_load(load, width, min(lane, lanes - 1)) for lane in range(width)]
        builder.add_line(f"{get_vector_type(width)} square[] = {{{', '.join(builder.transpose_vectors(rows))}}};")
        with builder.loop(load_axis, tile_start, f"MIN({tile_start} + {width}, {stop})") as index:
            column = f"square[{index} - {tile_start}]"
            builder.scopes[-1].values[load] = select_lanes(column, width, 0, next_power_of_two(lanes))
            builder.emit_stores()

    def emit_tile_loops() -> None:
        with builder.loop(load_axis, start, stop, width) as tile_start:
            builder.emit_loop_nest({store_axis: ranges[store_axis]}, lambda: emit_tile(tile_start))

    outer_ranges = {axis: ranges[axis] for axis in ranges if axis not in (load_axis, store_axis)}
    builder.emit_loop_nest(outer_ranges, emit_tile_loops)


def choose_vector_axis(op: Map, cpu: CpuProperties) -> tuple[Axis | None, float]:
    """Return the best axis to vectorize in a lowered op, or None if none helps, and the op's estimated cycles."""
    scalar_axes = set(op.ordered_axes)
    for node in filter(has_dynamic_length, op.reductions):
        scalar_axes.update(node.data, node.args[1].axes)
    point_counts = {
        node: count_points(axis for axis in node.axes if axis not in op.bound_axes)
        for node in collect_nodes([*op.values, *op.targets])
    }

    def estimate_cycles(vector: Axis | None) -> float:
        width = cpu.choose_vector_width(vector.size) if vector else 1
        cycles = 0.0
        for node, point_count in point_counts.items():
            reduction_axes = node.data if node.op in REDUCTIONS else ()
            if vector in reduction_axes:  # the lanes have to be combined
                cycles += 8 * point_count
            cost = OPERATION_CYCLES.get(node.op, DEFAULT_OPERATION_CYCLES)
            if vector and (vector in node.axes or vector in reduction_axes):
                if node.op == "load" and get_address(node).get_coefficient(vector) != 1:  # a gather
                    cost = 2.5 * width
                elif node.op == "load" and any(vector in bound.index.axes for bound in get_bounds(node)):
                    cost = width / 2
                cost *= ceil_div(vector.size, width) / vector.size
            cycles += point_count * count_points(reduction_axes) * cost
        return cycles

    loop_axes = [*op.axes, *(axis for node in op.reductions for axis in node.data)]
    best_axis = min([None, *(axis for axis in loop_axes if axis not in scalar_axes)], key=estimate_cycles)
    return best_axis, estimate_cycles(best_axis)
