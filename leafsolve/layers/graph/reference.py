"""Runs a graph with NumPy in float64, without a device."""

from collections.abc import Mapping, Sequence

from leafsolve.base.arrays import Array
from leafsolve.layers.graph.definition import GraphDefinition
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.tape import Tape
from leafsolve.ops import Op, ReferenceBackend, Tensor
from leafsolve.ops.graph import eliminate_dead_ops


def trace_graph(
    definition: GraphDefinition, weights: Mapping[str, Array], batches: Sequence[Array]
) -> tuple[list[Op], list[Tensor]]:
    """Return the ops that compute the outputs of `definition` for a batch of each of its inputs, and those outputs."""
    tape = Tape(training=False)
    inputs = [Tensor(batch.shape, persistent=True) for batch in batches]
    for tensor, batch in zip(inputs, batches, strict=True):
        tensor.initial_value = batch
    constants = {name: Tensor.constant(weights[name].reshape(x.shape or -1)) for name, x in definition.weights.items()}
    outputs = Graph(definition=definition).emit(tape, *inputs, **constants)
    results = [outputs[name] for name in definition.outputs]
    return eliminate_dead_ops(tape.take_ops(), set(results)), results


def evaluate_graph(definition: GraphDefinition, weights: Mapping[str, Array], batches: Sequence[Array]) -> list[Array]:
    """Return the outputs of `definition` for a batch of each of its inputs."""
    return ReferenceBackend().evaluate_ops(*trace_graph(definition, weights, batches))
