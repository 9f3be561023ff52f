"""A job on a device: it runs iterations, and its whole state can be copied to the host and restored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.checkpoint_tensors import add_group_prefix
from leafsolve.base.errors import is_built_in
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.model.model import Model
from leafsolve.net.net import Net
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Backend, Op
from leafsolve.training.job import Job
from leafsolve.training.moving_average import MovingAverage
from leafsolve.training.norms import NormMeter
from leafsolve.training.run_weights import RunWeights
from leafsolve.training.state import Counters, Snapshot


class TrainStep(ABC):
    """The compiled iteration of `job`. A subclass runs the passes, and `create_train_step` selects it.

    Args:
        job: The job to train.
        weights: Initial tensors by name. The others come from their initializers.
        backend: Replaces the backend of the config's `device`.
    """

    def __init__(self, job: Job, weights: Mapping[str, StoredArray], backend: Backend | None = None) -> None:
        config = job.config
        with job.document.locate_errors("launch_mode"):
            backend = backend or open_backend(
                config.device, config.kernels, job.ranks.local_rank, config.launch_mode, config.recompute
            )
        self._job = job
        self.stores_gradients = config.train.log_norms  # whether they can be read after an iteration
        self.solver = config.solver
        self.ranks = job.ranks
        self.net = Net.from_graph(job.graph, backend, seed=config.seed, weights=weights, lock=False)
        self.weights = RunWeights(self.net.table)
        self.model = Model(self.net, job.data.preprocessing, job.task)
        self.counters = Counters()
        self.is_stop_requested: Callable[[], bool] = lambda: False  # if so, a long step may raise PassInterrupted
        self._prepare_passes()
        table = self.net.table
        self._average = MovingAverage(table, config.train.ema) if config.train.ema else None
        self._norm_meter = NormMeter(table) if config.train.log_norms and table.trained else None
        table.discard_gradients()

    @abstractmethod
    def _prepare_passes(self) -> None:
        """Trace the passes, initialize the solver, and compile them."""

    @abstractmethod
    def _queue_updates(self, max_count: int) -> None:
        """Queue the passes and the update of at least one iteration, and at most `max_count`, and count them."""

    @abstractmethod
    def compute_validation_metrics(self) -> dict[str, Any]:
        """Evaluate the net's current weights on the validation data."""

    @abstractmethod
    def locate_non_finite_value(self) -> str | None:
        """Run the passes of the next iteration, and describe the first tensor that is not finite."""

    @abstractmethod
    def list_weighted_ops(self) -> list[tuple[list[Op], float]]:
        """Return the ops of each program of the passes, with its mean number of runs in the iterations so far."""

    def compile_deferred_programs(self) -> None:
        """Compile the programs that the run would otherwise compile on first use."""
        return None

    def synchronize(self) -> None:
        """Wait until `counters` includes the loss of every queued pass."""
        return None

    def recompile_if_solver_changed(self) -> None:
        """Apply the options that a callback has set on the solver."""
        return None

    def _restore_counters(self, counters: Counters) -> None:
        self.counters = counters

    def _calibrate_statistics(self) -> AbstractContextManager[None]:
        """Return a context in which the running statistics are those of the current weights."""
        return nullcontext()

    @property
    def iteration(self) -> int:
        return self.counters.iteration

    @property
    def is_loss_finite(self) -> bool:
        return math.isfinite(self.counters.loss_sum)

    def queue_iterations(self, max_count: int = 1) -> None:
        """Queue at least one iteration, and at most `max_count`."""
        self._queue_updates(1 if self._average else max_count)
        if self._average:
            self.counters.averaged += 1
            with self.solver.evaluated_weights():
                self._average.update_average(self.counters.averaged)

    def run_measured_iteration(self) -> dict[str, float]:
        """Run one iteration, and return its norms if `train.log_norms` is set."""
        if self._norm_meter:
            return self._norm_meter.measure_step(self.queue_iterations)
        self.queue_iterations()
        return {}

    @contextmanager
    def use_evaluated_weights(self) -> Iterator[None]:
        """Give the net the weights that are validated and saved, and running statistics for them, within the block.

        The moving average includes the statistics, so they are stale only if the solver evaluates other weights.
        """
        average = self._average if self.counters.averaged else None
        has_stale_statistics = self.net.table.statistics and self._does_solver_evaluate_other_weights()
        with (
            average.use_average() if average else self.solver.evaluated_weights(),
            self._calibrate_statistics() if has_stale_statistics else nullcontext(),
        ):
            yield

    def _does_solver_evaluate_other_weights(self) -> bool:
        table = self.net.table
        if table.has_evaluated_weights or all(is_built_in(type(solver)) for solver in self.solver.list_solvers()):
            return table.has_evaluated_weights
        trained_values = table.backend.read(table.data)  # a plug-in may override `evaluated_weights`
        with self.solver.evaluated_weights():
            return not np.array_equal(table.backend.read(table.data), trained_values)

    def broadcast_statistics(self) -> None:
        """Copy rank 0's running statistics to all ranks, since batch norms without `sync` keep their own."""
        if self.ranks.size == 1:
            return
        arrays = self.net.table.get_arrays()
        for weight in self.net.table.parameters:
            if not weight.param.learnable:
                arrays[weight.name].assign(self.ranks.broadcast_result(arrays[weight.name].numpy))

    def snapshot_state(self) -> Snapshot:
        """Copy the counters, the mutable weights, the solver's state and the moving average to the host."""
        self.synchronize()
        self.broadcast_statistics()
        tensors = add_group_prefix("net", self.weights.read_mutable()) | add_group_prefix("solver", self.solver.state())
        if self._average:
            tensors |= add_group_prefix("ema", {name: array.numpy() for name, array in self._average.arrays.items()})
        return Snapshot(replace(self.counters), tensors)

    def restore_state(self, snapshot: Snapshot) -> None:
        """Return to the state of `snapshot`."""
        self._restore_counters(replace(snapshot.counters))
        self.weights.load_mutable(snapshot.get_group("net"))
        self.solver.load_partial_state(snapshot.get_group("solver"))
        self._restore_average(snapshot.get_group("ema"))
        self.net.table.discard_gradients()

    def _restore_average(self, averages: Mapping[str, Array]) -> None:
        """Restore the moving average. A weight that was frozen when it was saved has averaged to its own value."""
        if not averages:
            self.counters.averaged = 0
        if not self._average:
            return
        arrays = self.net.table.get_arrays()
        for name, average in self._average.arrays.items():
            if name in averages:
                average.assign(averages[name])
            else:
                average.assign(arrays[name].numpy() if averages else np.zeros(average.shape))
