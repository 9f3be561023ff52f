"""The files that a model writes: streamed, never partial, and verified on reading."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.interop.onnx import export
from leafsolve.model.predictions import write_predictions
from tests.helpers import MLP, make_config, make_samples, sample_normal


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-1] + b"\1", lambda content: content.replace(b"TanH", b"ReLU")]
)
def test_damaged_model_is_rejected(corrupt):
    path = leafsolve.train(make_config()).folder / "model.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match="is damaged"):
        leafsolve.load(path)


def test_samples_with_nan_outputs_are_named_and_no_file_is_written():
    samples = make_samples(600)
    samples["data"] = np.abs(samples["data"])
    model = leafsolve.train(make_config(data={"train": samples}, net=["Log", *MLP])).model
    samples["data"][[3, 500], 0] = -1
    for action in (model.classify, model.evaluate, lambda data: write_predictions(model, data, Path("p.npy"))):
        with pytest.raises(InputError, match="NaN or infinite for 2 rows: 3, 500"):
            action(samples)
    assert not list(Path().glob("*.npy"))


@pytest.mark.parametrize(("file_name", "layer_names"), [("p.csv", ["b"]), ("p.npy", ["b"]), ("p.npz", ["b", "a"])])
def test_predictions_are_streamed_to_the_file(file_name, layer_names):
    layers = [{"type": "Linear", "name": "a", "num_output": 100}, {"type": "TanH", "name": "b"}]
    model = leafsolve.Model(leafsolve.Net(layers, {"data": (5, 2)}))
    features = sample_normal(12_000, 2)
    expected = model.outputs(features, layer_names)[layer_names[-1]]
    tracemalloc.start()
    write_predictions(model, features, Path(file_name), layer_names)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    written = pd.read_csv(file_name) if file_name == "p.csv" else np.load(file_name)
    np.testing.assert_allclose(written["a"] if file_name == "p.npz" else written, expected, atol=1e-6)
    assert peak_bytes < 0.75 * expected.nbytes


def test_weights_too_large_for_one_onnx_file_are_stored_externally(monkeypatch):
    monkeypatch.setattr(export, "MAX_EMBEDDED_BYTES", 0)
    monkeypatch.setattr(export, "MAX_INLINE_TENSOR_BYTES", 100)
    model = leafsolve.train(make_config()).model
    model.export("m.onnx")
    assert Path("m.onnx.data").stat().st_size == 4 * 9 * (7 + 4)
    features = make_samples()["data"]
    (outputs,) = onnxruntime.InferenceSession("m.onnx").run(None, {"data": features})
    np.testing.assert_allclose(outputs, model.predict(features), atol=1e-5)
