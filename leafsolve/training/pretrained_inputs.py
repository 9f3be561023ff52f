"""Gives each Pretrained layer its input as its own model was trained on it, or rejects the net."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, get_segments_name
from leafsolve.base.errors import OptionError
from leafsolve.data.preprocessing import TrainingData
from leafsolve.data.sequences.windows import TokenWindows
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.scaling import InputScaling
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import MaskTargets
from leafsolve.interop.pretrained import InputAdapter, Pretrained
from leafsolve.layers import Convolution, Layer, Resize, Scale, SegmentEmbedding, Upsample
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node, locate_errors
from leafsolve.ops import Shape
from leafsolve.training.config import Config

SHARED_INPUT_HINT = (
    "Train one model from the other, so that they agree, or set isolated: false to pass the data as it is"
)


def restore_isolation(layers: Sequence[Layer], checkpoint: Mapping[str, Any]) -> None:
    """Give each Pretrained layer that does not set `isolated` the value that `checkpoint` was trained with."""
    for layer, saved in zip(layers, checkpoint["config"]["net"], strict=False):
        if isinstance(layer, Pretrained) and layer.isolated is None:
            layer.isolated = saved.get("isolated")


def adapt_pretrained_inputs(graph: NetGraph, data: TrainingData, config: Config) -> bool:
    """Set the input adapter of each Pretrained layer that reads `data`, and return whether one has changed."""
    has_changed = False
    for node, layer, array_name, is_resized in _iterate_readers(graph):
        with locate_errors(node.name, node.config_path):
            adapter = None
            if layer.isolated is not False and not config.train.refit:
                if not (is_resized or config.data.image_size):
                    _validate_image_size(layer, data)
                adapter = _create_adapter(layer, data, array_name, node.inputs[0].tensor.shape)
        has_changed |= layer.set_input_adapter(adapter)
        has_changed |= layer.set_segments_name(get_segments_name(array_name) if _has_segmented_pairs(data) else None)
    return has_changed


def _has_segmented_pairs(data: TrainingData) -> bool:
    inputs = data.preprocessing.table_input
    return bool(inputs and inputs.pairs == "required" and inputs.text and inputs.text.segments)


def validate_segment_inputs(graph: NetGraph, data: TrainingData) -> None:
    """Reject a SegmentEmbedding that would treat both texts of the data's pairs as the first."""
    for node in graph.nodes.values():
        if isinstance(node.layer, SegmentEmbedding) and len(node.inputs) == 1 and _has_segmented_pairs(data):
            name = next(name for name in data.train.arrays if name.endswith(get_segments_name("")))
            with node.error_context():
                raise OptionError(f"the data has text pairs: set inputs to [{node.inputs[0].name}, {name}]")


def _iterate_readers(graph: NetGraph) -> Iterator[tuple[Node, Pretrained, str, bool]]:
    """Yield each Pretrained layer that reads a data array, with its node, the array, and whether that is resized."""
    for node in graph.nodes.values():
        if isinstance(node.declared_layer, Pretrained):
            reader = node
            while (producer := graph.nodes.get(reader.inputs[0].name)) and isinstance(
                producer.layer, Resize | Upsample
            ):
                reader = producer
            if reader.inputs[0].name in graph.input_shapes:
                yield node, node.declared_layer, reader.inputs[0].name, reader is not node


def _validate_image_size(layer: Pretrained, data: TrainingData) -> None:
    """Require image files to be resized and cropped as the model of `layer` expects."""
    expected, actual = (each.array_input for each in (layer.source.preprocessing, data.preprocessing))
    if not (data.train.file_paths and expected and expected.image and actual and actual.image):
        return
    is_uncropped = isinstance(data.preprocessing.targets, MaskTargets)
    has_same_size = expected.image.shape[1:] == actual.image.shape[1:]
    has_same_crop = expected.image.to_config().get("resize") == actual.image.to_config().get("resize")
    if not (has_same_size and (is_uncropped or has_same_crop)):
        raise OptionError(
            f"its model resizes and crops images to {expected.image.shape[1:]} in another way than the data, which "
            f"follows the first model and has size {actual.image.shape[1:]}. To give every model the same image, set "
            "data.image_size, and put a Resize layer before one that needs another size"
        )


def _create_adapter(layer: Pretrained, data: TrainingData, array_name: str, shape: Shape) -> InputAdapter | None:
    expected, actual = layer.source.preprocessing.inputs, data.preprocessing.inputs
    if isinstance(data.train.arrays[array_name], TokenWindows):
        encoders = expected.get_text_encoder(), actual.get_text_encoder()
        if encoders[0] and encoders[1] and encoders[0].tokenizer != encoders[1].tokenizer:
            raise OptionError(f"its model has another tokenizer than the data. {SHARED_INPUT_HINT}")
    elif isinstance(expected, TableInput) and isinstance(actual, TableInput):
        return _adapt_table(expected, actual)
    elif isinstance(expected, ArrayInput) and isinstance(actual, ArrayInput) and expected.scaling.arrays:
        return _adapt_arrays(expected, actual, array_name, shape)
    return None


def _adapt_table(expected: TableInput, actual: TableInput) -> InputAdapter | None:
    """Return the adapter between two standardizations of the same columns."""
    schemas = [
        ([(column.name, column.categories) for column in inputs.feature_columns], inputs.to_config().get("encodings"))
        for inputs in (expected, actual)
    ]
    if schemas[0] != schemas[1]:
        raise OptionError(
            f"its model has other columns, categories or robust features than the data. {SHARED_INPUT_HINT}"
        )
    if actual.encodings:
        return None
    coefficients: list[tuple[float, float]] = []
    for new, old in zip(expected.feature_columns, actual.feature_columns, strict=True):
        one_hot = [(1.0, 0.0)] * len(new.categories or ())
        coefficients += one_hot or [(old.std / new.std, (old.mean - new.mean) / new.std)]
    weight, bias = np.array(coefficients).T
    return _create_scale(weight, bias)


def _adapt_arrays(expected: ArrayInput, actual: ArrayInput, array_name: str, shape: Shape) -> InputAdapter | None:
    """Return the adapter that undoes the scaling and channel order of `actual`, and applies those of `expected`."""
    is_flipped = False
    if expected.image and actual.image:
        is_flipped = expected.image.bgr != actual.image.bgr and shape[1] == 3
        if expected.image.pixel_range and expected.image.pixel_range != actual.image.pixel_range:
            raise OptionError(f"its model has another pixel_range than the data. {SHARED_INPUT_HINT}")
    scaling = actual.scaling if array_name in actual.scaling.arrays else InputScaling()
    if not is_flipped and scaling.to_config() | {"arrays": []} == expected.scaling.to_config() | {"arrays": []}:
        return None
    is_per_element = scaling.mean_shape or expected.scaling.mean_shape or actual.channels_last
    parameter_shape = shape[1:] if is_per_element else (shape[1], *[1] * (len(shape) - 2))
    old_mean, old_factor, new_mean, new_factor = (
        np.broadcast_to(array, parameter_shape).astype(float)
        for each in (scaling, expected.scaling)
        for array in each.get_coefficients(shape, actual.channels_last)
    )
    step = -1 if is_flipped else 1
    weight, bias = new_factor / old_factor[::step], (old_mean[::step] - new_mean) * new_factor
    if not is_flipped:
        return _create_scale(weight, bias) if is_per_element else _create_scale(weight.ravel(), bias.ravel())
    if is_per_element:
        raise OptionError(f"its model has another channel order and mean image than the data. {SHARED_INPUT_HINT}")
    kernel = np.diag(weight.ravel())[:, ::-1, None, None]
    return InputAdapter(Convolution(num_output=3, kernel_size=1), {"weight": kernel, "bias": bias.ravel()})


def _create_scale(weight: Array, bias: Array) -> InputAdapter | None:
    is_identity = (weight == 1).all() and not bias.any()
    return None if is_identity else InputAdapter(Scale(num_axes=weight.ndim), {"weight": weight, "bias": bias})
