"""The metadata of exported files, as the docs use it."""

import re

import numpy as np
import onnxruntime
import pytest
from PIL import ExifTags, Image

import leafsolve
from leafsolve import Model, Net
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.text import fit_text_encoder
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import InputScaling
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import ClassTargets
from leafsolve.ops import ReferenceBackend
from tests.helpers import ROOT, load_reference_model

DECODINGS = [
    {"shape": [3, 6, 8]},
    {"shape": [1, 6, 8]},
    {"shape": [3, 6, 8], "bgr": True, "channels_last": True},
    {"shape": [3, 8, 8], "resize": {"filter": "bicubic", "shorter": 11, "rounds": True}},
    {"shape": [3, 8, 8], "resize": {"shorter": 11}},
    {"shape": [3, 6, 8], "resize": {"filter": "lanczos", "size": [9, 7]}},
]


def write_photos():
    """Write images of several sizes and modes, a rotated one among them, and return their paths."""
    rng = np.random.default_rng(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = {"large.jpg": "RGB", "print.jpg": "CMYK", "alpha.png": "RGBA", "grey.png": "L", "palette.gif": "P"}
    for name, mode in files.items():
        pixels = rng.integers(256, size=(*rng.integers(40, 150, 2), 4), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(name, exif=exif if name == "large.jpg" else b"")
    return list(files)


def create_image_model(options):
    image = ImageDecoding(**options)
    shape = [*image.shape[1:], image.shape[0]] if image.channels_last else image.shape
    net = Net([{"type": "Linear", "num_output": 3}], {"data": (2, *shape)}, backend=ReferenceBackend())
    inputs = ArrayInput(image=image, scaling=InputScaling(arrays=["data"], mean=[100], scale=1 / 255))
    return Model(net, Preprocessing(inputs=inputs))


@pytest.mark.parametrize("options", DECODINGS)
def test_documented_function_reproduces_predict(options):
    namespace = {}
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    exec(re.search(r"### Metadata.*?```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    model, paths = create_image_model(options), write_photos()
    model.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    pixels = np.stack([namespace["read_pixels"](path, session) for path in paths])
    np.testing.assert_allclose(session.run(None, {"data": pixels})[0], model.predict(paths), atol=1e-5)


def export_and_import(model):
    model.export("model.onnx")
    return load_reference_model(leafsolve.import_onnx("model.onnx", "imported"))


@pytest.mark.parametrize("options", DECODINGS[2:4])
def test_import_restores_image_decoding(options, capsys):
    model, paths = create_image_model(options), write_photos()
    np.testing.assert_allclose(export_and_import(model).predict(paths), model.predict(paths), atol=1e-5)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("output_count", "last_layer"), [(2, "Softmax"), (2, "SoftmaxCrossEntropy"), (1, "SigmoidCrossEntropy")]
)
def test_import_restores_classes_and_probabilities(output_count, last_layer):
    layers = [{"type": "Linear", "num_output": output_count}, {"type": last_layer}]
    net = Net(layers, {"data": (2, 3), "label": (2,)}, backend=ReferenceBackend())
    model = Model(net, Preprocessing(targets=ClassTargets(names=["no", "yes"])))
    imported, x = export_and_import(model), np.eye(3, dtype=np.float32)
    assert imported.classes == ["no", "yes"]
    np.testing.assert_allclose(imported.probabilities(imported.predict(x)), model.probabilities(model.predict(x)), 1e-5)


def test_import_restores_the_tokenizer():
    texts = ["a great film", "awful", "a film with a great and awful plot"]
    encoder = fit_text_encoder(texts * 2, "subwords", None, 5)
    layers = [
        {"type": "Embedding", "num_embeddings": encoder.vocabulary_size, "num_output": 3},
        {"type": "Pooling", "pool": "average", "global_pooling": True},
    ]
    net = Net(layers, {"data": (2, 5), "data.length": (2,)}, backend=ReferenceBackend())
    model = Model(net, Preprocessing(inputs=TableInput(columns=[Column(name="review", type="text")], text=encoder)))
    np.testing.assert_allclose(export_and_import(model).predict({"review": texts}), model.predict(texts), atol=1e-6)
