"""Assigns IDs to the tensors, scalars and host calls of some ops, so that a plan can be serialized and cached."""

import hashlib
from collections.abc import Hashable
from typing import Any

from leafsolve.ops import Expr, Host, Index, Loop, Op, Phases, Tensor, runtime_scalar, to_expr
from leafsolve.ops.index import LOOP_COUNTER_NAMES, Axis


class SymbolTable:
    """The objects in `phases` by ID. Structurally equal phases have the same IDs and the same `fingerprint`."""

    def __init__(self, phases: Phases) -> None:
        self.objects: list[Any] = []
        self._ids: dict[Hashable, int] = {}
        self._hash = hashlib.sha256()
        self._index_descriptions: dict[int, str] = {}  # by `id`: `objects` keep the indices alive
        for name in LOOP_COUNTER_NAMES:  # they become scalars only during code generation
            self.get_id(runtime_scalar(name))
        op_ids = [[self.get_id(op) for op in ops] for ops in phases]
        self._hash.update(repr(op_ids).encode())
        self.fingerprint = self._hash.hexdigest()

    def __contains__(self, symbol: Hashable) -> bool:
        return symbol in self._ids

    def get_id(self, symbol: Op | Expr | Tensor | Axis) -> int:
        """Return the index of `symbol` in `objects`, and add it if it is new."""
        if symbol not in self._ids:
            self._hash.update(repr(self._describe_symbol(symbol)).encode())
            self._ids[symbol] = len(self.objects)
            self.objects.append(symbol)
        return self._ids[symbol]

    def _describe_symbol(self, symbol: Op | Expr | Tensor | Axis) -> Any:
        """Return the fields of `symbol` that affect a plan, with other symbols replaced by their IDs."""
        if isinstance(symbol, Expr):
            indices = list(map(self._describe_index, symbol.indices))
            return symbol.op, list(map(self.get_id, symbol.args)), indices, self._describe_field(symbol.data)
        if isinstance(symbol, Axis):
            return symbol.size
        if isinstance(symbol, Tensor):
            storage = symbol.persistent, symbol.is_constant, self._describe_field(symbol.base), symbol.offset
            return symbol.shape, symbol.dtype, symbol.order, symbol.row_axis, storage
        if isinstance(symbol, Host):
            return self._describe_field((symbol.inputs, symbol.outputs))
        if isinstance(symbol, Loop):
            return list(map(self.get_id, symbol.body)), symbol.iteration_space
        for node in symbol.nodes:  # leaves first, which keeps the recursion shallow
            self.get_id(node)
        computation = symbol.label, symbol.axes, symbol.targets, symbol.values
        return self._describe_field((*computation, symbol.ordered_axes, symbol.convolution, symbol.allows_rounding))

    def _describe_index(self, index: Index) -> str:
        if id(index) not in self._index_descriptions:
            terms = [(self._describe_field(getattr(term, "value", term)), k) for term, k in index.terms.items()]
            self._index_descriptions[id(index)] = f"{terms}{index.offset}"
        return self._index_descriptions[id(index)]

    def _describe_field(self, value: Any) -> Any:
        if isinstance(value, (Expr, Tensor, Axis)):
            return f"#{self.get_id(value)}"
        if isinstance(value, tuple):
            return list(map(self._describe_field, value))
        return "f" if callable(value) else value  # a function's repr has its address, which differs between runs

    def encode_scalar(self, scalar: Expr) -> Any:
        """Return a uniform expression as JSON: an ID, a float constant, or [operator, *arguments]."""
        if scalar.op == "scalar":
            return self.get_id(scalar)
        if scalar.op == "constant":
            return scalar.data
        return [scalar.op, *map(self.encode_scalar, scalar.args)]

    def decode_scalar(self, encoded: Any) -> Expr:
        """Invert `encode_scalar`."""
        if isinstance(encoded, list):
            operator, *args = encoded
            return Expr(operator, [self.decode_scalar(arg) for arg in args])
        return to_expr(self.objects[encoded] if isinstance(encoded, int) else encoded)
