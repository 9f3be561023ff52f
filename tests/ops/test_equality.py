"""`==` on a traced value or a NumPy array is elementwise, so no container in the package may compare one."""

import dataclasses
import textwrap
from pathlib import Path

import pytest
from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

import leafsolve
from leafsolve.ops import Index, Tensor, axis

ELEMENTWISE_CLASSES = ("leafsolve.ops.expr.Traced", "numpy.ndarray", "numpy._typing._array_like._SupportsArray")
HASHED_CONTAINERS = ("typing.AbstractSet", "typing.Mapping")  # `in` finds their members by hash and identity
SEARCH_METHODS = ("count", "index", "remove")

UNSAFE_EXAMPLES = """
    from dataclasses import dataclass
    from typing import NamedTuple
    from numpy.typing import ArrayLike
    from leafsolve.base.arrays import Array
    from leafsolve.ops import Expr, Index

    class Pair(NamedTuple):
        index: Index
        size: int

    @dataclass(frozen=True)
    class HoldsExpr:  # unsafe
        value: Expr

    @dataclass
    class HoldsNestedArray:  # unsafe
        arrays: dict[str, list[Array]] | None

    @dataclass
    class HoldsArrayLike:  # unsafe
        values: ArrayLike

    @dataclass
    class HoldsPair:  # unsafe
        pair: Pair

    @dataclass(eq=False)
    class ComparesByIdentity:
        value: Expr

    def compare(pair: Pair, exprs: list[Expr], arrays: dict[str, Array]) -> None:
        pair == pair  # unsafe
        arrays != {}  # unsafe
        exprs[0] in exprs  # unsafe
        exprs.index(exprs[0])  # unsafe
        exprs[0] in set(exprs)
        exprs[0] == exprs[1]
        pair.index.key == pair.index.key
"""


def compares_elementwise(type_):
    """Return whether a value of `type_` is, or is a standard container of, a traced value or an array."""
    type_ = types.get_proper_type(type_)
    if isinstance(type_, types.UnionType | types.TupleType):
        return any(map(compares_elementwise, type_.items))
    if not isinstance(type_, types.Instance):
        return False
    if any(map(type_.type.has_base, ELEMENTWISE_CLASSES)):
        return True
    if type_.type.has_base("typing.AbstractSet"):
        return False
    if type_.type.has_base("typing.Mapping"):
        return any(map(compares_elementwise, type_.args[1:]))
    return type_.type.has_base("typing.Iterable") and any(map(compares_elementwise, type_.args))


def has_base(type_, class_names):
    type_ = types.get_proper_type(type_)
    if isinstance(type_, types.UnionType):
        return any(has_base(item, class_names) for item in type_.items)
    return isinstance(type_, types.Instance) and any(map(type_.type.has_base, class_names))


def is_unsafe_container(type_):
    return compares_elementwise(type_) and not has_base(type_, ELEMENTWISE_CLASSES)


def is_unsafe_expression(expression, type_map):
    if isinstance(expression, nodes.CallExpr) and isinstance(expression.callee, nodes.MemberExpr):
        return expression.callee.name in SEARCH_METHODS and is_unsafe_container(type_map.get(expression.callee.expr))
    if not isinstance(expression, nodes.ComparisonExpr):
        return False
    for operator, left, right in expression.pairwise():
        left_type, right_type = type_map.get(left), type_map.get(right)
        if operator in ("==", "!=") and (is_unsafe_container(left_type) or is_unsafe_container(right_type)):
            return True
        if operator in ("in", "not in") and is_unsafe_container(right_type):
            return not has_base(right_type, HASHED_CONTAINERS)
    return False


def is_unsafe_dataclass(definition):
    """Return whether `definition` is a dataclass whose generated `__eq__` compares a traced value or an array."""
    if not isinstance(definition, nodes.ClassDef) or "dataclass" not in definition.info.metadata:
        return False
    for decorator in definition.decorators:
        arguments = dict(zip(decorator.arg_names, decorator.args, strict=True)) if hasattr(decorator, "args") else {}
        if "eq" in arguments and arguments["eq"].name == "False":
            return False
    field_names = [field["name"] for field in definition.info.metadata["dataclass"]["attributes"]]
    return any(compares_elementwise(definition.info[name].type) for name in field_names)


@pytest.fixture(scope="module")
def unsafe_lines(tmp_path_factory):
    """The numbers of the lines with an unsafe comparison, by module, from the types that mypy infers."""
    options = Options()
    options.export_types = options.preserve_asts = options.ignore_missing_imports = True
    options.incremental = False
    options.cache_dir = str(tmp_path_factory.mktemp("mypy"))
    options.follow_imports = "skip"  # for speed
    options.per_module_options = {"numpy.*": {"follow_imports": "silent"}}
    sources = create_source_list([str(Path(leafsolve.__file__).parent)], options)
    sources.append(build.BuildSource(None, "examples", textwrap.dedent(UNSAFE_EXAMPLES)))
    result = build.build(sources, options)
    lines = {}
    for source in sources:
        tree = result.files[source.module]
        unsafe_nodes = [node for node in get_subexpressions(tree) if is_unsafe_expression(node, result.types)]
        unsafe_nodes += filter(is_unsafe_dataclass, tree.defs)
        if unsafe_nodes:
            lines[source.module] = sorted(node.line for node in unsafe_nodes)
    return lines


@pytest.mark.thorough
def test_the_analysis_finds_each_unsafe_example(unsafe_lines):
    numbered_lines = enumerate(UNSAFE_EXAMPLES.splitlines(), 1)
    assert unsafe_lines["examples"] == [number for number, line in numbered_lines if line.endswith("# unsafe")]


@pytest.mark.thorough
def test_no_container_compares_traced_values_or_arrays(unsafe_lines):
    """To fix a failure, declare the dataclass with `eq=False`, or compare by `is` or by `Index.key`."""
    assert {module: lines for module, lines in unsafe_lines.items() if module != "examples"} == {}


def test_indirect_indices_compare_by_node_identity():
    labels = Tensor((4,), dtype="int32")
    n = axis(4)
    (term,) = Index.of(labels[n]).terms
    assert term == dataclasses.replace(term)
    assert term != dataclasses.replace(term, value=labels.at(n + 1))
    assert Index.of(labels[n]).key == Index.of(labels[n]).key
