"""Validates a net against its data, beyond shapes and class indices, and warns of probable mistakes."""

import math
from collections.abc import Iterator

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError, OptionError, is_built_in
from leafsolve.data.preprocessing import TrainingData
from leafsolve.data.sequences.windows import TokenWindows, get_example_texts
from leafsolve.layers import (
    Convolution,
    Linear,
    NegativeLogLikelihood,
    SigmoidCrossEntropy,
    Softmax,
    SoftmaxCrossEntropy,
)
from leafsolve.layers.classification import ClassificationLoss
from leafsolve.layers.containers import Container
from leafsolve.layers.custom import NumpyLayer
from leafsolve.layers.losses import Criterion, Loss
from leafsolve.net.graph import NetGraph
from leafsolve.net.validation import looks_channels_last

MAX_RANGE_CHECK_SAMPLES = 4096
MAX_PRECISION_CHECK_SAMPLES = 256
MAX_CHECKED_VALUES = 2**20
MIN_IMAGE_SIDE = 8  # of a square input that is probably an image without a channel axis


def validate_trainable(graph: NetGraph, data: TrainingData) -> None:
    """Raise an InputError if `graph` cannot be trained on `data`."""
    if not graph.losses:
        raise OptionError("the net needs a loss to train: end it with one, such as SoftmaxCrossEntropy")
    if not any(weight.is_trained for weight in graph.parameters.values()):
        raise OptionError("the net has no weight to train: none of its layers has one, or all are frozen")
    _ = graph.mixes_samples  # traces the inference pass, so that a layer that cannot be evaluated fails now
    _validate_index_limits(graph, data)
    for name in graph.input_shapes:
        _validate_float32_precision(data.train, name)
    _validate_sigmoid_targets(graph, data.train)


def validate_tokenizer(data: TrainingData, max_unknown: float | None) -> None:
    """Raise an InputError if the tokenizer of `data` loses more of its text than the option `max_unknown` allows."""
    encoder = data.preprocessing.inputs.get_text_encoder()
    if not encoder and max_unknown is not None:
        raise OptionError("max_unknown does not apply to data without text", "data", "max_unknown")
    if encoder and (loss := encoder.measure_coverage(get_example_texts(data.train)).describe_loss(max_unknown)):
        raise InputError(
            f"{data.train.source}: the tokenizer of the initial weights {loss}. Start from a model of that language, "
            "or from scratch, without train.weights and Pretrained. To accept the loss, pass --set data.max_unknown=1"
        )


def _validate_index_limits(graph: NetGraph, data: TrainingData) -> None:
    """Require each layer that reads class or token indices to cover all of them."""
    class_count = len(data.preprocessing.classes or ())
    encoder = data.preprocessing.inputs.get_text_encoder()
    for array_name, constraint in graph.index_constraints:
        node, limit = graph.nodes[constraint.layer_name], constraint.limit
        array = data.train.arrays[array_name]
        reads_tokens = isinstance(array, TokenWindows) and array.holds_tokens and constraint.min_value <= 0
        with node.error_context():
            if array_name == "label" and limit < class_count:
                raise OptionError(f"the data has {class_count} classes, so it needs that many logits, not {limit}")
            if encoder and reads_tokens and limit < encoder.vocabulary_size:
                raise OptionError(
                    f"the tokenizer has {encoder.vocabulary_size:,} tokens, but this layer only {limit:,}"
                )
            if limit == 1 and isinstance(node.layer, ClassificationLoss):
                raise OptionError(
                    "a classifier needs a logit for each of two classes or more, not 1; or use SigmoidCrossEntropy"
                )


def _validate_sigmoid_targets(graph: NetGraph, data: Dataset) -> None:
    for node in graph.losses:
        if isinstance(node.layer, SigmoidCrossEntropy) and node.inputs[1].name in graph.input_shapes:
            targets = _read_scaled_samples(data, node.inputs[1].name, MAX_RANGE_CHECK_SAMPLES)
            if targets.min() < 0 or targets.max() > 1 + 1e-6:
                with node.error_context():
                    raise OptionError(
                        f"its targets should be from 0 to 1, not from {targets.min():g} to {targets.max():g}"
                    )


def _read_scaled_samples(data: Dataset, name: str, max_count: int) -> Array:
    """Return up to `max_count` evenly spaced samples of array `name`, as the net receives them."""
    sample_size = math.prod(data.arrays[name].shape[1:])
    count = min(max_count, len(data), max(MAX_CHECKED_VALUES // sample_size, 2))
    samples = data.select_arrays([name]).get_batch(np.linspace(0, len(data) - 1, count, dtype=int))[name]
    return np.asarray(data.pixel_scaling[name].apply(samples)) if name in data.pixel_scaling else samples


def _validate_float32_precision(data: Dataset, name: str) -> None:
    """Reject values, such as timestamps, whose rounding to float32 is large relative to their variation."""
    array = data.arrays[name]
    if array.dtype.itemsize < 4 or array.dtype == np.float32 or array.shape[0] != data.total_count:
        return
    samples = _read_scaled_samples(data, name, MAX_PRECISION_CHECK_SAMPLES).astype(float)
    with np.errstate(all="ignore"):
        rounding_error = np.abs(samples.astype(np.float32) - samples).max(axis=0)
        std = samples.std(axis=0)
        is_varying = std > 1e-12 * np.abs(samples).max(axis=0)
        is_imprecise = is_varying & (rounding_error > std / 100) & (rounding_error > 1e-3)
    if is_imprecise.any():
        keys = "data.label_mean and data.label_std" if name == "label" else "data.mean and data.std"
        raise InputError(
            f"{data.source}: '{name}' has values near {samples[0][is_imprecise].flat[0]:.6g} that differ too little "
            f"for float32: set {keys}, as `leafsolve init` does"
        )


def collect_warnings(graph: NetGraph, data: TrainingData) -> Iterator[str]:
    """Yield a message for each construct that is valid but probably unintended."""
    yield from _collect_loss_warnings(graph, len(data.preprocessing.classes or ()))
    yield from _collect_layout_warnings(graph)
    used_names = {source.name for node in graph.nodes.values() for source in node.inputs}
    for name, node in graph.nodes.items():
        if isinstance(node.layer, Criterion):
            continue
        if isinstance(node.layer, NumpyLayer) and not is_built_in(type(node.layer)):
            yield f"layer {name} runs NumPy code on the host, so the model cannot be exported to ONNX"
        if len(node.config_path) == 1 and name not in used_names and not isinstance(node.layer, Container):
            yield f"nothing uses the output of layer {name}"


def _collect_loss_warnings(graph: NetGraph, class_count: int) -> Iterator[str]:
    for node in graph.losses:
        producer = graph.nodes.get(node.inputs[0].name)
        input_layer = producer.layer if producer else None
        if isinstance(node.layer, SoftmaxCrossEntropy) and isinstance(input_layer, Softmax):
            yield f"layer {node.name} applies a softmax itself: remove the Softmax before it"
        if isinstance(node.layer, NegativeLogLikelihood) and isinstance(input_layer, Linear | Softmax):
            yield f"layer {node.name} takes log-probabilities: put a LogSoftmax before it"
    for array_name, constraint in graph.index_constraints:
        layer_name, logit_count = constraint.layer_name, constraint.limit
        if array_name == "label" and 0 < class_count < logit_count and isinstance(graph.nodes[layer_name].layer, Loss):
            yield f"layer {layer_name} receives {logit_count} logits, but the data has only {class_count} classes"


def _collect_layout_warnings(graph: NetGraph) -> Iterator[str]:
    """Warn of each convolution whose input array is probably not channel-first."""
    for name, node in graph.nodes.items():
        if isinstance(node.layer, Convolution) and (shape := graph.input_shapes.get(node.inputs[0].name)):
            problem = f"layer {name} takes {shape[1]} as the channels of {shape[1:]}"
            if looks_channels_last(shape[1:]):
                yield f"{problem}: use data.transpose(0, 3, 1, 2)"
            elif len(shape) == 3 and shape[1] == shape[2] >= MIN_IMAGE_SIDE:
                yield f"{problem}: grey images need data[:, None]"
