"""ConvNeXt (Liu et al., 2022), of transformers and timm."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from leafsolve.interop.building import NetBuilder, compact_sizes
from leafsolve.interop.hub.blocks import add_norm
from leafsolve.interop.hub.declaration import Declaration
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.vision.convolutions import ACTIVATIONS, LayerList, add_classifier, add_global_pooling
from leafsolve.interop.hub.vision.processors import read_image_processor

TIMM_NAME_PATTERN = re.compile(r"convnext_(atto|femto|pico|nano|tiny|small|base|large|xlarge)")
NORM_EPS = 1e-6


class ConvNextModules(NamedTuple):
    """A checkpoint's module names. `{}` is the index of a stage, and the last five are within a block."""

    stem_convolution: str
    stem_norm: str
    downsampling: str
    blocks: str
    head_norm: str
    depthwise: str
    norm: str
    linear1: str
    linear2: str
    scale: str


TRANSFORMERS_MODULES = ConvNextModules(
    *("embeddings.patch_embeddings", "embeddings.layernorm"),
    *("encoder.stages.{}.downsampling_layer", "encoder.stages.{}.layers", "layernorm"),
    *("dwconv", "layernorm", "pwconv1", "pwconv2", "layer_scale_parameter"),
)
TIMM_MODULES = ConvNextModules(
    *("stem.0", "stem.1"),
    *("stages.{}.downsample", "stages.{}.blocks", "head.norm"),
    *("conv_dw", "norm", "mlp.fc1", "mlp.fc2", "gamma"),
)


def _add_convnext(
    builder: NetBuilder,
    state_dict: StateDict,
    modules: ConvNextModules,
    depths: Sequence[int],
    activation: str = "gelu",
    has_layer_scale: bool = True,
    head_eps: float = NORM_EPS,
) -> None:
    layers = LayerList(builder, state_dict, "stem", NORM_EPS)
    patch_size = compact_sizes(state_dict.get_shape(f"{modules.stem_convolution}.weight")[2:])
    layers.add_convolution("conv", modules.stem_convolution, stride=patch_size)
    layers.add_layer_norm("norm", modules.stem_norm)
    layers.add_to_net()
    for stage, depth in enumerate(depths):
        if stage > 0:
            layers = LayerList(builder, state_dict, f"downsample{stage + 1}", NORM_EPS)
            layers.add_layer_norm("norm", f"{modules.downsampling.format(stage)}.0")
            layers.add_convolution("conv", f"{modules.downsampling.format(stage)}.1", stride=2)
            layers.add_to_net()
        for block_index in range(depth):
            block = f"{modules.blocks.format(stage)}.{block_index}"
            layers = LayerList(builder, state_dict, f"stage{stage + 1}_{block_index}", NORM_EPS)
            layers.add_convolution("depthwise", f"{block}.{modules.depthwise}", pad=3)
            layers.add_layer_norm("norm", f"{block}.{modules.norm}")
            layers.add_convolution("expand", f"{block}.{modules.linear1}")
            layers.add_activation("activation", activation)
            layers.add_convolution("project", f"{block}.{modules.linear2}")
            if has_layer_scale:
                weight = state_dict.pop_tensor(f"{block}.{modules.scale}")
                layers.add_layer("Scale", "scale", {"weight": weight}, bias=False)
            layers.add_to_net(is_residual=True)
    add_global_pooling(builder, "pooled")
    add_norm(builder, state_dict.pop_module(modules.head_norm), head_eps, "features")


def build_timm_convnext(builder: NetBuilder, state_dict: StateDict, architecture: str) -> None:
    stages = state_dict.find_indices("stages.{}.blocks.0.conv_dw")
    depths = [len(state_dict.find_indices(f"stages.{stage}.blocks.{{}}.conv_dw")) for stage in stages]
    _add_convnext(builder, state_dict, TIMM_MODULES, depths)


def declare_convnext(repository: Repository) -> Declaration:
    config = repository.config
    config.ignore("hidden_sizes", "patch_size")  # the tensors have them
    depths = config.get("depths", [3, 3, 9, 3], list[PositiveInt])[: config.get("num_stages", 4, PositiveInt)]
    activation = config.choose("hidden_act", "gelu", ACTIVATIONS)
    has_layer_scale = config.get("layer_scale_init_value", 1e-6) > 0
    head_eps = config.get("layer_norm_eps", 1e-12, PositiveFloat)

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        _add_convnext(builder, state_dict, TRANSFORMERS_MODULES, depths, activation, has_layer_scale, head_eps)
        add_classifier(builder, state_dict, "classifier")

    return Declaration(read_image_processor(repository, "ConvNext"), build_net, "convnext")
