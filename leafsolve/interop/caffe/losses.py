"""Converters for Caffe's losses and its Accuracy layer. No other layer may consume their tops."""

import math
from typing import Any

from leafsolve.interop.building import reject_if
from leafsolve.interop.caffe.converter import CaffeLayer, Converter
from leafsolve.interop.caffe.prototxt import get_enum_name, get_optional_field


def _add_loss(layer: CaffeLayer, layer_type: str, *inputs: str, factor: float = 1, **options: Any) -> list[str]:
    """Add a loss whose `loss_weight` is Caffe's times `factor`."""
    loss_weight = next(iter(layer.message.loss_weight), 1)
    layer.add_main(layer_type, *inputs, **options, loss_weight=factor * loss_weight)
    return []


def _add_normalized_loss(layer: CaffeLayer, layer_type: str, default_normalization: str, **options: Any) -> list[str]:
    """Add a loss with the divisor that the layer's `loss_param` selects."""
    loss_param = layer.message.loss_param
    if loss_param.HasField("normalization"):
        normalization = get_enum_name(loss_param, "normalization")
    elif loss_param.HasField("normalize"):
        normalization = "VALID" if loss_param.normalize else "BATCH_SIZE"
    else:
        normalization = default_normalization
    if normalization == "VALID" or (normalization == "FULL" and not loss_param.HasField("ignore_label")):
        return _add_loss(layer, layer_type, **options)

    factor = 1.0
    if normalization == "NONE":
        factor = layer.input_shape[0]
    elif normalization == "FULL":
        factor = 1 / math.prod(layer.input_shape[2:])
    return _add_loss(layer, layer_type, factor=factor, **options, reduction="per_sample")


def convert_softmax_loss(layer: CaffeLayer) -> list[str]:
    layer.require_channel_axis(layer.message.softmax_param.axis)
    ignore_label = get_optional_field(layer.message.loss_param, "ignore_label")
    return _add_normalized_loss(layer, "SoftmaxCrossEntropy", "VALID", ignore_label=ignore_label)


def convert_sigmoid_loss(layer: CaffeLayer) -> list[str]:
    reject_if(layer.message.loss_param.HasField("ignore_label"), "ignore_label")
    return _add_normalized_loss(layer, "SigmoidCrossEntropy", "BATCH_SIZE")


def convert_euclidean_loss(layer: CaffeLayer) -> list[str]:
    return _add_loss(layer, "MeanSquaredError", factor=0.5, reduction="per_sample")


def convert_contrastive_loss(layer: CaffeLayer) -> list[str]:
    options = layer.message.contrastive_loss_param
    reject_if(options.legacy_version, "legacy_version")
    return _add_loss(layer, "Contrastive", margin=options.margin)


def convert_hinge_loss(layer: CaffeLayer) -> list[str]:
    return _add_loss(layer, "Hinge", squared=get_enum_name(layer.message.hinge_loss_param, "norm") == "L2")


def convert_multinomial_loss(layer: CaffeLayer) -> list[str]:
    probabilities = layer.add_auxiliary("Clip", layer.inputs[0], min=1e-20)  # Caffe's kLOG_THRESHOLD
    return _add_loss(layer, "NegativeLogLikelihood", layer.add_auxiliary("Log", probabilities), *layer.inputs[1:])


def convert_accuracy(layer: CaffeLayer) -> list[str]:
    options = layer.message.accuracy_param
    layer.require_channel_axis(options.axis)
    layer.add_main("Accuracy", top_k=options.top_k, ignore_label=get_optional_field(options, "ignore_label"))
    return []


CONVERTERS: dict[str, Converter] = {
    "SoftmaxWithLoss": convert_softmax_loss,
    "SigmoidCrossEntropyLoss": convert_sigmoid_loss,
    "EuclideanLoss": convert_euclidean_loss,
    "ContrastiveLoss": convert_contrastive_loss,
    "HingeLoss": convert_hinge_loss,
    "MultinomialLogisticLoss": convert_multinomial_loss,
    "Accuracy": convert_accuracy,
}
