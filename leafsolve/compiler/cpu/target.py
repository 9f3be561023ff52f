"""The CPU target: few work-items, each of which runs vectorized loops over cache-sized blocks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from leafsolve.compiler.buffer_assignment import BufferAssignment
from leafsolve.compiler.cpu.chaining import (
    CHAIN_FUNCTIONS,
    Chain,
    build_chains,
    create_counter_reset,
    generate_chain_body,
    should_chain,
)
from leafsolve.compiler.cpu.contraction import generate_contraction
from leafsolve.compiler.cpu.fusion_groups import FusionGroup, build_fusion_groups
from leafsolve.compiler.cpu.int16_matmul import Int16Matmul, format_int16_functions, generate_int16_matmul
from leafsolve.compiler.cpu.int16_selection import select_int16_matmuls
from leafsolve.compiler.cpu.maps import choose_vector_axis, generate_map
from leafsolve.compiler.cpu.matrix_vector import find_matrix_vector, generate_matrix_vector
from leafsolve.compiler.cpu.preamble import BFLOAT16_DOT_FUNCTIONS, PREAMBLE
from leafsolve.compiler.cpu.prefetching import assign_prefetches
from leafsolve.compiler.cpu.prepacking import generate_prepacked_contraction, select_prepacked_ops
from leafsolve.compiler.cpu.properties import LAUNCH_CYCLES, CpuProperties
from leafsolve.compiler.cpu.quantization import Quantization, generate_quantization
from leafsolve.compiler.cpu.tiling import Tiling, choose_tiling
from leafsolve.compiler.cpu.winograd import apply_winograd
from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.function_cache import cache_by_structure
from leafsolve.compiler.fusion import fuse_epilogues
from leafsolve.compiler.launch import CallFormatter, CallSequence, Launch, format_loop_headers
from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.loops import optimize_loop_layouts
from leafsolve.compiler.lowering import lower_op
from leafsolve.compiler.reductions import MIN_SPLIT_LENGTH, choose_split_count, is_splittable, split_into_parts
from leafsolve.compiler.views import eliminate_copies
from leafsolve.ops import Expr, Index, Map, Op, Phases, Tensor, axes
from leafsolve.ops.index import collect_axes
from leafsolve.ops.rewriting import substitute_nodes


class CpuTarget(CpuProperties):
    name = "cpu"
    overlaps_transfers = False
    hoists_constants = True

    def optimize_phases(self, phases: Phases) -> list[list[Op | CallSequence]]:
        phases = [apply_winograd(ops, self) for ops in phases]
        phases = optimize_loop_layouts(fuse_epilogues(eliminate_copies(phases)))
        grouped = build_fusion_groups(phases, self) if self.is_enabled(KernelFeature.FUSION_GROUPS) else phases
        rewritten = [select_int16_matmuls(steps, self) for steps in grouped]
        prepacked_ops = select_prepacked_ops(step for steps in rewritten for step in steps)

        def schedule_step(step: Op | FusionGroup) -> Sequence[Op | CallSequence]:
            if isinstance(step, FusionGroup):
                return [self._schedule_group(step)]
            if isinstance(step, Map) and step in prepacked_ops:
                functions = self.generate_functions(step, may_prepack=True)
                return [CallSequence([function], function.item_count) for function in functions]
            return [step]

        return [[scheduled for step in steps for scheduled in schedule_step(step)] for steps in rewritten]

    def _schedule_group(self, group: FusionGroup) -> CallSequence:
        """Return the calls that each worker makes for a slice. Its private tensors are in its row of an arena."""
        iteration_count = len(group.iteration_space.list_iterations()) if group.iteration_space else 1
        call_count = group.slice_count * iteration_count
        single_core = replace(self, cores=1)
        functions = [
            replace(function, cycles=function.cycles * call_count, flops=function.flops * call_count)
            for op in assign_prefetches(group, self)
            for function in single_core.generate_functions(op, may_split=False)
        ]
        assert all(function.item_count == 1 for function in functions), "a worker calls each function once per slice"
        private_tensors = [
            [tensor for tensor in function.tensors if tensor not in group.shared_tensors] for function in functions
        ]
        assignment = BufferAssignment([private_tensors])
        slot_offsets = [byte_offset // 4 for byte_offset in accumulate(assignment.sizes, initial=0)]
        arena = Tensor.row_major((group.worker_count, slot_offsets[-1])) if assignment.sizes else None
        offsets = {tensor: slot_offsets[slot] for tensor, slot in assignment.slots.items()}
        return CallSequence(functions, group.worker_count, group.slice_count, arena, offsets, group.iteration_space)

    @cache_by_structure
    def generate_functions(self, op: Map, may_split: bool = True, may_prepack: bool = False) -> list[DeviceFunction]:
        if isinstance(op, Quantization):
            return [generate_quantization(op, self)]
        if isinstance(op, Int16Matmul):
            return [generate_int16_matmul(op, self)]
        lowered = lower_op(op)
        if product := find_matrix_vector(lowered, self):
            return [generate_matrix_vector(lowered, product, self)]
        tiling = choose_tiling(lowered, self) if self.is_enabled(KernelFeature.TILED_MATMULS) else None
        if tiling and (ops := self._insert_operand_copy(op, tiling)):
            return [function for part in ops for function in self.generate_functions(part, may_split, may_prepack)]
        if may_split and is_splittable(op) and (split_count := self._choose_split_count(lowered, tiling)) > 1:
            partial_op, combine_op = split_into_parts(op, split_count)
            return self.generate_functions(partial_op, False, may_prepack) + self.generate_functions(combine_op)
        if tiling and may_prepack and (functions := generate_prepacked_contraction(lowered, tiling, self)):
            return functions
        return [generate_contraction(lowered, tiling, self) if tiling else generate_map(lowered, self)]

    def _insert_operand_copy(self, op: Map, tiling: Tiling) -> tuple[Map, Map] | None:
        """Return an op that pads or transposes an operand, and `op` reading that copy; or None if none is needed."""
        operands = op.reductions[0].args
        for operand, lowered_operand in zip(operands, tiling.dot.args, strict=True):
            if tiling.needs_padding(lowered_operand):
                return _pad_operand(op, operand)
        if tiling.benefits_from_transpose(self):
            a = operands[1] if tiling.a is tiling.dot.args[1] else operands[0]
            copy_op, transposed_op = _transpose_operand(op, a)
            transposed_tiling = choose_tiling(lower_op(transposed_op), self)
            if transposed_tiling and transposed_tiling.paired_axis:
                return copy_op, transposed_op
        return None

    def _choose_split_count(self, op: Map, tiling: Tiling | None) -> int:
        """Return the part count for the reductions of a lowered op that may have too few outputs for all cores."""
        if tiling:
            item_count = self.choose_item_count(tiling.estimate_cycles(op))
            panel_count = math.prod(tiling.get_panel_counts(op).values())
            min_length = max(4 * tiling.tile_count * tiling.height, MIN_SPLIT_LENGTH)
            split_count = min(ceil_div(item_count, panel_count), tiling.depth // min_length)
            return max(split_count, tiling.depth // MIN_SPLIT_LENGTH if tiling.scans_columns(op, self) else 1)
        _, cycles = choose_vector_axis(op, self)
        item_count = self.choose_item_count(cycles)
        has_enough_points = op.point_count >= item_count * self.lanes * 8
        return choose_split_count(op.work_estimate // op.point_count, 1 if has_enough_points else item_count)

    def group_launches(self, sequences: Sequence[CallSequence]) -> list[Launch]:
        if should_chain(sequences, self.max_arguments):
            (reset,) = self.generate_functions(create_counter_reset())
            chains = build_chains(sequences, reset.outputs[0], self.cores, self.max_arguments)
            return [Launch([CallSequence([reset])], 1), *chains]
        launches: list[Launch] = []
        may_merge = self.is_enabled(KernelFeature.FUSION_GROUPS)
        for sequence in sequences:
            merged = self._merge_into_launch(launches[-1], sequence) if launches and may_merge else None
            if merged and merged.argument_count <= self.max_arguments:
                launches[-1] = merged
            else:
                launches.append(Launch([sequence], sequence.item_count))
        return launches

    def _merge_into_launch(self, launch: Launch, sequence: CallSequence) -> Launch | None:
        """Return `launch` with `sequence` added, or None. A sequence must share one work-item with its dependencies."""
        if any(other.slice_count for other in (*launch.sequences, sequence)):
            return None
        accesses = sequence.accesses
        dependencies = [other for other in launch.sequences if other.accesses.conflicts_with(accesses)]
        if dependencies:
            serialized = [*dependencies, sequence]
            durations = sorted(_sum_cycles([other]) for other in dependencies)
            added_cycles = sum(durations[:-1])  # of the dependencies that no longer run beside the longest one
            if any(other.item_count > 1 for other in serialized) or added_cycles > LAUNCH_CYCLES:
                return None
            sequence = CallSequence([function for other in serialized for function in other.functions])
        sequences = [*(other for other in launch.sequences if other not in dependencies), sequence]
        parallel_count = min(len(sequences), self.choose_item_count(_sum_cycles(sequences)))
        return Launch(sequences, max(parallel_count, *(other.item_count for other in sequences)))

    def generate_kernel_body(self, launch: Launch, call: CallFormatter) -> Iterator[str]:
        if isinstance(launch, Chain):
            yield from generate_chain_body(launch, lambda part: self._generate_calls(part, call))
        else:
            yield "idx id = get_global_id(0), item = id, slice = 0;"
            yield from self._generate_calls(launch, call)

    def _generate_calls(self, launch: Launch, call: CallFormatter) -> Iterator[str]:
        """Yield the calls that the work-item `id` of `launch` makes."""
        item_count = launch.item_count
        core_cycles = [0.0] * min(item_count, self.cores)  # of the single-item sequences assigned to each core
        for sequence in launch.sequences:
            core = 0
            if sequence.item_count == 1:
                core = core_cycles.index(min(core_cycles))
                core_cycles[core] += _sum_cycles([sequence])
            yield from _generate_dispatch(sequence, item_count, first_item=core * item_count // len(core_cycles))
            loop_headers = format_loop_headers(sequence.iteration_space) if sequence.iteration_space else []
            yield from loop_headers
            yield from (f"  {call(function, sequence, 'item', 'slice')}" for function in sequence.functions)
            yield "}" * (1 + len(loop_headers))

    def get_preamble(self, features: set[KernelFeature]) -> str:
        parts = [PREAMBLE]
        if KernelFeature.MATRIX_INSTRUCTIONS in features:
            parts.append(BFLOAT16_DOT_FUNCTIONS)
        if KernelFeature.INT16_MATMULS in features:
            parts.append(format_int16_functions(self))
        if KernelFeature.MATRIX_VECTOR_PRODUCTS in features:
            parts.append(CHAIN_FUNCTIONS)
        return "\n".join(parts)


def _sum_cycles(sequences: Iterable[CallSequence]) -> float:
    return sum(function.cycles for sequence in sequences for function in sequence.functions)


def _generate_dispatch(sequence: CallSequence, item_count: int, first_item: int) -> Iterator[str]:
    """Yield the lines that open the block of `sequence` in a launch of `item_count`, and set `item` or `slice`."""
    if sequence.slice_count:
        slices_per_item = ceil_div(sequence.slice_count, sequence.item_count)
        stop = f"MIN((id + 1) * {slices_per_item}, {sequence.slice_count})"
        yield f"for (slice = id * {slices_per_item}; slice < {stop}; slice++) {{"
    elif sequence.item_count == item_count:
        yield "item = id;"
        yield f"if (id < {item_count}) {{"
    else:  # the sequence's items are distributed evenly over the launch's, starting at `first_item`
        yield f"item = (id + {-first_item % item_count}) % {item_count} * {sequence.item_count};"
        yield f"if (item % {item_count} < {sequence.item_count}) {{"
        yield f"  item /= {item_count};"


def _pad_operand(op: Map, operand: Expr) -> tuple[Map, Map]:
    """Return an op that copies the region that `operand` reads, including its zero padding, and `op` reading that."""
    tensor = operand.data.tensor
    starts = []
    for index in operand.indices:
        outer_terms = (*op.bound_axes, *index.loop_counters)
        outer_index = Index({term: coefficient for term, coefficient in index.terms.items() if term in outer_terms})
        starts.append(outer_index + (index - outer_index).get_bounds()[0])
    relative_indices = [index - start for index, start in zip(operand.indices, starts, strict=True)]
    padded = tensor.create_like(shape=[index.get_bounds()[1] + 1 for index in relative_indices])
    indices = axes(padded.shape)
    value = tensor.at(*(index + start for index, start in zip(indices, starts, strict=True)))
    copy_op = replace(op, axes=collect_axes(indices), targets=(padded[indices],), values=(value,), convolution=None)
    return copy_op, op.transform_exprs(lambda roots: substitute_nodes(roots, {operand: padded.at(*relative_indices)}))


def _transpose_operand(op: Map, operand: Expr) -> tuple[Map, Map]:
    """Return an op that copies `operand` with the reduction axes innermost, and `op` reading that."""
    operand_axes = [axis for axis in (*op.axes, *op.reductions[0].data) if axis in operand.axes]
    indices = [Index.of(axis) for axis in operand_axes]
    tensor = Tensor.row_major([axis.size for axis in operand_axes], dtype=operand.data.tensor.dtype)
    element = tensor.create_like(row_axis=0)[*indices]  # with a `row_axis`, the outermost stride is padded
    copy_op = replace(op, axes=collect_axes(indices), targets=(element,), values=(operand,), convolution=None)
    return copy_op, op.transform_exprs(lambda roots: substitute_nodes(roots, {operand: element}))
