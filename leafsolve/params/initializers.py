"""Initializers, which sample the initial values of parameters."""

import math
from typing import Annotated, Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config import Registered
from leafsolve.config.types import CaseInsensitive, NonNegativeFloat
from leafsolve.ops import Shape


class Initializer(Registered, family="init"):
    """The base class of initializers. A subclass defines `sample`."""

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        """Return initial values of the saved shape `shape`, using only the generator `rng`."""
        raise NotImplementedError(f"{type(self).__name__} must define sample(shape, rng)")


class Constant(Initializer):
    """Every element is `value`."""

    value: float = 0.0

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        return np.full(shape, self.value, np.float32)


class Uniform(Initializer):
    """Uniform between `min` and `max`."""

    min: float = 0.0
    max: float = 1.0

    def validate_options(self) -> None:
        if self.min > self.max:
            raise OptionError(f"min ({self.min}) should not exceed max ({self.max})", "min")

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        return self.min + (self.max - self.min) * rng.random(shape, np.float32)


class Gaussian(Initializer):
    """Normal with `mean` and `std`. With `sparse`, about that many elements along axis 0 are nonzero."""

    mean: float = 0.0
    std: NonNegativeFloat = 1.0
    sparse: NonNegativeFloat | None = None

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        values = self.mean + self.std * rng.standard_normal(shape, np.float32)
        if self.sparse is None:
            return values
        return np.where(rng.random(shape) < self.sparse / shape[0], values, 0)


class PositiveUnitball(Initializer):
    """Uniform, then scaled so that each row sums to 1."""

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        values = rng.random(shape, np.float32)
        return np.asarray(values / values.sum(axis=tuple(range(1, len(shape))), keepdims=True))


class Bilinear(Initializer):
    """Bilinear interpolation kernels, for a Deconvolution that upsamples by half its kernel size."""

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        filters = (1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2) for size in shape[2:])
        return np.full(shape, math.prod(np.ix_(*filters)), np.float32)


class VarianceScaling(Initializer, abstract=True):
    """An initializer whose variance is inversely proportional to the fan that `variance_norm` selects."""

    variance_norm: Annotated[Literal["fan_in", "fan_out", "average"], CaseInsensitive] = "fan_in"

    def compute_fan(self, shape: Shape) -> float:
        fan_in = math.prod(shape[1:])
        fan_out = math.prod(shape[:1] + shape[2:])
        return {"fan_in": fan_in, "fan_out": fan_out, "average": (fan_in + fan_out) / 2}[self.variance_norm]


class Xavier(VarianceScaling):
    """Uniform with variance 1 / fan (Glorot and Bengio, 2010), as in Caffe."""

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        bound = math.sqrt(3 / self.compute_fan(shape))
        return Uniform(min=-bound, max=bound).sample(shape, rng)


class MSRA(VarianceScaling):
    """Normal with variance 2 / fan (He et al., 2015)."""

    def sample(self, shape: Shape, rng: np.random.Generator) -> Array:
        return Gaussian(std=math.sqrt(2 / self.compute_fan(shape))).sample(shape, rng)
