"""Resolves the names that a layer's `inputs` and `share` refer to."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.net.node import NamedTensor, Node


@dataclass(frozen=True, eq=False)
class Scope:
    """The context in which the sublayers of one node, in one repetition, are added."""

    symbols: ChainMap[str, NamedTensor]  # the tensors that `inputs` and `share` can name
    parent: Node | None = None
    repeat_prefix: str = ""  # such as "0.", if the parent is repeated
    namespace: str = ""  # the prefix of the names in the innermost nested Net

    def enter_node(self, node: Node, repeat_prefix: str = "") -> "Scope":
        return Scope(self.symbols.new_child(), node, repeat_prefix, self.namespace)

    def _qualify_name(self, name: str) -> str:
        """Return the key of `symbols` for `name`: in a nested Net, a dotted name is relative to that net."""
        qualified = self.namespace + name
        return qualified if "." in name and qualified in self.symbols else name

    def find_symbol(self, name: str) -> NamedTensor:
        """Return the tensor that `name` refers to in `inputs`."""
        key = self._qualify_name(name)
        if key not in self.symbols:
            suggestion = format_suggestion(key, self.symbols)
            raise OptionError(f"no data array or earlier layer is named '{key}' {suggestion}", "inputs")
        return self.symbols[key]

    def resolve_owner(self, shared_name: str, nodes: Mapping[str, Node]) -> str:
        """Return the owner of the parameters of the layer among `nodes` that `shared_name` refers to in `share`."""
        candidates = [key for key, symbol in self.symbols.items() if symbol.name in nodes]
        key = self._qualify_name(shared_name)
        if key not in candidates:
            suggestion = format_suggestion(shared_name, candidates)
            raise OptionError(f"no earlier layer is named '{shared_name}' {suggestion}", "share")
        return nodes[self.symbols[key].name].owner
