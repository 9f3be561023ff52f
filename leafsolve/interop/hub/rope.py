"""Converts a rotary embedding from the configs of transformers 4 and 5, and back."""

import math
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from leafsolve.interop.building import Config
from leafsolve.interop.hub.settings import Settings
from leafsolve.layers.rotary import DEFAULT_ROTARY_BASE, SCALING_OPTION_NAMES, RotaryScaling

ROPE_TYPES: dict[str, str | None] = {"default": None, **{name: name for name in SCALING_OPTION_NAMES}}
ORIGINAL_LENGTH_KEY = "original_max_position_embeddings"


def read_rotary_options(config: Settings, context_length: int) -> Config:
    """Return the options `rotary_base` and `rotary_scaling` of a Transformer."""
    scaling, parameters = config.get_section("rope_scaling"), config.get_section("rope_parameters")
    if scaling.keys() and parameters.keys():
        config.reject("rope_scaling", "it contradicts rope_parameters: move its keys there")
        scaling.ignore("*")
    section = parameters if parameters.keys() else scaling
    for settings in (config, section):
        settings.require("partial_rotary_factor", 1, None)
    base = section.get("rope_theta", config.get("rope_theta", DEFAULT_ROTARY_BASE, PositiveFloat), PositiveFloat)
    return {"rotary_base": base, "rotary_scaling": _read_scaling(section, context_length)}


def describe_rotary_embedding(base: float, scaling: RotaryScaling | None) -> Config:
    """Return the `rope_parameters` of a config."""
    keys = {"type": "rope_type", "original_length": ORIGINAL_LENGTH_KEY}
    options = scaling.to_config() if scaling else {"type": "default"}
    return {"rope_theta": base} | {keys.get(name, name): value for name, value in options.items()}


def _read_scaling(section: Settings, context_length: int) -> Config | None:
    section.ignore("type")  # the earlier name, which rope_type supersedes
    scaling_type = section.choose("rope_type" if "rope_type" in section else "type", "default", ROPE_TYPES)
    if not scaling_type:
        return None
    if "factor" not in section:
        section.reject("factor")
    if scaling_type == "linear":
        return {"type": scaling_type, "factor": section.get("factor", 1.0)}
    original_length = section.get(ORIGINAL_LENGTH_KEY, context_length, PositiveInt)
    factor = section.get("factor", 1.0, PositiveFloat | None) or context_length / original_length
    options: dict[str, Any] = {"type": scaling_type, "factor": factor, "original_length": original_length}
    if scaling_type == "llama3":
        options |= {key: section.get(key, None, PositiveFloat) for key in ("low_freq_factor", "high_freq_factor")}
    else:
        options |= {key: section.get(key, None, float | None) or None for key in ("beta_fast", "beta_slow")}
        options |= {"attention_factor": _read_attention_factor(section, factor)}
        options |= {"truncate": section.get("truncate", None, bool)}
    return {key: value for key, value in options.items() if value is not None}


def _read_attention_factor(section: Settings, factor: float) -> float | None:
    """Return YaRN's factor of the queries and keys, or None for its default."""
    mscales = [section.get(key, None, float | None) for key in ("mscale", "mscale_all_dim")]
    attention_factor: float | None = section.get("attention_factor", None, PositiveFloat | None)
    if attention_factor or not all(mscales):
        return attention_factor
    numerator, denominator = (0.1 * mscale * math.log(factor) + 1 for mscale in mscales)
    return float(numerator / denominator)
