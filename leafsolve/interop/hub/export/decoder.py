"""Reads the sizes, options and tensors of a decoder from its nodes, and requires all blocks to have the same."""

from typing import Any, NamedTuple

from leafsolve.interop.hub.export.matching import (
    BlockNodes,
    DecoderNodes,
    get_sublayers,
    reject_node,
    require_options,
    require_type,
)
from leafsolve.interop.hub.export.tensors import Module, WeightReader
from leafsolve.layers import GELU, Attention, LayerNorm, Linear, RMSNorm
from leafsolve.net.node import Node

UNIFORM_ATTENTION_OPTIONS = ("num_heads", "rotary", "rotary_base", "rotary_scaling", "qk_norm")
# These select the sublayers and their shapes, which are validated. Each architecture validates the windows.
DERIVED_ATTENTION_OPTIONS = ("num_kv_heads", "head_size", "bias", "qkv_bias", "eps", "sliding_window")


class Block(NamedTuple):
    nodes: BlockNodes
    modules: dict[str, Module]  # by the name of the sublayer in a Transformer
    sliding_window: int | None


class Decoder:
    """The decoder that `nodes` make up. Its options are those of the first block and of the final norm."""

    def __init__(self, nodes: DecoderNodes, reader: WeightReader) -> None:
        first_block = nodes.blocks[0]
        attention, norm, linear = first_block.attention.layer, nodes.norm.layer, first_block.linear1.layer
        assert isinstance(attention, Attention) and isinstance(norm, RMSNorm | LayerNorm) and isinstance(linear, Linear)
        self._reader = reader
        self.nodes = nodes
        self.attention = attention
        self.eps = norm.eps
        self.has_layer_norm = isinstance(norm, LayerNorm)
        self.vocabulary_size, self.width = table_shape = nodes.tokens.parameters["weight"].shape
        self.hidden_size = linear.num_output
        self.kv_head_count = attention.num_kv_heads or attention.num_heads
        self.head_size = attention.get_head_size(first_block.attention.output.shape)
        self.activation = _get_activation_name(first_block.activation)

        require_options(nodes.tokens, num_embeddings=self.vocabulary_size, num_output=self.width)
        self.tokens = reader.read_module(nodes.tokens, table_shape)
        self.positions: Module | None = None
        if nodes.positions:
            require_options(nodes.positions, "max_length")
            row_count = nodes.positions.parameters["weight"].shape[0]
            self.positions = reader.read_module(nodes.positions, (row_count, self.width))
        self.blocks = list(map(self._read_block, nodes.blocks))
        self.norm = self._read_norm(nodes.norm)
        self.head = reader.read_linear(nodes.head, table_shape)
        if "bias" in self.head:
            reject_node(nodes.head, "bias should be False, not True")
        self.is_tied = nodes.head.parameters["weight"].name == nodes.tokens.parameters["weight"].name

    def _read_norm(self, node: Node, head_size: int | None = None) -> Module:
        if self.has_layer_norm and not head_size:
            require_type(node, LayerNorm)
            require_options(node, "bias", eps=self.eps, over="channels")
        else:
            require_type(node, RMSNorm)
            require_options(node, eps=self.eps, head_size=head_size)
        return self._reader.read_module(node, (head_size or self.width,))

    def _read_block(self, nodes: BlockNodes) -> Block:
        if (activation := _get_activation_name(nodes.activation)) != self.activation:
            reject_node(nodes.activation, f"expected {self.activation} as in the first block, got {activation}")
        modules = self._read_attention(nodes.attention) | {
            "norm1": self._read_norm(nodes.norm1),
            "norm2": self._read_norm(nodes.norm2),
            "linear1": self._reader.read_linear(nodes.linear1, (self.hidden_size, self.width)),
            "linear2": self._reader.read_linear(nodes.linear2, (self.width, self.hidden_size)),
        }
        if nodes.gate:
            modules["gate"] = self._reader.read_linear(nodes.gate, (self.hidden_size, self.width))
        assert isinstance(nodes.attention.layer, Attention)
        return Block(nodes, modules, nodes.attention.layer.sliding_window)

    def _read_attention(self, node: Node) -> dict[str, Module]:
        options: dict[str, Any] = {name: getattr(self.attention, name) for name in UNIFORM_ATTENTION_OPTIONS}
        require_options(node, *DERIVED_ATTENTION_OPTIONS, causal=True, **options)
        query_size, key_size = (count * self.head_size for count in (self.attention.num_heads, self.kv_head_count))
        shapes = {
            "q_proj": (query_size, self.width),
            "k_proj": (key_size, self.width),
            "v_proj": (key_size, self.width),
            "out_proj": (self.width, query_size),
        }
        modules = {name: self._reader.read_projection(node, name, shape) for name, shape in shapes.items()}
        if self.attention.qk_norm:
            modules |= {
                name: self._read_norm(get_sublayers(node)[name], self.head_size) for name in ("q_norm", "k_norm")
            }
        return {f"self_attn.{name}": module for name, module in modules.items()}


def _get_activation_name(node: Node) -> str:
    """Return the name in transformers of a SiLU, GELU or ReLU."""
    require_options(node, "approximate")
    return "gelu_new" if isinstance(node.layer, GELU) and node.layer.approximate else type(node.layer).__name__.lower()
