"""Stochastic gradient descent, with and without momentum."""

from typing import Any

from leafsolve.base.errors import OptionError
from leafsolve.config.types import DecayRate, UnitInterval
from leafsolve.ops import Expr, where
from leafsolve.solvers.sgd import SGDSolver
from leafsolve.solvers.update import Update


class SGD(SGDSolver):
    """h ← μh + ηg and Δ = h, as in Caffe. Without `lr_in_history`, h ← μh + g and Δ = ηh, as in PyTorch."""

    momentum: DecayRate = 0.0
    dampening: UnitInterval = 0.0
    lr_in_history: bool = True

    def validate_options(self) -> None:
        if self.dampening and not self.momentum:
            raise OptionError("dampening does not apply without momentum", "dampening")

    def compute_direction(self, velocity: Expr, increment: Expr) -> Expr:
        """Return the step, given the updated `velocity` and the gradient term that was added to it."""
        return velocity

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        if not self.momentum:
            return update.lr * gradient
        history = update.history
        gradient_scale, step_scale = (update.lr, 1) if self.lr_in_history else (1, update.lr)
        increment = gradient_scale * gradient
        history.velocity = self.momentum * history.velocity + where(update.t > 1, 1 - self.dampening, 1) * increment
        return step_scale * self.compute_direction(history.velocity, increment)


class Momentum(SGD):
    """SGD with a default momentum of 0.9 (Polyak, 1964)."""

    momentum: DecayRate = 0.9


class Nesterov(Momentum):
    """Nesterov momentum: Δ = μh + ηg (Sutskever et al., 2013)."""

    def validate_options(self) -> None:
        if self.dampening:
            raise OptionError("dampening does not apply to Nesterov", "dampening")

    def compute_direction(self, velocity: Expr, increment: Expr) -> Expr:
        return self.momentum * velocity + increment
