"""The ONNX value that currently holds each tensor."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.interop.onnx.graph import OnnxGraph
from leafsolve.interop.onnx.lowering.arrays import AxisGroups, LabelledArray
from leafsolve.ops import Shape, Tensor


def get_value_dtype(tensor: Tensor) -> type[np.generic]:
    """Return the type of the ONNX values that hold `tensor`."""
    return np.int64 if tensor.dtype.is_integer else np.float32


class StoredTensor(NamedTuple):
    """The value `name`, whose dimensions are the tensor's dimensions `order`."""

    name: str
    order: Sequence[int]

    @staticmethod
    def from_array(array: LabelledArray, groups: AxisGroups) -> StoredTensor:
        """Return a tensor whose dimensions ravel `groups`, in the order that needs the least transposition."""
        positions = {
            dim: max(array.axes.index(axis) for axis in group if axis in array.axes)
            for dim, group in enumerate(groups)
            if not set(group).isdisjoint(array.axes)
        }
        order = sorted(positions, key=positions.__getitem__)
        for dim in range(len(groups)):
            if dim not in positions:
                order.insert(dim, dim)
        ordered_groups = [groups[dim] for dim in order]
        return StoredTensor(array.broadcast_to(list(chain(*ordered_groups))).merge_axes(ordered_groups), order)

    def transpose(self, graph: OnnxGraph, order: Sequence[int]) -> str:
        return graph.add_transpose(self.name, list(map(self.order.index, order)))


class _Part(NamedTuple):
    """The range of a tensor along `dim` from the end of the preceding part to `stop`."""

    stored: StoredTensor
    shape: Shape
    dim: int
    stop: int


class TensorTable:
    """Maps tensors to values of `graph`. A tensor that no op has written holds its `weights` or its initial value."""

    def __init__(self, graph: OnnxGraph, weights: Mapping[Tensor, Array]) -> None:
        self.graph = graph
        self.validated_limits: dict[Tensor, int] = {}  # of the inputs whose values must be valid indices
        self.weights = weights
        self._constant_names: dict[Tensor, str] = {}
        self._stored: dict[Tensor, StoredTensor] = {}
        self._parts: dict[Tensor, tuple[_Part, ...]] = {}  # of each unfinished concatenation

    def create_scope(self, subgraph: OnnxGraph) -> TensorTable:
        """Return a table for `subgraph`, whose stores do not affect this one."""
        scope = copy.copy(self)
        scope.graph, scope._stored, scope._parts = subgraph, dict(self._stored), dict(self._parts)
        return scope

    def is_written(self, tensor: Tensor) -> bool:
        return tensor in self._stored or tensor in self._parts

    def set_stored(self, tensor: Tensor, stored: StoredTensor) -> None:
        self._parts.pop(tensor, None)
        self._stored[tensor] = stored

    def get_stored(self, tensor: Tensor) -> StoredTensor:
        if tensor in self._parts:
            self.set_stored(tensor, self._concatenate_parts(tensor))
        return self._stored.get(tensor) or StoredTensor(self._add_initial_value(tensor), range(len(tensor.shape)))

    def set_value(self, tensor: Tensor, name: str) -> None:
        """Let the value `name`, which has the logical axis order, hold `tensor`."""
        self.set_stored(tensor, StoredTensor(name, range(len(tensor.shape))))

    def get_value(self, tensor: Tensor, order: Sequence[int] | None = None) -> str:
        """Return a float32 value that has the dimensions `order` of `tensor`, by default the logical ones."""
        name = self.get_stored(tensor).transpose(self.graph, order or range(len(tensor.shape)))
        return self.graph.add_cast(name) if tensor.dtype.is_integer else name

    def can_append(self, tensor: Tensor, dim: int, start: int) -> bool:
        """Return whether exactly the range of `tensor` before `start` along `dim` has been written."""
        if parts := self._parts.get(tensor):
            return (parts[-1].dim, parts[-1].stop) == (dim, start)
        return start == 0 and tensor not in self._stored

    def append_part(self, tensor: Tensor, dim: int, stored: StoredTensor, shape: Shape) -> None:
        parts = self._parts.get(tensor, ())
        start = parts[-1].stop if parts else 0
        self._parts[tensor] = (*parts, _Part(stored, shape, dim, start + shape[dim]))

    def _concatenate_parts(self, tensor: Tensor) -> StoredTensor:
        graph, parts = self.graph, self._parts[tensor]
        dim, stop = parts[-1].dim, parts[-1].stop
        order = min(parts, key=lambda part: part.shape.count(1)).stored.order
        name = graph.add_node("Concat", *(part.stored.transpose(graph, order) for part in parts), axis=order.index(dim))
        if remainder := tensor.shape[dim] - stop:
            pads = [0] * len(order) + [remainder * (other_dim == dim) for other_dim in order]
            name = graph.add_node("Pad", name, graph.add_integers(*pads))
        return StoredTensor(name, order)

    def _add_initial_value(self, tensor: Tensor) -> str:
        graph, dtype = self.graph, get_value_dtype(tensor)
        value = self.weights.get(tensor, tensor.initial_value)
        if np.ndim(value) == 0:
            return graph.add_node("Expand", graph.add_constant(value, dtype), graph.add_integers(*tensor.shape))
        if tensor not in self._constant_names:
            is_complete = np.shape(value) == tensor.shape
            array = value if is_complete else np.broadcast_to(value, tensor.shape)
            self._constant_names[tensor] = graph.add_constant(array, dtype)
        return self._constant_names[tensor]
