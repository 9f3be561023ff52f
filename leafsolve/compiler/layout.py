"""The memory layout of tensors: strides, addresses and bounds."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.ops import Expr, Index, Shape, Tensor
from leafsolve.ops.index import combine_indices

BUFFER_PADDING = 16  # elements after every buffer, so that a contraction may read a full vector at the last element
CACHE_LINE = 16  # in floats
CRITICAL_STRIDE = 128  # addresses that are a multiple of this many floats apart map to few cache sets
MAX_CACHED_LAYOUTS = 1024


@lru_cache(MAX_CACHED_LAYOUTS)
def _compute_layout(shape: Shape, order: Shape, row_axis: int | None) -> tuple[Shape, int]:
    """Return the strides and the extent. With a `row_axis`, the outermost stride is padded where that helps caches."""
    strides = [0] * len(shape)
    stride = 1
    for dimension in reversed(order):
        if dimension == order[0] and row_axis is not None and len(shape) > 1:
            if dimension == row_axis and shape[order[-1]] % BUFFER_PADDING:
                # A full vector read at the end of a sample must not reach the next, which another core may write.
                stride = ceil_div(stride + BUFFER_PADDING - 1, BUFFER_PADDING) * BUFFER_PADDING
            if stride % CRITICAL_STRIDE == 0:
                stride += CACHE_LINE
        strides[dimension] = stride
        stride *= shape[dimension]
    return tuple(strides), 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def get_strides(tensor: Tensor) -> list[int]:
    """Return the strides in elements."""
    return list(_compute_layout(tensor.shape, tensor.order, tensor.row_axis)[0])


def get_extent(tensor: Tensor) -> int:
    """Return the number of elements from the first of `tensor` to its last, including padding."""
    return _compute_layout(tensor.shape, tensor.order, tensor.row_axis)[1]


def create_logical_view(tensor: Tensor, memory: Array) -> Array:
    """Return a view of the flat array `memory` with the shape and strides of `tensor`."""
    byte_strides = [memory.itemsize * stride for stride in get_strides(tensor)]
    return np.ndarray(tensor.shape, memory.dtype, memory, strides=byte_strides)


class Bound(NamedTuple):
    """The condition 0 <= `index` < `size`."""

    index: Index  # type: ignore[assignment]
    size: int

    @property
    def key(self) -> Hashable:
        return self.index.key, self.size


class LoweredAccess(NamedTuple):
    """The `data` of a lowered load. The load's indices are its address, and then one to check against each size."""

    tensor: Tensor
    fill: float
    sizes: tuple[int, ...]


def lower_load(node: Expr) -> Expr:
    """Convert a load by logical indices to a load by address, with only the bounds that can fail."""
    if node.op != "load" or isinstance(node.data, LoweredAccess):
        return node
    tensor, fill = node.data
    address = combine_indices(node.indices, get_strides(tensor))
    dimensions = zip(node.indices, tensor.shape, strict=True)
    bounds = [Bound(index, size) for index, size in dimensions if not index.is_within(size)]
    access = LoweredAccess(tensor, fill, tuple(bound.size for bound in bounds))
    return Expr("load", indices=[address, *(bound.index for bound in bounds)], data=access)


def get_address(load: Expr) -> Index:
    """Return the element offset of a lowered load."""
    return load.indices[0]


def get_bounds(load: Expr) -> list[Bound]:
    """Return the conditions under which a lowered load is inside its tensor."""
    return list(map(Bound, load.indices[1:], load.data.sizes))


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
