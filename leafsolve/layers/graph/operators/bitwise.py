"""Bitwise operators. Traced integers are floats, so these compute with powers of two."""

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.operators.arithmetic import are_constant, guard_integers
from leafsolve.layers.graph.registry import Operand, register


def _compute_bitwise_and(a: Operand, b: Operand) -> Operand:
    """Return `a` & `b`. A traced integer is split into the 25 bits of its two's complement."""
    if are_constant(a, b):
        return a & b
    powers = 2.0 ** np.arange(25)
    a_bits, b_bits = (np.floor(x[..., None] * (1 / powers)) % 2 for x in (a, b))
    return np.sum(a_bits * b_bits * np.append(powers[:-1], -powers[-1]), axis=-1)


register("BitwiseAnd")(lambda a, b, /: _compute_bitwise_and(a, b))
register("BitwiseOr")(lambda a, b, /, *, context: guard_integers(a - _compute_bitwise_and(a, b) + b, context))
register("BitwiseNot")(lambda x, /, *, context: np.invert(x) if are_constant(x) else guard_integers(-1 - x, context))


@register("BitwiseXor")
def compute_bitwise_xor(a: Operand, b: Operand, /, *, context: Context) -> Operand:
    common_bits = _compute_bitwise_and(a, b)
    return guard_integers((a - common_bits) + (b - common_bits), context)


@register("BitShift")
def shift_bits(x: Operand, count: Operand, /, *, direction: str, context: Context) -> Operand:
    if direction not in ("LEFT", "RIGHT"):
        raise OptionError(f"direction must be 'LEFT' or 'RIGHT', got '{direction}'")
    if are_constant(x, count):
        return x << count if direction == "LEFT" else x >> count
    bit_count = 8 * context.output_dtypes[0].itemsize
    count = np.where((count < 0) | (count > bit_count), bit_count, count)
    factor = context.take(2.0 ** (np.arange(bit_count + 1) * (1 if direction == "LEFT" else -1)), count, 0)
    if direction == "RIGHT":
        return np.floor(x * factor)
    if bit_count > 16:
        raise OptionError(f"a left shift of run-time {context.output_dtypes[0]} values is not supported")
    return np.fmod(x * factor, 2.0**bit_count)
