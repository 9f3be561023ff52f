"""The base classes of losses and metrics, and those that compare outputs with targets elementwise."""

import math
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

from pydantic import field_validator

from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, FloatList, NonNegativeFloat, PositiveFloat
from leafsolve.layers.activations import softplus
from leafsolve.layers.custom import Elementwise
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, Value, axes, exp, maximum, sqrt, sum_over, where


def reshape_target(tape: Tape, target: Tensor, shape: Shape) -> Tensor:
    """Return `target` reshaped to `shape`, or repeated for each member of an ensemble.

    The shapes may differ only by axes of size 1, or by one of them being the other flattened.
    """
    member_count = tape.member_count
    if member_count > 1 and shape[-1] == member_count and target.size * member_count == math.prod(shape):
        member_target = reshape_target(tape, target, shape[:-1])
        return tape.map(shape, lambda *indices: member_target[indices[:-1]], dtype=member_target.dtype)
    target_sizes = [size for size in target.shape[1:] if size > 1]
    expected_sizes = [size for size in shape[1:] if size > 1]
    is_flattened = min(len(target_sizes), len(expected_sizes)) <= 1
    if target.size != math.prod(shape) or not (is_flattened or target_sizes == expected_sizes):
        raise OptionError(f"its target should have shape {shape}, got {target.shape}")
    return tape.reshape(target, shape)


class Criterion(Elementwise, abstract=True):
    """A loss or metric: a layer whose output is averaged and reported. With one input, it also receives `label`."""

    def emit(self, tape: Tape, *inputs: Tensor, **weights: Tensor) -> Tensor:
        return super().emit(tape, *(reshape_target(tape, x, inputs[0].shape) for x in inputs), **weights)

    def emit_element_weights(self, tape: Tape, *inputs: Tensor) -> Tensor | None:
        """Return the amount that each output element adds to the denominator of the mean, or None for 1."""
        return None


class Metric(Criterion, abstract=True):
    """Base class of metrics. Define `formula(output, target)`, whose mean is reported in validation."""


class Loss(Criterion, abstract=True):
    """Base class of losses. Define `formula(output, target)`: its mean, times `loss_weight`, joins the objective.

    With `reduction: per_sample`, its sum is divided by the number of samples instead.
    """

    task: ClassVar[str | None] = None  # the name of the task that it trains, which determines the type of its targets

    loss_weight: NonNegativeFloat = 1.0
    reduction: Annotated[Literal["mean", "per_sample"], CaseInsensitive] = "mean"

    def get_accuracy_metric(self) -> Metric | None:
        """Return the metric that a classification loss reports by default, or None."""
        return None


class MeanSquaredError(Loss):
    """The mean of (x − y)²."""

    task = "values"

    def formula(self, x: Expr, y: Expr) -> Expr:
        return (x - y) ** 2


class MeanAbsoluteError(Loss):
    """The mean of |x − y|."""

    task = "values"

    def formula(self, x: Expr, y: Expr) -> Expr:
        return abs(x - y)


class Huber(Loss):
    """The mean of d² / 2 where d = |x − y| is below `delta`, and of `delta` · (d − `delta` / 2) elsewhere."""

    task = "values"

    delta: PositiveFloat = 1.0

    def formula(self, x: Expr, y: Expr) -> Expr:
        distance = abs(x - y)
        return where(distance < self.delta, (x - y) ** 2 / 2, self.delta * (distance - self.delta / 2))


class Quantile(Loss):
    """The mean pinball loss, max(q · (y − x), (q − 1) · (y − x)). The input has each target's `quantiles` in turn."""

    task = "quantiles"

    quantiles: FloatList = [0.5]  # noqa: RUF012

    @field_validator("quantiles")
    @classmethod
    def _validate_quantiles(cls, quantiles: list[float]) -> list[float]:
        if not (quantiles and all(low < high for low, high in pairwise([0, *quantiles, 1]))):
            raise ValueError(f"should be ascending numbers between 0 and 1, such as [0.1, 0.5, 0.9], not {quantiles}")
        return quantiles

    def emit(self, tape: Tape, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        count = len(self.quantiles)
        if len(x.shape) < 2 or x.shape[1] % count:
            raise OptionError(f"needs {count} outputs for each target, one per quantile, got shape {x.shape}")
        y = reshape_target(tape, y, (x.shape[0], x.shape[1] // count, *x.shape[2:]))
        outputs = tape.reshape(x, (*y.shape[:2], count, *y.shape[2:]))
        n, target, position, *others = indices = axes(outputs.shape)
        level: Value = self.quantiles[0]
        for index, quantile in enumerate(self.quantiles[1:], 1):
            level = where(position >= index, quantile, level)
        error = y[(n, target, *others)] - outputs[indices]
        return tape.reshape(tape.tensor(indices, where(error > 0, level * error, (level - 1) * error)), x.shape)


class Poisson(Loss):
    """The mean of exp(x) − y · x: the negative log-likelihood of the count y at the log rate x, without log y!."""

    task = "poisson"

    def formula(self, x: Expr, y: Expr) -> Expr:
        return exp(x) - y * x


class BinaryAccuracy(Metric):
    """The fraction of logits whose sign matches their target: positive for a target above 0.5."""

    def formula(self, x: Expr, y: Expr) -> Expr:
        return where(y > 0.5, x > 0, x <= 0)


class SigmoidCrossEntropy(Loss):
    """The mean binary cross-entropy of logits against targets between 0 and 1."""

    task = "multilabel"

    def formula(self, x: Expr, y: Expr) -> Expr:
        return y * softplus(-x) + (1 - y) * softplus(x)

    def get_accuracy_metric(self) -> Metric:
        return BinaryAccuracy()


class Contrastive(Loss):
    """For inputs a, b and y, the mean of (y · d² + (1 − y) · max(`margin` − d, 0)²) / 2, where d = ‖a − b‖."""

    margin: NonNegativeFloat = 1.0

    def get_padding_value(self, shape: Shape) -> float | None:
        return 0.0

    def emit(self, tape: Tape, a: Tensor, b: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        b = reshape_target(tape, b, a.shape)
        y = reshape_target(tape, y, a.shape[:1])
        n, *features = indices = axes(a.shape)
        squared_distance = sum_over(features, (a[indices] - b[indices]) ** 2)
        distance = where(squared_distance == 0, 0, sqrt(squared_distance))  # the derivative of sqrt is infinite at 0
        squared_shortfall = maximum(self.margin - distance, 0) ** 2
        return tape.tensor([n], (y[n] * squared_distance + (1 - y[n]) * squared_shortfall) / 2)
