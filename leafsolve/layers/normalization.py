"""Normalization layers.

Variances are computed about the mean, so a large offset loses no precision. Their derivative with respect to that
mean is zero, so it is detached there, which saves a reduction in the backward pass.
"""

import math
from typing import Annotated, Literal

from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, NonNegativeFloat, PositiveFloat, PositiveInt, UnitInterval
from leafsolve.layers.base import Gradients, Layer, Padded, PaddingError, Positionwise, Reach
from leafsolve.layers.tape import Tape
from leafsolve.ops import (
    Expr,
    Shape,
    Tensor,
    Value,
    axes,
    axis,
    detach,
    maximum,
    mean_over,
    runtime_scalar,
    sqrt,
    sum_over,
    where,
)
from leafsolve.params import Param


def get_channel_count(shape: Shape) -> int:
    """Return the size of axis 1, or raise `OptionError` if `shape` has none."""
    if len(shape) < 2:
        raise OptionError(f"requires an input with channels, such as (N, C) or (N, C, H, W), got shape {shape}")
    return shape[1]


class Norm(Layer, abstract=True):
    """A normalization followed by an optional learned scale and shift."""

    eps: PositiveFloat = 1e-5
    affine: bool = True
    bias: bool = True

    def get_padding_value(self, shape: Shape) -> float | None:
        if self.reach == "own" and len(shape) == 3:
            return None
        raise PaddingError.create(
            "its statistics would include the padding of its input", "use a LayerNorm with over: channels"
        )

    def declare_affine_parameters(self, shape: Shape) -> dict[str, Param]:
        if not self.affine:
            return {}
        return {"weight": Param(shape, init=1.0)} | ({"bias": Param(shape)} if self.bias else {})


class BatchNorm(Norm, Padded):
    """Standardizes each channel over the batch, and keeps running statistics for evaluation.

    If `frozen`, which is the default when `lr_mult` is 0, training also uses the running statistics and does not update
    them. Without `sync`, each rank of a data-parallel job uses the statistics of its local samples. If `debiased`, the
    running statistics are a weighted mean of the batches so far, and exclude their initial values. Padding is excluded.
    """

    sync: bool = True
    debiased: bool = False
    momentum: UnitInterval = 0.1
    frozen: bool | None = None

    def weights(self, shape: Shape) -> dict[str, Param]:
        channel_shape = (get_channel_count(shape),)
        parameters = self.declare_affine_parameters(channel_shape)
        parameters["running_mean"] = Param(channel_shape, init=0.0, learnable=False)
        parameters["running_var"] = Param(channel_shape, init=1.0, learnable=False)
        if self.debiased:
            parameters["running_count"] = Param((1,), init=0.0, learnable=False)
        return parameters

    def emit(
        self,
        tape: Tape,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        running_count: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        n, c, *spatial = indices = axes(x.shape)
        element_count = math.prod(x.shape[2:]) * (tape.batch_size(x) if self.sync else x.shape[0])
        value_count: Value = element_count
        is_frozen = tape.is_frozen if self.frozen is None else self.frozen
        uses_batch_statistics = tape.training and not is_frozen

        mean, variance = running_mean, running_var
        if uses_batch_statistics:
            if lengths:
                mean, variance, value_count = self._emit_unpadded_statistics(tape, x, lengths)
            else:
                mean, variance = self._emit_batch_statistics(tape, x, element_count)
            rate = self._emit_update_rate(tape, running_count)
            unbiased_variance = variance[c] * (value_count / maximum(value_count - 1, 1))
            tape.store(
                [c],
                (running_mean[c], running_mean[c] + rate * (mean[c] - running_mean[c])),
                (running_var[c], running_var[c] + rate * (unbiased_variance - running_var[c])),
            )
        inverse = 1 / sqrt(variance[c] + self.eps)
        inverse_std, scale = tape.tensors([c], inverse, inverse * (weight[c] if weight else 1))
        centered = x[indices] - mean[c]
        y = tape.tensor(indices, centered * scale[c] + (bias[c] if bias else 0))

        @tape.backward_of(y)  # the derived pass synchronizes the ranks twice, and takes three more launches on a GPU
        def emit_backward(dy: Tensor) -> Gradients:
            reduced = [n, *spatial]
            dbias, dweight = tape.tensors(
                [c], sum_over(reduced, dy[indices]), sum_over(reduced, dy[indices] * centered) * inverse_std[c]
            )
            if weight:
                yield weight, dweight
            if bias:
                yield bias, dbias
            gradient = dy[indices]
            if uses_batch_statistics:
                local_terms = tape.tensors([c], dbias[c] / value_count, dweight[c] * inverse_std[c] / value_count)
                mean_term, variance_term = self._sum_over_ranks(tape, *local_terms)
                gradient = gradient - mean_term[c] - centered * variance_term[c]
                if lengths:  # padding has no part in the statistics
                    gradient = where(spatial[0] < lengths[n], gradient, dy[indices])
            yield x, tape.tensor(indices, gradient * scale[c])

        return y

    def _emit_update_rate(self, tape: Tape, running_count: Tensor | None) -> Value:
        """Return the weight of this batch in the running statistics."""
        if tape.is_calibrating and (self.momentum or running_count):
            return 1 / runtime_scalar("draw")
        if running_count is None:
            return self.momentum
        tape.fill(running_count, lambda _: (1 - self.momentum) * running_count[0] + 1)
        return 1 / running_count[0]

    def _sum_over_ranks(self, tape: Tape, *sums: Tensor) -> list[Tensor]:
        return tape.across_ranks(*sums) if self.sync else list(sums)

    def _emit_unpadded_statistics(self, tape: Tape, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Expr]:
        """Return the mean, the biased variance and the number of the values of each channel within `lengths`."""
        n, c, t = axes(x.shape)
        (count,) = self._sum_over_ranks(tape, tape.tensor(axes([1]), sum_over([n], lengths[n])))

        def emit_mean(value: Expr) -> Tensor:
            sums = tape.tensor([n, c], sum_over([t], where(t < lengths[n], value, 0)))
            return self._sum_over_ranks(tape, tape.tensor([c], sum_over([n], sums[n, c]) / count[0]))[0]

        mean = emit_mean(x[n, c, t])
        return mean, emit_mean((x[n, c, t] - mean[c]) ** 2), count[0]

    def _emit_batch_statistics(self, tape: Tape, x: Tensor, value_count: int) -> tuple[Tensor, Tensor]:
        """Return the mean and the biased variance of the `value_count` values of each channel.

        Per-sample statistics are computed first, in one pass over memory, and then combined.
        """
        if value_count < 2:
            raise OptionError(
                "requires more than one value for each channel to train: raise batch_size, or set frozen: true"
            )
        n, c, *spatial = axes(x.shape)
        area = math.prod(x.shape[2:])
        sample_mean = tape.map(x.shape[:2], lambda n, c: sum_over(spatial, x[n, c, *spatial]) / area)
        sample_squares = tape.map(
            x.shape[:2], lambda n, c: sum_over(spatial, (x[n, c, *spatial] - sample_mean[n, c]) ** 2)
        )
        (mean,) = self._sum_over_ranks(tape, tape.tensor([c], sum_over([n], sample_mean[n, c]) * (area / value_count)))
        squares = sample_squares[n, c] + area * (sample_mean[n, c] - mean[c]) ** 2
        (variance,) = self._sum_over_ranks(tape, tape.tensor([c], sum_over([n], squares) / value_count))
        return mean, variance


class LayerNorm(Norm):
    """Standardizes each sample, with a scale and a shift for each element; or, `over` channels, each position."""

    over: Annotated[Literal["sample", "channels"], CaseInsensitive] = "sample"

    @property
    def reach(self) -> Reach:
        return "own" if self.over == "channels" else "all"

    def weights(self, shape: Shape) -> dict[str, Param]:
        spatial_shape = () if self.over == "channels" else shape[2:]
        return self.declare_affine_parameters((get_channel_count(shape), *spatial_shape))

    def emit(self, tape: Tape, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        indices = axes(x.shape)
        reduced = indices[1:2] if self.over == "channels" else indices[1:]
        mean = mean_over(reduced, x[indices])
        variance = mean_over(reduced, (x[indices] - detach(mean)) ** 2)
        normalized = (x[indices] - mean) * (variance + self.eps) ** -0.5
        return tape.tensor(indices, normalized * (weight[reduced] if weight else 1) + (bias[reduced] if bias else 0))


class RMSNorm(Positionwise):
    """Divides the channels at each position by their root mean square, with a scale for each channel.

    With `head_size`, it normalizes each group of that many channels separately, and the groups share their scales.
    """

    eps: PositiveFloat = 1e-6
    head_size: PositiveInt | None = None

    def weights(self, shape: Shape) -> dict[str, Param]:
        if get_channel_count(shape) % (self.head_size or 1):
            raise OptionError(f"head_size must divide the {shape[1]} channels, got {self.head_size}", "head_size")
        return {"weight": Param((self.head_size or shape[1],), init=1.0)}

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        head_size = self.head_size or x.shape[1]
        n, h, c, *spatial = axes((x.shape[0], x.shape[1] // head_size, head_size, *x.shape[2:]))
        indices = n, h * head_size + c, *spatial
        mean_square = mean_over([c], x[indices] ** 2)
        return tape.tensor(indices, x[indices] * (mean_square + self.eps) ** -0.5 * weight[c])


class Normalize(Positionwise):
    """Scales the channels at each position to unit L2 norm: x / √(Σx² + `eps`)."""

    eps: PositiveFloat = 1e-12

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        get_channel_count(x.shape)  # validates the rank
        _, c, *_ = indices = axes(x.shape)
        squared_norm = sum_over([c], x[indices] ** 2)
        return tape.tensor(indices, x[indices] * (squared_norm + self.eps) ** -0.5)


class GroupNorm(Norm):
    """Standardizes each of `group` channel groups in each sample, with a scale and a shift for each channel."""

    group: PositiveInt

    def weights(self, shape: Shape) -> dict[str, Param]:
        if get_channel_count(shape) % self.group:
            raise OptionError(f"group must divide the {shape[1]} channels, got {self.group}", "group")
        return self.declare_affine_parameters(shape[1:2])

    def emit(self, tape: Tape, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        n, c, *spatial = indices = axes(x.shape)
        group_size = x.shape[1] // self.group
        g, i, j = axes((self.group, group_size, group_size))

        def emit_group_mean(value: Expr) -> Expr:
            """Return the group mean of `value`, stored for each channel so that spatial loops need no group axis."""
            channel_means = tape.tensor([n, c], mean_over(spatial, value))
            group_means = tape.tensor([n, g * group_size + i], mean_over([j], channel_means[n, g * group_size + j]))
            return group_means[n, c]

        mean = emit_group_mean(x[indices])
        variance = emit_group_mean((x[indices] - detach(mean)) ** 2)
        inverse_std = (variance + self.eps) ** -0.5
        scale, shift = tape.tensors([n, c], inverse_std * (weight[c] if weight else 1), bias[c] if bias else 0)
        return tape.tensor(indices, (x[indices] - mean) * scale[n, c] + shift[n, c])


class LRN(Layer):
    """Local response normalization: divides by (`k` + `alpha` · mean of x² over `size` adjacent channels)^`beta`."""

    size: PositiveInt = 5
    alpha: NonNegativeFloat = 1e-4
    beta: NonNegativeFloat = 0.75
    k: PositiveFloat = 1.0

    @property
    def reach(self) -> Reach:
        return "own"

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        get_channel_count(x.shape)  # validates the rank
        return self.normalize(tape, x, self.size // 2)

    def normalize(self, tape: Tape, x: Tensor, pad: int) -> Tensor:
        """Normalize each channel by the window that starts `pad` channels before it."""
        n, c, *spatial = indices = axes(x.shape)
        tap = axis(self.size)
        squares = tape.tensor(indices, x[indices] ** 2)
        mean_square = mean_over([tap], squares.at(n, c + tap - pad, *spatial))
        return tape.tensor(indices, x[indices] * (self.k + self.alpha * mean_square) ** -self.beta)
