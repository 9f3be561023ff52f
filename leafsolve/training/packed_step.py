"""The train step for conversations, which are packed into as many passes as an iteration needs."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from leafsolve.base.memory import release_unused_memory
from leafsolve.data.chat.dataset import ConversationDataset
from leafsolve.data.stream import SampleStream
from leafsolve.net.graph import NetGraph
from leafsolve.net.packed_passes import PackedPasses, select_row_lengths
from leafsolve.net.packing import PackedSequences, pack_sequences
from leafsolve.ops import Backend, Op
from leafsolve.training.job import Job
from leafsolve.training.train_step import TrainStep


def create_training_passes(job: Job, graph: NetGraph, backend: Backend) -> PackedPasses:
    """Return the passes of `graph`, with rows that hold every training and validation conversation of `job`."""
    datasets = [data for data in (job.data.train, job.data.val) if isinstance(data, ConversationDataset)]
    token_counts = np.concatenate([data.token_counts for data in datasets])
    group_size = job.config.data.batch_size * job.config.solver.iter_size
    row_lengths = select_row_lengths(graph, backend, token_counts, group_size)
    with job.document.locate_errors("net"):
        return PackedPasses(graph, backend, row_lengths, job.ranks, training=True, seed=job.config.seed)


class PackedTrainStep(TrainStep):
    """Each update has the gradient of the mean loss over the labelled tokens of all its conversations."""

    def _prepare_passes(self) -> None:
        job = self._job
        assert isinstance(job.data.train, ConversationDataset)
        self._data = job.data.train
        self._stream = SampleStream(self._data, job.config.seed, job.config.data.shuffle, None)
        self._group_size = job.config.data.batch_size * self.solver.iter_size
        self.passes = create_training_passes(job, self.net.graph, self.net.backend)
        with job.solver_error_context():
            self.solver.init(self.net)
        self.passes.compile_programs()
        release_unused_memory()  # of the traces, the plans and the compiler

    def _pack_next_iteration(self) -> list[PackedSequences]:
        indices, _ = self._stream.draw_indices(self.counters.samples, self._group_size)
        return pack_sequences(map(self._data.get_conversation, indices.tolist()), self.passes.row_lengths)

    def _compute_gradients(
        self, packs: list[PackedSequences], first_number: int, is_stop_requested: Callable[[], bool] = lambda: False
    ) -> float:
        """Replace the gradients by those of `packs`, which count as one pass for the solver, and return the loss."""
        table, backend = self.net.table, self.net.backend
        table.discard_gradients()
        table.materialize_gradients()
        self.passes.is_stop_requested = is_stop_requested
        loss = self.passes.add_gradients(packs, first_number)
        table.begin_pass()
        if self.ranks.size > 1:
            gradients = table.trained_gradients
            backend.write(gradients, self.ranks.all_reduce_sum(backend.read(gradients)), copy=False)
        return loss

    def _queue_updates(self, max_count: int) -> None:
        counters, packs = self.counters, self._pack_next_iteration()
        compute_gradients = partial(self._compute_gradients, packs, counters.passes + 1)
        loss = compute_gradients(self.is_stop_requested)
        self.net.table.replays[:] = [compute_gradients]
        with self._job.solver_error_context():
            self.solver.compute_update(self.net, counters.iteration)
        counters.iteration += 1
        counters.samples += self._group_size
        counters.passes += len(packs)
        counters.tokens += sum(pack.length - pack.free_count for pack in packs)
        counters.loss_sum += loss
        counters.loss_count += 1

    @cached_property
    def _validation_passes(self) -> PackedPasses:
        """The training passes where possible, which saves a compilation and a second copy of prepacked weights."""
        if not self.passes.has_training_behavior:
            return self.passes
        return PackedPasses(self.net.graph, self.net.backend, self.passes.row_lengths, self.ranks)

    def compute_validation_metrics(self) -> dict[str, Any]:
        data, passes = self._job.data.val, self._validation_passes
        assert isinstance(data, ConversationDataset)
        passes.is_stop_requested = self.is_stop_requested
        return passes.evaluate(list(map(data.get_conversation, range(len(data)))))

    def locate_non_finite_value(self) -> str | None:
        if not np.isfinite(self._compute_gradients(self._pack_next_iteration(), self.counters.passes + 1)):
            return "the loss"
        table = self.net.table
        for parameter in reversed(table.trained):
            if not np.isfinite(table.get_gradient(parameter).numpy()).all():
                return f"the gradient of {parameter.name}"
        return None

    def list_weighted_ops(self) -> list[tuple[list[Op], float]]:
        counters, passes = self.counters, self.passes
        body_length = passes.row_lengths[0]
        tokens = counters.tokens / counters.iteration
        labels = tokens * self._data.label_counts.sum() / self._data.token_counts.sum()
        parts = (passes.trace_body(body_length), tokens / body_length), (passes.head, labels / passes.chunk_size)
        return [([op for ops in trace.phases for op in ops], weight) for trace, weight in parts]
