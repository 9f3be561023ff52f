"""Fully connected layers and embedding tables."""

import math
import operator
from typing import Annotated

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config.types import NonNegativeInt, PositiveInt, Size
from leafsolve.layers.base import Layer, Positionwise, Reach
from leafsolve.layers.normalization import get_channel_count
from leafsolve.layers.tape import Tape
from leafsolve.ops import DType, Expr, Shape, Tensor, Value, axes, axis, clip, dot_over, sum_over, to_expr, where
from leafsolve.ops.tensor import get_channels_last_order
from leafsolve.params import Gaussian, Param, Xavier

CUBIC_COEFFICIENT = -0.75  # of Keys' kernel, as in PyTorch
MIN_MASKED_CHANNELS = 128  # with fewer, masking the weight's gradient costs more than skipping positions saves


def get_sequence_length(shape: Shape) -> int:
    """Return L of a sequence's `shape` (N, C, L), or raise `OptionError` for another rank."""
    if len(shape) != 3:
        raise OptionError(
            f"requires a sequence, (N, C, L), got shape {shape}: add an Embedding for tokens, or a Reshape for images"
        )
    return shape[2]


class Projection(Layer, abstract=True):
    """A layer with a weight matrix or kernel, and an optional bias for each output channel."""

    num_output: PositiveInt
    bias: bool = True

    def declare_parameters(self, shape: Shape, saved_shape: Shape | None = None) -> dict[str, Param]:
        """Return the parameters for a weight of `shape`, which files hold in `saved_shape`."""
        weight = Param(shape, Xavier(), decay_mult=1, matrix=True, saved_shape=saved_shape)
        return {"weight": weight} | ({"bias": Param((self.num_output,))} if self.bias else {})

    @staticmethod
    def add_bias(tape: Tape, y: Tensor, bias: Tensor | None) -> Tensor:
        return y if bias is None else tape.elementwise(operator.add, y, bias)


class Linear(Projection):
    """A fully connected layer over each sample, flattened in channel-first order.

    With `flatten: false`, it maps the channels at each position.
    """

    flatten: bool = True

    @property
    def flattens_input(self) -> bool:
        return self.flatten

    @property
    def reach(self) -> Reach:
        return "all" if self.flatten else "own"

    def weights(self, shape: Shape) -> dict[str, Param]:
        if not self.flatten:
            return self.declare_parameters((self.num_output, get_channel_count(shape)))
        return self.declare_parameters((self.num_output, *shape[1:]), (self.num_output, math.prod(shape[1:])))

    def emit(self, tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.flatten:
            return project_channels(tape, x, tape.reshape(weight, (self.num_output, x.shape[1])), bias)
        x = tape.reshape(x, (x.shape[0], *weight.shape[1:]))  # a shared weight may be declared for another shape
        n, o, *features = axes((x.shape[0], *weight.shape))
        y = tape.tensor([n, o], dot_over(features, x[n, *features], weight[o, *features]))
        return self.add_bias(tape, y, bias)


def project_channels(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply the channels at each position of `x` by `weight`, of shape (outputs, channels), and add `bias`."""
    n, c, *spatial = axes(x.shape)
    o = axis(weight.shape[0])
    product = dot_over([c], x[n, c, *spatial], weight[o, c])
    mask = tape.position_mask
    if mask and mask.shape == (x.shape[0], *x.shape[2:]) and min(weight.shape) >= MIN_MASKED_CHANNELS:
        product = where(mask[n, *spatial], product, 0)
    y = tape.tensor([n, o, *spatial], product, order=get_channels_last_order(len(x.shape)))
    return Projection.add_bias(tape, y, bias)


class Bins(Layer):
    """Embeds each feature as `num_output` learned piecewise-linear functions over `num_bins` bins.

    The bins cover −1 to 1, the range of rank-encoded features (Gorishniy et al., 2022). (N, K) becomes
    (N, K · `num_output`).
    """

    num_bins: PositiveInt = 32
    num_output: PositiveInt = 8

    def weights(self, shape: Shape) -> dict[str, Param]:
        if len(shape) != 2:
            raise OptionError(f"requires an input of shape (N, K), got {shape}")
        init = Gaussian(std=0.3 / math.sqrt(self.num_bins))
        return {"weight": Param((shape[1], self.num_bins, self.num_output), init, decay_mult=1, order=(0, 1, 2))}

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        n, k, b, o = axes((x.shape[0], *weight.shape))
        ramp = clip((x[n, k] + 1) * self.num_bins - 2 * to_expr(b) - 1, -1, 1)  # from −1 to 1 across bin b
        ramps = tape.tensor([n, k, b], ramp, order=(0, 1, 2))
        return tape.tensor([n, k * self.num_output + o], dot_over([b], ramps[n, k, b], weight[k, b, o]))


class Embedding(Positionwise):
    """Looks up a learned vector for each index: (N, L) becomes (N, `num_output`, L)."""

    num_embeddings: Annotated[int, Field(ge=1, lt=2**31)]
    num_output: PositiveInt

    def weights(self, shape: Shape) -> dict[str, Param]:
        return {"weight": Param((self.num_embeddings, self.num_output), Gaussian(), decay_mult=1, order=(0, 1))}

    def get_padding_value(self, shape: Shape) -> float | None:
        return None

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        tape.expect_classes(x, self.num_embeddings)
        output_shape = (x.shape[0], self.num_output, *x.shape[1:])
        return tape.map(output_shape, lambda n, c, *spatial: weight[x[n, *spatial], c])


class PositionEmbedding(Layer):
    """Adds a learned vector to each position of a sequence. `max_length` defaults to the number of rows that it needs.

    With `padding_index`, the tokens are a second input, and rows are selected as in RoBERTa: that token has the row
    `padding_index`, and the other tokens have the following rows in order.
    """

    max_length: PositiveInt | None = None
    padding_index: NonNegativeInt | None = None

    @property
    def reach(self) -> Reach:
        return "own" if self.padding_index is None else "earlier"

    def get_padding_value(self, shape: Shape) -> float | None:
        return None

    def weights(self, shape: Shape, tokens_shape: Shape | None = None) -> dict[str, Param]:
        length = get_sequence_length(shape)
        if tokens_shape != (None if self.padding_index is None else (shape[0], length)):
            message = f"takes the tokens, of shape {(shape[0], length)}, as a second input only with padding_index"
            raise OptionError(f"{message}, which requires them", "inputs")
        first_row = 0 if self.padding_index is None else self.padding_index + 1
        max_length = self.max_length or first_row + length
        if first_row + length > max_length:
            raise OptionError(
                f"max_length allows only {max_length - first_row} positions, for a sequence of {length}", "max_length"
            )
        return {"weight": Param((max_length, shape[1]), Gaussian(std=0.02), order=(0, 1))}

    def emit(self, tape: Tape, x: Tensor, tokens: Tensor | None = None, *, weight: Tensor) -> Tensor:
        if tokens is None or self.padding_index is None:
            return tape.map(x.shape, lambda n, c, t: x[n, c, t] + weight[tape.get_position(n, t), c])
        if tape.context_length:
            raise OptionError("padding_index does not apply to generation", "padding_index")
        n, t, earlier = axes((*tokens.shape, tokens.shape[1]))
        is_counted = where(earlier <= t, where(tokens[n, earlier] == self.padding_index, 0.0, 1.0), 0.0)
        counts = tape.tensor([n, t], sum_over([earlier], is_counted), dtype=DType.INT32)
        row = self.padding_index + where(tokens[n, t] == self.padding_index, 0, counts[n, t])
        rows = tape.tensor([n, t], row, dtype=DType.INT32)
        return tape.map(x.shape, lambda n, c, t: x[n, c, t] + weight[rows[n, t], c])


class GridEmbedding(Layer):
    """Adds a learned vector to each position of (N, C, H, W), from a grid of `size`, by default (H, W).

    For an input of another size, the grid is interpolated as by PyTorch's bicubic mode.
    """

    size: Size | None = None

    def weights(self, shape: Shape) -> dict[str, Param]:
        if len(shape) != 4:
            raise OptionError(f"requires an input of shape (N, C, H, W), got {shape}")
        size = (self.size, self.size) if isinstance(self.size, int) else self.size or shape[2:]
        if len(size) != 2:
            raise OptionError(f"size has {len(size)} sizes, but its input has 2 spatial axes", "size")
        return {"weight": Param((*size, shape[1]), Gaussian(std=0.02), order=(0, 1, 2))}

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[:2] != x.shape[2:]:
            rows, columns = (
                Tensor.constant(compute_cubic_matrix(weight.shape[dim], x.shape[2 + dim])) for dim in (0, 1)
            )
            i, j, c, h, w = axes((*weight.shape, *x.shape[2:]))
            weight = tape.tensor([h, j, c], dot_over([i], rows[h, i], weight[i, j, c]), order=(0, 1, 2))
            weight = tape.tensor([h, w, c], dot_over([j], columns[w, j], weight[h, j, c]), order=(0, 1, 2))
        return tape.map(x.shape, lambda n, c, h, w: x[n, c, h, w] + weight[h, w, c])


def compute_cubic_matrix(input_size: int, output_size: int) -> Array:
    """Return the (`output_size`, `input_size`) matrix of cubic interpolation, in which the edges are repeated."""
    coordinates = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(coordinates).astype(int) + np.arange(-1, 3)
    d, a = np.abs(coordinates - taps), CUBIC_COEFFICIENT
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((output_size, input_size))
    np.add.at(matrix, (np.arange(output_size)[:, None], taps.clip(0, input_size - 1)), weights)
    return matrix


class ClassToken(Layer):
    """Prepends a learned vector to a sequence. In a vision transformer, its output represents the whole image."""

    def weights(self, shape: Shape) -> dict[str, Param]:
        get_sequence_length(shape)  # validates the rank
        return {"weight": Param(shape[1:2], Gaussian(std=0.02))}

    def get_padding_value(self, shape: Shape) -> float | None:
        return None

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        return length + 1

    def emit(self, tape: Tape, x: Tensor, weight: Tensor) -> Tensor:
        token = tape.map((*x.shape[:2], 1), lambda n, c, t: weight[c], order=x.order, row_axis=0)
        return tape.concat([token, x], 2)
