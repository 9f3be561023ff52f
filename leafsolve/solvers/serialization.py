"""Serializes a solver's Python values as literals and arrays, without pickle.

A literal is None, a bool, int, str or bytes, or a pair (tag, content). Checkpoints store the tags.
"""

import ast
import copy
import io
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol, runtime_checkable

import numpy as np
import safetensors.numpy

from leafsolve.base.arrays import Array
from leafsolve.base.errors import is_built_in
from leafsolve.config import Registered

COLLECTION_TYPES = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
MUTABLE_TYPES = (dict, list, set, deque, *GENERATOR_TYPES)
STATELESS_TYPES = (
    type, np.ufunc, ModuleType, np.dtype, PurePath, range, slice, Enum, io.IOBase, logging.Logger, Registered,
)  # fmt: skip
NOT_SAVED: Any = ("kept", [])  # the literal of a value that stays as `init` creates it
LITERALS_KEY = "outline"  # of the array that holds the text of the literals
MAX_DEPTH = 24

ValuePath = tuple[Any, ...]  # the attribute name, keys and indices that lead to a value


@runtime_checkable
class Stateful(Protocol):
    """An inner solver."""

    def state(self) -> dict[str, Array]: ...

    def load_partial_state(self, state: Mapping[str, Array]) -> None: ...


class SerializationError(TypeError):
    """A value cannot be saved. The message is a noun phrase for it."""


class StateSerializer:
    """Converts the values of `solver` to literals, which refer to entries of `arrays`.

    Objects are restored in place rather than constructed, so `init` must create one at each of `object_paths`.
    """

    def __init__(self, solver: object) -> None:
        self.solver = solver
        self.arrays: dict[str, Array] = {}
        self.object_paths: set[ValuePath] = set()
        self._references: dict[int, tuple[int, Any]] = {}  # by id: a number, and the value, so that its id stays unique
        self._buffer_names: dict[int, str] = {}  # by reference number: the entry of `arrays` that views share
        self._active_function_ids: set[int] = set()  # a closure may refer to itself

    def serialize_value(self, value: Any, path: ValuePath = ()) -> Any:
        """Return the literal of `value`. Aliased containers and overlapping array views remain so after loading."""
        if isinstance(value, MUTABLE_TYPES):
            return "shared", [self._get_reference_number(value), self._serialize_content(value, path)]
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size:
            base = value
            while type(base.base) is np.ndarray:
                base = base.base
            if base.flags.forc:
                return self._serialize_view(value, base)
        return self._serialize_content(value, path)

    def pack_literals(self, literals: Mapping[str, Any]) -> Array:
        """Return `literals` and `arrays` as the bytes of a safetensors file."""
        text = np.frombuffer(repr(dict(literals)).encode(), np.uint8)
        return np.frombuffer(safetensors.numpy.save(self.arrays | {LITERALS_KEY: text}), np.uint8)

    def _get_reference_number(self, value: Any) -> int:
        return self._references.setdefault(id(value), (len(self._references), value))[0]

    def _store_array(self, array: Any) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = np.array(array, order="C")
        return name

    def _serialize_view(self, view: Array, base: Array) -> Any:
        number = self._get_reference_number(base)
        if number not in self._buffer_names:
            self._buffer_names[number] = self._store_array(base.ravel("K").view(np.uint8))
        offset = view.ctypes.data - base.ctypes.data
        return "view", [self._buffer_names[number], view.shape, view.dtype.str, offset, view.strides]

    def _serialize_items(self, items: Iterable[Any], path: ValuePath) -> list[Any]:
        return [self.serialize_value(item, (*path, index)) for index, item in enumerate(items)]

    def _serialize_content(self, value: Any, path: ValuePath) -> Any:
        if value is None or type(value) in (bool, int, str, bytes):
            return value
        if len(path) > MAX_DEPTH:
            raise SerializationError(type(value).__name__)
        if isinstance(value, dict):
            return self._serialize_dict(value, path)
        if type(value) in COLLECTION_TYPES.values():
            return type(value).__name__, self._serialize_items(value, path)
        if type(value) is deque:
            return "deque", [value.maxlen, *self._serialize_items(value, path)]
        if isinstance(value, float | np.ndarray | np.generic) and np.asarray(value).dtype.kind in "biuf":
            tag = "float" if type(value) is float else "array" if isinstance(value, np.ndarray) else "scalar"
            return tag, self._store_array(value)
        if type(value) in GENERATOR_TYPES:
            return type(value).__name__, [self.serialize_value(_get_generator_state(value))]
        return self._serialize_object(value, path)

    def _serialize_dict(self, mapping: dict[Any, Any], path: ValuePath) -> Any:
        key_path = (*path, "key")
        pairs = [
            ("tuple", [self.serialize_value(key, key_path), self.serialize_value(item, (*path, repr(key)))])
            for key, item in mapping.items()
        ]
        if any(object_path[: len(key_path)] == key_path for object_path in self.object_paths):
            raise SerializationError("dict with objects as its keys")
        return "dict", pairs

    def _serialize_object(self, value: Any, path: ValuePath) -> Any:
        self.object_paths.add(path)
        if isinstance(value, Stateful) and value is not self.solver and getattr(value, "_table", True):  # initialized
            return "solver", [self.serialize_value(value.state())]
        if isinstance(value, FunctionType | BuiltinFunctionType | MethodType | partial):
            return self._serialize_function(value, path)
        if isinstance(value, STATELESS_TYPES) or is_built_in(type(value)):
            return NOT_SAVED
        if not hasattr(value, "__dict__") or isinstance(value, list | tuple | Iterator):
            raise SerializationError(type(value).__name__)
        return "object", [self._serialize_content(vars(value), path)]

    def _serialize_function(self, function: Any, path: ValuePath) -> Any:
        """Serialize the values that `function` has captured. They are restored into the function `init` creates."""
        is_user_function = isinstance(function, FunctionType) and not is_built_in(function)
        if is_user_function and id(function) not in self._active_function_ids:
            self._active_function_ids.add(id(function))
            cells = self._serialize_items((cell.cell_contents for cell in _iterate_bound_cells(function)), path)
            self._active_function_ids.remove(id(function))
            return NOT_SAVED if all(cell == NOT_SAVED for cell in cells) else ("closure", cells)
        if isinstance(function, MethodType | BuiltinFunctionType):
            instance = self.serialize_value(function.__self__, (*path, "self"))
            if instance in (None, NOT_SAVED):
                return NOT_SAVED
            if instance[0] not in ("object", "solver"):
                raise SerializationError(f"method of a {type(function.__self__).__name__}")
            return "method", [instance]
        arguments = (*function.args, *function.keywords.values()) if isinstance(function, partial) else ()
        if any(isinstance(argument, (*MUTABLE_TYPES, np.ndarray)) for argument in arguments):
            raise SerializationError("partial function with mutable arguments")
        return NOT_SAVED


def unpack_literals(content: Array) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Return the literals and the arrays that `StateSerializer.pack_literals` stored in `content`."""
    arrays = safetensors.numpy.load(content.tobytes())
    return ast.literal_eval(bytes(arrays[LITERALS_KEY]).decode()), arrays


def deserialize_value(literal: Any, current: Any, arrays: dict[Any, Any]) -> Any:
    """Return the value of `literal`, restoring objects in place into the `current` value.

    Aliased values are cached in `arrays`, so all literals of one serializer must share that dict.
    """

    def deserialize_items(literals: list[Any]) -> Iterator[Any]:
        current_items = iter(current if isinstance(current, list | tuple | deque) else ())
        return (deserialize_value(item, next(current_items, None), arrays) for item in literals)

    match literal:
        case "shared", [number, content]:
            if number not in arrays:
                arrays[number] = deserialize_value(content, current, arrays)
            return arrays[number]
        case "view", [name, shape, dtype, offset, strides]:
            if (name, "writable") not in arrays:
                arrays[name, "writable"] = np.array(arrays[name])
            return np.ndarray(shape, dtype, arrays[name, "writable"], offset, strides)
        case "closure", list(literals):
            for cell, item in zip(_iterate_bound_cells(current), literals, strict=True):
                cell.cell_contents = deserialize_value(item, cell.cell_contents, arrays)
        case "method", [instance]:
            deserialize_value(instance, current.__self__, arrays)
        case "dict", list(pairs):
            return _deserialize_dict(pairs, current if isinstance(current, dict) else {}, arrays)
        case "deque", [max_length, *literals]:
            return deque(deserialize_items(literals), max_length)
        case "Generator" | "RandomState" | "Random" as tag, [state]:
            return _create_generator(tag, deserialize_value(state, None, arrays))
        case "solver", [state]:
            current.load_partial_state(deserialize_value(state, None, arrays))
        case "object", [attributes]:
            vars(current).update(deserialize_value(attributes, vars(current), arrays))
        case "kept", []:
            pass
        case tag, list(literals):
            return COLLECTION_TYPES[tag](deserialize_items(literals))
        case tag, str(name):
            array = np.array(arrays[name])
            return array if tag == "array" else array.item() if tag == "float" else array[()]
        case _:
            return literal
    return current


def _deserialize_dict(pairs: list[Any], current: dict[Any, Any], arrays: dict[Any, Any]) -> dict[Any, Any]:
    result = copy.copy(current)  # preserves a subclass such as Counter
    result.clear()
    for _, (key_literal, item_literal) in pairs:
        key = deserialize_value(key_literal, None, arrays)
        result[key] = deserialize_value(item_literal, current.get(key), arrays)
    return result


def _iterate_bound_cells(function: FunctionType) -> Iterator[CellType]:
    """Yield the cells of the closure of `function` that are not empty."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            cell.cell_contents  # noqa: B018
            yield cell


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state


def _create_generator(type_name: str, state: Any) -> Any:
    if type_name == "Random":
        generator = random.Random()
        generator.setstate(state)
        return generator
    bit_generator_types = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    bit_generator = bit_generator_types[state["bit_generator"]](0)
    if type_name == "RandomState":
        random_state = np.random.RandomState(bit_generator)
        random_state.set_state(state)
        return random_state
    bit_generator.state = state
    return np.random.Generator(bit_generator)
