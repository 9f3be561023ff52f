"""The whole-tensor API: traced arrays in NumPy's notation.

Elementwise arithmetic, indexing and transposition are lazy, and only build an expression. Reductions, contractions,
`reshape`, `concatenate` and `copy` emit ops, whose gradients are derived like any other.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, islice, pairwise
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from leafsolve.base.errors import OptionError
from leafsolve.ops.array_functions import ARRAY_FUNCTIONS
from leafsolve.ops.contractions import einsum, matmul, tensordot
from leafsolve.ops.expr import ArrayLikeTraced, Expr, Value, apply_function, sqrt, to_expr
from leafsolve.ops.graph import Graph
from leafsolve.ops.index import Index, Shape, axes, axis, get_index_keys, infer_shape, ravel_index, replace_item
from leafsolve.ops.reductions import max_over, mean_over, min_over, sum_over
from leafsolve.ops.rewriting import reindex_expr
from leafsolve.ops.tensor import DType, Tensor

AxisArgument = int | Sequence[int] | None
Subscript = int | slice | EllipsisType | None

# The NumPy functions that call the `TracedArray` method of the same name.
METHOD_FUNCTIONS = frozenset({
    "astype", "broadcast_to", "copy", "expand_dims", "max", "mean", "min", "moveaxis", "norm", "reshape", "squeeze",
    "sum", "swapaxes", "transpose",
})  # fmt: skip


@cache
def _get_shared_axis(distance_from_end: int, size: int) -> Index:
    return axis(size)


def get_array_indices(shape: Shape) -> tuple[Index, ...]:
    """Return the indices of every traced array of `shape`. Arrays share trailing axes, so expressions broadcast."""
    return tuple(_get_shared_axis(len(shape) - dim, size) for dim, size in enumerate(shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the broadcast of `shapes` by NumPy's rules, or raise `OptionError`."""
    rank = max(map(len, shapes), default=0)
    padded_shapes = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    for dim, sizes in enumerate(zip(*padded_shapes, strict=True)):
        if len(set(sizes) - {1}) > 1:
            raise OptionError(
                f"cannot broadcast shapes {' and '.join(map(str, shapes))}: axis {dim} has sizes "
                f"{' and '.join(map(str, sizes))}, expected equal sizes or 1"
            )
    return tuple(map(max, zip(*padded_shapes, strict=True)))


def locate_concatenated(shapes: Sequence[Shape], axis: int) -> tuple[int, list[int]]:
    """Return the non-negative `axis`, and the offset of each of `shapes` along it, followed by their total size."""
    dim = normalize_axis_index(axis, len(shapes[0]))
    if len({(len(shape), replace_item(shape, dim, 0)) for shape in shapes}) > 1:
        listing = " and ".join(map(str, shapes))
        raise OptionError(f"cannot concatenate shapes {listing}: expected equal sizes on all axes except {dim}")
    return dim, list(accumulate((shape[dim] for shape in shapes), initial=0))


class ArrayBuilder:
    """Creates traced arrays, and the tensors of `graph` that store them.

    Args:
        graph: The graph that receives the ops.
        template: A weight. New tensors of its shape, or of its transpose, get its memory order, and others are
            row-major. Without it, the layout of a tensor is inferred from the tensors that it is computed from.
        first_axis: The `Tensor.first_axis` of computed tensors.
    """

    def __init__(self, graph: Graph, template: Tensor | None = None, first_axis: int = 0) -> None:
        self.graph = graph
        self.has_template = template is not None
        self._first_axis = first_axis
        self._orders: dict[Shape, Shape] = {}
        if template:
            self._orders[template.shape[::-1]] = tuple(len(template.shape) - 1 - dim for dim in template.order)
            self._orders[template.shape] = template.order

    def _get_order(self, shape: Shape) -> Shape:
        return self._orders.get(shape, tuple(range(len(shape))))

    def create_tensor(self, shape: Shape, persistent: bool = False) -> Tensor:
        """Create a tensor with no batch axis for an array of `shape`. A 0-d array gets shape (1,)."""
        return Tensor(shape or (1,), order=self._get_order(shape), row_axis=None, persistent=persistent)

    def load_tensor(self, tensor: Tensor, shape: Shape) -> TracedArray:
        """Return the array that `tensor` stores. `shape` is the tensor's, or () for a single element."""
        return TracedArray(self, shape, tensor.at(*(get_array_indices(shape) or [0] * len(tensor.shape))))

    def to_array(self, value: Any) -> TracedArray:
        """Convert a tensor, a NumPy array, a number or a scalar expression to a traced array."""
        if isinstance(value, TracedArray):
            return value
        if isinstance(value, Tensor):
            return self.load_tensor(value, value.shape)
        if isinstance(value, np.ndarray):
            if not value.size:
                raise OptionError(f"an empty array of shape {value.shape} cannot be combined with a traced array")
            return self.load_tensor(Tensor.constant(np.atleast_1d(value)), value.shape)
        return TracedArray(self, (), to_expr(value))

    def compute_array(self, indices: Sequence[Index], value: Expr, **attributes: Any) -> TracedArray:
        """Emit an op that stores `value` at `indices` of a new tensor with `attributes`, and return its array."""
        shape = infer_shape(indices)
        defaults: dict[str, Any] = {"first_axis": self._first_axis}
        if self.has_template:
            defaults |= {"order": self._get_order(shape), "row_axis": None}
            indices = indices or [Index.of(0)]
        return self.load_tensor(self.graph.tensor(indices, value, **defaults | attributes), shape)

    def map_elements(self, formula: Callable[..., Value], *operands: Any) -> TracedArray:
        """Return the array of `formula` applied to one element of each of the broadcast `operands`."""
        arrays = [None if operand is None else self.to_array(operand) for operand in operands]
        shape = broadcast_shapes(*(array.shape for array in arrays if array is not None))
        elements = [None if array is None else array.value for array in arrays]
        return TracedArray(self, shape, to_expr(formula(*elements)))

    def concatenate(self, operands: Sequence[Any], axis: int = 0) -> TracedArray:
        """Join `operands` along `axis`, in the layout of the first."""
        arrays = list(map(self.to_array, operands))
        dim, starts = locate_concatenated([array.shape for array in arrays], axis)
        dtype = arrays[0].dtype if len({array.dtype for array in arrays}) == 1 else DType.FLOAT32
        output = arrays[0].to_tensor().create_like(shape=replace_item(arrays[0].shape, dim, starts[-1]), dtype=dtype)
        for array, start in zip(arrays, starts, strict=False):
            indices = axes(array.shape)
            target = output[replace_item(indices, dim, indices[dim] + start)]
            self.graph.store(indices, (target, array.evaluate_at(*indices)))
        return self.to_array(output)

    def stack(self, operands: Sequence[Any], axis: int = 0) -> TracedArray:
        """Join `operands` along a new `axis`."""
        return self.concatenate([self.to_array(operand).expand_dims(axis) for operand in operands], axis)


def _make_reduction(reduce_over: Callable[[Sequence[Index], Expr], Expr]) -> Callable[..., TracedArray]:
    def reduce_array(x: TracedArray, axis: AxisArgument = None, keepdims: bool = False) -> TracedArray:
        reduced_dims = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
        indices = axes(x.shape)
        output_indices = [
            Index.of(0) if dim in reduced_dims else index
            for dim, index in enumerate(indices)
            if keepdims or dim not in reduced_dims
        ]
        value = reduce_over([indices[dim] for dim in reduced_dims], x.evaluate_at(*indices))
        return x.builder.compute_array(output_indices, value)

    return reduce_array


class TracedArray(ArrayLikeTraced):
    """An array of `shape` whose element at `indices` is the expression `value`. Its methods follow NumPy's."""

    def __init__(self, builder: ArrayBuilder, shape: Shape, value: Expr) -> None:
        self.builder = builder
        self.shape = shape
        self.value = value
        self.indices = get_array_indices(shape)
        self.ndim = len(shape)
        self.size = math.prod(shape)

    @property
    def dtype(self) -> DType:
        """The storage type of the tensor that it reads, or float32 for the result of arithmetic."""
        return self.value.data.tensor.dtype if self.value.op == "load" else DType.FLOAT32

    def __len__(self) -> int:
        return self.shape[0]

    def apply_elementwise(self, name: str, *values: Any, **options: Any) -> TracedArray:
        if name == "matmul":  # NumPy dispatches it as a ufunc
            return matmul(*map(self.builder.to_array, values))
        return self.builder.map_elements(lambda *elements: apply_function(name, *elements, **options), *values)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in METHOD_FUNCTIONS:
            return getattr(self, name)(*args[1:], **kwargs)
        if name in ARRAY_FUNCTIONS:
            return ARRAY_FUNCTIONS[name](*args, **kwargs)
        if name in ("concatenate", "stack"):
            return getattr(self.builder, name)(*args, **kwargs)
        if name == "einsum":
            return einsum(args[0], *map(self.builder.to_array, args[1:]), **kwargs)
        if name == "tensordot":
            return tensordot(*map(self.builder.to_array, args[:2]), *args[2:], **kwargs)
        return self.apply_elementwise(name, *args, **kwargs)

    def __matmul__(self, other: Any) -> TracedArray:
        return matmul(self, self.builder.to_array(other))

    def evaluate_at(self, *indices: Index) -> Expr:
        """Return the expression of the element at `indices`."""
        return reindex_expr(self.value, self.indices, *indices)

    def load_at(self, *indices: Index) -> Expr:
        """Return a load of the element at `indices`, first storing the array if it is computed or broadcast."""
        if self.value.op != "load" or not all(index.axes <= self.value.axes for index in self.indices):
            self.value = self.copy().value
        return self.evaluate_at(*indices)

    def copy(self, **attributes: Any) -> TracedArray:
        """Store the array in a new tensor with `attributes`, so that later uses load it instead of recomputing it."""
        indices = axes(self.shape)
        return self.builder.compute_array(indices, self.evaluate_at(*indices), **{"dtype": self.dtype} | attributes)

    def astype(self, dtype: DType | str) -> TracedArray:
        return self.copy(dtype=dtype)

    def to_tensor(self) -> Tensor:
        """Return a tensor that stores the array, emitting a copy only if there is none."""
        is_stored = (
            self.value.op == "load"
            and self.value.data.tensor.shape == self.shape
            and get_index_keys(self.value.indices) == get_index_keys(self.indices)
        )
        tensor: Tensor = (self if is_stored else self.copy()).value.data.tensor
        return tensor

    sum, mean, max, min = map(_make_reduction, (sum_over, mean_over, max_over, min_over))  # type: ignore[assignment]

    def norm(self, *, axis: AxisArgument = None, keepdims: bool = False) -> Any:
        """Return the L2 norm over `axis`, as `np.linalg.norm` does."""
        return sqrt(np.sum(self * self, axis, keepdims=keepdims))  # type: ignore[call-overload]

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> TracedArray:
        """Apply NumPy's basic indexing: integers, slices, `None` and `...`."""
        subscripts = key if isinstance(key, tuple) else (key,)
        for subscript in subscripts:
            if isinstance(subscript, bool) or not isinstance(subscript, Subscript | np.integer):
                raise TypeError(f"a subscript must be an integer, a slice, None or ..., got {type(subscript).__name__}")
        shape = np.broadcast_to(0, self.shape)[key].shape
        if 0 in shape:
            raise ValueError(f"the slice selects no elements of shape {self.shape}: the result has shape {shape}")
        explicit_count = sum(subscript not in (None, ...) for subscript in subscripts)
        output_indices = iter(get_array_indices(shape))
        source_indices: list[Index] = []
        for subscript in subscripts:
            if subscript is None:
                next(output_indices)
            elif isinstance(subscript, EllipsisType):
                source_indices += islice(output_indices, self.ndim - explicit_count)
            elif isinstance(subscript, slice):
                selected = range(self.shape[len(source_indices)])[subscript]
                source_indices.append(next(output_indices) * selected.step + selected.start)
            else:
                source_indices.append(Index.of(subscript % self.shape[len(source_indices)]))
        return TracedArray(self.builder, shape, self.load_at(*source_indices, *output_indices))

    def gather(self, axis: int, index: TracedArray) -> TracedArray:
        """Return the elements at the values of `index` along `axis`, in the shape of `index`, like `torch.gather`."""
        dim = normalize_axis_index(axis, self.ndim)
        if index.ndim != self.ndim or any(map(operator.gt, replace_item(index.shape, dim, 0), self.shape)):
            raise ValueError(f"gather: an index of shape {index.shape} does not match {self.shape} along axis {axis}")
        source_indices = replace_item(index.indices, dim, Index.of(index.value))
        return TracedArray(self.builder, index.shape, self.load_at(*source_indices))

    def transpose(self, *order: Any) -> TracedArray:
        dims = normalize_axis_tuple(np.ravel(order).tolist() or range(self.ndim)[::-1], self.ndim)
        if len(dims) < self.ndim:
            raise ValueError(f"the order must list each axis of shape {self.shape}, got {dims}")
        shape = tuple(self.shape[dim] for dim in dims)
        output_indices = get_array_indices(shape)
        source_indices = [output_indices[dims.index(dim)] for dim in range(self.ndim)]
        return TracedArray(self.builder, shape, self.load_at(*source_indices))

    T = property(transpose)

    def moveaxis(self, source: int, destination: int) -> TracedArray:
        order = list(range(self.ndim))
        order.insert(normalize_axis_index(destination, self.ndim), order.pop(source))
        return self.transpose(order)

    def swapaxes(self, axis1: int, axis2: int) -> TracedArray:
        order = list(range(self.ndim))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.transpose(order)

    def expand_dims(self, axis: int | Sequence[int]) -> TracedArray:
        rank = self.ndim + np.size(axis)
        new_dims = normalize_axis_tuple(axis, rank)
        return self[tuple(None if dim in new_dims else slice(None) for dim in range(rank))]

    def squeeze(self, axis: AxisArgument = None) -> TracedArray:
        unit_dims = {dim for dim, size in enumerate(self.shape) if size == 1}
        removed_dims = unit_dims if axis is None else set(normalize_axis_tuple(axis, self.ndim))
        if not removed_dims <= unit_dims:
            raise ValueError(f"squeeze: axis {axis} of shape {self.shape} must have size 1")
        return self[tuple(0 if dim in removed_dims else slice(None) for dim in range(self.ndim))]

    def broadcast_to(self, shape: int | Sequence[int]) -> TracedArray:
        return TracedArray(self.builder, np.broadcast_to(np.broadcast_to(0, self.shape), shape).shape, self.value)

    def reshape(self, *sizes: Any, **attributes: Any) -> TracedArray:
        """Reshape in row-major order. One size may be −1. `attributes` are as in `copy`."""
        shape = _resolve_shape(np.ravel(sizes).tolist(), self.shape)
        if shape == self.shape:
            return self
        if self.builder.has_template:  # a weight's layout is fixed, so a store into it would be strided
            flat = Tensor.row_major([self.size], **attributes)
            self.builder.graph.store(self.indices, (flat[ravel_index(self.indices, self.shape)], self.value))
            return TracedArray(self.builder, shape, flat[ravel_index(get_array_indices(shape), shape)])
        # Both shapes can be indexed by the same loops if each cumulative product of their sizes divides the next.
        products = sorted({1, *accumulate(self.shape, operator.mul), *accumulate(shape, operator.mul)})
        if any(larger % smaller for smaller, larger in pairwise(products)):
            return self.reshape(math.gcd(self.shape[0], shape[0]), -1).reshape(shape, **attributes)
        loops = {larger: axis(larger // smaller) for smaller, larger in pairwise(products)}

        def build_indices(sizes: Shape) -> list[Index]:
            return [
                sum((loops[product] * (stop // product) for product in loops if start < product <= stop), Index.of(0))
                for start, stop in pairwise(accumulate(sizes, operator.mul, initial=1))
            ]

        value = self.evaluate_at(*build_indices(self.shape))
        return self.builder.compute_array(build_indices(shape), value, **{"dtype": self.dtype} | attributes)


def _resolve_shape(sizes: Sequence[int], source_shape: Shape) -> Shape:
    """Return `sizes` with a −1 replaced by the size that preserves the element count of `source_shape`."""
    element_count = math.prod(source_shape)
    product = math.prod(sizes)
    shape = tuple(element_count // -product if size == -1 and product < 0 else size for size in sizes)
    if min(shape, default=1) < 1 or math.prod(shape) != element_count:
        raise ValueError(f"reshape: {tuple(sizes)} cannot hold the {element_count} elements of shape {source_shape}")
    return shape
