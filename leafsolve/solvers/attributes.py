"""Saves and restores the state that a plug-in solver keeps on `self`, on its class, in closures or in globals."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.config import Registered
from leafsolve.solvers.serialization import (
    NOT_SAVED,
    SerializationError,
    Stateful,
    StateSerializer,
    ValuePath,
    deserialize_value,
    unpack_literals,
)
from leafsolve.solvers.variables import find_variables

BASE_CLASS_ATTRIBUTES = (
    "_attribute_state",
    "_is_inner",
    "_objective_function",
    "_option_changes",
    "_solver_state",
    "_traced_updates",
    "_weight_backups",
)
METADATA_NAME = ""  # the saved name of (the options, the names of unchanged attributes)


class AttributeState:
    """The attributes of `solver`. Create it before the first update, since it records their initial values.

    An attribute that never changed may be derived from options, so it is restored only if the options are equal.
    Unless `strict`, attributes that cannot be serialized are skipped, because the solver saves them itself.
    """

    def __init__(self, solver: Registered, strict: bool) -> None:
        self.solver = solver
        self.strict = strict
        self._initial_checksums: dict[str, int] = {}
        self._initial_object_paths: set[ValuePath] = set()
        for name, value in (self._collect_attributes() | self._read_variables()).items():
            serializer = StateSerializer(solver)
            with suppress(SerializationError):
                self._initial_checksums[name] = _compute_checksum(name, value, serializer)
                self._initial_object_paths |= serializer.object_paths

    def serialize(self) -> Array:
        """Return the attributes as one byte array."""
        serializer = StateSerializer(self.solver)
        literals = {}
        unchanged_names = []
        for name, value in (self._collect_attributes() | self._collect_changed_variables()).items():
            try:
                checksum = self._validate_attribute(name, value)
            except SerializationError as error:
                if not self.strict:
                    continue
                raise InputError(
                    f"{self.solver.defined_at}: solver {type(self.solver).__name__}: a checkpoint would lose its "
                    f"`{name}`, which holds a {error}: keep plain data, or define state and load_state"
                ) from None
            literal = serializer.serialize_value(value, (name,))
            if literal != NOT_SAVED:
                literals[name] = literal
                if checksum == self._initial_checksums.get(name):
                    unchanged_names.append(name)
        literals[METADATA_NAME] = serializer.serialize_value((self._format_options(), sorted(unchanged_names)))
        return serializer.pack_literals(literals)

    def restore(self, content: Array) -> None:
        """Restore the attributes from a result of `serialize`."""
        literals, arrays = unpack_literals(content)
        saved_options, unchanged_names = deserialize_value(literals.pop(METADATA_NAME), None, arrays)
        has_same_options = saved_options == self._format_options()
        attributes = vars(self.solver)
        variables = find_variables(type(self.solver), literals)
        for name, literal in literals.items():
            if "." not in name:
                if has_same_options or name not in unchanged_names:
                    attributes[name] = deserialize_value(literal, attributes.get(name), arrays)
            elif name in variables and name not in unchanged_names:
                variables[name].write(deserialize_value(literal, variables[name].read(), arrays))

    def _validate_attribute(self, name: str, value: Any) -> int:
        """Return the checksum of an attribute, or raise `SerializationError` if it could not be restored."""
        serializer = StateSerializer(self.solver)
        checksum = _compute_checksum(name, value, serializer)
        if serializer.object_paths - self._initial_object_paths and serializer.serialize_value(value) != NOT_SAVED:
            raise SerializationError("value with objects that `init` did not make")
        return checksum

    def _collect_attributes(self) -> dict[str, Any]:
        """Return the instance attributes to save. Options are included only if they hold inner solvers."""
        return {
            name: value
            for name, value in vars(self.solver).items()
            if name not in BASE_CLASS_ATTRIBUTES and (name not in self.solver.get_fields() or _holds_solver(value))
        }

    def _collect_changed_variables(self) -> dict[str, Any]:
        """Return the variables outside the instance that differ from their initial values."""
        return {name: value for name, value in self._read_variables().items() if self._has_changed(name, value)}

    def _has_changed(self, name: str, value: Any) -> bool:
        """An object that could never be serialized, such as a lock, is not state, unless it is an iterator."""
        try:
            return _compute_checksum(name, value, StateSerializer(self.solver)) != self._initial_checksums.get(name)
        except SerializationError:
            return name in self._initial_checksums or isinstance(value, Iterator)

    def _read_variables(self) -> dict[str, Any]:
        return {name: variable.read() for name, variable in find_variables(type(self.solver)).items()}

    def _format_options(self) -> str:
        return repr(self.solver.to_config() | {"lr_policy": None})


def _holds_solver(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Stateful) for item in items)


def _compute_checksum(name: str, value: Any, serializer: StateSerializer) -> int:
    return zlib.crc32(serializer.pack_literals({name: serializer.serialize_value(value, (name,))}).data)
