"""Detects NaN and infinity in a run, and replays it to find where they first appear."""

import math

from leafsolve.base.failures import DivergedError
from leafsolve.training.state import Snapshot
from leafsolve.training.train_step import TrainStep


class DivergenceGuard:
    """Keeps the latest finite snapshot of `step`. Creating it rejects a solver whose state cannot be saved."""

    def __init__(self, step: TrainStep) -> None:
        self.step = step
        self._finite_snapshot = step.snapshot_state()

    def take_snapshot(self) -> Snapshot:
        """Return a snapshot of the current state, or raise a DivergedError if it is not finite."""
        snapshot = self.step.snapshot_state()
        if not self._is_finite(snapshot):
            raise self.diagnose_divergence()
        self._finite_snapshot = snapshot
        return snapshot

    def diagnose_divergence(self) -> DivergedError:
        """Bisect the iterations since the finite snapshot, and return an error that names the first bad one."""
        self.step.is_stop_requested = lambda: False
        finite_snapshot, bad_iteration = self._finite_snapshot, self.step.iteration
        while bad_iteration - finite_snapshot.counters.iteration > 1:
            snapshot = self._replay_steps(finite_snapshot, (finite_snapshot.counters.iteration + bad_iteration) // 2)
            if self._is_finite(snapshot):
                finite_snapshot = snapshot
            else:
                bad_iteration = snapshot.counters.iteration
        self.step.restore_state(finite_snapshot)
        location = self.step.locate_non_finite_value()
        if location is None:
            name = self._replay_steps(finite_snapshot, bad_iteration).find_non_finite_tensor()
            location = f"the update of {name.partition('/')[2]}" if name else "the loss on the validation data"
        return DivergedError(
            f"training diverged at iteration {bad_iteration}: NaN or infinity first appears in {location}. "
            "Lower solver.base_lr, set solver.clip_gradients, or scale the data. Earlier checkpoints are kept"
        )

    def _is_finite(self, snapshot: Snapshot) -> bool:
        return math.isfinite(snapshot.counters.loss_sum) and not snapshot.find_non_finite_tensor()

    def _replay_steps(self, start: Snapshot, end_iteration: int) -> Snapshot:
        self.step.restore_state(start)
        while self.step.iteration < end_iteration:
            self.step.queue_iterations()
        return self.step.snapshot_state()
