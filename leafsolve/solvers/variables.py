"""Finds the variables outside a plug-in solver's instance that its code can use as state."""

import dis
import inspect
import random
import sysconfig
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.errors import is_built_in
from leafsolve.config import Registered
from leafsolve.solvers.serialization import MUTABLE_TYPES

DATA_TYPES = (*MUTABLE_TYPES, np.ndarray, int, float, NoneType)


class Variable(NamedTuple):
    """Accessors of a class attribute, a global, a closure cell or a default argument."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


def find_variables(solver_type: type, saved_names: Iterable[str] = ()) -> dict[str, Variable]:
    """Return, by saved name, the variables of the plug-in class `solver_type` and of all user code that it reaches.

    Class attributes in `saved_names` are included even if no update has created them yet.
    """
    owners = [cls for cls in reversed(solver_type.__mro__) if issubclass(cls, Registered) and not is_built_in(cls)]
    finder = _VariableFinder({cls.__module__ for cls in owners})
    for prefix, _, attribute in (name.rpartition(".") for name in saved_names):
        if prefix == "class":
            finder.variables[f"class.{attribute}"] = _create_attribute_variable(solver_type, attribute)
    for owner in owners:
        finder.visit_class(owner, "class")
    return finder.variables


class _VariableFinder:
    """Follows the names in code objects, through the modules `plugin_modules` and any that are not installed."""

    def __init__(self, plugin_modules: set[str]) -> None:
        self.variables: dict[str, Variable] = {}
        self._plugin_modules = plugin_modules
        self._visited: set[Any] = set()

    def visit_class(self, cls: type, prefix: str) -> None:
        self._visited.add(cls)
        for name, value in vars(cls).items():
            function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            if isinstance(function, FunctionType):
                self._visit_value(inspect.unwrap(function), set())
            elif isinstance(value, DATA_TYPES) and not name.startswith(("__", "model_")):
                self.variables[f"{prefix}.{name}"] = _create_attribute_variable(cls, name)

    def _visit_value(self, value: Any, names: set[str]) -> None:
        """Visit `value` if it is user code. Of a module, visit the attributes `names`."""
        if value is random:
            self.variables["global.random"] = Variable(random.getstate, random.setstate)
        elif value is np.random or (value is np and "random" in names):
            self.variables["global.numpy.random"] = Variable(np.random.get_state, np.random.set_state)
        elif isinstance(value, ModuleType):
            if self._is_user_module(vars(value)):
                self._visit_globals(vars(value), names, names)
        elif isinstance(value, FunctionType):
            if value not in self._visited and self._is_user_module(value.__globals__):
                self._visit_function(value)
        elif (cls := value if isinstance(value, type) else type(value)) not in self._visited:
            module = inspect.getmodule(cls)
            if module and self._is_user_module(vars(module)):
                self.visit_class(cls, f"class.{cls.__qualname__}")

    def _visit_function(self, function: FunctionType) -> None:
        self._visited.add(function)
        instructions = list(_iterate_instructions(function.__code__))
        global_names = {item.argval for item in instructions if item.opname.endswith("_GLOBAL")}
        names = {item.argval for item in instructions if item.opname.endswith(("_ATTR", "_METHOD"))}
        self._visit_globals(function.__globals__, global_names, names)
        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, attribute):
                self.variables[f"{function.__qualname__}.{attribute}"] = _create_attribute_variable(function, attribute)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            variable = _create_attribute_variable(cell, "cell_contents")
            self.variables[f"{function.__qualname__}.{name}"] = variable
            self._visit_value(variable.read(), names)

    def _visit_globals(self, namespace: MutableMapping[str, Any], global_names: set[str], names: set[str]) -> None:
        """Visit `global_names`, which may be undefined so far. `names` are the attributes that their user accesses."""
        module_name = Path(namespace.get("__file__") or "main").stem  # a plug-in's `__name__` differs between runs
        for name in sorted(global_names):
            saved_name = f"global.{module_name}.{name}"
            if name.startswith("__") or (visit := (saved_name, frozenset(names))) in self._visited:
                continue
            self._visited.add(visit)
            if not isinstance(namespace.get(name), ModuleType):
                self.variables[saved_name] = Variable(
                    partial(namespace.get, name), partial(namespace.__setitem__, name)
                )
            self._visit_value(namespace.get(name), names)

    def _is_user_module(self, namespace: MutableMapping[str, Any]) -> bool:
        name, file = namespace.get("__name__", ""), namespace.get("__file__")
        if name in self._plugin_modules:
            return True
        if not file or name.partition(".")[0] == "leafsolve":
            return False
        return not any(map(Path(file).is_relative_to, _list_library_directories()))


def _create_attribute_variable(owner: object, name: str) -> Variable:
    return Variable(partial(getattr, owner, name, None), partial(setattr, owner, name))


def _list_library_directories() -> Iterable[str]:
    return (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of its nested functions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
