"""Selects the train step for a job's data."""

from collections.abc import Mapping

from leafsolve.base.stored_arrays import StoredArray
from leafsolve.data.chat.dataset import ConversationDataset
from leafsolve.ops import Backend
from leafsolve.training.batched_step import BatchedTrainStep
from leafsolve.training.job import Job
from leafsolve.training.packed_step import PackedTrainStep
from leafsolve.training.train_step import TrainStep


def create_train_step(job: Job, weights: Mapping[str, StoredArray], backend: Backend | None = None) -> TrainStep:
    """Return the compiled iteration of `job`. The arguments are those of `TrainStep`."""
    step_type = PackedTrainStep if isinstance(job.data.train, ConversationDataset) else BatchedTrainStep
    return step_type(job, weights, backend)
