"""A node: one use of a layer in a net."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from leafsolve.base.errors import ConfigKey, OptionError, wrap_plugin_errors
from leafsolve.config.options import remove_keys
from leafsolve.layers.base import Layer, Padded
from leafsolve.layers.containers import Container
from leafsolve.layers.lora_options import Adaptable, ResolvedLora
from leafsolve.ops import Tensor
from leafsolve.params import Parameter

ConfigPath = tuple[ConfigKey, ...]


class NamedTensor(NamedTuple):
    """An input of the net, or an output of a layer."""

    name: str
    tensor: Tensor


@contextmanager
def locate_errors(layer_name: str, config_path: ConfigPath, inputs: Sequence[NamedTensor] = ()) -> Iterator[None]:
    """Attribute the option errors of a block to a layer, and list its `inputs`. A sublayer's errors pass unchanged."""
    subject = f"layer {layer_name}"
    try:
        yield
    except OptionError as error:
        if not error.subject.startswith(f"{subject}."):
            error.path = (*config_path, *error.path)
            error.subject = error.subject or subject
            if inputs:
                error.message += f"; it receives {' and '.join(f'{x.tensor.shape} from {x.name}' for x in inputs)}"
        raise


@dataclass(eq=False)
class Node:
    """A layer with its resolved name, inputs, parameters and outputs."""

    name: str
    declared_layer: Layer  # as the config or the parent layer declares it
    source_layer: Layer  # the same, after the `sublayers` overrides of its ancestors
    config_path: ConfigPath
    parent: Node | None = field(repr=False)
    owner: str  # the name of the node whose parameters it uses: its own, unless it shares
    namespace: str  # the prefix of the names in the innermost nested Net
    inputs: list[NamedTensor] = field(default_factory=list)
    lengths: NamedTensor | None = None  # the sequence lengths of its last input, if it uses them
    parameters: dict[str, Parameter] = field(default_factory=dict)  # by relative name, its descendants' included
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by name suffix: "", then ".key" for each other one
    children: list[Node] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.layer = copy.copy(self.source_layer)  # `weights` and `emit` may keep per-node state on the layer
        self.ancestors: list[Node] = [self.parent, *self.parent.ancestors] if self.parent else []  # innermost first

    @property
    def output(self) -> Tensor:
        return self.outputs[""]

    @property
    def named_outputs(self) -> dict[str, Tensor]:
        return {self.name + suffix: tensor for suffix, tensor in self.outputs.items()}

    @property
    def input_tensors(self) -> list[Tensor]:
        return [source.tensor for source in self.inputs]

    @property
    def is_internal(self) -> bool:
        """Whether it is called by a layer that has ops of its own, and is thus an implementation detail of that."""
        return not all(isinstance(ancestor.layer, Container) for ancestor in self.ancestors)

    @property
    def masks_padding(self) -> bool:
        """The option `mask_padding` of the innermost layer that sets it."""
        options = (node.layer.mask_padding for node in (self, *self.ancestors))
        return next((option for option in options if option is not None), True)

    @cached_property
    def lora(self) -> ResolvedLora | None:
        """The option `lora` of its layer, with the exact name of each target."""
        if not (isinstance(self.layer, Adaptable) and self.layer.lora):
            return None
        with locate_errors(self.name, self.config_path):
            return self.layer.resolve_lora()

    @property
    def op_label(self) -> str:
        """The label of its ops: its name, or for an internal node that of the enclosing graph-level node."""
        return self.parent.op_label if self.parent and self.is_internal else self.name

    def get_relative_name(self, full_name: str) -> str:
        """Return the name of a descendant, or of a parameter, without this node's prefix."""
        return full_name.removeprefix(f"{self.name}.")

    def walk_descendants(self) -> Iterator[Node]:
        """Yield the nodes of its sublayers at any depth, parents first."""
        for child in self.children:
            yield child
            yield from child.walk_descendants()

    def copy_isolated_layer(self) -> Layer:
        """Return a copy of its layer that refers to no other layer or array, for testing it alone."""
        layer = self.source_layer.copy_unbound({})
        layer.inputs = None
        layer.share = None
        layer.params = {key: options for key, options in layer.params.items() if not options.share}
        if isinstance(layer, Padded):
            layer.lengths = None
        return layer

    @contextmanager
    def error_context(self) -> Iterator[None]:
        """Attribute the errors of a block to this node, and list the shapes of its inputs."""
        with (
            locate_errors(self.name, self.config_path, self.inputs),
            wrap_plugin_errors(f"layer {self.name}", type(self.layer)),
        ):
            yield


def get_specific_options(layer: Layer) -> object:
    """Return the config of `layer` without the options that all layers have."""
    return remove_keys(layer.to_config(), Layer.get_fields())
