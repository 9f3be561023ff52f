"""Adds the products of a model's adapters to the weights that they adapt."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.layers import Attention
from leafsolve.layers.lora import get_adapters
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node
from leafsolve.storage.model_file import ModelFile

PACKED_PROJECTIONS = ("q_proj", "k_proj", "v_proj")  # in the order of their rows in `in_proj_weight`


class WeightUpdate(NamedTuple):
    """The update `scale` · B A of consecutive rows of a weight. A and B are given by their saved names."""

    first_row: int
    a_name: str
    b_name: str
    scale: float


def list_updates(graph: NetGraph) -> dict[str, list[WeightUpdate]]:
    """Return the updates of each weight that has adapters, by its saved name."""
    updates: dict[str, list[WeightUpdate]] = {}
    for node in graph.all_nodes.values():
        for weight_name, update in _iterate_updates(node):
            if update not in updates.setdefault(weight_name, []):  # layers may share a weight and its adapters
                updates[weight_name].append(update)
    return updates


def _iterate_updates(node: Node) -> Iterator[tuple[str, WeightUpdate]]:
    for adapter in get_adapters(node.layer):
        a, b = (node.parameters[key] for key in adapter.keys)
        weight, first_row = node.parameters.get(adapter.weight_key), 0
        if weight is None:
            if not (node.parent and isinstance(node.parent.layer, Attention)):
                raise InputError(f"cannot merge the adapter of {node.name}, whose weight another layer computes")
            weight = node.parent.parameters["in_proj_weight"]
            first_row = PACKED_PROJECTIONS.index(node.parent.get_relative_name(node.name)) * b.shape[0]
        yield weight.name, WeightUpdate(first_row, a.name, b.name, adapter.options.scale)


def _validate_shared_weights(graph: NetGraph, updates: Mapping[str, list[WeightUpdate]]) -> None:
    """Raise `InputError` if layers share a weight but not its adapters, so that no single merged weight exists."""
    for node in graph.all_nodes.values():
        inner_nodes = [node, *node.walk_descendants()]
        for key, parameter in node.parameters.items():
            if parameter.name in updates and (not node.children or "." not in key):
                applied = {update for inner in inner_nodes for _, update in _iterate_updates(inner)}
                if not applied.issuperset(updates[parameter.name]):
                    raise InputError(
                        f"cannot merge the adapters of {parameter.name}, since the layer {node.name} shares that "
                        "weight without them: export the adapters alone with --format peft"
                    )


class _MergedWeights(Mapping[str, StoredArray]):
    """`weights` without adapters. Each lookup of an adapted weight computes it, in float32."""

    def __init__(self, weights: Mapping[str, StoredArray], updates: Mapping[str, list[WeightUpdate]]) -> None:
        self._weights = weights
        self._updates = updates
        adapter_names = {name for group in updates.values() for u in group for name in (u.a_name, u.b_name)}
        self._names = dict.fromkeys(name for name in weights if name not in adapter_names)

    def __getitem__(self, name: str) -> StoredArray:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._updates:
            return self._weights[name]
        weight = np.asarray(self._weights[name], np.float32).copy()
        for first_row, a_name, b_name, scale in self._updates[name]:
            a, b = (np.asarray(self._weights[key], np.float32) for key in (a_name, b_name))
            weight[first_row : first_row + len(b)] += np.tensordot(scale * b.reshape(len(b), -1), a, 1)
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def merge_adapters(model: ModelFile) -> Mapping[str, StoredArray]:
    """Return the weights with which the net of `model` computes the same without `lora`, as a lazy mapping."""
    updates = list_updates(model.graph)
    _validate_shared_weights(model.graph, updates)
    return _MergedWeights(model.weights, updates)
