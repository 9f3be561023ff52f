"""Finds the parts of a decoder in a net, by following its data flow back from the logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from leafsolve.base.errors import InputError, is_built_in
from leafsolve.config.options import to_plain_data
from leafsolve.layers import (
    GELU,
    Add,
    Attention,
    Embedding,
    Layer,
    LayerNorm,
    Linear,
    Multiply,
    PositionEmbedding,
    ReLU,
    RMSNorm,
    SiLU,
)
from leafsolve.layers.containers import Container
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node
from leafsolve.ops import Tensor

NORM_TYPES = (RMSNorm, LayerNorm)
NO_EFFECT_OPTIONS = (*Layer.get_fields(), "dropout", "lengths")  # on the logits of an unpadded text


class BlockNodes(NamedTuple):
    norm1: Node
    attention: Node
    norm2: Node
    gate: Node | None
    activation: Node
    linear1: Node
    linear2: Node


class DecoderNodes(NamedTuple):
    tokens: Node
    positions: Node | None
    blocks: list[BlockNodes]
    norm: Node
    head: Node


def reject_node(node: Node, reason: str) -> NoReturn:
    raise InputError(f"cannot export layer {node.name} as a part of Llama, Mistral, Qwen or GPT-2: {reason}")


def require_type(node: Node, *layer_types: type[Layer]) -> None:
    if not (isinstance(node.layer, layer_types) and is_built_in(type(node.layer))):
        expected = " or ".join(layer_type.__name__ for layer_type in layer_types)
        reject_node(node, f"expected {expected}, got {type(node.source_layer).__name__}")


def require_options(node: Node, *applied_names: str, **expected_values: Any) -> None:
    """Reject `node` unless each option is in `applied_names`, or has its value in `expected_values` or its default."""
    for name, field in node.layer.get_fields().items():
        if name not in (*NO_EFFECT_OPTIONS, *applied_names):
            value, expected = to_plain_data([getattr(node.layer, name), expected_values.get(name, field.default)])
            if value != expected:
                reject_node(node, f"{name} should be {expected}, not {value}")


def get_sublayers(node: Node) -> Mapping[str, Node]:
    return {node.get_relative_name(child.name): child for child in node.children}


class _Matcher:
    def __init__(self, graph: NetGraph) -> None:
        nodes = [node for node in graph.all_nodes.values() if not node.is_internal]
        self._producers: dict[Tensor, Node] = {}
        for node in sorted(nodes, key=lambda node: (isinstance(node.layer, Container), -len(node.ancestors))):
            for tensor in node.outputs.values():
                if tensor not in node.input_tensors:  # as that of Dropout is
                    self._producers.setdefault(tensor, node)

    def is_produced_by(self, tensor: Tensor, layer_type: type[Layer]) -> bool:
        return tensor in self._producers and isinstance(self._producers[tensor].layer, layer_type)

    def get_producer(self, tensor: Tensor, *layer_types: type[Layer], input_count: int = 1) -> Node:
        """Return the node that computes `tensor`, which must have one of `layer_types`."""
        if tensor not in self._producers:
            raise InputError(f"cannot export a net that has its input where a decoder has a {layer_types[0].__name__}")
        node = self._producers[tensor]
        require_type(node, *layer_types)
        if len(node.inputs) != input_count:
            reject_node(node, f"expected {input_count} inputs, got {len(node.inputs)}")
        return node

    def get_source(self, node: Node, *layer_types: type[Layer]) -> Node:
        return self.get_producer(node.input_tensors[0], *layer_types)

    def match_decoder(self, logits: Tensor) -> DecoderNodes:
        head = self.get_producer(logits, Linear)
        norm = self.get_source(head, *NORM_TYPES)
        blocks = [self._match_block(norm.input_tensors[0])]
        while self.is_produced_by(x := blocks[-1].norm1.input_tensors[0], Add):
            blocks.append(self._match_block(x))
        positions = self.get_producer(x, PositionEmbedding) if self.is_produced_by(x, PositionEmbedding) else None
        tokens = self.get_source(positions, Embedding) if positions else self.get_producer(x, Embedding)
        if tokens.input_tensors[0] in self._producers:
            reject_node(self._producers[tokens.input_tensors[0]], "expected the Embedding to be the first layer")
        return DecoderNodes(tokens, positions, blocks[::-1], norm, head)

    def _match_block(self, output: Tensor) -> BlockNodes:
        residual, branch = self._split_operands(output, Add)
        linear2, gate = self.get_producer(branch, Linear), None
        if self.is_produced_by(linear2.input_tensors[0], Multiply):
            activated, multiplier = self._split_operands(linear2.input_tensors[0], Multiply)
            activation = self.get_producer(activated, SiLU, GELU, ReLU)
            gate, linear1 = self.get_source(activation, Linear), self.get_producer(multiplier, Linear)
            self._require_input(gate, linear1.input_tensors[0])
        else:
            activation = self.get_source(linear2, SiLU, GELU, ReLU)
            linear1 = self.get_source(activation, Linear)
        norm2 = self.get_source(linear1, *NORM_TYPES)
        self._require_input(norm2, residual)
        block_input, branch = self._split_operands(residual, Add)
        attention = self.get_producer(branch, Attention)
        norm1 = self.get_source(attention, *NORM_TYPES)
        self._require_input(norm1, block_input)
        return BlockNodes(norm1, attention, norm2, gate, activation, linear1, linear2)

    def _split_operands(self, result: Tensor, layer_type: type[Layer]) -> list[Tensor]:
        node = self.get_producer(result, layer_type, input_count=2)
        require_options(node)
        return node.input_tensors

    def _require_input(self, node: Node, expected: Tensor) -> None:
        if node.input_tensors[0] is not expected:
            reject_node(node, f"its input, {node.inputs[0].name}, is not the one that it has in a pre-norm Transformer")


def match_decoder(graph: NetGraph) -> DecoderNodes:
    """Return the nodes that compute the output of `graph`, or raise `InputError` naming one that does not fit."""
    return _Matcher(graph).match_decoder(graph.topology.output.tensor)
