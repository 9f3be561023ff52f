"""Declares only the built-in functions that a program calls.

PoCL otherwise parses all 0.9 MB of Clang's opencl-c.h for each program, which is most of a small one's build.
"""

import re
from collections.abc import Iterator

SKIP_HEADER_OPTION = "-D_OPENCL_H_"  # the include guard of opencl-c.h. Types and macros are in another header
ELEMENT_TYPES = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", "float")
WIDTHS = ("", "2", "4", "8", "16")
CONST, PURE = "__attribute__((overloadable, const))", "__attribute__((overloadable, pure))"
OVERLOADABLE = "__attribute__((overloadable))"

UNARY_MATH = "acos asin atan ceil cos cosh erf exp exp2 expm1 fabs floor log log1p log2 rint rsqrt sin sinh sqrt tan"
# In these templates, {0} is the name and {1} the vector width.
MATH_TEMPLATES = {
    **dict.fromkeys([*UNARY_MATH.split(), "tanh", "trunc"], f"float{{1}} {CONST} {{0}}(float{{1}});"),
    **dict.fromkeys(["fmod", "pow"], f"float{{1}} {CONST} {{0}}(float{{1}}, float{{1}});"),
    **dict.fromkeys(["fma", "mad"], f"float{{1}} {CONST} {{0}}(float{{1}}, float{{1}}, float{{1}});"),
    **dict.fromkeys(["isfinite", "isinf", "isnan"], f"int{{1}} {CONST} {{0}}(float{{1}});"),
}
WORK_ITEM_FUNCTIONS = ("get_global_id", "get_group_id", "get_local_id", "get_num_groups")
FIXED_DECLARATIONS = {
    **{name: f"size_t {CONST} {name}(uint);" for name in WORK_ITEM_FUNCTIONS},
    "any": "".join(f"int {CONST} any(int{width});" for width in WIDTHS),
    "atomic_cmpxchg": f"int {OVERLOADABLE} atomic_cmpxchg(volatile global int *, int, int);",
    "atomic_inc": f"int {OVERLOADABLE} atomic_inc(volatile global int *);",
    "atomic_or": f"int {OVERLOADABLE} atomic_or(volatile global int *, int);",
    "mem_fence": f"void {OVERLOADABLE} mem_fence(cl_mem_fence_flags);",
    "barrier": "void __attribute__((overloadable, convergent)) barrier(cl_mem_fence_flags);",
}
CONVERSION = re.compile(r"convert_([a-z]+)(\d*)(_sat)?(_rt[enpz])?")
VECTOR_ACCESS = re.compile(r"v(load|store)(\d*)")  # without a width where a macro appends it
HALF_ACCESS = re.compile(r"v(load|store)_half(\d*)")

# The first two match the reversed source, since a pattern that starts with a literal is searched much faster.
CALL = re.compile(r"\((?:\w+##)?(\w+)")
DEFINITION = re.compile(r"\{ \)[^()]*\((\w+)")
MACRO = re.compile(r"#define (\w+)")
NEEDS_NO_DECLARATION = re.compile(r"_\w+|as_\w+|aligned|defined|min_vector_width|reqd_work_group_size|target|volatile")


def declare_builtins(source: str) -> str | None:
    """Return declarations of the built-in functions in `source`, or None if it calls one that is not known here."""
    called, defined = ({name[::-1] for name in pattern.findall(source[::-1])} for pattern in (CALL, DEFINITION))
    declarations = {name: list(_list_overloads(name)) for name in sorted(called)}
    defined.update(MACRO.findall(source))
    if not all(declarations[name] or NEEDS_NO_DECLARATION.fullmatch(name) for name in called - defined):
        return None
    return "".join(f"{overload}\n" for overloads in declarations.values() for overload in overloads)


def _list_overloads(name: str) -> Iterator[str]:
    """Yield the declarations of the built-in function `name`, or nothing if it is unknown."""
    if name in FIXED_DECLARATIONS:
        yield FIXED_DECLARATIONS[name]
    elif name in MATH_TEMPLATES:
        yield from (MATH_TEMPLATES[name].format(name, width) for width in WIDTHS)
    elif match := CONVERSION.fullmatch(name):
        yield from (f"{match[1]}{match[2]} {CONST} {name}({element}{match[2]});" for element in ELEMENT_TYPES)
    elif match := HALF_ACCESS.fullmatch(name):
        for space in ("global", "private"):
            if match[1] == "load":
                yield f"float{match[2]} {PURE} {name}(size_t, const {space} half *);"
            else:
                yield f"void {OVERLOADABLE} {name}(float{match[2]}, size_t, {space} half *);"
    elif match := VECTOR_ACCESS.fullmatch(name):
        for width in [match[2]] if match[2] else WIDTHS[1:]:
            for element in ELEMENT_TYPES if match[2] else ["float"]:
                for space in ("global", "local", "private"):
                    if match[1] == "load":
                        yield f"{element}{width} {PURE} vload{width}(size_t, const {space} {element} *);"
                    else:
                        yield f"void {OVERLOADABLE} vstore{width}({element}{width}, size_t, {space} {element} *);"
