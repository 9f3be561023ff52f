"""The length of a run and its intervals, in iterations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from leafsolve.base.errors import InputError, OptionError, wrap_plugin_errors
from leafsolve.config import Document
from leafsolve.config.types import Epochs, resolve_epochs
from leafsolve.data.preprocessing import TrainingData
from leafsolve.solvers import ISolver
from leafsolve.solvers.schedules import Plateau
from leafsolve.training.config import Config


@dataclass(frozen=True)
class Schedule:
    """When a run logs, validates, saves and ends."""

    iter_size: int
    iterations_per_epoch: Fraction
    max_iter: int
    log_interval: int
    val_interval: int | None  # None without validation data
    checkpoint_interval: int | None  # None if checkpoints are written by elapsed time

    @classmethod
    def from_config(cls, config: Config, data: TrainingData) -> Schedule:
        """Convert the durations of `config.train` to iterations over `data`."""
        if not data.val:
            _reject_validation_options(config)
        options = config.train
        if options.retrain and config.data.validation_fraction and isinstance(config.solver.lr_policy, Plateau):
            message = "retrain has no validation, which plateau needs: set it to false, or use another lr_policy"
            raise OptionError(message, "train", "retrain")
        iterations_per_epoch = Fraction(len(data.train), config.data.batch_size * config.solver.iter_size)

        def to_iterations(duration: int | Epochs) -> int:
            return int(resolve_epochs(duration, iterations_per_epoch))

        return cls(
            iter_size=config.solver.iter_size,
            iterations_per_epoch=iterations_per_epoch,
            max_iter=to_iterations(options.max_iter or Epochs(options.epochs or 0)),
            log_interval=to_iterations(options.log_interval),
            val_interval=to_iterations(options.val_interval or Epochs(1)) if data.val else None,
            checkpoint_interval=to_iterations(options.checkpoint_interval) if options.checkpoint_interval else None,
        )

    def count_plain_steps(self, iteration: int) -> int:
        """Return how many steps after `iteration` can be queued at once, or 0 if the next step is a logged one."""
        steps_to_log = min(self.log_interval - iteration % self.log_interval, self.max_iter - iteration)
        intervals = (self.val_interval, self.checkpoint_interval)
        return min([steps_to_log - 1, *(interval - iteration % interval for interval in intervals if interval)])

    def configure_solver(self, solver: ISolver, document: Document) -> None:
        """Resolve the durations of a new `solver.lr_policy`, which a callback may also set, and validate its rates."""
        if solver.iter_size != self.iter_size:
            raise InputError(
                f"iter_size cannot change during a run ({self.iter_size} to {solver.iter_size}): "
                "resume with the new value"
            )
        if solver.lr_policy.is_resolved:
            return
        solver.lr_policy = solver.lr_policy.resolve_lengths(self.max_iter, self.iterations_per_epoch)
        with document.locate_errors("solver", "lr_policy"), wrap_plugin_errors("lr_policy", type(solver.lr_policy)):
            for iteration in (0, self.max_iter // 2, self.max_iter - 1):
                _validate_learning_rate(solver, iteration)


def _validate_learning_rate(solver: ISolver, iteration: int) -> None:
    try:
        learning_rate = solver.rate(iteration)
    except OverflowError:
        learning_rate = math.inf
    if not 0 <= learning_rate < math.inf:
        raise OptionError(
            f"lr_policy gives the rate {learning_rate} at iteration {iteration}, expected a finite rate of 0 or more"
        )


def _reject_validation_options(config: Config) -> None:
    """Raise an OptionError for the first option that needs validation data."""
    options = [
        ("early_stopping", ("train", "early_stopping"), config.train.early_stopping),
        ("val_interval", ("train", "val_interval"), config.train.val_interval),
        ("monitor", ("train", "monitor"), config.train.monitor != "loss"),
        ("plateau", ("solver", "lr_policy"), isinstance(config.solver.lr_policy, Plateau)),
    ]
    for name, config_path, is_set in options:
        if is_set:
            raise OptionError(f"{name} needs validation, but data.val is 0: remove it, or set data.val", *config_path)
