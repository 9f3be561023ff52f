"""Tensor indices as affine functions of loop axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

import numpy as np

from leafsolve.ops.expr import Expr, Traced, Value, apply_function, to_expr

Item = TypeVar("Item")
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable that runs from 0 to `size` - 1."""

    size: int


@dataclass(frozen=True, eq=False)
class IndirectIndex:
    """A traced value, such as a label, used as an index. Two are equal if they hold the same interned node."""

    value: Expr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndirectIndex) and other.value is self.value

    def __hash__(self) -> int:
        return hash(self.value)


@dataclass(frozen=True)
class LoopCounter:
    """A counter of a `Loop` op, the outer one at `level` 0. For each op in the body it is a constant below `size`."""

    level: int
    size: int


IndexTerm = Axis | IndirectIndex | LoopCounter

LOOP_COUNTER_NAMES = ("step0", "step1")  # the run-time scalars that hold the loop counters, by level


def _make_comparison(name: str, compare: Callable[[int, int], bool]) -> Callable[[Index, Value], Expr]:
    """Return an operator that compares indices by their exact difference, folded if its bounds decide the result."""

    def compare_indices(index: Index, other: Value) -> Expr:
        if not _is_affine(other) or (difference := index - other).indirect_values:
            return apply_function(name, index, other)
        low, high = difference.get_bounds()
        nearest_to_zero = min(max(low, 0), high)
        results = {compare(value, 0) for value in (low, nearest_to_zero, high)}
        return to_expr(results.pop()) if len(results) == 1 else apply_function(name, difference, 0)

    return compare_indices


def _is_affine(value: object) -> TypeGuard[Index | int]:
    return isinstance(value, (Index, int, np.integer))


class Index(Traced):
    """An integer offset plus integer multiples of axes, indirect indices and loop counters.

    Sums and integer multiples are indices again. Other arithmetic returns an expression, and so do comparisons:
    to test whether two indices are the same, compare their `key`.
    """

    __slots__ = ("axes", "indirect_values", "key", "loop_counters", "offset", "terms")

    def __init__(self, terms: dict[IndexTerm, int], offset: int = 0) -> None:
        if 0 in terms.values():
            terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
        self.terms = terms  # indices share this dict, so it is never modified
        self.offset = offset
        self.key = frozenset(terms.items()), offset
        self.indirect_values: tuple[Expr, ...] = ()
        self.loop_counters: tuple[LoopCounter, ...] = ()
        for term in terms:
            if isinstance(term, IndirectIndex):
                self.indirect_values += (term.value,)
            elif isinstance(term, LoopCounter):
                self.loop_counters += (term,)
        self.axes: frozenset[Axis] = frozenset(terms)  # type: ignore[arg-type]
        if self.indirect_values or self.loop_counters:
            self.axes = frozenset(collect_axes([self])).union(*(value.axes for value in self.indirect_values))

    @staticmethod
    def of(value: Index | Axis | LoopCounter | Expr | int) -> Index:
        """Convert `value` to an index. An expression becomes an indirect index."""
        if isinstance(value, Index):
            return value
        if isinstance(value, (Axis, LoopCounter, Expr)):
            return Index({IndirectIndex(value) if isinstance(value, Expr) else value: 1})
        return Index({}, operator.index(value))

    def as_expr(self) -> Expr:
        return Expr("index", indices=[self]) if self.terms else to_expr(self.offset)

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not _is_affine(other):
            return apply_function("add", self, other)  # type: ignore[return-value]
        other = Index.of(other)
        sums = {term: self.get_coefficient(term) + coefficient for term, coefficient in other.terms.items()}
        return Index(self.terms | sums, self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        if not isinstance(factor, (int, np.integer)):
            return apply_function("multiply", self, factor)
        if factor == 1:
            return self
        terms = {term: coefficient * int(factor) for term, coefficient in self.terms.items()}
        return Index(terms, self.offset * int(factor))

    def __neg__(self) -> Index:  # type: ignore[override]
        return self * -1

    def __sub__(self, other: Index | int) -> Index:  # type: ignore[override]
        return self + -other

    def __rsub__(self, other: int) -> Index:  # type: ignore[override]
        return -self + other

    def __floordiv__(self, divisor: int) -> Expr:  # type: ignore[override]
        # A float division may round either way, so the added 0.5 keeps the quotient away from integers.
        return apply_function("floor", (self.as_expr() + math.copysign(0.5, divisor)) / operator.index(divisor))

    def __mod__(self, divisor: int) -> Expr:  # type: ignore[override]
        return self.as_expr() - self // divisor * divisor

    __radd__, __rmul__ = __add__, __mul__  # type: ignore[assignment]
    __lt__, __le__ = _make_comparison("less", operator.lt), _make_comparison("less_equal", operator.le)
    __gt__, __ge__ = _make_comparison("greater", operator.gt), _make_comparison("greater_equal", operator.ge)
    __eq__, __ne__ = _make_comparison("equal", operator.eq), _make_comparison("not_equal", operator.ne)

    def get_coefficient(self, term: IndexTerm) -> int:
        """Return the coefficient of `term`, or 0 if the index does not contain it."""
        return self.terms.get(term, 0)

    def get_bounds(self) -> tuple[int, int]:
        """Return the minimum and maximum value, ignoring indirect terms."""
        low = high = self.offset
        for term, coefficient in self.terms.items():
            if not isinstance(term, IndirectIndex):
                extent = coefficient * (term.size - 1)
                if extent < 0:
                    low += extent
                else:
                    high += extent
        return low, high

    def is_within(self, size: int) -> bool:
        """Return whether the index provably lies in `range(size)`."""
        low, high = self.get_bounds()
        return not self.indirect_values and low >= 0 and high < size

    def is_full_range(self, size: int) -> bool:
        """Return whether the index is a single axis or loop counter of `size`, or 0 if `size` is 1."""
        has_unit_stride = list(self.terms.values()) in ([], [1])
        return has_unit_stride and not self.indirect_values and self.get_bounds() == (0, size - 1)


def get_index_keys(indices: Iterable[Index]) -> tuple[Hashable, ...]:
    """Return the keys of `indices`, which can be compared with `==`."""
    return tuple(index.key for index in indices)


def count_points(loop_axes: Iterable[Axis]) -> int:
    """Return the number of iterations of nested loops over `loop_axes`."""
    return math.prod(axis.size for axis in loop_axes)


def axis(size: int) -> Index:
    """Return a new index that runs over `range(size)`, or the constant 0 if `size` is 1."""
    return Index.of(Axis(size) if size != 1 else 0)


def axes(shape: Iterable[int]) -> tuple[Index, ...]:
    """Return a new index for each size in `shape`."""
    return tuple(axis(size) for size in shape)


def collect_axes(indices: Iterable[Index]) -> tuple[Axis, ...]:
    """Return the distinct axes that are direct terms of `indices`, in order of appearance."""
    return tuple({term: None for index in indices for term in index.terms if isinstance(term, Axis)})


def infer_shape(indices: Iterable[Index]) -> Shape:
    """Return the smallest shape that contains every value of `indices`."""
    return tuple(index.get_bounds()[1] + 1 for index in indices)


def combine_indices(indices: Iterable[Index], factors: Iterable[int], offset: int = 0) -> Index:
    """Return the linear combination of `indices` with `factors`, plus `offset`."""
    terms: dict[IndexTerm, int] = {}
    for index, factor in zip(indices, factors, strict=True):
        offset += index.offset * factor
        for term, coefficient in index.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * factor
    return Index(terms, offset)


def ravel_index(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """Return the row-major offset of `indices` in an array of `shape`."""
    offset = Index.of(0)
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return offset


def replace_item(items: Sequence[Item], dim: int, item: Item) -> tuple[Item, ...]:
    """Return a shape or a tuple of indices with `item` at the non-negative index `dim`."""
    return (*items[:dim], item, *items[dim + 1 :])
