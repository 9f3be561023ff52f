"""Runs the user's callbacks on each record of the log."""

from collections.abc import Callable, Iterable
from typing import Any

from leafsolve.training.job import Job
from leafsolve.training.train_step import TrainStep

Record = dict[str, Any]  # one line of metrics.jsonl
Callback = Callable[[Record], object]


class StopTraining(Exception):
    """Raise it in a callback to end the run as if it had reached its length."""


class CallbackRunner:
    """Calls `callbacks`, applies their changes to the solver, and defers their errors until the run is saved."""

    def __init__(self, job: Job, step: TrainStep, callbacks: Iterable[Callback]) -> None:
        self._job = job
        self._step = step
        self._callbacks = list(callbacks)
        step.stores_gradients |= bool(self._callbacks)
        self.stop_requested = False
        self.error: BaseException | None = None  # the first that a callback raised

    def run_callbacks(self, record: Record) -> None:
        """Pass `record` to each callback."""
        for callback in self._callbacks:
            try:
                with self._step.net.table.expose_previous_gradients():
                    callback(record)
                self._job.schedule.configure_solver(self._step.solver, self._job.document)
                self._step.recompile_if_solver_changed()
            except StopTraining:
                self.stop_requested = True
            except BaseException as error:
                self.stop_requested = True
                self.error = self.error or error
