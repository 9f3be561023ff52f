"""ResNets (He et al., 2016), of timm and transformers."""

import re
from collections.abc import Sequence

from pydantic import PositiveInt

from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub.declaration import Declaration
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.vision.convolutions import (
    ConvNorm,
    LayerList,
    add_classifier,
    add_global_pooling,
    create_transformers_unit,
)
from leafsolve.interop.hub.vision.processors import read_image_processor

TIMM_NAME_PATTERN = re.compile(r"(wide_)?resnex?t\d+[cdst]?(_2|_\d+x\d+d)?")


def _add_stem(builder: NetBuilder, state_dict: StateDict, units: Sequence[ConvNorm]) -> None:
    layers = LayerList(builder, state_dict, "stem")
    layers.add_units(units)
    layers.add_layer("Pooling", "pool", kernel_size=3, stride=2, pad=1)
    layers.add_to_net()


def _add_block(
    builder: NetBuilder,
    state_dict: StateDict,
    name: str,
    units: Sequence[ConvNorm],
    shortcut: ConvNorm,
    shortcut_pooling: int = 1,
) -> None:
    """Add a residual block. Its shortcut is the identity if the checkpoint lacks the modules of `shortcut`."""
    layers, shortcut_layers = LayerList(builder, state_dict, name), LayerList(builder, state_dict, name)
    layers.add_units([*units[:-1], units[-1]._replace(activation=None)])  # the last ReLU follows the sum
    if state_dict.has_module(shortcut.norm):
        if shortcut_pooling > 1:
            shortcut_layers.add_layer(
                "Pooling", "skip_pool", pool="average", kernel_size=shortcut_pooling, round_mode="ceil"
            )
        shortcut_layers.add_units([shortcut._replace(activation=None)], prefix="skip_")
    layers.add_to_net(is_residual=True, shortcut=shortcut_layers.configs or None)
    builder.add_layer("ReLU", f"{name}_relu")


def build_timm_resnet(builder: NetBuilder, state_dict: StateDict, architecture: str) -> None:
    deep_stem = [ConvNorm("conv1.0", "conv1.1", 2), ConvNorm("conv1.3", "conv1.4"), ConvNorm("conv1.6", "bn1")]
    _add_stem(builder, state_dict, [ConvNorm("conv1", "bn1", 2)] if state_dict.has_module("conv1") else deep_stem)
    for stage in state_dict.find_indices("layer{}.0.conv1", start=1):
        for block_index in state_dict.find_indices(f"layer{stage}.{{}}.conv1"):
            block = f"layer{stage}.{block_index}"
            stride = 2 if stage > 1 and block_index == 0 else 1
            numbers = state_dict.find_indices(f"{block}.conv{{}}", start=1)
            strided_number = len(numbers) - 1
            units = [
                ConvNorm(f"{block}.conv{number}", f"{block}.bn{number}", stride if number == strided_number else 1)
                for number in numbers
            ]
            if state_dict.has_module(f"{block}.downsample.2"):  # ResNet-D, whose shortcut starts with a pooling
                shortcut, pooling = ConvNorm(f"{block}.downsample.1", f"{block}.downsample.2"), stride
            else:
                shortcut, pooling = ConvNorm(f"{block}.downsample.0", f"{block}.downsample.1", stride), 1
            _add_block(builder, state_dict, f"layer{stage}_{block_index}", units, shortcut, pooling)
    add_global_pooling(builder)


def declare_resnet(repository: Repository) -> Declaration:
    config = repository.config
    config.require("hidden_act", "relu")
    config.match_tensor("embedding_size", "embedder.embedder.convolution.weight", 0)
    config.ignore("hidden_sizes")  # the tensors have them
    depths = config.get("depths", [3, 4, 6, 3], list[PositiveInt])
    unit_count = config.choose("layer_type", "bottleneck", {"basic": 2, "bottleneck": 3})
    downsamples_first_stage = config.get("downsample_in_first_stage", False)
    downsamples_first_unit = config.get("downsample_in_bottleneck", False) or unit_count == 2

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        _add_stem(builder, state_dict, [create_transformers_unit("embedder.embedder", stride=2)])
        for stage, depth in enumerate(depths):
            for block_index in range(depth):
                block = f"encoder.stages.{stage}.layers.{block_index}"
                stride = 2 if (stage > 0 or downsamples_first_stage) and block_index == 0 else 1
                strides = [stride, 1, 1] if downsamples_first_unit else [1, stride, 1]
                units = [create_transformers_unit(f"{block}.layer.{i}", stride=strides[i]) for i in range(unit_count)]
                shortcut = create_transformers_unit(f"{block}.shortcut", stride=stride)
                _add_block(builder, state_dict, f"layer{stage + 1}_{block_index}", units, shortcut)
        add_global_pooling(builder)
        add_classifier(builder, state_dict, "classifier.1")

    return Declaration(read_image_processor(repository, "ConvNext"), build_net, "resnet")
