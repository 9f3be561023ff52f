"""Elementwise functions, activations, comparisons and logic."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.activations import GELU, sigmoid, softplus
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import erf

FLOAT32_MAX = float(np.finfo(np.float32).max)

UNARY_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "Abs": np.abs, "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh, "Atan": np.arctan,
    "Atanh": np.arctanh, "Ceil": np.ceil, "Cos": np.cos, "Cosh": np.cosh, "Exp": np.exp, "Expm1": np.expm1,
    "Floor": np.floor, "IsNaN": np.isnan, "Log": np.log, "Log1p": np.log1p, "Neg": np.negative, "Not": np.logical_not,
    "Reciprocal": np.reciprocal, "Round": np.rint, "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt, "Tan": np.tan,
    "Tanh": np.tanh,
}  # fmt: skip
BINARY_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    "And": np.logical_and, "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "Less": np.less, "LessOrEqual": np.less_equal, "Or": np.logical_or, "Xor": np.logical_xor,
}  # fmt: skip


def _register_functions(operator_name: str, function: Callable[..., Operand], input_count: int) -> None:
    """Register `function` with a signature that accepts exactly `input_count` inputs and no attributes."""
    register(operator_name)((lambda x, /: function(x)) if input_count == 1 else (lambda a, b, /: function(a, b)))


for _input_count, _functions in enumerate((UNARY_FUNCTIONS, BINARY_FUNCTIONS), start=1):
    for _name, _function in _functions.items():
        _register_functions(_name, _function, _input_count)

register("Sign")(lambda x, /: np.where(np.isnan(x), x, np.sign(x)))
register("Where")(lambda condition, a, b, /: np.where(condition, a, b))
register("Max")(lambda *inputs: reduce(np.maximum, inputs))
register("Min")(lambda *inputs: reduce(np.minimum, inputs))
register("Sum")(lambda *inputs: reduce(np.add, inputs))
register("Mean")(lambda *inputs: reduce(np.add, inputs) / len(inputs))

register("Relu")(lambda x, /: np.maximum(x, 0))
register("LeakyRelu")(lambda x, /, *, alpha=0.01: np.where(x > 0, x, alpha * x))
register("PRelu")(lambda x, slope, /: np.where(x > 0, x, slope * x))
register("ThresholdedRelu")(lambda x, /, *, alpha=1.0: np.where(x > alpha, x, 0))
register("Elu")(lambda x, /, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)))
register("Celu")(lambda x, /, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)))
register("Selu")(lambda x, /, *, alpha=1.6732632, gamma=1.050701: gamma * np.where(x > 0, x, alpha * np.expm1(x)))
register("HardSigmoid")(lambda x, /, *, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1))
register("HardSwish")(lambda x, /: x * np.clip(x / 6 + 0.5, 0, 1))
register("Softsign")(lambda x, /: x / (1 + abs(x)))

register("Erf")(lambda x, /, *, context: erf(context.to_array(x)))
register("Sigmoid")(lambda x, /, *, context: sigmoid(context.to_array(x)))
register("Softplus")(lambda x, /, *, context: softplus(context.to_array(x)))
register("Mish")(lambda x, /, *, context: x * np.tanh(softplus(context.to_array(x))))
register("Swish")(lambda x, /, *, alpha=1.0, context: x * sigmoid(alpha * context.to_array(x)))


@register("Gelu")
def apply_gelu(x: Operand, /, *, approximate: str = "none", context: Context) -> Operand:
    if approximate not in ("none", "tanh"):
        raise OptionError(f"approximate must be 'none' or 'tanh', got '{approximate}'")
    array: Operand = context.to_array(x)
    return GELU(approximate=approximate == "tanh").formula(array)


@register("Shrink")
def apply_shrink(x: Operand, /, *, bias: float = 0.0, lambd: float = 0.5, context: Context) -> Operand:
    y = np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))
    return y if context.output_dtypes[0] == np.float32 else np.trunc(y)


@register("Clip", since=11)
def clip_values(x: Operand, low: Operand = None, high: Operand = None, /) -> Operand:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


register("Clip")(lambda x, /, *, min=-FLOAT32_MAX, max=FLOAT32_MAX: np.clip(x, min, max))


@register("IsInf")
def detect_infinity(x: Operand, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Operand:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))
