"""Nets of inverted residual blocks: MobileNetV2 of transformers, and timm's MobileNetV2, V3 and EfficientNet."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import PositiveFloat, PositiveInt

from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub.declaration import Declaration
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.vision.convolutions import (
    ACTIVATIONS,
    ConvNorm,
    LayerList,
    add_classifier,
    add_global_pooling,
    create_transformers_unit,
)
from leafsolve.interop.hub.vision.processors import read_image_processor

TIMM_NAME_PATTERN = re.compile(r"(tf_)?(efficientnet_b[0-8]|mobilenetv3_(small|large)_\d+d?)|mobilenetv2_\d+d?")
MOBILENET_V2_STRIDES = (2, 1, 2, 1, 1, 2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1)  # of the blocks after the stem
TENSORFLOW_NORM_EPS = 1e-3


class Excitation(NamedTuple):
    module: str
    activation: str
    gate: str


class Family(NamedTuple):
    """What timm's tensors do not show of an architecture."""

    strides: Sequence[int]  # of each stage
    activation: str
    relu_stage_count: int = 0  # the first stages use ReLU instead of `activation`
    excitation: tuple[str, str] = ("relu", "hardsigmoid")  # the activation and the gate of squeeze-and-excitation


TIMM_FAMILIES = {
    "mobilenetv2": Family((1, 2, 2, 2, 1, 2, 1), "relu6"),
    "mobilenetv3_small": Family((2, 2, 2, 1, 2), "hardswish", relu_stage_count=2),
    "mobilenetv3_large": Family((1, 2, 2, 2, 1, 2), "hardswish", relu_stage_count=3),
    "efficientnet": Family((1, 2, 2, 2, 1, 2, 1), "silu", excitation=("silu", "sigmoid")),
}


def _add_sequence(layers: LayerList, units: Sequence[ConvNorm]) -> None:
    layers.add_units(units)
    layers.add_to_net()


def _add_inverted_residual(layers: LayerList, units: Sequence[ConvNorm], excitation: Excitation | None = None) -> None:
    """Add a block whose last unit is the linear projection. It is residual if it keeps the shape of its input."""
    layers.add_units(units[:-1])
    if excitation:
        _add_excitation(layers, *excitation)
    layers.add_units([units[-1]._replace(activation=None)], start=len(units))
    layers.add_to_net(is_residual=layers.keeps_channel_count and all(unit.stride == 1 for unit in units))


def _add_excitation(layers: LayerList, module: str, activation: str, gate: str) -> None:
    """Add squeeze-and-excitation (Hu et al., 2018), which scales each channel by a function of all their means."""
    input_name = layers.configs[-1]["name"]
    layers.add_layer("Pooling", "se_pool", pool="average", global_pooling=True)
    layers.add_convolution("se_reduce", f"{module}.conv_reduce")
    layers.add_activation("se_activation", activation)
    layers.add_convolution("se_expand", f"{module}.conv_expand")
    layers.add_activation("se_gate", gate)
    layers.add_layer("Multiply", "se_multiply", inputs=[input_name, "se_gate"])


def _list_timm_units(state_dict: StateDict, block: str, stride: int, activation: str) -> list[ConvNorm]:
    names = ("conv_pw", "conv_dw", "conv_pwl") if state_dict.has_module(f"{block}.conv_pwl") else ("conv_dw", "conv_pw")
    return [
        ConvNorm(f"{block}.{name}", f"{block}.bn{number}", stride if name == "conv_dw" else 1, activation)
        for number, name in enumerate(names, 1)
    ]


def build_timm_mobilenet(builder: NetBuilder, state_dict: StateDict, architecture: str) -> None:
    family = next(family for name, family in TIMM_FAMILIES.items() if name in architecture)
    create_layers = partial(LayerList, builder, state_dict)
    if architecture.startswith("tf_"):
        create_layers = partial(create_layers, eps=TENSORFLOW_NORM_EPS, has_same_padding=True)

    _add_sequence(create_layers("stem"), [ConvNorm("conv_stem", "bn1", 2, family.activation)])
    for stage, stride in enumerate(family.strides):
        activation = "relu" if stage < family.relu_stage_count else family.activation
        for block_index in state_dict.find_indices(f"blocks.{stage}.{{}}.conv_dw"):
            block = f"blocks.{stage}.{block_index}"
            units = _list_timm_units(state_dict, block, 1 if block_index else stride, activation)
            excitation = Excitation(f"{block}.se", *family.excitation)
            has_excitation = state_dict.has_module(f"{block}.se.conv_reduce")
            layers = create_layers(f"stage{stage + 1}_{block_index}")
            _add_inverted_residual(layers, units, excitation if has_excitation else None)

    if "mobilenetv3" not in architecture:
        _add_sequence(create_layers("head"), [ConvNorm("conv_head", "bn2", activation=family.activation)])
        add_global_pooling(builder)
        return
    block = f"blocks.{len(family.strides)}.0"
    layers = create_layers("head")
    layers.add_units([ConvNorm(f"{block}.conv", f"{block}.bn1", activation=family.activation)])
    layers.add_layer("Pooling", "pool", pool="average", global_pooling=True)
    layers.add_convolution("conv2", "conv_head")
    layers.add_activation(f"{family.activation}2", family.activation)
    layers.add_to_net()
    builder.add_layer("Flatten", "features")


def _iterate_strides(output_stride: int) -> Iterator[tuple[int, int]]:
    """Yield the stride and the dilation of each MobileNetV2 block. From `output_stride` on, strides become dilation."""
    total_stride, dilation = 2, 1
    for stride in MOBILENET_V2_STRIDES:
        if total_stride == output_stride:
            yield 1, dilation
            dilation *= stride
        else:
            yield stride, 1
            total_stride *= stride


def declare_mobilenet_v2(repository: Repository) -> Declaration:
    config = repository.config
    config.ignore("depth_multiplier", "depth_divisible_by", "min_depth", "expand_ratio", "finegrained_output")  # widths
    config.ignore("semantic_loss_ignore_index")  # of the segmentation head
    create_unit = partial(create_transformers_unit, activation=config.choose("hidden_act", "relu6", ACTIVATIONS))
    eps = config.get("layer_norm_eps", TENSORFLOW_NORM_EPS, PositiveFloat)
    has_same_padding = config.get("tf_padding", True)
    output_stride = config.get("output_stride", 32, PositiveInt)
    expands_stem = not config.get("first_layer_is_expansion", True)

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        create_layers = partial(LayerList, builder, state_dict, eps=eps, has_same_padding=has_same_padding)
        stem_units = [
            create_unit("conv_stem.first_conv", stride=2),
            *([create_unit("conv_stem.expand_1x1")] if expands_stem else []),
            create_unit("conv_stem.conv_3x3"),
            create_unit("conv_stem.reduce_1x1"),
        ]
        _add_inverted_residual(create_layers("stem"), stem_units)
        for index, (stride, dilation) in enumerate(_iterate_strides(output_stride)):
            units = [
                create_unit(f"layer.{index}.expand_1x1"),
                create_unit(f"layer.{index}.conv_3x3", stride=stride, dilation=dilation),
                create_unit(f"layer.{index}.reduce_1x1"),
            ]
            _add_inverted_residual(create_layers(f"block{index}"), units)
        _add_sequence(create_layers("head"), [create_unit("conv_1x1")])
        add_global_pooling(builder)
        add_classifier(builder, state_dict, "classifier")

    return Declaration(read_image_processor(repository, "MobileNetV2"), build_net, "mobilenet_v2")
