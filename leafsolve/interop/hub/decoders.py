"""Llama (Touvron et al., 2023), and its variants Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from leafsolve.interop.building import Config, NetBuilder, reject_if
from leafsolve.interop.hub import blocks
from leafsolve.interop.hub.declaration import Architecture, Declaration, ModelInputs
from leafsolve.interop.hub.generation import load_generation_encoder
from leafsolve.interop.hub.heads import get_head_name
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.rope import read_rotary_options
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.state_dict import StateDict
from leafsolve.ops import Shape
from leafsolve.tasks.language import TokenInput

MAX_TRACED_LENGTH = 512  # tokens; the net is traced again for longer inputs
DEFAULT_WINDOW = 4096
DEFAULT_FULL_BLOCK_COUNT = 28  # Qwen's max_window_layers
TOKEN_TABLE = "embed_tokens.weight"
BLOCK_MODULES = {  # the checkpoint's name for each sublayer of a Transformer
    "norm1": "input_layernorm",
    **{f"self_attn.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm")},
    "self_attn.out_proj": "self_attn.o_proj",
    "norm2": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "linear1": "mlp.up_proj",
    "linear2": "mlp.down_proj",
}
NO_EFFECT_KEYS = (
    "attention_dropout",
    "pretraining_tp",  # changes only the order of sums
    *("is_llama_config", "max_sequence_length", "_flash_attn_2_enabled"),  # which transformers does not read
)


class Variant(NamedTuple):
    """What a model type changes in Llama."""

    class_prefix: str  # of its classes in transformers
    defaults: Mapping[str, Any]  # of the keys of config.json
    tokenizer_class: str = "PreTrainedTokenizer"
    overrides_tokenizer_class: bool = False  # whether transformers ignores the class that the model names
    bias_keys: tuple[str, ...] = ()  # those that it reads
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    windows: Literal["none", "all", "last"] = "none"  # the blocks that have a sliding window by default


LLAMA_DEFAULTS = {
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_key_value_heads": None,
    "head_dim": None,
    "eos_token_id": 2,
}
MISTRAL_DEFAULTS = {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "eos_token_id": None,
}
VARIANTS = {
    "llama": Variant("Llama", LLAMA_DEFAULTS, bias_keys=("attention_bias", "mlp_bias")),
    "mistral": Variant("Mistral", LLAMA_DEFAULTS | MISTRAL_DEFAULTS, overrides_tokenizer_class=True, windows="all"),
    "qwen2": Variant(
        "Qwen2", QWEN_DEFAULTS, "Qwen2Tokenizer", overrides_tokenizer_class=True, has_qkv_bias=True, windows="last"
    ),
    "qwen3": Variant(
        "Qwen3",
        QWEN_DEFAULTS | {"head_dim": 128},
        "Qwen2Tokenizer",
        bias_keys=("attention_bias",),
        has_qk_norm=True,
        windows="last",
    ),
}


def read_block_options(config: Settings, variant: Variant) -> Config:
    """Return the options of the Transformer layer that holds all blocks."""

    def read_size(key: str) -> Any:
        return config.get(key, variant.defaults[key], PositiveInt | None) or None

    block_count = config.get("num_hidden_layers", 32, PositiveInt)
    head_count = config.get("num_attention_heads", 32, PositiveInt)
    attention_bias = _read_bias(config, variant, "attention_bias", variant.has_qkv_bias)
    mlp_bias = _read_bias(config, variant, "mlp_bias")
    windows = _read_windows(config, variant, block_count)
    common_window = windows[0] if len(set(windows)) == 1 else None
    sublayers: dict[str, Config] = {}
    for index, window in enumerate(windows):
        overrides: Config = {"bias": attention_bias} if attention_bias != mlp_bias else {}
        if overrides := overrides | ({"sliding_window": window} if window != common_window else {}):
            sublayers[f"{index}.self_attn" if block_count > 1 else "self_attn"] = overrides
    return {
        "repeat": block_count,
        "num_heads": head_count,
        "num_kv_heads": read_size("num_key_value_heads") or head_count,
        "head_size": read_size("head_dim") or config.get("hidden_size", 4096, PositiveInt) // head_count,
        "hidden": config.get("intermediate_size", variant.defaults["intermediate_size"], PositiveInt),
        "causal": True,
        "sliding_window": common_window,
        "rotary": True,
        **read_rotary_options(config, _read_context_length(config, variant)),
        "qk_norm": variant.has_qk_norm,
        "gated": True,
        "activation": config.choose("hidden_act", "silu", blocks.ACTIVATIONS),
        "norm": "rms",
        "eps": config.get("rms_norm_eps", 1e-6, PositiveFloat),
        "bias": mlp_bias,
        "qkv_bias": variant.has_qkv_bias or None,
        **({"sublayers": sublayers} if sublayers else {}),
    }


def _read_context_length(config: Settings, variant: Variant) -> int:
    return int(config.get("max_position_embeddings", variant.defaults["max_position_embeddings"], PositiveInt))


def _read_bias(config: Settings, variant: Variant, key: str, implied_value: bool = False) -> bool:
    """Return the value of a bias key. If the model type does not read it, it may only be `implied_value`."""
    if key in variant.bias_keys:
        return config.get(key, False)
    config.require(key, implied_value)
    return False


def _read_windows(config: Settings, variant: Variant, block_count: int) -> list[int | None]:
    """Return the sliding window of each block."""
    if variant.windows == "none":
        config.require("sliding_window", None)
        return [None] * block_count
    window, first_index = config.get("sliding_window", DEFAULT_WINDOW, NonNegativeInt | None), 0
    if variant.windows == "last":
        window = window if config.get("use_sliding_window", False) else None
        first_index = config.get("max_window_layers", DEFAULT_FULL_BLOCK_COUNT, NonNegativeInt)
    if window == 0:
        config.reject("sliding_window", "should be positive")
    layer_types = config.get("layer_types", None, list[Literal["full_attention", "sliding_attention"]] | None)
    if layer_types and len(layer_types) != block_count:
        config.reject("layer_types", f"num_hidden_layers is {block_count}")
    elif layer_types:
        if "sliding_attention" in layer_types and not window:
            config.reject("layer_types", "the model has no sliding_window")
        return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]
    return [window if index >= first_index else None for index in range(block_count)]


def declare_decoder(repository: Repository, variant: Variant) -> Declaration:
    config = repository.config
    reject_if(
        config.get("quantization_config", None, Any) or config.get("quantization", None, Any),
        "quantized weights: use the unquantized model, which `dtype: int8` on a Pretrained layer stores in 8 bits",
    )
    config.ignore(*NO_EFFECT_KEYS)
    for key in ("rope_interleaved", "use_mrope"):
        config.require(key, False)
    config.match_tensor("vocab_size", TOKEN_TABLE, 0)
    config.match_tensor("hidden_size", TOKEN_TABLE, 1)
    if get_head_name(config) not in ("", "CausalLM"):
        config.reject("architectures", f"supported: {variant.class_prefix}ForCausalLM, {variant.class_prefix}Model")
    repository.ignore_files("params.json", "consolidated*.safetensors*")  # a copy for Mistral's own runtime
    is_tied = config.get("tie_word_embeddings", False)
    options = read_block_options(config, variant)
    encoder = load_generation_encoder(
        repository,
        _read_context_length(config, variant),
        variant.defaults["eos_token_id"],
        variant.tokenizer_class,
        variant.overrides_tokenizer_class,
    )

    def build_net(builder: NetBuilder, state_dict: StateDict) -> None:
        token_table = state_dict.pop_matrix(TOKEN_TABLE)
        blocks.add_token_embedding(builder, token_table)
        builder.add_layer("Transformer", "blocks", **options)
        for index in range(options["repeat"]):
            block = f"blocks.{index}" if options["repeat"] > 1 else "blocks"
            state_dict.discard(f"layers.{index}.self_attn.rotary_emb.inv_freq")  # which older versions saved
            for name, module in BLOCK_MODULES.items():
                if variant.has_qk_norm or not name.endswith("_norm"):
                    builder.set_weights(f"{block}.{name}", **state_dict.pop_module(f"layers.{index}.{module}"))
        builder.set_weights(builder.add_layer("RMSNorm", "norm", eps=options["eps"]), **state_dict.pop_module("norm"))
        blocks.add_language_head(builder, state_dict, token_table, is_tied)

    shapes: dict[str, Shape] = {"data": (1, min(encoder.length, MAX_TRACED_LENGTH))}
    return Declaration(ModelInputs(TokenInput(text=encoder, any_length=True), shapes), build_net, "model")


ARCHITECTURES: dict[str, Architecture] = {
    name: partial(declare_decoder, variant=variant) for name, variant in VARIANTS.items()
}
