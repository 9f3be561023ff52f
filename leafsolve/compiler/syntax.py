"""Formats literals, vectors, memory accesses and operations as OpenCL C."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from leafsolve.compiler.layout import next_power_of_two
from leafsolve.ops import DType

# Other functions have the same name in OpenCL C. Unlike fmax and fmin, `maximum` and `minimum` propagate NaN.
OPERATION_TEMPLATES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "pow({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "less": "{0} < {1} ? {one} : {zero}",
    "less_equal": "{0} <= {1} ? {one} : {zero}",
    "equal": "{0} == {1} ? {one} : {zero}",
    "where": "{0} != {zero} ? {1} : {2}",
    "maximum": "(({0} < {1}) | ({1} != {1})) ? {1} : {0}",
    "minimum": "(({0} > {1}) | ({1} != {1})) ? {1} : {0}",
    "detach": "{0}",
    "absolute": "fabs({0})",
    "arctan": "atan({0})",
}
C_TYPES = {
    DType.FLOAT32: "float",
    DType.BFLOAT16: "ushort",
    DType.FLOAT16: "ushort",  # variables of type half would need cl_khr_fp16, and pointers to it do not
    DType.INT32: "int",
    DType.INT8: "char",
    DType.UINT8: "uchar",
}
MACROS = """\
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))"""


def format_literal(value: float) -> str:
    """Return `value` as a float32 literal."""
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    if math.isnan(rounded):
        return "NAN"
    if math.isinf(rounded):
        return "INFINITY" if rounded > 0 else "(-INFINITY)"
    return f"({rounded!s}f)" if rounded < 0 else f"{rounded!s}f"


def get_vector_type(lanes: int, element_type: str = "float") -> str:
    """Return the narrowest type that holds `lanes` elements."""
    return element_type if lanes == 1 else f"{element_type}{next_power_of_two(lanes)}"


def get_pointer_type(dtype: DType, writes: bool = True) -> str:
    """Return the type of a global pointer to `dtype`, which is const unless `writes`."""
    return f"global {'' if writes else 'const '}{C_TYPES[dtype]} *"


def select_lanes(value: str, lanes: int, first_lane: int, length: int = 1) -> str:
    """Return the swizzle that selects `length` of the `lanes` lanes of `value`, starting at `first_lane`."""
    if length == next_power_of_two(lanes):
        return value
    digits = "".join(f"{lane:x}" for lane in range(first_lane, first_lane + length))
    return f"{value}.s{digits}"


def split_lanes(lanes: int) -> Iterator[tuple[int, int]]:
    """Yield (first lane, length) ranges that cover `lanes`. Each length is a power of two."""
    first_lane = 0
    while first_lane < lanes:
        length = 1 << (lanes - first_lane).bit_length() - 1
        yield first_lane, length
        first_lane += length


def join_lanes(lanes: int, parts: Iterable[str]) -> str:
    """Return a vector literal of `parts`, which have `lanes` lanes in total, padded with zeros."""
    padding = ["0.0f"] * (next_power_of_two(lanes) - lanes)
    return f"({get_vector_type(lanes)})({', '.join([*parts, *padding])})"


def _format_width(lanes: int) -> str:
    """Return the suffix of a built-in function for `lanes` elements."""
    return "" if lanes == 1 else str(lanes)


def upcast(lanes: int, value: str, dtype: DType) -> str:
    """Return `value`, whose elements are of `dtype`, converted to float. A float16 must be a private variable."""
    if dtype is DType.FLOAT16:
        return f"vload_half{_format_width(lanes)}(0, (private const half *)&{value})"
    if dtype is DType.BFLOAT16:
        return f"as_{get_vector_type(lanes)}(convert_{get_vector_type(lanes, 'uint')}({value}) << 16)"
    return value if dtype is DType.FLOAT32 else f"convert_{get_vector_type(lanes)}({value})"


def _downcast(lanes: int, value: str, dtype: DType) -> str:
    """Return the float `value` converted to `dtype`. Integers saturate, and NaN becomes 0."""
    if dtype is DType.FLOAT32:
        return value
    vector_type = get_vector_type(lanes, C_TYPES[dtype])
    if dtype.is_integer:  # PoCL 3.0 needs the explicit test for NaN
        return f"convert_{vector_type}_sat({value} != {value} ? ({get_vector_type(lanes)})(0) : {value})"
    return f"convert_{vector_type}({_format_bfloat16_bits(lanes, value)} >> 16)"


def _format_bfloat16_bits(lanes: int, value: str) -> str:
    """Return a uint whose upper half is `value` rounded to the nearest bfloat16, with ties to even."""
    bits = f"as_{get_vector_type(lanes, 'uint')}({value})"
    return f"(isnan({value}) ? {bits} | 0x400000u : {bits} + 0x7fffu + ({bits} >> 16 & 1u))"


def format_read(lanes: int, pointer: str, dtype: DType, aligned: bool = False) -> str:
    """Return an expression that reads `lanes` elements of `dtype` at `pointer` as floats."""
    if dtype is DType.FLOAT16:
        return f"vload_half{_format_width(lanes)}(0, (global const half *)({pointer}))"
    if lanes == 1:
        value = f"*({pointer})"
    elif aligned:
        value = f"*(global const {get_vector_type(lanes, C_TYPES[dtype])} *)({pointer})"
    elif dtype is DType.FLOAT32:
        value = f"LOAD({lanes}, {pointer})"
    else:
        value = f"vload{lanes}(0, {pointer})"
    return upcast(lanes, value, dtype)


def format_write(lanes: int, pointer: str, value: str, dtype: DType, aligned: bool = False) -> str:
    """Return a statement that writes the float `value` to `lanes` elements of `dtype` at `pointer`."""
    if dtype is DType.FLOAT16:
        return f"vstore_half{_format_width(lanes)}({value}, 0, (global half *)({pointer}));"
    value = _downcast(lanes, value, dtype)
    if lanes == 1:
        return f"*({pointer}) = {value};"
    if aligned:
        return f"*(global {get_vector_type(lanes, C_TYPES[dtype])} *)({pointer}) = {value};"
    if dtype is DType.FLOAT32:
        return f"STORE({lanes}, {pointer}, {value});"
    return f"vstore{lanes}({value}, 0, {pointer});"


def format_operation(name: str, args: Sequence[str], lanes: int) -> str:
    """Return an expression that applies the elementwise operation `name` to `args`."""
    vector_type = get_vector_type(lanes)
    if name == "bfloat16":
        bits = _format_bfloat16_bits(lanes, f"({vector_type})({args[0]})")
        return f"as_{vector_type}({bits} & 0xffff0000u)"
    template = OPERATION_TEMPLATES.get(name, name + "({0})")
    return template.format(*args, one=f"({vector_type})(1.0f)", zero=f"({vector_type})(0.0f)")
