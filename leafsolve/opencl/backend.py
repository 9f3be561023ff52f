"""The OpenCL backend: plans ops with the kernel features that the driver gets right, and runs them."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pyopencl as cl

from leafsolve.base.memory import get_available_bytes
from leafsolve.base.terminal import show_progress
from leafsolve.compiler.buffer_assignment import get_buffer_bytes
from leafsolve.compiler.dequantization import lower_quantized_loads
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.recomputation import choose_scratch_limit
from leafsolve.compiler.scratch_pool import ScratchPool
from leafsolve.compiler.serialized_plan import GRID_STATE, SerializedPlan, get_serialized_plan, list_launches
from leafsolve.compiler.series import convert_to_series
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.compiler.target import Target
from leafsolve.opencl.fork_guard import require_not_forked
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.runner import PlanRunner, Values
from leafsolve.opencl.step_check import CheckedProgram
from leafsolve.opencl.tuned_program import TunedProgram
from leafsolve.opencl.variants import ProgramVariants
from leafsolve.opencl.verification import find_failing_features
from leafsolve.ops import Host, Op, Phases, Program, Tensor
from leafsolve.ops.backend import Compiler, LaunchMode, Recompute, SeriesProgram

MIN_PRELOAD_SYMBOLS = 4000  # planning as many takes about as long as loading a compiler

PlanSource = Callable[[Target], SerializedPlan]


class OpenCLBackend(PlanRunner):
    """A backend on the device of `queue`.

    Args:
        queue: An in-order command queue.
        target: The kernel family, with the device's properties.
        optimized: Whether ops are fused and rewritten.
        verify_kernels: Whether kernel features are self-tested before use, and GPU programs are checked and tuned.
        launch_mode: How a GPU program is launched.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        target: Target,
        optimized: bool = True,
        verify_kernels: bool = True,
        launch_mode: LaunchMode = "auto",
    ) -> None:
        super().__init__(queue, target)
        self.optimized, self.verify_kernels, self.launch_mode = optimized, verify_kernels, launch_mode
        self.recompute: Recompute = "auto"
        self._training_results: Sequence[Tensor] = ()
        self._training_step_count = 0

    @property
    def name(self) -> str:
        return f"{self.queue.device.name.strip()} ({self.target.name} kernels)"

    @property
    def max_dataset_bytes(self) -> int:
        device = self.queue.device
        return min(device.global_mem_size // 2, device.max_mem_alloc_size) if self.target.overlaps_transfers else 0

    @property
    def prefers_update_fusion(self) -> bool:
        return not isinstance(self.target, GpuTarget)

    def declare_training_run(self, results: Sequence[Tensor], step_count: int) -> None:
        self._training_results, self._training_step_count = results, step_count

    def compile(self, *phases: Sequence[Op], pool: ScratchPool[cl.Buffer] | None = None) -> list[Program]:
        return [_wrap_single_step(program) for program in self._compile_phases(phases, as_series=False, pool=pool)]

    def create_sharing_compiler(self) -> Compiler:
        return partial(self.compile, pool=ScratchPool(self.allocate_buffers))

    def compile_series(self, ops: Sequence[Op]) -> SeriesProgram:
        return self._compile_phases([ops], as_series=True)[0]

    def _compile_phases(
        self, phases: Phases, as_series: bool, pool: ScratchPool[cl.Buffer] | None = None
    ) -> Sequence[SeriesProgram]:
        require_not_forked()
        phases = lower_quantized_loads(phases)
        symbols = SymbolTable(phases)
        get_plan = partial(self._get_plan, phases, symbols, self._choose_scratch_limit())
        with self.builder.worker_scope():
            plan = self._choose_plan(get_plan)
            is_repeatable = len(phases) == 1 and not any(isinstance(op, Host) for op in phases[0])
            if isinstance(self.target, GpuTarget) and self.verify_kernels and is_repeatable:
                return [self._create_gpu_program(phases[0], symbols, plan, get_plan)]
            plan = convert_to_series(plan) if as_series else plan
            return self._bind_phases(phases, plan, symbols, self.allocate_scratch(plan, symbols, pool))

    def _choose_scratch_limit(self) -> float:
        device = self.queue.device
        shares_host_memory = device.type & cl.device_type.CPU or device.host_unified_memory
        free_host_bytes = get_available_bytes() if shares_host_memory else math.inf
        return choose_scratch_limit(self.recompute, device.global_mem_size - self.allocated_bytes, free_host_bytes)

    def _bind_phases(
        self, phases: Phases, plan: SerializedPlan, symbols: SymbolTable, scratch: Sequence[cl.Buffer]
    ) -> list[SeriesProgram]:
        """Return a program for each of `phases`. It counts its writes, and runs the plan's setup if that is stale."""
        programs = self.bind_plan(plan, symbols, scratch)
        scratch_tensors = [symbols.objects[symbol] for symbol, _ in plan["scratch_slots"]]
        weakref.finalize(programs[-1], scratch_tensors.clear)  # `allocated_bytes` counts them even if the ops are freed
        input_counters = [self.get_write_counter(symbols.objects[symbol]) for symbol in plan["setup_inputs"]]
        setup = programs.pop(0) if input_counters else None
        setup_write_count = -1  # of its inputs, when it last ran

        def wrap_program(program: SeriesProgram, ops: Sequence[Op]) -> SeriesProgram:
            roots = {tensor.root for op in ops for tensor in op.outputs if tensor.persistent}
            output_counters = list(map(self.get_write_counter, roots))

            def run_series(series: Sequence[Values]) -> None:
                nonlocal setup_write_count
                if setup and (write_count := sum(counter.count for counter in input_counters)) != setup_write_count:
                    setup([{}])
                    setup_write_count = write_count
                for counter in output_counters:
                    counter.count += 1
                program(series)

            return run_series

        return list(map(wrap_program, programs, phases))

    def _create_gpu_program(
        self, ops: Sequence[Op], symbols: SymbolTable, plan: SerializedPlan, get_plan: PlanSource
    ) -> SeriesProgram:
        """Return a program that tunes itself. If it is the training step, it also checks its first step."""
        default_target = self.target
        assert isinstance(default_target, GpuTarget)

        def get_variant_plan(target: Target) -> SerializedPlan:
            return plan if target == default_target else get_plan(target)

        variants = ProgramVariants(self, ops, symbols, default_target, get_variant_plan)
        written, results = {tensor.root for op in ops for tensor in op.outputs}, self._training_results
        if not (results and written.issuperset(tensor.root for tensor in results)):
            return TunedProgram(variants, self.launch_mode)
        tune = partial(TunedProgram, launch_mode=self.launch_mode, expected_step_count=self._training_step_count)
        return CheckedProgram(variants, results, tune)

    def _get_plan(self, phases: Phases, symbols: SymbolTable, scratch_limit: float, target: Target) -> SerializedPlan:
        """Return the plan of `phases` for `target`, after checking that its buffers fit on the device."""
        with ExitStack() as stack:

            def prepare_large_build() -> None:
                if len(symbols.objects) >= MIN_PRELOAD_SYMBOLS:
                    self.builder.preload()
                    stack.enter_context(show_progress("Planning kernels"))

            plan = get_serialized_plan(phases, symbols, target, self.optimized, prepare_large_build, scratch_limit)
        symbol_ids = {
            symbol for launch in list_launches(plan) for symbol in launch["buffers"] if symbol is not GRID_STATE
        }
        roots = [symbols.objects[symbol] for symbol in symbol_ids if symbol >= 0]
        new_sizes = [get_buffer_bytes(root) for root in roots if root not in self.buffers]
        self.require_memory(plan["scratch_sizes"] + new_sizes)
        return plan

    def _choose_plan(self, get_plan: PlanSource) -> SerializedPlan:
        """Return a plan that the driver can run, restricting `self.target` as far as that needs."""
        plan = get_plan(self.target)
        if self.verify_kernels:
            driver_name = get_driver_name(self.queue.device)
            create_backend = partial(OpenCLBackend, self.queue, verify_kernels=False)
            if failing := find_failing_features(driver_name, self.target, plan["features"], create_backend):
                self.target = self.target.disable_features(failing)
                return self._choose_plan(get_plan)
        if grouped_launches := [launch for launch in list_launches(plan) if launch["group_size"] > 1]:
            programs, entry_points = self.build_plan(plan)
            for launch in grouped_launches:
                entry_point = entry_points[launch["name"]]
                if self._get_max_group_size(programs[entry_point.part_index], entry_point.name) < launch["group_size"]:
                    self.target = replace(self.target, max_group_size=launch["group_size"] // 2)
                    return self._choose_plan(get_plan)
        return plan

    def _get_max_group_size(self, program: cl.Program, kernel_name: str) -> int:
        """A built kernel may allow smaller work-groups than its device does."""
        kernel = cl.Kernel(program, kernel_name)
        return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device))


def _wrap_single_step(program: SeriesProgram) -> Program:
    return lambda **values: program([values])
