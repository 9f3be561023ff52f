"""Adam and its variants. They share m ← β₁m + (1 − β₁)g and v ← β₂v + (1 − β₂)g²; m̂ and v̂ are divided by 1 − βᵗ."""

import math
from collections.abc import Callable
from typing import Any

from leafsolve.config.types import DecayRate, NonNegativeFloat, PositiveFloat
from leafsolve.ops import Expr, maximum, sign, sqrt, where
from leafsolve.solvers.sgd import Regularization, SGDSolver
from leafsolve.solvers.update import BaseUpdate, Update, average

NEGLIGIBLE_PRODUCT = 1e-20  # 1 minus this is 1 in float64


class MomentSolver(SGDSolver, abstract=True):
    """The base of rules that keep moving averages of the gradient and its square."""

    base_lr: NonNegativeFloat = 1e-3
    beta1: DecayRate = 0.9
    beta2: DecayRate = 0.999
    eps: PositiveFloat = 1e-8

    def update_first_moment(self, gradient: Any, update: BaseUpdate) -> Any:
        """Update m, and return m̂."""
        update.history.m = average(update.history.m, gradient, self.beta1)
        return update.history.m * (1 / (1 - self.beta1**update.t))  # the reciprocal is computed on the host

    def update_second_moment(self, gradient: Any, update: BaseUpdate) -> Any:
        """Update v, and return it."""
        update.history.v = average(update.history.v, gradient**2, self.beta2)
        return update.history.v

    def update_denominator(self, gradient: Any, update: BaseUpdate, raw_eps: bool = False) -> Any:
        """Update v, and return √v̂ + ε. With `raw_eps`, ε is added before the bias correction."""
        rms = sqrt(self.update_second_moment(gradient, update))
        bias_correction = 1 / sqrt(1 - self.beta2**update.t)
        return (rms + self.eps) * bias_correction if raw_eps else rms * bias_correction + self.eps


class Adam(MomentSolver):
    """Δ = η · m̂ / (√v̂ + ε) (Kingma and Ba, 2015). With `raw_eps`, Δ = η · √(1 − β₂ᵗ) · m̂ / (√v + ε), as in Caffe."""

    raw_eps: bool = False

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        m_hat = self.update_first_moment(gradient, update)
        return update.lr * m_hat / self.update_denominator(gradient, update, self.raw_eps)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: NonNegativeFloat = 0.01
    regularization: Regularization = "decoupled"


class AMSGrad(Adam):
    """Adam with the running maximum of v in place of v (Reddi et al., 2018)."""

    def update_second_moment(self, gradient: Any, update: BaseUpdate) -> Any:
        update.history.v_max = maximum(super().update_second_moment(gradient, update), update.history.v_max)
        return update.history.v_max


class AdaMax(MomentSolver):
    """u ← max(β₂u, |g| + ε) and Δ = η · m̂ / u (Kingma and Ba, 2015)."""

    base_lr: NonNegativeFloat = 2e-3

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        m_hat = self.update_first_moment(gradient, update)
        update.history.u = maximum(self.beta2 * update.history.u, abs(gradient) + self.eps)
        return update.lr * m_hat / update.history.u


class NAdam(MomentSolver):
    """Adam with Nesterov momentum μₜ = β₁ · (1 − 0.96^(t · momentum_decay) / 2) (Dozat, 2016).

    Δ = η · (μₜ₊₁m / (1 − μ₁…μₜ₊₁) + (1 − μₜ)g / (1 − μ₁…μₜ)) / (√v̂ + ε).
    """

    base_lr: NonNegativeFloat = 2e-3
    momentum_decay: NonNegativeFloat = 4e-3

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        def mu(t: int) -> float:
            return self.beta1 * (1 - math.pow(0.96, t * self.momentum_decay) / 2)

        mu_product = _create_cumulative_product(mu)
        self.update_first_moment(gradient, update)
        momentum_term = update.of_step(lambda t: mu(t + 1) / (1 - mu_product(t + 1))) * update.history.m
        gradient_term = update.of_step(lambda t: (1 - mu(t)) / (1 - mu_product(t))) * gradient
        return update.lr * (momentum_term + gradient_term) / self.update_denominator(gradient, update)


def _create_cumulative_product(factor: Callable[[int], float]) -> Callable[[int], float]:
    """Return the memoized function t ↦ factor(1) ⋯ factor(t). It is constant once the product is negligible."""
    products = [1.0]

    def get_product(t: int) -> float:
        while len(products) <= t and products[-1] > NEGLIGIBLE_PRODUCT:
            products.append(products[-1] * factor(len(products)))
        return products[min(t, len(products) - 1)]

    return get_product


class RAdam(MomentSolver):
    """Δ = η · m̂ while ρₜ ≤ 5, and then Adam's step with raw ε times a variance rectification (Liu et al., 2020)."""

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        t = update.t
        rho_inf = 2 / (1 - self.beta2) - 1
        rho = rho_inf - 2 * t * self.beta2**t / (1 - self.beta2**t)
        rectification = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        m_hat = self.update_first_moment(gradient, update)
        denominator = self.update_denominator(gradient, update, raw_eps=True)
        return update.lr * m_hat * where(rho > 5, rectification / denominator, 1)


class Lion(SGDSolver):
    """Δ = η · sign(β₁m + (1 − β₁)g), then m ← β₂m + (1 − β₂)g (Chen et al., 2023)."""

    base_lr: NonNegativeFloat = 1e-4
    beta1: DecayRate = 0.9
    beta2: DecayRate = 0.99
    regularization: Regularization = "decoupled"

    def compute_update_value(self, gradient: Expr, update: Update) -> Any:
        history = update.history
        direction = sign(average(history.m, gradient, self.beta1))
        history.m = average(history.m, gradient, self.beta2)
        return update.lr * direction
