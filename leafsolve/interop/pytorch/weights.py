"""Loads the weights of an imported PyTorch module back into that module."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from leafsolve.base.errors import InputError, require_extra
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.terminal import format_list
from leafsolve.interop.imported import GRAPH_LAYER_NAME
from leafsolve.storage.model_file import read_model_contents

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def load_into_torch(module: Module, model: Any, layer: str | None = None) -> None:
    """Copy the weights of `model` into the `module` that `import_torch` converted. On an error, none is copied.

    Args:
        module: That module, or another instance of it.
        model: A `Model`, a model file, or a run directory, which resolves to its best model.
        layer: The layer that holds the module, to leave out the weights of the other layers, such as a new head.
    """
    with require_extra("torch"):
        import torch

    is_path = isinstance(model, str | os.PathLike)
    weights = _select_weights(read_model_contents(model)[0] if is_path else model.weights(), layer)
    tensors = get_named_tensors(module)
    if mismatches := _find_mismatches(weights, tensors):
        raise InputError(f"the model's weights do not fit {type(module).__name__}: {format_list(mismatches)}")
    with torch.no_grad():
        for name, array in weights.items():
            tensors[name].copy_(torch.from_numpy(np.array(array, np.float32)).reshape(tensors[name].shape))


def get_named_tensors(module: Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module`. A tied tensor is listed under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _select_weights(weights: Mapping[str, StoredArray], layer: str | None) -> dict[str, StoredArray]:
    """Return the tensors of the imported layer, which is `layer` or inside it, under their names in the module."""
    names = [name for name in weights if layer is None or name.startswith(f"{layer}.")]
    prefixes = {name: _find_layer_prefix(name) for name in names}
    layers = sorted({prefix for prefix in prefixes.values() if prefix})
    if not layers:
        raise InputError(f"{f'the layer {layer}' if layer else 'the model'} has no weights that import_torch wrote")
    if others := [name for name in names if prefixes[name] != layers[0]]:
        raise InputError(
            f"the module has no tensor for the model's {format_list(others)}: "
            f"to load only the weights of one layer, pass layer='{layers[0]}'"
        )
    return {name.removeprefix(f"{layers[0]}."): weights[name] for name in names}


def _find_layer_prefix(tensor_name: str) -> str | None:
    """Return the full name of the imported layer that has the tensor `tensor_name`, if one has it."""
    parts = tensor_name.split(".")[:-1]
    return ".".join(parts[: parts.index(GRAPH_LAYER_NAME) + 1]) if GRAPH_LAYER_NAME in parts else None


def _find_mismatches(weights: Mapping[str, StoredArray], tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} has shape {tuple(tensors[name].shape)}, not {array.shape}" if name in tensors else f"it has no {name}"
        for name, array in weights.items()
        if name not in tensors or (tensors[name].shape or (1,)) != array.shape  # a scalar is saved as a vector
    ]
