"""Writes a model's adapters as PEFT does, for the hub checkpoint that they were trained on."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.safetensors_writer import write_safetensors
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.terminal import format_list
from leafsolve.interop.lora.base_record import BaseRecord
from leafsolve.interop.lora.merging import WeightUpdate, list_updates
from leafsolve.layers.lora_options import ResolvedLora
from leafsolve.net.node import Node
from leafsolve.storage.model_file import ModelFile
from leafsolve.storage.origin import HubOrigin, HubTensor

CAUSAL_SUFFIXES = ("ForCausalLM", "LMHeadModel")  # of the classes in transformers that generate text
RENAMED_PREFIXES = ("ViT", "Dinov2")  # of the classes whose modules transformers 5 names unlike their checkpoints
WHOLE_MODEL_HINT = "export the whole model, with --format onnx or, for a language model, --format hub"


class Factors(NamedTuple):
    """The update `scale` · `b` `a` of one module of the checkpoint."""

    a: Array
    b: Array
    scale: float


def export_peft(model: ModelFile, directory: Path) -> None:
    """Write `adapter_config.json` and `adapter_model.safetensors` into `directory`."""
    holders = [(node, node.lora) for node in model.graph.all_nodes.values() if node.lora]
    if not holders:
        raise InputError(f"the model has no adapters: train it with lora on Pretrained, or {WHOLE_MODEL_HINT}")
    base_node, record = _find_base(holders)
    if (architecture := record.origin.architecture or "").startswith(RENAMED_PREFIXES):
        raise InputError(
            f"the module names of {architecture} depend on the version of transformers, so PEFT could skip adapters: "
            "export the whole model as ONNX"
        )
    updates = list_updates(model.graph)
    _validate_other_weights(model, base_node, record, updates)
    options = holders[0][1]
    modules = _collect_modules(model.weights, base_node, record.origin, updates)
    factors = {name: _concatenate_factors(parts, options.scale) for name, parts in modules.items()}
    tensors = {
        f"base_model.model.{name}.lora_{matrix_name}.weight": matrix
        for name, (a, b, _) in factors.items()
        for matrix_name, matrix in (("A", a), ("B", b))
    }
    write_safetensors(directory / "adapter_model.safetensors", tensors, {"format": "pt"})
    config = _create_config(record.origin, options, {name: len(a) for name, (a, *_) in factors.items()})
    (directory / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _find_base(holders: Sequence[tuple[Node, ResolvedLora]]) -> tuple[Node, BaseRecord]:
    """Return the net among `holders` that is a hub checkpoint, and its record."""
    for node, options in holders:
        if options.base:
            return node, BaseRecord.from_config(options.base)
    raise InputError(
        f"the adapters of {holders[0][0].name} belong to no unchanged checkpoint in the hub's layout, so PEFT has no "
        f"base model for them: {WHOLE_MODEL_HINT}"
    )


def _validate_other_weights(
    model: ModelFile, base_node: Node, record: BaseRecord, updates: Mapping[str, Sequence[WeightUpdate]]
) -> None:
    """Raise `InputError` unless the model is the checkpoint of `record` and adapters."""
    if changed_nodes := [node.name for node in (base_node, *base_node.ancestors) if node.layer.sublayers]:
        raise InputError(f"a PEFT adapter cannot hold the sublayers of {changed_nodes[0]}: {WHOLE_MODEL_HINT}")
    prefix = f"{base_node.name}."
    adapter_names = {name for group in updates.values() for update in group for name in (update.a_name, update.b_name)}
    names = [name for name in model.weights if name not in adapter_names and not name.startswith(f"{prefix}data.")]
    base_weights = {name.removeprefix(prefix): model.weights[name] for name in names if name.startswith(prefix)}
    changed_names = {prefix + name for name in record.find_changed_weights(base_weights)}
    changed_names.update(
        name for name in names if model.graph.parameters[name].is_trained or not name.startswith(prefix)
    )
    if changed_names:
        raise InputError(
            f"a PEFT adapter for {record.origin.model} cannot hold the new or trained weights "
            f"{format_list(sorted(changed_names))}: {WHOLE_MODEL_HINT}"
        )


def _collect_modules(
    weights: Mapping[str, StoredArray],
    base_node: Node,
    origin: HubOrigin,
    updates: Mapping[str, Sequence[WeightUpdate]],
) -> dict[str, list[Factors]]:
    """Return the updates of each module of the checkpoint, by its name in transformers."""
    modules: dict[str, list[Factors]] = defaultdict(list)
    for weight_name, weight_updates in updates.items():
        for update in weight_updates:
            tensor = origin.tensors.get(base_node.get_relative_name(weight_name))
            if tensor and not update.a_name.startswith(weight_name.rpartition(".")[0] + "."):  # a tied output head
                tensor = tensor.model_copy(update={"names": ["lm_head.weight"]}) if _is_causal(origin) else None
            if tensor is None or not all(name.endswith(".weight") for name in tensor.names):
                raise InputError(
                    f"{update.a_name} adapts no module of {origin.model}: leave its layer out of lora.targets, or "
                    f"{WHOLE_MODEL_HINT}"
                )
            for name, factors in _split_update(weights, update, tensor):
                modules[_get_module_name(name, origin)].append(factors)
    return modules


def _split_update(
    weights: Mapping[str, StoredArray], update: WeightUpdate, tensor: HubTensor
) -> Iterator[tuple[str, Factors]]:
    """Yield the part of `update` for each of the tensors of `tensor` whose rows it covers, in that tensor's shape."""
    a, b = (np.asarray(weights[name], np.float32) for name in (update.a_name, update.b_name))
    row_count, *input_shape = tensor.shape[::-1] if tensor.is_transposed else tensor.shape
    all_rows = np.zeros((row_count * len(tensor.names), len(a), *[1] * (len(input_shape) - 1)), np.float32)
    all_rows[update.first_row : update.first_row + len(b)] = b.reshape(len(b), *all_rows.shape[1:])
    for index, name in enumerate(tensor.names):
        start, stop = index * row_count, (index + 1) * row_count
        if start < update.first_row + len(b) and update.first_row < stop:
            yield name, Factors(a.reshape(len(a), *input_shape), all_rows[start:stop], update.scale)


def _concatenate_factors(parts: Sequence[Factors], scale: float) -> Factors:
    """Return the sum of `parts` as one update with `scale`, whose rank is the sum of theirs."""
    b = np.concatenate([part.b * np.float32(part.scale / scale) for part in parts], axis=1)
    return Factors(np.concatenate([part.a for part in parts]), b, scale)


def _is_causal(origin: HubOrigin) -> bool:
    return (origin.architecture or "").endswith(CAUSAL_SUFFIXES)


def _get_module_name(tensor_name: str, origin: HubOrigin) -> str:
    """GPT-2's checkpoints lack the prefix that their class has."""
    lacks_prefix = origin.architecture == "GPT2LMHeadModel" and tensor_name.startswith("h.")
    return "transformer." * lacks_prefix + tensor_name.removesuffix(".weight")


def _create_config(origin: HubOrigin, options: ResolvedLora, ranks: Mapping[str, int]) -> dict[str, Any]:
    """Return the fields of PEFT's `LoraConfig`, for modules of `ranks` that all have the scale of `options`."""

    def compute_alpha(rank: int) -> float:
        alpha = (options.alpha or 2 * options.rank) * rank / options.rank
        return int(alpha) if alpha.is_integer() else alpha

    default_rank = min(ranks.values())
    other_ranks = {name: rank for name, rank in ranks.items() if rank != default_rank}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if _is_causal(origin) else None,
        "base_model_name_or_path": origin.model,
        "revision": origin.revision,
        "target_modules": list(ranks),
        "r": default_rank,
        "lora_alpha": compute_alpha(default_rank),
        "rank_pattern": other_ranks,
        "alpha_pattern": {name: compute_alpha(rank) for name, rank in other_ranks.items()},
        "lora_dropout": options.dropout,
        "fan_in_fan_out": any(tensor.is_transposed for tensor in origin.tensors.values()),
        "bias": "none",
        "inference_mode": True,
    }
