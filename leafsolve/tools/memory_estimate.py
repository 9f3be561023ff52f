"""Predicts the memory of a run, by planning its programs without a device."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.memory import get_available_bytes, get_resident_bytes
from leafsolve.compiler.buffer_assignment import get_buffer_bytes
from leafsolve.compiler.cpu.target import CpuTarget
from leafsolve.compiler.dequantization import lower_quantized_loads
from leafsolve.compiler.gpu.target import GpuTarget
from leafsolve.compiler.recomputation import choose_scratch_limit
from leafsolve.compiler.scratch_pool import ScratchPool
from leafsolve.compiler.serialized_plan import get_serialized_plan
from leafsolve.compiler.symbol_table import SymbolTable
from leafsolve.ops import Op, Program, Tensor
from leafsolve.ops.backend import Compiler
from leafsolve.tools.dry_run import NullBackend, create_placeholder_weights
from leafsolve.training.config import Config
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step

FLOAT32_BYTES = 4
RUNTIME_BYTES = 360 * 2**20  # of an OpenCL runtime that has compiled kernels: PoCL never frees its compiler's library
SNAPSHOT_COUNT = 2  # of the trained weights and the history: the last finite one is kept until the next is verified


class MemoryEstimate(NamedTuple):
    """The bytes that training needs."""

    weights: int
    solver_state: int  # gradients, history and the moving average
    activations: int  # the scratch buffers of all programs
    host: int  # the process, its data and its copies of the state
    recomputes: bool

    @property
    def device(self) -> int:
        return self.weights + self.solver_state + self.activations


class PlanningBackend(NullBackend):
    """A backend that plans programs for a typical device of the type that `config` names, and runs nothing."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._is_gpu = str(config.device).lower() == "gpu"
        has_gpu_kernels = config.kernels == "gpu" or (config.kernels == "auto" and self._is_gpu)
        self._target = (
            GpuTarget(cores=32, max_group_size=256) if has_gpu_kernels else CpuTarget(cores=os.cpu_count() or 1)
        )
        self._recompute = config.recompute
        self._parameter_bytes = 0
        self.scratch_bytes = 0
        self.recomputes = False

    @property
    def max_dataset_bytes(self) -> int:
        return int(self._is_gpu)  # only whether it has memory of its own

    @property
    def prefers_update_fusion(self) -> bool:
        return isinstance(self._target, CpuTarget)

    def require_memory(self, sizes: Sequence[int]) -> None:
        self._parameter_bytes += sum(sizes)

    def _count_scratch(self, sizes: Sequence[int]) -> Sequence[int]:
        self.scratch_bytes += sum(sizes)
        return sizes

    def create_sharing_compiler(self) -> Compiler:
        return partial(self.compile, pool=ScratchPool(self._count_scratch))

    def compile(self, *phases: Sequence[Op], pool: ScratchPool[int] | None = None) -> list[Program]:
        lowered = lower_quantized_loads(phases)
        free_bytes = math.inf if self._is_gpu else get_available_bytes() - self._parameter_bytes - self.scratch_bytes
        limit = choose_scratch_limit(self._recompute, math.inf, free_bytes)
        plan = get_serialized_plan(lowered, SymbolTable(lowered), self._target, True, max_scratch_bytes=limit)
        (pool or ScratchPool(self._count_scratch)).acquire_buffers(plan)
        self.recomputes |= plan["recomputes"]
        return [lambda **values: None for _ in phases]

    def read_async(self, tensor: Tensor) -> Callable[[], Array]:
        return lambda: np.zeros(tensor.shape, np.float32)


def estimate_memory(job: Job) -> MemoryEstimate:
    """Plan the programs of `job` and return its memory. No weight is read."""
    backend = PlanningBackend(job.config)
    step = create_train_step(job, create_placeholder_weights(job), backend)
    step.compile_deferred_programs()
    table = step.net.table
    trained_bytes = get_buffer_bytes(table.data)
    history_bytes = FLOAT32_BYTES * sum(math.prod(array.shape) for array in step.solver.history)
    state_bytes = trained_bytes + history_bytes + (trained_bytes if job.config.train.ema else 0)
    best_model_bytes = trained_bytes if job.data.val else 0
    return MemoryEstimate(
        weights=trained_bytes + sum(parameter.nbytes for parameter in table.frozen),
        solver_state=state_bytes,
        activations=backend.scratch_bytes,
        host=get_resident_bytes() + RUNTIME_BYTES + SNAPSHOT_COUNT * state_bytes + best_model_bytes,
        recomputes=backend.recomputes,
    )
