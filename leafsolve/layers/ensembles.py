"""Ensembles whose members share all layers between `Members` and `Ensemble`, as in TabM (Gorishniy et al., 2025)."""

from leafsolve.base.errors import OptionError
from leafsolve.config.types import PositiveInt
from leafsolve.layers.base import Layer
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor, axes, dot_over, mean_over
from leafsolve.params import Gaussian, Param, Uniform


class Members(Layer):
    """Scales the input by a learned vector for each of `count` members. (N, C) becomes (N, C, `count`)."""

    count: PositiveInt = 8

    def weights(self, shape: Shape) -> dict[str, Param]:
        if len(shape) != 2:
            raise OptionError("needs an input of shape (N, C)")
        return {"weight": Param((shape[1], self.count), Gaussian(), order=(1, 0))}

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        n, c, k = axes((*x.shape, self.count))
        return tape.tensor([n, c, k], x[n, c] * weight[c, k], order=(0, 2, 1))


class Ensemble(Layer):
    """A Linear layer for each member. Training gives each member its own loss, and evaluation uses their mean."""

    num_output: PositiveInt

    def weights(self, shape: Shape) -> dict[str, Param]:
        if len(shape) != 3:
            raise OptionError("needs the output of Members, of shape (N, C, members)")
        bound = shape[1] ** -0.5
        init = Uniform(min=-bound, max=bound)
        weight = Param((shape[2], self.num_output, shape[1]), init, decay_mult=1, order=(0, 1, 2))
        return {"weight": weight, "bias": Param((self.num_output,))}

    def emit(self, tape: Tape, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        n, k, o, c = axes((x.shape[0], *weight.shape))
        member_outputs = tape.tensor([n, o, k], dot_over([c], x[n, c, k], weight[k, o, c]) + bias[o])
        if not tape.training:
            return tape.tensor([n, o], mean_over([k], member_outputs[n, o, k]))
        tape.member_count = x.shape[2]
        return member_outputs
