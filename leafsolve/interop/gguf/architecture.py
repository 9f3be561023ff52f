"""Writes the config of a decoder for transformers as llama.cpp's hyperparameters."""

import math
from collections.abc import Mapping
from typing import Any

from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import warn

Config = Mapping[str, Any]

ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}


def _create_error(feature: str) -> InputError:
    return InputError(f"GGUF export does not support {feature}. Use --format hub")


def select_architecture(config: Config) -> MODEL_ARCH:
    """Return the architecture in which llama.cpp computes what `config` describes."""
    model_type = config["model_type"]
    if model_type not in ARCHITECTURES:
        raise _create_error(f"the model type {model_type}, only {', '.join(ARCHITECTURES)}")
    if config["hidden_act"] != "silu":
        raise _create_error(f"the activation {config['hidden_act']}, only silu")
    if model_type == "qwen2" and config["head_dim"] * config["num_attention_heads"] != config["hidden_size"]:
        raise _create_error("a qwen2 model whose head_size is not its channel count over num_heads")
    if model_type == "qwen3" and config.get("attention_bias"):
        raise _create_error("a qwen3 model with biases")
    if config["rope_parameters"]["rope_type"] == "llama3" and ARCHITECTURES[model_type] != MODEL_ARCH.LLAMA:
        raise _create_error(f"a {model_type} model with the rotary scaling llama3")
    return ARCHITECTURES[model_type]


def _get_context_length(config: Config) -> int:
    """Return the number of positions within which a sliding window, which llama.cpp does not apply, has no effect."""
    length: int = config["max_position_embeddings"]
    window: int = config.get("sliding_window") or length
    if window < length:
        warn(f"llama.cpp applies no sliding window, so the file's context length is {window:,} instead of {length:,}")
    return min(window, length)


def _add_rotary_scaling(writer: GGUFWriter, rope: Config) -> None:
    """Add a linear or YaRN scaling. That of llama3 is a tensor."""
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        attention_factor = 1 + 0.1 * math.log(rope["factor"])
        defaults = {"attention_factor": attention_factor, "beta_fast": 32, "beta_slow": 1, "truncate": True}
        for key, default in defaults.items():
            if rope.get(key) is not None and not math.isclose(rope[key], default):
                raise _create_error(f"the rotary scaling yarn with {key} {rope[key]}, only {default}")


def add_hyperparameters(writer: GGUFWriter, config: Config) -> None:
    """Add the sizes and constants of `config` to `writer`."""
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(_get_context_length(config))
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    _add_rotary_scaling(writer, config["rope_parameters"])
