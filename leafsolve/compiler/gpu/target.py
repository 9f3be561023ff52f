"""The GPU target: each function runs on some work-groups, and a launch holds functions that may run concurrently."""

import re
from collections.abc import Iterator, Mapping, Sequence

from leafsolve.compiler.device_function import DeviceFunction, KernelFeature
from leafsolve.compiler.function_cache import cache_by_structure
from leafsolve.compiler.fusion import DependencyTracker, fuse_epilogues
from leafsolve.compiler.gpu.fusion_groups import FusionGroup, build_fusion_groups
from leafsolve.compiler.gpu.maps import THREADS_PER_UNIT, choose_thread_mapping, generate_map
from leafsolve.compiler.gpu.matmul import generate_matmul
from leafsolve.compiler.gpu.matmul_schedule import choose_schedule, choose_tuned_schedule
from leafsolve.compiler.gpu.matmul_tiling import FRAGMENT_SIZE
from leafsolve.compiler.gpu.prologue_fusion import fuse_prologues
from leafsolve.compiler.gpu.recurrence import choose_recurrent_schedule
from leafsolve.compiler.gpu.recurrent_kernel import generate_recurrence
from leafsolve.compiler.gpu.reduction_fusion import fuse_reductions
from leafsolve.compiler.gpu.scatter import choose_partition_count, find_scatter_index, generate_scatter, split_scatter
from leafsolve.compiler.gpu.tensor_cores import get_ptx_functions
from leafsolve.compiler.gpu.work_group import GpuProperties
from leafsolve.compiler.launch import CallFormatter, CallSequence, Kernel, Launch
from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.loops import optimize_loop_layouts
from leafsolve.compiler.lowering import lower_op
from leafsolve.compiler.reductions import choose_split_count, is_splittable, split_into_parts
from leafsolve.compiler.views import eliminate_copies
from leafsolve.ops import Loop, Map, Op, Phases

MIN_SPLIT_LENGTH = 16  # terms for each thread
MAX_HOIST_DISTANCE = 8  # launches by which a function may run early, which extends the lifetime of its outputs
MAX_SEQUENCES = 8  # in one launch
PARTIAL_UNROLL = re.compile(r'_Pragma\("unroll (?!1")\d+"\) ')
# PoCL 3 miscompiles branches with barriers unless each ends in one of its own, which the `asm` keeps from being merged.
PREAMBLE = """\
typedef int idx;
typedef uint uidx;
#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define STAGE INLINE void
#ifdef POCL_DEVICE_ADDRESS_BITS
#define END_OF_BRANCH barrier(CLK_LOCAL_MEM_FENCE); __asm__ volatile("");
#else
#define END_OF_BRANCH
#endif
#define LOAD(n, pointer) vload##n(0, pointer)
#define STORE(n, pointer, value) vstore##n(value, 0, pointer)"""


class GpuTarget(GpuProperties):
    name = "gpu"
    overlaps_transfers = True

    def optimize_phases(self, phases: Phases) -> list[list[Op | CallSequence]]:
        phases = fuse_prologues(optimize_loop_layouts(fuse_epilogues(eliminate_copies(phases))), self)
        may_fuse = self.is_enabled(KernelFeature.FUSION_GROUPS)
        return [self.schedule_loop_body(fuse_reductions(ops, self) if may_fuse else ops) for ops in phases]

    def schedule_loop_body(self, body: Sequence[Op | FusionGroup]) -> list[Op | CallSequence]:
        steps = [part for step in body for part in (self._split_op(step) if isinstance(step, Map) else [step])]
        if self.is_enabled(KernelFeature.FUSION_GROUPS):
            steps = build_fusion_groups(steps, self)
        return [self._schedule_step(step) for step in steps]

    def _schedule_step(self, step: Op | FusionGroup) -> Op | CallSequence:
        """Return `step` as a call sequence, unless the host must run it."""
        if isinstance(step, FusionGroup):
            functions = [self._generate_function(op, single_group=True) for op in step.ops]
        elif isinstance(step, Map):
            functions = self.generate_functions(step, may_split=False)
        elif isinstance(step, Loop) and (schedule := choose_recurrent_schedule(step, self)):
            functions = [generate_recurrence(schedule)]
        else:
            return step
        return CallSequence(functions, functions[0].item_count)

    @cache_by_structure
    def generate_functions(self, op: Map, may_split: bool = True) -> list[DeviceFunction]:
        return [self._generate_function(part) for part in (self._split_op(op) if may_split else [op])]

    def _split_op(self, op: Map) -> list[Map]:
        """Split a long sum with few results into partial sums, and an op that adds those."""
        if find_scatter_index(op):
            return split_scatter(op, self)
        if not is_splittable(op):
            return [op]
        lowered = lower_op(op)
        if schedule := choose_schedule(lowered, self, may_split=True):
            split_count = schedule.split_count
        else:
            mapping = choose_thread_mapping(lowered, self)
            target_count = ceil_div(self.cores * THREADS_PER_UNIT, mapping.count_threads(lowered))
            term_count = lowered.work_estimate // lowered.point_count // mapping.threads_per_point
            split_count = choose_split_count(term_count, target_count, MIN_SPLIT_LENGTH)
        return list(split_into_parts(op, split_count, FRAGMENT_SIZE)) if split_count > 1 else [op]

    def _generate_function(self, op: Map, single_group: bool = False) -> DeviceFunction:
        lowered = lower_op(op)
        if schedule := choose_tuned_schedule(lowered, self, single_group=single_group):
            return generate_matmul(lowered, schedule, self)
        if (partition_count := choose_partition_count(op, self)) > 1:
            return generate_scatter(lowered, partition_count, self)
        return generate_map(lowered, self, single_group)

    def group_launches(self, sequences: Sequence[CallSequence]) -> list[Launch]:
        """Add each sequence to the earliest launch that can take it, where it fills idle compute units."""
        launches: list[Launch] = []
        tracker = DependencyTracker()
        may_join = self.is_enabled(KernelFeature.FUSION_GROUPS)
        for sequence in sequences:
            accesses = sequence.accesses
            earliest = max(tracker.find_last_dependency(accesses) + 1, len(launches) - MAX_HOIST_DISTANCE)
            for index in range(earliest, len(launches) if may_join else 0):
                if joined := self._join_launch(launches[index], sequence):
                    launches[index] = joined
                    break
            else:
                index = len(launches)
                launches.append(Launch([sequence], sequence.item_count * sequence.functions[0].group_size))
            tracker.record_step(accesses, index)
        return launches

    def _join_launch(self, launch: Launch, sequence: CallSequence) -> Launch | None:
        """Return `launch` with `sequence` added, or None if it does not fit."""
        if sequence.functions[0].group_size != launch.group_size or len(launch.sequences) == MAX_SEQUENCES:
            return None
        joined = Launch([*launch.sequences, sequence], launch.item_count + sequence.item_count * launch.group_size)
        return joined if joined.argument_count <= self.max_arguments else None

    def generate_kernel_body(self, launch: Launch, call: CallFormatter) -> Iterator[str]:
        """The sequences with the most work for each work-group start first, so that none of those finishes alone."""
        sequences = sorted(launch.sequences, key=lambda sequence: -sequence.functions[0].cycles / sequence.item_count)
        first_item = 0
        for sequence in sequences:
            end_item = first_item + sequence.item_count
            condition = "" if sequence is sequences[-1] else f"if (item < {end_item}) "
            yield f"{'else ' if first_item else ''}{condition}{{"
            for index, function in enumerate(sequence.functions):
                if index:
                    yield "  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
                yield f"  {call(function, sequence, f'item - {first_item}', 'thread', 'shared')}"
            yield "  END_OF_BRANCH }" if len(sequences) > 1 else "}"
            first_item = end_item

    def format_kernel(self, name: str, kernel: Kernel) -> str:
        prologue = (  # Mesa 22 miscompiles a local array of float4
            f"local float shared[{kernel.local_floats or 1}] __attribute__((aligned(128)));\n"
            "int item = get_group_id(0), thread = get_local_id(0);\n"
        )
        definition = super().format_kernel(name, kernel._replace(body=prologue + kernel.body))
        return f"__attribute__((reqd_work_group_size({kernel.group_size}, 1, 1))) {definition}"

    def format_program(self, library: str, kernels: Mapping[str, Kernel]) -> str:
        return super().format_program(library if self.unrolls_partially else PARTIAL_UNROLL.sub("", library), kernels)

    def get_preamble(self, features: set[KernelFeature]) -> str:
        return f"{PREAMBLE}\n{get_ptx_functions(features)}"
