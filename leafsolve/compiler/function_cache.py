"""Generates the code of a repeated layer once: ops that differ only in their tensors share it within a plan."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any, TypeVar

from leafsolve.compiler.device_function import DeviceFunction
from leafsolve.ops import Expr, Index, Map, Tensor
from leafsolve.ops.expr import collect_nodes
from leafsolve.ops.index import Axis

MAX_VECTOR_WIDTH = 16
IGNORED_FIELDS = ("label", "convolution")  # of a map. Code generation uses the latter only for `flops`

Function = TypeVar("Function", bound=Callable[..., list[DeviceFunction] | float])

# By key: the first op, which keeps the objects of its key alive, its tensors, and the result.
_Entries = dict[tuple[object, ...], tuple[Map, list[Tensor], Any]]
_entries: ContextVar[_Entries | None] = ContextVar("function_cache", default=None)


class _Structure:
    """Describes an op by a `key` that is equal for ops with the same code. `tensors` correspond among those."""

    def __init__(self, op: Map) -> None:
        self.tensors: list[Tensor] = []
        self._ids: dict[Expr | Tensor | Axis, int] = {}
        self._descriptions: list[Hashable] = []
        self._index_descriptions: dict[int, Hashable] = {}  # by `id`
        self._add_nodes((*op.nodes, *op.targets))
        values = (getattr(op, field.name) for field in fields(op) if field.name not in IGNORED_FIELDS)
        self.key = tuple(map(self._describe_value, values)), op.flops, tuple(self._descriptions)

    def _add_nodes(self, leaves_first: Iterable[Expr]) -> None:
        for node in leaves_first:
            if node not in self._ids:
                self._add_symbol(node, self._describe_node(node))

    def _add_symbol(self, symbol: Expr | Tensor | Axis, description: Hashable) -> None:
        self._ids[symbol] = len(self._descriptions)
        self._descriptions.append(description)

    def _describe_node(self, node: Expr) -> Hashable:
        if node.is_uniform:  # it is part of a function's code or of its `scalars`
            return id(node)
        arguments = node.op, *map(self._ids.__getitem__, node.args)
        if not (node.indices or node.data):
            return arguments
        return arguments, tuple(map(self._describe_index, node.indices)), self._describe_value(node.data)

    def _describe_index(self, index: Index) -> Hashable:
        if id(index) not in self._index_descriptions:
            terms = (self._describe_value(getattr(term, "value", term)) for term in index.terms)
            self._index_descriptions[id(index)] = tuple(terms), tuple(index.terms.values()), index.offset
        return self._index_descriptions[id(index)]

    def _describe_value(self, value: Any) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(self._describe_value, value))
        if isinstance(value, Index):
            return self._describe_index(value)
        if not isinstance(value, (Expr, Tensor, Axis)):
            if is_dataclass(value):  # such as the tiling that a subclass of `Map` holds
                return tuple(self._describe_value(getattr(value, field.name)) for field in fields(value))
            return repr(value)
        if value not in self._ids:
            if isinstance(value, Expr):
                self._add_nodes(collect_nodes([value]))
            else:
                self._add_symbol(value, value.size if isinstance(value, Axis) else self._describe_tensor(value))
        return self._ids[value]

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        storage = self._describe_value(tensor.base), math.gcd(tensor.offset, MAX_VECTOR_WIDTH), tensor.is_constant
        self.tensors.append(tensor)
        return type(tensor).__name__, tuple(getattr(tensor, field.name) for field in fields(tensor)), storage


@contextmanager
def function_cache_scope() -> Iterator[None]:
    """Enable `cache_by_structure` within the block."""
    token = _entries.set({})
    try:
        yield
    finally:
        _entries.reset(token)


def cache_by_structure(generate: Function) -> Function:
    """Decorate a function of a target and an op that returns the op's functions, or an estimate of its cycles."""

    @wraps(generate)
    def generate_once(target: Hashable, op: Map, *arguments: Hashable, **options: Hashable) -> Any:
        entries = _entries.get()
        if entries is None:
            return generate(target, op, *arguments, **options)
        structure = _Structure(op)
        key = generate, target, type(op), structure.key, arguments, tuple(options.items())
        if key not in entries:
            entries[key] = op, structure.tensors, generate(target, op, *arguments, **options)
        _, tensors, result = entries[key]
        if not isinstance(result, list):
            return result
        return _rebind_functions(result, dict(zip(tensors, structure.tensors, strict=True)), op.label)

    return generate_once  # type: ignore[return-value]


def _rebind_functions(
    functions: list[DeviceFunction], tensors: dict[Tensor, Tensor], label: str
) -> list[DeviceFunction]:
    """Return `functions` with their tensors replaced by `tensors`. Any other is a temporary, and is created again."""
    used_tensors = {tensor for function in functions for tensor in function.tensors}
    get_tensor = (tensors | {tensor: tensor.create_like() for tensor in used_tensors - tensors.keys()}).__getitem__
    return [
        replace(
            function,
            tensors=tuple(map(get_tensor, function.tensors)),
            outputs=tuple(map(get_tensor, function.outputs)),
            label=label,
        )
        for function in functions
    ]
