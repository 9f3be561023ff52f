"""GPT-2 and its generation settings, against transformers."""

import os

import numpy as np
import pytest
import transformers

from leafsolve import InputError
from tests.interop.hub.checkpoints import load_model, update_json, write_gpt2
from tests.interop.hub.mutations import assert_each_key_is_applied_or_rejected, convert_directory

PROMPT = "héllo"


def encode_prompt(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return tokenizer, tokenizer(PROMPT, return_tensors="pt").input_ids


def compute_logits(directory):
    return load_model(directory, "GPT2LMHeadModel")(encode_prompt(directory)[1]).logits[0].T


def generate_greedily(directory="model"):
    """Return the generated text, without the stop token."""
    (tokenizer, prompt_ids), model = encode_prompt(directory), load_model(directory)
    token_ids = model.generate(prompt_ids, max_new_tokens=12, do_sample=False)[0, prompt_ids.shape[1] :].tolist()
    stop_ids = np.ravel(model.generation_config.eos_token_id)
    return tokenizer.decode([token_id for token_id in token_ids if token_id not in stop_ids])


def test_each_config_key_is_applied_or_rejected():
    write_gpt2()
    extra_values = {"activation_function": ["gelu", "gelu_fast", "relu", "swish"], "n_head": [8]}
    changes = assert_each_key_is_applied_or_rejected(
        "model", "config.json", compute_logits, lambda model: model.predict([PROMPT])[0], extra_values
    )
    for change in [("activation_function", "swish"), ("n_head", 8), ("layer_norm_epsilon", 0.5)]:
        assert change in changes


def test_untied_head_matches_transformers():
    write_gpt2(tie_word_embeddings=False)
    np.testing.assert_allclose(convert_directory("model").predict([PROMPT])[0], compute_logits("model"), atol=1e-4)


@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
def test_generation_settings_are_applied_or_rejected(file_name):
    write_gpt2()
    if file_name == "config.json":
        os.remove("model/generation_config.json")
    text = generate_greedily()
    assert len(text) == 12
    assert len(set(text)) > 2
    assert convert_directory("model").generate(PROMPT, length=12, temperature=0) == text

    stop_token = encode_prompt("model")[0].encode(text.lstrip(text[0])[0])
    update_json(f"model/{file_name}", eos_token_id=stop_token, repetition_penalty=1.0, top_k=50)
    assert convert_directory("model").generate(PROMPT, length=12, temperature=0) == generate_greedily() != text

    update_json(f"model/{file_name}", no_repeat_ngram_size=3, eos_token_id=[1, -2], new_penalty=2)
    with pytest.raises(InputError) as error:
        convert_directory("model")
    assert all(f"{file_name}:{key}" in str(error.value) for key in ("no_repeat_ngram_size", "eos_token_id", "new_pen"))


def test_each_generation_key_of_transformers_is_known():
    write_gpt2()
    update_json("model/generation_config.json", **transformers.GenerationConfig().to_dict())
    assert convert_directory("model").generate(PROMPT, length=12, temperature=0) == generate_greedily()
