"""Vision transformers (Dosovitskiy et al., 2021), and DINOv2 (Oquab et al., 2023)."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from leafsolve.interop.building import NetBuilder, reject_if
from leafsolve.interop.hub.blocks import (
    BERT_MODULES,
    BlockModules,
    BlockOptions,
    add_blocks,
    add_first_token_pooling,
    add_norm,
    add_position_embedding,
    read_block_options,
)
from leafsolve.interop.hub.declaration import Declaration
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.vision.convolutions import add_classifier
from leafsolve.interop.hub.vision.processors import read_image_processor

TIMM_NAME_PATTERN = re.compile(r"(?:vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)")
TIMM_HEAD_COUNTS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
TIMM_NORM_EPS = 1e-6
VIT_MODULES = BERT_MODULES._replace(
    in_proj=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    norm1="layernorm_before",
    norm2="layernorm_after",
)
DINOV2_MODULES = VIT_MODULES._replace(norm1="norm1", linear1="mlp.fc1", linear2="mlp.fc2", norm2="norm2")
TIMM_MODULES = BlockModules("blocks", ["attn.qkv"], "attn.proj", "norm1", "mlp.fc1", "mlp.fc2", "norm2")


class EmbeddingNames(NamedTuple):
    """A checkpoint's names for the module and the tensors that turn an image into a sequence."""

    projection: str
    class_token: str
    positions: str


TRANSFORMERS_EMBEDDINGS = EmbeddingNames(
    "embeddings.patch_embeddings.projection", "embeddings.cls_token", "embeddings.position_embeddings"
)
TIMM_EMBEDDINGS = EmbeddingNames("patch_embed.proj", "cls_token", "pos_embed")


def _add_patch_embedding(
    builder: NetBuilder, state_dict: StateDict, names: EmbeddingNames, interpolates: bool = False
) -> None:
    """Add the layers from an image to a sequence. If `interpolates`, the positions fit any image size."""
    tensors = state_dict.pop_module(names.projection)
    width, _, *patch_size = tensors["weight"].shape
    name = builder.add_layer(
        "Convolution", "patches", num_output=width, kernel_size=patch_size, stride=patch_size, bias="bias" in tensors
    )
    builder.set_weights(name, **tensors)
    class_token = state_dict.pop_tensor(names.class_token).ravel()
    positions = state_dict.pop_tensor(names.positions)[0]
    if interpolates:
        side = math.isqrt(len(positions) - 1)
        reject_if(side**2 != len(positions) - 1, "position embeddings for an image_size that is not square")
        name = builder.add_layer("GridEmbedding", "positions", size=side)
        builder.set_weights(name, weight=positions[1:].reshape(side, side, width))
        class_token += positions[0]
    # A fixed patch count rejects smaller images, which would otherwise take the table's first rows.
    patch_count = -1 if interpolates else math.prod(builder.get_shape(name)[2:])
    builder.add_layer("Reshape", "sequence", shape=[width, patch_count])
    name = builder.set_weights(builder.add_layer("ClassToken", "token"), weight=class_token)
    if not interpolates:
        reject_if(len(positions) != builder.get_shape(name)[2], "position embeddings for another image size")
        add_position_embedding(builder, positions)


def _add_scaled_blocks(
    builder: NetBuilder, state_dict: StateDict, modules: BlockModules, options: BlockOptions, scales: Sequence[str]
) -> None:
    """Add blocks with layer scale. `scales` names the tensor of each of a block's two branches."""
    add_blocks(builder, state_dict, modules, options, layer_scale=True)
    block_count = builder.layers[-1].get("repeat", 1)
    for index in range(block_count):
        block = f"blocks.{index}" if block_count > 1 else "blocks"
        for number, scale in enumerate(scales, 1):
            weight = state_dict.pop_tensor(f"{modules.prefix}.{index}.{scale}")
            builder.set_weights(f"{block}.scale{number}", weight=weight)


def _read_shared_keys(config: Settings) -> bool:
    """Account for the keys that ViT and DINOv2 share, and return `qkv_bias`."""
    config.match_tensor("hidden_size", TRANSFORMERS_EMBEDDINGS.class_token, 2)
    config.ignore("patch_size")  # the tensors have it
    return config.get("qkv_bias", True)


def _require_qkv_bias(state_dict: StateDict, qkv_bias: bool) -> None:
    has_bias = state_dict.has_tensor(f"{VIT_MODULES.prefix}.0.{VIT_MODULES.in_proj[0]}.bias")
    reject_if(has_bias != qkv_bias, "a qkv_bias that contradicts the tensors")


def declare_vit(repository: Repository) -> Declaration:
    config = repository.config
    options, qkv_bias = read_block_options(config), _read_shared_keys(config)
    config.match_tensor("intermediate_size", "encoder.layer.0.intermediate.dense.weight", 0)
    config.ignore("encoder_stride", "pooler_output_size", "pooler_act")  # of the pretraining head, and the pooler

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        _require_qkv_bias(state_dict, qkv_bias)
        state_dict.discard("pooler.dense", "embeddings.mask_token")
        _add_patch_embedding(builder, state_dict, TRANSFORMERS_EMBEDDINGS)
        add_blocks(builder, state_dict, VIT_MODULES, options)
        add_norm(builder, state_dict.pop_module("layernorm"), options.eps)
        add_first_token_pooling(builder, "features")
        add_classifier(builder, state_dict, "classifier")

    return Declaration(read_image_processor(repository, "ViT"), build_net, "vit")


def declare_dinov2(repository: Repository) -> Declaration:
    config = repository.config
    options, qkv_bias = read_block_options(config, eps=("layer_norm_eps", 1e-6)), _read_shared_keys(config)
    config.require("use_swiglu_ffn", False)
    config.ignore("mlp_ratio", "layerscale_value", "use_mask_token")  # the tensors have them
    config.ignore("apply_layernorm", "reshape_hidden_states")  # of the backbone class

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        _require_qkv_bias(state_dict, qkv_bias)
        state_dict.discard("embeddings.mask_token")
        _add_patch_embedding(builder, state_dict, TRANSFORMERS_EMBEDDINGS, interpolates=True)
        scales = ("layer_scale1.lambda1", "layer_scale2.lambda1")
        _add_scaled_blocks(builder, state_dict, DINOV2_MODULES, options, scales)
        add_norm(builder, state_dict.pop_module("layernorm"), options.eps)
        if not state_dict.has_module("classifier"):
            add_first_token_pooling(builder, "features")
            return
        add_first_token_pooling(builder, "summary")
        builder.add_layer("Slice", "patch_tokens", ["norm"], axis=2, start=1)
        builder.add_layer("Reduce", "patch_mean", operation="mean", axes=[2])
        builder.add_layer("Concat", "features", ["summary", "patch_mean"])
        add_classifier(builder, state_dict, "classifier")

    return Declaration(read_image_processor(repository, "Bit"), build_net, "dinov2")


def build_timm_vit(builder: NetBuilder, state_dict: StateDict, architecture: str) -> None:
    options = BlockOptions(None, "gelu", TIMM_HEAD_COUNTS[architecture.split("_")[1]], TIMM_NORM_EPS)
    is_dinov2 = architecture.endswith("dinov2")
    _add_patch_embedding(builder, state_dict, TIMM_EMBEDDINGS, interpolates=is_dinov2)
    if is_dinov2:
        _add_scaled_blocks(builder, state_dict, TIMM_MODULES, options, ("ls1.gamma", "ls2.gamma"))
    else:
        add_blocks(builder, state_dict, TIMM_MODULES, options)
    add_norm(builder, state_dict.pop_module("norm"), TIMM_NORM_EPS)
    add_first_token_pooling(builder, "features")
