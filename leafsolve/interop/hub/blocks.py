"""The parts that transformer architectures share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from leafsolve.base.arrays import Array
from leafsolve.base.stored_arrays import are_equal
from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.state_dict import StateDict

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
    "relu": "relu",
    "silu": "silu",
}


class BlockModules(NamedTuple):
    """A checkpoint's names for the modules of a transformer block, each under `<prefix>.<block index>`."""

    prefix: str
    in_proj: Sequence[str]  # the query, key and value projections, or one that is fused
    out_proj: str
    norm1: str
    linear1: str
    linear2: str
    norm2: str
    is_transposed: bool = False  # whether matrices are stored as (inputs, outputs)


BERT_MODULES = BlockModules(
    prefix="encoder.layer",
    in_proj=("attention.self.query", "attention.self.key", "attention.self.value"),
    out_proj="attention.output.dense",
    norm1="attention.output.LayerNorm",
    linear1="intermediate.dense",
    linear2="output.dense",
    norm2="output.LayerNorm",
)


class BlockOptions(NamedTuple):
    block_count: int | None  # None for as many as the checkpoint has
    activation: str
    num_heads: int
    eps: float
    norm_first: bool = True
    causal: bool = False


def read_block_options(
    config: Settings,
    count: str = "num_hidden_layers",
    heads: str = "num_attention_heads",
    activation: tuple[str, str] = ("hidden_act", "gelu"),
    eps: tuple[str, float] = ("layer_norm_eps", 1e-12),
    norm_first: bool = True,
) -> BlockOptions:
    """Read the options of a model's blocks. Each argument is a key, or a key and its default."""
    return BlockOptions(
        block_count=config.get(count, None, PositiveInt),
        activation=config.choose(*activation, ACTIVATIONS),
        num_heads=config.get(heads, 12, PositiveInt),
        eps=config.get(*eps, PositiveFloat),
        norm_first=norm_first,
    )


def add_blocks(
    builder: NetBuilder, state_dict: StateDict, modules: BlockModules, options: BlockOptions, **layer_options: Any
) -> None:
    """Add all blocks as one Transformer layer. It has no dropout, so that a frozen net's output can be cached."""

    def pop_module(block_index: int, module: str) -> dict[str, Array]:
        tensors = state_dict.pop_module(f"{modules.prefix}.{block_index}.{module}")
        weight = tensors["weight"].T if modules.is_transposed else tensors["weight"]
        return {"weight": weight, "bias": tensors.get("bias", np.zeros(len(weight)))}

    block_count = options.block_count or len(state_dict.find_indices(f"{modules.prefix}.{{}}.{modules.linear1}"))
    for block_index in range(max(block_count, 1)):  # without any block, the first lookup names the missing tensor
        block = f"blocks.{block_index}" if block_count > 1 else "blocks"
        projections = [pop_module(block_index, module) for module in modules.in_proj]
        builder.set_weights(
            f"{block}.self_attn",
            in_proj_weight=state_dict.concatenate_matrices([projection["weight"] for projection in projections]),
            in_proj_bias=np.concatenate([projection["bias"] for projection in projections]),
        )
        builder.set_weights(f"{block}.self_attn.out_proj", **pop_module(block_index, modules.out_proj))
        for name in ("norm1", "linear1", "linear2", "norm2"):
            builder.set_weights(f"{block}.{name}", **pop_module(block_index, getattr(modules, name)))
    hidden_size = len(builder.weights[f"{block}.linear1.bias"])
    layer_options = options._asdict() | layer_options
    del layer_options["block_count"]
    builder.add_layer("Transformer", "blocks", repeat=block_count, hidden=hidden_size, **layer_options)


def add_norm(builder: NetBuilder, tensors: Mapping[str, Array], eps: float, name: str = "norm") -> None:
    name = builder.add_layer("LayerNorm", name, over="channels", eps=eps)
    builder.set_weights(name, **tensors)


def add_linear(builder: NetBuilder, name: str, tensors: Mapping[str, Array], **options: Any) -> None:
    name = builder.add_layer("Linear", name, num_output=len(tensors["weight"]), bias="bias" in tensors, **options)
    builder.set_weights(name, **tensors)


def add_position_embedding(builder: NetBuilder, table: Array) -> None:
    name = builder.add_layer("PositionEmbedding", "positions", max_length=len(table))
    builder.set_weights(name, weight=table)


def add_token_embedding(builder: NetBuilder, table: Array) -> None:
    name = builder.add_layer("Embedding", "tokens", num_embeddings=len(table), num_output=table.shape[1])
    builder.set_weights(name, weight=table)


def add_language_head(builder: NetBuilder, state_dict: StateDict, token_table: Array, is_tied: bool) -> None:
    """Add the layer that gives the logits. It shares `token_table` if `is_tied`, unless `lm_head` differs from it."""
    has_head = state_dict.has_module("lm_head") or not is_tied
    weight = state_dict.pop_matrix("lm_head.weight") if has_head else token_table
    if is_tied and (not has_head or (weight.shape == token_table.shape and are_equal(weight, token_table))):
        builder.add_layer("Linear", "scores", num_output=len(weight), flatten=False, bias=False, share="tokens")
    else:
        add_linear(builder, "scores", {"weight": weight}, flatten=False)


def add_first_token_pooling(builder: NetBuilder, name: str) -> None:
    builder.add_layer("Slice", "first", axis=2, stop=1)
    builder.add_layer("Flatten", name)
