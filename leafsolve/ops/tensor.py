"""Symbolic tensors: a shape, a storage type and a layout, with no memory until a backend allocates it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.ops.expr import Expr
from leafsolve.ops.index import Axis, Index, Shape, collect_axes


class DType(StrEnum):
    """The storage type of a tensor. Expressions compute in float32, and convert on each load and store."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"  # rounds to the nearest, ties to even
    FLOAT16 = "float16"  # likewise
    INT32 = "int32"  # integer types round towards zero, saturate, and store NaN as 0
    INT8 = "int8"
    UINT8 = "uint8"

    @property
    def is_integer(self) -> bool:
        return self in (DType.INT32, DType.INT8, DType.UINT8)

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            import ml_dtypes  # noqa: F401 (registers the type with NumPy; imported lazily because it is slow)
        return np.dtype(self.value)


def get_channels_last_order(rank: int) -> Shape:
    """Return the default memory order of a batch with `rank` axes: samples outermost, channels innermost."""
    return (0, *range(2, rank), 1)[:rank]


class LoadSource(NamedTuple):
    """The tensor that a load reads, and the value of out-of-bounds reads."""

    tensor: Tensor
    fill: float


class QuantizedStorage(NamedTuple):
    """The memory of a read-only float32 tensor whose element [i, ...] is the int8 `values`[i, ...] * `scales`[i]."""

    values: Tensor
    scales: Tensor


@dataclass(eq=False, repr=False)
class Tensor:
    """A symbolic tensor.

    Attributes:
        shape: The logical, channel-first shape.
        dtype: The storage type.
        order: The axes in memory order, outermost first. The default is channels last.
        row_axis: The batch axis, or None. Only a tensor with a batch axis may be padded in memory.
        first_axis: The axis of a batch that its first axis aligns with in `tape.elementwise`: 1 for a weight.
        persistent: Whether it keeps its value between program calls. Other tensors are scratch memory of a plan.
        is_constant: A hint that this persistent tensor rarely changes, so that functions of it are worth caching.
        quantized: Its storage, if it has no memory of its own. Ops read it as any other tensor.
    """

    shape: Shape
    _: KW_ONLY
    dtype: DType = DType.FLOAT32
    order: Shape = ()
    row_axis: int | None = 0
    first_axis: int = 0
    persistent: bool = False

    def __post_init__(self) -> None:
        self.shape = tuple(map(int, self.shape))
        self.dtype = DType(self.dtype)
        self.order = tuple(self.order) or get_channels_last_order(len(self.shape))
        if sorted(self.order) != list(range(len(self.shape))):
            raise ValueError(f"order must list each axis of shape {self.shape} once, got {self.order}")
        self.row_axis = self.row_axis if self.shape else None
        self.size = math.prod(self.shape)
        self.base: Tensor | None = None
        self.offset = 0
        self.subtensors: list[Tensor] = []
        self.initial_value: ArrayLike = 0.0
        self.is_constant = False
        self.quantized: QuantizedStorage | None = None

    @staticmethod
    def row_major(shape: Sequence[int], **attributes: Any) -> Tensor:
        """Create a row-major tensor with no batch axis."""
        return Tensor(tuple(shape), order=tuple(range(len(shape))), row_axis=None, **attributes)

    @staticmethod
    def constant(values: ArrayLike) -> Tensor:
        """Create a persistent tensor that is initialized to `values`, and broadcasts like a weight."""
        tensor = Tensor.row_major(np.shape(values), first_axis=1, persistent=True)
        tensor.initial_value = values
        return tensor

    def create_like(self, persistent: bool = False, **overrides: Any) -> Tensor:
        """Create a tensor with the attributes of this one, except `persistent` and `overrides`."""
        return replace(self, persistent=persistent, **overrides)

    def set_base(self, base: Tensor, offset: int) -> Tensor:
        """Store this tensor inside the flat tensor `base`, starting at element `offset`, and return it."""
        self.base = base
        self.offset = offset
        self.persistent = base.persistent
        base.subtensors.append(self)
        return self

    def quantize(self) -> None:
        """Store this persistent float32 tensor as int8, with a scale for each index of its first axis."""
        scales = Tensor.row_major(self.shape[:1], persistent=True)
        self.quantized = QuantizedStorage(self.create_like(persistent=True, dtype=DType.INT8), scales)
        for tensor in self.quantized:
            tensor.is_constant = self.is_constant

    @property
    def root(self) -> Tensor:
        """The tensor that owns the memory."""
        return self.base or self

    def at(self, *indices: Index | Expr | int, fill: float = 0.0) -> Expr:
        """Return a load of the element at `indices`, whose value is `fill` where they are out of bounds."""
        if len(indices) != len(self.shape):
            raise IndexError(f"a tensor of shape {self.shape} takes {len(self.shape)} indices, got {len(indices)}")
        return Expr("load", indices=tuple(map(Index.of, indices)), data=LoadSource(self, fill))

    def __getitem__(self, indices: Index | Expr | int | tuple[Index | Expr | int, ...]) -> Expr:
        """Like `at`, but reject the out-of-bounds reads to which NumPy gives another meaning."""
        indices = indices if isinstance(indices, tuple) else (indices,)
        for dim, (index, size) in enumerate(zip(indices, self.shape, strict=False)):
            if isinstance(index, int) and index < 0:
                raise IndexError(f"negative indices are not supported: write {size + index} for {index} on axis {dim}")
            if isinstance(index, (int, Index)):
                self._validate_index_range(Index.of(index), dim)
        return self.at(*indices)

    def _validate_index_range(self, index: Index, dim: int) -> None:
        """Reject a constant or an unshifted loop index that exceeds axis `dim`."""
        size, (_, high) = self.shape[dim], index.get_bounds()
        if high < size or (index.terms and not index.is_full_range(high + 1)):
            return
        if size == 1 and index.terms:
            raise IndexError(
                f"axis {dim} of shape {self.shape} is not broadcast: index it with 0, or pad it with x.at(...)"
            )
        raise IndexError(
            f"index {high} is out of bounds for axis {dim} of shape {self.shape}: "
            "check the order of the indices, or pad the axis with x.at(...)"
        )

    def _reject_arithmetic(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("a Tensor has no arithmetic operators: use tape.elementwise, tape.array or tape.map")

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __array_ufunc__ = _reject_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _reject_arithmetic
    __iter__ = None  # otherwise Python would iterate with `__getitem__`, which never raises out of bounds


@contextmanager
def treat_as_constant(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Set `is_constant` on `tensors` for the programs that the block compiles."""
    variables = [tensor for tensor in tensors if not tensor.is_constant]
    for tensor in variables:
        tensor.is_constant = True
    try:
        yield
    finally:
        for tensor in variables:
            tensor.is_constant = False


def covers_tensor(load: Expr) -> bool:
    """Return whether each index of `load` is a distinct axis or loop counter over its whole dimension."""
    shape = load.data.tensor.shape
    terms = [term for index in load.indices for term in index.terms]
    return all(map(Index.is_full_range, load.indices, shape)) and len(set(terms)) == len(terms)


def is_in_bounds(load: Expr) -> bool:
    """Return whether `load` provably accesses no element outside its tensor."""
    return all(map(Index.is_within, load.indices, load.data.tensor.shape))


def get_stride(load: Expr, axis: Axis) -> int:
    """Return the distance in elements between the reads of `load` along `axis`, ignoring padding."""
    tensor = load.data.tensor
    stride = 0
    for dim in tensor.order:
        stride = stride * tensor.shape[dim] + load.indices[dim].get_coefficient(axis)
    return abs(stride)


def are_disjoint(a: Expr, b: Expr) -> bool:
    """Return whether two accesses to one tensor provably share no element, by their ranges or by interleaving."""
    for index_a, index_b in zip(a.indices, b.indices, strict=True):
        if index_a.indirect_values or index_b.indirect_values:
            continue
        low_a, high_a = index_a.get_bounds()
        low_b, high_b = index_b.get_bounds()
        period = math.gcd(*index_a.terms.values(), *index_b.terms.values()) or 1
        if high_a < low_b or high_b < low_a or (index_a.offset - index_b.offset) % period:
            return True
    return False


def have_same_inner_axis(a: Expr, b: Expr) -> bool:
    """Return whether two loads have their smallest stride along the same axis, so that both vectorize along it."""
    inner_axes = {min(collect_axes(load.indices), key=partial(get_stride, load), default=None) for load in (a, b)}
    return len(inner_axes) == 1


def is_int32_load(node: Expr) -> bool:
    return node.op == "load" and node.data.tensor.dtype is DType.INT32
