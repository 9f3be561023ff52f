"""Traced values: Python operators and NumPy functions on them build an expression graph instead of a number."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

if TYPE_CHECKING:
    from leafsolve.ops.index import Axis, Index

# The float64 implementation of each primitive. Comparisons return 1 or 0, and `bfloat16` rounds to the nearest.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": lambda a, b: np.float64(a < b),
    "less_equal": lambda a, b: np.float64(a <= b),
    "equal": lambda a, b: np.float64(a == b),
    "where": lambda condition, a, b: np.where(condition, a, b),
    "detach": lambda x: x,
    "bfloat16": lambda x: np.float32(x).astype(import_module("ml_dtypes").bfloat16).astype(float),
    "erf": np.vectorize(math.erf, otypes=[float]),
}
for _name in "maximum minimum absolute floor fmod sqrt exp expm1 log log1p tanh sin cos arctan".split():  # noqa: SIM905
    PRIMITIVES[_name] = getattr(np, _name)
REDUCTIONS = {"sum": 0.0, "dot": 0.0, "max": -math.inf, "min": math.inf}  # with the identity element of each
REDUCTION_OPERATORS = {"sum": "add", "dot": "add", "max": "maximum", "min": "minimum"}

REDUCTION_HINT = "a formula operates on one element. Use sum_over in a layer's emit, or update.norm(x) in a solver"

NO_AXES: frozenset[Axis] = frozenset()

_interned_nodes: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
_get_index_key = operator.attrgetter("key")

# While set, this function resolves each `if` on a uniform expression.
branch_resolver: ContextVar[Callable[[Expr], bool] | None] = ContextVar("branch_resolver", default=None)


def _make_operator(name: str, reflected: bool = False) -> Callable[[Traced, Value], Expr]:
    return lambda a, b: apply_function(name, b, a) if reflected else apply_function(name, a, b)


class Traced:
    """Base class of values on which Python operators and NumPy functions build expressions.

    `==` builds an expression too. A dataclass with a traced field therefore needs `eq=False`, and sequences of traced
    values cannot be compared or searched. Sets and dicts work, because the hash is the object's identity.
    """

    __slots__ = ()

    def as_expr(self) -> Expr:
        raise NotImplementedError

    __hash__ = object.__hash__
    __add__, __radd__ = _make_operator("add"), _make_operator("add", reflected=True)
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", reflected=True)
    __mul__, __rmul__ = _make_operator("multiply"), _make_operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _make_operator("floor_divide"), _make_operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _make_operator("remainder"), _make_operator("remainder", reflected=True)
    __pow__, __rpow__ = _make_operator("power"), _make_operator("power", reflected=True)
    __lt__, __gt__ = _make_operator("less"), _make_operator("less", reflected=True)
    __le__, __ge__ = _make_operator("less_equal"), _make_operator("less_equal", reflected=True)
    __eq__, __ne__ = _make_operator("equal"), _make_operator("not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = _make_operator("logical_and")
    __or__ = __ror__ = _make_operator("logical_or")

    def __neg__(self) -> Expr:
        return apply_function("multiply", self, -1)

    def __abs__(self) -> Expr:
        return apply_function("absolute", self)

    def __invert__(self) -> Expr:
        return apply_function("logical_not", self)

    def __bool__(self) -> bool:
        if isinstance(self, Expr) and self.is_uniform and (resolve_branch := branch_resolver.get()):
            return resolve_branch(self)
        raise TypeError("a traced value is neither true nor false: use np.where, np.maximum, & and |")

    def __float__(self) -> float:
        raise TypeError("a traced value cannot be converted to float: use NumPy's functions (np.exp), not math's")

    def _reject_reduction(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(REDUCTION_HINT)

    sum = mean = max = min = std = var = _reject_reduction

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Expr:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return apply_function(name, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Expr:
        return apply_function(function.__name__, *args, **kwargs)


class Expr(Traced):
    """A node of an expression graph. Nodes are interned, so a common subexpression is one object."""

    __slots__ = ("__weakref__", "args", "axes", "children", "data", "indices", "is_uniform", "op")

    op: str
    args: tuple[Expr, ...]
    indices: tuple[Index, ...]
    children: tuple[Expr, ...]  # `args`, and the indirect values in `indices`
    data: Any  # a constant's value, a load's `LoadSource`, a reduction's axes, or a run-time scalar's getter
    axes: frozenset[Axis]  # the loop axes that the value depends on
    is_uniform: bool  # whether it depends only on constants and run-time scalars, so that the host can compute it

    def __new__(cls, op: str, args: Sequence[Expr] = (), indices: Sequence[Index] = (), data: Hashable = None) -> Expr:
        key = (op, data, *map(id, args), *map(_get_index_key, indices)) if indices else (op, data, *map(id, args))
        if (node := _interned_nodes.get(key)) is not None:
            return node
        node = object.__new__(cls)
        node.op = op
        node.args = node.children = tuple(args)
        node.indices = tuple(indices)
        node.data = data
        axes = NO_AXES
        is_uniform = op in PRIMITIVES or op in ("constant", "scalar")
        for arg in args:
            axes = arg.axes if axes <= arg.axes else axes | arg.axes  # most nodes share the set of an operand
            is_uniform &= arg.is_uniform
        for index in indices:
            axes |= index.axes
            node.children += index.indirect_values
        node.axes = axes.difference(node.data) if op in REDUCTIONS else axes
        node.is_uniform = is_uniform
        _interned_nodes[key] = node  # last, so that other threads never see a partly initialized node
        return node

    def as_expr(self) -> Expr:
        return self


class ArrayLikeTraced(Traced):
    """Base class of traced values that represent a whole array, to which functions apply elementwise."""

    def apply_elementwise(self, name: str, *values: Any, **options: Any) -> Any:
        """Apply the NumPy function `name` to `values`, of which `self` is one."""
        raise NotImplementedError


Value = Traced | float


def to_expr(value: Value) -> Expr:
    """Convert a number or an index to an expression."""
    if isinstance(value, Traced):
        return value.as_expr()
    if isinstance(value, (float, int, Real, np.bool_)):
        return Expr("constant", data=float(value))
    raise TypeError(f"a formula operates on single values, got a {type(value).__name__}")


def apply_function(name: str, *values: Value, **options: Value) -> Expr:
    """Apply the NumPy function `name` to `values`, with constant folding and algebraic simplification."""
    for value in values:
        if isinstance(value, ArrayLikeTraced):
            return value.apply_elementwise(name, *values, **options)  # type: ignore[no-any-return]
    if name in COMPOSITES:
        return COMPOSITES[name](*(value if value is None else to_expr(value) for value in values), **options)
    if name not in PRIMITIVES:
        if name in ("norm", "sum", "mean", "max", "min", "std", "var"):
            raise TypeError(f"np.{name} cannot be traced: {REDUCTION_HINT}")
        supported = sorted(name for name in PRIMITIVES | COMPOSITES if hasattr(np, name))
        raise TypeError(f"np.{name} cannot be traced; the supported functions are: {', '.join(supported)}")
    args = [to_expr(value) for value in values]
    constants = [arg.data if arg.op == "constant" else None for arg in args]
    if None not in constants:
        with np.errstate(all="ignore"):
            return to_expr(float(PRIMITIVES[name](*map(np.float64, constants))))
    match name, *constants:
        case ("add", 0, _) | ("multiply", 1, _):
            return args[1]
        case ("add" | "subtract", _, 0) | ("multiply" | "divide" | "power", _, 1):
            return args[0]
        case ("multiply" | "divide", 0, _) | ("multiply", _, 0):
            return to_expr(0)
        case "where", float(condition), _, _:
            return args[1 if condition else 2]
        case "where", _, _, _ if args[1] is args[2]:
            return args[1]
        case "divide", _, _ if args[1].is_uniform and not args[0].is_uniform:
            return args[0] * (1 / args[1])
        case "power", _, float(exponent) if (4 * exponent).is_integer() and abs(exponent) <= 8:
            return _expand_power(args[0], exponent)
    return Expr(name, args)


def _expand_power(base: Expr, exponent: float) -> Expr:
    """Express a power by multiplications and square roots, which are many times faster than `pow`."""
    if exponent < 0:
        return 1 / base**-exponent
    if not exponent.is_integer():
        return sqrt(base) ** (2 * exponent)
    return base ** (exponent - 1) * base if exponent else to_expr(1)


def where(condition: Value, a: Value, b: Value) -> Expr:
    return apply_function("where", condition, a, b)


def maximum(a: Value, b: Value) -> Expr:
    return apply_function("maximum", a, b)


def minimum(a: Value, b: Value) -> Expr:
    return apply_function("minimum", a, b)


def detach(x: Value) -> Expr:
    """Return `x` as a constant, through which no gradient flows."""
    return apply_function("detach", x)


def _make_unary_function(name: str) -> Callable[[Value], Expr]:
    return lambda x: apply_function(name, x)


sqrt, exp, expm1, log, log1p, tanh, erf, sign = map(
    _make_unary_function, ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sign")
)


def clip(x: Expr, a_min: Value | None, a_max: Value | None) -> Expr:
    x = x if a_min is None else maximum(x, a_min)
    return x if a_max is None else minimum(x, a_max)


def _compute_remainder(a: Expr, b: Expr) -> Expr:
    """Return `a % b`, which has the sign of `b`. It uses `fmod`, which is exact, because OpenCL's division is not."""
    remainder = apply_function("fmod", a, b)
    has_wrong_sign = where(b < 0, remainder > 0, remainder < 0)
    return where(has_wrong_sign, remainder + b, remainder)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Return `a // b` as NumPy does, by rounding a quotient that is an integer up to rounding error."""
    remainder = apply_function("fmod", a, b)
    quotient = Expr("divide", (where(b == 0, a, a - remainder), b))  # `/` may use the less accurate reciprocal
    floor = apply_function("floor", quotient)
    has_wrong_sign = where(b < 0, remainder > 0, remainder < 0)
    return floor + (quotient - floor > 0.5) - has_wrong_sign


def _round_half_to_even(x: Expr) -> Expr:
    floor = apply_function("floor", x)
    return floor + where(x - floor == 0.5, apply_function("fmod", floor, 2) != 0, x - floor > 0.5)


def _compute_arcsinh(x: Expr) -> Expr:
    """Return the inverse hyperbolic sine, with no cancellation near 0 and no overflow of the square."""
    a = where(x < 0, -x, x)
    magnitude = where(a > 1e9, log(a) + math.log(2), log1p(a + a * a / (1 + sqrt(1 + a * a))))
    return where(x < 0, -magnitude, magnitude)


# NumPy functions that are defined in terms of the primitives.
COMPOSITES: dict[str, Callable[..., Expr]] = {
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": lambda a, b: ~(a == b),
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: where(a, where(b, 1, 0), 0),
    "logical_or": lambda a, b: where(a, 1, where(b, 1, 0)),
    "logical_xor": lambda a, b: ~a != ~b,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "negative": operator.neg,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "ceil": lambda x: -apply_function("floor", -x),
    "trunc": lambda x: where(x < 0, apply_function("ceil", x), apply_function("floor", x)),
    "rint": _round_half_to_even,
    "clip": clip,
    "floor_divide": _floor_divide,
    "remainder": _compute_remainder,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda a, b: where(a > b, a, b) + log1p(exp(where(a > b, b - a, a - b))),
    "tan": lambda x: apply_function("sin", x) / apply_function("cos", x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "arcsin": lambda x: apply_function("arctan", x / sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * apply_function("arctan", sqrt((1 - x) / (1 + x))),
    "arcsinh": _compute_arcsinh,
    "arccosh": lambda x: where(x > 1e9, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))),
    "arctanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "hypot": lambda a, b: sqrt(a * a + b * b),
    "zeros_like": lambda x: to_expr(0),
    "ones_like": lambda x: to_expr(1),
}


_make_getter = cache(operator.itemgetter)  # one getter for each name, so that equal scalars are interned


def runtime_scalar(source: str | Callable[[Mapping[str, Any]], float]) -> Expr:
    """Return a scalar that is supplied at each call of a program, such as the learning rate.

    Arithmetic on run-time scalars and constants alone is done on the host, in float64.

    Args:
        source: The name of one of the program's keyword arguments, or a function of the mapping of all of them.
    """
    return Expr("scalar", data=_make_getter(source) if isinstance(source, str) else source)


def random_uniform(counter: Index, keys: tuple[Expr, Expr]) -> Expr:
    """Return a random sample from [0, 1) that is a pure function of `counter` and two integer `keys` below 2**24."""
    return Expr("random", keys, [counter])


def get_reduction_term(reduction: Expr) -> Expr:
    """Return the expression that `reduction` accumulates."""
    return reduction.args[0] * reduction.args[1] if reduction.op == "dot" else reduction.args[0]


def collect_nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Return `roots` and their descendants in topological order: each node once, after its children."""
    visited: dict[Expr, None] = {}
    _visit_postorder(roots, visited)
    return list(visited)


def _visit_postorder(roots: Iterable[Expr], visited: dict[Expr, None]) -> None:
    for node in roots:
        if node not in visited:
            if node.children:
                _visit_postorder(node.children, visited)
            visited[node] = None


def compile_host_function(node: Expr, vectorized: bool = False) -> Callable[[Any], Any]:
    """Return a function that evaluates the uniform `node` in float64 from a program's keyword arguments.

    If `vectorized`, it takes a sequence of such mappings, and returns an array.
    """
    if node.op == "constant":
        constant = np.float64(node.data)
        return lambda values: constant
    if node.op == "scalar":
        getter = node.data
        if vectorized:
            return lambda series: np.array([getter(values) for values in series], np.float64)
        return lambda values: np.float64(getter(values))
    function = PRIMITIVES[node.op]
    args = [compile_host_function(arg, vectorized) for arg in node.args]
    if len(args) == 2:  # fast path: most primitives are binary, and this runs at every iteration
        left, right = args
        return lambda values: function(left(values), right(values))
    return lambda values: function(*[arg(values) for arg in args])
