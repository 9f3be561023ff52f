"""The table of operators. A node is bound to its operator's signature, so no input or attribute can be ignored.

Positional parameters are the inputs and keyword parameters the attributes. One that is both is an attribute in early
opsets and an input in later ones. A parameter named `context` receives the node's `Context`.
"""

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.definition import GraphConstant, GraphNode

MAX_OPSET = 29  # a later version of an operator may have another meaning
OPERATORS_PACKAGE = "leafsolve.layers.graph.operators"

Operand = Any  # a NumPy array, or a traced array
Function = TypeVar("Function", bound=Callable[..., Any])

_operators = defaultdict[str, dict[int, Callable[..., Any]]](dict)  # by name and first version
_get_signature = cache(inspect.signature)


def register(*names: str, since: int = 1) -> Callable[[Function], Function]:
    """Return a decorator that makes a function the operators `names`, from version `since` until another is defined."""

    def add_operator(function: Function) -> Function:
        for name in names:
            _operators[name][since] = function
        return function

    return add_operator


@cache
def get_operators() -> Mapping[str, Mapping[int, Callable[..., Any]]]:
    """Return the implementations of each operator by their first version."""
    for module in pkgutil.iter_modules(import_module(OPERATORS_PACKAGE).__path__):
        import_module(f"{OPERATORS_PACKAGE}.{module.name}")
    return _operators


def find_operator(name: str, version: int) -> Callable[..., Any] | None:
    """Return the implementation of `version` of the operator `name`, if there is one."""
    implementations = get_operators().get(name, {})
    first_versions = [since for since in implementations if since <= version <= MAX_OPSET]
    return implementations[max(first_versions)] if first_versions else None


def bind_node(node: GraphNode, inputs: Sequence[Operand | None], context: object) -> Callable[[], Any]:
    """Return the call of the operator of `node`, or raise `OptionError` for anything that it does not accept."""
    function = find_operator(node.op, node.version)
    if function is None:
        version = f"version {node.version} of " if node.op in get_operators() else ""
        raise OptionError(f"{version}the operator {node.op}")
    signature = _get_signature(function)
    parameters = signature.parameters.values()
    keywords = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} - {"context"}
    for name in node.attributes.keys() - keywords:
        raise OptionError(f"the attribute {name} of {node.op}")
    options: dict[str, Any] = {
        key: x.array if isinstance(x, GraphConstant) else x for key, x in node.attributes.items()
    }
    if "context" in signature.parameters:
        options["context"] = context

    arguments = list(inputs)
    while arguments and arguments[-1] is None:
        arguments.pop()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(arguments) > len(positional) and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        raise OptionError(f"input {len(arguments)} of {node.op}")
    for index, parameter in enumerate(positional[: len(arguments)]):
        if arguments[index] is None and parameter.default is not parameter.empty:
            arguments[index] = parameter.default
    try:
        signature.bind(*arguments, **options)
    except TypeError as error:
        raise OptionError(f"{node.op} with these inputs and attributes ({error})") from error
    return lambda: function(*arguments, **options)
