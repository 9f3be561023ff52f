"""Symbolic differentiation of elementwise expressions."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from leafsolve.ops.expr import REDUCTIONS, Expr, Value, apply_function, collect_nodes, exp, log, sign, to_expr, where


def _differentiate_extremum(y: Expr, a: Expr, b: Expr, is_a_selected: Expr) -> tuple[Value, Value]:
    """Return the partial derivatives of `y`, the maximum or minimum of `a` and `b`.

    A tie splits the gradient equally. A tie with a constant is a clamp, whose derivative there is 0, as for ReLU.
    """
    if a.is_uniform or b.is_uniform:
        return y != b, y != a
    return where(a == b, 0.5, is_a_selected), where(a == b, 0.5, ~is_a_selected)


# The partial derivatives of each primitive, from its result and arguments. Other primitives are piecewise constant.
PARTIAL_DERIVATIVES: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "divide": lambda y, a, b: (1 / b, -y / b),
    "power": lambda y, a, b: (b * a ** (b - 1), where(a == 0, 0, y * log(a))),
    "fmod": lambda y, a, b: (1, (y - a) / b),
    "maximum": lambda y, a, b: _differentiate_extremum(y, a, b, a > b),
    "minimum": lambda y, a, b: _differentiate_extremum(y, a, b, a < b),
    "absolute": lambda y, x: (sign(x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "tanh": lambda y, x: (1 - y * y,),
    "sin": lambda y, x: (apply_function("cos", x),),
    "cos": lambda y, x: (-apply_function("sin", x),),
    "arctan": lambda y, x: (1 / (1 + x * x),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * exp(-x * x),),
}


def differentiate(expression: Expr, variable: Expr) -> Expr:
    """Return d`expression`/d`variable`. The unselected branch of a `where` has no effect, even if it overflows."""
    zero = to_expr(0)
    tangents = {variable: to_expr(1)}
    for node in collect_nodes([expression]):
        arg_tangents = [tangents.get(arg, zero) for arg in node.args]
        if node is variable or all(tangent is zero for tangent in arg_tangents):
            continue
        if node.op == "where":
            tangents[node] = where(node.args[0], arg_tangents[1], arg_tangents[2])
        elif node.op in PARTIAL_DERIVATIVES:
            partials = PARTIAL_DERIVATIVES[node.op](node, *node.args)
            pairs = zip(arg_tangents, partials, strict=True)
            tangents[node] = reduce(
                operator.add, (tangent * partial for tangent, partial in pairs if tangent is not zero)
            )
    return tangents.get(expression, zero)


def find_differentiable_loads(value: Expr) -> list[Expr]:
    """Return the loads for which `value` may have a nonzero derivative, so not those used as conditions or indices."""
    reachable = {value}
    nodes = collect_nodes([value])
    for node in reversed(nodes):
        if node not in reachable:
            continue
        if node.op == "where":
            reachable.update(node.args[1:])
        elif node.op in PARTIAL_DERIVATIVES or node.op in REDUCTIONS:
            reachable.update(node.args)
    return [node for node in nodes if node in reachable and node.op == "load"]
