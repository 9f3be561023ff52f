"""The ONNX nodes for elementwise primitives, and for the activations that a runtime computes faster as a whole."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from leafsolve.interop.onnx.lowering.arrays import LabelledArray
from leafsolve.layers.activations import sigmoid, softplus
from leafsolve.ops import Expr, Tensor, erf, expm1, maximum, runtime_scalar, to_expr, where
from leafsolve.ops.expr import collect_nodes

# The ONNX operator for each primitive, where that is not its capitalized name.
OPERATORS = {
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "maximum": "Max", "minimum": "Min",
    "absolute": "Abs", "arctan": "Atan",
}  # fmt: skip
COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
SERIES_BOUND = 0.01  # below this magnitude, three terms of a Taylor series are more precise than the direct formula

# In a pattern, these match any expression. They are loads, since arithmetic on scalars is simplified differently.
X, SLOPE = Tensor((1,))[0], Tensor((1,))[0]
COEFFICIENT = runtime_scalar("coefficient")  # matches any constant
PRELU = where(X > 0, X, SLOPE * X)


def _lower_gelu(x: LabelledArray, _: float) -> LabelledArray:
    """Use the sequence of operators that ONNX Runtime fuses."""
    doubled_cdf = x.apply_operator("Div", math.sqrt(2)).apply_operator("Erf").apply_operator("Add", 1)
    return x.apply_operator("Mul", doubled_cdf).apply_operator("Mul", 0.5)


ACTIVATIONS: dict[Expr, Callable[[LabelledArray, float], LabelledArray]] = {
    maximum(X, 0): lambda x, _: x.apply_operator("Relu"),
    sigmoid(X): lambda x, _: x.apply_operator("Sigmoid"),
    softplus(X): lambda x, _: x.apply_operator("Softplus"),
    where(X > 0, X, COEFFICIENT * X): lambda x, alpha: x.apply_operator("LeakyRelu", alpha=alpha),
    where(X > 0, X, expm1(X)): lambda x, alpha: x.apply_operator("Elu", alpha=alpha),
    where(X > 0, X, COEFFICIENT * expm1(X)): lambda x, alpha: x.apply_operator("Elu", alpha=alpha),
    0.5 * X * (1 + erf(X / math.sqrt(2))): _lower_gelu,
}


def _match_pattern(pattern: Expr, node: Expr, bindings: dict[Expr, Expr]) -> bool:
    """Return whether `node` is `pattern` with expressions for its variables, and add those to `bindings`."""
    if pattern is X or pattern is SLOPE or (pattern is COEFFICIENT and node.op == "constant"):
        return bindings.setdefault(pattern, node) is node
    if not pattern.args or pattern.op != node.op:
        return pattern is node
    return all(_match_pattern(*pair, bindings) for pair in zip(pattern.args, node.args, strict=True))


def lower_function(node: Expr, evaluate: Callable[[Expr], LabelledArray]) -> LabelledArray:
    """Return the value of the elementwise `node`. `evaluate` returns that of a subexpression."""
    for pattern, lower_activation in ACTIVATIONS.items():
        bindings: dict[Expr, Expr] = {}
        if _match_pattern(pattern, node, bindings):
            return lower_activation(evaluate(bindings[X]).cast(), bindings.get(COEFFICIENT, to_expr(1)).data)
    bindings = {}
    if _match_pattern(PRELU, node, bindings) and bindings[SLOPE].axes <= bindings[X].axes:
        x, slope = evaluate(bindings[X]).cast(), evaluate(bindings[SLOPE]).cast()
        return replace(x, name=x.graph.add_node("PRelu", x.name, slope.align_axes(x.axes)))
    args = list(map(evaluate, node.args))
    if _is_logit_mask(node):  # Add is faster than Where
        return args[1].apply_operator("Add", args[0].cast(np.bool_).apply_operator("Where", 0, args[2]))
    if node.op == "detach":
        return args[0]
    if node.op == "where":
        return args[0].cast(np.bool_).apply_operator("Where", args[1].cast(), args[2].cast())
    if node.op in COMPARISONS:
        a, b = (x.cast(np.int64 if all(x.dtype is np.int64 for x in args) else np.float32) for x in args)
        return a.apply_operator(COMPARISONS[node.op], b, dtype=np.bool_)
    return _lower_arithmetic(node.op, *(x.cast() for x in args))


def _is_logit_mask(node: Expr) -> bool:
    """Return whether `node` selects between a scaled contraction and −∞, by a mask with fewer axes."""
    if node.op != "where" or node.args[2] is not to_expr(-math.inf) or not node.args[0].axes < node.axes:
        return False
    operations = {inner.op for inner in collect_nodes([node.args[1]])}
    return "dot" in operations and operations <= {"dot", "load", "constant", "add", "multiply"}


def _lower_arithmetic(op: str, x: LabelledArray, *others: LabelledArray) -> LabelledArray:
    match op:
        case "subtract" if others[0].is_constant:  # runtimes fold an Add into a preceding convolution
            return x.apply_operator("Add", others[0].apply_operator("Neg"))
        case "fmod":
            return x.apply_operator("Mod", *others, fmod=1)
        case "bfloat16":
            return round_to_bfloat16(x)
        case "expm1":
            return _refine_near_zero(x, x.apply_operator("Exp").apply_operator("Sub", 1), [1 / 6, 1 / 2, 1])
        case "log1p":
            return _refine_near_zero(x, x.apply_operator("Add", 1).apply_operator("Log"), [1 / 3, -1 / 2, 1])
    return x.apply_operator(OPERATORS.get(op, op.capitalize()), *others)


def _refine_near_zero(x: LabelledArray, direct: LabelledArray, coefficients: Sequence[float]) -> LabelledArray:
    """Return `direct`, or for a small `x` the polynomial with `coefficients`, from the highest to the linear one."""
    series = x.apply_operator("Mul", coefficients[0])
    for coefficient in coefficients[1:]:
        series = series.apply_operator("Add", coefficient).apply_operator("Mul", x)
    is_small = x.apply_operator("Abs").apply_operator("Less", SERIES_BOUND, dtype=np.bool_)
    return is_small.apply_operator("Where", series, direct)


def round_to_bfloat16(x: LabelledArray) -> LabelledArray:
    return x.apply_operator("Cast", to=TensorProto.BFLOAT16).apply_operator("Cast", to=TensorProto.FLOAT)
