"""The image architectures of transformers and timm."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.interop.building import NetBuilder, UnsupportedError
from leafsolve.interop.hub.declaration import Architecture, Declaration
from leafsolve.interop.hub.heads import get_head_name, read_head
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.interop.hub.vision import convnext, mobilenets, resnets, vit
from leafsolve.interop.hub.vision.convolutions import add_classifier
from leafsolve.interop.hub.vision.processors import read_timm_inputs

IMAGENET_LABELS_MODEL = "microsoft/resnet-50"  # its config has the class names, which timm's files lack


def _declare_transformers_model(declare: Architecture, repository: Repository) -> Declaration:
    """Call `declare`, after accounting for the keys that the image architectures share."""
    config = repository.config
    if get_head_name(config) not in ("", "ImageClassification"):
        config.reject("architectures", "supported: a base model, or one for image classification")
    config.ignore("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout_prob", "drop_path_rate")
    config.ignore("out_features", "out_indices", "_out_features", "_out_indices", "stage_names")  # of a backbone
    return declare(repository)


ARCHITECTURES: dict[str, Architecture] = {
    model_type: partial(_declare_transformers_model, declare)
    for model_type, declare in {
        "resnet": resnets.declare_resnet,
        "convnext": convnext.declare_convnext,
        "mobilenet_v2": mobilenets.declare_mobilenet_v2,
        "vit": vit.declare_vit,
        "dinov2": vit.declare_dinov2,
    }.items()
}


class TimmArchitecture(NamedTuple):
    name_pattern: re.Pattern[str]
    build_body: Callable[[NetBuilder, StateDict, str], None]  # up to `features`, given the architecture's name
    classifier: str
    global_pool: str = "avg"


TIMM_ARCHITECTURES = (
    TimmArchitecture(resnets.TIMM_NAME_PATTERN, resnets.build_timm_resnet, "fc"),
    TimmArchitecture(convnext.TIMM_NAME_PATTERN, convnext.build_timm_convnext, "head.fc"),
    TimmArchitecture(mobilenets.TIMM_NAME_PATTERN, mobilenets.build_timm_mobilenet, "classifier"),
    TimmArchitecture(vit.TIMM_NAME_PATTERN, vit.build_timm_vit, "head", "token"),
)


def declare_timm_model(repository: Repository) -> Declaration:
    config = repository.config
    name = config.get("architecture", "")
    architecture = next((each for each in TIMM_ARCHITECTURES if each.name_pattern.fullmatch(name)), None)
    if not architecture:
        supported = "the plain variants of timm's ResNet, ConvNeXt, MobileNetV2, MobileNetV3, EfficientNet and ViT"
        raise UnsupportedError(f"the architecture {name} (supported: {supported})")
    config.require("global_pool", architecture.global_pool)
    inputs = read_timm_inputs(config)
    _, channel_count, *size = inputs.shapes["data"]
    model_args = config.get_section("model_args")  # timm saves these even if they are the defaults
    model_args.require("global_pool", architecture.global_pool)
    model_args.require("in_chans", channel_count)
    model_args.require("img_size", size, *(size[:1] if size[0] == size[1] else ()))
    config.ignore("num_features")  # timm does not read it
    has_classifier = config.get("num_classes", None, int | None) != 0
    if has_classifier:
        config.match_tensor("num_classes", f"{architecture.classifier}.weight", 0)

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        architecture.build_body(builder, state_dict, name)
        if not has_classifier:
            state_dict.discard(architecture.classifier)
        add_classifier(builder, state_dict, architecture.classifier)

    return Declaration(inputs, build_net, class_names=_read_imagenet_names(repository))


def _read_imagenet_names(repository: Repository) -> list[str]:
    if repository.revision and repository.name.endswith("in1k"):
        with suppress(InputError):
            return [name for _, name in sorted(read_head(Repository(IMAGENET_LABELS_MODEL)).labels.items())]
    return []
