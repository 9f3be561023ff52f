"""Conversions between element types."""

from importlib import import_module

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.operators.arithmetic import are_constant, guard_integers, has_integer_output
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import detach

# ONNX's `TensorProto.DataType` codes.
HALF_PRECISION_TYPES = {10: "float16", 16: "bfloat16"}
CAST_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 11, 12, 13, *HALF_PRECISION_TYPES}


def _round_to_half_precision(x: Operand, type_name: str, context: Context) -> Operand:
    """Round `x` to the nearest float16 or bfloat16. The gradient passes through unchanged."""
    info = import_module("ml_dtypes").finfo(type_name)
    if are_constant(x):
        return x.astype(info.dtype).astype(np.float32)
    exponents = np.arange(max(info.minexp, info.nmant - 126), info.maxexp)  # no spacing is subnormal in float32
    exponent = np.clip(np.floor(np.log2(np.where(np.isnan(x), 1, abs(x)))), exponents[0], exponents[-1])
    spacing = context.take(2.0 ** (exponents - info.nmant), (exponent - exponents[0]).copy(), 0)
    rounded = np.rint(x / spacing) * spacing
    infinity: Operand = detach(x * np.inf)
    return np.where(abs(rounded) > float(info.max), infinity, rounded + (x - detach(x)))


@register("Cast")
def cast_values(x: Operand, /, *, to: int, saturate: int = 1, round_mode: str = "up", context: Context) -> Operand:
    """`saturate` and `round_mode` apply only to the 8-bit floats, which are rejected."""
    if to not in CAST_TYPES:
        raise OptionError(
            f"to={to} is not supported: expected a boolean, or a float or integer type that is not quantized"
        )
    if to in HALF_PRECISION_TYPES:
        return _round_to_half_precision(x, HALF_PRECISION_TYPES[to], context)
    if context.output_dtypes[0] == np.bool_:
        return x != 0
    is_exact = np.can_cast(context.input_dtypes[0], context.output_dtypes[0])
    is_index_cast = context.input_dtypes[0].kind in "iu" and context.output_dtypes[0] in (np.int32, np.int64)
    if are_constant(x) or is_exact or is_index_cast or not has_integer_output(context):
        return x
    return np.trunc(x) if context.output_dtypes[0].kind == "i" else guard_integers(x, context)
