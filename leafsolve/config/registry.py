"""Looks up layers, solvers, policies and initializers by type name."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from numbers import Number
from typing import Any, ClassVar, Self

import numpy as np

from leafsolve.base.errors import (
    InputError,
    OptionError,
    config_path_context,
    format_suggestion,
    is_built_in,
    wrap_plugin_errors,
)
from leafsolve.config.options import Options, to_plain_data

# Other frameworks' type names, used only for hints.
FOREIGN_TYPE_NAMES = {
    "dense": "Linear", "innerproduct": "Linear", "conv": "Convolution", "conv1d": "Convolution",
    "conv2d": "Convolution", "maxpool2d": "Pooling", "maxpooling2d": "Pooling", "avgpool2d": "Pooling",
    "crossentropyloss": "SoftmaxCrossEntropy", "softmaxwithloss": "SoftmaxCrossEntropy", "mseloss": "MeanSquaredError",
    "mse": "MeanSquaredError", "bcewithlogitsloss": "SigmoidCrossEntropy",
}  # fmt: skip

_allowed_plugins: ContextVar[set[str] | None] = ContextVar("allowed_plugins", default=None)


def normalize_type_name(name: str) -> str:
    """Return the registry key for `name`. Type names ignore case and underscores."""
    return name.replace("_", "").lower()


class Registered(Options):
    """Options selected by `type`. A class with `family=` starts a registry; subclasses join it unless `abstract`."""

    family: ClassVar[str]
    defined_at: ClassVar[str]  # file:line of the class statement
    lazy_modules: ClassVar[tuple[str, ...]] = ()  # define further built-in types, and are imported for an unknown name
    _built_in_types: ClassVar[dict[str, type[Any]]]
    _plugin_types: ClassVar[dict[str, type[Any]]]

    def __init_subclass__(cls, family: str = "", abstract: bool = False) -> None:
        super().__init_subclass__()
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name in ("__init_subclass__", "__new__"):
            frame = frame.f_back
        cls.defined_at = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else cls.__module__
        if family:
            cls.family = family
            cls._built_in_types = {}
            cls._plugin_types = {}
        elif not abstract:
            registry = cls._built_in_types if is_built_in(cls) else cls._plugin_types
            registry[normalize_type_name(cls.__name__)] = cls

    @classmethod
    def get_registry(cls) -> dict[str, type[Self]]:
        """Return this family's classes by normalized name. A plug-in overrides a built-in class of the same name."""
        allowed = _allowed_plugins.get()
        plugins = {key: plugin for key, plugin in cls._plugin_types.items() if allowed is None or key in allowed}
        return cls._built_in_types | plugins

    @classmethod
    def from_config(cls, value: Any) -> Self:
        """Return an instance for a type name, for a mapping with a `type`, or `value` itself if it is an instance."""
        if isinstance(value, cls):
            return value
        if isinstance(value, type) and issubclass(value, cls):
            raise OptionError(f"{value.__name__} is a class: write {value.__name__}()")
        if not isinstance(value, str | Mapping):
            raise OptionError(f"should be a {cls.family} type, or a mapping with a type, not {reprlib.repr(value)}")
        options = {"type": value} if isinstance(value, str) else {str(key): item for key, item in value.items()}
        if "type" not in options:
            raise OptionError(f"this {cls.family} needs a 'type' {format_suggestion('', cls._list_type_names())}")
        subclass = cls.find_type(str(options.pop("type")))
        with config_path_context(subject=f"{cls.family} {options.get('name') or subclass.__name__}"):
            return subclass._instantiate(options)

    @classmethod
    def _list_type_names(cls) -> list[str]:
        return [subclass.__name__ for subclass in cls.get_registry().values()]

    @classmethod
    def find_type(cls, name: str) -> type[Self]:
        """Return the class of this family that the type `name` refers to."""
        key = normalize_type_name(name)
        if key not in cls.get_registry():
            for module_name in cls.lazy_modules:
                import_module(module_name)
        if subclass := cls.get_registry().get(key):
            return subclass
        hint = format_suggestion(FOREIGN_TYPE_NAMES.get(key, name), cls._list_type_names())
        if "did you mean" not in hint:
            hint += "; a custom type needs its file under `plugins`"
        raise OptionError(f"unknown {cls.family} type '{name[:80]}' {hint}", "type")

    @classmethod
    def _instantiate(cls, options: Mapping[str, Any]) -> Self:
        subject = f"{cls.family} {cls.__name__}"
        try:
            inspect.signature(cls.__init__).bind(None, **options)
        except TypeError:
            raise InputError(
                f"{cls.defined_at}: {subject}: declare its options as fields, such as `k: float = 2`, not in __init__"
            ) from None
        with wrap_plugin_errors(subject, cls):
            return cls(**options)

    def validate_serializable(self) -> None:
        """Raise `InputError` unless the options, which are all that a file stores, reconstruct this object."""
        subject = f"{self.defined_at}: {self.family} {type(self).__name__}"
        reconstructed = self._instantiate({name: getattr(self, name) for name in self.get_fields()})
        init_parameters = inspect.signature(type(self).__init__).parameters
        for name, value in vars(self).items():
            is_setting = isinstance(value, Number | str | tuple | np.ndarray) or name.lstrip("_") in init_parameters
            if is_setting and to_plain_data(value) != to_plain_data(getattr(reconstructed, name, None)):
                raise InputError(
                    f"{subject}: a saved model would lose its `{name}`: declare it as an option, "
                    f"with `{name}: {type(value).__name__}` in the class"
                )

    def to_config(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **super().to_config()}


@contextmanager
def restrict_plugins(names: Iterable[str]) -> Iterator[None]:
    """Within the block, hide all plug-in types but `names`, so that other names resolve to built-in classes."""
    token = _allowed_plugins.set(set(map(normalize_type_name, names)))
    try:
        yield
    finally:
        _allowed_plugins.reset(token)
