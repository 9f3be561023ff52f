"""The processes of a data-parallel job. Without an MPI launcher there is one, and mpi4py is not imported."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, require_extra
from leafsolve.base.failures import DivergedError, Interrupted, describe_failure
from leafsolve.base.terminal import Terminal, warn

WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # set by the launchers of MPICH and Open MPI
THREAD_VARIABLES = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")
ABORT_DELAY_SECONDS = 2  # lets rank 0 abort first, so that an error common to all ranks is printed once
OUTPUT_FLUSH_SECONDS = 0.2  # lets the launcher forward the message before the abort

Result = TypeVar("Result")


class Shard(NamedTuple):
    """The samples of each training batch that one rank processes."""

    sample_range: range
    batch_size: int  # over all ranks
    all_reduce: Callable[[Array], Array]

    @property
    def computed_range(self) -> range:
        """The samples to compute. A rank with an empty shard computes the first, and discards the result."""
        return self.sample_range or range(1)

    def sum_over_ranks(self, array: Array) -> Array:
        """Return the sum of `array` over the ranks whose shard is not empty."""
        return self.all_reduce(array if self.sample_range else np.zeros_like(array))


class ProcessGroup:
    """Collective operations on an MPI communicator, or on a single process if `communicator` is None."""

    def __init__(self, communicator: Any = None, local_rank: int = 0, local_size: int = 1) -> None:
        self._communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1
        self.local_rank = local_rank  # among the ranks on this host
        self.local_size = local_size
        self._is_collective = False

    def get_local_range(self, count: int) -> range:
        """Return this rank's part of `count` samples. It may be empty, except on rank 0."""
        start, stop = (-(-count * rank // self.size) for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def all_reduce_sum(self, array: Array) -> Array:
        """Return the sum of `array` over all ranks, each of which must call this."""
        if not self._communicator:
            return array
        total = np.empty(array.shape, array.dtype)
        self._communicator.Allreduce(np.ascontiguousarray(array), total)
        return total

    def all_reduce_max(self, *values: int) -> Sequence[int]:
        """Return the maximum of each of `values` over all ranks."""
        return np.max(self._communicator.allgather(values), axis=0).tolist() if self._communicator else values

    def broadcast_result(self, compute: Callable[[], Result]) -> Result:
        """Call `compute` on rank 0 only, and return its result on every rank."""
        if not self._communicator:
            return compute()
        result: Result = self._communicator.bcast(None if self.rank else compute())
        return result

    @contextmanager
    def collective_scope(self) -> Iterator[None]:
        """Declare that all ranks make the same calls within the block, which enables `distribute_work`."""
        self._is_collective = bool(self._communicator)
        try:
            yield
        finally:
            self._is_collective = False

    def distribute_work(self, process: Callable[[range], Iterator[Result]], items: range) -> Iterator[Result]:
        """Yield the results of `process(items)`, one per item, computed round-robin within a `collective_scope`.

        Every rank receives all results, or raises the first error.
        """
        if not (self._is_collective and len(set(self._communicator.allgather(items))) == 1):
            yield from process(items)
            return
        local_results = process(items[self.rank :: self.size])
        for remaining_count in range(len(items), 0, -self.size):
            try:
                local_result: object = next(local_results, None)
            except Exception as error:
                local_result = error
            for result in self._communicator.allgather(local_result)[:remaining_count]:
                if isinstance(result, Exception):
                    raise result
                yield result

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Abort the whole job on an error that may be local to this rank, since the others would deadlock."""
        try:
            yield
        except BaseException as error:
            if not self._communicator or isinstance(error, DivergedError | Interrupted):
                raise
            time.sleep(ABORT_DELAY_SECONDS if self.rank else 0)
            Terminal.muted = False
            exit_status, message = describe_failure(error)
            warn(f"rank {self.rank}: {message}")
            time.sleep(OUTPUT_FLUSH_SECONDS)
            self._communicator.Abort(exit_status)
            os._exit(exit_status)  # the Abort of MPICH may return before the launcher kills this process


def get_usable_cores() -> set[int]:
    """Return the CPU affinity of this process."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def limit_threads(count: int) -> None:
    """Limit PoCL, which defaults to one thread per core, to `count` threads. An existing limit takes precedence."""
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, str(max(count, 1)))


def count_own_cores() -> int:
    """Return the number of cores for this process: its thread limit, which is a rank's share, or else all usable."""
    limits = (int(value) for name in THREAD_VARIABLES if (value := os.environ.get(name, "")).isdecimal())
    return min([len(get_usable_cores()), *limits])


def _get_launcher_size() -> int:
    """Return the process count that the launcher's environment variables report."""
    names = list(WORLD_SIZE_VARIABLES)
    if "PMIX_RANK" in os.environ:
        names.append("SLURM_STEP_NUM_TASKS")
    return max(int(os.environ.get(name, 1)) for name in names)


def _may_be_pmix_rank() -> bool:
    """Return whether only MPI can tell the process count: PMIx sets none, and Slurm uses it for single tasks too."""
    return "PMIX_RANK" in os.environ and "PMIX_NAMESPACE" in os.environ and find_spec("mpi4py") is not None


@cache
def get_process_group() -> ProcessGroup:
    """Return the job's process group. Call this before OpenCL starts: it divides each host's cores among its ranks."""
    launcher_size = _get_launcher_size()
    if launcher_size == 1 and not _may_be_pmix_rank():
        return ProcessGroup()
    with require_extra("mpi"):
        from mpi4py import MPI
    world = MPI.COMM_WORLD
    if world.size < launcher_size:
        raise InputError(
            f"the launcher started {launcher_size} processes, but mpi4py sees {world.size}, "
            "so it uses another MPI than mpiexec does: see docs/devices.md"
        )
    Terminal.muted = world.rank > 0
    host = world.Split_type(MPI.COMM_TYPE_SHARED)
    cores = get_usable_cores()
    sharing_rank_count = sum(not cores.isdisjoint(rank_cores) for rank_cores in host.allgather(cores))
    limit_threads(len(cores) // sharing_rank_count)
    return ProcessGroup(world, host.Get_rank(), host.Get_size()) if world.size > 1 else ProcessGroup()
