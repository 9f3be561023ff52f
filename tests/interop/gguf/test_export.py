"""llama.cpp runs the exported files, and transformers is the reference."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from leafsolve import InputError
from leafsolve.interop.export import export_model
from leafsolve.interop.gguf.vocabulary import PRE_TOKENIZERS
from leafsolve.interop.pretrained import open_model
from tests.interop.hub.checkpoints import CHAT_TEMPLATE, load_model, update_json, write_decoder

requires_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp on the PATH")

SIZES = {"hidden_size": 32, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL_LENGTH = {"original_max_position_embeddings": 32}
TEXT = "He'S said:  12345 naïve camelCase/words,\n\n  and 日本 they've\tdone 2024!\n"


def export_directory(dtype=None):
    export_model(open_model("model"), "model.gguf", dtype=dtype)
    return gguf.GGUFReader("model.gguf")


def run_llama_cpp(text):
    """Return the token IDs of `text`, and the logits after them."""
    options = "--save-logits --logits-output-dir . --no-escape -ctk f32 -ctv f32 -fa off -t 1"
    subprocess.run(["llama-debug", "-m", "model.gguf", "-p", text, *options.split()], check=True, capture_output=True)
    return np.fromfile("llamacpp-model-tokens.bin", np.int32).tolist(), np.fromfile("llamacpp-model.bin", np.float32)


def assert_equals_transformers(tolerance=1e-4):
    tokens, logits = run_llama_cpp(TEXT)
    assert tokens == transformers.AutoTokenizer.from_pretrained("model")(TEXT)["input_ids"]
    expected = load_model()(torch.tensor([tokens])).logits[0, -1].numpy()
    np.testing.assert_allclose(logits, expected, atol=tolerance * np.abs(expected).max())


def write_tokenizer(pre_tokenizer, normalizer=None):
    """Replace the model's tokenizer by a byte-level one that has learned to merge each piece of `TEXT`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer, tokenizer.decoder = pre_tokenizer, normalizer, decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<start>", "<end>"]}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(show_progress=False, **options))
    tokenizer.save("model/tokenizer.json")


@requires_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"head_dim": 6, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | ORIGINAL_LENGTH | {"rope_theta": 100.0}}),
        ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3} | ORIGINAL_LENGTH}),
        ("qwen3", {"head_dim": 12, "rms_norm_eps": 0.1}),
    ],
)
def test_logits_equal_those_of_transformers(model_type, options):
    write_decoder(model_type, **SIZES | options)
    export_directory()
    assert_equals_transformers()


@requires_llama_cpp
@pytest.mark.parametrize(
    ("dtype", "type_names", "tolerance"),
    [("float16", {"F16"}, 1e-2), ("bfloat16", {"BF16"}, 0.1), ("int8", {"Q8_0", "F16"}, 0.1)],
)
def test_matrices_have_the_requested_dtype(dtype, type_names, tolerance):
    write_decoder(**SIZES)
    assert {tensor.tensor_type.name for tensor in export_directory(dtype).tensors} == type_names | {"F32"}
    assert_equals_transformers(tolerance)


@requires_llama_cpp
@pytest.mark.parametrize("patterns", PRE_TOKENIZERS, ids=PRE_TOKENIZERS.values())
def test_byte_level_tokenizers_split_alike(patterns):
    write_decoder(vocab_size=340)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    write_tokenizer(pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)]))
    export_directory()
    assert_equals_transformers()


@requires_llama_cpp
def test_sentencepiece_merges_keep_their_order():
    write_decoder(vocab_size=340)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    special_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, show_progress=False)
    trained.train_from_iterator(["the head had said a word and then they came and done"], trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    Path("model/tokenizer_config.json").unlink()
    transformers.LlamaTokenizer(trained.get_vocab(), merges, add_bos_token=True).save_pretrained("model")
    export_directory()
    assert_equals_transformers()


def test_the_file_holds_the_template_stop_tokens_and_sampling_defaults():
    write_decoder()
    update_json("model/generation_config.json", eos_token_id=[0, 1], do_sample=True, temperature=0.5, top_k=7)
    fields = {name: field.contents() for name, field in export_directory().fields.items()}
    assert fields["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (1, 0)
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (0.5, 7)
    assert fields["tokenizer.ggml.add_bos_token"] is False


def test_a_sliding_window_limits_the_context(capsys):
    write_decoder("mistral", sliding_window=20)
    assert export_directory().fields["llama.context_length"].contents() == 20
    assert "no sliding window" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("qwen2", {}, "head_size"),
        ("qwen3", {"attention_bias": True}, "with biases"),
        ("qwen3", {"rope_parameters": LLAMA3 | ORIGINAL_LENGTH | {"rope_theta": 1e3}}, "rotary scaling llama3"),
    ],
)
def test_an_architecture_that_llama_cpp_computes_differently_is_rejected(model_type, options, message):
    write_decoder(model_type, **options)
    with pytest.raises(InputError, match=message):
        export_directory()
    assert not list(Path().glob("*.gguf"))


@pytest.mark.parametrize(
    ("pre_tokenizer", "normalizer", "message"),
    [
        (pre_tokenizers.ByteLevel(add_prefix_space=True), None, "pre-tokenizer"),
        (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), None, "pre-tokenizer"),
        (pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.Lowercase(), "Lowercase"),
        (pre_tokenizers.Whitespace(), None, "neither byte-level"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_rejected(pre_tokenizer, normalizer, message):
    write_decoder(vocab_size=400)
    write_tokenizer(pre_tokenizer, normalizer)
    with pytest.raises(InputError, match=message):
        export_directory()


def test_a_weight_beyond_float16_is_rejected():
    write_decoder()
    model = load_model()
    model.lm_head.weight[3, 2] = 1e5
    model.save_pretrained("model")
    with pytest.raises(InputError, match=r"lm_head\.weight exceeds the range of F16"):
        export_directory("float16")
    assert not list(Path().glob("*.gguf"))
