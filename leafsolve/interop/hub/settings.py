"""The content of a model's JSON file. Reads are recorded, so that a key that nothing reads is rejected by name."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, TypeVar, overload

from pydantic import TypeAdapter, ValidationError

from leafsolve.interop.hub.rejections import Rejections

T = TypeVar("T")

MAX_VALUE_LENGTH = 60  # characters, in a message


class TensorSize(NamedTuple):
    """A key whose value is the size of an axis of a tensor."""

    settings: "Settings"
    key: str
    size: int
    tensor_name: str
    axis: int


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


class Settings:
    """A JSON object. No method raises: a problem is added to `rejections`, and the default is returned.

    Args:
        values: The object's content. The keys that the user ignores are removed.
        prefix: What precedes a key in messages and in `ignore` patterns, such as `config.json:pretrained_cfg.`.
        rejections: The collector for the whole model.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str, rejections: Rejections) -> None:
        self._values = {key: value for key, value in values.items() if not rejections.is_ignored(prefix + key)}
        self._prefix = prefix
        self._rejections = rejections
        self._read_keys: set[str] = set()
        self._sections: dict[str, Settings] = {}
        self._tensor_sizes: list[TensorSize] = []

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def keys(self) -> list[str]:
        return list(self._values)

    @overload
    def get(self, key: str, default: T) -> T: ...

    @overload
    def get(self, key: str, default: Any, annotation: Any) -> Any: ...

    def get(self, key: str, default: Any, annotation: Any = None) -> Any:
        """Return the value of `key`, which the caller applies. `annotation` defaults to the type of `default`."""
        self._read_keys.add(key)
        if key not in self._values:
            return default
        annotation = annotation or type(default)
        try:
            return _get_adapter(annotation).validate_json(json.dumps(self._values[key]), strict=True)
        except ValidationError as error:
            self.reject(key, error.errors()[0]["msg"].removeprefix("Input "))
            return default

    def choose(self, key: str, default: Any, choices: Mapping[Any, T]) -> T:
        """Return the item of `choices` for the value of `key`, or for `default`."""
        self.require(key, *choices)
        value = self._values.get(key, default)
        return choices[value if value in list(choices) else default]

    def require(self, key: str, *supported_values: Any) -> None:
        """Reject `key` unless it is absent or has one of `supported_values`."""
        self._read_keys.add(key)
        if key in self._values and self._values[key] not in supported_values:
            self.reject(key, f"supported: {', '.join(map(json.dumps, supported_values))}")

    def ignore(self, *patterns: str) -> None:
        """Declare that the keys that match the glob `patterns` have no effect on the result."""
        self._read_keys.update(key for key in self._values for pattern in patterns if fnmatchcase(key, pattern))

    def reject(self, key: str, reason: str = "") -> None:
        self._read_keys.add(key)
        value = textwrap.shorten(json.dumps(self._values.get(key)), MAX_VALUE_LENGTH, placeholder=" ...")
        description = f"= {value}" if key in self._values else "is missing"
        self._rejections.add(self._prefix + key, f"{description} ({reason})" if reason else description)

    def get_section(self, key: str) -> "Settings":
        """Return the nested object `key`, which is empty if it is absent or null."""
        if key not in self._sections:
            values = self.get(key, None, dict[str, Any] | None) or {}
            self._sections[key] = Settings(values, f"{self._prefix}{key}.", self._rejections)
        return self._sections[key]

    def match_tensor(self, key: str, tensor_name: str, axis: int) -> None:
        """Declare that `key`, unless it is absent or null, is the size of `axis` of a tensor in the model's weights."""
        if (size := self.get(key, None, int | None)) is not None:
            self._tensor_sizes.append(TensorSize(self, key, size, tensor_name, axis))

    def get_tensor_sizes(self) -> Iterator[TensorSize]:
        yield from self._tensor_sizes
        for section in self._sections.values():
            yield from section.get_tensor_sizes()

    def reject_unread_keys(self) -> None:
        for key in self._values:
            if key not in self._read_keys:
                self.reject(key, "unknown key")
        for section in self._sections.values():
            section.reject_unread_keys()
