"""Measures how fast a device trains, so that `device: auto` can choose between an integrated GPU and the CPU."""

import math

from leafsolve.base.cache import CacheEntry
from leafsolve.base.errors import DeviceError
from leafsolve.compiler.serialized_plan import get_code_digest
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.opencl.program_cache import get_driver_name
from leafsolve.opencl.trials import measure_seconds
from leafsolve.ops import Graph, Op, Tensor, axes, dot_over, tanh

BATCH_SIZE = 128
WIDTH = 512
STEP_COUNT = 8


def _build_dense_step() -> list[Op]:
    """Return the three matmuls and the update of one dense layer."""
    graph = Graph("speed test")
    x = Tensor.row_major((BATCH_SIZE, WIDTH), persistent=True)
    weight = Tensor.row_major((WIDTH, WIDTH), persistent=True)
    n, c, o = axes((BATCH_SIZE, WIDTH, WIDTH))
    y = graph.tensor([n, o], tanh(dot_over([c], x[n, c], weight[o, c])))
    gradient = graph.tensor([o, c], dot_over([n], y[n, o], x[n, c]))
    graph.store([n, c], (x[n, c], dot_over([o], y[n, o], weight[o, c])))
    graph.store([o, c], (weight[o, c], weight[o, c] - gradient[o, c]))
    return graph.ops


def measure_step_seconds(backend: OpenCLBackend) -> float:
    """Return the time of a dense layer's training step, measured once for each driver, or infinity if it fails."""
    entry = CacheEntry("device-speeds", f"{get_driver_name(backend.queue.device)} {get_code_digest()}")
    if content := entry.read():
        return float(content)
    try:
        program = backend.compile_series(_build_dense_step())
        seconds = measure_seconds(backend.queue, lambda: program([{}] * STEP_COUNT)) / STEP_COUNT
    except DeviceError:
        return math.inf
    entry.write(repr(seconds).encode())
    return seconds
