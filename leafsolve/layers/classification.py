"""Losses and metrics that compare logits of shape (N, C, ...) with class indices or with soft labels.

Class indices have the shape (N, ...). Soft labels are probabilities in the shape of the logits.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from leafsolve.base.errors import OptionError
from leafsolve.config.types import NonNegativeFloat, PositiveInt, UnitInterval
from leafsolve.layers.base import PaddingError
from leafsolve.layers.losses import Criterion, Loss, Metric, reshape_target
from leafsolve.layers.normalization import get_channel_count
from leafsolve.layers.softmax import ElementFunction, emit_log_softmax, reduce_channels
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Index, Shape, Tensor, Value, axes, detach, max_over, maximum, to_expr, where


def _stringify_keys(value: Any) -> Any:
    """Convert the keys of a mapping to strings, since YAML parses a class name such as `1` as a number."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


def has_soft_labels(tape: Tape, x: Tensor, label: Tensor) -> bool:
    """Return whether `label` has the shape of the logits `x`, or of one member's logits in an ensemble."""
    has_member_axis = len(x.shape) > 2 and x.shape[-1] == tape.member_count > 1
    return get_channel_count(x.shape) > 1 and (
        label.shape == x.shape or (has_member_axis and label.shape == x.shape[:-1])
    )


def _emit_most_probable_class(tape: Tape, probabilities: Tensor) -> Tensor:
    """Return the lowest index of the maximum over the channels."""
    maxima = reduce_channels(tape, probabilities, lambda *indices: detach(probabilities[indices]), max_over)
    last_class = probabilities.shape[1] - 1

    def negate_index(n: Index, c: Index, *spatial: Index) -> Expr:
        return -where(probabilities[n, c, *spatial] < maxima[n, *spatial], last_class, c)

    return tape.elementwise(abs, reduce_channels(tape, probabilities, negate_index, max_over))


class ClassificationCriterion(Criterion, abstract=True):
    """A loss or metric whose target is a class index. Targets equal to `ignore_label` do not count."""

    ignore_label: int | None = None

    def get_padding_value(self, shape: Shape) -> float | None:
        return -math.inf if len(shape) == 2 else None  # in logits of shape (N, L), the classes are positions

    def prepare_labels(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:
        """Declare `label` as class indices for the logits `x`, and return it in their shape without the class axis."""
        class_count = get_channel_count(x.shape)
        if has_soft_labels(tape, x, label):
            raise OptionError(
                f"takes class indices, not soft labels of shape {label.shape}: use label.argmax(axis=1), "
                "or SoftmaxCrossEntropy"
            )
        tape.expect_classes(label, class_count, self.ignore_label)
        return reshape_target(tape, label, x.shape[:1] + x.shape[2:])

    def prepare_soft_labels(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:
        """Declare `label` as probabilities of the classes of the logits `x`, and return it in their shape."""
        if self.ignore_label is not None:
            raise OptionError(f"ignore_label does not apply to soft labels of shape {label.shape}", "ignore_label")
        tape.expect_probabilities(label)
        return reshape_target(tape, label, x.shape)

    def mask_ignored(self, label: Expr, value: Value) -> Expr:
        """Return `value`, or 0 where `label` is `ignore_label`."""
        return to_expr(value) if self.ignore_label is None else where(label == self.ignore_label, 0, value)

    def make_weight_lookup(self, x: Tensor) -> Callable[[Index | Expr], Value]:
        """Return a function from a class index of the logits `x` to its weight."""
        return lambda class_index: 1

    def emit_element_weights(self, tape: Tape, *inputs: Tensor) -> Tensor | None:
        if has_soft_labels(tape, *inputs):
            return None  # as in PyTorch, class weights are not part of the denominator then
        labels = self.prepare_labels(tape, *inputs)
        get_weight = self.make_weight_lookup(inputs[0])
        return tape.map(labels.shape, lambda *indices: self.mask_ignored(labels[indices], get_weight(labels[indices])))


class Accuracy(ClassificationCriterion, Metric):
    """The fraction of labels that are among the `top_k` highest logits. A tie goes to the lower class index."""

    top_k: PositiveInt = 1

    def emit(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:  # type: ignore[override]
        if has_soft_labels(tape, x, label):
            labels = _emit_most_probable_class(tape, self.prepare_soft_labels(tape, x, label))
        else:
            labels = self.prepare_labels(tape, x, label)
        if self.top_k > x.shape[1]:
            raise OptionError(f"top_k must not exceed the {x.shape[1]} classes, got {self.top_k}", "top_k")

        def outranks_label(n: Index, c: Index, *spatial: Index) -> Expr:
            true_class = labels[n, *spatial]
            logit = x[n, c, *spatial]
            true_logit = x[n, true_class, *spatial]
            return ~where(c < true_class, logit < true_logit, logit <= true_logit)  # negated, so that NaN outranks

        ranks = reduce_channels(tape, x, outranks_label)
        return tape.map(labels.shape, lambda *indices: self.mask_ignored(labels[indices], ranks[indices] < self.top_k))


class ClassificationLoss(ClassificationCriterion, Loss, abstract=True):
    """A loss over class indices, with optional `class_weights`. It reports accuracy by default."""

    task = "classes"

    class_weights: Annotated[
        list[NonNegativeFloat] | dict[str, NonNegativeFloat] | Literal["balanced"] | None,
        BeforeValidator(_stringify_keys),
    ] = None

    def make_weight_lookup(self, x: Tensor) -> Callable[[Index | Expr], Value]:
        if self.class_weights is None:
            return super().make_weight_lookup(x)
        if not isinstance(self.class_weights, list):
            raise OptionError(
                "class_weights must be a list of numbers here: class names and `balanced` are resolved from the data "
                "only for a top-level layer of a config"
            )
        if len(self.class_weights) != x.shape[1]:
            raise OptionError(
                f"class_weights must have one weight for each of {x.shape[1]} classes, got {len(self.class_weights)}",
                "class_weights",
            )
        return Tensor.constant(self.class_weights).at

    def emit_soft_cross_entropy(
        self, tape: Tape, x: Tensor, label: Tensor, log_probability: ElementFunction, smoothing: float = 0.0
    ) -> Tensor:
        """Return −Σ weight · target · `log_probability` over the classes, for the soft `label` after `smoothing`."""
        probabilities = self.prepare_soft_labels(tape, x, label)
        get_weight = self.make_weight_lookup(x)

        def compute_class_loss(n: Index, c: Index, *spatial: Index) -> Expr:
            target = (1 - smoothing) * probabilities[n, c, *spatial] + smoothing / x.shape[1]
            return -get_weight(c) * target * where(target <= 0, 0, log_probability(n, c, *spatial))  # 0 · −∞ is 0

        return reduce_channels(tape, x, compute_class_loss)

    def get_accuracy_metric(self) -> Metric:
        return Accuracy(ignore_label=self.ignore_label)


class NegativeLogLikelihood(ClassificationLoss):
    """The mean negative log-probability of the label, weighted by `class_weights`. It follows a LogSoftmax."""

    def emit(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:  # type: ignore[override]
        if has_soft_labels(tape, x, label):
            return self.emit_soft_cross_entropy(tape, x, label, x.at)
        labels = self.prepare_labels(tape, x, label)
        get_weight = self.make_weight_lookup(x)
        n, *spatial = indices = axes(labels.shape)
        true_class = labels[indices]
        return tape.tensor(indices, self.mask_ignored(true_class, -get_weight(true_class) * x[n, true_class, *spatial]))


class SoftmaxCrossEntropy(ClassificationLoss):
    """The mean cross-entropy of softmax(x), for each sample or each pixel.

    `class_weights` is a list, a mapping from class names, or `balanced`.
    """

    label_smoothing: UnitInterval = 0.0

    def get_padding_value(self, shape: Shape) -> float | None:
        if self.label_smoothing and len(shape) == 2:
            raise PaddingError.create("label_smoothing would count padded positions as classes", "remove it")
        return super().get_padding_value(shape)

    def emit(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:  # type: ignore[override]
        if has_soft_labels(tape, x, label):
            return self.emit_soft_cross_entropy(tape, x, label, emit_log_softmax(tape, x), self.label_smoothing)
        labels = self.prepare_labels(tape, x, label)
        get_weight = self.make_weight_lookup(x)
        log_probability = emit_log_softmax(tape, x)
        weighted_sums = reduce_channels(tape, x, lambda n, c, *spatial: get_weight(c) * log_probability(n, c, *spatial))
        n, *spatial = indices = axes(labels.shape)
        true_class = labels[indices]
        label_term = -(1 - self.label_smoothing) * get_weight(true_class) * log_probability(n, true_class, *spatial)
        smoothing_term = self.label_smoothing / x.shape[1] * weighted_sums[indices]
        return tape.tensor(indices, self.mask_ignored(true_class, label_term - smoothing_term))


class Hinge(ClassificationLoss):
    """The mean of Σ max(0, 1 − x) for the label and max(0, 1 + x) for the other classes, or of their squares."""

    squared: bool = False

    def emit(self, tape: Tape, x: Tensor, label: Tensor) -> Tensor:  # type: ignore[override]
        labels = self.prepare_labels(tape, x, label)
        get_weight = self.make_weight_lookup(x)

        def compute_class_loss(n: Index, c: Index, *spatial: Index) -> Expr:
            true_class = labels[n, *spatial]
            logit = x[n, c, *spatial]
            violation = maximum(1 + where(c == true_class, -logit, logit), 0)
            return self.mask_ignored(true_class, get_weight(true_class) * (violation**2 if self.squared else violation))

        return reduce_channels(tape, x, compute_class_loss)
