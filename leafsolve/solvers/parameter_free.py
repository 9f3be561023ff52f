"""Rules that need no tuned learning rate, or no schedule."""

import math
from typing import Annotated, Any

from pydantic import Field

from leafsolve.config.types import DecayRate, NonNegativeFloat, PositiveFloat
from leafsolve.ops import Expr, maximum, minimum, sqrt, where
from leafsolve.solvers.adam import MomentSolver
from leafsolve.solvers.sgd import OwnDecay, Regularization
from leafsolve.solvers.update import Update, average


class Prodigy(MomentSolver, OwnDecay):
    """Adam times d, a growing estimate of the distance to a solution (Mishchenko and Defazio, 2024).

    In the saved state, `start` is the initial weight, `progress` the numerator of d, and `most` the maximum of d.
    """

    base_lr: NonNegativeFloat = 1.0
    regularization: Regularization = "decoupled"
    beta3: DecayRate | None = None
    d0: PositiveFloat = 1e-6
    d_coef: PositiveFloat = 1.0
    growth_rate: Annotated[float, Field(ge=1)] | None = None
    use_bias_correction: bool = False
    safeguard_warmup: bool = False

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history, scalars = update.history, update.scalars
        d = maximum(scalars.d, self.d0)
        bias_correction = sqrt(1 - self.beta2**update.t) / (1 - self.beta1**update.t) if self.use_bias_correction else 1
        lr = d * update.lr * bias_correction
        history.start = where((history.start == 0) & (history.v == 0), update.weight, history.start)
        history.m = average(history.m, d * gradient, self.beta1)
        history.v = average(history.v, (d * gradient) ** 2, self.beta2)
        self._update_distance(gradient, update, d, lr)
        update.weight *= 1 - lr * self.decoupled(update)
        return lr * history.m / (sqrt(history.v) + scalars.d * self.eps)

    def _update_distance(self, gradient: Expr, update: Update, d: Expr, lr: Expr) -> None:
        """Assign the next estimate to `update.scalars.d`, given the current one and its learning rate."""
        history, scalars = update.history, update.scalars
        beta3 = math.sqrt(self.beta2) if self.beta3 is None else self.beta3
        history.s = beta3 * history.s + d / self.d0 * (d if self.safeguard_warmup else lr) * gradient
        correlation = update.total_sum(d / self.d0 * lr * gradient * (history.start - update.weight))
        scalars.progress = beta3 * scalars.progress + correlation
        denominator = update.total_sum(abs(history.s))
        estimate = where(denominator > 0, self.d_coef * scalars.progress / denominator, 0)
        scalars.most = maximum(maximum(scalars.most, d), estimate)
        if self.growth_rate:
            scalars.d = where(d > self.d0, minimum(scalars.most, d * self.growth_rate), scalars.most)
        else:
            scalars.d = scalars.most


class ScheduleFree(MomentSolver, OwnDecay):
    """z takes AdamW's steps without momentum, and x is its weighted average (Defazio et al., 2024).

    Gradients are taken at y = β₁x + (1 − β₁)z, and x is evaluated. In the saved state, `lead` is z − y, `weights` is
    the sum of the averaging weights, and `share` is the newest one's fraction of that sum.
    """

    base_lr: NonNegativeFloat = 2.5e-3
    regularization: Regularization = "decoupled"
    beta1: Annotated[float, Field(gt=0, lt=1)] = 0.9
    r: NonNegativeFloat = 0.0
    weight_lr_power: NonNegativeFloat = 2.0

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history, scalars = update.history, update.scalars
        scalars.largest_rate = maximum(scalars.largest_rate, update.rate)
        averaging_weight = update.t**self.r * scalars.largest_rate**self.weight_lr_power
        scalars.weights += averaging_weight
        scalars.share = where(scalars.weights > 0, averaging_weight / scalars.weights, 0)
        direction = gradient / self.update_denominator(gradient, update)
        z_step = update.lr * (direction + self.decoupled(update) * update.weight)
        y_step = (1 - self.beta1 * (1 - scalars.share)) * z_step - scalars.share * history.lead
        history.lead += y_step - z_step
        update.evaluated = update.weight - y_step + (1 - 1 / self.beta1) * history.lead
        return y_step
