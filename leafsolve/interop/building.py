"""What the importers share: an incremental net builder, and a collector of unsupported features."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_count
from leafsolve.config.options import to_plain_data
from leafsolve.config.registry import normalize_type_name
from leafsolve.layers import Layer
from leafsolve.layers.losses import Criterion
from leafsolve.net.graph import NetGraph
from leafsolve.ops import Shape

Config = dict[str, Any]

# Why shapes are unknown after an unsupported feature. Errors that end in this text are consequences, and not reported.
EARLIER_ERROR = "an earlier error"


class UnsupportedError(Exception):
    """A feature that affects the result and that leafsolve cannot express. The message is a noun phrase."""


def reject_if(condition: object, feature: str) -> None:
    """Raise `UnsupportedError` for `feature` if `condition` is true."""
    if condition:
        raise UnsupportedError(feature)


class UnsupportedFeatures:
    """Collects unsupported features, so that one error reports all of them, each once."""

    def __init__(self) -> None:
        self._locations = defaultdict[str, dict[str, None]](dict)  # an ordered set for each feature

    def add(self, location: object, feature: str) -> None:
        self._locations[feature][str(location)] = None

    @contextmanager
    def collect_errors(self, location: object) -> Iterator[None]:
        """Record and suppress an `UnsupportedError` or `OptionError` that the block raises."""
        try:
            yield
        except (UnsupportedError, OptionError) as error:
            self.add(location, str(error))

    def raise_if_any(self, source: object) -> None:
        lines = []
        for feature, (location, *other_locations) in self._locations.items():
            if not feature.endswith(EARLIER_ERROR):
                repeats = f" (and in {format_count(len(other_locations), 'more location')})" if other_locations else ""
                lines.append(f"{location}: {feature}{repeats}")
        if lines:
            raise InputError("\n  ".join([f"{source}: nothing was imported, because these are not supported:", *lines]))


def _get_layer_class(layer_type: str) -> type[Layer]:
    return Layer.get_registry()[normalize_type_name(layer_type)]


def build_layer_config(layer_type: str, name: str, **options: Any) -> Config:
    """Return a layer's config, without the `options` that have their default value."""
    fields = _get_layer_class(layer_type).get_fields()
    config = {"type": layer_type, "name": name}
    for key, value in to_plain_data(options).items():
        if value != to_plain_data(fields[key].default):
            config[key] = value
    return config


def compact_sizes(values: Iterable[int]) -> int | list[int]:
    """Return per-axis sizes in their config form: one integer if all are equal."""
    sizes = list(map(int, values))
    return sizes if len(set(sizes)) > 1 else sizes[0]


class NetBuilder:
    """Accumulates the layer configs and the weights of an imported net.

    Args:
        input_shapes: The batch shape of each input array, or a string that names the reason why they are unknown.
        input_names: The names of further input arrays, which no layer may take.
        reserved_names: Names that a layer may take only with `allow_reserved`.
    """

    def __init__(
        self,
        input_shapes: Mapping[str, Shape] | str,
        input_names: Iterable[str] = (),
        reserved_names: Collection[str] = (),
    ) -> None:
        self.input_shapes = input_shapes
        self.layers: list[Config] = []
        self.weights: dict[str, Array] = {}
        self.layer_inputs: dict[str, list[str]] = {}
        self.last_output = "data"
        self._shapes = {} if isinstance(input_shapes, str) else dict(input_shapes)
        self._traced_layer_count = 0
        self._used_names = {*self._shapes, *input_names, "data", "label"}
        self._reserved_names = reserved_names

    def add_layer(
        self, layer_type: str, name: str, inputs: Sequence[str] = (), allow_reserved: bool = False, **options: Any
    ) -> str:
        """Append a layer, and return its name, which is made unique. `inputs` defaults to `last_output`."""
        name = self._make_unique_name(name, allow_reserved)
        config = build_layer_config(layer_type, name, **options)
        is_criterion = issubclass(_get_layer_class(layer_type), Criterion)
        self._used_names.add(name)
        self.layer_inputs[name] = list(inputs) or [self.last_output]
        default_inputs = [self.last_output, "label"] if is_criterion else [self.last_output]
        if self.layer_inputs[name] != default_inputs:
            config["inputs"] = self.layer_inputs[name]
        self.layers.append(config)
        if not is_criterion:
            self.last_output = name
        return name

    def _make_unique_name(self, name: str, allow_reserved: bool) -> str:
        if name not in self._used_names and (allow_reserved or name not in self._reserved_names):
            return name
        candidates = (f"{name}_{number}" for number in count(2))
        return next(
            candidate
            for candidate in candidates
            if candidate not in self._used_names and candidate not in self._reserved_names
        )

    def set_weights(self, layer_name: str, **tensors: Array | None) -> str:
        """Store the `tensors` that are not None as weights of the layer, and return `layer_name`.

        A matrix of 16-bit floats keeps its dtype. The others become float32.
        """
        for key, array in tensors.items():
            if array is not None:
                is_narrow = np.ndim(array) > 1 and array.dtype.name in ("float16", "bfloat16")
                self.weights[f"{layer_name}.{key}"] = np.asarray(array, None if is_narrow else np.float32)
        return layer_name

    def get_shape(self, name: str) -> Shape:
        """Return the batch shape of an input or a layer's output. Layers are traced on demand, each once."""
        reject_if(isinstance(self.input_shapes, str), f"inferring its shapes without the data at {self.input_shapes}")
        while name not in self._shapes:
            config = self.layers[self._traced_layer_count]
            inputs = self.layer_inputs[config["name"]]
            standalone_config = {key: value for key, value in config.items() if key not in ("share", "params")}
            layer = Layer.from_config(standalone_config | {"inputs": inputs})
            if not isinstance(layer, Criterion):
                input_shapes = {input_name: self._shapes[input_name] for input_name in inputs}
                self._shapes[config["name"]] = NetGraph([layer], input_shapes).output_shape
            self._traced_layer_count += 1
        return self._shapes[name]

    def prune_layers(self, outputs: Iterable[str]) -> None:
        """Remove the layers and the weights that `outputs` do not depend on. No layer may be added afterwards."""
        live_names = set(outputs)
        live_layers: list[Config] = []
        for config in reversed(self.layers):
            if config["name"] in live_names:
                live_layers.append(config)
                sections = (config, *config.get("params", {}).values())
                weight_owners = (section["share"] for section in sections if "share" in section)
                live_names.update(self.layer_inputs[config["name"]], weight_owners)

        self.layers = []
        previous_name = "data"
        for config in reversed(live_layers):
            inputs = self.layer_inputs[config["name"]]
            config.pop("inputs", None)
            self.layers.append(config if inputs == [previous_name] else config | {"inputs": inputs})
            previous_name = config["name"]
        self.weights = {name: array for name, array in self.weights.items() if name.rpartition(".")[0] in live_names}

    def build_graph(self, input_shapes: Mapping[str, Shape], source: object) -> NetGraph:
        """Trace all layers. `source` is the imported file, for messages."""
        try:
            return NetGraph(list(map(Layer.from_config, self.layers)), input_shapes)
        except OptionError as error:
            raise InputError(f"{source}: {error}") from error
