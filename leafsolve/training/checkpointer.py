"""Decides when a run's state is copied from the device, and saves it as checkpoints."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.checkpoint_tensors import add_group_prefix, select_model_weights
from leafsolve.storage.checkpoints import Checkpoint
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.training.divergence import DivergenceGuard
from leafsolve.training.job import Job
from leafsolve.training.model_saver import ModelSaver
from leafsolve.training.state import Snapshot
from leafsolve.training.train_step import TrainStep

MIN_SNAPSHOT_SECONDS = 10.0  # between snapshots, which by default are the checkpoints
MAX_SNAPSHOT_FRACTION = 0.01  # of the run's time


class Checkpointable(Protocol):
    """A part of a run whose state checkpoints save as JSON, under keys of its own."""

    def get_state(self) -> dict[str, Any]:
        """Return the entries to add to a checkpoint's description. It is called on rank 0 only."""

    def load_state(self, description: Mapping[str, Any]) -> None:
        """Restore the state from a checkpoint's `description`."""


class Checkpointer:
    """Saves the tensors of `step` and the state of each of `components`. Frozen tensors are written once."""

    def __init__(
        self,
        job: Job,
        step: TrainStep,
        guard: DivergenceGuard,
        directory: RunDirectory,
        saver: ModelSaver,
        components: Sequence[Checkpointable],
    ) -> None:
        self._job = job
        self._step = step
        self._guard = guard
        self._directory = directory
        self._components = components
        self._saver = saver
        self.reset_timer()

    def reset_timer(self, snapshot_seconds: float = 0.0) -> None:
        """Set `next_snapshot_time`, given the duration of the latest snapshot."""
        delay = max(MIN_SNAPSHOT_SECONDS, snapshot_seconds / MAX_SNAPSHOT_FRACTION)
        self.next_snapshot_time = time.perf_counter() + delay

    def restore_components(self, description: Mapping[str, Any]) -> None:
        """Restore each component from the `description` of a checkpoint."""
        for component in self._components:
            component.load_state(description)

    def save_if_due(self, is_timer_expired: bool) -> None:
        """Save at each `checkpoint_interval`, or without one, whenever the timer expires."""
        interval, iteration = self._job.schedule.checkpoint_interval, self._step.iteration
        if interval and iteration and iteration % interval == 0:
            self.take_snapshot(save=True)
        elif is_timer_expired or not self._step.is_loss_finite:
            self.take_snapshot(save=not interval)

    def take_snapshot(self, save: bool) -> None:
        """Copy the state from the device, verify that it is finite, and with `save`, write it as a checkpoint."""
        self._step.synchronize()
        is_writing = save and self._directory.is_writer
        start_time = time.perf_counter()
        snapshot = self._guard.take_snapshot()
        model_tensors = self._read_model_tensors(snapshot) if save else {}
        if is_writing:
            frozen_start_time = time.perf_counter()
            frozen_file = self._saver.write_frozen_once()
            start_time += time.perf_counter() - frozen_start_time  # does not recur, so it must not delay the next one
            self._write_checkpoint(snapshot, model_tensors, frozen_file)
        if save or self._job.schedule.checkpoint_interval:
            self.reset_timer(time.perf_counter() - start_time)

    def _read_model_tensors(self, snapshot: Snapshot) -> dict[str, Array]:
        """Return the evaluated weights that `snapshot` does not hold, such as the averages of ScheduleFree."""
        with self._step.use_evaluated_weights():
            weights = self._step.weights.read_mutable()
        known_weights = select_model_weights(snapshot.tensors, snapshot.counters.averaged)
        differences = {name: array for name, array in weights.items() if not np.array_equal(array, known_weights[name])}
        return add_group_prefix("model", differences)

    def _write_checkpoint(
        self, snapshot: Snapshot, model_tensors: Mapping[str, Array], frozen_file: str | None
    ) -> None:
        description = self._job.identity | {"counters": asdict(snapshot.counters), "frozen_file": frozen_file}
        description["model"] = self._saver.model_description
        for component in self._components:
            description |= component.get_state()
        checkpoint = Checkpoint({**snapshot.tensors, **model_tensors}, description)
        self._directory.checkpoints.write(snapshot.counters.iteration, checkpoint, self._job.config.train.keep)
