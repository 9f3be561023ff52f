import json
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.interop.export import export_model
from leafsolve.interop.pretrained import Pretrained
from leafsolve.ops import ReferenceBackend
from leafsolve.storage.model_file import read_model
from tests.helpers import sample_normal
from tests.interop.hub.checkpoints import (
    BLOCK_SIZES,
    create_model,
    load_model,
    update_json,
    write_bert,
    write_decoder,
    write_gpt2,
    write_resnet,
)
from tests.interop.lora.models import randomize_trained_weights

TOKENS = np.array([[2, 5, 6, 8, 3]])


def train_adapters(data, path="tuned.safetensors", tail=(), weights=None, **options):
    """Save a model with random adapters, and return its net."""
    layers = [Pretrained(**{"model": "model", "lora": {"rank": 2, "alpha": 3}} | options), *tail]
    net = leafsolve.Net(layers, {"data": data.shape}, backend=ReferenceBackend(), weights=weights)
    randomize_trained_weights(net)
    leafsolve.Model(net).save(path)
    return net


def assert_peft_agrees(net, data):
    export_model(read_model("tuned.safetensors"), "adapter", "peft")
    with warnings.catch_warnings(action="error", category=UserWarning):  # PEFT only warns of missing tensors
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        expected = peft.PeftModel.from_pretrained(load_model(), "adapter")(torch.tensor(data))[0].numpy()
    actual = net.predict(data)
    np.testing.assert_allclose(
        np.moveaxis(actual, 1, -1).reshape(expected.shape), expected, atol=2e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize(
    ("write_checkpoint", "data", "targets"),
    [
        (write_decoder, TOKENS, None),
        (lambda: write_decoder(tie_word_embeddings=True), TOKENS, ["lm_head", "gate_proj"]),
        (write_gpt2, TOKENS, None),
        (write_gpt2, TOKENS, "v_proj"),
        (write_bert, TOKENS, None),
        (write_bert, TOKENS, ["query", "value", "classifier"]),
        (write_resnet, sample_normal(1, 3, 16, 16), None),
    ],
)
def test_peft_computes_the_same(write_checkpoint, data, targets):
    write_checkpoint()
    assert_peft_agrees(train_adapters(data, lora={"rank": 2, "alpha": 3, "targets": targets}), data)


def test_the_adapters_of_two_runs_become_one():
    write_decoder()
    train_adapters(TOKENS, "first.safetensors")
    net = train_adapters(TOKENS, model="first.safetensors", lora={"rank": 3, "alpha": 1, "targets": "q_proj"})
    assert_peft_agrees(net, TOKENS)
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (config["r"], set(config["rank_pattern"].values())) == (2, {5})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"norm.weight": {"lr_mult": 1}}}, "trained weights body.norm.weight:"),
        (
            {"weights": {"body.blocks.0.gate.weight": np.ones((12, 16), np.float32)}},
            "weights body.blocks.0.gate.weight:",
        ),
        ({"tail": [{"type": "Linear", "name": "head", "num_output": 2}]}, "weights head.bias, head.weight:"),
        ({"sublayers": {"*.activation": "ReLU"}}, "cannot hold the sublayers of body"),
        ({"lora": None}, "has no adapters"),
    ],
)
def test_what_an_adapter_cannot_hold_is_rejected(options, message):
    write_decoder()
    train_adapters(TOKENS, **options)
    with pytest.raises(InputError, match=message):
        export_model(read_model("tuned.safetensors"), "adapter", "peft")
    assert not Path("adapter").exists()


def test_a_model_whose_modules_transformers_renames_is_rejected():
    sizes = BLOCK_SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    create_model("ViTForImageClassification", **sizes).save_pretrained("model")
    update_json("model/preprocessor_config.json", image_processor_type="ViTImageProcessor", size=16)
    train_adapters(sample_normal(1, 3, 16, 16))
    with pytest.raises(InputError, match="module names of ViTForImageClassification"):
        export_model(read_model("tuned.safetensors"), "adapter", "peft")
