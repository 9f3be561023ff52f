"""Starts a run from the tensors of a file, and from the preprocessing that they were trained with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from leafsolve.base.errors import InputError, OptionError, config_path_context
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.tensor_files import find_tensor_mismatches
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers import Graph, Layer, Sequential
from leafsolve.net.graph import NetGraph
from leafsolve.net.overrides import match_keys, suggest_key
from leafsolve.storage.model_file import read_model_contents
from leafsolve.training.config import TrainOptions


class InitialWeights:
    """The file `train.weights`, which is read at first use. The paths of its errors are relative to `train`."""

    def __init__(self, options: TrainOptions) -> None:
        assert options.weights
        self.options = options
        self.path = options.weights
        self._contents: tuple[Mapping[str, StoredArray], dict[str, Any]] | None = None

    def _read_file(self) -> tuple[Mapping[str, StoredArray], dict[str, Any]]:
        """Return the file's tensors and metadata."""
        try:
            self._contents = self._contents or read_model_contents(self.path)
        except InputError as error:
            raise OptionError(str(error), "weights") from error
        return self._contents

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """The preprocessing that the file has, if any."""
        metadata = self._read_file()[1]
        with config_path_context("weights", subject=self.path):
            saved = metadata.get("preprocessing")
            return Preprocessing.from_config(saved) if saved else None

    def _is_reinitialized(self, name: str) -> bool:
        """Return whether the layer or tensor `name` or a layer that contains it matches `train.reinit`."""
        return any(match_keys(self.options.reinit or [], other) for other in (*_list_ancestor_names(name), name))

    def get_preprocessing(self, layers: Sequence[Layer]) -> InheritedPreprocessing:
        """Inherit the inputs' preprocessing if the first layer with weights is loaded, the targets' if the last is."""
        tensor_names = self._read_file()[0]
        saved_layers = {layer_name for name in tensor_names for layer_name in _list_ancestor_names(name)}
        is_loaded = [
            not self._is_reinitialized(name)
            for name in _iterate_leaf_names(layers)
            if name in saved_layers or self._is_reinitialized(name)
        ]
        if self.options.refit or not is_loaded:
            return InheritedPreprocessing()
        if self.options.reinit and any(isinstance(layer, Graph) for layer in layers):  # its head may be among them
            is_loaded.append(False)
        return InheritedPreprocessing(
            self.preprocessing if is_loaded[0] else None, self.preprocessing if is_loaded[-1] else None
        )

    def load_weights(self, graph: NetGraph, preprocessing: Preprocessing) -> dict[str, StoredArray]:
        """Return the file's tensors for `graph`, except those under `train.reinit`, and release the file's copy."""
        for key in self.options.reinit or []:
            if not any(match_keys([key], name) for name in (*graph.all_nodes, *_list_graph_names(graph))):
                raise OptionError(f"reinit: there is no layer '{key}' {suggest_key(key, graph.all_nodes)}", "reinit")
        weights = {
            name: array
            for name, array in self._read_file()[0].items()
            if not self._is_reinitialized(name) and not name.endswith("num_batches_tracked")
        }
        for node in graph.nodes.values():  # PyTorch saves a shared tensor under each of its names
            for key, weight in node.parameters.items():
                if weight.name != f"{node.name}.{key}":
                    weights.pop(f"{node.name}.{key}", None)
        expected_shapes = {
            name: shape for name, shape in graph.parameter_shapes.items() if not self._is_reinitialized(name)
        }
        if mismatches := find_tensor_mismatches(weights, expected_shapes):
            raise OptionError(
                f"{self.path}: {'; '.join(mismatches)}. Layers listed under train.reinit start from scratch", "weights"
            )
        if self.preprocessing and not self.options.reinit:
            self._validate_schema(self.preprocessing.weight_schema, preprocessing.weight_schema)
        self._contents = None
        return weights

    def _validate_schema(self, saved_schema: Mapping[str, object], schema: Mapping[str, object]) -> None:
        """Reject tensors of the right shape whose columns or classes differ from the data's."""
        for key, saved_names in saved_schema.items():
            if saved_names and schema[key] and saved_names != schema[key]:
                raise OptionError(
                    f"the data's {key} differ from those of {self.path}, in name or order: "
                    "list the layer that depends on them under train.reinit",
                    "weights",
                )


def get_pretrained_preprocessing(layers: Sequence[Layer]) -> InheritedPreprocessing:
    """Return the input preprocessing of the first Pretrained layer."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Pretrained):
            with config_path_context("net", index, subject=f"layer {layer.get_name(index + 1)}"):
                return InheritedPreprocessing(layer.source.preprocessing)
    return InheritedPreprocessing()


def _list_graph_names(graph: NetGraph) -> Iterator[str]:
    """Yield the weights of Graph layers and their prefixes, which are the modules of the model that was exported."""
    for node in graph.nodes.values():
        for parameter in node.parameters.values() if isinstance(node.layer, Graph) else ():
            yield from (*_list_ancestor_names(parameter.name), parameter.name)


def _list_ancestor_names(name: str) -> list[str]:
    """Return the prefixes of the dotted `name` that end before a dot."""
    return [name[:end] for end, character in enumerate(name) if character == "."]


def _iterate_leaf_names(layers: Sequence[Layer], prefix: str = "") -> Iterator[str]:
    """Yield the full names of the innermost layers in order, without shortcuts and intermediate repeats."""
    for position, layer in enumerate(layers, 1):
        name = prefix + layer.get_name(position)
        if isinstance(layer, Sequential):
            for repeat_index in sorted({0, layer.repeat - 1}):
                inner_prefix = f"{name}.{repeat_index}." if layer.repeat > 1 else f"{name}."
                yield from _iterate_leaf_names(layer.layers, inner_prefix)
        else:
            yield name
