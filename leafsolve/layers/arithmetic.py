"""Elementwise arithmetic on one input."""

from leafsolve.base.errors import OptionError
from leafsolve.config.types import NonNegativeInt
from leafsolve.layers.custom import Elementwise
from leafsolve.ops import Expr, Shape, Value, clip, erf, exp, log
from leafsolve.params import Param


class Scale(Elementwise):
    """x times a learned `weight`, plus a learned `bias`, each covering `num_axes` axes from the channel axis on."""

    weight: bool = True
    bias: bool = True
    num_axes: NonNegativeInt = 1

    def weights(self, shape: Shape) -> dict[str, Param]:
        if self.num_axes >= len(shape):
            raise OptionError(
                f"num_axes must be less than the input rank {len(shape)}, got {self.num_axes}", "num_axes"
            )
        parameter_shape = shape[1 : 1 + self.num_axes] or (1,)
        parameters = {"weight": Param(parameter_shape, init=1.0), "bias": Param(parameter_shape)}
        return {name: parameter for name, parameter in parameters.items() if getattr(self, name)}

    def formula(self, x: Expr, weight: Value = 1, bias: Value = 0) -> Expr:
        return x * weight + bias


class Power(Elementwise):
    """(`scale` · x + `shift`) to the `power`."""

    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    def formula(self, x: Expr) -> Expr:
        return (self.scale * x + self.shift) ** self.power


class Clip(Elementwise):
    """x clamped between `min` and `max`."""

    min: float | None = None
    max: float | None = None

    def formula(self, x: Expr) -> Expr:
        return clip(x, self.min, self.max)


class Abs(Elementwise):
    """|x|."""

    def formula(self, x: Expr) -> Expr:
        return abs(x)


class Exp(Elementwise):
    """eˣ."""

    def formula(self, x: Expr) -> Expr:
        return exp(x)


class Log(Elementwise):
    """The natural logarithm."""

    def formula(self, x: Expr) -> Expr:
        return log(x)


class Erf(Elementwise):
    """The error function."""

    def formula(self, x: Expr) -> Expr:
        return erf(x)
