"""Layers that rearrange elements without changing their values."""

import math
from typing import Annotated

from leafsolve.base.errors import OptionError
from leafsolve.config.types import Padding, PositiveInt, Size, accept_single_item
from leafsolve.layers.base import Layer, PaddingError, Positionwise, Reach
from leafsolve.layers.convolution import expand_spatial_options
from leafsolve.layers.normalization import get_channel_count
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Shape, Tensor, Value, axes, minimum
from leafsolve.ops.tensor import get_channels_last_order


class AxisLayer(Layer, abstract=True):
    """A layer that operates along one `axis`."""

    axis: int = 1

    @property
    def reach(self) -> Reach:
        return "own" if self.axis == 1 else "all"

    def resolve_axis(self, shape: Shape) -> int:
        """Return `axis` as a non-negative axis of `shape`."""
        return resolve_non_batch_axis(self.axis, shape)

    def is_along_positions(self, shape: Shape) -> bool:
        """Return whether `axis` is the last of `shape`, which has the positions of a sequence."""
        return self.resolve_axis(shape) == len(shape) - 1


def resolve_non_batch_axis(axis: int, shape: Shape, option_name: str = "axis") -> int:
    """Return `axis` as a non-negative axis of `shape`, or raise `OptionError` if it is out of range or the batch."""
    if not 0 < abs(axis) < len(shape):
        raise OptionError(
            f"{option_name} must be from 1 to {len(shape) - 1}, got {axis}: axis 0 is the batch", option_name
        )
    return axis % len(shape)


class Concat(AxisLayer):
    """Concatenates two or more inputs along `axis`."""

    def get_padding_value(self, shape: Shape) -> float | None:
        return 0.0 if self.is_along_positions(shape) else None

    def emit(self, tape: Tape, a: Tensor, b: Tensor, *others: Tensor) -> Tensor:
        return tape.concat([a, b, *others], self.resolve_axis(a.shape))


class Slice(AxisLayer):
    """Selects indices `start` to `stop` − 1 of `axis`. Negative values count from the end."""

    start: int = 0
    stop: int | None = None

    def get_padding_value(self, shape: Shape) -> float | None:
        if not self.is_along_positions(shape):
            return None
        if self.start < 0:
            raise PaddingError.create(
                f"start {self.start} counts from the end of the padding",
                "use a recurrent layer with output: last, or a Pooling with global_pooling",
            )
        return 0.0 if self.start else None  # a sample may end before `start`

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        if not self.is_along_positions(shape):
            return None
        if self.stop is not None:
            length = length + self.stop if self.stop < 0 else minimum(length, self.stop)
        return length - self.start

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        dim = self.resolve_axis(x.shape)
        size = x.shape[dim]
        bounds = (self.start, size if self.stop is None else self.stop)
        start, stop = (bound + size if bound < 0 else bound for bound in bounds)
        if not 0 <= start < stop <= size:
            raise OptionError(
                f"start and stop must select a non-empty range of the {size} positions of axis {dim}, "
                f"got {bounds[0]} and {bounds[1]}"
            )
        return tape.slice(x, dim, start, stop)


class Crop(AxisLayer):
    """Crops its first input to the sizes of its second, from `axis` on, starting at `offset`."""

    axis: int = 2
    offset: Padding = 0

    def get_ranges(self, shape: Shape, reference_shape: Shape) -> list[tuple[int, int, int]]:
        """Return (axis, start, stop) for each cropped axis."""
        dims = range(self.resolve_axis(shape), len(shape))
        offsets = self.offset if isinstance(self.offset, tuple) else [self.offset] * len(dims)
        sizes = reference_shape[dims.start :]
        ranges = [(dim, start, start + size) for dim, start, size in zip(dims, offsets, sizes, strict=False)]
        has_equal_ranks = len(reference_shape) == len(shape) and len(offsets) == len(dims)
        if not has_equal_ranks or any(stop > shape[dim] for dim, _, stop in ranges):
            raise OptionError(
                f"its second input must fit into the first, with an offset for each axis from {dims.start} on: "
                f"got shapes {shape} and {reference_shape}, and offset {self.offset}"
            )
        return ranges

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        return length - (self.offset[-1] if isinstance(self.offset, tuple) else self.offset)

    def emit(self, tape: Tape, x: Tensor, reference: Tensor) -> Tensor:
        for dim, start, stop in self.get_ranges(x.shape, reference.shape):
            x = tape.slice(x, dim, start, stop)
        return x


class Pad(Layer):
    """Pads `before` and `after` each spatial axis with `value`, or with a mirror image if `reflect`."""

    before: Padding = 0
    after: Padding = 0
    value: float = 0.0
    reflect: bool = False

    def get_padding(self, shape: Shape) -> list[tuple[int, ...]]:
        """Return (size, before, after) for each spatial axis of `shape`."""
        padding = expand_spatial_options(shape, before=self.before, after=self.after)
        if self.reflect and self.value:
            raise OptionError(f"value does not apply with reflect, got {self.value}", "reflect")
        if self.reflect and any(max(before, after) >= size for size, before, after in padding):
            raise OptionError(f"with reflect, before and after must be less than the sizes {shape[2:]}", "reflect")
        return padding

    def get_padding_value(self, shape: Shape) -> float | None:
        if self.reflect:
            raise PaddingError.create("reflect would mirror the padding of its input", "remove reflect")
        return self.value

    def get_output_length(self, length: Expr, shape: Shape) -> Value | None:
        _, before, after = self.get_padding(shape)[-1]
        return length + before + after

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        padding = self.get_padding(x.shape)
        if self.reflect:
            for dim, (_, before, after) in enumerate(padding, 2):
                prefix = [tape.slice(x, dim, before, 0, -1)] if before else []
                suffix = [tape.slice(x, dim, -2, -2 - after, -1)] if after else []
                x = tape.concat([*prefix, x, *suffix], dim)
            return x
        n, c, *spatial = indices = axes((*x.shape[:2], *map(sum, padding)))
        source = [index - before for index, (_, before, _) in zip(spatial, padding, strict=True)]
        return tape.tensor(indices, x.at(n, c, *source, fill=self.value), order=x.order)


class SamePad(Layer):
    """Pads with zeros as TensorFlow's SAME does, for a window of `kernel_size` and `stride` in the next layer.

    That then gives ⌈size / `stride`⌉ positions. If the padding is odd, the end of the axis gets the larger part.
    """

    kernel_size: Size
    stride: Size = 1

    def get_padding_value(self, shape: Shape) -> float | None:
        raise PaddingError.create("its padding would depend on the padded length of its input", "use Pad")

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        geometry = expand_spatial_options(x.shape, kernel_size=self.kernel_size, stride=self.stride)
        totals = [max(kernel_size - (size % stride or stride), 0) for size, kernel_size, stride in geometry]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
        return Pad(before=before, after=after).emit(tape, x)


class ChannelShuffle(Positionwise):
    """Interleaves the channels of `group` groups, as in ShuffleNet (Zhang et al., 2018)."""

    group: PositiveInt

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        if get_channel_count(x.shape) % self.group:
            raise OptionError(f"group must divide the {x.shape[1]} channels, got {self.group}", "group")
        group_size = x.shape[1] // self.group
        n, g, c, *spatial = axes((x.shape[0], self.group, group_size, *x.shape[2:]))
        return tape.rearrange(x, [n, c * self.group + g, *spatial], [n, g * group_size + c, *spatial], order=x.order)


class Reshape(Layer):
    """Reshapes each sample, in channel-first order, to `shape`, which omits the batch axis. One size may be −1."""

    shape: Annotated[list[int], accept_single_item({"type": "integer"})]

    def validate_options(self) -> None:
        if [size for size in self.shape if size < 1] not in ([], [-1]):
            raise OptionError(f"shape must have positive sizes and at most one -1, got {self.shape}", "shape")

    def get_output_shape(self, input_shape: Shape) -> Shape:
        """Return the output shape, including the batch axis, with −1 resolved."""
        element_count = math.prod(input_shape[1:])
        sample_shape = tuple(element_count // abs(math.prod(self.shape)) if size < 0 else size for size in self.shape)
        if math.prod(sample_shape) != element_count:
            raise OptionError(f"shape {self.shape} cannot hold the {element_count} values of a sample", "shape")
        return (input_shape[0], *sample_shape)

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        shape = self.get_output_shape(x.shape)
        return tape.reshape(x, shape, order=get_channels_last_order(len(shape)))


class Permute(Layer):
    """Transposes the axes to `order`, which starts with 0, the batch axis."""

    order: list[int]

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        rank = len(x.shape)
        if self.order[:1] != [0] or sorted(self.order) != list(range(rank)):
            raise OptionError(
                f"order must start with 0, and list each axis up to {rank - 1} once, got {self.order}", "order"
            )
        return tape.array(x).transpose(self.order).copy(order=get_channels_last_order(rank)).to_tensor()


class Flatten(Layer):
    """Flattens each sample to a vector, in channel-first order."""

    def emit(self, tape: Tape, x: Tensor) -> Tensor:
        return tape.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
