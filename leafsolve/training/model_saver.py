"""Writes a run's model files, with as few copies of its frozen tensors as possible."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.checkpoint_tensors import add_group_prefix
from leafsolve.base.files import try_hard_link
from leafsolve.base.tensor_files import map_tensors, write_tensors
from leafsolve.storage.model_file import ModelFile, describe_model, write_model
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.tasks import Task
from leafsolve.training.job import Job
from leafsolve.training.train_step import TrainStep

MIN_SHARED_BYTES = 2**26  # fewer frozen bytes are simply written to each file


class ModelSaver:
    """Saves the models of `step` in `directory`, each from its mutable weights and the frozen ones on the device.

    With many frozen bytes, the best model refers to the checkpoints' frozen file until the run stops. That file then
    becomes a hard link to the last model, and so does the best model if it is the same.
    """

    def __init__(self, job: Job, step: TrainStep, directory: RunDirectory) -> None:
        self._job = job
        self._step = step
        self._directory = directory
        self._frozen_file: str | None = None

    @cached_property
    def model_description(self) -> dict[str, Any]:
        """The metadata of the run's model, without the preprocessing, which the job's identity holds."""
        metadata = describe_model(self._job.graph, self._job.data.preprocessing, self._job.task)
        del metadata["preprocessing"]
        return metadata

    @property
    def _shares_frozen_file(self) -> bool:
        return self._step.weights.frozen_bytes >= MIN_SHARED_BYTES

    def write_frozen_once(self) -> str | None:
        """Return the name of the file of the frozen tensors, if there are any. The first call writes it."""
        if not self._step.weights.frozen_names:
            self._frozen_file = None
        elif not self._frozen_file:
            tensors = add_group_prefix("net", self._step.weights.get_frozen())
            self._frozen_file = self._directory.checkpoints.write_frozen(tensors)
        return self._frozen_file

    def save_best(self, mutable_weights: Mapping[str, Array], task: Task) -> None:
        partial_path = self._directory.checkpoints.best_path
        if self._shares_frozen_file:
            model_description = self.model_description | {"task": task.to_config()}
            description = {"model": model_description, "preprocessing": self._job.identity["preprocessing"]}
            description |= {"counters": {}, "frozen_file": self.write_frozen_once()}
            write_tensors(partial_path, add_group_prefix("net", mutable_weights), {"checkpoint": description})
            self._directory.best_model_path.unlink(missing_ok=True)
        else:
            self._write_model(self._directory.best_model_path, mutable_weights, task)
            partial_path.unlink(missing_ok=True)

    def save_last(self, mutable_weights: Mapping[str, Array], task: Task) -> None:
        directory = self._directory
        self._write_model(directory.model_path, mutable_weights, task)
        if not (self._shares_frozen_file and self._frozen_file):
            return
        try_hard_link(directory.model_path, directory.checkpoints.directory / self._frozen_file)
        if self._is_best(mutable_weights) and try_hard_link(directory.model_path, directory.best_model_path):
            directory.checkpoints.best_path.unlink()

    def _is_best(self, mutable_weights: Mapping[str, Array]) -> bool:
        path = self._directory.checkpoints.best_path
        if not path.exists():
            return False
        tensors = map_tensors(path)[0]
        return all(np.array_equal(tensors[f"net/{name}"], array) for name, array in mutable_weights.items())

    def _write_model(self, path: Path, mutable_weights: Mapping[str, Array], task: Task) -> None:
        weights = self._step.weights.add_frozen(mutable_weights)
        write_model(path, ModelFile(self._step.net.graph, weights, self._job.data.preprocessing, task))
