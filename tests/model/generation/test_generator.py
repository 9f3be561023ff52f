"""Replies and continuations of chat models, against transformers."""

import os

import numpy as np
import pytest
from typer.testing import CliRunner

import leafsolve
from leafsolve import InputError
from leafsolve.cli.main import app
from leafsolve.ops import ReferenceBackend
from tests.interop.hub.checkpoints import update_json, write_decoder
from tests.interop.hub.mutations import convert_directory

transformers = pytest.importorskip("transformers")

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "why"}]


def generate_greedily(prompt, length=12, name="model"):
    """Return the text that transformers generates, without the bytes that form no character."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    is_chat = not isinstance(prompt, str)
    text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True) if is_chat else prompt
    tokens = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    output = model.generate(tokens, max_new_tokens=length, do_sample=False)[0, tokens.shape[1] :]
    return tokenizer.decode(output, skip_special_tokens=True).rstrip("\ufffd")


@pytest.fixture
def model():
    write_decoder(max_position_embeddings=80)
    return convert_directory("model")


def test_a_prompt_is_a_message_unless_it_is_raw(model):
    expected = generate_greedily(MESSAGES)
    assert model.generate(MESSAGES, 12, 0) == expected
    assert model.generate("why", 12, 0, system="Be brief.") == expected
    assert model.generate("why", 12, 0, raw=True) == generate_greedily("why") != expected
    assert model.generate(MESSAGES, 12, 5, top_k=1) == expected


def test_interleaved_streams_do_not_share_a_context(model):
    decoder, tokens = model.text_generator.decoder, [5, 6, 7]
    stream = decoder.iterate_logits(tokens, 2)
    next(stream)
    model.generate("another", 2)
    tokens.append(8)
    np.testing.assert_allclose(next(stream), next(decoder.iterate_logits([5, 6, 7, 8], 1)))


def test_the_stop_tokens_and_sampling_defaults_of_the_model_apply():
    write_decoder(max_position_embeddings=80)
    unrestricted = generate_greedily(MESSAGES, 25)
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "eos_token_id": [1, *range(100, 115)]}
    update_json("model/generation_config.json", **settings)
    model = convert_directory("model")
    expected = generate_greedily(MESSAGES, 25)
    assert model.generate(MESSAGES, 25) == expected != unrestricted
    assert model.generate(MESSAGES, 25, 50, top_k=0) != expected


def test_a_conversation_is_never_truncated(model, capsys):
    with pytest.raises(InputError, match=r"the conversation has \d+ tokens, but the model's context holds 80"):
        model.generate("a" * 80)
    model.generate("a" * 55, 30, 0)
    assert "the reply is incomplete" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "a", "system": "b", "raw": True}, "system requires a chat template, which raw disables"),
        ({"prompt": MESSAGES, "raw": True}, "a list of messages requires a chat template"),
        ({"prompt": MESSAGES, "system": "b"}, "already have a system message"),
        ({}, "the prompt is empty"),
        ({"prompt": "a", "stop": [""]}, "stop should hold non-empty strings"),
        ({"prompt": "a", "length": -1}, "length should be an integer and not below 0"),
    ],
)
def test_inapplicable_arguments_are_rejected_before_streaming(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.generate_stream(**arguments)


def test_the_command_prints_a_reply_or_the_continued_text(model, monkeypatch):
    monkeypatch.setattr("leafsolve.model.model.open_backend", lambda *_: ReferenceBackend())

    def run_generate(*options):
        arguments = ["generate", "model", "--prompt", "why", "--length", "12", "--temperature", "0", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout_bytes.decode()

    reply = model.generate(MESSAGES, 12, 0)
    stop = reply[4:6]
    assert run_generate("--system", "Be brief.", "--stop", "unused", "--stop", stop) == reply.partition(stop)[0] + "\n"
    assert run_generate("--raw") == f"why{model.generate('why', 12, 0, raw=True)}\n"


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") != "0", reason="needs the hub")
def test_the_real_smollm2_replies_as_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Explain gravity to a child. " * 25}]
    model = leafsolve.load(leafsolve.import_hub(name, "out"))
    assert model.generate(messages, 40, 0) == generate_greedily(messages, 40, name)
