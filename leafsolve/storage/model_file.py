"""Model files: the weights, with the net, the preprocessing and the task as metadata."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from leafsolve.base.checkpoint_tensors import extract_weights
from leafsolve.base.errors import InputError, OptionError, is_built_in
from leafsolve.base.files import PathLike
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.tensor_files import FORMAT_VERSION, find_tensor_mismatches, resolve_model_path, write_tensors
from leafsolve.config import Options
from leafsolve.config.options import remove_keys
from leafsolve.config.plugins import load_plugin
from leafsolve.config.registry import Registered, normalize_type_name, restrict_plugins
from leafsolve.config.types import PositiveInt
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.transforms.base import InputTransform, TargetTransform
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.net.signatures import Signatures, compute_signatures, validate_signatures
from leafsolve.storage.migrations import read_migrated, read_run_model_metadata
from leafsolve.storage.origin import HubOrigin
from leafsolve.tasks import Task, infer_task

SAVED_FAMILIES: tuple[type[Registered], ...] = (Layer, Task, InputTransform, TargetTransform)
NESTED_LAYER_KEYS = ("layers", "shortcut")


class ModelMetadata(Options):
    """The JSON in a model file."""

    format_version: PositiveInt
    net: list[Layer]
    inputs: dict[str, list[PositiveInt]]  # the shapes of a training batch
    preprocessing: Preprocessing
    task: Task | None  # None if a migration left it to be inferred from the net
    plugins: dict[str, str]  # the file name of each type that is not built in
    signatures: Signatures = {}  # noqa: RUF012
    origin: HubOrigin | None = None


class ModelFile(NamedTuple):
    """A model without a device."""

    graph: NetGraph
    weights: Mapping[str, StoredArray]
    preprocessing: Preprocessing
    task: Task
    origin: HubOrigin | None = None  # of an imported model

    @staticmethod
    def create(graph: NetGraph, weights: Mapping[str, StoredArray], preprocessing: Preprocessing) -> ModelFile:
        """Return a model whose task is inferred from `graph` and `preprocessing`."""
        return ModelFile(graph, weights, preprocessing, infer_task(graph, preprocessing))


def write_model(path: PathLike, model: ModelFile) -> None:
    """Write `model` to `path` atomically."""
    if mismatches := find_tensor_mismatches(model.weights, model.graph.parameter_shapes):
        raise InputError(f"{path} was not saved: {'; '.join(mismatches)}")
    metadata = describe_model(model.graph, model.preprocessing, model.task)
    write_tensors(path, model.weights, metadata | ({"origin": model.origin.to_config()} if model.origin else {}))


def describe_model(graph: NetGraph, preprocessing: Preprocessing, task: Task) -> dict[str, Any]:
    """Return the metadata of a model file."""
    components: list[Registered] = [*graph.plugin_layers, task, preprocessing.inputs, preprocessing.targets]
    plugin_files = {
        type(component).__name__: Path(component.defined_at.rpartition(":")[0]).name
        for component in components
        if not is_built_in(type(component))
    }
    metadata: dict[str, Any] = {
        "net": [_remove_creation_options(layer.to_config()) for layer in graph.standalone_layers],
        "inputs": graph.input_shapes,
        "preprocessing": preprocessing.to_config(),
        "task": task.to_config(),
        "plugins": dict(sorted(plugin_files.items())),
    }
    if graph.plugin_layers:
        metadata["signatures"] = compute_signatures(graph)
    return metadata


def _remove_creation_options(layer: dict[str, Any]) -> dict[str, Any]:
    """Return the config `layer` without initializers, which may be plug-ins, and dtypes, which the tensors have."""
    result = layer | {key: list(map(_remove_creation_options, layer[key])) for key in NESTED_LAYER_KEYS if key in layer}
    if "sublayers" in layer:
        result["sublayers"] = {
            name: _remove_creation_options(override) for name, override in layer["sublayers"].items()
        }
    if "params" in layer:
        result["params"] = remove_keys(layer["params"], ["init", "dtype"])
    return result


def read_model_contents(path: PathLike) -> tuple[Mapping[str, StoredArray], dict[str, Any]]:
    """Return the weights and the unvalidated metadata of a model file, a checkpoint or a run's best model."""
    path = resolve_model_path(path)
    tensors, metadata = read_migrated(path)
    weights = extract_weights(path, tensors, metadata)
    if checkpoint := metadata.get("checkpoint"):
        model_metadata = checkpoint.get("model") or read_run_model_metadata(Path(path))
        metadata = model_metadata | {key: checkpoint[key] for key in ["preprocessing"] if checkpoint[key]}
        metadata["format_version"] = FORMAT_VERSION
    return weights, metadata


def read_model(path: PathLike, plugins: Iterable[PathLike] = ()) -> ModelFile:
    """Read a model file, a checkpoint or a run's best model.

    This executes the files `plugins`, but no code that the model names.
    """
    for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
        load_plugin(Path(plugin))
    path = resolve_model_path(path)
    weights, raw_metadata = read_model_contents(path)
    if "net" not in raw_metadata:
        hint = "to start training from its tensors, set train.weights to it"
        if Path(path).with_name("config.json").exists():
            hint = "convert its directory with `leafsolve import hub` first"
        raise InputError(f"{path}: holds no leafsolve net; {hint}")
    plugin_files = raw_metadata["plugins"] if isinstance(raw_metadata.get("plugins"), dict) else {}
    _require_plugins(path, plugin_files)
    try:
        if "pretrained" in _list_layer_types(raw_metadata["net"]) and "Pretrained" not in plugin_files:
            raise OptionError("names another model, which a model file may not")
        with restrict_plugins(plugin_files):
            metadata = ModelMetadata.from_config(raw_metadata)
            graph = NetGraph(metadata.net, {name: tuple(shape) for name, shape in metadata.inputs.items()})
            task = metadata.task or infer_task(graph, metadata.preprocessing)
    except OptionError as error:
        raise InputError(f"{path}: {error}") from error
    if mismatches := find_tensor_mismatches(weights, graph.parameter_shapes):
        raise InputError(f"{path}: {'; '.join(mismatches)}")
    validate_signatures(path, graph, metadata.signatures)
    return ModelFile(graph, weights, metadata.preprocessing, task, metadata.origin)


def _require_plugins(path: PathLike, plugin_files: Mapping[str, Any]) -> None:
    """Raise `InputError` unless a plug-in defines each type in `plugin_files`."""
    for name, file_name in plugin_files.items():
        types = (family.get_registry().get(normalize_type_name(name)) for family in SAVED_FAMILIES)
        if any(registered and not is_built_in(registered) for registered in types):
            continue
        if not str(file_name).endswith(".py"):
            raise InputError(f"{path}: uses the type {name}: define its class first, or put it in a plug-in file")
        raise InputError(
            f"{path}: uses the type {name} from the plug-in {file_name}: "
            f"if you trust it, pass --plugin {file_name}, or plugins=[...] in Python"
        )


def _list_layer_types(layers: Any) -> Iterator[str]:
    """Yield the normalized type of each layer, nested ones included, in the unvalidated list `layers`."""
    for layer in layers if isinstance(layers, list) else ():
        if isinstance(layer, dict):
            yield normalize_type_name(str(layer.get("type")))
            for key in NESTED_LAYER_KEYS:
                yield from _list_layer_types(layer.get(key))
