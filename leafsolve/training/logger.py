"""Writes a run's training and validation records to the log and the display."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from leafsolve.storage.run_directory import RunDirectory
from leafsolve.training.callbacks import Record
from leafsolve.training.display import Display, Throughput
from leafsolve.training.schedule import Schedule
from leafsolve.training.train_step import TrainStep

REDRAW_SECONDS = 0.2
THROUGHPUT_ITERATIONS = 20  # the latest ones, over which the speed is averaged


class MetricsLogger:
    """Builds and writes the records of a run, and measures its elapsed time."""

    def __init__(self, step: TrainStep, schedule: Schedule, directory: RunDirectory, display: Display) -> None:
        self._step = step
        self._schedule = schedule
        self._directory = directory
        self._display = display
        self.last_iterations = {"train": 0, "val": 0}  # of the latest record of each phase
        self.norms: dict[str, float] = {}  # of the latest step
        self._last_loss: float | None = None
        self._resumed_seconds = 0.0
        self._next_redraw_time = 0.0
        self._recent_steps: deque[tuple[int, float]] = deque(maxlen=THROUGHPUT_ITERATIONS)  # tokens and seconds
        self.start_clock()

    def get_state(self) -> dict[str, Any]:
        """Return the logger's entries of a checkpoint, after flushing the log up to it."""
        return {
            "logged": self.last_iterations,
            "seconds": self.elapsed_seconds,
            "norms": self.norms,
            "log_bytes": self._directory.sync_log(),
        }

    def load_state(self, description: Mapping[str, Any]) -> None:
        """Restore what `get_state` returned."""
        self.last_iterations = description["logged"]
        self._resumed_seconds = description["seconds"]
        self.norms = description["norms"]

    def start_clock(self) -> None:
        """Count `elapsed_seconds` from now, in addition to those before the checkpoint."""
        self._start_time = time.perf_counter() - self._resumed_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def is_logged(self, phase: str) -> bool:
        """Return whether `phase` has a record for the current iteration. Iteration 0 needs none."""
        return self.last_iterations[phase] >= self._step.iteration

    def collect_training_metrics(self) -> dict[str, float]:
        """Return the values of a training record, with the mean loss since the previous one."""
        self._step.synchronize()
        counters = self._step.counters
        self._last_loss = counters.loss_sum / counters.loss_count
        return {
            "lr": self._step.solver.rate(counters.iteration - 1),
            "loss": self._last_loss,
            "seconds": round(self.elapsed_seconds, 5),
            **({"tokens": counters.tokens} if counters.tokens else {}),
            **self.norms,
        }

    def write_record(self, phase: str, metrics: Mapping[str, float]) -> Record:
        """Log and display `metrics` for the current iteration, and return the record."""
        counters = self._step.counters
        record = {"phase": phase, "iter": counters.iteration, **metrics}
        self.last_iterations[phase] = counters.iteration
        if phase == "train":
            counters.loss_sum, counters.loss_count = 0.0, 0
        if self._directory.is_writer:
            self._directory.append_record(record)
        epoch = counters.iteration / float(self._schedule.iterations_per_epoch)
        self._display.show_record(record, epoch, self._get_recent_loss(), self._get_throughput())
        return record

    def update_progress(self, iteration: int, now: float) -> None:
        """Redraw the progress bar, at most once in REDRAW_SECONDS."""
        if now > self._next_redraw_time:
            self._next_redraw_time = now + REDRAW_SECONDS
            learning_rate = self._step.solver.rate(iteration)
            loss, throughput = self._get_recent_loss(), self._get_throughput()
            self._display.update_progress(iteration, self._schedule.max_iter, loss, learning_rate, throughput)

    def record_throughput(self, token_count: int, seconds: float) -> None:
        """Record that the latest iteration took `seconds` for `token_count` tokens."""
        self._recent_steps.append((token_count, seconds))

    def _get_throughput(self) -> Throughput | None:
        if not self._recent_steps:
            return None
        token_count, seconds = map(sum, zip(*self._recent_steps, strict=True))
        remaining_count = self._schedule.max_iter - self._step.iteration
        return Throughput(token_count / seconds, remaining_count * seconds / len(self._recent_steps))

    def _get_recent_loss(self) -> float | None:
        counters = self._step.counters
        return counters.loss_sum / counters.loss_count if counters.loss_count else self._last_loss
