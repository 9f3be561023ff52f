"""Rotary position embeddings (Su et al., 2021), and the scalings that extend their context."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config.options import Options
from leafsolve.config.types import CaseInsensitive, PositiveFloat, PositiveInt
from leafsolve.layers.tape import Tape
from leafsolve.ops import Tensor, axes

DEFAULT_ROTARY_BASE = 10_000.0
SCALING_OPTION_NAMES = {
    "linear": (),
    "llama3": ("original_length", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_length", "attention_factor", "beta_fast", "beta_slow", "truncate"),
}


class RotaryScaling(Options):
    """Divides rotary frequencies by `factor`, as transformers does.

    `linear` divides all of them. `llama3` and `yarn` (Peng et al., 2023) keep those that complete many rotations within
    `original_length` positions, and interpolate between the two.
    """

    type: Annotated[Literal["linear", "llama3", "yarn"], CaseInsensitive]
    factor: Annotated[float, Field(ge=1)]
    original_length: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True

    def validate_options(self) -> None:
        for name, field in self.get_fields().items():
            if not self._uses_option(name) and getattr(self, name) != field.default:
                raise OptionError(f"{name} does not apply to the type {self.type}: remove it", name)
        if self._uses_option("original_length") and not self.original_length:
            raise OptionError(f"the type {self.type} needs original_length, the context length before scaling", "type")
        if self.high_freq_factor <= self.low_freq_factor:
            raise OptionError(f"high_freq_factor should exceed {self.low_freq_factor}", "high_freq_factor")
        if self.beta_fast < self.beta_slow:
            raise OptionError(f"beta_fast should be at least beta_slow, {self.beta_slow}", "beta_fast")

    def _uses_option(self, name: str) -> bool:
        return name in ("type", "factor", *SCALING_OPTION_NAMES[self.type])

    def to_config(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_config().items() if self._uses_option(name)}

    @property
    def amplitude(self) -> float:
        """The factor of both queries and keys."""
        return self.attention_factor or (0.1 * math.log(self.factor) + 1 if self.type == "yarn" else 1.0)

    def scale_frequencies(self, frequencies: Array, base: float) -> Array:
        """Return the scaled `frequencies`, which are powers of `base`."""
        fractions = np.clip(self._compute_ramp(frequencies, base), 0, 1)
        return np.asarray(frequencies * (1 - fractions + fractions / self.factor))

    def _compute_ramp(self, frequencies: Array, base: float) -> Array:
        """Return for each frequency at most 0 if it is kept, and at least 1 if it is divided by `factor`."""
        if self.original_length is None:
            return np.ones_like(frequencies)
        max_rotation_count = self.original_length / (2 * math.pi)
        if self.type == "llama3":
            rotation_counts = max_rotation_count * frequencies
            return (self.high_freq_factor - rotation_counts) / (self.high_freq_factor - self.low_freq_factor)
        pair_count = len(frequencies)
        low, high = (pair_count * math.log(max_rotation_count / n, base) for n in (self.beta_fast, self.beta_slow))
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pair_count - 1)
        return (np.arange(pair_count) - low) / (high - low or 0.001)


def compute_frequencies(head_size: int, base: float, scaling: RotaryScaling | None = None) -> Array:
    """Return the angle by which each channel pair rotates for each position, rounded as in transformers."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    powers = (base ** exponents.astype(float)).astype(np.float32)
    frequencies = (1 / powers).astype(float)
    return (scaling.scale_frequencies(frequencies, base) if scaling else frequencies).astype(np.float32)


class RotaryEmbedding(NamedTuple):
    """Rotates channels i and i + `head_size` / 2 of each head by an angle proportional to the position.

    With `rounds_angles` or `scaling`, the angles are float32 products, as in transformers. Exact ones would
    change a pretrained model's logits by about 1e-4 of the largest at 8,000 positions.
    """

    head_size: int
    base: float
    scaling: RotaryScaling | None
    rounds_angles: bool

    def _compute_angles(self, length: int) -> Array:
        if self.rounds_angles or self.scaling:
            frequencies = compute_frequencies(self.head_size, self.base, self.scaling)
            return np.outer(np.arange(length, dtype=np.float32), frequencies).astype(float)
        pair_count = self.head_size // 2
        return np.outer(np.arange(length), self.base ** (-np.arange(pair_count) / pair_count))

    def get_tables(self, tape: Tape, length: int) -> list[Tensor]:
        """Return the cosines and the sines, (`length`, `head_size` / 2). Layers with equal options share them."""
        names = [f"{function_name} {length} {self}" for function_name in ("cos", "sin")]
        if names[0] not in tape.caches:
            angles = self._compute_angles(length)
            amplitude = self.scaling.amplitude if self.scaling else 1
            for name, function in zip(names, (np.cos, np.sin), strict=True):
                tape.caches[name] = Tensor.constant(function(angles) * amplitude)
        return [tape.caches[name] for name in names]

    def emit_rotation(self, tape: Tape, x: Tensor) -> Tensor:
        pair_count = self.head_size // 2
        n, h, i, t = indices = axes((x.shape[0], x.shape[1] // self.head_size, pair_count, x.shape[2]))
        tables = self.get_tables(tape, tape.context_length or x.shape[2])
        cos, sin = (table.at(tape.get_position(n, t), i) for table in tables)
        first = n, h * self.head_size + i, t
        second = n, h * self.head_size + pair_count + i, t

        def rotate_pairs(source: Tensor, sign: int) -> Tensor:
            result = Tensor(source.shape)
            a, b = source[first], source[second]
            tape.store(indices, (result[first], a * cos - b * sin * sign), (result[second], b * cos + a * sin * sign))
            return result

        y = rotate_pairs(x, 1)
        tape.backward_of(y)(lambda dy: [(x, rotate_pairs(dy, -1))])  # the derived gradient would be a scatter
        return y
