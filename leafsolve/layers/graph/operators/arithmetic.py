"""Arithmetic whose meaning depends on the element type, and products of matrices."""

from collections import Counter

import numpy as np

from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import Expr, TracedArray
from leafsolve.ops.transposition import MAX_EXACT_INTEGER


def has_integer_output(context: Context) -> bool:
    return np.issubdtype(context.output_dtypes[0], np.integer)


def are_constant(*operands: Operand) -> bool:
    return not any(isinstance(operand, TracedArray) for operand in operands)


def guard_integers(y: Operand, context: Context) -> Operand:
    """Return `y`. If it is a traced integer result, truncate it, with NaN where float32 may have rounded it."""
    if are_constant(y) or not has_integer_output(context):
        return y
    is_wide_unsigned = context.output_dtypes[0] in (np.uint32, np.uint64)  # a negative value wraps to a huge one
    return np.where(
        (y > (-1 if is_wide_unsigned else -MAX_EXACT_INTEGER)) & (y < MAX_EXACT_INTEGER), np.trunc(y), np.nan
    )


def divide_integers(a: Operand, b: Operand) -> Operand:
    """Return `a` / `b` rounded towards zero."""
    return (a - np.fmod(a, b)) // b


def _apply_unsimplified(name: str, a: Operand, b: Operand, context: Context) -> Operand:
    """Apply the primitive `name` as IEEE 754 does. Python's operators assume that 0 · x = 0 and x / c = x · (1 / c)."""
    if are_constant(a, b):
        return getattr(np, name)(a, b)
    return context.builder.map_elements(lambda *elements: Expr(name, elements), a, b)


register("Add")(lambda a, b, /, *, context: guard_integers(a + b, context))
register("Sub")(lambda a, b, /, *, context: guard_integers(a - b, context))
register("Mul")(lambda a, b, /, *, context: guard_integers(_apply_unsimplified("multiply", a, b, context), context))
register("Mod")(lambda a, b, /, *, fmod=0: np.fmod(a, b) if fmod else np.remainder(a, b))
register("MatMul")(lambda a, b, /, *, context: guard_integers(a @ b, context))


@register("Div")
def divide_arrays(a: Operand, b: Operand, /, *, context: Context) -> Operand:
    return divide_integers(a, b) if has_integer_output(context) else _apply_unsimplified("divide", a, b, context)


@register("Pow")
def compute_power(base: Operand, exponent: Operand, /, *, context: Context) -> Operand:
    if are_constant(base, exponent):
        is_integer_power = has_integer_output(context) and exponent.dtype.kind in "iu" and np.all(exponent >= 0)
        return base ** exponent.astype(base.dtype if is_integer_power else float)
    if are_constant(exponent) and exponent.size == 1 and exponent.ndim <= base.ndim:
        exponent = float(exponent.item())  # small literal powers become multiplications
    y = base**exponent
    if has_integer_output(context):  # OpenCL's pow may be slightly below an integer result
        y = np.where((exponent >= 0) & (exponent == np.floor(exponent)), np.rint(y), y)
    return guard_integers(y, context)


@register("Gemm")
def compute_gemm(
    a: Operand, b: Operand, c: Operand = None, /, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0, context: Context,
) -> Operand:  # fmt: skip
    y = alpha * ((a.swapaxes(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b))
    return guard_integers(y if c is None or not beta else y + beta * c, context)


@register("Einsum")
def compute_einsum(*inputs: Operand, equation: str, context: Context) -> Operand:
    if "->" not in equation:  # the result has the broadcast axes, then the labels that occur once
        labels = sorted(label for label, count in Counter(equation).items() if label.isalpha() and count == 1)
        equation += "->..." + "".join(labels)
    return guard_integers(np.einsum(equation, *inputs), context)
