"""Writes the files from which transformers loads a language model and its tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from leafsolve.base.files import write_atomically
from leafsolve.base.safetensors_writer import write_safetensors
from leafsolve.base.stored_arrays import LazyArray, StoredArray, round_to_float16
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.interop.building import Config
from leafsolve.interop.hub.chat_templates import TEMPLATE_FILES
from leafsolve.interop.hub.download import CONFIG_FILE
from leafsolve.interop.hub.export.conversion import convert_to_hub
from leafsolve.interop.hub.generation import GENERATION_FILE
from leafsolve.interop.hub.repository import WEIGHTS_FILE
from leafsolve.interop.hub.text import tokenizers
from leafsolve.interop.hub.text.special_tokens import ROLES
from leafsolve.storage.model_file import ModelFile


def export_hub(model: ModelFile, directory: Path, dtype: str) -> None:
    """Write `model` to the empty `directory`, with its adapters merged and its weights in `dtype`."""
    config, tensors, encoder = convert_to_hub(model)
    token_ids = {"bos_token_id": _find_token_id(encoder, "bos_token"), "eos_token_id": encoder.stop}
    _write_json(directory / CONFIG_FILE, _to_compatible_config(config, dtype) | token_ids)
    token_ids["pad_token_id"] = _find_token_id(encoder, "pad_token")
    _write_json(directory / GENERATION_FILE, token_ids | _describe_sampling(encoder))
    write_tokenizer(encoder, directory)
    converted = {name: _convert_dtype(tensor, name, dtype) for name, tensor in tensors.items()}
    write_safetensors(directory / WEIGHTS_FILE, converted, {"format": "pt"})


def write_tokenizer(encoder: TextEncoder, directory: Path) -> None:
    """Write the tokenizer and the chat templates of `encoder` to `directory`."""
    tokens = encoder.all_special_tokens
    extra_tokens = {role: content for role, content in tokens.items() if role not in ROLES}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": encoder.max_length,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": bool(encoder.split_special_tokens),
        **{role: content for role, content in tokens.items() if role in ROLES},
        **({"extra_special_tokens": extra_tokens} if extra_tokens else {}),
    }
    _write_json(directory / tokenizers.CONFIG_FILE, config)
    write_atomically(directory / tokenizers.SERIALIZED_FILE, encoder.tokenizer.encode())
    if template := encoder.chat_template:
        for name, source in template.named_sources.items():
            (directory / TEMPLATE_FILES[name]).parent.mkdir(exist_ok=True)
            write_atomically(directory / TEMPLATE_FILES[name], source.encode())


def _to_compatible_config(config: Config, dtype: str) -> Config:
    """Return `config` in the spelling of transformers 4, which ignores `rope_parameters`. Version 5 reads both."""
    config = config | {"dtype": dtype, "torch_dtype": dtype}
    if rope := dict(config.pop("rope_parameters", {})):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return config


def _find_token_id(encoder: TextEncoder, role: str) -> Any:
    content = encoder.all_special_tokens.get(role)
    return encoder.loaded_tokenizer.token_to_id(content) if content else None


def _describe_sampling(encoder: TextEncoder) -> Config:
    settings = encoder.sampling.to_config() if encoder.sampling else {}
    if settings.get("temperature") == 0:
        del settings["temperature"]
        return settings | {"do_sample": False}
    return settings | ({"do_sample": True} if settings.keys() - {"repetition_penalty"} else {})


def _convert_dtype(tensor: LazyArray, name: str, dtype: str) -> StoredArray:
    if dtype == "bfloat16":
        return LazyArray(tensor.shape, np.dtype(ml_dtypes.bfloat16), lambda rows: tensor[rows].astype(dtype))
    return round_to_float16(tensor, name) if dtype == "float16" else tensor


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")
