"""Prediction and evaluation for any number of samples."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array, ChannelScaling, Dataset
from leafsolve.compiler.layout import next_power_of_two
from leafsolve.net.bucketing import find_candidate_buckets, trace_if_exact
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import Trace, Truncation
from leafsolve.net.validation import validate_dataset, validate_soft_labels
from leafsolve.ops import Backend, Program, Shape, Tensor, axis
from leafsolve.ops.tensor import treat_as_constant

MAX_BATCH_ACTIVATIONS = 2**21  # a small net is evaluated in larger batches than it trains on, up to this size
MAX_BATCH_SIZE = 256
BULK_BATCH_SIZE = 2048  # for predicting many samples with a net so small that the host would be the bottleneck
MIN_BULK_SAMPLES = 8 * BULK_BATCH_SIZE  # so that the padding of the last batch is a small part
MIN_BATCH_WORK = 2**21  # multiplications; a smaller batch would save less time than a call takes, so none is compiled
RESERVED_KEYS = ("phase", "iter", "loss", "samples")  # of a validation log entry; a layer of that name gets a prefix


class _CompiledPass(NamedTuple):
    trace: Trace
    program: Program
    results: list[Tensor]


class EvaluationPass:
    """An evaluation pass that returns the outputs `output_names`, and then with `has_criteria` their terms.

    The terms have the shape (criterion, total or count, sample). If the first loss excludes padded positions, their
    lengths precede the terms. Each length bucket is compiled on first use. The other arguments are those of `Trace`.
    """

    def __init__(
        self, graph: NetGraph, backend: Backend, batch_size: int, output_names: Sequence[str], has_criteria: bool,
        pixel_scaling: Iterable[tuple[str, ChannelScaling]] = (),
    ) -> None:  # fmt: skip
        self._graph = graph
        self._backend = backend
        self._batch_size = batch_size
        self._output_names = output_names
        self._has_criteria = has_criteria
        self._buckets = find_candidate_buckets(graph)
        self._create_trace = partial(Trace, graph, False, batch_size, pixel_scaling=dict(pixel_scaling))
        self._compiled_passes: dict[Truncation, _CompiledPass] = {}

    def _get_compiled_pass(self, truncation: Truncation) -> _CompiledPass:
        """Return the pass for `truncation`, which is the untruncated one if the results would differ."""
        if truncation not in self._compiled_passes:
            trace = self._trace_pass(truncation)
            self._compiled_passes[truncation] = self._compile_pass(trace) if trace else self._get_compiled_pass(())
        return self._compiled_passes[truncation]

    def _trace_pass(self, truncation: Truncation) -> Trace | None:
        if not (self._buckets and truncation):
            return self._create_trace()
        full_trace = self._create_trace() if self._graph.topology.tape.noise_shapes else None
        create_trace = partial(self._create_trace, truncation=truncation, full_trace=full_trace)
        return trace_if_exact(self._graph, self._buckets, create_trace, self._output_names)

    def _compile_pass(self, trace: Trace) -> _CompiledPass:
        results = [trace.copy_to_persistent(trace.topology.layer_outputs[name]) for name in self._output_names]
        if self._has_criteria:
            losses = trace.topology.losses
            if self._output_names and losses and (lengths := trace.criteria[losses[0].name].lengths):
                results.append(trace.copy_to_persistent(lengths))
            results.append(self._store_criteria(trace))
        with treat_as_constant(parameter.data for parameter in self._graph.parameters.values()):
            (program,) = self._backend.compile(trace.tape.take_ops())
        return _CompiledPass(trace, program, results)

    def _store_criteria(self, trace: Trace) -> Tensor:
        result = Tensor.row_major((max(len(trace.criteria), 1), 2, self._batch_size), persistent=True)
        n = axis(self._batch_size)
        for index, terms in enumerate(trace.criteria.values()):
            trace.tape.store([n], (result[index, 0, n], terms.totals[n]), (result[index, 1, n], terms.counts[n]))
        return result

    def _choose_truncation(self, data: Dataset, indices: Array) -> Truncation:
        """Return the truncation to the shortest length bucket that holds the samples `indices`."""
        if not self._buckets or self._buckets.lengths_name not in data.arrays:
            return ()
        return self._buckets.get_truncation(int(self._buckets.get_bucket_lengths(data, indices).max()))

    def _enqueue_batch(self, data: Dataset, indices: Array) -> list[Callable[[], Array]]:
        """Queue the pass on the samples `indices`, and return a function that waits for each result."""
        trace, program, results = self._get_compiled_pass(self._choose_truncation(data, indices))
        trace.upload_batches(self._backend, data.get_batch(indices))
        program(seed=0, draw=int(data.get_source_indices(indices)[0]))  # each batch has its own random samples
        return list(map(self._backend.read_async, results))

    def run_batches(self, data: Dataset) -> Iterator[tuple[int, list[Array]]]:
        """Yield the sample count and the results of each batch. The last batch is padded with repeated samples."""
        pending: deque[tuple[int, list[Callable[[], Array]]]] = deque()
        total_count = len(data)
        for start in range(0, total_count, self._batch_size):
            stop = start + self._batch_size
            indices = np.arange(start, stop)
            reads = self._enqueue_batch(data, indices if stop <= total_count else indices % total_count)
            pending.append((min(stop, total_count) - start, reads))
            max_pending = 1 if stop < total_count else 0  # keep the device busy while a batch is consumed
            while len(pending) > max_pending:
                sample_count, reads = pending.popleft()
                yield sample_count, [read() for read in reads]


def _mask_padding(output: Array, lengths: Array | None = None) -> Array:
    """Return `output` with the positions beyond each sample's entry of `lengths` masked."""
    if lengths is None:
        return output
    is_padding = np.arange(output.shape[-1]) >= lengths.reshape(-1, *[1] * (output.ndim - 1))
    return np.ma.masked_where(np.broadcast_to(is_padding, output.shape), output)


def concatenate_batches(batches: Iterable[Mapping[str, Array]], sample_count: int) -> dict[str, Array]:
    """Concatenate the arrays of `batches`, which have `sample_count` samples in all, without a second copy."""
    arrays: dict[str, Array] = {}
    start = 0
    for batch in batches:
        for name, array in batch.items():
            if name not in arrays:
                arrays[name] = np.empty((sample_count, *array.shape[1:]), array.dtype)
            arrays[name][start : start + len(array)] = array
        start += len(array)
    return arrays


def summarize_criteria(weights: Mapping[str, float | None], sums: Array) -> dict[str, float]:
    """Return the objective as `loss`, each metric, and each loss if there are several.

    Args:
        weights: The weight of each loss, and None for each metric, by name.
        sums: The total and the count of each one's terms.
    """
    means = {name: float(total / count) if count else 0.0 for name, (total, count) in zip(weights, sums, strict=False)}
    losses = {name: means[name] * weight for name, weight in weights.items() if weight is not None}
    reported = {
        f"layer_{name}" if name in RESERVED_KEYS else name: mean
        for name, mean in means.items()
        if name not in losses or len(losses) > 1
    }
    return {"loss": sum(losses.values()), **reported}


def _find_required_shapes(graph: NetGraph, outputs: tuple[str, ...]) -> Mapping[str, Shape]:
    """Return the shapes of the inputs that `outputs` need, or else of the first. Without `outputs`, return all."""
    shapes = graph.input_shapes
    required_names = graph.topology.find_required_inputs(outputs) if outputs else shapes
    return {name: shapes[name] for name in shapes if name in required_names} or dict([*shapes.items()][:1])


class Inference:
    """Compiles and caches the evaluation passes of `graph`. `lock` serializes the use of their buffers."""

    def __init__(self, graph: NetGraph, backend: Backend, lock: threading.RLock | None = None) -> None:
        self.graph = graph
        self.backend = backend
        self.lock = lock or threading.RLock()
        activations = [
            y for node in graph.nodes.values() for y in (node.output, *node.layer.get_inner_outputs().values())
        ]
        sample_activations = sum(math.prod(y.shape[1:]) for y in activations)
        self.batch_size = max(graph.batch_size, min(MAX_BATCH_SIZE, MAX_BATCH_ACTIVATIONS // sample_activations))
        sample_size = sample_activations + sum(math.prod(shape[1:]) for shape in graph.input_shapes.values())
        self._allows_bulk_batches = sample_size * BULK_BATCH_SIZE <= MAX_BATCH_ACTIVATIONS
        self._create_pass = cache(partial(EvaluationPass, graph, backend))
        self._get_required_shapes = cache(partial(_find_required_shapes, graph))

    def _get_pass(self, data: Dataset, batch_size: int, outputs: Sequence[str], has_criteria: bool) -> EvaluationPass:
        return self._create_pass(batch_size, tuple(outputs), has_criteria, tuple(data.pixel_scaling.items()))

    def choose_batch_size(self, data: Dataset) -> int:
        """Return 1 for one sample, the bulk size for many, or else a power of two up to `self.batch_size`."""
        if not data.arrays:
            return self.batch_size
        if len(data) == 1:
            return 1
        if self._allows_bulk_batches and len(data) >= MIN_BULK_SAMPLES:
            return max(BULK_BATCH_SIZE, self.batch_size)
        min_size = MIN_BATCH_WORK * self.graph.batch_size // max(self.graph.work_estimate, 1)
        return min(next_power_of_two(max(len(data), min_size)), self.batch_size)

    def validate_dataset(self, data: Dataset, outputs: Sequence[str] = ()) -> Dataset:
        """Validate and return the arrays of `data` that `outputs` need, or without any, those that evaluation needs.

        There is at least one, which gives the sample count.
        """
        data = validate_dataset(data, self._get_required_shapes(tuple(outputs)), self.graph.index_constraints)
        validate_soft_labels(data, self.graph)
        return data

    def _partition_dataset(self, data: Dataset, has_criteria: bool) -> list[tuple[int, Dataset]]:
        """Return parts of `data`, each with its batch size.

        A net that mixes samples gets batches of its training size, then the remainder without padding.
        """
        if not self.graph.mixes_samples:
            return [(self.batch_size if has_criteria else self.choose_batch_size(data), data)]
        remainder = len(data) % self.graph.batch_size
        boundary = len(data) - remainder
        return [
            (self.graph.batch_size, data.select_range(range(boundary))),
            (remainder, data.select_range(range(boundary, len(data)))),
        ]

    def _run_batches(
        self, data: Dataset, outputs: Sequence[str], has_criteria: bool
    ) -> Iterator[tuple[int, list[Array]]]:
        partitions = self._partition_dataset(data, has_criteria)
        with self.lock:
            for batch_size, partition in partitions:
                if len(partition):
                    yield from self._get_pass(data, batch_size, outputs, has_criteria).run_batches(partition)

    def predict_batches(self, data: Dataset, outputs: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yield the `outputs` of each batch of `data`, by name."""
        for sample_count, arrays in self._run_batches(data, outputs, False):
            yield {name: array[:sample_count] for name, array in zip(outputs, arrays, strict=True)}

    def predict(self, data: Dataset, outputs: Sequence[str]) -> dict[str, Array]:
        """Return the `outputs` for all of `data`, by name."""
        return concatenate_batches(self.predict_batches(data, outputs), len(data))

    def find_non_finite_samples(self, data: Dataset) -> Array:
        """Return the indices of the samples for which a loss or metric is not finite."""
        is_finite = [
            np.isfinite(terms[..., :sample_count]).all(axis=(0, 1))
            for sample_count, (terms,) in self._run_batches(data, [], True)
        ]
        return np.flatnonzero(~np.concatenate(is_finite))

    def evaluate(
        self, data: Dataset, on_output: Callable[[Array], object] | None = None,
        all_reduce: Callable[[Array], Array] = np.asarray,
    ) -> dict[str, float]:  # fmt: skip
        """Return the objective as `loss`, each metric, each loss if there are several, and the count of `samples`.

        Args:
            data: The samples, or one rank's part of them.
            on_output: Is called with the net's output for each batch, as a masked array if the loss excludes padding.
            all_reduce: Sums an array over the ranks.
        """
        weights = self.graph.criterion_weights
        sums = np.zeros((max(len(weights), 1), 2))
        output_names = [self.graph.output_name] if on_output else []
        for sample_count, (*outputs, terms) in self._run_batches(data, output_names, True):
            sums += terms[..., :sample_count].sum(axis=-1, dtype=float)
            if on_output:
                on_output(_mask_padding(*outputs)[:sample_count])
        sums = all_reduce(sums)
        total_samples = int(all_reduce(np.array([len(data)]))[0])
        return summarize_criteria(weights, sums) | {"samples": total_samples}
