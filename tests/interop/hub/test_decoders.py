"""Llama, Mistral, Qwen2 and Qwen3, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, processors

import leafsolve
from leafsolve import InputError
from leafsolve.interop.hub.importer import convert_repository
from leafsolve.interop.hub.repository import Repository
from leafsolve.storage.model_file import read_model
from leafsolve.training.job import Job
from tests.helpers import make_config
from tests.interop.hub.checkpoints import CHAT_TEMPLATE, load_model, update_json, write_bert, write_decoder, write_gpt2
from tests.interop.hub.mutations import convert_directory

PROMPT = "héllo, world"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WINDOW_OPTIONS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


def compute_logits(directory="model"):
    token_ids = torch.tensor([Tokenizer.from_file(f"{directory}/tokenizer.json").encode(PROMPT).ids])
    return (
        transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)(token_ids)
        .logits[0]
        .T.detach()
    )


def assert_matches_transformers():
    np.testing.assert_allclose(convert_directory("model").predict([PROMPT])[0], compute_logits(), atol=1e-4)


def import_model_file():
    return convert_repository(Repository("model")).model


def import_encoder():
    return import_model_file().preprocessing.inputs.text


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"mlp_bias": True, "num_hidden_layers": 1}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", WINDOW_OPTIONS),
        ("qwen3", WINDOW_OPTIONS | {"layer_types": ["sliding_attention", "full_attention"], "rms_norm_eps": 0.5}),
        ("qwen3", {"attention_bias": True, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    ],
)
def test_logits_match_transformers(model_type, options):
    write_decoder(model_type, **options)
    assert_matches_transformers()


@pytest.mark.parametrize(
    "rope_scaling",
    [
        None,
        LLAMA3_ROPE,
        {"type": "linear", "factor": 2},
        YARN_ROPE,
        YARN_ROPE | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 4, "truncate": False},
    ],
)
def test_config_of_transformers_4_matches(rope_scaling):
    write_decoder(num_hidden_layers=1)
    config = json.loads(Path("model/config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 300, "rope_scaling": rope_scaling, "torch_dtype": "float32", "is_llama_config": True}
    Path("model/config.json").write_text(json.dumps(config))
    assert_matches_transformers()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantized weights: use the unquantized model"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_parameters.rope_type"),
        ({"rope_scaling": YARN_ROPE}, "contradicts rope_parameters"),
        ({"key_of_a_later_release": 1}, "config.json:key_of_a_later_release"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"num_hidden_layers": 1}, "tensor:model.layers.*.mlp.up_proj.weight"),
    ],
)
def test_unsupported_config_is_rejected_by_name(settings, message):
    write_decoder()
    update_json("model/config.json", **settings)
    with pytest.raises(InputError) as error:
        import_model_file()
    assert message in str(error.value)


def test_sharded_matrices_stay_mapped_in_their_dtype():
    write_decoder(dtype=torch.bfloat16, max_position_embeddings=131072)
    model = load_model().bfloat16()
    Path("model/model.safetensors").unlink()
    model.save_pretrained("model", max_shard_size="4KB")
    assert_matches_transformers()
    model_file = import_model_file()
    matrices = [weight for weight in model_file.weights.values() if weight.ndim == 2]
    assert {(weight.dtype.name, weight.flags.writeable) for weight in matrices} == {("bfloat16", False)}
    assert model_file.preprocessing.inputs.text.length == 131072
    assert model_file.graph.input_shapes == {"data": (1, 512)}


@pytest.mark.parametrize("scale", [1, 2])
def test_stored_copy_of_a_tied_head_is_shared_only_if_equal(scale):
    write_decoder(tie_word_embeddings=True)
    tensors = load_file("model/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3)
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    assert ("scores.weight" in import_model_file().weights) == (scale == 2)
    assert_matches_transformers()


def test_model_file_records_generation_settings():
    write_decoder()
    sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    update_json("model/generation_config.json", eos_token_id=[1, 0], do_sample=True, **sampling)
    encoder = read_model(leafsolve.import_hub("model", "out")).preprocessing.inputs.text
    assert (encoder.stop_ids, encoder.sampling.to_config()) == ([1, 0], sampling)
    assert (encoder.chat_template.source, encoder.chat_template.special_tokens) == (
        CHAT_TEMPLATE,
        {"eos_token": "<end>"},
    )
    update_json("model/generation_config.json", do_sample=False)
    assert import_encoder().sampling.to_config() == {"temperature": 0, "repetition_penalty": 1.1}


def test_template_files_replace_named_templates():
    write_decoder()
    templates = [{"name": name, "template": name.upper()} for name in ("rag", "default", "tool_use")]
    update_json("model/tokenizer_config.json", chat_template=templates)
    template = import_encoder().chat_template
    assert (template.source, template.tool_source) == ("DEFAULT", "TOOL_USE")
    Path("model/chat_template.jinja").write_text("fïle", "utf-8")
    template = import_encoder().chat_template
    assert (template.source, template.tool_source) == ("fïle", None)


def write_sentencepiece_tokenizer():
    """Write a tokenizer.json like that of Llama 2, which adds the prefix space in its normalizer."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁▁"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save("model/tokenizer.json")
    update_json("model/tokenizer_config.json", eos_token="</s>", add_bos_token=True, use_default_system_prompt=False)


@pytest.mark.parametrize(
    ("model_type", "is_byte_level", "settings"),
    [
        ("llama", False, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("llama", False, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "add_prefix_space": None}),
        ("llama", False, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("mistral", False, {"tokenizer_class": "LlamaTokenizer", "spaces_between_special_tokens": False}),
        ("llama", True, {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<start>", "unk_token": None}),
        ("llama", True, {"added_tokens_decoder": {"1": {"content": "<end>", "special": True}}}),
        ("qwen2", True, {"pad_token": "<end>", "unk_token": None}),
        ("qwen3", True, {}),
        ("qwen3", True, {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<end>", "unk_token": None}),
    ],
)
def test_tokenizer_matches_transformers(model_type, is_byte_level, settings):
    write_decoder(model_type, num_hidden_layers=1)
    if not is_byte_level:
        write_sentencepiece_tokenizer()
    update_json("model/tokenizer_config.json", **settings)
    expected, encoder = transformers.AutoTokenizer.from_pretrained("model"), import_encoder()
    for text in ["ab a  b", " a</s>a <s> b", "e\u0301 日本\r\n12<start>a<end>"]:
        token_ids = expected(text).input_ids
        assert encoder.encode_texts([text])[0].tolist() == token_ids
        assert encoder.loaded_tokenizer.decode(token_ids) == expected.decode(token_ids, skip_special_tokens=True)
    assert encoder.special_tokens == expected.special_tokens_map


@pytest.mark.parametrize("write_model", [write_decoder, write_gpt2, write_bert])
def test_origin_names_the_stored_tensors_of_each_matrix(write_model):
    write_model()
    model_file, stored = read_model(leafsolve.import_hub("model", "out")), load_file("model/model.safetensors")
    matrix_names = {name for name, weight in model_file.weights.items() if weight.ndim == 2}
    assert model_file.origin.tensors.keys() == matrix_names - {"positions.weight"}
    for name, origin in model_file.origin.tensors.items():
        parts = [stored[part].T if origin.is_transposed else stored[part] for part in origin.names]
        np.testing.assert_array_equal(model_file.weights[name], torch.cat(parts))


@pytest.mark.parametrize(
    ("context_length", "length", "expected"), [(64, None, 64), (4096, None, 1024), (4096, 2000, 2000)]
)
def test_default_window_is_a_part_of_a_long_context(context_length, length, expected):
    write_decoder(max_position_embeddings=context_length)
    Path("text.txt").write_text(PROMPT * 200)
    data = {"train": "text.txt", "task": "language", "length": length}
    job = Job(make_config(data=data, net=[{"type": "Pretrained", "model": "model"}, {"type": "SoftmaxCrossEntropy"}]))
    assert job.graph.input_shapes["data"][1:] == (expected,)
    assert job.data.preprocessing.inputs.text.max_length == context_length
