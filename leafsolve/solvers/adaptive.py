"""Rules that scale each element by the magnitude of its past gradients."""

from typing import Any

from leafsolve.config.types import DecayRate, NonNegativeFloat, PositiveFloat
from leafsolve.ops import Expr, maximum, sqrt
from leafsolve.solvers.sgd import SGDSolver
from leafsolve.solvers.update import Update, average


class AdaGrad(SGDSolver):
    """s ← s + g² and Δ = η / (1 + (t − 1) · lr_decay) · g / (√(s + s₀) + ε) (Duchi et al., 2011)."""

    lr_decay: NonNegativeFloat = 0.0
    initial_accumulator_value: NonNegativeFloat = 0.0
    eps: PositiveFloat = 1e-10

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history = update.history
        history.squares += gradient**2
        lr = update.lr / (1 + (update.t - 1) * self.lr_decay)
        return lr * gradient / (sqrt(history.squares + self.initial_accumulator_value) + self.eps)


class RMSProp(SGDSolver):
    """v ← ρv + (1 − ρ)g² and Δ = ηg / (√v + ε) (Tieleman and Hinton, 2012). `centered` uses the variance for v."""

    rho: DecayRate = 0.99
    eps: PositiveFloat = 1e-8
    momentum: DecayRate = 0.0
    centered: bool = False

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history = update.history
        second_moment = history.v = average(history.v, gradient**2, self.rho)
        if self.centered:
            history.m = average(history.m, gradient, self.rho)
            second_moment = maximum(history.v - history.m**2, 0)
        step = gradient / (sqrt(second_moment) + self.eps)
        if self.momentum:
            step = history.velocity = self.momentum * history.velocity + step
        return update.lr * step


class AdaDelta(SGDSolver):
    """v ← ρv + (1 − ρ)g², d = g · √((u + ε) / (v + ε)), u ← ρu + (1 − ρ)d² and Δ = ηd (Zeiler, 2012)."""

    base_lr: NonNegativeFloat = 1.0
    rho: DecayRate = 0.9
    eps: PositiveFloat = 1e-6

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history = update.history
        history.v = average(history.v, gradient**2, self.rho)
        step = gradient * sqrt((history.u + self.eps) / (history.v + self.eps))
        history.u = average(history.u, step**2, self.rho)
        return update.lr * step
