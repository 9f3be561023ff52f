"""Trial runs of a program on its real inputs, whose effects are undone."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyopencl as cl

from leafsolve.base.arrays import Array
from leafsolve.opencl.errors import ErrorTranslator
from leafsolve.opencl.runner import PlanRunner, Values
from leafsolve.ops import Op, Tensor
from leafsolve.ops.backend import SeriesProgram

NAN_BYTE = 0xFF  # repeated, it is a NaN in float32 and in bfloat16
TIMING_ROUNDS = 3


class Trials:
    """Saves the persistent tensors that `ops` write. They are restored before each trial, and on exit."""

    def __init__(self, runner: PlanRunner, ops: Iterable[Op], values: Values) -> None:
        self.runner, self.values = runner, values
        roots = dict.fromkeys(tensor.root for op in ops for tensor in op.outputs if tensor.root.persistent)
        self._buffers = [runner.get_buffer(root) for root in roots]
        self._saved = self._read_buffers()

    def __enter__(self) -> "Trials":
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore_buffers()

    def _read_buffers(self) -> list[Array]:
        return [self.runner.read_buffer_async(buffer, np.empty(buffer.size, np.uint8))() for buffer in self._buffers]

    def _restore_buffers(self) -> None:
        with self.runner.error_translator:
            self.runner.clear_grid_timeout()
            for buffer, memory in zip(self._buffers, self._saved, strict=True):
                self.runner.write_buffer(buffer, memory)

    def run(self, program: SeriesProgram, scratch: Sequence[cl.Buffer], fill: int = 0, step_count: int = 1) -> int:
        """Run `program` with each byte of `scratch` set to `fill`, and return a hash of all that it wrote."""
        self._restore_buffers()
        with self.runner.error_translator:
            for buffer in scratch:
                self.runner.fill_buffer(buffer, buffer.size, fill)
        program([self.values] * step_count)
        return hash(tuple(memory.tobytes() for memory in self._read_buffers()))

    def read_results(self, tensors: Iterable[Tensor]) -> list[Array]:
        """Return the values of `tensors` after the last trial."""
        return [self.runner.read(tensor) for tensor in tensors]


def measure_seconds(queue: cl.CommandQueue, enqueue: Callable[[], object], rounds: int = TIMING_ROUNDS) -> float:
    """Return the shortest time, over `rounds` calls, from the call of `enqueue` until the device is idle again."""
    durations = []
    with ErrorTranslator(queue.device):
        for _ in range(rounds):
            queue.finish()
            start = time.perf_counter()
            enqueue()
            queue.finish()
            durations.append(time.perf_counter() - start)
    return min(durations)
