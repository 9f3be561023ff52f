"""Models that are exported in the hub's layout, as transformers loads them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.cli.main import export_model
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.text import TextEncoder, train_tokenizer
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers import Layer
from leafsolve.net.graph import NetGraph
from leafsolve.ops import ReferenceBackend
from leafsolve.tasks.language import TokenInput
from tests.interop.hub.checkpoints import update_json, write_bert, write_decoder, write_gpt2
from tests.interop.hub.mutations import convert_directory

PROMPT = "héllo, world"
EMBEDDING = {"type": "Embedding", "name": "tokens", "num_embeddings": 12, "num_output": 8}
BLOCK = {"type": "Transformer", "name": "blocks", "num_heads": 2, "causal": True, "repeat": 2}
LLAMA_BLOCK = BLOCK | {"rotary": True, "gated": True, "norm": "rms", "eps": 1e-6, "activation": "silu", "bias": False}
HEAD = {"type": "Linear", "name": "head", "num_output": 12, "flatten": False, "bias": False}


def load_export(directory="out"):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(directory)


def assert_export_matches(model, model_type):
    model.export("out", "hub")
    exported, tokenizer = load_export()
    assert json.loads(Path("out/config.json").read_text())["model_type"] == model_type
    logits = exported(**tokenizer(PROMPT, return_tensors="pt")).logits[0].T
    expected = model.predict([PROMPT])[0]
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(convert_directory("out").predict([PROMPT])[0], expected, atol=1e-4)


def create_model(layers, encoder=None):
    """Return a language model with random weights."""
    encoder = encoder or TextEncoder(tokenizer=train_tokenizer([PROMPT], "characters", None, True), length=16)
    layers, shapes = list(map(Layer.from_config, layers)), {"data": (1, 16)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, shape) for name, shape in NetGraph(layers, shapes).parameter_shapes.items()}
    net = leafsolve.Net(layers, shapes, backend=ReferenceBackend(), weights=weights)
    return leafsolve.Model(net, Preprocessing(inputs=TokenInput(text=encoder, any_length=True)))


def create_llama_layers(**options):
    return [EMBEDDING, LLAMA_BLOCK | options, {"type": "RMSNorm"}, HEAD]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        (
            "llama",
            {"attention_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 50.0}},
        ),
        ("mistral", {"sliding_window": 3, "tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"num_hidden_layers": 1}),
        ("gpt2", {}),
    ],
)
def test_imported_model_exports_with_its_adapters_merged(model_type, options):
    write_gpt2() if model_type == "gpt2" else write_decoder(model_type, **options)
    encoder = convert_directory("model").preprocessing.inputs.text
    assert_export_matches(create_model([Pretrained(model="model", lora={"rank": 2})], encoder), model_type)
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("llama", create_llama_layers(dropout=0.1, bias=True)),
        ("llama", create_llama_layers(qkv_bias=True, num_kv_heads=1)),  # qwen2 would replace the tokenizer
        ("mistral", create_llama_layers(sublayers={"1.self_attn": {"sliding_window": 2}})),
        ("mistral", create_llama_layers(num_heads=3, head_size=4)),  # which llama rejects for 8 channels
        (
            "gpt2",
            [
                EMBEDDING,
                {"type": "PositionEmbedding", "max_length": 16},
                {"type": "Dropout"},
                BLOCK | {"bias": False, "num_kv_heads": 2},
                {"type": "LayerNorm", "over": "channels"},
                HEAD | {"share": "tokens"},
            ],
        ),
    ],
)
def test_net_from_scratch_exports(model_type, layers):
    assert_export_matches(create_model(layers), model_type)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (create_llama_layers(gated=False), "blocks.0.linear1 .* needs gated: true"),
        (create_llama_layers(causal=False), "blocks.0.self_attn .* causal should be True"),
        (create_llama_layers(norm_first=False), "blocks.1.norm2 .* expected Add, got RMSNorm"),
        (create_llama_layers(layer_scale=True), "blocks.1.scale2 .* expected Linear, got Scale"),
        (create_llama_layers(relative_buckets=8), "relative_buckets should be None"),
        (create_llama_layers(eps=1e-3), "eps should be 1e-06, not 0.001"),
        (create_llama_layers(qk_norm=True, bias=True), "qwen3, whose linear1 has no bias"),
        (create_llama_layers(sublayers={"1.self_attn": {"rotary_base": 50}}), "blocks.1.self_attn .* rotary_base"),
        (create_llama_layers(sublayers={"1.activation": "GELU"}), "blocks.1.activation .* expected silu"),
        (create_llama_layers(sliding_window=2, sublayers={"1.self_attn": {"sliding_window": 3}}), "should be 2, not 3"),
        ([*create_llama_layers()[:3], HEAD | {"bias": True}], "layer head .* bias should be False"),
        ([*create_llama_layers(), {"type": "Tanh"}], "expected Linear, got TanH"),
        ([EMBEDDING, {"type": "ReLU"}, *create_llama_layers()[1:]], "expected Embedding, got ReLU"),
        ([EMBEDDING, HEAD | {"name": "second"}, *create_llama_layers(inputs="tokens")[1:]], "export second.weight"),
    ],
)
def test_inexpressible_net_is_rejected_by_name(layers, message):
    with pytest.raises(InputError, match=message):
        create_model(layers).export("out", "hub")
    assert not os.listdir()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_command_writes_the_dtype_the_template_and_the_generation_settings(dtype):
    write_decoder(dtype=torch.bfloat16)
    settings = {"eos_token_id": [1, 0], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    update_json("model/generation_config.json", **settings)
    model_path = leafsolve.import_hub("model", "imported")
    export_model(model_path, Path("out"), "hub", None if dtype == "float32" else dtype)
    (exported, tokenizer), (original, original_tokenizer) = load_export(), load_export("model")
    assert exported.dtype == getattr(torch, dtype)
    torch.testing.assert_close(exported.state_dict(), original.to(exported.dtype).state_dict(), rtol=0, atol=0)
    assert settings.items() <= exported.generation_config.to_dict().items()
    messages = [{"role": "user", "content": PROMPT}]
    assert tokenizer.apply_chat_template(messages) == original_tokenizer.apply_chat_template(messages)


def test_shorter_training_window_keeps_the_context_length():
    write_decoder()
    encoder = convert_directory("model").preprocessing.inputs.text.model_copy(update={"length": 16})
    create_model([Pretrained(model="model")], encoder).export("out", "hub")
    assert json.loads(Path("out/config.json").read_text())["max_position_embeddings"] == 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out", "hub"], "is for language models"),
        (["model", "hub"], "model: exists already"),
        (["out"], "expected a file name that ends in .onnx"),
        (["out", "onnx"], "expected a file name that ends in .onnx"),
        (["out.onnx", "hub"], "is a directory"),
        (["out", "hubs"], "unknown --format 'hubs'"),
        (["out.onnx", None, "float16"], "--dtype does not apply"),
        (["out", "hub", "int8"], "should be one of float32, bfloat16, float16"),
    ],
)
def test_invalid_arguments_write_nothing(arguments, message):
    write_bert()
    with pytest.raises(InputError, match=message):
        convert_directory("model").export(*arguments)
    assert os.listdir() == ["model"]
