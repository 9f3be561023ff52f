"""Annotated types for option values."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
DecayRate = Annotated[float, Field(ge=0, lt=1)]

CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

Precision = Annotated[Literal["float32", "mixed", "bfloat16"], CaseInsensitive]


def accept_single_item(item_schema: dict[str, Any]) -> BeforeValidator:
    """Return a validator that lets a list option be written as one item, whose JSON Schema is `item_schema`."""
    alternatives: list[Any] = [item_schema, {"type": "array", "items": item_schema}]
    input_type = Annotated[Any, Field(json_schema_extra={"anyOf": alternatives})]
    return BeforeValidator(_ensure_sequence, json_schema_input_type=input_type)


def _ensure_sequence(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple) else [value]


NameList = Annotated[list[Annotated[str, Field(coerce_numbers_to_str=True)]], accept_single_item({"type": "string"})]
FloatList = Annotated[list[float], accept_single_item({"type": "number"})]


def _validate_range(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("should be [low, high]")
    return bounds


ValueRange = Annotated[list[float], AfterValidator(_validate_range)]


def _is_integer(value: Any, minimum: int) -> bool:
    """Return whether `value` is a number without a fractional part, such as 3 or 1e4, and at least `minimum`."""
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= minimum and value % 1 == 0


def _create_size_validator(minimum: int) -> PlainValidator:
    def parse_size(value: Any) -> int | tuple[int, ...]:
        sizes = _ensure_sequence(value)
        if not sizes or not all(_is_integer(size, minimum) for size in sizes):
            raise ValueError(f"should be an integer of at least {minimum}, or [h, w]")
        return tuple(map(int, sizes)) if len(sizes) > 1 else int(sizes[0])

    return PlainValidator(parse_size, json_schema_input_type=int | list[int])


Size = Annotated[int | tuple[int, ...], _create_size_validator(1)]
Padding = Annotated[int | tuple[int, ...], _create_size_validator(0)]


@dataclass(frozen=True)
class Epochs:
    """A duration in epochs, which is converted to iterations once the dataset size is known."""

    count: float

    def to_iterations(self, iterations_per_epoch: Fraction) -> int:
        return math.ceil(Fraction(str(self.count)) * iterations_per_epoch)

    def to_config(self) -> str:
        return f"{self.count:.12g} epoch{'' if self.count == 1 else 's'}"


def _create_duration_validator(minimum: int) -> PlainValidator:
    def parse_duration(value: Any) -> int | Epochs:
        if isinstance(value, Epochs):
            return value
        if _is_integer(value, minimum):
            return int(value)
        match = isinstance(value, str) and re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*epochs?\s*", value, re.IGNORECASE)
        if match and (float(match[1]) > 0 or minimum == 0):
            return Epochs(float(match[1]))
        raise ValueError(f"should be an iteration count of at least {minimum}, or a duration such as '3 epochs'")

    return PlainValidator(parse_duration, json_schema_input_type=int | str)


# An option of these types holds `Epochs` until it is replaced by the result of `resolve_epochs`.
Duration = Annotated[int, _create_duration_validator(1)]
NonNegativeDuration = Annotated[int, _create_duration_validator(0)]


def resolve_epochs(value: Any, iterations_per_epoch: Fraction) -> Any:
    """Return an option's `value` with each `Epochs` in it converted to iterations."""
    if isinstance(value, list):
        return [resolve_epochs(item, iterations_per_epoch) for item in value]
    return value.to_iterations(iterations_per_epoch) if isinstance(value, Epochs) else value
