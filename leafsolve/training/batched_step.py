"""The train step for samples of one shape, which runs one pass for each batch."""

from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any

from leafsolve.base.errors import DeviceMemoryError
from leafsolve.net.inference import MAX_BATCH_SIZE, Inference
from leafsolve.net.passes import PassInput, TrainingPasses
from leafsolve.net.statistics import MAX_CALIBRATION_BATCHES, StatisticsCalibrator
from leafsolve.net.trace import Truncation
from leafsolve.ops import Op
from leafsolve.ops.backend import MAX_SERIES_LENGTH, SeriesProgram
from leafsolve.solvers import SGDSolver
from leafsolve.solvers.update_fusion import fuse_update
from leafsolve.training.batch_loader import BatchLoader
from leafsolve.training.non_finite import locate_non_finite_value
from leafsolve.training.state import Counters
from leafsolve.training.train_step import TrainStep
from leafsolve.training.trainable_subgraph import select_trainable_subgraph


class BatchedTrainStep(TrainStep):
    """Each update has the gradient of `iter_size` batches."""

    def _prepare_passes(self) -> None:
        job, backend = self._job, self.net.backend
        self._subgraph = select_trainable_subgraph(job, self.net)
        self.loader = BatchLoader(job, backend, self._subgraph)
        is_whole_net = self._subgraph.graph is self.net.graph
        self._inference = self.net.inference if is_whole_net else Inference(self._subgraph.graph, backend)
        with job.solver_error_context():
            self.solver.init(self.net)
        try:
            self._compile_programs()
        except DeviceMemoryError:
            if not self.loader.device_dataset:
                raise
            self.loader = BatchLoader(job, backend, self._subgraph, allow_device_dataset=False)
            self._compile_programs()
        self._restore_counters(self.counters)
        self.net.table.before_replay = self.loader.collect_losses  # a replay overwrites the losses

    def _restore_counters(self, counters: Counters) -> None:
        super()._restore_counters(counters)
        self.loader.restore_counters(counters)

    def _compile_programs(self) -> None:
        """Compile the passes. If nothing runs between backward and update, they share a program."""
        solver, table, seed, get_trace = self.solver, self.net.table, self.net.seed, self.loader.get_trace
        can_fuse = solver.iter_size == 1 and not self.loader.shard
        results = [self.loader.trace.losses, table.trained_gradients]
        table.backend.declare_training_run(results, self._job.schedule.max_iter * solver.iter_size)
        update_ops = solver.static_ops if isinstance(solver, SGDSolver) and can_fuse else None

        @cache
        def compile_passes(truncation: Truncation) -> TrainingPasses:
            trace = get_trace(truncation)
            return TrainingPasses(trace, table, seed, trace.ops)

        @cache
        def compile_fused_step(truncation: Truncation) -> SeriesProgram:
            assert update_ops
            pass_ops = get_trace(truncation).ops
            if not table.backend.prefers_update_fusion:
                return table.backend.compile_series(pass_ops + update_ops)
            return table.backend.compile_series(fuse_update(pass_ops, update_ops, table))

        self._solver_revision = solver.revision
        self._is_update_fused = bool(update_ops)
        self._compile_passes = compile_passes
        self._compile_fused_step = compile_fused_step
        self._compile_step = compile_fused_step if update_ops else compile_passes
        self._compile_step(())

    def compile_deferred_programs(self) -> None:
        for truncation in self.loader.list_truncations():
            self._compile_step(truncation)
        if data := self._subgraph.data.val:
            self._inference.evaluate(data.select_range(range(min(len(data), MAX_BATCH_SIZE))))

    def recompile_if_solver_changed(self) -> None:
        if self._is_update_fused and self.solver.revision != self._solver_revision:
            self._compile_programs()

    def _queue_updates(self, max_count: int) -> None:
        if self._is_update_fused:
            self._queue_fused_iterations(min(max_count, MAX_SERIES_LENGTH))
        else:
            self._queue_passes_and_update()

    def _queue_fused_iterations(self, max_count: int) -> None:
        loader, counters, table = self.loader, self.loader.counters, self.net.table
        series = []
        for _ in range(max_count):
            slot = loader.advance_slot()
            scalars = {"slot": slot, "seed": self.net.seed, "draw": counters.passes, "adds": table.begin_pass()}
            scalars["stores_gradients"] = self.stores_gradients
            series.append(scalars | self.solver.get_runtime_scalars(counters.iteration, 1))
            table.discard_gradients()
            counters.iteration += 1
            if not loader.can_extend_series(slot):
                break
        self._compile_fused_step(loader.truncations[slot])(series)

    def _queue_passes_and_update(self) -> None:
        """Queue `iter_size` backward passes, whose program includes the forward pass, and the solver's update."""
        loader, counters = self.loader, self.loader.counters
        sources = []
        for _ in range(self.solver.iter_size):  # a chunk holds whole iterations, so all these slots are filled
            slot = loader.advance_slot()
            sources.append(PassInput(counters.passes, slot))
        for count, source in enumerate(self._compile_passes(()).pool_denominators(sources), 1):
            self._compile_passes(loader.truncations[source.slot]).backward(source, is_last=count == len(sources))
        with self._job.solver_error_context():
            self.solver.compute_update(self.net, counters.iteration)
        counters.iteration += 1

    def synchronize(self) -> None:
        self.loader.collect_losses()

    def compute_validation_metrics(self) -> dict[str, Any]:
        assert self._subgraph.data.val
        return self.model.compute_metrics(self._subgraph.data.val, self.ranks, self._inference)

    @cached_property
    def _calibrator(self) -> StatisticsCalibrator:
        net, loader = self.net, self.loader
        return StatisticsCalibrator(loader.graph, net.table, net.seed, loader.shard, loader.stream.data.pixel_scaling)

    def _calibrate_statistics(self) -> AbstractContextManager[None]:
        return self._calibrator.use_statistics(self.loader.read_spread_batches(MAX_CALIBRATION_BATCHES))

    def locate_non_finite_value(self) -> str | None:
        return locate_non_finite_value(self.loader, self.net.seed, self.solver.iter_size, self.ranks)

    def list_weighted_ops(self) -> list[tuple[list[Op], float]]:
        return [(self.loader.trace.ops, self.solver.iter_size)]
