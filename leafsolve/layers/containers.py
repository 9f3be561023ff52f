"""Layers that consist only of other layers."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from leafsolve.base.errors import OptionError
from leafsolve.config.types import PositiveInt
from leafsolve.layers.base import Layer
from leafsolve.layers.lora_options import Adaptable, ResolvedLora
from leafsolve.params.parameter import StorageType


class Container(Layer, abstract=True):
    """A layer with no ops or parameters other than those of its sublayers."""

    def get_initial_weights(self) -> Mapping[str, ArrayLike]:
        """Return the pretrained values that it provides, by parameter name relative to this layer."""
        return {}


class Sequential(Container):
    """Runs `layers` in order, `repeat` times with separate weights.

    Sublayers are named `outer.inner`, or with `repeat`, `outer.0.inner`, `outer.1.inner` and so on.
    """

    layers: list[Layer]
    repeat: PositiveInt = 1

    def validate_options(self) -> None:
        if not self.layers:
            raise OptionError("layers should not be empty", "layers")


class Residual(Sequential):
    """Adds its input, or the output of the `shortcut` layers on its input, to the output of `layers`."""

    shortcut: list[Layer] | None = None


class Net(Sequential, Adaptable):
    """A net nested in another. Its layers refer to each other by their original names, and to its input as `data`."""

    lora: ResolvedLora | None = None
    _evaluates_if_frozen = False

    def resolve_lora(self) -> ResolvedLora | None:
        return self.lora

    @property
    def evaluates_if_frozen(self) -> bool:
        """Whether it runs in evaluation mode in training passes too, if none of its weights is trained."""
        return self._evaluates_if_frozen


class Block(Container, abstract=True):
    """A container whose `emit` only calls the layers of `declare_sublayers`. It runs `repeat` times."""

    repeat: PositiveInt = 1


class NetReference(Container, Adaptable, abstract=True):
    """A container that resolves to a net defined in another file. Its frozen matrices are stored as `dtype`."""

    dtype: StorageType = "auto"

    def build_net(self) -> Net:
        """Return the net that this layer refers to."""
        raise NotImplementedError(f"{type(self).__name__} must define build_net()")

    def to_standalone(self) -> Layer:
        common_options = {name: getattr(self, name) for name in Layer.get_fields()}
        return self.build_net().model_copy(update=common_options | {"lora": self.resolve_lora()})
