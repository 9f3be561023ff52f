"""The context in which one Caffe layer is converted."""

from collections.abc import Callable, Sequence
from typing import Any

from leafsolve.interop.building import reject_if
from leafsolve.interop.caffe.builder import CaffeNetBuilder, ParameterSpec
from leafsolve.ops import Shape


class CaffeLayer:
    """A Caffe layer during its conversion.

    Args:
        builder: The net that the converted layers are added to.
        message: The layer's prototxt message.
        inputs: The inputs or layers that its bottoms resolve to.
    """

    def __init__(self, builder: CaffeNetBuilder, message: Any, inputs: list[str]) -> None:
        self.builder = builder
        self.message = message
        self.inputs = inputs
        self.name = message.name or message.type.lower()

    @property
    def input_shape(self) -> Shape:
        """The batch shape of the first bottom."""
        return self.builder.get_shape(self.inputs[0])

    def add_main(self, layer_type: str, *inputs: str, **options: Any) -> list[str]:
        """Add the layer that takes this one's name, by default on all its bottoms. Return its name in a list."""
        return [self.builder.add_layer(layer_type, self.name, inputs or self.inputs, allow_reserved=True, **options)]

    def add_auxiliary(self, layer_type: str, *inputs: str, **options: Any) -> str:
        """Add a layer named `<name>_<layer_type>`, and return that name."""
        return self.builder.add_layer(layer_type, f"{self.name}_{layer_type.lower()}", inputs, **options)

    def add_affine(self, x: str, scale: float, shift: float = 0) -> str:
        """Return the name of scale · x + shift, adding a layer unless that is `x`."""
        return x if (scale, shift) == (1, 0) else self.add_auxiliary("Power", x, scale=scale, shift=shift)

    def add_parameters(self, specs: Sequence[ParameterSpec], statistics_count: int = 0) -> None:
        """Give the last added layer this one's parameter settings and stored weights."""
        self.builder.add_parameters(self.message, specs, statistics_count)

    def resolve_axis(self, axis: int) -> int:
        """Return the non-negative form of an axis of the first bottom."""
        return axis % len(self.input_shape) if axis < 0 else axis

    def resolve_non_batch_axis(self, axis: int) -> int:
        axis = self.resolve_axis(axis)
        reject_if(axis == 0, "axis 0")
        return axis

    def require_channel_axis(self, axis: int) -> None:
        reject_if(self.resolve_axis(axis) != 1, f"axis {axis}")


Converter = Callable[[CaffeLayer], list[str]]  # returns the inputs or layers that the layer's tops resolve to
