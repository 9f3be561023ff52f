"""`Options`: classes whose annotated fields are validated options."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from leafsolve.base.errors import OptionError, config_path_context, format_suggestion

# Other frameworks' option names, used only for hints.
FOREIGN_OPTION_NAMES = {
    "lr": "base_lr", "learning_rate": "base_lr", "betas": "beta1", "momentum2": "beta2", "epsilon": "eps",
    "out_features": "num_output", "out_channels": "num_output", "units": "num_output", "filters": "num_output",
    "padding": "pad", "groups": "group", "p": "ratio", "bottom": "inputs", "init": "params", "optimizer": "solver",
    "model": "net", "layers": "net", "iterations": "max_iter", "step_size": "stepsize", "milestones": "steps",
}  # fmt: skip


def to_plain_data(value: Any) -> Any:
    """Convert `value` recursively to the dicts, lists and scalars that a config holds."""
    if hasattr(value, "to_config"):
        return value.to_config()
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def remove_keys(config: Any, keys: Collection[str]) -> Any:
    """Return a copy of `config` without `keys`, at any depth."""
    if isinstance(config, dict):
        return {key: remove_keys(value, keys) for key, value in config.items() if key not in keys}
    return [remove_keys(item, keys) for item in config] if isinstance(config, list) else config


class Options(BaseModel):
    """Annotated fields are keyword arguments, validated on every assignment. Other attributes are unrestricted."""

    model_config = ConfigDict(
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
        extra="forbid",
        ignored_types=(object,),
        protected_namespaces=(),
    )
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __new__(cls, /, *args: Any, **options: Any) -> Self:
        """Give the instance a copy of each default, since a plug-in may call `super().__init__` late or never."""
        self = super().__new__(cls)
        defaults = {
            name: copy.deepcopy(field.get_default(call_default_factory=True))
            for name, field in cls.get_fields().items()
            if not field.is_required()
        }
        self.__setstate__({"__dict__": defaults, "__pydantic_fields_set__": set(), "__pydantic_extra__": None})
        return self

    def __init__(self, /, *args: Any, **options: Any) -> None:
        if args:
            raise OptionError(f"{type(self).__name__} takes its options by name: {', '.join(self.get_fields())}")
        existing_attributes = {name: value for name, value in vars(self).items() if name not in options}
        with self._convert_validation_errors(options):
            self.__pydantic_validator__.validate_python(options, self_instance=self, context=options)
        vars(self).update(existing_attributes)
        self.validate_options()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.get_fields():
            return object.__setattr__(self, name, value)
        with self._convert_validation_errors({name: value}):
            self.__pydantic_validator__.validate_assignment(self, name, value)

    def validate_options(self) -> None:
        """Raise `OptionError` if the combination of options is invalid. Subclasses override this."""

    @classmethod
    def get_fields(cls) -> dict[str, FieldInfo]:
        return cls.model_fields

    @classmethod
    def from_config(cls, value: Any) -> Self:
        """Return an instance for a mapping of options, or `value` itself if it is an instance."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise OptionError(f"should be a mapping of options, not {reprlib.repr(value)}")
        return cls(**{str(key): item for key, item in value.items()})

    def to_config(self) -> dict[str, Any]:
        """Return the options as plain data, including defaults, except those that are empty by default."""
        config = {}
        for name, field in self.get_fields().items():
            value = to_plain_data(getattr(self, name))
            if value not in (None, {}) or field.default not in (None, {}):
                config[name] = value
        return config

    @model_validator(mode="wrap")
    @classmethod
    def _parse_nested_options(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """Construct nested options with `from_config`. The outermost value is the validation context."""
        return validate(value) if value is info.context or isinstance(value, cls) else cls.from_config(value)

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError("should be a number")
        return result

    @classmethod
    @contextmanager
    def _convert_validation_errors(cls, options: Mapping[str, Any]) -> Iterator[None]:
        """Convert pydantic's errors to one `OptionError`. An unknown name takes priority, since it causes others."""
        try:
            yield
        except ValidationError as validation_error:
            error = min(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden")
            name = str(error["loc"][0])
            if name not in cls.get_fields():
                raise OptionError(f"unknown option '{name}' {cls._format_name_hint(name)}", name) from None
            if name not in options:
                raise OptionError(f"needs the option '{name}'") from None
            mapping_keys = options[name] if isinstance(options[name], dict) else ()
            path = [key for key in error["loc"][1:] if isinstance(key, int) or key in mapping_keys]
            cause = error.get("ctx", {}).get("error")
            if isinstance(cause, OptionError):
                subject = "" if name == "params" else name  # the subject of an error in `params` is its layer
                with config_path_context(name, *path, subject=subject):
                    raise cause from None
            requirement = str(cause or error["msg"]).removeprefix("Input ")
            value = error["input"]
            value_text = str(value).lower() if isinstance(value, bool) else reprlib.repr(value)
            raise OptionError(f"{name} {requirement}, not {value_text}", name, *path) from None

    @classmethod
    def _format_name_hint(cls, name: str) -> str:
        """Return a parenthesized hint for the unknown option `name`."""
        fields = cls.get_fields()
        if name.partition(":")[0] in fields:
            return "(put a space after the colon)"
        class_value = getattr(cls, name, None)
        if isinstance(class_value, Number | str) and name not in [*dir(Options), "family"]:
            annotation = f"{name}: {type(class_value).__name__} = {class_value!r}"
            return f"(to make it one, annotate it in the class: `{annotation}`)"
        native_name = FOREIGN_OPTION_NAMES.get(name, name)
        for section, field in fields.items():
            section_type: Any = field.annotation
            is_section = isinstance(section_type, type) and issubclass(section_type, Options)
            if is_section and native_name in section_type.get_fields():
                return f"(did you mean '{section}.{native_name}'?)"
        return format_suggestion(native_name if native_name in fields else name, fields)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        """List only the options that differ from their defaults."""
        return [
            (name, getattr(self, name))
            for name, field in self.get_fields().items()
            if to_plain_data(getattr(self, name)) != to_plain_data(field.default)
        ]

    def __str__(self) -> str:
        return repr(self)
