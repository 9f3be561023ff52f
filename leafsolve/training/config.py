"""Reads a training config: its sections, included files, overrides and plug-ins."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from leafsolve.base.errors import ConfigKey, InputError, OptionError, config_path_context
from leafsolve.base.files import PathLike, is_standard_input
from leafsolve.config import Document, Options
from leafsolve.config.document import Origin, format_assignments
from leafsolve.config.plugins import load_plugin
from leafsolve.config.registry import normalize_type_name
from leafsolve.config.schema import build_json_schema
from leafsolve.config.types import (
    CaseInsensitive,
    DecayRate,
    Duration,
    NameList,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Precision,
)
from leafsolve.data.options import IN_MEMORY
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers import Layer
from leafsolve.net.net import Net
from leafsolve.ops.backend import LaunchMode, Recompute
from leafsolve.solvers import ISolver
from leafsolve.tasks import DataSection

PATH_OPTIONS = [
    *(("data", key) for key in ("train", "val", "mean", "image_root", "chat_template")),
    ("train", "weights"),
]
PATH_LIST_KEYS = ("plugins", "image_root")  # their values may be lists of paths


class TrainOptions(Options):
    """The length of a run, its intervals, and the weights that it starts from."""

    max_iter: Duration | None = None
    epochs: PositiveFloat | None = None
    log_interval: Duration = 100
    val_interval: Duration | None = None
    checkpoint_interval: Duration | None = None
    keep: PositiveInt = 3
    monitor: str = "loss"
    early_stopping: Duration | None = None
    ema: DecayRate | None = None
    weights: str | None = None
    reinit: NameList | None = None
    refit: bool = False
    retrain: bool = False
    log_norms: bool = False
    tensorboard: bool = False

    def validate_options(self) -> None:
        if (self.max_iter is None) == (self.epochs is None):
            raise OptionError("needs either max_iter or epochs", *(["epochs"] if self.epochs else []))
        if self.reinit and not self.weights:
            raise OptionError("reinit does not apply without weights", "reinit")


class PluginOptions(Options):
    """The part of a config that is validated first, since plug-ins define types for the other sections."""

    plugins: NameList | None = None


class Config(PluginOptions):
    """A leafsolve training config."""

    seed: NonNegativeInt = 0
    device: int | str = "auto"
    kernels: Annotated[Literal["auto", "cpu", "gpu"], CaseInsensitive] = "auto"
    launch_mode: Annotated[LaunchMode, CaseInsensitive] = "auto"
    recompute: Recompute = "auto"
    precision: Precision = "float32"
    data: DataSection
    net: list[Layer]
    solver: ISolver
    train: TrainOptions

    def to_config(self) -> dict[str, Any]:
        """Return the config with absolute paths, so that it is valid from any directory."""
        config = super().to_config()
        for section, key in [(config, "plugins"), *((config[name], key) for name, key in PATH_OPTIONS)]:
            value = section.get(key)
            if isinstance(value, str) and value != IN_MEMORY and not is_standard_input(value):
                section[key] = os.path.abspath(value)
            elif key in PATH_LIST_KEYS and value:
                section[key] = [os.path.abspath(path) for path in value]
        return config


def build_config_schema() -> dict[str, Any]:
    """Return the JSON Schema of a config file."""
    schema = build_json_schema(Config)
    schema["properties"]["net"] = {"anyOf": [{"type": "string"}, schema["properties"]["net"]]}
    return schema


def read_config(source: PathLike | Mapping[str, Any], overrides: Iterable[str] = ()) -> tuple[Config, Document]:
    """Read a config, run its plug-ins and validate it.

    Args:
        source: A YAML file, or a config as a mapping, which is not modified.
        overrides: Assignments such as `solver.base_lr=0.1`.

    Returns:
        The config, and the document that locates its keys for error messages.
    """
    document = _open_document(source)
    sections = document.data
    _include_files(document)
    if isinstance(net := sections.get("net"), Layer):
        sections["net"] = list(net.layers) if type(net) is Net else [net]
    for assignment in format_assignments(overrides):
        _apply_override(document, assignment)
    _resolve_option_paths(document)
    _resolve_pretrained_paths(document)
    with document.locate_errors():
        plugin_paths = _resolve_path(document, sections.get("plugins") or None, "plugins")
        sections["plugins"] = PluginOptions(plugins=plugin_paths).plugins
        for index, path in enumerate(sections["plugins"] or []):
            with config_path_context("plugins", index):
                load_plugin(Path(path))
        return Config.from_config(sections), document


def _open_document(source: PathLike | Mapping[str, Any]) -> Document:
    if isinstance(source, Mapping):
        return Document(_copy_containers(dict(source)), {(): Origin("config", Path())})
    document = Document.from_file(Path(source))
    if not isinstance(document.data, dict):
        raise InputError(
            f"{document.get_origin().location}: a config should be a mapping of data, net, solver and train; "
            "`leafsolve init DATA` writes one"
        )
    return document


def _copy_containers(value: Any) -> Any:
    """Copy the nested dicts and lists of `value`, which overrides modify, but not the objects in them."""
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if isinstance(value, list) else value


def _resolve_path(document: Document, value: Any, *keys: ConfigKey) -> Any:
    """Resolve `value`, if it is a path, against the directory of the file that sets `keys`."""
    if isinstance(value, list) and keys[-1] in PATH_LIST_KEYS:
        return [_resolve_path(document, item, *keys) for item in value]
    if not isinstance(value, str | os.PathLike) or is_standard_input(value):
        return value
    return os.path.normpath(document.get_origin(*keys).base_directory / os.path.expanduser(value))


def _include_files(document: Document) -> None:
    """Replace a `net` or `solver` that is a path with the file's contents. A solver may also be a type name."""
    for key in ("net", "solver"):
        path = _resolve_path(document, document.data.get(key), key)
        if isinstance(path, str) and (key == "net" or Path(path).suffix or os.path.isfile(path)):
            if not os.path.isfile(path):
                raise InputError(f"{document.get_origin(key).location}: {key}: there is no file {path}")
            document.replace_subtree((key,), Document.from_file(Path(path)))


def _apply_override(document: Document, assignment: str) -> None:
    """Apply `assignment`. Setting `train.max_iter` removes `train.epochs`, and the reverse."""
    train_section = document.data.get("train")
    for key, replaced_key in (("max_iter", "epochs"), ("epochs", "max_iter")):
        if assignment.startswith(f"train.{key}=") and isinstance(train_section, dict):
            train_section.pop(replaced_key, None)
    document.apply_override(assignment)
    _include_files(document)


def _resolve_option_paths(document: Document) -> None:
    for section_name, key in PATH_OPTIONS:
        section = document.data.get(section_name)
        if not isinstance(section, dict) or key not in section:
            continue
        if isinstance(section[key], str) and section[key] == IN_MEMORY:
            location = document.get_origin(section_name, key).location
            raise InputError(f"{location}: that run had its data in memory: set {section_name}.{key} to a file")
        section[key] = _resolve_path(document, section[key], section_name, key)


def _resolve_pretrained_paths(document: Document) -> None:
    """Make the `model` of each Pretrained layer absolute if that path exists. Otherwise it is a name on the hub."""
    layers = document.data.get("net")
    pretrained_type = normalize_type_name(Pretrained.__name__)
    for index, layer in enumerate(layers if isinstance(layers, list) else ()):
        if isinstance(layer, dict) and normalize_type_name(str(layer.get("type"))) == pretrained_type:
            path = _resolve_path(document, layer.get("model"), "net", index, "model")
            if isinstance(path, str) and os.path.exists(path):
                layer["model"] = os.path.abspath(path)
