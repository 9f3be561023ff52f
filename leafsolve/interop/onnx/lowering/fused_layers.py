"""The layers for which ONNX has an operator that runs faster than their ops."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leafsolve.interop.onnx.lowering.tensors import StoredTensor, TensorTable
from leafsolve.layers import GRU, LSTM, RNN, Layer, LayerNorm, Resize, Upsample
from leafsolve.layers.recurrent import Recurrent
from leafsolve.net.node import Node
from leafsolve.ops import DType, Tensor

# By gate count: the ONNX operator, and the index in PyTorch's order of each of its gates.
RECURRENT_OPERATORS = {1: ("RNN", [0]), 3: ("GRU", [1, 0, 2]), 4: ("LSTM", [0, 3, 1, 2])}
RECURRENT_OPTIONS = ("num_output", "bidirectional", "bias", "lengths")


def _lower_layer_norm(tensors: TensorTable, node: Node) -> StoredTensor:
    graph, layer, (x,) = tensors.graph, node.layer, node.input_tensors
    assert isinstance(layer, LayerNorm)
    normalized_dims = [1] if layer.over == "channels" else range(1, len(x.shape))
    order = [*(dim for dim in range(len(x.shape)) if dim not in normalized_dims), *normalized_dims]
    affine = [tensors.get_value(node.parameters[key].data) for key in ("weight", "bias") if key in node.parameters]
    if not affine:
        shape = graph.add_integers(*(x.shape[dim] for dim in normalized_dims))
        affine = [graph.add_node("Expand", graph.add_constant(1), shape)]
    value = tensors.get_value(x, order)
    name = graph.add_node("LayerNormalization", value, *affine, axis=-len(normalized_dims), epsilon=layer.eps)
    return StoredTensor(name, order)


def _lower_recurrent(tensors: TensorTable, node: Node) -> StoredTensor:
    graph, layer, (x,) = tensors.graph, node.layer, node.input_tensors
    assert isinstance(layer, Recurrent)
    operator, gate_order = RECURRENT_OPERATORS[layer.gate_count]
    row_order = np.arange(layer.gate_count * layer.num_output).reshape(layer.gate_count, -1)[gate_order].ravel()

    def add_stacked_weights(*names: str) -> str:
        """Add a constant that has the concatenation of the parameters `names` for each direction."""
        return graph.add_constant(
            [
                np.concatenate([tensors.weights[node.parameters[name + suffix].data][row_order] for name in names])
                for suffix in layer.direction_suffixes
            ]
        )

    states = graph.add_node(
        operator,
        tensors.get_value(x, [2, 0, 1]),
        add_stacked_weights("weight_ih"),
        add_stacked_weights("weight_hh"),
        add_stacked_weights("bias_ih", "bias_hh") if layer.bias else "",
        graph.add_cast(graph.add_reshape(tensors.get_value(node.lengths.tensor), -1), np.int32) if node.lengths else "",
        hidden_size=layer.num_output,
        direction="bidirectional" if layer.bidirectional else "forward",
        linear_before_reset=1 if operator == "GRU" else None,
    )
    if layer.output == "sequence":
        return StoredTensor(graph.add_reshape(graph.add_transpose(states, [0, 2, 1, 3]), 0, 0, -1), [2, 0, 1])
    return StoredTensor(graph.add_reshape(graph.add_transpose(graph.add_extra_output(), [1, 0, 2]), 0, -1), [0, 1])


def _lower_resize(tensors: TensorTable, node: Node) -> StoredTensor:
    graph, layer, shape = tensors.graph, node.layer, node.output.shape
    mode, coordinates = (layer.mode, layer.coordinates) if isinstance(layer, Resize) else ("nearest", "asymmetric")
    name = graph.add_node(
        "Resize",
        *(tensors.get_value(node.input_tensors[0]), "", "", graph.add_integers(*shape)),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode="floor" if coordinates == "asymmetric" else "round_prefer_ceil",
    )
    return StoredTensor(name, range(len(shape)))


class FusedLayer(NamedTuple):
    """A function that lowers a layer, the `options` that it implements, and those of which it implements `choices`."""

    lower_node: Callable[[TensorTable, Node], StoredTensor]
    options: Collection[str]
    choices: Mapping[str, Collection[str]]


RESIZE_CHOICES = {"mode": ("linear", "nearest"), "coordinates": ("half_pixel", "align_corners", "asymmetric")}
FUSED_LAYERS: Mapping[type[Layer], FusedLayer] = {  # by exact type
    LayerNorm: FusedLayer(_lower_layer_norm, ("eps", "affine", "bias"), {"over": ("sample", "channels")}),
    Resize: FusedLayer(_lower_resize, ("size", "scale"), RESIZE_CHOICES),
    Upsample: FusedLayer(_lower_resize, ("scale",), {}),
    **dict.fromkeys(
        (RNN, GRU, LSTM), FusedLayer(_lower_recurrent, RECURRENT_OPTIONS, {"output": ("sequence", "last")})
    ),
}


def is_fusable(node: Node) -> bool:
    """Return whether an entry of `FUSED_LAYERS` implements all of `node`.

    It does not for a subclass, another option or choice, another input, or weights that a parent layer provides.
    """
    layer, entry = node.layer, FUSED_LAYERS.get(type(node.layer))
    if not entry or node.children or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    if any(tensor.dtype is not DType.FLOAT32 for tensor in (*node.input_tensors, node.output)):
        return False
    for name, field in layer.get_fields().items():
        is_implemented = name in Layer.get_fields() or name in entry.options
        if not (is_implemented or getattr(layer, name) in entry.choices.get(name, [field.default])):
            return False
    shapes = {key: tuple(param.shape) for key, param in layer.weights(node.input_tensors[0].shape).items()}
    return shapes == {key: parameter.data.shape for key, parameter in node.parameters.items()}


@dataclass(frozen=True, eq=False)
class FusedOp:
    """Replaces the ops of the fusable `node`."""

    node: Node

    @cached_property
    def inputs(self) -> list[Tensor]:
        return [source.tensor for source in (*self.node.inputs, self.node.lengths) if source]

    @cached_property
    def outputs(self) -> list[Tensor]:
        return [self.node.output]

    def lower_layer(self, tensors: TensorTable) -> None:
        lower_node = FUSED_LAYERS[type(self.node.layer)].lower_node
        tensors.set_stored(self.node.output, lower_node(tensors, self.node))
