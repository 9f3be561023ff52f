"""Layers of text encoders: the segments of a text pair, and pooling over tokens."""

import math
from typing import Annotated, Literal

from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, NonNegativeInt
from leafsolve.layers.base import Padded, Positionwise
from leafsolve.layers.linear import get_sequence_length
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor, axes, max_over, maximum, minimum, sqrt, sum_over, to_expr, where
from leafsolve.params import Gaussian, Param


class SegmentEmbedding(Positionwise):
    """Adds a learned vector to the second text of a pair: where its second input, (N, L), is 1 rather than 0.

    Without a second input, every position belongs to the first text.
    """

    def weights(self, shape: Shape, segments_shape: Shape | None = None) -> dict[str, Param]:
        expected_shape = (shape[0], get_sequence_length(shape))
        if segments_shape not in (None, expected_shape):
            raise OptionError(f"its second input should have shape {expected_shape}, got {segments_shape}", "inputs")
        return {"weight": Param(shape[1:2], Gaussian(std=0.02))}

    def get_padding_value(self, shape: Shape) -> float | None:
        return None

    def emit(self, tape: Tape, x: Tensor, segments: Tensor | None = None, *, weight: Tensor) -> Tensor:
        if segments is None:
            return x
        tape.expect_classes(segments, 2)
        return tape.map(x.shape, lambda n, c, t: x[n, c, t] + where(segments[n, t] > 0, weight[c], 0))


class TokenPooling(Padded):
    """Pools a sequence to (N, C), without its padding and its first `skip` positions, though the last always counts.

    `sqrt_length` divides the sum by the square root of the count. `weighted` is a mean with weight l + 1 at position l.
    """

    pool: Annotated[Literal["average", "max", "first", "last", "sqrt_length", "weighted"], CaseInsensitive] = "average"
    skip: NonNegativeInt = 0

    def emit(self, tape: Tape, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        full_length = get_sequence_length(x.shape)
        n, c, t = axes(x.shape)
        stop = maximum(lengths[n], 1) if lengths else to_expr(full_length)
        start = stop - 1 if self.pool == "last" else minimum(stop - 1, self.skip)
        if self.pool == "first":
            stop = start + 1
        is_included = where(to_expr(t) >= start, to_expr(t) < stop, 0)
        if self.pool == "max":
            return tape.tensor([n, c], max_over([t], where(is_included, x[n, c, t], -math.inf)))
        term, divisor = x[n, c, t], stop - start
        if self.pool == "weighted":
            term, divisor = term * (to_expr(t) + 1), divisor * (start + stop + 1) * 0.5
        elif self.pool == "sqrt_length":
            divisor = sqrt(divisor * 1.0)
        return tape.tensor([n, c], sum_over([t], where(is_included, term, 0)) / divisor)
