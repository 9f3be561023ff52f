"""The keys that transformers, in any of its versions, writes to the config.json of every architecture."""

from typing import Any

from leafsolve.interop.hub.settings import Settings

NO_EFFECT_KEYS = (
    # Provenance
    *("transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "finetuning_task", "language", "name"),
    *("transformers.js_config", "unsloth_version", "unsloth_fixed"),
    # Precision and implementation: leafsolve computes in float32 with its own kernels
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "xla_device", "tf_legacy_loss", "use_cache"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_attn_implementation_internal"),
    *("_experts_implementation", "_experts_implementation_internal", "chunk_size_feed_forward"),
    # Further return values
    *("return_dict", "return_tuple", "output_attentions", "output_hidden_states", "output_past"),
    "tie_last_hidden_states",
    # Training
    *("initializer_range", "gradient_checkpointing"),
    # Encoder-decoder models and the presets of pipelines
    *("tie_encoder_decoder", "cross_attention_hidden_size", "task_specific_params"),
    # An architecture that applies one of these reads it too.
    *("bos_token_id", "eos_token_id", "eos_token_ids", "pad_token_id", "sep_token_id", "tokenizer_class"),
    "tie_word_embeddings",
)
REQUIRED_VALUES = {
    "is_decoder": (False, None),
    "is_encoder_decoder": (False, None),
    "add_cross_attention": (False, None),
    "pruned_heads": ({}, None),
    "per_layer_config": ({}, None),
    "prefix": (None, ""),  # pipelines prepend it to each text
}
UNSUPPORTED_KEYS = {
    "auto_map": "the model has custom code, which is never run",
    "custom_pipelines": "the model has custom code, which is never run",
    "quantization_config": "quantized weights",
}


def read_common_keys(config: Settings) -> None:
    config.ignore(*NO_EFFECT_KEYS)
    for key, values in REQUIRED_VALUES.items():
        config.require(key, *values)
    for key, reason in UNSUPPORTED_KEYS.items():
        if config.get(key, None, Any):
            config.reject(key, reason)
