"""Layers that reduce over whole axes."""

import math
from typing import Annotated, Literal

from leafsolve.base.errors import OptionError
from leafsolve.config.types import CaseInsensitive, PositiveInt, accept_single_item
from leafsolve.layers.base import Layer, PaddingError
from leafsolve.layers.shapes import AxisLayer, resolve_non_batch_axis
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, Value, axes, axis, detach, max_over, where
from leafsolve.ops.index import replace_item


class Reduce(Layer):
    """Applies `operation` over `axes`, by default all but the batch axis. With `keep`, they remain with size 1."""

    operation: Annotated[Literal["sum", "mean", "max", "min"], CaseInsensitive] = "sum"
    axes: Annotated[list[int], accept_single_item({"type": "integer"})] | None = None
    keep: bool = False

    def resolve_axes(self, shape: Shape) -> list[int]:
        """Return the reduced axes of an input of `shape`, non-negative and sorted."""
        dims = sorted({resolve_non_batch_axis(dim, shape, "axes") for dim in self.axes or range(1, len(shape))})
        if not dims:
            raise OptionError(f"requires an input with an axis besides the batch axis, got shape {shape}")
        return dims

    def get_padding_value(self, shape: Shape) -> float | None:
        if len(shape) - 1 not in self.resolve_axes(shape):
            return None
        if self.operation == "mean":
            raise PaddingError.create(
                "its mean would count the padding of its input", "use a Pooling with pool: average and global_pooling"
            )
        return {"sum": 0.0, "max": -math.inf, "min": math.inf}[self.operation]

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        return None if len(shape) - 1 in self.resolve_axes(shape) else length

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        y: Tensor = getattr(tape, self.operation)(x, self.resolve_axes(x.shape), self.keep)
        return y


class ArgMax(AxisLayer):
    """The indices of the `top_k` largest elements along `axis` in descending order, or with `values`, the elements.

    Ties go to the highest index, as in Caffe. It has no gradient.
    """

    top_k: PositiveInt = 1
    values: bool = False

    def get_padding_value(self, shape: Shape) -> float | None:
        return -math.inf if self.is_along_positions(shape) else None

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        dim = self.resolve_axis(x.shape)
        if self.top_k > x.shape[dim]:
            raise OptionError(f"top_k must not exceed the size {x.shape[dim]} of axis {dim}, got {self.top_k}", "top_k")
        indices = axes(x.shape)
        i = indices[dim]
        output_indices = replace_item(indices, dim, axis(1))
        remaining = detach(x[indices])
        outputs = []
        for _ in range(self.top_k):
            maxima = tape.tensor(output_indices, max_over([i], remaining))
            argmax = tape.tensor(output_indices, max_over([i], where(remaining == maxima[output_indices], i, -1)))
            outputs.append(maxima if self.values else argmax)
            remaining = tape.tensor(indices, where(i == argmax[output_indices], -math.inf, remaining))[indices]
        return tape.concat(outputs, dim)
