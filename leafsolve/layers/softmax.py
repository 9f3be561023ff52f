"""Softmax and log-softmax. The maximum logit is subtracted first, so that no input overflows."""

import math
from collections.abc import Callable

from leafsolve.layers.normalization import get_channel_count
from leafsolve.layers.shapes import AxisLayer
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, axis, detach, exp, log, max_over, sum_over

ElementFunction = Callable[..., Expr]  # from the indices of an element to its value


def reduce_channels(
    tape: Tape, x: Tensor, element: ElementFunction, reduce_over: Callable[..., Expr] = sum_over
) -> Tensor:
    """Return `element(n, c, *spatial)` reduced over the channels of `x`."""
    c = axis(get_channel_count(x.shape))
    return tape.map(x.shape[:1] + x.shape[2:], lambda n, *spatial: reduce_over([c], element(n, c, *spatial)))


def _emit_max_logit(tape: Tape, x: Tensor) -> Tensor:
    """Return the maximum over the channels, detached because it cancels out of the softmax."""
    return reduce_channels(tape, x, lambda *indices: detach(x[indices]), max_over)


def _emit_softmax(tape: Tape, x: Tensor) -> ElementFunction:
    """Emit the reductions of a softmax over the channels, and return a function for its elements."""
    maxima = _emit_max_logit(tape, x)
    exponentials = tape.map(x.shape, lambda n, c, *spatial: exp(x[n, c, *spatial] - maxima[n, *spatial]))
    sums = reduce_channels(tape, x, exponentials.at)
    return lambda n, c, *spatial: exponentials[n, c, *spatial] * (1 / sums[n, *spatial])


def emit_log_softmax(tape: Tape, x: Tensor) -> ElementFunction:
    """Emit the reductions of a log-softmax over the channels, and return a function for its elements."""
    maxima = _emit_max_logit(tape, x)
    sums = reduce_channels(tape, x, lambda n, c, *spatial: exp(x[n, c, *spatial] - maxima[n, *spatial]))
    log_sums = tape.elementwise(log, sums)
    return lambda n, c, *spatial: x[n, c, *spatial] - maxima[n, *spatial] - log_sums[n, *spatial]


def _apply_along_axis(tape: Tape, x: Tensor, dim: int, emit: Callable[[Tape, Tensor], ElementFunction]) -> Tensor:
    """Apply `emit`, which operates on the channel axis, along axis `dim`."""
    if dim == 1:
        return tape.map(x.shape, emit(tape, x))
    transposed = tape.array(x).swapaxes(1, dim).to_tensor()
    return tape.array(_apply_along_axis(tape, transposed, 1, emit)).swapaxes(1, dim).to_tensor()


class SoftmaxBase(AxisLayer, abstract=True):
    """A layer that normalizes logits over `axis`. Padding gets a probability of 0."""

    def get_padding_value(self, shape: Shape) -> float | None:
        return -math.inf if self.is_along_positions(shape) else None

    def get_output_length(self, length: Expr, shape: Shape) -> Expr:
        return length


class LogSoftmax(SoftmaxBase):
    """Converts logits to log-probabilities over `axis`."""

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        return _apply_along_axis(tape, x, self.resolve_axis(x.shape), emit_log_softmax)


class Softmax(SoftmaxBase):
    """Converts logits to probabilities over `axis`."""

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        return _apply_along_axis(tape, x, self.resolve_axis(x.shape), _emit_softmax)
