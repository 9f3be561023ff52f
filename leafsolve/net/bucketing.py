"""Length bucketing: runs a batch of short, padded sequences at a shorter length, where that changes no result."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.layers import Elementwise, Embedding, PositionEmbedding, SegmentEmbedding, Slice
from leafsolve.layers.classification import ClassificationCriterion
from leafsolve.layers.containers import Container
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node
from leafsolve.net.trace import Trace, Truncation
from leafsolve.ops import Tensor

MIN_BUCKET_LENGTH = 16
MAX_BUCKET_FRACTION = 0.8  # of the full length; a longer bucket would save too little
MAX_BUCKET_COUNT = 5  # each is compiled when a batch first needs it


def is_causal(node: Node) -> bool:
    """Return whether the output of `node` at a position is independent of later positions."""
    layer = node.layer
    if isinstance(layer, Container):
        return all(map(is_causal, node.children)) if node.is_internal else True
    if isinstance(layer, Elementwise) and any(len(parameter.shape) > 1 for parameter in node.parameters.values()):
        return False
    is_embedding = isinstance(layer, Embedding | PositionEmbedding | SegmentEmbedding)  # these read (N, L) indices
    is_sequence = is_embedding or all(len(tensor.shape) == 3 for tensor in node.input_tensors)
    return layer.reach in ("own", "earlier") and is_sequence and all(map(is_causal, node.children))


@dataclass(frozen=True)
class LengthBuckets:
    """The arrays whose last axis can be truncated, and the arrays that limit how far."""

    lengths_name: str
    full_length: int
    array_names: tuple[str, ...]
    ignored_labels: tuple[tuple[str, int], ...]  # each array of per-position labels, with its `ignore_label`
    masked_criteria: frozenset[str]  # the names of the criteria that ignore those labels

    def get_bucket_lengths(self, data: Dataset, indices: Array) -> Array:
        """Return for each of the samples `indices` the shortest bucket length that holds its inputs and labels."""
        ignored_labels = {name: label for name, label in self.ignored_labels if name in data.arrays}
        batch = data.select_arrays([self.lengths_name, *ignored_labels]).get_batch(indices)
        required = batch[self.lengths_name].reshape(len(indices))
        for name, ignored_label in ignored_labels.items():
            labelled_positions = (batch[name] != ignored_label) * np.arange(1, self.full_length + 1)
            required = np.maximum(required, labelled_positions.reshape(len(indices), -1).max(axis=1))
        powers = (2**exponent for exponent in range(self.full_length.bit_length()))
        shorter = [length for length in powers if MIN_BUCKET_LENGTH <= length <= MAX_BUCKET_FRACTION * self.full_length]
        lengths = np.array([*shorter, self.full_length][-MAX_BUCKET_COUNT:])
        return np.asarray(lengths[np.searchsorted(lengths, required)])

    def get_truncation(self, length: int) -> Truncation:
        """Return the truncation of the arrays to `length`, which is empty for the full length."""
        return tuple((name, length) for name in self.array_names) if length < self.full_length else ()


def find_length_buckets(graph: NetGraph) -> LengthBuckets | None:
    """Return buckets for the longest padded sequence, if truncating it changes no criterion."""
    buckets = find_candidate_buckets(graph)
    if buckets is None:
        return None
    create_trace = partial(Trace, graph, training=False, truncation=buckets.get_truncation(buckets.full_length - 1))
    return buckets if trace_if_exact(graph, buckets, create_trace) else None


def find_candidate_buckets(graph: NetGraph) -> LengthBuckets | None:
    """Return buckets for the longest padded sequence. `trace_if_exact` decides whether they may be used."""
    layer_nodes = [node for node in graph.nodes.values() if not isinstance(node.layer, Criterion)]
    masked = [(node.input_tensors[-1], node.lengths.name) for node in layer_nodes if node.lengths]
    if not masked or graph.topology.length_formulas:
        return None
    full_length, lengths_name = max((sequence.shape[-1], name) for sequence, name in masked)
    if full_length * MAX_BUCKET_FRACTION < MIN_BUCKET_LENGTH:
        return None

    sequence_names = {name for name, shape in graph.input_shapes.items() if shape[1:][-1:] == (full_length,)}
    dependencies = graph.topology.find_dependencies(sequence for sequence, name in masked if name == lengths_name)
    input_names = {name for name in sequence_names if graph.topology.inputs[name].tensor in dependencies}
    labels = {
        node.name: (node.inputs[1].name, node.layer.ignore_label)
        for node in graph.nodes.values()
        if isinstance(node.layer, ClassificationCriterion) and node.layer.ignore_label is not None
        if node.inputs[1].name in sequence_names - input_names
    }
    array_names = (*sorted(input_names), *(name for name, _ in labels.values()))
    return LengthBuckets(lengths_name, full_length, array_names, tuple(labels.values()), frozenset(labels))


def trace_if_exact(
    graph: NetGraph, buckets: LengthBuckets, create_trace: Callable[[], Trace], outputs: Collection[str] = ()
) -> Trace | None:
    """Return the truncated trace of `create_trace`, unless its truncation may change a criterion or `outputs`."""
    try:
        trace = create_trace()
    except (IndexError, ValueError):  # a layer needs the full length, as a Linear that flattens does
        return None

    def is_untruncated(full: Tensor, traced: Tensor) -> bool:
        """Return whether the shapes differ only by the batch size of the trace."""
        rescaled_shape = tuple(size * trace.batch_size / graph.batch_size for size in full.shape[:1]) + full.shape[1:]
        return traced.shape in (full.shape, rescaled_shape)

    for name, node in graph.all_nodes.items():
        if all(map(is_untruncated, node.input_tensors, trace.topology.all_nodes[name].input_tensors)):
            continue
        is_criterion = isinstance(node.layer, Criterion)
        if not (name in buckets.masked_criteria if is_criterion else ignores_padding(node, buckets.lengths_name)):
            return None
    traced_outputs = trace.topology.layer_outputs
    keeps_outputs = all(traced_outputs[name].shape[1:] == graph.layer_output_shapes[name][1:] for name in outputs)
    return trace if keeps_outputs else None


def ignores_padding(node: Node, lengths_name: str) -> bool:
    """Return whether `node` is known to read no position beyond the lengths `lengths_name`."""
    is_masked = node.lengths is not None and node.lengths.name == lengths_name
    selects_first = isinstance(node.layer, Slice) and (node.layer.start, node.layer.stop) == (0, 1)
    return is_masked or selects_first or is_causal(node)
