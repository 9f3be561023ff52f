"""A backend that records its sources, and can time each launch by the device's own clock."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from leafsolve.compiler.dequantization import lower_quantized_loads
from leafsolve.compiler.scratch_pool import ScratchPool
from leafsolve.compiler.serialized_plan import SerializedLaunch
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.runner import BoundStep, Values
from leafsolve.ops import Phases
from leafsolve.ops.backend import SeriesProgram


class Profiler(OpenCLBackend):
    """A backend on the device of `backend`. It launches every kernel separately, with its default tilings."""

    def __init__(self, backend: OpenCLBackend) -> None:
        context, device = backend.queue.context, backend.queue.device
        super().__init__(cl.CommandQueue(context, device, cl.command_queue_properties.PROFILING_ENABLE), backend.target)
        self.sources: list[str] = []
        self.recording = False
        self._events: list[tuple[SerializedLaunch, list[Any]]] = []

    def _compile_phases(
        self, phases: Phases, as_series: bool, pool: ScratchPool[cl.Buffer] | None = None
    ) -> Sequence[SeriesProgram]:
        phases = lower_quantized_loads(phases)
        symbols = SymbolTable(phases)
        plan = self._choose_plan(partial(self._get_plan, phases, symbols, self._choose_scratch_limit()))
        self.sources.append(self.format_source(plan))
        return self._bind_phases(phases, plan, symbols, self.allocate_scratch(plan, symbols, pool))

    def bind_launch(
        self, program: cl.Program, launch: SerializedLaunch, buffers: Sequence[cl.Buffer], scalars: Sequence[BoundStep]
    ) -> BoundStep:
        enqueue = super().bind_launch(program, launch, buffers, scalars)
        events: list[Any] = []
        self._events.append((launch, events))

        def enqueue_and_record(values: Values) -> None:
            event = enqueue(values)
            if self.recording:
                events.append(event)

        return enqueue_and_record

    def get_timings(self) -> Iterator[tuple[SerializedLaunch, list[float]]]:
        """Yield each launch that ran while `recording` was set, with the seconds of each of its runs."""
        self.queue.finish()
        for launch, events in self._events:
            if events:
                yield launch, [(event.profile.end - event.profile.start) / 1e9 for event in events]
