"""Tracks the model with the best value of `train.monitor`, and decides when to stop early."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.base.tensor_files import map_tensors
from leafsolve.config.types import Epochs, resolve_epochs
from leafsolve.storage.model_file import read_model, write_model
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.storage.run_files import write_best_results
from leafsolve.tasks.metrics import select_scalar_metrics
from leafsolve.training.job import Job
from leafsolve.training.model_saver import ModelSaver
from leafsolve.training.train_step import TrainStep

TIE_BREAK_WEIGHT = 1e-9  # of the loss, which ranks models with equal metrics


@dataclass
class BestValidation:
    """The best validation so far. Checkpoints save the fields by name."""

    loss: float | None = None  # the monitored metric, negated if higher is better
    iteration: int = 0
    validations_since: int = 0
    rescored: int = 0  # the iteration at which the validation data or the loss last changed


def validate_monitor(job: Job, step: TrainStep) -> None:
    """Raise an OptionError unless validation reports the metric `train.monitor`."""
    name = job.config.train.monitor
    if name in ("loss", *job.graph.criterion_weights):
        return
    metric_names = select_scalar_metrics(step.compute_validation_metrics())
    if name not in metric_names:
        with job.document.locate_errors("train"):
            raise OptionError(f"validation has no metric '{name}' {format_suggestion(name, metric_names)}", "monitor")


class BestModelTracker:
    """Keeps the weights of the best validation in memory until `save_pending` writes them."""

    def __init__(self, job: Job, step: TrainStep, directory: RunDirectory, saver: ModelSaver) -> None:
        self._saver = saver
        self._job = job
        self._step = step
        self._directory = directory
        self.metric_name = job.config.train.monitor
        self._sign = 1 if self.metric_name in job.minimized_metrics else -1
        self.best = BestValidation()
        self._pending_weights: dict[str, Array] | None = None
        self._pending_results: Mapping[str, Any] = {}

    def get_state(self) -> dict[str, Any]:
        """Return the tracker's entries of a checkpoint, after saving the model that they describe."""
        self.save_pending()
        return {"best": asdict(self.best)}

    def load_state(self, description: Mapping[str, Any]) -> None:
        """Restore what `get_state` returned, unless the job no longer has validation data."""
        if self._job.data.val:
            self.best = BestValidation(**description["best"])

    @property
    def best_metric(self) -> float | None:
        return None if self.best.loss is None else self._sign * self.best.loss

    def _compute_cost(self, results: Mapping[str, Any]) -> float:
        """Return the value to minimize. A net's only loss is reported as `loss`, whatever its layer's name."""
        loss = results["loss"]
        metric = results.get(self.metric_name, loss)
        return float(metric if self._sign > 0 else TIE_BREAK_WEIGHT * loss - metric)

    def record_validation(self, results: Mapping[str, Any]) -> None:
        """Keep the net's current weights if their validation `results` are the best so far."""
        self.best.validations_since += 1
        cost = self._compute_cost(select_scalar_metrics(results))
        if cost < (math.inf if self.best.loss is None else self.best.loss):
            self.best = BestValidation(cost, self._step.iteration)
            self._pending_weights = self._step.weights.read_mutable()
            self._pending_results = results

    def reset_best_metric(self) -> float | None:
        """Evaluate `best.safetensors` on changed validation data, and reset the early-stopping counters.

        Returns the monitored metric of that model, or None if there is no such file.
        """
        self.best = BestValidation(iteration=self.best.iteration, rescored=self._step.iteration)
        path = self._directory.best_model_path
        weights = self._job.ranks.broadcast_result(
            lambda: self._step.weights.select_changes(map_tensors(path)[0]) if path.exists() else None
        )
        if weights is None:
            return None
        with self._step.weights.use_values(weights):
            results = self._step.compute_validation_metrics()
        cost = self._compute_cost(results)
        self.best.loss = cost if math.isfinite(cost) else None
        if self.best.loss is not None and self._directory.is_writer:
            self._refit_best_task(results)
        return self._sign * cost

    def _refit_best_task(self, results: Mapping[str, Any]) -> None:
        """Update `best.json`, and the task in `best.safetensors`, with that model's new validation `results`."""
        path, task = self._directory.best_model_path, self._job.task.fit_validation(results)
        model = read_model(path)
        if model.task.to_config() != task.to_config():
            write_model(path, model._replace(task=task))
        write_best_results(self._directory.path, results)

    def should_stop_early(self, last_validation_iteration: int) -> bool:
        """Return whether the monitored metric has not improved for `train.early_stopping`."""
        limit = self._job.config.train.early_stopping
        if isinstance(limit, Epochs):
            iterations_since = last_validation_iteration - max(self.best.iteration, self.best.rescored)
            return iterations_since >= int(resolve_epochs(limit, self._job.schedule.iterations_per_epoch))
        return limit is not None and self.best.validations_since >= limit

    def save_pending(self) -> None:
        """Save the best model and `best.json`, if that model has changed and is finite."""
        weights, self._pending_weights = self._pending_weights, None
        if weights and self._directory.is_writer and all(np.isfinite(array).all() for array in weights.values()):
            self._saver.save_best(weights, self._job.task.fit_validation(self._pending_results))
            write_best_results(self._directory.path, self._pending_results)
