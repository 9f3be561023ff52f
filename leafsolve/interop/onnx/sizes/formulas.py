"""Fits a constant that differs between traces as a function of their sizes, and emits that function."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from leafsolve.base.arrays import Array
from leafsolve.interop.onnx.graph import Constant, OnnxGraph

MAX_FITTED_ELEMENTS = 16  # of a constant whose elements depend on the sizes
EXPONENTS = (1, -1, 2, -2)  # a number is a formula if this power of it is a polynomial, as for 1 / L or 1 / √L
TOLERANCE = 1e-11  # relative to the largest value


class SizeDependenceError(Exception):
    """The traces at different sizes have no common form."""


def _list_monomials(variable_count: int) -> list[tuple[bool, ...]]:
    """Return the variables of each term of a multilinear polynomial, the constant term first."""
    return list(product((False, True), repeat=variable_count))


class _Polynomial(NamedTuple):
    """A multilinear function of the sizes, of which the last is replaced by (size + `shift`) // `stride`."""

    coefficients: tuple[float, ...]
    stride: int
    shift: int


class SizeEmitter:
    """Adds functions of the sizes to `graph`. Each of `size_values` is an int64 vector of one element."""

    def __init__(self, graph: OnnxGraph, size_values: Sequence[str]) -> None:
        self.graph = graph
        self._size_values = size_values
        self.add_polynomial = cache(self._add_polynomial)

    def _add_polynomial(self, polynomial: _Polynomial, dtype: DTypeLike) -> str:
        graph, variables = self.graph, list(self._size_values)
        if polynomial.stride > 1:
            shifted = graph.add_node("Add", variables[-1], graph.add_integers(polynomial.shift))
            variables[-1] = graph.add_node("Div", shifted, graph.add_integers(polynomial.stride))
        terms = []
        for coefficient, monomial in zip(polynomial.coefficients, _list_monomials(len(variables)), strict=True):
            if coefficient:
                factors = [graph.add_cast(variable, dtype) for variable in compress(variables, monomial)]
                factors += [graph.add_constant([coefficient], dtype)] if coefficient != 1 or not factors else []
                terms.append(reduce(partial(graph.add_node, "Mul"), factors))
        return reduce(partial(graph.add_node, "Add"), terms)


Formula = Callable[[SizeEmitter], str]


class SizeFitter:
    """Fits values that were observed at each of `sizes`, which must outnumber the terms of a polynomial.

    The last size may be divided by a factor of `period`, and must then have been observed with every remainder.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], period: int) -> None:
        monomials = np.array(_list_monomials(len(sizes[0])))
        self._bases = {}  # by stride and shift: the value of each monomial in each trace, and its pseudoinverse
        for stride in (divisor for divisor in range(1, period + 1) if period % divisor == 0):
            for shift in range(stride):
                variables = np.array([(*row[:-1], (row[-1] + shift) // stride) for row in sizes])
                basis = (variables[:, None] ** monomials).prod(axis=2)
                self._bases[stride, shift] = basis, np.linalg.pinv(basis)
        self.has_tables = False  # whether a formula slices the first trace's table, which limits the sizes

    def fit_constant(self, constants: Sequence[Constant]) -> Formula:
        """Return a formula that gives each of `constants`, or raise `SizeDependenceError`."""
        arrays, dtype = [constant.value for constant in constants], constants[0].dtype.type
        if len({(constant.value.ndim, constant.dtype) for constant in constants}) > 1:
            raise SizeDependenceError
        if len({array.shape for array in arrays}) > 1:
            return self._fit_table(arrays, dtype)
        if arrays[0].size > MAX_FITTED_ELEMENTS:
            raise SizeDependenceError
        vector = self._fit_vector([array.ravel().tolist() for array in arrays], dtype)
        shape = arrays[0].shape
        return vector if len(shape) == 1 else lambda emitter: emitter.graph.add_reshape(vector(emitter), *shape)

    def _fit_vector(self, vectors: Sequence[Sequence[float]] | Array, dtype: type[np.generic] = np.int64) -> Formula:
        elements = [self._fit_number(values, dtype) for values in np.array(vectors, float).T]
        return lambda emitter: emitter.graph.add_node("Concat", *(element(emitter) for element in elements), axis=0)

    def _fit_polynomial(self, values: Array, is_integer: bool) -> _Polynomial | None:
        tolerance = TOLERANCE * np.abs(values).max()
        for (stride, shift), (basis, inverse) in self._bases.items():
            solution = inverse @ values
            for coefficients in [solution.round()] if is_integer else [solution.round(), solution]:
                if np.abs(basis @ coefficients - values).max() <= tolerance:
                    return _Polynomial(tuple(coefficients), stride, shift)
        return None

    def _fit_number(self, values: Array, dtype: type[np.generic]) -> Formula:
        if (values == values[0]).all():
            return lambda emitter: emitter.graph.add_constant(values[:1], dtype)
        if not np.isfinite(values).all():
            raise SizeDependenceError
        if dtype is np.int64:
            if (integers := self._fit_polynomial(values, True)) is None:
                raise SizeDependenceError
            return lambda emitter: emitter.add_polynomial(integers, np.int64)
        sign = np.sign(values.sum()) or 1
        for exponent in EXPONENTS if (values * sign > 0).all() else EXPONENTS[:1]:
            with np.errstate(all="ignore"):
                polynomial = self._fit_polynomial((values * sign) ** float(exponent), False)
            if polynomial is not None:
                break
        else:
            raise SizeDependenceError

        def emit_root(emitter: SizeEmitter) -> str:
            graph, power = emitter.graph, emitter.add_polynomial(polynomial, np.float64)
            root = graph.add_node("Pow", power, graph.add_constant(1 / exponent, np.float64))
            return graph.add_cast(graph.add_node("Mul", root, graph.add_constant(sign, np.float64)), dtype)

        return emit_root

    def _fit_table(self, arrays: Sequence[Array], dtype: type[np.generic]) -> Formula:
        """Fit arrays that are uniform along some dimensions, and along the others a range of the first array."""
        full_shape = self._fit_vector([array.shape for array in arrays])
        for dim in range(arrays[0].ndim):
            if all((array == array.take([0], dim)).all() for array in arrays):
                arrays = [array.take([0], dim) for array in arrays]
        table, shapes = arrays[0], np.array([array.shape for array in arrays])
        for fraction in (0, 1, 0.5):  # the start, the end or the centre
            starts = ((shapes[0] - shapes) * fraction).astype(int)
            ranges = [tuple(map(slice, start, start + shape)) for start, shape in zip(starts, shapes, strict=True)]
            if starts.min() >= 0 and all(map(np.array_equal, map(table.__getitem__, ranges), arrays)):
                break
        else:
            raise SizeDependenceError
        bounds = [self._fit_vector(starts), self._fit_vector(starts + shapes)]
        self.has_tables |= bool((shapes != shapes[0]).any())

        def emit_table(emitter: SizeEmitter) -> str:
            graph = emitter.graph
            part = graph.add_node("Slice", graph.add_constant(table, dtype), *(bound(emitter) for bound in bounds))
            return graph.add_node("Expand", part, full_shape(emitter))

        return emit_table
