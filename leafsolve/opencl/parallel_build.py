"""Compiles the parts of a plan on several cores. Worker processes fill the cache, from which this one then loads.

PoCL generates code under a process-wide lock, so threads would not help. A worker is a new interpreter: it never
inherits OpenCL's state, imports the user's script, or initializes MPI. If one fails, this process does its work.
"""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Lock, Thread

import pyopencl as cl

from leafsolve.base.cache import get_cache_directory
from leafsolve.base.ranks import count_own_cores
from leafsolve.base.terminal import show_progress
from leafsolve.compiler.parts import Part
from leafsolve.opencl import build_worker
from leafsolve.opencl.program_cache import get_build_marker, preload_compiler

MAX_WORKERS = 7  # each holds a compiler in memory
MAX_PRELOADED_WORKERS = 3
BYTES_PER_PROCESS = 75_000  # of source: less is compiled before another worker has started


class _Worker:
    """A process that runs `build_worker`."""

    def __init__(self, device: cl.Device) -> None:
        indices = cl.get_platforms().index(device.platform), device.platform.get_devices().index(device)
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "LEAFSOLVE_CACHE": str(get_cache_directory()),
            "OPENBLAS_NUM_THREADS": "1",  # idle threads spin at start-up
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", build_worker.__name__, *map(str, indices)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # this process repeats a build that fails, and reports its error
            env=os.environ | variables,
            text=True,
            start_new_session=True,  # only this process handles Ctrl-C
        )
        self.busy = Lock()  # held while the process compiles a part

    def compile_parts(self, pending: deque[Part], finished: list[Part]) -> None:
        """Move parts from `pending` to `finished`, until there are none or the process exits."""
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin
        assert stdout
        with suppress(IndexError, OSError, ValueError):  # `pending` is empty, or a pipe is closed
            is_ready = build_worker.READY in stdout
            while is_ready:
                with self.busy:
                    part = pending.popleft()
                    print(json.dumps(part), file=stdin, flush=True)
                    if is_ready := build_worker.READY in stdout:
                        finished.append(part)

    def stop(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


class ParallelBuilder:
    """Compiles for the device of `queue`. No worker outlives the call or the block that started it."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._workers: list[_Worker] = []
        self._preloading: Thread | None = None
        self._is_in_scope = False

    @contextmanager
    def worker_scope(self) -> Iterator[None]:
        """Stop the workers at the end of the block."""
        self._is_in_scope = True
        try:
            yield
        finally:
            self._is_in_scope = False
            while self._workers:
                self._workers.pop().stop()
            if self._preloading:
                self._preloading.join()

    def preload(self) -> None:
        """Load compilers in the background, while a large plan is made. Outside `worker_scope`, do nothing."""
        if not self._is_in_scope:
            return
        if not self._preloading:
            self._preloading = Thread(target=preload_compiler, args=(self._queue.context, self._queue.device))
            self._preloading.start()
        self._start_workers(MAX_PRELOADED_WORKERS)

    def fill_cache(self, parts: Sequence[Part]) -> None:
        """Compile those of `parts` that have not been compiled before."""
        markers = {part.source: get_build_marker(self._queue.device, part.source) for part in parts}
        new_parts = [part for part in parts if markers[part.source].read() is None]
        if not new_parts:
            return
        with self.worker_scope():
            process_count = min(sum(len(part.source) for part in new_parts) // BYTES_PER_PROCESS, len(new_parts))
            self._start_workers(process_count - 1)
            self._compile_parts(new_parts)
        for part in new_parts:
            markers[part.source].write(b"")

    def _start_workers(self, count: int) -> None:
        """Start workers until there are `count`, as far as there are cores for them."""
        if not sys.executable or getattr(sys, "frozen", False):  # there is no interpreter to start
            return
        with suppress(OSError):
            while len(self._workers) < min(count, count_own_cores() - 1, MAX_WORKERS):
                self._workers.append(_Worker(self._queue.device))

    def _compile_parts(self, parts: Sequence[Part]) -> None:
        pending = deque(sorted(parts, key=lambda part: -len(part.source)))
        finished: list[Part] = []
        for worker in self._workers:
            Thread(target=worker.compile_parts, args=(pending, finished), daemon=True).start()
        with show_progress("Compiling kernels", len(parts)) as set_completed:
            while True:
                try:
                    part = pending.popleft()
                except IndexError:
                    break
                build_worker.compile_part(self._queue, *part)
                finished.append(part)
                set_completed(len(finished))
            for worker in self._workers:
                with worker.busy:
                    set_completed(len(finished))
