"""Finds out whether a graph treats the first axis of its inputs as independent samples, by running it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.definition import (
    MAX_TOTAL_CONSTANT_SIZE,
    GraphDefinition,
    find_dependents,
    find_live_nodes,
    require_size,
)
from leafsolve.layers.graph.layer import Graph as GraphLayer
from leafsolve.layers.graph.reference import trace_graph
from leafsolve.layers.tape import Tape
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import Graph, Loop, Map, Op, ReferenceBackend, Shape, Tensor
from leafsolve.ops.index import count_points

PROBE_BATCH_SIZE = 2
PRIME_BATCH_SIZE = 67  # divides the size of a value only if that value has a part for each sample
MAX_REFERENCE_POINTS = 2**29  # the elements that NumPy computes in one run; a larger graph runs on the device
REFERENCE_TOLERANCE = 1e-9  # of the largest output, in float64
DEVICE_TOLERANCE = 1e-4

Candidates = list[int | None]  # the axes of an output that may be its batch axis


def assign_batch_axes(
    definition: GraphDefinition, weights: Mapping[str, Array], shapes: Sequence[Shape]
) -> GraphDefinition:
    """Return `definition` with its `batch_size` and `batch_axes`, if inputs of `shapes` hold independent samples."""
    first_sizes = {source.shape[0] if source.shape else 0 for source in definition.inputs}
    if len(first_sizes) > 1 or 0 in first_sizes:
        return definition
    (batch_size,) = first_sizes
    if batch_size is None and _has_shared_value(definition, shapes):
        return definition
    probe = _Probe(definition, weights, shapes, batch_size + 1 if batch_size else PROBE_BATCH_SIZE)
    if batch_size is None:
        candidates = probe.compare_with_joint_batch()
    else:
        candidates = probe.compare_shifted_batches() if batch_size > 1 else probe.find_unit_axes()
    if not all(candidates):
        return definition
    batch_axes = {name: axes[0] for name, axes in zip(definition.outputs, candidates, strict=True)}
    return definition.model_copy(update={"batch_size": batch_size or 1, "batch_axes": batch_axes})


def _has_shared_value(definition: GraphDefinition, shapes: Sequence[Shape]) -> bool:
    """Return whether an output depends on a value that is computed from the data for the batch as a whole.

    Random samples may not reveal one, as in `max(x, x.max() - 8)`.
    """
    layer = GraphLayer(definition=definition)
    inputs = [Tensor((1, PRIME_BATCH_SIZE, *shape[1:])) for shape in shapes]
    weights = {name: Tensor(tuple(weight.shape) or (1,)) for name, weight in definition.weights.items()}
    try:
        layer.emit(Tape(training=False), *inputs, **weights)
    except OptionError:  # such as a hard-coded batch size of 1
        return False
    element_nodes = [node for node in definition.nodes if node.op not in ("Shape", "Size")]
    _, live_names = find_live_nodes(element_nodes, definition.outputs)
    names = live_names & find_dependents(definition.nodes, (source.name for source in definition.inputs))
    return any(x.size % PRIME_BATCH_SIZE for name, x in layer.get_inner_outputs().items() if name in names)


def _count_reference_points(op: Op) -> int:
    """Return the number of elements that the reference backend computes for `op`."""
    if isinstance(op, Loop):
        return len(op.iteration_space.list_iterations()) * sum(map(_count_reference_points, op.body))
    return sum(count_points(node.axes) for node in op.nodes) if isinstance(op, Map) else 0


class _Probe:
    """Runs `definition`, whose whole input is one sample, on `sample_count` random samples for inputs of `shapes`."""

    def __init__(
        self, definition: GraphDefinition, weights: Mapping[str, Array], shapes: Sequence[Shape], sample_count: int
    ) -> None:
        self._definition = definition
        self._weights = weights
        self._tolerance = REFERENCE_TOLERANCE
        generator = np.random.default_rng(0)
        self._samples: list[Array] = []
        for source, shape in zip(definition.inputs, shapes, strict=True):
            require_size((sample_count, *shape[1:]), MAX_TOTAL_CONSTANT_SIZE)
            values = generator.uniform(0.1, 0.9, (sample_count, *shape[1:]))
            is_float = definition.get_dtype(source.name).kind == "f"
            self._samples.append(values if is_float else values.round())

    def _trace_batches(self, batches: Sequence[Array]) -> tuple[list[Op], list[Tensor]]:
        return trace_graph(self._definition, self._weights, batches)

    def _run_ops(self, ops: list[Op], results: list[Tensor]) -> list[Array]:
        if sum(map(_count_reference_points, ops)) <= MAX_REFERENCE_POINTS:
            return ReferenceBackend().evaluate_ops(ops, results)
        self._tolerance = DEVICE_TOLERANCE
        backend, graph = open_backend("auto", "auto"), Graph()
        copies = [graph.map(result.shape, result.at, persistent=True) for result in results]
        (program,) = backend.compile([*ops, *graph.ops])
        program(seed=0, draw=0)
        return list(map(backend.read, copies))

    def _are_equal(self, a: Array, b: Array) -> bool:
        scale = np.abs(a[np.isfinite(a)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=self._tolerance * scale, equal_nan=True)

    def find_unit_axes(self) -> list[Candidates]:
        """For a graph that takes one sample: an output has a batch axis if its first size is 1."""
        _, outputs = self._trace_batches([x[None, :1] for x in self._samples])
        return [[0 if output.shape[1:2] == (1,) else None] for output in outputs]

    def compare_shifted_batches(self) -> list[Candidates]:
        """For a fixed batch size: run two batches, in which all samples but one are shifted by one index."""
        batches = [np.stack([x[:-1], x[1:]]) for x in self._samples]
        batch_size = len(self._samples[0]) - 1
        return [
            [
                axis
                for axis, size in enumerate(first.shape)
                if size == batch_size and self._are_equal(np.delete(first, 0, axis), np.delete(second, -1, axis))
            ]
            for first, second in self._run_ops(*self._trace_batches(batches))
        ]

    def compare_with_joint_batch(self) -> list[Candidates]:
        """For a dynamic batch size: run the samples separately, and as one batch."""
        joint_trace = None
        with suppress(OptionError):  # the exporter has hard-coded a batch size of 1
            joint_trace = self._trace_batches([x[None] for x in self._samples])
        if joint_trace is None:
            return self.find_unit_axes()
        joint_outputs = [output[0] for output in self._run_ops(*joint_trace)]
        separate_outputs = self._run_ops(*self._trace_batches([x[:, None] for x in self._samples]))
        return list(map(self._find_joined_axes, separate_outputs, joint_outputs))

    def _find_joined_axes(self, separate: Array, joint: Array) -> Candidates:
        """Return the axes along which `joint` concatenates the outputs `separate`, or None if it stacks them."""
        if self._are_equal(separate, joint):
            return [None]
        axes = [axis for axis, size in enumerate(separate.shape[1:]) if size == 1]
        return [axis for axis in axes if self._are_equal(np.concatenate(separate, axis), joint)]
