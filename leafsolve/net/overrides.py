"""Applies the options that address sublayers and their parameters by name: `sublayers`, `params` and `lora`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from leafsolve.base.errors import OptionError, config_path_context, format_suggestion, wrap_plugin_errors
from leafsolve.config.options import to_plain_data
from leafsolve.layers.base import Layer, LayerOverride
from leafsolve.layers.containers import NetReference
from leafsolve.layers.lora import add_adapters, get_adapters, list_targets
from leafsolve.net.node import Node, locate_errors
from leafsolve.params import ParamOptions

MERGED_OPTIONS = ("params", "sublayers")  # an override adds to these mappings, and replaces other options


def match_keys(keys: Iterable[str], name: str) -> list[str]:
    """Return the `keys` that match `name` in order of precedence: patterns by increasing length, then `name` itself."""
    matches = [key for key in keys if key == name or fnmatchcase(name, key)]
    return sorted(matches, key=lambda key: (key == name, len(key), key))


def suggest_key(key: str, names: Collection[str]) -> str:
    """Return a parenthesized hint for a `key` that matches none of `names`. A prefix of names needs a wildcard."""
    if any(match_keys([f"{key}.*"], name) for name in names):
        return f"(did you mean '{key}.*'?)"
    return format_suggestion(key, names)


def _match_layer_keys(keys: Iterable[str], name: str, ancestor_names: Sequence[str]) -> list[str]:
    """Return the `keys` that match the layer `name` and none of its ancestors, so that no override is recursive."""
    return [key for key in match_keys(keys, name) if not any(match_keys([key], other) for other in ancestor_names)]


def apply_override(layer: Layer, override: LayerOverride) -> Layer:
    """Return a new layer with the type and options of `override`. It keeps those options of `layer` that it accepts."""
    changes = dict(override.options)
    for name in MERGED_OPTIONS:
        if isinstance(changes.get(name), Mapping):
            changes[name] = {**getattr(layer, name), **changes[name]}

    if override.layer_type is None and changes.keys() <= Layer.get_fields().keys():
        result = layer.copy_unbound({nested: nested for nested in layer.walk_nested_layers()})
        for name, value in changes.items():
            setattr(result, name, value)
        return result

    layer_type = override.layer_type or type(layer)
    inherited: dict[str, Any] = {
        name: getattr(layer, name)
        for name, field in layer.get_fields().items()
        if name in layer_type.get_fields() and to_plain_data(getattr(layer, name)) != to_plain_data(field.default)
    }
    with wrap_plugin_errors(f"layer {layer_type.__name__}", layer_type):
        result = layer_type(**inherited | changes)
    for nested in (result, *result.walk_nested_layers()):
        if isinstance(nested, NetReference):  # a model file could not be made self-contained
            raise OptionError(f"sublayers cannot add or reconfigure a {type(nested).__name__}: list it in the net")
    return result


def resolve_layer(layer: Layer, name: str, parent: Node | None) -> Layer:
    """Return `layer`, to be named `name` under `parent`, after its ancestors' overrides. Outer ones take precedence."""
    ancestors = [parent, *parent.ancestors] if parent else []
    for depth, ancestor in enumerate(ancestors):
        overrides = ancestor.layer.sublayers
        intermediate_names = [ancestor.get_relative_name(node.name) for node in ancestors[:depth]]
        for key in _match_layer_keys(overrides, ancestor.get_relative_name(name), intermediate_names):
            with locate_errors(name, (*ancestor.config_path, "sublayers", key)):
                layer = apply_override(layer, overrides[key])
    holders = {ancestor.name: ancestor.lora for ancestor in ancestors if ancestor.lora}
    if not holders:
        return layer
    with locate_errors(name, ancestors[-1].config_path):
        return add_adapters(layer, name, holders)


def _find_adapter_holder(node: Node, key: str) -> Node | None:
    """Return the ancestor whose `lora` adds the parameter `key` to `node`, if any."""
    names = [adapter.holder_name for adapter in get_adapters(node.layer) if key in adapter.keys]
    return next((ancestor for ancestor in node.ancestors if ancestor.name in names), None)


def _list_holders(node: Node, key: str) -> list[Node]:
    """Return the nodes whose options apply to the parameter `key` of `node`. A model's do not apply to its adapters."""
    innermost = _find_adapter_holder(node, key) or node
    return [innermost, *innermost.ancestors]


def resolve_multipliers(node: Node, key: str) -> tuple[float, float]:
    """Return the products of the `lr_mult` and of the `decay_mult` of the layers that hold the parameter `key`."""
    layers = [holder.layer for holder in reversed(_list_holders(node, key))]
    return math.prod(layer.lr_mult for layer in layers), math.prod(layer.decay_mult for layer in layers)


def _resolve_owner(node: Node, adapter_holder: Node | None) -> str:
    """Return the owner of a parameter of `node`. A layer shares adapters only with a layer that has them."""
    if (
        adapter_holder
        and adapter_holder.lora
        and node.owner != node.name
        and adapter_holder.name == adapter_holder.owner
    ):
        prefix = f"{adapter_holder.get_relative_name(node.owner)}."
        if not any(f"{target}.".startswith(prefix) for target in adapter_holder.lora.targets or ()):
            return node.name
    return node.owner


def resolve_param_options(node: Node, key: str) -> tuple[ParamOptions, str]:
    """Return the options of the parameter `key` of `node`, and its saved name.

    The node and each ancestor contribute the entry of their `params` that matches with the highest precedence.
    An ancestor with `lora` freezes all but its adapters, unless that entry sets `lr_mult`.
    """
    options = ParamOptions()
    adapter_holder = _find_adapter_holder(node, key)
    parameter_name = f"{_resolve_owner(node, adapter_holder)}.{key}"
    for holder in _list_holders(node, key):
        is_frozen = holder.lora is not None and holder is not adapter_holder
        relative_name = holder.get_relative_name(f"{node.name}.{key}")
        if matches := match_keys(holder.layer.params, relative_name):
            entry = holder.layer.params[matches[-1]]
            options = options.merge(entry)
            if entry.share:
                parameter_name = f"{holder.namespace}{entry.share}.{relative_name}"
            is_frozen = is_frozen and "lr_mult" not in entry.model_fields_set
        if is_frozen:
            options = options.model_copy(update={"lr_mult": 0.0})
    return options, parameter_name


def resolve_matrix_dtype(node: Node) -> str:
    """Return the `dtype` of the layer, such as a Pretrained, that encloses `node`."""
    references = (holder.layer for holder in node.ancestors if isinstance(holder.layer, NetReference))
    return next((layer.dtype for layer in references), "auto")


def validate_overrides(node: Node) -> None:
    """Raise `OptionError` if a multiplier, `share`, or a key of `params` or `sublayers` has no effect on `node`."""
    layer = node.layer
    for option in ("lr_mult", "decay_mult", "params", "share"):
        if getattr(layer, option) == layer.get_fields()[option].default:
            continue
        if not node.parameters:
            raise OptionError(f"{option} does not apply: the layer has no weights of its own", option)
        if layer.share and option != "share":
            raise OptionError(f"{option} belongs on {node.owner}, whose weights this layer shares", option)

    has_frozen_matrix = any(parameter.is_frozen_matrix for parameter in node.parameters.values())
    if isinstance(layer, NetReference) and layer.dtype != "auto" and not has_frozen_matrix:
        raise OptionError(
            f"dtype {layer.dtype} applies to frozen matrices, and the layer has none: set lora or lr_mult: 0, "
            "or remove dtype",
            "dtype",
        )

    for key, options in layer.params.items():
        if not any(match_keys([key], name) for name in node.parameters):
            raise OptionError(f"has no tensor '{key}' {suggest_key(key, node.parameters)}", "params", key)
        parameter = node.parameters.get(key)
        if parameter and not options.share and parameter.name != f"{node.owner}.{key}":
            raise OptionError(f"{key} is shared: its options belong on {parameter.name}", "params", key)

    for key in layer.sublayers:
        names = [node.get_relative_name(descendant.name) for descendant in node.walk_descendants()]
        if not any(match_keys([key], name) for name in names):
            raise OptionError(f"has no sublayer '{key}' {suggest_key(key, names)}", "sublayers", key)

    if node.lora:
        _validate_adapters(node, node.lora.targets or [])


def _validate_adapters(holder: Node, targets: Sequence[str]) -> None:
    """Raise `OptionError` unless each of the `targets` of `holder` has received its adapter."""
    if not targets:
        raise OptionError("lora needs targets, with the exact name of each layer, except on Pretrained", "lora")
    adapted_names = {
        holder.get_relative_name(target)
        for node in holder.walk_descendants()
        if get_adapters(node.layer)
        for target in list_targets(node.layer, node.name)
    }
    for target in targets:
        if target not in adapted_names:
            message = f"lora: the target {target} is no Linear layer or ungrouped Convolution: list others in targets"
            raise OptionError(message, "lora", "targets")


def override_layers(
    top_level_layers: Sequence[Layer], nodes: Mapping[str, Node], overrides: Mapping[str, LayerOverride]
) -> list[Layer]:
    """Return `top_level_layers`, with `overrides` applied to those of their `nodes` whose full names they match."""
    layers = {layer.get_name(position): layer for position, layer in enumerate(top_level_layers, 1)}
    unused_keys = dict.fromkeys(overrides)
    for name, node in nodes.items():
        for key in _match_layer_keys(overrides, name, [ancestor.name for ancestor in node.ancestors]):
            unused_keys.pop(key, None)
            override = overrides[key]
            root = node.ancestors[-1] if node.ancestors else node
            if root is not node:
                relative_name = root.get_relative_name(name)
                previous = layers[root.name].sublayers.get(relative_name, LayerOverride(None, {}))
                merged = LayerOverride(override.layer_type or previous.layer_type, previous.options | override.options)
                override = LayerOverride(None, {"sublayers": {relative_name: merged}})
            with config_path_context(subject=f"layer {name}"):
                layers[root.name] = apply_override(layers[root.name], override)
            layers[root.name].name = root.name  # the default name would follow the type
    for key in unused_keys:
        raise OptionError(f"the net has no layer '{key}' {suggest_key(key, nodes)}")
    return list(layers.values())
