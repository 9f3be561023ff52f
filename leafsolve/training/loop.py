"""The training loop: the order in which a run steps, logs, validates, saves and stops."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from leafsolve.base.failures import Interrupted
from leafsolve.base.terminal import format_number
from leafsolve.net.packed_passes import PassInterrupted
from leafsolve.solvers.schedules import Plateau
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.storage.run_files import read_best_results
from leafsolve.tasks.metrics import select_scalar_metrics
from leafsolve.training.best_model import BestModelTracker
from leafsolve.training.callbacks import Callback, CallbackRunner
from leafsolve.training.checkpointer import Checkpointer
from leafsolve.training.display import Display, format_job_summary
from leafsolve.training.divergence import DivergenceGuard
from leafsolve.training.job import Job
from leafsolve.training.logger import MetricsLogger
from leafsolve.training.model_saver import ModelSaver
from leafsolve.training.resuming import has_validation_changed
from leafsolve.training.signals import SignalHandler


class TrainingLoop:
    """Runs the train step that `guard` watches to the end of the job's schedule."""

    def __init__(
        self, job: Job, guard: DivergenceGuard, directory: RunDirectory, display: Display, callbacks: Iterable[Callback]
    ) -> None:
        self.job = job
        self.step = step = guard.step
        self.guard = guard
        self.directory = directory
        self.display = display
        self.callbacks = CallbackRunner(job, step, callbacks)
        self.logger = MetricsLogger(step, job.schedule, directory, display)
        self.saver = ModelSaver(job, step, directory)
        self.tracker = BestModelTracker(job, step, directory, self.saver)
        self.checkpointer = Checkpointer(job, step, guard, directory, self.saver, [self.tracker, self.logger])
        self.signals = SignalHandler()
        self._last_results: Mapping[str, Any] = {}  # of the latest validation in this process

    def restore_progress(self, description: Mapping[str, Any]) -> None:
        """Continue from the checkpoint with this `description`, whose tensors the train step already has."""
        self.checkpointer.restore_components(description)
        if not (self.job.data.val and has_validation_changed(description, self.job)):
            return
        if isinstance(policy := self.step.solver.lr_policy, Plateau):
            policy.reset_best_loss()
        if (metric := self.tracker.reset_best_metric()) is not None:
            self.display.print_line(
                f"  the best model so far now has a validation {self.tracker.metric_name} of {format_number(metric)}"
            )
        self.guard.take_snapshot()

    def run(self) -> None:
        """Train, and save the final checkpoint and models."""
        rank_count = f", {self.job.ranks.size} ranks" if self.job.ranks.size > 1 else ""
        self.display.print_line(f"Training {format_job_summary(self.job)}\non {self.step.net.backend.name}{rank_count}")
        self.logger.start_clock()
        self.checkpointer.reset_timer()
        try:
            with self.signals.install():
                signal_number = self._run_steps()
                # Saved before the final records, so that a longer run resumed from here equals an uninterrupted one.
                self.checkpointer.take_snapshot(save=True)
                if signal_number:
                    raise Interrupted(signal_number, self.directory.path, self.step.iteration)
                if not self.callbacks.error:
                    self._finish_run()
                if self.callbacks.error:
                    raise self.callbacks.error
        finally:
            self.tracker.save_pending()
            self.directory.complete_best_model()

    def _run_steps(self) -> int:
        """Step until the run ends or must stop. Returns the signal that any rank received, or 0."""
        self.step.is_stop_requested = lambda: bool(self.signals.last_signal)
        try:
            return self._run_iterations()
        except PassInterrupted:  # the state is that before the iteration or the validation, which a resumed run repeats
            return self.job.ranks.all_reduce_max(self.signals.last_signal)[0]
        finally:
            self.step.is_stop_requested = lambda: False

    def _run_iterations(self) -> int:
        schedule, step = self.job.schedule, self.step
        while (iteration := step.iteration) < schedule.max_iter:
            now = time.perf_counter()
            if iteration % schedule.log_interval == 0:
                self._log_training()
            if schedule.val_interval and iteration % schedule.val_interval == 0:
                self._run_validation()
            signal_number, stop_requested, is_timer_expired = self.job.ranks.all_reduce_max(
                self.signals.last_signal, self.callbacks.stop_requested, now > self.checkpointer.next_snapshot_time
            )
            if signal_number or stop_requested or self._should_stop_early():
                return signal_number
            self.checkpointer.save_if_due(bool(is_timer_expired))
            start_time, start_tokens = time.perf_counter(), step.counters.tokens
            if step_count := schedule.count_plain_steps(iteration):
                step.queue_iterations(max_count=step_count)
                self.logger.norms = {}
            else:
                self.logger.norms = step.run_measured_iteration()
            if token_count := step.counters.tokens - start_tokens:
                self.logger.record_throughput(token_count, time.perf_counter() - start_time)
            self.logger.update_progress(iteration, now)
        return 0

    def _should_stop_early(self) -> bool:
        return self.tracker.should_stop_early(self.logger.last_iterations["val"])

    def _log_training(self) -> None:
        if not self.logger.is_logged("train"):
            self._report_metrics("train", self.logger.collect_training_metrics())

    def _run_validation(self) -> None:
        if self.logger.is_logged("val"):
            return
        step = self.step
        step.synchronize()
        with step.use_evaluated_weights():
            step.broadcast_statistics()
            self._last_results = results = step.compute_validation_metrics()
            self.tracker.record_validation(results)
        self._report_metrics("val", select_scalar_metrics(results))
        if isinstance(policy := step.solver.lr_policy, Plateau):
            policy.observe(results["loss"])
            self.checkpointer.take_snapshot(save=False)  # a divergence replay must not cross a change of learning rate

    def _report_metrics(self, phase: str, metrics: Mapping[str, float]) -> None:
        if not all(map(math.isfinite, metrics.values())):
            raise self.guard.diagnose_divergence()
        self.callbacks.run_callbacks(self.logger.write_record(phase, metrics))

    def _finish_run(self) -> None:
        """Write the records of the last iteration, and the final model."""
        self._log_training()
        if self.job.schedule.val_interval:
            self._run_validation()
        with self.step.use_evaluated_weights():
            weights = self.step.weights.read_mutable()
            if self.job.schedule.val_interval:
                results = self._last_results or self.step.compute_validation_metrics()
                self.step.model.task = self.job.task.fit_validation(results)
        self.step.weights.load_mutable(weights)
        self.tracker.save_pending()
        if self.directory.is_writer:
            self.saver.save_last(weights, self.step.model.task)
        self._print_outcome()

    def _print_outcome(self) -> None:
        print_line, directory = self.display.print_line, self.directory
        metric_name, best_iteration = f"validation {self.tracker.metric_name}", self.tracker.best.iteration
        if self._should_stop_early() and self.step.iteration < self.job.schedule.max_iter:
            print_line(f"Stopped early: the {metric_name} has not improved since iteration {best_iteration}")
        print_line(f"Saved {directory.model_path} after {self.logger.elapsed_seconds:,.1f} s")
        if self.tracker.best_metric is not None and best_iteration < self.step.iteration:
            print_line(
                f"The best {metric_name} was {format_number(self.tracker.best_metric)}, at iteration {best_iteration}:"
                f"\nthat model is {directory.best_model_path}, which {directory.path} resolves to"
            )
        if self.job.data.val and (results := read_best_results(directory.path)):
            for line in self.job.task.describe_validation(results):
                print_line(line)
