"""Sets up a job without a device, to find the errors of its plug-ins."""

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.stored_arrays import StoredArray
from leafsolve.data.chat.dataset import ConversationDataset
from leafsolve.net.net import Net
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import ReferenceBackend, Tensor
from leafsolve.training.job import Job
from leafsolve.training.packed_step import create_training_passes


class NullBackend(ReferenceBackend):
    """A backend that discards what is written to it, so that it can set up a net of any size."""

    def write(self, tensor: Tensor, array: ArrayLike, copy: bool = True) -> None:
        pass


def create_placeholder_weights(job: Job) -> dict[str, StoredArray]:
    """Return the mapped tensors of `train.weights`, and zeros without memory for the other trained parameters."""
    trained = [parameter for parameter in job.graph.parameters.values() if parameter.is_trained]
    zeros = {parameter.name: np.broadcast_to(np.float32(0), parameter.shape) for parameter in trained}
    return {**zeros, **job.load_initial_weights()}


def dry_run(job: Job) -> None:
    """Trace the passes and the solver of `job`."""
    net = Net.from_graph(job.graph, NullBackend(), weights=create_placeholder_weights(job))
    if isinstance(job.data.train, ConversationDataset):
        create_training_passes(job, net.graph, net.backend)
    else:
        with job.document.locate_errors("net"):
            TrainingTrace(net.graph)
    with job.solver_error_context():
        job.config.solver.init(net)
