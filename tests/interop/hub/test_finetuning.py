"""Fine-tuning models in the hub's layout."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import leafsolve
from leafsolve import InputError
from leafsolve.tools.init import default_models
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training import trainable_subgraph
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import assert_close, assert_same_bits, load_reference_model, run_cli
from tests.interop.hub.checkpoints import PHOTO, write_resnet, write_sentence_embedder

pytestmark = pytest.mark.thorough


@pytest.fixture
def photos():
    """Write a ResNet to "model", and return a directory of red and blue images."""
    write_resnet()
    for index in range(24):
        class_name, color = ("blue", (200 - 9 * index, 90, 250)) if index % 2 else ("red", (250, 90, 5 * index))
        directory = Path("photos", class_name)
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60 + index, 60), color).save(directory / f"{index}.png")
    return Path("photos")


def test_finetuned_model_resumes_exports_and_is_self_contained(photos):
    run_cli("init", photos, "--from", "model")
    run = leafsolve.train("config.yaml", "run", overrides=["train.max_iter=40"])
    assert run.model.evaluate(photos)["accuracy"] > 0.9

    overrides = ["net.body.lr_mult=0.05", "solver.lr_policy=fixed", "train.max_iter=4"]
    leafsolve.train("config.yaml", "resumed", overrides=[*overrides, "train.max_iter=2"])
    resumed = leafsolve.train("config.yaml", "resumed", overrides=overrides, resume=True)
    uninterrupted = leafsolve.train("config.yaml", overrides=overrides)
    assert_same_bits(resumed.model.weights(), uninterrupted.model.weights())

    shutil.rmtree("model")
    model = load_reference_model("run")
    model.export("m.onnx")
    x = np.float32(np.asarray(PHOTO)[None, :16, :16].transpose(0, 3, 1, 2))
    (exported_output,) = onnxruntime.InferenceSession("m.onnx").run(None, {"data": x})
    np.testing.assert_allclose(exported_output, model.predict(x), rtol=1e-3)
    write_initial_config(Path("again.yaml"), photos, base_model="run")
    assert Job("again.yaml").data.preprocessing.inputs.image.shape == [3, 16, 16]


def test_caching_the_frozen_output_does_not_change_training(monkeypatch):
    write_sentence_embedder()
    texts = [f"a {word} film{', plot' * (index % 4)} {index}" for index in range(20) for word in ("great", "awful")]
    pd.DataFrame({"review": texts, "label": ["yes", "no"] * 20}).to_csv("t.csv", index=False)
    write_initial_config(Path("c.yaml"), Path("t.csv"), ["data.max_unknown=0.1"], base_model="model")  # no digits
    overrides = ["train.max_iter=6", "net.words.num_output=2"]
    uncached = leafsolve.train("c.yaml", overrides=overrides)
    monkeypatch.setattr(trainable_subgraph, "MIN_SAMPLE_WORK", 0)
    assert "body" not in create_train_step(Job("c.yaml", overrides), {}).loader.graph.nodes
    cached = leafsolve.train("c.yaml", overrides=overrides)
    assert_close(cached.model.weights(), uncached.model.weights(), 1e-4)
    assert cached.metrics[-1]["loss"] == pytest.approx(uncached.metrics[-1]["loss"], rel=1e-4)


def test_init_starts_from_scratch_without_the_hub(photos):
    messages = []
    write_initial_config(Path("c.yaml"), photos, log=messages.append)
    assert "trains from scratch" in messages[0]
    assert not any("Downloading" in message for message in messages)
    assert "Pretrained" not in Path("c.yaml").read_text()


@pytest.mark.parametrize(
    ("base_model", "overrides", "is_pretrained"),
    [(None, (), True), ("none", (), False), (None, ["data.image_size=28"], False)],
)
def test_init_selects_the_default_model_for_photos(photos, monkeypatch, base_model, overrides, is_pretrained):
    monkeypatch.setattr(default_models, "ACCURATE_IMAGE_MODEL", "model")
    write_initial_config(Path("c.yaml"), photos, overrides, base_model=base_model)
    assert ("Pretrained" in Path("c.yaml").read_text()) == is_pretrained


def test_init_selects_the_fast_model_for_many_photos(photos, monkeypatch):
    monkeypatch.setattr(default_models, "FAST_IMAGE_MODEL", "model")
    monkeypatch.setattr(default_models, "MAX_ACCURATE_PHOTO_COUNT", 10)
    write_initial_config(Path("c.yaml"), photos)
    assert "model: model" in Path("c.yaml").read_text()


def test_image_model_is_rejected_for_text():
    write_resnet()
    with pytest.raises(InputError, match="model: takes images, and the data is running text"):
        write_initial_config(Path("c.yaml"), Path(__file__), task="language", base_model="model")
