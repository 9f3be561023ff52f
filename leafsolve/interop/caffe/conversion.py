"""Converts a whole Caffe net, layer by layer, and collects its unsupported features."""

from pathlib import Path
from typing import Any

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.config.registry import normalize_type_name
from leafsolve.interop.building import EARLIER_ERROR, UnsupportedFeatures, reject_if
from leafsolve.interop.caffe import forks, layers, losses
from leafsolve.interop.caffe.builder import CaffeNetBuilder
from leafsolve.interop.caffe.converter import CaffeLayer
from leafsolve.interop.caffe.project import NetFile
from leafsolve.interop.caffe.sections import DATA_LAYER_FIELDS
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph

CONVERTERS = {
    normalize_type_name(layer_type): converter
    for layer_type, converter in (layers.CONVERTERS | losses.CONVERTERS | forks.CONVERTERS).items()
}


def convert_net(net_file: NetFile, builder: CaffeNetBuilder, unsupported: UnsupportedFeatures) -> None:
    """Add the layers of `net_file` to `builder`."""
    for message in net_file.layers:
        layer_type = normalize_type_name(message.type)
        if layer_type in (*DATA_LAYER_FIELDS, "input"):
            continue
        is_criterion = layer_type.endswith(("loss", "accuracy"))
        if builder.is_deploy_net and is_criterion and not builder.blobs.keys() >= set(message.bottom):
            continue  # left over from the training net, and has no labels
        outputs: list[str] | None = None
        with unsupported.collect_errors(f"{net_file.path}: layer {message.name}"):
            outputs = _convert_layer(message, builder)
        if outputs is None:  # continue with placeholders, to find the other unsupported features
            outputs = ["data"] * len(message.top)
            builder.input_shapes = EARLIER_ERROR
        builder.unconsumed_outputs.difference_update(map(builder.blobs.get, message.bottom))
        builder.unconsumed_outputs.update(outputs)
        builder.blobs.update(zip(message.top, outputs, strict=False))


def _convert_layer(message: Any, builder: CaffeNetBuilder) -> list[str]:
    layer_type = normalize_type_name(message.type)
    is_loss = layer_type.endswith("loss")
    undefined_blobs = [bottom for bottom in message.bottom if bottom not in builder.blobs]
    has_mask_bottom = not builder.mask_windows.keys().isdisjoint(message.bottom)
    reject_if(layer_type not in CONVERTERS, f"the type {message.type}")
    reject_if(any(message.loss_weight) and not (is_loss or builder.is_deploy_net), "loss_weight on a non-loss layer")
    reject_if(not all(message.propagate_down[: 1 if is_loss else None]), "propagate_down: false")
    reject_if(not message.bottom, "a layer without bottoms")
    reject_if(undefined_blobs, f"a bottom that no earlier layer produces ({', '.join(undefined_blobs)})")
    reject_if(has_mask_bottom and layer_type not in ("upsample", "silence"), "a pooling mask as a bottom")

    first_new_index = len(builder.layers)
    inputs = [builder.blobs[bottom] for bottom in message.bottom]
    outputs = CONVERTERS[layer_type](CaffeLayer(builder, message, inputs))
    for config in builder.layers[first_new_index:]:
        Layer.from_config(config)  # validates the options
    return outputs


def reshape_stored_weights(builder: CaffeNetBuilder, graph: NetGraph | None, path: Path) -> dict[str, Array]:
    """Return the stored weights without Caffe's leading axes of size 1. `graph` is None if the data is missing."""
    convolution_weights = {
        f"{config['name']}.weight" for config in builder.layers if config["type"].lower().endswith("convolution")
    }
    weights = {}
    for name, array in builder.weights.items():
        if graph is None:
            weights[name] = array if array.ndim == 2 or name in convolution_weights else array.ravel()
            continue
        shape = graph.parameter_shapes[name]
        if array.squeeze().shape != tuple(size for size in shape if size > 1):
            raise InputError(f"{path}: {name} has shape {shape}, but the stored blob has shape {array.shape}")
        weights[name] = array.reshape(shape)
    if builder.stored_blobs and not weights:
        raise InputError(f"{path}: none of its layer names occurs in the stored weights")
    return weights
