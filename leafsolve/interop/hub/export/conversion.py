"""Converts a model to the config and the tensors of the architecture of transformers that computes the same."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import LazyArray
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.interop.building import Config
from leafsolve.interop.hub import gpt2
from leafsolve.interop.hub.decoders import BLOCK_MODULES, VARIANTS
from leafsolve.interop.hub.export.decoder import Decoder
from leafsolve.interop.hub.export.matching import match_decoder, reject_node, require_options
from leafsolve.interop.hub.export.tensors import Module, WeightReader, add_zero_bias, concatenate_rows, transpose_matrix
from leafsolve.interop.hub.rope import describe_rotary_embedding
from leafsolve.interop.hub.text.tokenizers import is_qwen_tokenizer
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks.language import TokenInput

QKV_NAMES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT_NAME = "self_attn.out_proj"
MLP_NAMES = ("gate", "linear1", "linear2")


class HubModel(NamedTuple):
    config: dict[str, Any]  # as transformers 5 spells it
    tensors: Mapping[str, LazyArray]  # float32, with adapters merged
    encoder: TextEncoder


def convert_to_hub(model: ModelFile) -> HubModel:
    """Raises `InputError`, naming the layer, option or weight, unless `model` is a Llama, Mistral, Qwen or GPT-2."""
    inputs = model.preprocessing.inputs
    if not isinstance(inputs, TokenInput):
        raise InputError("this format is for language models: use --format onnx, or for adapters --format peft")
    reader = WeightReader(model)
    decoder = Decoder(match_decoder(model.graph), reader)
    config, modules = _convert_gpt2(decoder) if decoder.has_layer_norm else _convert_llama(decoder, inputs.text)
    reader.reject_unread_weights()
    modules |= {} if decoder.is_tied else {"lm_head": decoder.head}
    tensors = {f"{name}.{key}": tensor for name, module in modules.items() for key, tensor in module.items()}
    config |= {"vocab_size": decoder.vocabulary_size, "tie_word_embeddings": decoder.is_tied}
    return HubModel(config, tensors, inputs.text)


def _convert_llama(decoder: Decoder, encoder: TextEncoder) -> tuple[Config, dict[str, Module]]:
    if decoder.nodes.positions:
        reject_node(decoder.nodes.positions, "a decoder with RMSNorm has no position embedding: use rotary: true")
    if not decoder.attention.rotary:
        reject_node(decoder.nodes.blocks[0].attention, "a decoder with RMSNorm needs rotary: true")
    model_type = _select_model_type(decoder, encoder)
    variant = VARIANTS[model_type]
    bias_names = {"attention_bias": (*QKV_NAMES, OUT_NAME), "mlp_bias": MLP_NAMES}
    bias_options = {key: _has_bias(decoder, bias_names[key]) for key in variant.bias_keys}
    biased_names = [name for key, has_bias in bias_options.items() if has_bias for name in bias_names[key]]
    biased_names += QKV_NAMES if variant.has_qkv_bias else ()
    modules = {"model.embed_tokens": decoder.tokens}
    for index, block in enumerate(decoder.blocks):
        if not block.nodes.gate:
            reject_node(block.nodes.linear1, "a decoder with RMSNorm needs gated: true")
        for name, module in block.modules.items():
            if "bias" in module and name not in biased_names:
                node = getattr(block.nodes, name, block.nodes.attention)
                reject_node(node, f"the other options need the architecture {model_type}, whose {name} has no bias")
            modules[f"model.layers.{index}.{BLOCK_MODULES[name]}"] = (
                add_zero_bias(module) if name in biased_names else module
            )
    config = {
        "architectures": [f"{variant.class_prefix}ForCausalLM"],
        "model_type": model_type,
        "hidden_size": decoder.width,
        "intermediate_size": decoder.hidden_size,
        "num_hidden_layers": len(decoder.blocks),
        "num_attention_heads": decoder.attention.num_heads,
        "num_key_value_heads": decoder.kv_head_count,
        "head_dim": decoder.head_size,
        "hidden_act": decoder.activation,
        "rms_norm_eps": decoder.eps,
        "max_position_embeddings": encoder.max_length,
        "rope_parameters": describe_rotary_embedding(decoder.attention.rotary_base, decoder.attention.rotary_scaling),
    }
    return config | bias_options | _describe_windows(decoder, model_type), modules | {"model.norm": decoder.norm}


def _has_bias(decoder: Decoder, names: Iterable[str]) -> bool:
    return any("bias" in block.modules.get(name, ()) for name in names for block in decoder.blocks)


def _select_model_type(decoder: Decoder, encoder: TextEncoder) -> str:
    if decoder.attention.qk_norm:
        return "qwen3"
    has_other_bias = _has_bias(decoder, (OUT_NAME, *MLP_NAMES))
    # For qwen2, transformers replaces any tokenizer's normalizer and pre-tokenizer with Qwen's.
    if _has_bias(decoder, QKV_NAMES) and not has_other_bias and is_qwen_tokenizer(encoder.loaded_tokenizer):
        return "qwen2"
    has_window = any(block.sliding_window for block in decoder.blocks)
    return "mistral" if has_window or decoder.width % decoder.attention.num_heads else "llama"


def _describe_windows(decoder: Decoder, model_type: str) -> Config:
    """Return the keys for the sliding windows of the blocks, which must have one size."""
    windows = [block.sliding_window for block in decoder.blocks]
    window = next(filter(None, windows), None)
    for block in decoder.blocks:
        if block.sliding_window not in (window, None):
            reject_node(block.nodes.attention, f"sliding_window should be {window}, not {block.sliding_window}")
    layer_types = ["sliding_attention" if size else "full_attention" for size in windows]
    if model_type == "llama":
        return {}
    if model_type == "mistral":
        return {"sliding_window": window} | ({"layer_types": layer_types} if len(set(windows)) > 1 else {})
    return {
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "max_window_layers": windows.index(window) if window else len(windows),
        "layer_types": layer_types,
    }


def _convert_gpt2(decoder: Decoder) -> tuple[Config, dict[str, Module]]:
    head_count, names = decoder.attention.num_heads, gpt2.MODULES
    if not decoder.positions:
        reject_node(decoder.nodes.norm, "a decoder with LayerNorm needs a PositionEmbedding: otherwise use RMSNorm")
    if decoder.kv_head_count != head_count or decoder.head_size * head_count != decoder.width:
        reject_node(decoder.nodes.blocks[0].attention, "GPT-2 has no other num_kv_heads or head_size than the default")
    modules = {"transformer.wte": decoder.tokens, "transformer.wpe": decoder.positions}
    for index, block in enumerate(decoder.blocks):
        require_options(
            block.nodes.attention, "num_heads", "num_kv_heads", "head_size", "bias", "qkv_bias", causal=True
        )
        if block.nodes.gate:
            reject_node(block.nodes.gate, "a decoder with LayerNorm needs gated: false")
        parts = {name: add_zero_bias(module) for name, module in block.modules.items()}
        fused = {key: concatenate_rows([parts[name][key] for name in QKV_NAMES]) for key in ("weight", "bias")}
        linears = {
            names.in_proj[0]: fused,
            names.out_proj: parts[OUT_NAME],
            names.linear1: parts["linear1"],
            names.linear2: parts["linear2"],
        }
        block_modules = {
            name: module | {"weight": transpose_matrix(module["weight"])} for name, module in linears.items()
        }
        block_modules |= {names.norm1: parts["norm1"], names.norm2: parts["norm2"]}
        modules |= {f"transformer.{names.prefix}.{index}.{name}": module for name, module in block_modules.items()}
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_embd": decoder.width,
        "n_inner": decoder.hidden_size,
        "n_layer": len(decoder.blocks),
        "n_head": head_count,
        "n_positions": decoder.positions["weight"].shape[0],
        "activation_function": decoder.activation,
        "layer_norm_epsilon": decoder.eps,
    }
    return config, modules | {"transformer.ln_f": add_zero_bias(decoder.norm)}
