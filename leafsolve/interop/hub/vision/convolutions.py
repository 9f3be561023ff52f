"""The parts that convolutional architectures share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from leafsolve.base.arrays import Array
from leafsolve.interop.building import Config, NetBuilder, build_layer_config, compact_sizes
from leafsolve.interop.hub import blocks
from leafsolve.interop.hub.state_dict import StateDict

ACTIVATION_LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("ReLU", {}),
    "relu6": ("Clip", {"min": 0, "max": 6}),
    "gelu": ("GELU", {}),
    "gelu_tanh": ("GELU", {"approximate": True}),
    "silu": ("SiLU", {}),
    "sigmoid": ("Sigmoid", {}),
    "hardswish": ("HardSwish", {}),
    "hardsigmoid": ("HardSigmoid", {}),
}
ACTIVATIONS = blocks.ACTIVATIONS | {"relu6": "relu6", "hardswish": "hardswish"}  # by `hidden_act`


class ConvNorm(NamedTuple):
    """The module names of a convolution and its batch norm, with the options that their tensors do not show."""

    convolution: str
    norm: str
    stride: int = 1
    activation: str | None = "relu"
    dilation: int = 1


def create_transformers_unit(module: str, **options: Any) -> ConvNorm:
    return ConvNorm(f"{module}.convolution", f"{module}.normalization", **options)


class LayerList:
    """Accumulates the layers of the container that `builder` gets next, and consumes their tensors.

    Args:
        builder: The builder of the net.
        state_dict: The checkpoint.
        name: The name of the container.
        eps: The epsilon of its norms.
        has_same_padding: Whether convolutions are padded as in TensorFlow.
    """

    def __init__(
        self, builder: NetBuilder, state_dict: StateDict, name: str, eps: float = 1e-5, has_same_padding: bool = False
    ) -> None:
        self.configs: list[Config] = []
        self._builder = builder
        self._state_dict = state_dict
        self._name = name
        self._eps = eps
        self._has_same_padding = has_same_padding
        self._input_channel_count = self._channel_count = builder.get_shape(builder.last_output)[1]

    @property
    def keeps_channel_count(self) -> bool:
        return self._channel_count == self._input_channel_count

    def add_layer(self, layer_type: str, name: str, tensors: Mapping[str, Array] | None = None, **options: Any) -> None:
        self.configs.append(build_layer_config(layer_type, name, **options))
        self._builder.set_weights(f"{self._name}.{name}", **(tensors or {}))

    def add_activation(self, name: str, activation: str) -> None:
        layer_type, options = ACTIVATION_LAYERS[activation]
        self.add_layer(layer_type, name, **options)

    def add_layer_norm(self, name: str, module: str) -> None:
        self.add_layer("LayerNorm", name, self._state_dict.pop_module(module), over="channels", eps=self._eps)

    def add_convolution(self, name: str, module: str, **options: Any) -> None:
        """Add the convolution `module`, which may be a Linear module that maps the channels at each position."""
        tensors = self._state_dict.pop_module(module)
        if tensors["weight"].ndim == 2:
            tensors["weight"] = tensors["weight"][:, :, None, None]
        output_count, group_channel_count, *kernel_size = tensors["weight"].shape
        self.add_layer(
            "Convolution",
            name,
            tensors,
            num_output=output_count,
            kernel_size=compact_sizes(kernel_size),
            **options,
            group=self._channel_count // group_channel_count,
            bias="bias" in tensors,
        )
        self._channel_count = output_count

    def add_units(self, units: Sequence[ConvNorm], start: int = 1, prefix: str = "") -> None:
        """Add a padded Convolution, a BatchNorm and an activation for each of `units`, numbered from `start`."""
        for number, unit in enumerate(units, start):
            kernel_size = self._state_dict.get_shape(f"{unit.convolution}.weight")[2]
            pad = kernel_size // 2 * unit.dilation
            if self._has_same_padding and unit.stride > 1:
                self.add_layer("SamePad", f"{prefix}pad{number}", kernel_size=kernel_size, stride=unit.stride)
                pad = 0
            options = {"stride": unit.stride, "pad": pad, "dilation": unit.dilation}
            self.add_convolution(f"{prefix}conv{number}", unit.convolution, **options)
            self.add_layer("BatchNorm", f"{prefix}bn{number}", self._state_dict.pop_module(unit.norm), eps=self._eps)
            if unit.activation:
                self.add_activation(f"{prefix}{unit.activation}{number}", unit.activation)

    def add_to_net(self, is_residual: bool = False, **options: Any) -> None:
        self._builder.add_layer("Residual" if is_residual else "Sequential", self._name, layers=self.configs, **options)


def add_global_pooling(builder: NetBuilder, name: str = "features") -> None:
    builder.add_layer("Pooling", "pool", pool="average", global_pooling=True)
    builder.add_layer("Flatten", name)


def add_classifier(builder: NetBuilder, state_dict: StateDict, module: str) -> None:
    """Add the Linear layer `module`, if the checkpoint has it."""
    if state_dict.has_module(module):
        blocks.add_linear(builder, "classifier", state_dict.pop_module(module))
