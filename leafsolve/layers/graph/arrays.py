"""Traced arrays that have the shape of one sample, under a batch index that only their expressions hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.ops import DType, Expr, Graph, Index, Shape, Tensor, TracedArray, axes, axis, to_expr
from leafsolve.ops.arrays import ArrayBuilder, get_array_indices, locate_concatenated
from leafsolve.ops.expr import collect_nodes
from leafsolve.ops.graph import infer_output_tensor
from leafsolve.ops.index import get_index_keys, infer_shape, replace_item


class SampleArrayBuilder(ArrayBuilder):
    """Vectorizes the code for one sample over `batch_size` samples.

    The tensor of an array that depends on the sample has a leading batch axis, which replaces a first axis of size 1.
    """

    def __init__(self, graph: Graph, batch_size: int) -> None:
        super().__init__(graph)
        self.batch_size = batch_size
        self.batch_index = axis(batch_size)
        self._reshape_sources: dict[tuple[Expr, Shape], TracedArray] = {}  # by the value and shape of the result

    def get_reshape_source(self, x: TracedArray) -> TracedArray:
        """Return the array that calls of `reshape` derived `x` from, or else `x`."""
        return self._reshape_sources.get((x.value, x.shape), x)

    def reshape(self, x: TracedArray, sizes: Sequence[int]) -> TracedArray:
        """Reshape the source of `x`, so that a sequence of reshapes is one copy and keeps its memory order."""
        source = self.get_reshape_source(x)
        y = source.reshape(sizes)
        self._reshape_sources[y.value, y.shape] = source
        return y

    def is_batched(self, value: Expr) -> bool:
        """Return whether `value` depends on the sample."""
        if self.batch_size > 1:
            return self.batch_index.axes <= value.axes
        return any(node.op == "load" and node.data.tensor.row_axis is not None for node in collect_nodes([value]))

    def _get_storage_indices(self, indices: Sequence[Index], shape: Shape, is_batched: bool) -> list[Index]:
        if is_batched:
            return [self.batch_index, *indices[shape[:1] == (1,) :]]
        return list(indices) or [Index.of(0)]

    def _load_stored(self, tensor: Tensor, shape: Shape, is_batched: bool) -> TracedArray:
        indices = self._get_storage_indices(get_array_indices(shape), shape, is_batched)
        return TracedArray(self, shape, tensor.at(*indices))

    def to_array(self, value: Any) -> TracedArray:
        if not isinstance(value, np.ndarray):
            return super().to_array(value)
        if not value.size:
            raise OptionError(f"an empty array of shape {value.shape} cannot be traced")
        compact = value
        for dim in range(value.ndim):  # store one slice along each axis that only repeats it
            first_slice = compact.take([0], dim)
            compact = first_slice if (compact == first_slice).all() else compact
        if compact.size == 1:
            return TracedArray(self, value.shape, to_expr(float(compact.item())))
        return super().to_array(compact.astype(np.float32)).broadcast_to(value.shape)

    def compute_array(self, indices: Sequence[Index], value: Expr, **attributes: Any) -> TracedArray:
        shape = infer_shape(indices)
        is_batched = self.is_batched(value)
        storage_indices = self._get_storage_indices(indices, shape, is_batched)
        if order := attributes.get("order"):
            offset = len(storage_indices) - len(shape)
            attributes["order"] = tuple(dict.fromkeys([*[0][:is_batched], *(dim + offset for dim in order)]))
        tensor = self.graph.tensor(storage_indices, value, **attributes | {"row_axis": 0 if is_batched else None})
        return self._load_stored(tensor, shape, is_batched)

    def concatenate(self, operands: Sequence[Any], axis: int = 0) -> TracedArray:
        arrays = list(map(self.to_array, operands))
        dim, starts = locate_concatenated([array.shape for array in arrays], axis)
        shape = replace_item(arrays[0].shape, dim, starts[-1])
        largest = max(arrays, key=lambda array: (self.is_batched(array.value), array.size))
        is_batched = self.is_batched(largest.value)
        template = infer_output_tensor(self._get_storage_indices(largest.indices, shape, is_batched), [largest.value])
        storage_shape = infer_shape(self._get_storage_indices(axes(shape), shape, is_batched))
        output = template.create_like(shape=storage_shape, row_axis=0 if is_batched else None)
        for array, start in zip(arrays, starts, strict=False):
            indices = axes(array.shape)
            target = self._get_storage_indices(replace_item(indices, dim, indices[dim] + start), shape, is_batched)
            self.graph.store(target, (output.at(*target), array.evaluate_at(*indices)))
        return self._load_stored(output, shape, is_batched)

    def _store_tensor(self, indices: Sequence[Index], value: Expr, **attributes: Any) -> Tensor:
        """Return a tensor that holds `value` at `indices`: the one that it loads, if that is the same."""
        if value.op == "load" and get_index_keys(value.indices) == get_index_keys(indices):
            tensor: Tensor = value.data.tensor
            if tensor.shape == infer_shape(indices) and tensor.row_axis == attributes["row_axis"]:
                return tensor
        return self.graph.tensor(indices, value, **attributes)

    def to_batch(self, x: TracedArray) -> Tensor:
        """Return `x` for all samples, with the batch index merged into its first axis."""
        first_index, *indices = x.indices
        return self._store_tensor([self.batch_index * len(x) + first_index, *indices], x.value, row_axis=0)

    def from_batch(self, tensor: Tensor) -> TracedArray:
        """The inverse of `to_batch`."""
        shape = (tensor.shape[0] // self.batch_size, *tensor.shape[1:])
        first_index, *indices = get_array_indices(shape)
        return TracedArray(self, shape, tensor.at(self.batch_index * shape[0] + first_index, *indices))

    def to_weight(self, x: TracedArray) -> Tensor:
        """Return `x` as a tensor with no batch axis."""
        if self.is_batched(x.value):
            raise OptionError("weights that depend on an input of the graph are not supported")
        tensor = self._store_tensor(x.indices or [Index.of(0)], x.value, row_axis=None, first_axis=1)
        return tensor if tensor.first_axis else self.graph.map(tensor.shape, tensor.at, row_axis=None, first_axis=1)

    def materialize(self, x: TracedArray) -> TracedArray:
        """Store `x` unless it is a view or a number, so that expressions do not grow with the depth of the graph."""
        return x.copy(dtype=DType.FLOAT32) if x.value.children else x
