"""Sends batches to the device in chunks, and reads their losses back one chunk later."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.augmenter import Augmenter
from leafsolve.data.stream import SampleStream
from leafsolve.net.bucketing import find_length_buckets
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import TrainingTrace, Truncation
from leafsolve.net.validation import validate_batch_indices
from leafsolve.ops import Backend
from leafsolve.training.device_dataset import DeviceDataset
from leafsolve.training.job import Job
from leafsolve.training.mixup import build_mixup_graph, count_label_classes
from leafsolve.training.state import Counters
from leafsolve.training.trainable_subgraph import TrainableSubgraph

# The limits of a chunk. Its work bounds the latency of a signal.
MAX_CHUNK_FLOATS = 2**20
MAX_CHUNK_WORK = 10**10
MAX_RESIDENT_CHUNK_WORK = 10**11  # on a GPU that holds the data
MAX_SLOTS = 256


def _count_slots(graph: NetGraph, iter_size: int, is_resident: bool) -> int:
    """Return the batches in a chunk: whole iterations, and equal on all ranks, so that they read a loss together."""
    batch_floats = sum(map(math.prod, graph.input_shapes.values()))
    step_work = 3 * graph.work_estimate
    if is_resident:  # a chunk is only sample indices
        slot_count = min(MAX_SLOTS, MAX_RESIDENT_CHUNK_WORK // step_work)
    else:
        slot_count = min(MAX_SLOTS, MAX_CHUNK_FLOATS // batch_floats, MAX_CHUNK_WORK // step_work)
    return max(slot_count // iter_size, 1) * iter_size


class BatchLoader:
    """Fills the batch slots of `trace`, and adds the losses of completed passes to `counters`."""

    def __init__(
        self, job: Job, backend: Backend, subgraph: TrainableSubgraph, allow_device_dataset: bool = True
    ) -> None:
        options, train_data = job.config.data, subgraph.data.train
        self.graph, augmenter = subgraph.graph, None
        if options.augment:
            inputs = subgraph.data.preprocessing.array_input
            augmenter = Augmenter(options.augment, train_data, inputs, count_label_classes(self.graph))
            if options.augment.mixup:
                self.graph = build_mixup_graph(self.graph, train_data)
        self.backend = backend
        self.batch_size = options.batch_size
        self.shard = job.shard
        fits_on_device = DeviceDataset.estimate_bytes(train_data) <= backend.max_dataset_bytes
        needs_host = train_data.is_lazy or (augmenter and augmenter.needs_host)
        is_resident = allow_device_dataset and fits_on_device and not needs_host
        self.slot_count = _count_slots(self.graph, job.config.solver.iter_size, is_resident and not self.shard)
        self.stream = SampleStream(train_data, job.config.seed, options.shuffle, augmenter)
        self.device_dataset = None
        if is_resident:
            local_batch_size = len(self.shard.computed_range) if self.shard else self.batch_size
            self.device_dataset = DeviceDataset(self.stream, self.slot_count, local_batch_size)
        gather = self.device_dataset.gather_element if self.device_dataset else None
        arguments = self.graph, self.slot_count, self.shard, train_data.pixel_scaling, gather
        self._create_trace = partial(TrainingTrace, *arguments, accumulates=job.config.solver.iter_size > 1)
        with job.document.locate_errors("net"):
            self.trace = self._create_trace()
        # The sequence lengths of a lazy dataset can change with each read, so its batches are not bucketed.
        self._buckets = None if train_data.is_lazy else find_length_buckets(self.graph)
        self.truncations: list[Truncation] = [()] * self.slot_count  # the sequence-length bucket of each slot's batch
        self._pending_reads: deque[tuple[Callable[[], Array], slice]] = deque()
        self.restore_counters(Counters())

    def get_trace(self, truncation: Truncation) -> TrainingTrace:
        """Return the trace for batches of the sequence-length bucket `truncation`."""
        return self._create_trace(truncation, self.trace) if truncation else self.trace

    def list_truncations(self) -> list[Truncation]:
        """Return the sequence-length buckets of the first batches, which predict those of the run."""
        return list(dict.fromkeys(self._choose_truncations(0, MAX_SLOTS)))

    def _choose_truncations(self, offset: int, batch_count: int) -> list[Truncation]:
        """Return each batch's bucket. It holds the samples of all ranks, so that random layers match one process."""
        if not self._buckets:
            return [()] * batch_count
        indices = self.stream.draw_indices(offset, batch_count * self.batch_size)[0]
        max_lengths = self._buckets.get_bucket_lengths(self.stream.data, indices).reshape(batch_count, -1).max(axis=1)
        return list(map(self._buckets.get_truncation, max_lengths.tolist()))

    def restore_counters(self, counters: Counters) -> None:
        """Continue from `counters`, and discard the staged batches and unread losses."""
        self.counters = counters
        self._next_slot = self._first_unread_slot = self.slot_count
        self._pending_reads.clear()

    def read_batches(self, offset: int, batch_count: int) -> dict[str, Array]:
        """Return this rank's samples of `batch_count` batches, from `offset` in the stream."""
        selection = (offset, batch_count * self.batch_size, self._select_local(batch_count))
        batches = self.stream.read_samples(*selection)
        data = self.stream.data
        if data.is_lazy:  # random transforms may give labels that the scan before training did not see
            sample_indices = data.get_source_indices(self.stream.draw_indices(*selection)[0])
            validate_batch_indices(data.source, batches, sample_indices, self.graph.index_constraints)
        return batches

    def read_spread_batches(self, max_count: int) -> Iterator[dict[str, Array]]:
        """Yield this rank's samples of up to `max_count` batches, evenly spaced over the first epoch."""
        epoch_batch_count = math.ceil(len(self.stream.data) / self.batch_size)
        batch_count = min(max_count, epoch_batch_count)
        for index in range(batch_count):
            yield self.read_batches(index * epoch_batch_count // batch_count * self.batch_size, 1)

    def _select_local(self, batch_count: int) -> Array | slice:
        """Return the indices of this rank's samples within `batch_count` consecutive batches."""
        if not self.shard:
            return slice(None)
        indices = np.arange(batch_count * self.batch_size).reshape(batch_count, -1)
        return indices[:, self.shard.computed_range].ravel()

    def advance_slot(self) -> int:
        """Return the slot of the next batch. A pass must be queued on it before the next call."""
        if self._next_slot == self.slot_count:
            self._stage_chunk()
        self.counters.passes += 1
        self.counters.samples += self.batch_size
        self._next_slot += 1
        return self._next_slot - 1

    def _stage_chunk(self) -> None:
        """Prepare the next chunk while the device works on the current one, and then send it."""
        offset, sample_count = self.counters.samples, self.slot_count * self.batch_size
        if self.device_dataset:
            indices, parameters = self.stream.draw_indices(offset, sample_count, self._select_local(self.slot_count))
            send_chunk = partial(self.device_dataset.stage_selection, self.backend, indices, parameters)
        else:
            send_chunk = partial(self.trace.upload_batches, self.backend, self.read_batches(offset, self.slot_count))
        self.truncations = self._choose_truncations(offset, self.slot_count)
        self.collect_losses(max_pending=1)
        send_chunk()
        self._next_slot = self._first_unread_slot = 0

    def can_extend_series(self, slot: int) -> bool:
        """Return whether the batch after `slot` is already on the device, in the same sequence-length bucket."""
        return slot + 1 < self.slot_count and self.truncations[slot + 1] == self.truncations[slot]

    def collect_losses(self, max_pending: int = 0) -> None:
        """Request the losses of the queued passes, and wait for all but the latest `max_pending` requests."""
        if self._first_unread_slot < self._next_slot:
            slots = slice(self._first_unread_slot, self._next_slot)
            self._pending_reads.append((self.backend.read_async(self.trace.losses), slots))
            self._first_unread_slot = self._next_slot
        while len(self._pending_reads) > max_pending:
            read_losses, slots = self._pending_reads.popleft()
            for loss in read_losses()[slots].tolist():  # one by one, so that the sum does not depend on the grouping
                self.counters.loss_sum += loss
                self.counters.loss_count += 1
