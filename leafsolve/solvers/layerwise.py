"""Rules that scale each tensor's step by the norm of its weights."""

from typing import Any

from leafsolve.config.types import DecayRate, NonNegativeFloat, PositiveFloat
from leafsolve.ops import Expr, where
from leafsolve.solvers.adam import MomentSolver
from leafsolve.solvers.sgd import OwnDecay, Regularization, SGDSolver
from leafsolve.solvers.update import Update


def apply_trust_ratio(step: Expr, update: Update, coefficient: float = 1.0) -> Expr:
    """Scale each tensor's `step` to `coefficient` times the norm of its weights, unless either norm is zero."""
    weight_norm = update.norm(update.weight)
    step_norm = update.norm(step)
    return step * where((weight_norm > 0) & (step_norm > 0), coefficient * weight_norm / step_norm, 1)


class LARS(SGDSolver):
    """h ← μh + η · trust_coefficient · ‖w‖ / ‖g‖ · g and Δ = h (You et al., 2017)."""

    base_lr: NonNegativeFloat = 1.0
    momentum: DecayRate = 0.9
    trust_coefficient: PositiveFloat = 1e-3

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history = update.history
        scaled_gradient = apply_trust_ratio(gradient, update, self.trust_coefficient)
        history.velocity = self.momentum * history.velocity + update.lr * scaled_gradient
        return history.velocity


class LAMB(MomentSolver, OwnDecay):
    """u = m̂ / (√v̂ + ε) + λw and Δ = η · ‖w‖ / ‖u‖ · u (You et al., 2020). The λw is its decoupled decay."""

    eps: PositiveFloat = 1e-6
    regularization: Regularization = "decoupled"

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        step = self.update_first_moment(gradient, update) / self.update_denominator(gradient, update)
        return update.lr * apply_trust_ratio(step + self.decoupled(update) * update.weight, update)
