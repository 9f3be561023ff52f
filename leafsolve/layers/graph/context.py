"""What an operator can ask about its node and its pass."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.arrays import SampleArrayBuilder
from leafsolve.layers.graph.definition import GraphDefinition, GraphNode, require_size
from leafsolve.layers.graph.registry import Operand
from leafsolve.layers.tape import IndexConstraint, Tape
from leafsolve.ops import Index, Tensor, TracedArray, axes, where

__all__ = ["Context", "expect_integers", "require_constant", "require_size"]


def require_constant(value: Operand, name: str) -> Array:
    """Return `value` as a NumPy array, or raise `OptionError` if the input `name` is known only at run time."""
    if isinstance(value, TracedArray):
        raise OptionError(f"its input {name} must be constant, but depends on the graph's inputs or weights")
    return np.asarray(value)


def expect_integers(tape: Tape, source: Tensor, allowed: range) -> None:
    """Declare that the input `source` holds integers of `allowed`, so that the data is validated."""
    constraint = IndexConstraint(allowed.stop, None, tape.label, allowed.start)
    tape.index_constraints.append((tape.get_reshape_source(source), constraint))


class Context:
    """The context of `node`, in a pass of `definition`.

    Args:
        definition: The graph.
        node: The current node.
        tape: Receives the ops.
        builder: Creates the traced arrays.
        used_names: The values that a node or the graph's caller reads.
        input_sources: The layer's input tensor for each array that holds exactly its values.
    """

    def __init__(
        self, definition: GraphDefinition, node: GraphNode, tape: Tape, builder: SampleArrayBuilder,
        used_names: Collection[str], input_sources: Mapping[TracedArray, Tensor],
    ) -> None:  # fmt: skip
        self.node = node
        self.tape = tape
        self.builder = builder
        self.version = node.version
        self.output_count = len(node.outputs)
        self.input_dtypes: list[Any] = [definition.get_dtype(name) if name else None for name in node.inputs]
        self.output_dtypes: list[Any] = [definition.get_dtype(name) if name else None for name in node.outputs]
        self._definition = definition
        self._used_names = used_names
        self._input_sources = input_sources

    def uses_output(self, index: int) -> bool:
        return index < self.output_count and self.node.outputs[index] in self._used_names

    def is_only_reader(self, name: str) -> bool:
        """Return whether no other node or input uses the value `name`, or a value that it is computed from."""
        nodes = self._definition.nodes
        sources = [node.inputs[0] for node in nodes if name in node.outputs and node.inputs]
        return sum(node.inputs.count(name) for node in nodes) == 1 and all(map(self.is_only_reader, sources))

    def to_array(self, x: Operand) -> TracedArray:
        return self.builder.to_array(x)

    def is_batched(self, x: Operand) -> bool:
        """Return whether `x` depends on an input of the graph."""
        return isinstance(x, TracedArray) and self.builder.is_batched(x.value)

    def to_batch(self, x: Operand) -> Tensor:
        """Return `x` for all samples, as a layer takes it: the batch index is merged into its first axis."""
        return self.builder.to_batch(self.to_array(x))

    def from_batch(self, tensor: Tensor) -> TracedArray:
        """The inverse of `to_batch`."""
        return self.builder.from_batch(tensor)

    def to_weight(self, x: Operand) -> Tensor:
        """Return `x`, which must not depend on an input of the graph, as a layer takes a weight."""
        return self.builder.to_weight(self.to_array(x))

    def wrap_indices(self, indices: Operand, size: int) -> Operand:
        """Return `indices` into an axis of `size` without negative ones. Constants and input data are validated."""
        if isinstance(indices, TracedArray):
            if source := self._input_sources.get(indices):
                expect_integers(self.tape, source, range(-size, size))
            return self.builder.materialize(self.builder.map_elements(lambda i: where(i < 0, i + size, i), indices))
        if (is_outside := (indices < -size) | (indices >= size)).any():
            raise OptionError(f"index {indices[is_outside][0]} is out of bounds for an axis of size {size}")
        return np.where(indices < 0, indices + size, indices)

    def take(self, data: Operand, indices: Operand, axis: int) -> Operand:
        """Like `np.take`. A computed index that is out of bounds gives NaN."""
        dim = normalize_axis_index(axis, data.ndim)
        indices = self.wrap_indices(indices, data.shape[dim])
        shape = (*data.shape[:dim], *indices.shape, *data.shape[dim + 1 :])
        if not isinstance(indices, TracedArray):
            if not isinstance(data, TracedArray):
                require_size(shape)
                return np.take(data, indices, dim)
            if indices.ndim == 0:
                return data[*[slice(None)] * dim, int(indices)]
        output_indices = axes(shape)
        stop = dim + indices.ndim
        position = Index.of(self.to_array(indices).evaluate_at(*output_indices[dim:stop]))
        source = self.to_array(data)
        if not _is_whole_axis(source, dim):  # so that the tensor's bounds are those of `dim`
            source = source.copy()
        load = source.load_at(*output_indices[:dim], position, *output_indices[stop:])
        element = load.data.tensor.at(*load.indices, fill=math.nan)
        return self.builder.compute_array(output_indices, element, order=tuple(range(len(shape))))


def _is_whole_axis(x: TracedArray, dim: int) -> bool:
    """Return whether `x` is a load, and its axis `dim` is a whole axis of the tensor."""
    sizes = x.value.data.tensor.shape if x.value.op == "load" else ()
    keys = [(index.key, size) for index, size in zip(x.value.indices, sizes, strict=False)]
    return (x.indices[dim].key, x.shape[dim]) in keys
