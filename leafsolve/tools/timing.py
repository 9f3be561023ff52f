"""Measures the time of a training step, of each layer and of each kernel."""

import statistics
import time
from collections import Counter, defaultdict
from typing import Any

from leafsolve.opencl.devices import open_backend
from leafsolve.opencl.profiling import Profiler
from leafsolve.ops import eliminate_dead_code
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from leafsolve.training.train_step import TrainStep

MEASUREMENT_SECONDS = 1.0  # for the step, and again for its kernels
ROUND_COUNT = 5
MAX_STEPS_PER_ROUND = 2000
MAX_PROFILED_STEPS = 200


def generate_step_source(job: Job) -> str:
    """Return the OpenCL C of one iteration of `job`."""
    profiler = Profiler(open_backend(job.config.device, job.config.kernels))
    create_train_step(job, {}, profiler).queue_iterations()
    return "\n".join(profiler.sources)


def time_step(job: Job) -> dict[str, Any]:
    """Return the milliseconds and GFLOP/s of an iteration with its data loading, of each layer and of each kernel.

    The step and the layers count the arithmetic of direct convolution, and the kernels what they execute.
    """
    profiler = Profiler(open_backend(job.config.device, job.config.kernels))
    step = create_train_step(job, job.load_initial_weights(), profiler)
    _measure_steps(step, 1)  # warm-up
    affordable_steps = int(MEASUREMENT_SECONDS / ROUND_COUNT / _measure_steps(step, 3))
    steps_per_round = max(min(affordable_steps, MAX_STEPS_PER_ROUND), 1)
    step_seconds = statistics.median(_measure_steps(step, steps_per_round) for _ in range(ROUND_COUNT))

    profiled_steps = min(steps_per_round * ROUND_COUNT, MAX_PROFILED_STEPS)
    profiler.recording = True
    _measure_steps(step, profiled_steps)
    kernels, layer_seconds = _summarize_launches(profiler, profiled_steps)

    layer_flops: Counter[str] = Counter()
    for ops, run_count in step.list_weighted_ops():
        for op in eliminate_dead_code([ops])[0]:
            layer_flops[op.label] += round(op.flops * run_count)
    return {
        "device": profiler.name,
        "step": _build_entry("step", step_seconds, layer_flops.total()),
        "layers": [_build_entry(name, seconds, layer_flops[name]) for name, seconds in layer_seconds.items()],
        "kernels": kernels,
    }


def _measure_steps(step: TrainStep, step_count: int) -> float:
    """Run `step_count` iterations, and return their mean duration in seconds."""
    start_time = time.perf_counter()
    for _ in range(step_count):
        step.queue_iterations()
    step.synchronize()
    return (time.perf_counter() - start_time) / step_count


def _summarize_launches(profiler: Profiler, step_count: int) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Return an entry for each kernel, and each layer's seconds a step. Fused layers divide time by estimated cost."""
    kernels = []
    layer_seconds: dict[str, float] = defaultdict(float)
    for launch, durations in profiler.get_timings():
        labels, cycles, flops = zip(*launch["functions"], strict=True)
        launches_per_step = len(durations) / step_count
        seconds = statistics.median(durations) * launches_per_step
        kernels.append(_build_entry(", ".join(dict.fromkeys(labels)), seconds, sum(flops) * launches_per_step))
        for label, label_cycles in zip(labels, cycles, strict=True):
            layer_seconds[label] += seconds * label_cycles / sum(cycles)
    return kernels, layer_seconds


def _build_entry(name: str, seconds: float, flops: float) -> dict[str, Any]:
    return {"name": name, "ms": 1e3 * seconds, "gflops": flops / seconds / 1e9 if seconds else 0.0}
