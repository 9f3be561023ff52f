"""Importing directories in the hub's layout, and real models from the hub."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import leafsolve
from leafsolve import InputError
from leafsolve.config import Document
from tests.helpers import load_reference_model, run_cli
from tests.interop.hub.checkpoints import (
    BLOCK_SIZES,
    PHOTO,
    create_model,
    load_model,
    run_text_model,
    update_json,
    write_bert,
    write_resnet,
    write_sentence_embedder,
)

requires_hub = pytest.mark.skipif(os.environ["HF_HUB_OFFLINE"] != "0", reason="needs HF_HUB_OFFLINE=0 and the hub")


def import_model():
    return load_reference_model(leafsolve.import_hub("model", "out"))


def run_image_model(processor_class):
    return load_model()(**processor_class.from_pretrained("model")(PHOTO, return_tensors="pt")).logits


def test_resnet_matches_transformers_and_its_yaml_loads():
    write_resnet()
    expected = run_image_model(transformers.ConvNextImageProcessorPil)
    np.testing.assert_allclose(import_model().predict([PHOTO]), expected, atol=1e-4)
    net = leafsolve.Net(Document.from_file(Path("out/net.yaml")).data, {"data": (1, 3, 16, 16)}, weights="out")
    assert net.graph.output_shape == (1, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_vit_matches_transformers(dtype):
    options = {"image_size": 16, "patch_size": 8, "num_hidden_layers": 2, "id2label": dict(enumerate("aba"))}
    model = create_model("ViTForImageClassification", **BLOCK_SIZES, **options)
    model.to(dtype).save_pretrained("model", max_shard_size="4KB")
    assert Path("model/model.safetensors.index.json").exists()
    update_json("model/preprocessor_config.json", image_processor_type="ViTImageProcessor", size=16)
    model = import_model()
    np.testing.assert_allclose(model.predict([PHOTO]), run_image_model(transformers.ViTImageProcessorPil), atol=1e-4)
    assert model.classes == ["a", "b", "a (2)"]


def test_bert_classifier_keeps_the_final_token_of_a_truncated_text():
    write_bert()
    texts = ["Gréat FILMS", "a " * 40]
    np.testing.assert_allclose(import_model().predict(texts), run_text_model(texts), atol=1e-4)


def test_sentence_embedder_reads_a_table():
    write_sentence_embedder()
    mean = run_text_model(["awful, zzz"]).mean(axis=1)
    Path("t.csv").write_text('id,text\n1,"awful, zzz"\n')
    np.testing.assert_allclose(import_model().predict("t.csv"), mean / np.linalg.norm(mean), atol=1e-5)


def test_unsupported_architecture_is_rejected():
    Path("model").mkdir()
    update_json("model/config.json", model_type="mamba")
    with pytest.raises(InputError, match="the architecture mamba"):
        leafsolve.import_hub("model", "out")
    assert not Path("out").exists()


@requires_hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_real_language_model_matches_transformers(name):
    text = "Héllo,  world\r\n<b>1,000</b>"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    expected = load_model(name)(**inputs).logits.mT.numpy()
    actual = leafsolve.load(leafsolve.import_hub(name, "out")).predict([text])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@requires_hub
def test_the_real_minilm_downloads_with_a_very_large_etag_timeout(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    run_cli("import", "hub", "sentence-transformers/all-MiniLM-L6-v2", "--out", "out")
    texts = ["A man is eating food.", "A man eats a meal.", "The stock market fell."]
    embeddings = leafsolve.load("out").predict(texts)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-4)
    assert embeddings[0] @ embeddings[1] > 0.7
    assert embeddings[0] @ embeddings[2] < 0.2
