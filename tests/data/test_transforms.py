"""Input and target transforms."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

import leafsolve
from leafsolve import InputError
from leafsolve.base.arrays import Dataset
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import CenterCrop, InputScaling
from leafsolve.data.transforms.targets import ClassTargets
from leafsolve.model.predictions import write_predictions
from leafsolve.ops import ReferenceBackend
from leafsolve.training.job import Job
from tests.helpers import make_config, sample_normal

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 4, 4), dtype=np.uint8)
IMAGE = Image.new("RGB", (4, 4), "teal")
SCALING = InputScaling(arrays=["data"], mean=[10, 20, 30], scale=0.5, std=[1, 2, 4])


def test_scaling_and_cropping_agree_on_the_device_on_the_host_and_in_onnx():
    inputs = ArrayInput(scaling=SCALING, crop=CenterCrop(size=[2, 2], source_size=[4, 4]))
    net = leafsolve.Net(["Power"], {"data": (2, 3, 2, 2)}, backend=ReferenceBackend())
    model = leafsolve.Model(net, Preprocessing(inputs=inputs))
    assert model.load_dataset(PIXELS).pixel_scaling
    assert not model.load_dataset(np.float32(PIXELS)).pixel_scaling
    model.export("m.onnx")
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(None, {"data": np.float32(PIXELS)})

    mean, std = np.reshape([SCALING.mean, SCALING.std], (2, 3, 1, 1))
    expected = ((PIXELS - mean) * 0.5 / std)[..., 1:3, 1:3]
    for actual in (model.predict(PIXELS), model.predict(np.float32(PIXELS)), exported):
        np.testing.assert_array_equal(actual, expected)


def test_scaling_rejects_another_channel_count():
    with pytest.raises(InputError, match=r"they have 3 and 3 for samples of shape \(2, 4, 4\), channels first"):
        SCALING.apply(Dataset({"data": PIXELS[:, :2]}))


def test_transforms_survive_json():
    inputs = ArrayInput(image=ImageDecoding(shape=[3, 4, 4], bgr=True), scaling=SCALING)
    config = Preprocessing(inputs=inputs, targets=ClassTargets(names=["a", "b"])).to_config()
    restored = Preprocessing.from_config(json.loads(json.dumps(config)))
    assert restored.to_config() == config
    assert (restored.inputs.image.bgr, restored.classes) == (True, ["a", "b"])


def test_overrides_change_a_copy_and_never_a_trained_scaling():
    imported = Preprocessing(inputs=ArrayInput(image=ImageDecoding(shape=[3, 4, 4])))
    overridden = imported.with_overrides({"mean": 5, "channels": "bgr"})
    assert (overridden.inputs.scaling.mean, overridden.inputs.image.bgr) == ([5], True)
    assert (imported.inputs.scaling.mean, imported.inputs.image.bgr) == ([0], False)
    with pytest.raises(InputError, match="mean cannot be set for this model"):
        overridden.with_overrides({"mean": 6})


@pytest.mark.parametrize(
    ("data", "expects_warning"),
    [([IMAGE], True), ([(IMAGE, 0)], True), (PIXELS, False), ([(PIXELS[0], 0)], False)],
)
def test_model_without_a_scaling_warns_about_images_but_not_arrays(capsys, data, expects_warning):
    net = leafsolve.Net(["Power"], {"data": PIXELS.shape}, backend=ReferenceBackend())
    model = leafsolve.Model(net, Preprocessing(inputs=ArrayInput(image=ImageDecoding(shape=[3, 4, 4]))))
    model.predict(data)
    assert ("gets pixels from 0 to 255" in capsys.readouterr().err) == expects_warning


def test_validation_images_are_scaled_without_a_warning(capsys):
    samples = [(IMAGE, name) for name in "abcd"]
    data = Job(make_config(data={"train": samples, "val": samples})).data
    assert data.val.pixel_scaling["data"] == data.train.pixel_scaling["data"]
    assert capsys.readouterr().err == ""


def test_class_names_are_validated_only_if_labels_are_needed():
    targets = ClassTargets(names=["dog", "cat"])
    known = Dataset({"data": np.zeros(2), "label": np.array(["cat", "dog"])})
    assert targets.apply(known).arrays["label"].tolist() == [1, 0]
    unknown = Dataset({"data": np.zeros(2), "label": np.array(["cat", "dgo"])})
    assert list(targets.apply(unknown, labelled=False).arrays) == ["data"]
    with pytest.raises(InputError, match="the model has no class 'dgo', the label of sample 1 "):
        targets.apply(unknown)


def test_resumed_run_keeps_the_identifier_columns(tmp_path):
    frame = pd.DataFrame({"ticket": [f"T-{index:05}" for index in range(60)], "size": sample_normal(60)})
    frame.assign(group=np.arange(60) % 4).to_csv("t.csv", index=False)
    config = make_config(data={"train": "t.csv", "target": "group", "columns": {"ticket": "identifier"}})
    leafsolve.train(config, "run")
    model = leafsolve.train(config, "run", resume=True, overrides=["train.max_iter=25"]).model
    write_predictions(model, "t.csv", tmp_path / "p.csv")
    assert pd.read_csv("p.csv")["ticket"].equals(frame["ticket"])
