"""A layer that refers to a trained model, so that a config for fine-tuning stays short."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.tensor_files import resolve_model_path
from leafsolve.config.types import PositiveInt
from leafsolve.interop.lora.base_record import BaseRecord
from leafsolve.interop.lora.targets import resolve_targets
from leafsolve.layers.base import Layer
from leafsolve.layers.containers import Net, NetReference
from leafsolve.layers.graph.layer import Graph
from leafsolve.layers.lora_options import ResolvedLora
from leafsolve.layers.losses import Criterion
from leafsolve.layers.tokens import SegmentEmbedding
from leafsolve.storage.model_file import ModelFile, read_model


def open_model(
    name: str, revision: str | None = None, ignore: Sequence[str] = (), log: Callable[[str], None] | None = None
) -> ModelFile:
    """Open a model file, a run directory, an import's directory, or a hub model by its name or directory.

    `revision` and `ignore` are as for `import_hub`. `log` receives a notice before a download of weights.
    """
    paths = [resolve_model_path(name), *Path(name).glob("*.json"), *Path(name).glob("*/config.json")]
    modification_times = tuple(os.path.getmtime(path) for path in paths if os.path.exists(path))
    return _open_cached_model(name, revision, tuple(ignore), log, modification_times)


@lru_cache(1)
def _open_cached_model(
    name: str,
    revision: str | None,
    ignore: Sequence[str],
    log: Callable[[str], None] | None,
    modification_times: Sequence[float],
) -> ModelFile:
    """Open the model `name`. `modification_times` is only a part of the cache key."""
    path = Path(name)
    if path.is_file() or (path.is_dir() and not (path / "config.json").exists()):
        if ignore:
            raise InputError(f"{name}: is a leafsolve model, and ignore applies only to models in the hub's layout")
        return read_model(path)
    from leafsolve.interop.hub.importer import convert_repository
    from leafsolve.interop.hub.repository import Repository

    return convert_repository(Repository(name, revision, ignore, log)).model


class InputAdapter(NamedTuple):
    """A constant layer that converts the net's preprocessed data to the preprocessing of a pretrained model."""

    layer: Layer
    weights: Mapping[str, Array]


def _connect_segments(layers: Sequence[Layer], segments_name: str | None) -> Iterator[Layer]:
    """Yield `layers` with a hub model's SegmentEmbedding reading the array `segments_name`, or else without it."""
    for previous, layer in zip([None, *layers], layers, strict=False):
        if not (previous and isinstance(layer, SegmentEmbedding) and layer.name == "segments"):
            yield layer
        elif segments_name:
            yield layer.model_copy(update={"inputs": [previous.name, segments_name]})


def _truncate_layers(layers: Mapping[str, Layer], until: str) -> dict[str, Layer]:
    """Return `layers` up to and including `until`, which names one of them or a value of a Graph among them."""
    result: dict[str, Layer] = {}
    known_names = list(layers)
    for name, layer in layers.items():
        result[name] = layer
        if name == until:
            return result
        if isinstance(layer, Graph):
            value_names = layer.definition.list_computed_values()
            known_names += value_names
            if (value_name := until if until in value_names else until.removeprefix(f"{name}.")) in value_names:
                return result | {name: layer.truncate_at(value_name)}
    raise OptionError(f"the model has no layer '{until}' {format_suggestion(until, known_names)}", "until")


class Pretrained(NetReference):
    """The layers of a trained `model` up to and including `until`, by default all but its losses, with their weights.

    `model` is a path, or a name on the hub at `revision`. Unless `isolated` is false, it gets the data with that
    model's preprocessing, and runs in evaluation mode if all its weights are frozen. `ignore` lists the unsupported
    keys, files and tensors of a hub model to treat as absent. `lora` freezes the model and trains low-rank adapters.
    """

    name: str = "body"  # never the default for its type, which would change when a model file saves it as a Net
    repeat: PositiveInt = 1  # saved configs have this key
    model: str
    revision: str | None = None
    ignore: list[str] | None = None
    until: str | None = None
    isolated: bool | None = None
    _input_adapter: InputAdapter | None = None
    _segments_name: str | None = None

    def set_input_adapter(self, adapter: InputAdapter | None) -> bool:
        """Put `adapter` before the model's layers, and return whether that may change the net."""
        previous, self._input_adapter = self._input_adapter, adapter
        return bool(previous or adapter)

    def set_segments_name(self, name: str | None) -> bool:
        """Make the model read the segments of text pairs from the array `name`, and return whether that is a change."""
        previous, self._segments_name = self._segments_name, name
        return previous != name

    def validate_options(self) -> None:
        if self.repeat > 1:
            raise OptionError(f"repeat does not apply to Pretrained: it should be 1, not {self.repeat}", "repeat")
        if self.lora and not self.lr_mult:
            raise OptionError("lr_mult 0 would freeze the adapters, and lora freezes the rest: set it to 1", "lr_mult")

    @property
    def source(self) -> ModelFile:
        try:
            return open_model(self.model, self.revision, self.ignore or ())
        except InputError as error:
            raise OptionError(str(error), "model") from error

    def _select_layers(self) -> dict[str, Layer]:
        """Return the model's top-level layers that `until` keeps, by name."""
        layers = {
            layer.get_name(position): layer
            for position, layer in enumerate(self.source.graph.layers, 1)
            if not isinstance(layer, Criterion)
        }
        return _truncate_layers(layers, self.until) if self.until else layers

    def resolve_lora(self) -> ResolvedLora | None:
        if not self.lora:
            return None
        targets = resolve_targets(self.lora.targets, self.source.graph, self._select_layers())
        base = BaseRecord.create(self.source)
        return ResolvedLora.from_config(self.lora.to_config() | {"targets": targets, "base": base and base.to_config()})

    def build_net(self) -> Net:
        layers = self._select_layers()
        copies = [layer.copy_unbound({}).model_copy(update={"name": name}) for name, layer in layers.items()]
        copies = list(_connect_segments(copies, self._segments_name))
        if self._input_adapter:  # named `data`, it replaces that input for every later layer
            copies.insert(0, self._input_adapter.layer.model_copy(update={"name": "data", "lr_mult": 0.0}))
        net = Net(layers=copies)
        net._evaluates_if_frozen = self.isolated is not False
        return net

    def get_initial_weights(self) -> Mapping[str, StoredArray]:
        adapter_weights = self._input_adapter.weights if self._input_adapter else {}
        return {**self.source.weights, **{f"data.{key}": x.astype(np.float32) for key, x in adapter_weights.items()}}
