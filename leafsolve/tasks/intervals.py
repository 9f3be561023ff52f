"""The interface of the tasks that give prediction intervals."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.tasks.base import Task
from leafsolve.tasks.calibration import Calibration, IntervalBasis

CALIBRATION_KEY = "interval_calibration"  # in the results of a validation


class IntervalTask(Task, abstract=True):
    """A task with numeric targets, whose metrics report a `Calibration` under `CALIBRATION_KEY`."""

    calibration: Calibration | None = None

    def fit_validation(self, results: Mapping[str, Any]) -> Task:
        config = results.get(CALIBRATION_KEY)
        return self.model_copy(update={"calibration": Calibration.from_config(config) if config else None})

    def get_margins(self, level: float) -> Array:
        """Return the argument of `IntervalBasis.widen` for intervals that cover the fraction `level` of targets."""
        if not 0 < level < 1:
            raise InputError(f"the level of an interval should be between 0 and 1, such as 0.9, not {level}")
        if not self.calibration:
            raise InputError(
                "the model has no calibration for intervals, since it had no validation data, is a checkpoint or an "
                "import, or is of an earlier release: train it again with `--set data.val=0.1`, and use that run"
            )
        return self.calibration.get_margins(level)

    def compute_interval_basis(self, predictions: Array, dataset: Dataset, start: int) -> IntervalBasis:
        """Return the uncalibrated intervals of `predictions`, those of the samples of `dataset` from `start` on."""
        raise NotImplementedError

    def read_targets(self, preprocessing: Preprocessing, dataset: Dataset) -> Array:
        """Return the targets of `dataset` in their own units, with NaN for a missing one."""
        raise NotImplementedError

    def write_columns(
        self, file: TextIO, batches: Iterable[Mapping[str, Array]], preprocessing: Preprocessing, dataset: Dataset
    ) -> None:
        """Write CSV from `batches`, each of which has `prediction`, and optionally `lower` and `upper`."""
        raise NotImplementedError


def describe_calibration(calibration: Calibration | None) -> dict[str, Any]:
    """Return the entry of a validation's results that `IntervalTask.fit_validation` reads."""
    return {CALIBRATION_KEY: calibration.to_config()} if calibration else {}


def require_interval_task(task: Task) -> IntervalTask:
    """Return `task`, or raise `InputError` if it has no intervals."""
    if not isinstance(task, IntervalTask):
        raise InputError(f"only a regression or a forecast has intervals, but the model's task is {task.name}")
    return task
