"""The default nets that put a new head on a pretrained model."""

import math
from typing import Any, NamedTuple

from leafsolve.base.arrays import get_lengths_name
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.layers import Convolution, Dropout, Ensemble, Graph, Linear
from leafsolve.layers.graph.heads import find_features
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.tasks.default_nets import HeadBuilder, build_text_recipe
from leafsolve.tasks.recipes import Recipe, count_epochs, make_layer


class PretrainedModel(NamedTuple):
    """The model to fine-tune."""

    layer_options: dict[str, Any]  # of the `Pretrained` layer that loads it
    graph: NetGraph
    preprocessing: Preprocessing


def _find_feature_layer(graph: NetGraph) -> str:
    """Return the layer that feeds the output head, skipping dropout. Without a head, return the last layer."""
    nodes = [
        node for node in graph.nodes.values() if len(node.config_path) == 1 and not isinstance(node.layer, Criterion)
    ]
    head_index = max((index for index, node in enumerate(nodes) if node.parameters), default=0)
    if not (head_index and isinstance(nodes[head_index].layer, Linear | Convolution | Ensemble)):
        return nodes[-1].name
    return next((node for node in nodes[head_index - 1 :: -1] if not isinstance(node.layer, Dropout)), nodes[0]).name


def _find_features(graph: NetGraph) -> tuple[str, bool]:
    """Return the layer or Graph value that feeds the output head, and whether its channels are the last axis."""
    layer_name = _find_feature_layer(graph)
    sources = [graph.nodes[layer_name], *(graph.nodes.get(x.name) for x in graph.nodes[layer_name].inputs)]
    layer = next((node.layer for node in sources if node and isinstance(node.layer, Graph)), None)
    if layer is None or graph.losses:
        return layer_name, False
    value_name, is_convolutional = find_features(layer.definition)
    if value_name not in layer.get_inner_outputs():
        return layer_name, False
    return value_name, not is_convolutional and len(layer.get_inner_outputs()[value_name].shape) == 3


def build_transfer_recipe(profile: DatasetProfile, base_model: PretrainedModel, build_head: HeadBuilder) -> Recipe:
    """Return `base_model` with a new head. A model of images or text is frozen, and any other is trained slowly."""
    graph, preprocessing = base_model.graph, base_model.preprocessing
    feature_layer, is_channels_last = _find_features(graph)
    options = base_model.layer_options | {"until": feature_layer}
    text_encoder = preprocessing.inputs.get_text_encoder()
    takes_images = preprocessing.array_input and preprocessing.array_input.image
    if not (takes_images or text_encoder):
        if "data" not in graph.input_shapes:
            options = {"inputs": next(iter(graph.input_shapes))} | options
        head_type = "Ensemble" if any(isinstance(layer, Ensemble) for layer in graph.layers) else "Linear"
        net = [make_layer("Pretrained", "trained at a tenth of the learning rate", **options, lr_mult=0.1)]
        epochs = count_epochs(600, 32, profile.sample_count, min_epochs=3)
        return Recipe([*net, *build_head(head_type)], 32, epochs, base_lr=3e-3, weight_decay=0.05)

    if text_encoder and not profile.has_only_text:
        options = {"inputs": "text"} | options
    comment = "frozen, so it runs once per sample; to train it too, which is slower, set lr_mult to 0.05"
    net = [make_layer("Pretrained", comment, **options, lr_mult=0)]
    if is_channels_last:
        net.append(make_layer("Permute", order=[0, 2, 1]))
    if math.prod(graph.layer_output_shapes[feature_layer][2:]) > 1:
        is_masked_graph = text_encoder and text_encoder.padding_id is not None  # its output has no known lengths
        lengths = {"lengths": get_lengths_name("data" if profile.has_only_text else "text")} if is_masked_graph else {}
        net.append(make_layer("Pooling", pool="average", global_pooling=True, **lengths))
    if text_encoder:
        net += [make_layer("Normalize"), make_layer("Power", scale=5), make_layer("Flatten", name="encoded")]
        return build_text_recipe(profile, build_head, text_encoder.vocabulary_size, net)
    net += [make_layer("BatchNorm", affine=False), make_layer("Dropout", ratio=0.3), *build_head("Linear")]
    epochs = count_epochs(400, 32, profile.sample_count, min_epochs=10)
    return Recipe(net, 32, epochs, base_lr=2e-3, weight_decay=0.5)
