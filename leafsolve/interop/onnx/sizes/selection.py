"""Chooses the sizes that an exported net takes: the most general ones for which its traces have a common form."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

from leafsolve.base.arrays import get_lengths_name
from leafsolve.interop.onnx.sizes.formulas import SizeDependenceError
from leafsolve.interop.onnx.sizes.generalization import GeneralProgram
from leafsolve.interop.onnx.sizes.tracing import LengthDims, NetTracer, SizedTrace
from leafsolve.interop.onnx.sizes.verification import find_plugin_labels, verify_plugins
from leafsolve.layers import Graph, Permute
from leafsolve.layers.containers import Container
from leafsolve.net.bucketing import ignores_padding

BATCH_SIZES = (2, 3, 5, 4, 131, 7)  # of the traces, from the greatest length to the smallest
MAX_TRACED_LENGTH = 2048  # unless the net was built for longer sequences
MAX_PERIOD = 32  # the product of the strides; each remainder needs a trace
MIN_DISTINCT_LENGTHS = 3  # two determine a formula, and the others check it


class SizedProgram(NamedTuple):
    """A net's `program`, the `traces` that it was derived from, and the sizes that it takes."""

    program: GeneralProgram
    traces: Sequence[SizedTrace]
    length_dims: LengthDims
    batch_size: int | None = None  # None for any
    min_length: int = 1
    max_length: int | None = None


def derive_program(tracer: NetTracer, resizable_names: Collection[str], is_padded: bool) -> SizedProgram:
    """Return the program for any length if there is one, or else for any batch size, or else for the net's sizes.

    Args:
        tracer: Traces the net.
        resizable_names: The inputs whose preprocessing allows another length.
        is_padded: Whether `predict` pads the sequences, so that a shorter one must give the result of a padded one.
    """
    for length_dims in _list_length_dims(tracer, resizable_names, is_padded):
        with suppress(SizeDependenceError):
            return _generalize_length(tracer, length_dims, is_padded)
    with suppress(SizeDependenceError):
        traces = _trace_sizes(tracer, [(batch_size,) for batch_size in BATCH_SIZES[1:5]], {})
        return SizedProgram(_merge_traces(tracer, traces, [(1,), (2,)], {}), traces, {})
    trace = tracer.trace_net([tracer.graph.batch_size], {})
    return SizedProgram(GeneralProgram([tracer.lower_trace(trace)], [trace.sizes]), [trace], {}, trace.sizes[0])


def _list_length_dims(tracer: NetTracer, resizable_names: Collection[str], is_padded: bool) -> Iterator[LengthDims]:
    """Yield the candidate sets of inputs that share the length of the longest sequence."""
    shapes = {name: shape for name, shape in tracer.graph.input_shapes.items() if name in resizable_names}
    sequence_names = [
        name
        for name, shape in shapes.items()
        if len(shape) == 3 or (len(shape) == 2 and (name in tracer.constraints or get_lengths_name(name) in shapes))
    ]
    may_have_channels_last = any(isinstance(node.layer, Graph | Permute) for node in tracer.graph.nodes.values())
    for dim in (-1, 1) if may_have_channels_last and not is_padded else (-1,):
        length = max((shapes[name][dim] for name in sequence_names), default=1)
        matching = {name: dim % len(x) for name, x in shapes.items() if len(x) in (2, 3) and x[dim] == length > 1}
        if matching and (dim == -1 or any(len(shapes[name]) == 3 for name in matching)):
            yield matching
            if not matching.keys() <= set(sequence_names):  # such as a mask, or features of that size by coincidence
                yield {name: matching[name] for name in sequence_names if name in matching}


def _trace_sizes(tracer: NetTracer, sizes: Sequence[Sequence[int]], length_dims: LengthDims) -> list[SizedTrace]:
    traces = [trace for row in sizes if (trace := tracer.try_tracing(row, length_dims))]
    if len(traces) < len(sizes):
        raise SizeDependenceError
    return traces


def _merge_traces(
    tracer: NetTracer, traces: Sequence[SizedTrace], small_sizes: Sequence[Sequence[int]], length_dims: LengthDims,
    period: int = 1,
) -> GeneralProgram:  # fmt: skip
    program = GeneralProgram(list(map(tracer.lower_trace, traces)), [trace.sizes for trace in traces], period)
    verify_plugins(tracer, traces, small_sizes, length_dims, period)
    return program


def _generalize_length(tracer: NetTracer, length_dims: LengthDims, is_padded: bool) -> SizedProgram:
    name, dim = next(iter(length_dims.items()))
    full_length = tracer.graph.input_shapes[name][dim]
    limit = max(MAX_TRACED_LENGTH, full_length + 1)
    low, high = _find_length_range(tracer, length_dims, full_length, limit)
    if high - low < MIN_DISTINCT_LENGTHS:
        raise SizeDependenceError
    longest, shortest = _trace_sizes(tracer, [(BATCH_SIZES[0], high), (BATCH_SIZES[0], low)], length_dims)
    period = _estimate_period(longest, shortest)
    if period > MAX_PERIOD or (is_padded and _depends_on_padding(longest, shortest)):
        raise SizeDependenceError
    lengths = _choose_lengths(low, high, full_length, period)
    sizes = list(islice(zip(cycle(BATCH_SIZES), cycle(lengths)), max(len(BATCH_SIZES), len(lengths))))
    traces = _trace_sizes(tracer, sizes, length_dims)
    small_sizes = [(1, low), (2, low), (1, low + 1), (3, low + 2)]
    program = _merge_traces(tracer, traces, small_sizes, length_dims, period)
    is_bounded = high < limit or program.has_tables or find_plugin_labels(tracer, longest)  # may branch above limit
    return SizedProgram(program, traces, length_dims, None, low, high if is_bounded else None)


def _estimate_period(longest: SizedTrace, shortest: SizedTrace) -> int:
    """Return the least common multiple of the strides by which layers divide the length."""
    length_range = longest.sizes[1] - shortest.sizes[1]
    size_ranges = {
        node.output.shape[-1] - shortest.topology.all_nodes[name].output.shape[-1]
        for name, node in longest.topology.all_nodes.items()
    }
    return math.lcm(*(round(length_range / extent) for extent in size_ranges if 0 < extent < length_range))


def _choose_lengths(low: int, high: int, full_length: int, period: int) -> list[int]:
    """Return lengths to trace, in descending order, with every remainder of `period` and no axis of size 1."""
    start = low + period
    candidates = {high, high - 1, (low + high) // 2, full_length, *range(start + 2, start + 2 + max(period, 2))}
    lengths = sorted((length for length in candidates if start <= length <= high), reverse=True)
    if len({length // period for length in lengths}) < MIN_DISTINCT_LENGTHS:
        raise SizeDependenceError
    if len({length % period for length in lengths}) < period:
        raise SizeDependenceError
    return lengths


def _find_length_range(tracer: NetTracer, length_dims: LengthDims, full_length: int, limit: int) -> tuple[int, int]:
    """Return the least and the greatest length up to `limit` at which the net can be traced."""

    @cache
    def is_valid(length: int) -> bool:
        return tracer.try_tracing((BATCH_SIZES[0], length), length_dims) is not None

    def find_boundary(lengths: range) -> int:
        """Return the last valid length of `lengths`, which start at `full_length`."""
        if len(lengths) == 1 or is_valid(lengths[-1]):
            return lengths[-1]
        if not is_valid(lengths[1]):
            return lengths[0]
        return lengths[bisect_left(lengths, True, 2, key=lambda length: not is_valid(length)) - 1]

    return find_boundary(range(full_length, 0, -1)), find_boundary(range(full_length, limit + 1))


def _depends_on_padding(trace: SizedTrace, other: SizedTrace) -> bool:
    """Return whether the amount of padding may change an output, from traces at two lengths."""
    topology = trace.topology
    for name, node in topology.all_nodes.items():
        pairs = zip(node.input_tensors, other.topology.all_nodes[name].input_tensors, strict=True)
        varying = {x: y for x, y in pairs if x.shape[1:] != y.shape[1:]}
        if not varying or isinstance(node.layer, Container):
            continue
        is_masked = node.masks_padding and any(x in topology.lengths for x in varying)
        has_positions_last = all(x.shape[1:-1] == y.shape[1:-1] for x, y in varying.items())
        if not (is_masked or (has_positions_last and ignores_padding(node, node.lengths.name if node.lengths else ""))):
            return True
    return any(  # such as a flattened sequence, whose elements would move
        x.shape[1:] != y.shape[1:] and len(x.shape) == 2 and x not in topology.lengths
        for x, y in zip(trace.outputs, other.outputs, strict=True)
    )
