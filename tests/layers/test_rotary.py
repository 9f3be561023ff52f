"""Rotary scalings match those of transformers."""

import numpy as np
import pytest
import torch

from leafsolve import InputError
from leafsolve.layers import Attention, Tape
from leafsolve.layers.rotary import RotaryEmbedding, RotaryScaling


@pytest.mark.parametrize(
    "options",
    [
        {"type": "linear", "factor": 2.5},
        {"type": "llama3", "factor": 8.0, "original_length": 64, "low_freq_factor": 1.5, "high_freq_factor": 4.0},
        {"type": "yarn", "factor": 4.0, "original_length": 256},
        {"type": "yarn", "factor": 4.0, "original_length": 2},
        {"type": "yarn", "factor": 3.0, "original_length": 500, "attention_factor": 0.9, "truncate": False},
        {"type": "yarn", "factor": 3.0, "original_length": 500, "beta_fast": 8.0, "beta_slow": 2.0},
    ],
)
def test_tables_match_transformers(options):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    renamed = {"type": "rope_type", "original_length": "original_max_position_embeddings"}
    parameters = {renamed.get(name, name): value for name, value in options.items()} | {"rope_theta": 5e4}
    embedding = LlamaRotaryEmbedding(LlamaConfig(head_dim=32, rope_parameters=parameters))
    expected_tables = embedding(torch.zeros(1), torch.arange(4000)[None])
    scaling = RotaryScaling.from_config(RotaryScaling(**options).to_config())
    tables = RotaryEmbedding(32, 5e4, scaling, rounds_angles=True).get_tables(Tape(False), 4000)
    for table, expected in zip(tables, expected_tables, strict=True):
        np.testing.assert_allclose(table.initial_value[:100], expected[0, :100, :16], atol=2e-5)
        np.testing.assert_allclose(table.initial_value[:, 1], expected[0, :, 1], atol=1e-6)  # rounded alike


def test_layers_share_tables_only_if_their_options_are_equal():
    tape = Tape(False)
    first, second, other = (
        RotaryEmbedding(4, 100.0, RotaryScaling(type="linear", factor=factor), True).get_tables(tape, 5)
        for factor in (2, 2, 3)
    )
    assert first == second != other


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "dynamic", "factor": 2}, "type should be 'linear', 'llama3' or 'yarn'"),
        ({"type": "yarn", "factor": 2}, "needs original_length"),
        ({"type": "linear", "factor": 2, "beta_fast": 3}, "beta_fast does not apply to the type linear"),
        ({"type": "llama3", "factor": 2, "original_length": 9, "high_freq_factor": 1}, "should exceed 1.0"),
    ],
)
def test_invalid_scaling_is_rejected(scaling, message):
    with pytest.raises(InputError, match=message):
        Attention(num_heads=1, rotary=True, rotary_scaling=scaling)
