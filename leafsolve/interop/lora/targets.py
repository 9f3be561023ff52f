"""Resolves the patterns of `lora.targets` to the layers of a pretrained model."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from leafsolve.base.errors import OptionError, format_suggestion
from leafsolve.layers import Convolution, Graph, Layer, Linear, Sequential
from leafsolve.layers.graph.heads import find_features
from leafsolve.layers.lora import list_targets
from leafsolve.net.graph import NetGraph
from leafsolve.net.node import Node

DEFAULT_TARGETS = "all-linear"
HEAD_NAMES = ("lm_head", "classifier")
# What transformers and timm call each projection of a Transformer block.
FOREIGN_NAMES = {
    "q_proj": ("attention.query", "attention.self.query", "attention.q_lin", "attn.q", "attn.c_attn", "attn.qkv"),
    "k_proj": ("attention.key", "attention.self.key", "attention.k_lin", "attn.k", "attn.c_attn", "attn.qkv"),
    "v_proj": ("attention.value", "attention.self.value", "attention.v_lin", "attn.v", "attn.c_attn", "attn.qkv"),
    "out_proj": ("self_attn.o_proj", "attention.output.dense", "attention.out_lin", "attn.o", "attn.c_proj"),
    "gate": ("mlp.gate_proj",),
    "linear1": ("mlp.up_proj", "intermediate.dense", "ffn.lin1", "mlp.c_fc", "mlp.fc1"),
    "linear2": ("mlp.down_proj", "output.dense", "ffn.lin2", "mlp.c_proj", "mlp.fc2"),
}


def resolve_targets(patterns: Sequence[str] | None, graph: NetGraph, layers: Mapping[str, Layer]) -> list[str]:
    """Return the names that `patterns` select. `layers` are the top-level layers of `graph` that are kept."""
    axis_counts: dict[str, int] = {}  # of the weight of each possible target
    for node in graph.all_nodes.values():
        if (node.ancestors[-1] if node.parent else node).name in layers and "#" not in node.name:
            layer = node.layer if node.parent else layers[node.name]  # `until` may truncate a Graph
            axis_counts |= {name: _count_axes(layer, key) for name, key in list_targets(layer, node.name).items()}
    head_names = _find_head_names(graph)
    selected: set[str] = set()
    for pattern in patterns or [DEFAULT_TARGETS]:
        if pattern == DEFAULT_TARGETS:
            selected.update(_select_defaults(axis_counts, head_names))
        else:
            selected.update(_match_pattern(pattern, list(axis_counts), head_names))
    return [name for name in axis_counts if name in selected]


def _count_axes(layer: Layer, weight_key: str) -> int:
    """Return 2 for the weight of a Linear layer or a matmul, and more for that of a convolution."""
    if isinstance(layer, Graph):
        return len(layer.definition.weights[weight_key].shape)
    return 2 if isinstance(layer, Linear) else 3


def _find_head_names(graph: NetGraph) -> list[str]:
    """Return the targets that form the output head: the last layer with weights, unless it is part of a block."""
    nodes: list[Node] = [node for node in graph.nodes.values() if node.parameters and not node.children]
    if not nodes or not all(isinstance(ancestor.layer, Sequential) for ancestor in nodes[-1].ancestors):
        return []
    name, layer = nodes[-1].name, nodes[-1].layer
    if isinstance(layer, Graph):
        body = layer.truncate_at(find_features(layer.definition)[0])
        return [target for target in list_targets(layer, name) if target not in list_targets(body, name)]
    return [name] if isinstance(layer, Linear | Convolution) else []


def _select_defaults(axis_counts: Mapping[str, int], head_names: Sequence[str]) -> list[str]:
    """Return the Linear layers except the head, or the convolutions if there are none."""
    names = [name for name in axis_counts if name not in head_names]
    if not names:
        hint = f"set targets to '{next(iter(axis_counts))}' to adapt its head" if axis_counts else "remove lora"
        raise OptionError(
            f"lora: the model has no Linear layer or ungrouped Convolution before its output head: {hint}", "lora"
        )
    return [name for name in names if axis_counts[name] == 2] or names


def _match_pattern(pattern: str, names: Sequence[str], head_names: Sequence[str]) -> list[str]:
    """Return the `names` that end in `pattern`, or else those whose name in another framework does."""

    def is_match(name: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")

    def list_foreign_names(name: str) -> list[str]:
        prefix, _, short_name = name.rpartition(".")
        block_name = prefix.removesuffix(".self_attn")
        aliases = HEAD_NAMES if name in head_names else FOREIGN_NAMES.get(short_name, ())
        return [f"{block_name}.{alias}" for alias in aliases]

    matches = list(filter(is_match, names)) or [name for name in names if any(map(is_match, list_foreign_names(name)))]
    if not matches:
        short_names = [name if name.rpartition(".")[2].isdigit() else name.rpartition(".")[2] for name in names]
        suggestion = format_suggestion(pattern, [DEFAULT_TARGETS, *(names if "." in pattern else short_names)])
        raise OptionError(
            f"lora.targets: '{pattern}' matches no Linear layer or ungrouped Convolution of the model {suggestion}",
            "lora", "targets",
        )  # fmt: skip
    return matches
