"""Finds the settings in which configs differ, and formats them for display."""

import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from leafsolve.config import Registered
from leafsolve.config.document import to_yaml
from leafsolve.config.options import to_plain_data
from leafsolve.config.registry import normalize_type_name
from leafsolve.storage.sweep_files import Settings


class _Leaf(NamedTuple):
    """A config value that is neither a mapping nor a list of mappings."""

    key: str  # dotted
    value: Any
    is_default: bool  # for the `type` of the mapping that holds it


def format_value(value: Any) -> str:
    """Format `value` in the syntax of `--set`."""
    if isinstance(value, dict | list):
        return to_yaml(value, flow=True, width=sys.maxsize).strip()
    return value if isinstance(value, str) else json.dumps(value)


def format_settings(settings: Settings) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def shorten_keys(keys: Collection[str]) -> dict[str, str]:
    """Map each key to its form without the section or a final `.type`, unless that makes two keys equal."""
    short_keys = {key: key.removesuffix(".type").split(".", 1)[-1] for key in keys}
    return short_keys if len(set(short_keys.values())) == len(short_keys) else {key: key for key in keys}


def find_differing_settings(configs: Sequence[Mapping[str, Any]]) -> list[Settings]:
    """Return, for each resolved config, its values of the keys in which any two configs differ.

    Defaults that differ only because the types do are omitted. Nets of different structure are one difference.
    """
    if len(configs) < 2:
        return [{} for _ in configs]
    if len({_get_structure(config.get("net")) for config in configs}) > 1:
        configs = _replace_nets_with_numbers(configs)
    leaves_by_config = [list(_walk_leaves(config, ())) for config in configs]
    all_settings = [{leaf.key: leaf.value for leaf in leaves} for leaves in leaves_by_config]
    non_default_keys = {leaf.key for leaves in leaves_by_config for leaf in leaves if not leaf.is_default}
    differing_keys = [
        key
        for key in dict.fromkeys(key for settings in all_settings for key in settings)
        if key in non_default_keys and any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)
    ]
    return [{key: settings[key] for key in differing_keys if key in settings} for settings in all_settings]


def _get_structure(layers: Any) -> tuple[Any, ...]:
    """Return the tree of layer names."""
    if not isinstance(layers, list):
        return ()
    return tuple(
        (layer.get("name"), _get_structure(layer.get("layers"))) for layer in layers if isinstance(layer, dict)
    )


def _replace_nets_with_numbers(configs: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Replace each distinct net with "#1", "#2" and so on. An empty config stays empty."""
    nets = [repr(config.get("net")) for config in configs]
    numbers = {net: number for number, net in enumerate(dict.fromkeys(nets), 1)}
    return [config and {**config, "net": f"#{numbers[net]}"} for config, net in zip(configs, nets, strict=True)]


def _walk_leaves(node: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[_Leaf]:
    """Yield the leaves under `node`. Items of a list of mappings are keyed by name, or else by index."""
    defaults = _get_type_defaults(node, path)
    for key, value in node.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {item.get("name") or str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _walk_leaves(value, (*path, key))
        else:
            yield _Leaf(".".join((*path, key)), value, key in defaults and defaults[key] == value)


def _get_type_defaults(node: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Return the default options of the layer, policy or solver that `node` describes, if its type is registered."""
    from leafsolve.layers import Layer
    from leafsolve.solvers import ISolver, Policy

    if "type" not in node:
        return {}
    family: type[Registered] = Layer if "net" in path[:1] else Policy if "lr_policy" in path[-1:] else ISolver
    cls = family.get_registry().get(normalize_type_name(str(node["type"])))
    return {name: to_plain_data(field.default) for name, field in cls.get_fields().items()} if cls else {}
