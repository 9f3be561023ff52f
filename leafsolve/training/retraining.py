"""`train.retrain`: a second run on all of the training data, whose length follows from the best validation."""

from bisect import bisect_left

import numpy as np

from leafsolve.solvers import ISolver
from leafsolve.storage.checkpoints import Checkpoint
from leafsolve.storage.model_file import read_model, write_model
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.tasks import Task
from leafsolve.training.job import Job
from leafsolve.training.resuming import compare_data

VALIDATION_DATA_OPTIONS = ("val", "folds", "fold", "threshold")
REPLACED_TRAIN_OPTIONS = ("retrain", "max_iter", "epochs", "val_interval", "early_stopping", "monitor")
MAX_SAMPLED_RATES = 256


def find_equivalent_length(job: Job, iteration_count: int) -> int:
    """Return the length at which the learning rates of `job` sum to those of its first `iteration_count` iterations.

    A schedule that decays over the run is then completed, and moves the weights as far as those iterations did.
    """
    solver, schedule = ISolver.from_config(job.resolved_config["solver"]), job.schedule
    policy = solver.lr_policy

    def sum_rates(count: int, max_iter: int) -> float:
        solver.lr_policy = policy.resolve_lengths(max_iter, schedule.iterations_per_epoch)
        iterations = np.linspace(0, count - 1, min(count, MAX_SAMPLED_RATES), dtype=int).tolist()
        return count * float(np.mean(list(map(solver.rate, iterations))))

    expected_sum = sum_rates(iteration_count, schedule.max_iter)
    return bisect_left(
        range(schedule.max_iter), expected_sum, iteration_count, key=lambda count: sum_rates(count, count)
    )


def create_retraining_job(job: Job, best_iteration: int) -> Job:
    """Return `job` without validation, with its preprocessing, and with the epochs that match `best_iteration`."""
    config = job.resolved_config
    data = {key: value for key, value in config["data"].items() if key not in VALIDATION_DATA_OPTIONS}
    options = {key: value for key, value in config["train"].items() if key not in REPLACED_TRAIN_OPTIONS}
    config = config | {
        "data": data | {"train": job.config.data.train, "val": 0},
        "train": options
        | {"epochs": float(find_equivalent_length(job, best_iteration) / job.schedule.iterations_per_epoch)},
    }
    return Job(config, checkpoint=job.identity)


def is_checkpoint_of(checkpoint: Checkpoint, job: Job) -> bool:
    """Return whether `checkpoint` has the config and the samples of `job`."""
    description = checkpoint.description
    return description["config"] == job.resolved_config and not compare_data(description, job).train


def save_retrained_model(directory: RunDirectory, retraining: RunDirectory) -> Task:
    """Save the model of `retraining` in `directory`. Return its task, which has the best model's calibration."""
    task = read_model(directory.best_model_path).task
    write_model(directory.retrained_model_path, read_model(retraining.model_path)._replace(task=task))
    return task
