"""Each Pretrained layer gets its own preprocessing, and a frozen one runs in evaluation mode."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image

from leafsolve import InputError
from leafsolve.data.images.resizing import ResizeOptions
from leafsolve.model.model import Model
from leafsolve.net.net import Net
from leafsolve.net.trace import Trace
from leafsolve.ops import Map, ReferenceBackend
from leafsolve.storage.migrations import migrate_metadata
from leafsolve.training.job import Job
from tests.helpers import load_reference_model, sample_normal

LAYERS = [{"type": "Linear", "num_output": 4}, {"type": "Dropout"}, {"type": "Linear", "num_output": 2}]
LOSS = {"type": "SoftmaxCrossEntropy"}
ARRAYS = {"data": 10 + 5 * sample_normal(8, 3, 2, 2), "label": np.arange(8) % 2}


def create_job(data, net, checkpoint=None):
    config = {"data": {"val": 0, "batch_size": 4} | data, "net": net, "solver": "SGD", "train": {"max_iter": 1}}
    return Job(config, checkpoint=checkpoint)


def create_model(job):
    return Model(Net.from_graph(job.graph, ReferenceBackend()), job.data.preprocessing, job.task)


def save_model(name, data, layers=LAYERS):
    model = create_model(create_job(data, [*layers, LOSS]))
    model.save(f"{name}.safetensors")
    return model


def build_distillation(**teacher_options):
    return [
        {"type": "Pretrained", "name": "student", "model": "student.safetensors"},
        LOSS,
        {"type": "Pretrained", "name": "teacher", "model": "teacher.safetensors", "inputs": "data"} | teacher_options,
        {"type": "MeanSquaredError", "inputs": ["student", "teacher"]},
    ]


def save_images():
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 4, 4, 3), dtype=np.uint8)):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{index % 2}/{index}.png")


def assert_own_outputs(data, student_options, teacher_options):
    models = {"student": save_model("student", data | student_options)}
    models["teacher"] = save_model("teacher", data | teacher_options)
    create_model(create_job(data, build_distillation(lr_mult=0))).save("both.safetensors")
    outputs = load_reference_model("both.safetensors").outputs(data["train"], models)
    for name, model in models.items():
        np.testing.assert_allclose(outputs[name], model.predict(data["train"]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"mean": 10, "std": 5}, {"mean": [1, 2, 3], "scale": 2}, {"mean": "mean.npy"}])
def test_each_model_gets_its_own_scaling(options):
    np.save("mean.npy", sample_normal(3, 2, 2))
    assert_own_outputs({"train": ARRAYS}, {"mean": 3, "std": [1, 2, 4]}, options)


def test_each_model_gets_its_own_channel_order():
    save_images()
    assert_own_outputs(
        {"train": "photos"}, {"mean": [9, 50, 99]}, {"channels": "bgr", "mean": [1, 2, 3], "std": [3, 2, 1]}
    )


def test_each_model_gets_its_own_standardization_of_a_table():
    frame = pd.DataFrame({"x": sample_normal(40) ** 2, "town": ["a", "b", "c", "d"] * 10, "y": ["p", "q"] * 20})
    frame.to_csv("t.csv", index=False)
    assert_own_outputs({"train": "t.csv", "target": "y"}, {}, {"val": 0.5})


def test_adapter_is_exported():
    save_model("student", {"train": ARRAYS})
    teacher = save_model("teacher", {"train": ARRAYS, "mean": 10, "std": 5})
    student, _, teacher_layer, _ = build_distillation()
    job = create_job({"train": ARRAYS}, [student, teacher_layer, LOSS])
    create_model(job).export("m.onnx")
    (output,) = onnxruntime.InferenceSession("m.onnx").run(None, {"data": np.float32(ARRAYS["data"])})
    np.testing.assert_allclose(output, teacher.predict(ARRAYS["data"]), atol=1e-4)


def test_other_image_size_is_rejected_until_one_is_set():
    save_images()
    layers = [{"type": "Pooling", "global_pooling": True}, *LAYERS]
    for name, size in (("student", 4), ("teacher", 8)):
        save_model(name, {"train": "photos", "image_size": size}, layers)
    with pytest.raises(InputError, match=r"layer teacher: its model resizes .* data.image_size"):
        create_job({"train": "photos"}, build_distillation())
    assert create_job({"train": "photos", "image_size": 8}, build_distillation()).graph.input_shapes["data"][2] == 8


def test_model_with_its_own_crop_is_accepted():
    save_images()
    model = save_model("student", {"train": "photos"})
    model.preprocessing.inputs.image.resize = ResizeOptions(shorter=5)
    model.save("student.safetensors")
    assert create_job({"train": "photos"}, build_distillation()[:2]).data.preprocessing.inputs.image.resize.shorter == 5


def test_other_tokenizer_is_rejected():
    data = {"train": {"t": ["red green", "green blue"] * 4, "y": ["p", "q"] * 4}, "target": "y", "text": "t"}
    pd.DataFrame(data["train"]).to_csv("t.csv", index=False)
    data |= {"train": "t.csv", "length": 8}
    layers = [{"type": "Embedding", "num_embeddings": 50, "num_output": 2}, *LAYERS]
    for name, tokens in (("student", "subwords"), ("teacher", "characters")):
        save_model(name, data | {"tokens": tokens}, layers)
    with pytest.raises(InputError, match="layer teacher: its model has another tokenizer"):
        create_job(data, build_distillation())


def list_random_layers(job):
    ops = Trace(job.graph, training=True).tape.ops
    return {op.label.split(".")[0] for op in ops if isinstance(op, Map) and any(x.op == "random" for x in op.nodes)}


@pytest.mark.parametrize(
    ("options", "has_dropout"),
    [
        ({"lr_mult": 0}, False),
        ({"params": {"*": {"lr_mult": 0}}}, False),
        ({"params": {"linear1.*": {"lr_mult": 0}}}, True),
        ({"lr_mult": 0, "isolated": False}, True),
    ],
)
def test_frozen_model_has_no_dropout(options, has_dropout):
    for name in ("student", "teacher"):
        save_model(name, {"train": ARRAYS})
    job = create_job({"train": ARRAYS}, build_distillation(**options))
    assert list_random_layers(job) == ({"student", "teacher"} if has_dropout else {"student"})


def test_format_2_checkpoint_keeps_its_dropout_and_scaling():
    save_model("student", {"train": ARRAYS})
    save_model("teacher", {"train": ARRAYS, "mean": 10})
    net = build_distillation(lr_mult=0)
    saved = create_job({"train": ARRAYS}, net).identity | {"preprocessing": None}
    job = create_job({"train": ARRAYS}, net, migrate_metadata({"format_version": 2, "checkpoint": saved})["checkpoint"])
    assert list_random_layers(job) == {"student", "teacher"}
    assert "teacher.data" not in job.graph.nodes
