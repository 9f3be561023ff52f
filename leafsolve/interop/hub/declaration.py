"""What an architecture derives from a model's settings, before the weights are downloaded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from leafsolve.data.transforms.base import InputTransform, TargetTransform
from leafsolve.interop.building import NetBuilder
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.ops import Shape

NetFactory = Callable[[NetBuilder, StateDict], None]


class ModelInputs(NamedTuple):
    transform: InputTransform
    shapes: dict[str, Shape]  # of a batch


class Declaration(NamedTuple):
    inputs: ModelInputs
    build_net: NetFactory  # reads no settings
    tensor_prefix: str = ""  # the base model's name, with which the tensor names of a model with a head start
    class_names: Sequence[str] = ()  # for a model whose config has none
    build_targets: Callable[[list[str]], TargetTransform] | None = None  # from the class names


Architecture = Callable[[Repository], Declaration]
