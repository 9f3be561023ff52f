"""Elementwise activations, elementwise combinations of several inputs, and dropout."""

import math
import operator
from functools import reduce

from leafsolve.config.types import PositiveFloat, UnitInterval
from leafsolve.layers.base import Positionwise
from leafsolve.layers.custom import Elementwise
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, clip, erf, exp, expm1, log1p, maximum, tanh, where
from leafsolve.params import Param


def sigmoid(x: Expr) -> Expr:
    """Return 1 / (1 + e⁻ˣ). The exponent is never positive, so neither the value nor its derivative overflows."""
    exponential = exp(where(x > 0, -x, x))
    return where(x > 0, 1, exponential) / (1 + exponential)


def softplus(x: Expr) -> Expr:
    """Return log(1 + eˣ) without overflow."""
    return where(x > 0, x, 0) + log1p(exp(where(x > 0, -x, x)))


def hard_sigmoid(x: Expr) -> Expr:
    return clip(x / 6 + 0.5, 0, 1)


class ReLU(Elementwise):
    """x where it is positive, else `negative_slope` · x."""

    negative_slope: float = 0.0

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, self.negative_slope * x) if self.negative_slope else maximum(x, 0)


class PReLU(Elementwise):
    """ReLU with a learned slope for each channel, initially 0.25, or one slope for all if `channel_shared`."""

    channel_shared: bool = False

    def weights(self, shape: Shape) -> dict[str, Param]:
        return {"weight": Param((1,) if self.channel_shared else shape[1:2], init=0.25)}

    def formula(self, x: Expr, weight: Expr) -> Expr:
        return where(x > 0, x, weight * x)


class ELU(Elementwise):
    """x where it is positive, else `alpha` · (eˣ − 1)."""

    alpha: PositiveFloat = 1.0

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, self.alpha * expm1(x))


class GELU(Elementwise):
    """x · Φ(x), where Φ is the normal distribution function, or GPT-2's tanh form if `approximate`."""

    approximate: bool = False

    def formula(self, x: Expr) -> Expr:
        if self.approximate:
            return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x / math.sqrt(2)))


class SiLU(Elementwise):
    """x · sigmoid(x)."""

    def formula(self, x: Expr) -> Expr:
        return x * sigmoid(x)


class Sigmoid(Elementwise):
    """1 / (1 + e⁻ˣ)."""

    def formula(self, x: Expr) -> Expr:
        return sigmoid(x)


class HardSigmoid(Elementwise):
    """x / 6 + 1 / 2, clamped between 0 and 1."""

    def formula(self, x: Expr) -> Expr:
        return hard_sigmoid(x)


class HardSwish(Elementwise):
    """x · HardSigmoid(x), as in MobileNetV3 (Howard et al., 2019)."""

    def formula(self, x: Expr) -> Expr:
        return x * hard_sigmoid(x)


class TanH(Elementwise):
    """The hyperbolic tangent."""

    def formula(self, x: Expr) -> Expr:
        return tanh(x)


class Softplus(Elementwise):
    """log(1 + eˣ)."""

    def formula(self, x: Expr) -> Expr:
        return softplus(x)


class Add(Elementwise):
    """The sum of two or more inputs. Axes of size 1 broadcast."""

    def formula(self, a: Expr, b: Expr, *others: Expr) -> Expr:
        return sum(others, a + b)


class Multiply(Elementwise):
    """The product of two or more inputs. Axes of size 1 broadcast."""

    def formula(self, a: Expr, b: Expr, *others: Expr) -> Expr:
        return reduce(operator.mul, others, a * b)


class Maximum(Elementwise):
    """The elementwise maximum of two or more inputs. Axes of size 1 broadcast."""

    def formula(self, a: Expr, b: Expr, *others: Expr) -> Expr:
        return reduce(maximum, others, maximum(a, b))


class Dropout(Positionwise):
    """In training, zeroes each element with probability `ratio` and scales the rest by 1 / (1 − `ratio`)."""

    ratio: UnitInterval = 0.5

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        if not tape.training or not self.ratio:
            return x
        scale = 1 / (1 - self.ratio) if self.ratio < 1 else 0
        noise = tape.uniform(x.shape)
        return tape.elementwise(lambda x, noise: where(noise < self.ratio, 0, x * scale), x, noise)
