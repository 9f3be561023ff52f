"""Reads the generation settings, which are in generation_config.json or, from older versions, in config.json."""

from typing import Any

from pydantic import NonNegativeInt

from leafsolve.data.sequences.sampling import SamplingDefaults
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.interop.hub.chat_templates import read_chat_template
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.text.tokenizers import load_tokenizer

GENERATION_FILE = "generation_config.json"
NO_EFFECT_KEYS = (
    # Defaults for the length and the decoding strategy, which the arguments of `generate` determine
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences"),
    *("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    # Implementation and further return values
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "low_memory", "prefill_chunk_size", "renormalize_logits", "remove_invalid_values"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    # Speculative decoding
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens"),
    *("max_matching_ngram_size", "speculation_type", "use_mtp"),
    # Provenance, batches and encoder-decoder models
    *("transformers_version", "_from_model_config", "_commit_hash"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
)
NEUTRAL_VALUES: dict[str, Any] = {  # of the keys that change the logits or the stop condition of every strategy
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "constraints"), None),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "stop_strings", "dola_layers"), None),
    **dict.fromkeys(("watermarking_config", "assistant_ensemble_weight"), None),
    "token_healing": False,
}


def ignore_generation_settings(repository: Repository) -> None:
    """Declare that the model generates no text."""
    repository.ignore_files(GENERATION_FILE)
    repository.config.ignore(*NO_EFFECT_KEYS, *NEUTRAL_VALUES, "do_sample", *SamplingDefaults.get_fields())


def load_generation_encoder(
    repository: Repository, length: int, default_stop: int | None, tokenizer_class: str, overrides_class: bool = False
) -> TextEncoder:
    """Return the encoder of a language model, with its generation settings.

    Args:
        repository: The model.
        length: Its context length.
        default_stop: The default of `eos_token_id` in config.json.
        tokenizer_class: The one of its architecture.
        overrides_class: Whether `tokenizer_class` replaces the class that the model names.
    """
    settings = repository.config
    if repository.has_file(GENERATION_FILE):  # which replaces those of config.json
        ignore_generation_settings(repository)
        settings, default_stop = repository.read_settings(GENERATION_FILE), None
    settings.ignore(*NO_EFFECT_KEYS)
    for key, value in NEUTRAL_VALUES.items():
        settings.require(key, *([None] if value is None else [value, None]))
    tokenizer = load_tokenizer(repository, tokenizer_class, overrides_class)
    return tokenizer.create_encoder(
        length=length,
        context_length=length,
        stop=settings.get("eos_token_id", default_stop, NonNegativeInt | list[NonNegativeInt] | None),
        sampling=_read_sampling_defaults(settings),
        chat_template=read_chat_template(repository, tokenizer.special_tokens),
        special_tokens=tokenizer.special_tokens or None,
    )


def _read_sampling_defaults(settings: Settings) -> SamplingDefaults | None:
    values = {key: settings.get(key, None, field.annotation) for key, field in SamplingDefaults.get_fields().items()}
    do_sample = settings.get("do_sample", None, bool | None)
    if not do_sample:  # transformers then applies only the penalty
        values = {"temperature": None if do_sample is None else 0, "repetition_penalty": values["repetition_penalty"]}
    return SamplingDefaults(**values) if any(value is not None for value in values.values()) else None
