"""Builds serialized plans on a device, binds their arguments once, and replays their launches."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from leafsolve.compiler.layout import ceil_div
from leafsolve.compiler.parts import EntryPoint, keep_whole, split_plan
from leafsolve.compiler.scratch_pool import ScratchPool
from leafsolve.compiler.serialized_plan import GRID_STATE, SerializedLaunch, SerializedPlan, SerializedStep
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.compiler.target import Target
from leafsolve.opencl.fork_guard import require_not_forked
from leafsolve.opencl.parallel_build import ParallelBuilder
from leafsolve.opencl.program_cache import build_cached_program, is_pocl_cpu
from leafsolve.opencl.transfers import DeviceStorage
from leafsolve.ops import Backend
from leafsolve.ops.backend import SeriesProgram
from leafsolve.ops.expr import compile_host_function
from leafsolve.ops.graph import IterationSpace

Values = Mapping[str, Any]  # the run-time values of one step, from which its scalars are computed
BoundStep = Callable[[Values], Any]
Bound = TypeVar("Bound")


class PlanRunner(DeviceStorage, Backend):
    """Runs plans exactly as they are. `OpenCLBackend` chooses, verifies and tunes them."""

    def __init__(self, queue: cl.CommandQueue, target: Target) -> None:
        super().__init__(queue, overlap=target.overlaps_transfers)
        self.target = target
        self.builder = ParallelBuilder(queue)

    def build_program(self, source: str) -> cl.Program:
        return build_cached_program(self.queue.context, self.queue.device, source)

    def build_plan(self, plan: SerializedPlan) -> tuple[list[cl.Program], dict[str, EntryPoint]]:
        """Return the program of each part of `plan`, and the entry point of each of its kernels."""
        is_pocl = is_pocl_cpu(self.queue.device)
        if is_pocl and self.target.name != "cpu":  # their code is generated at their first launch, in this process
            parts, entry_points = keep_whole(plan, self.target)
        else:
            parts, entry_points = split_plan(plan, self.target, merges_kernels=is_pocl)
        if len(parts) > 1:
            self.builder.fill_cache(parts)
        return [self.build_program(part.source) for part in parts], entry_points

    def format_source(self, plan: SerializedPlan) -> str:
        return self.target.format_program(plan["library"], plan["kernels"])

    def allocate_scratch(
        self, plan: SerializedPlan, symbols: SymbolTable, pool: ScratchPool[cl.Buffer] | None = None
    ) -> list[cl.Buffer]:
        """Allocate the scratch buffers of `plan` that `pool` lacks, and make all those of its scratch tensors."""
        scratch = pool.acquire_buffers(plan) if pool else self.allocate_buffers(plan["scratch_sizes"])
        self.assign_scratch(plan, symbols, scratch)
        return scratch

    def assign_scratch(self, plan: SerializedPlan, symbols: SymbolTable, scratch: Sequence[cl.Buffer]) -> None:
        """Make `scratch` the buffers of the scratch tensors of `plan`."""
        self.buffers.update({symbols.objects[symbol]: scratch[slot] for symbol, slot in plan["scratch_slots"]})

    def bind_plan(
        self, plan: SerializedPlan, symbols: SymbolTable, scratch: Sequence[cl.Buffer]
    ) -> list[SeriesProgram]:
        """Build `plan`, and return a function for each phase that enqueues it once for each step of a series."""
        programs, entry_points = self.build_plan(plan)

        def bind_kernel(launch: SerializedLaunch, bind: Callable[..., Bound]) -> Bound:
            entry_point = entry_points[launch["name"]]
            launch = entry_point.adapt_launch(launch)
            return bind(programs[entry_point.part_index], launch, *bind_arguments(launch))

        def bind_arguments(launch: SerializedLaunch) -> tuple[list[cl.Buffer], list[Callable[[Any], Any]]]:
            buffers = [get_buffer(symbol) for symbol in launch["buffers"]]
            scalars = map(symbols.decode_scalar, launch["scalars"])
            return buffers, [compile_host_function(scalar, bool(launch["series_length"])) for scalar in scalars]

        def get_buffer(symbol: int | None) -> cl.Buffer:
            if symbol is GRID_STATE:
                return self.get_grid_state()
            return scratch[~symbol] if symbol < 0 else self.get_buffer(symbols.objects[symbol])

        def bind_step(step: SerializedStep) -> BoundStep:
            if isinstance(step, int):
                op = symbols.objects[step]
                return lambda values: self.run_host_op(op)
            if isinstance(step, dict):
                return bind_kernel(step, self.bind_launch)
            return _bind_loop(IterationSpace(*step[0]), [bind_step(launch) for launch in step[1]])

        def bind_phase(steps: Sequence[SerializedStep]) -> SeriesProgram:
            if steps and isinstance(launch := steps[0], dict) and launch["series_length"]:
                return bind_kernel(launch, self._bind_series_launch)
            return _bind_sequence([bind_step(step) for step in steps])

        return [self._wrap_with_checks(bind_phase(steps)) for steps in plan["phases"]]

    def _wrap_with_checks(self, run: SeriesProgram) -> SeriesProgram:
        def run_guarded(series: Sequence[Values]) -> None:
            require_not_forked()
            with self.error_translator:
                run(series)

        return run_guarded

    def bind_launch(
        self, program: cl.Program, launch: SerializedLaunch, buffers: Sequence[cl.Buffer], scalars: Sequence[BoundStep]
    ) -> BoundStep:
        """Return a function that enqueues `launch`, and returns its event."""
        kernel = cl.Kernel(program, launch["name"])
        fixed: list[Any] = [*buffers, *map(np.uint64, launch["offsets"])]
        if scalars:  # pyopencl then generates a fast setter, which takes a millisecond
            dtypes = [None] * len(buffers) + [np.uint64] * len(launch["offsets"]) + [np.float32] * len(scalars)
            kernel.set_scalar_arg_dtypes(dtypes)
            fixed = [*buffers, *launch["offsets"]]
        kernel.set_args(*fixed, *[0.0] * len(scalars))
        queue, sizes = self.queue, _get_work_sizes(launch)
        pack_scalars = struct.Struct(f"{len(scalars)}d").pack
        last_packed = b""

        @np.errstate(all="ignore")  # scalars overflow silently, as kernels do
        def set_scalars(values: Values) -> None:
            nonlocal last_packed
            arguments = [compute(values) for compute in scalars]
            if (packed := pack_scalars(*arguments)) != last_packed:  # most scalars are the same at every step
                kernel.set_args(*fixed, *arguments)  # faster than `set_arg` for each
                last_packed = packed

        def enqueue(values: Values) -> cl.Event:
            if scalars:
                set_scalars(values)
            return cl.enqueue_nd_range_kernel(queue, kernel, *sizes)

        return enqueue

    def _bind_series_launch(
        self,
        program: cl.Program,
        launch: SerializedLaunch,
        buffers: Sequence[cl.Buffer],
        scalars: Sequence[Callable[[Sequence[Values]], Any]],
    ) -> SeriesProgram:
        max_length = launch["series_length"]
        (table,) = self.allocate_buffers([4 * (1 + max_length * len(scalars))])
        arguments: list[Any] = [*buffers, *map(np.uint64, launch["offsets"]), table]
        kernel = cl.Kernel(program, launch["name"])
        kernel.set_args(*arguments)
        sizes = _get_work_sizes(launch)

        @np.errstate(all="ignore")
        def enqueue(series: Sequence[Values]) -> None:
            for start in range(0, len(series), max_length):
                steps = series[start : start + max_length]
                memory = np.full(1 + len(steps) * len(scalars), len(steps), np.float32)
                for column, compute in enumerate(scalars):
                    memory[1 + column :: len(scalars)] = compute(steps)
                self.write_buffer(arguments[-1], memory)  # the closure keeps `arguments` alive
                cl.enqueue_nd_range_kernel(self.queue, kernel, *sizes)

        return enqueue


def _get_work_sizes(launch: SerializedLaunch) -> tuple[tuple[int], tuple[int]]:
    """Return the global and local work sizes of `launch`."""
    group_size = launch["group_size"] or 1
    return (ceil_div(launch["item_count"], group_size) * group_size,), (group_size,)


def _bind_sequence(steps: Sequence[BoundStep]) -> SeriesProgram:
    def enqueue(series: Sequence[Values]) -> None:
        for values in series:
            for step in steps:
                step(values)

    return enqueue


def _bind_loop(space: IterationSpace, body: Sequence[BoundStep]) -> BoundStep:
    iterations, enqueue = space.list_iterations(), _bind_sequence(body)
    return lambda values: enqueue([{**values, **counters} for counters in space.select_iterations(iterations, values)])
