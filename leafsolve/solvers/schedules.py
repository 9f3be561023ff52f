"""Learning rate policies. Each class's docstring gives the rate after i updates."""

import copy
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from leafsolve.base.errors import OptionError
from leafsolve.config import Registered
from leafsolve.config.options import to_plain_data
from leafsolve.config.types import (
    CaseInsensitive,
    Duration,
    Epochs,
    NonNegativeDuration,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    accept_single_item,
    resolve_epochs,
)


class Policy(Registered, family="lr_policy"):
    """The base of learning rate schedules. `warmup` multiplies any of them by min(1, (i + 1) / warmup)."""

    warmup: NonNegativeDuration = 0

    _resolved_from: "tuple[Policy, dict[str, Any]] | None" = None  # the original policy, and its resolved options

    def rate(self, base_lr: float, i: int) -> float:
        """Return the learning rate after `i` updates, without warm-up."""
        raise NotImplementedError(f"{type(self).__name__} must define rate(base_lr, i)")

    def resolve_lengths(self, max_iter: int, iterations_per_epoch: Fraction) -> Self:
        """Return a copy for one run, with epochs converted to iterations, and `max_iter` filled in if it is unset."""
        policy = copy.deepcopy(self)
        for name in self.get_fields():
            value = getattr(self, name)
            if name == "max_iter" and value is None:
                value = max_iter
            setattr(policy, name, resolve_epochs(value, iterations_per_epoch))
        policy._resolved_from = self, policy.to_config()
        return policy

    def get_unresolved(self) -> "Policy":
        """Return the policy from before `resolve_lengths`, with any options that have been assigned since."""
        if self._resolved_from is None:
            return self
        policy, resolved_options = self._resolved_from
        for name in self.get_fields():
            if to_plain_data(getattr(self, name)) != resolved_options.get(name):
                policy = copy.copy(policy)
                setattr(policy, name, getattr(self, name))
        return policy

    @property
    def is_resolved(self) -> bool:
        return self._resolved_from is not None

    def require_resolved_lengths(self) -> None:
        """Raise `OptionError` if an option is in epochs, or if `max_iter` is needed but unset."""
        for name in self.get_fields():
            value = getattr(self, name)
            items = value if isinstance(value, list) else [value]
            if any(isinstance(item, Epochs) for item in items):
                raise OptionError(f"lr_policy: outside `train` there are no epochs, so give {name} in iterations")
            if name == "max_iter" and value is None:
                raise OptionError(f"lr_policy: outside `train`, {type(self).__name__} needs its max_iter")


class Fixed(Policy):
    """base_lr."""

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr


class Step(Policy):
    """base_lr · gamma^⌊i / stepsize⌋."""

    stepsize: Duration
    gamma: NonNegativeFloat = 0.1

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr * self.gamma ** (i // self.stepsize)


class MultiStep(Policy):
    """base_lr · gamma^(the number of `steps` ≤ i)."""

    steps: Annotated[list[NonNegativeDuration], accept_single_item({"type": ["integer", "string"]})]
    gamma: NonNegativeFloat = 0.1

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr * self.gamma ** sum(step <= i for step in self.steps)


class Exp(Policy):
    """base_lr · gamma^i."""

    gamma: PositiveFloat

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr * self.gamma**i


class Inv(Policy):
    """base_lr · (1 + gamma · i)^−power."""

    gamma: NonNegativeFloat
    power: NonNegativeFloat

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr * math.pow(1 + self.gamma * i, -self.power)


class Sigmoid(Policy):
    """base_lr / (1 + exp(−gamma · (i − stepsize))). It decreases if gamma is negative."""

    gamma: float
    stepsize: NonNegativeDuration

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr / (1 + math.exp(min(-self.gamma * (i - self.stepsize), 700)))


class FiniteHorizonPolicy(Policy, abstract=True):
    """The base of policies that span `max_iter` iterations, by default those of the run."""

    max_iter: Duration | None = None

    def get_progress(self, i: int) -> float:
        """Return i / max_iter, capped at 1."""
        assert self.max_iter
        return min(i / self.max_iter, 1.0)


def interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class Poly(FiniteHorizonPolicy):
    """base_lr · (1 − i / max_iter)^power."""

    power: NonNegativeFloat = 1.0

    def rate(self, base_lr: float, i: int) -> float:
        return base_lr * math.pow(1 - self.get_progress(i), self.power)


class Cosine(FiniteHorizonPolicy):
    """From base_lr to `min_lr` along (1 + cos(π · i / max_iter)) / 2."""

    min_lr: NonNegativeFloat = 0.0

    def rate(self, base_lr: float, i: int) -> float:
        return interpolate_cosine(base_lr, self.min_lr, self.get_progress(i))


class WSD(FiniteHorizonPolicy):
    """Warmup-stable-decay: base_lr, decreasing to `min_lr` over the last fraction `decay` of the run.

    See Hu et al., 2024, and Hägele et al., 2024.
    """

    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    shape: Annotated[Literal["linear", "cosine", "sqrt"], CaseInsensitive] = "linear"
    min_lr: NonNegativeFloat = 0.0

    def rate(self, base_lr: float, i: int) -> float:
        progress = max(round(1 - (1 - self.get_progress(i)) / self.decay, 12), 0)  # of the decay phase
        fractions = {"linear": progress, "cosine": interpolate_cosine(0, 1, progress), "sqrt": math.sqrt(progress)}
        return base_lr + (self.min_lr - base_lr) * fractions[self.shape]


class CosineRestarts(Policy):
    """Cosine cycles from base_lr to `min_lr`. The `period` is multiplied by `growth` after each (Loshchilov, 2017)."""

    period: Duration
    growth: PositiveInt = 1
    min_lr: NonNegativeFloat = 0.0

    def rate(self, base_lr: float, i: int) -> float:
        period = self.period
        while self.growth > 1 and i >= period:
            i -= period
            period *= self.growth
        return interpolate_cosine(base_lr, self.min_lr, i % period / period)


class OneCycle(FiniteHorizonPolicy):
    """From base_lr / `div_factor` up to base_lr at `pct_start`, then down to the initial rate / `final_div_factor`."""

    pct_start: Annotated[float, Field(gt=0, lt=1)] = 0.3
    div_factor: PositiveFloat = 25.0
    final_div_factor: PositiveFloat = 1e4

    def rate(self, base_lr: float, i: int) -> float:
        assert self.max_iter
        initial_lr = base_lr / self.div_factor
        peak_iteration = self.pct_start * self.max_iter - 1
        if i < peak_iteration:
            return interpolate_cosine(initial_lr, base_lr, i / peak_iteration)
        progress = min((i - peak_iteration) / (self.max_iter - 1 - peak_iteration), 1.0)
        return interpolate_cosine(base_lr, initial_lr / self.final_div_factor, progress)


class Plateau(Policy):
    """Multiplies the rate by `factor` after more than `patience` validations without a decrease in the loss."""

    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: NonNegativeInt = 10
    threshold: NonNegativeFloat = 1e-4
    cooldown: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0.0

    def validate_options(self) -> None:
        self._reset_state()  # every construction calls this method

    def _reset_state(self) -> None:
        self.losses: list[float] = []
        self.restarts: list[int] = []  # the length of `losses` at each call of `reset_best_loss`
        self._best_loss = math.inf
        self._validations_since_best = 0
        self._cooldown_remaining = 0
        self._reduction_count = 0

    def reset_best_loss(self) -> None:
        """Keep the current rate, but do not compare later losses with earlier ones."""
        self.restarts.append(len(self.losses))
        self._best_loss = math.inf
        self._validations_since_best = 0

    def replay_losses(self, losses: Iterable[float], restarts: Iterable[int]) -> None:
        """Rebuild the state from saved `losses` and `restarts`, under the current options."""
        self._reset_state()
        for index, segment in enumerate(np.split(np.array(losses, float), list(restarts))):
            if index:
                self.reset_best_loss()
            for loss in segment.tolist():
                self.observe(loss)

    def observe(self, loss: float) -> None:
        """Record the `loss` of one validation."""
        self.losses.append(loss)
        self._validations_since_best += 1
        if loss < self._best_loss * (1 - self.threshold):
            self._best_loss = loss
            self._validations_since_best = 0
        if self._cooldown_remaining:
            self._cooldown_remaining -= 1
            self._validations_since_best = 0
        if self._validations_since_best > self.patience:
            self._reduction_count += 1
            self._cooldown_remaining = self.cooldown
            self._validations_since_best = 0

    def rate(self, base_lr: float, i: int) -> float:
        return max(base_lr * self.factor**self._reduction_count, min(self.min_lr, base_lr))
