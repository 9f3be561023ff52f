"""Caffe's solvers, data layers and old syntax, and the errors for unsupported or corrupt files."""

import io
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.config import Document
from leafsolve.data.arrays import records
from leafsolve.data.arrays.caffe_schema import BINARY_MESSAGES
from leafsolve.training.job import Job
from tests.helpers import run_cli
from tests.interop.caffe.helpers import (
    BIAS,
    HDF5_LAYER,
    INPUT,
    LABELS,
    LOGITS_LAYER,
    LOSS_LAYER,
    WEIGHT,
    X,
    format_layer,
    import_prototxt,
)

SQUARE_DECAY_RATES = {"AdaGrad": 1, "RMSProp": 0.8, "AdaDelta": 0.5, "Adam": 0.9}


def compute_caffe_update(solver_type, gradient, learning_rate, step, state):
    """Return Caffe's update with momentum 0.5, delta 0.01, rms_decay 0.8 and momentum2 0.9."""
    history = state.get("history", 0)
    if solver_type in ("SGD", "Nesterov"):
        velocity = state["history"] = 0.5 * history + learning_rate * gradient
        return velocity if solver_type == "SGD" else 1.5 * velocity - 0.5 * history

    decay_rate = SQUARE_DECAY_RATES[solver_type]
    squares = state["squares"] = decay_rate * state.get("squares", 0) + ((1 - decay_rate) or 1) * gradient**2
    if solver_type == "AdaDelta":
        update = gradient * np.sqrt((history + 0.01) / (squares + 0.01))
        state["history"] = (history + update**2) / 2
        return learning_rate * update
    if solver_type == "Adam":
        state["history"] = (history + gradient) / 2
        gradient = state["history"] * np.sqrt(1 - 0.9**step) / (1 - 0.5**step)
    return learning_rate * gradient / (np.sqrt(squares) + 0.01)


@pytest.mark.parametrize("solver_type", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
def test_solver_matches_caffe(solver_type):
    momentum = "" if solver_type in ("AdaGrad", "RMSProp") else "momentum: 0.5"
    config = import_prototxt(
        f'type: "{solver_type}" {momentum} delta: 0.01 rms_decay: 0.8 momentum2: 0.9 base_lr: 0.1 weight_decay: 0.2 '
        'iter_size: 2 clip_gradients: 3 max_iter: 4 lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 1] '
        f"net_param {{ {HDF5_LAYER + LOGITS_LAYER + LOSS_LAYER} }}",
        ip=[WEIGHT],
    )
    features = X.reshape(4, -1)
    one_hot_labels = np.eye(3)[LABELS.astype(int)]
    weight, state = WEIGHT.astype(float), {}
    for step, learning_rate in enumerate([0.1, 0.05, 0.025, 0.025], 1):
        exponentials = np.exp(features @ weight.T)
        probabilities = exponentials / exponentials.sum(1, keepdims=True)
        gradient_sum = 2 * (probabilities - one_hot_labels).T @ features / 4
        gradient = gradient_sum * min(1, 3 / np.linalg.norm(gradient_sum)) / 2 + 0.2 * weight
        weight -= compute_caffe_update(solver_type, gradient, learning_rate, step, state)
    np.testing.assert_allclose(leafsolve.train(config).model.weights()["ip.weight"], weight, atol=1e-5)


def test_v1_syntax_with_stages_and_missing_data(capsys):
    def format_data_layer(source, rule):
        return (
            f'layers {{ type: DATA top: "x" top: "l" include {{ {rule} }} '
            f'data_param {{ source: "{source}" batch_size: 8 backend: LMDB scale: 0.5 }} }}'
        )

    Path("net.prototxt").write_text(
        format_data_layer("train_db", "phase: TRAIN")
        + format_data_layer("test_db", 'stage: "held"')
        + format_data_layer("train_db", 'stage: "seen"')
        + 'layers { name: "ip" type: INNER_PRODUCT bottom: "x" top: "s" blobs_lr: [1, 2] '
        "inner_product_param { num_output: 3 } }"
        'layers { name: "top2" type: ACCURACY bottom: "s" bottom: "l" top: "a" '
        "accuracy_param { top_k: 2 } include { phase: TEST } }"
        'layers { name: "loss" type: SOFTMAX_LOSS bottom: "s" bottom: "l" exclude { max_level: -1 } }'
    )
    solver = (
        'net: "far/away/net.prototxt" lr_policy: "fixed" max_iter: 9 solver_mode: GPU '
        'test_iter: [1, 1] test_state { stage: "held" } test_state { stage: "seen" } test_interval: 7'
    )
    config = Document.from_file(import_prototxt(solver, ip=[WEIGHT[None, None], BIAS[:3]])).data
    assert "test_db is missing" in capsys.readouterr().out
    assert config["device"] == "auto"
    assert config["data"] == {
        "train": "../train_db",
        "val": "../test_db",
        "batch_size": 8,
        "shuffle": False,
        "scale": 0.5,
    }
    assert [layer["name"] for layer in config["net"]] == ["ip", "loss", "top2"]
    assert config["net"][0]["params"] == {"weight": {"init": "constant"}, "bias": {"lr_mult": 2, "decay_mult": 1}}
    assert config["train"] == {"max_iter": 9, "val_interval": 7, "weights": "weights.safetensors"}
    assert load_file("out/weights.safetensors")["ip.weight"].shape == WEIGHT.shape


BGR_IMAGES = np.random.default_rng(0).integers(256, size=(4, 3, 5, 6), dtype=np.uint8)


def encode_png(bgr_image):
    buffer = io.BytesIO()
    Image.fromarray(bgr_image[::-1].transpose(1, 2, 0)).save(buffer, "png")
    return buffer.getvalue()


def write_lmdb_source(encoding):
    """Write `BGR_IMAGES` to an LMDB, and return the type and the options of its data layer."""
    with lmdb.open("db") as database, database.begin(write=True) as transaction:
        for index, image in enumerate(BGR_IMAGES):
            content = {
                "raw": {"data": image.tobytes()},
                "floats": {"floats": image.ravel()},
                "png": {"data": encode_png(image), "encoded": True},
            }[encoding]
            datum = BINARY_MESSAGES["Datum"](channels=3, height=5, width=6, label=index % 3, **content)
            transaction.put(b"%08d" % index, datum.SerializeToString())
    return "Data", 'data_param { source: "db" backend: LMDB batch_size: 2 }'


def write_image_list_source():
    """Write `BGR_IMAGES` as files with a list, and return the type and the options of its data layer."""
    Path("images").mkdir()
    for index, image in enumerate(BGR_IMAGES):
        Path(f"images/a {index}.png").write_bytes(encode_png(image))
    Path("images.txt").write_text("".join(f"a {index}.png {index % 3}\n" for index in range(4)))
    return "ImageData", 'image_data_param { source: "images.txt" root_folder: "images/" batch_size: 2 }'


@pytest.mark.parametrize(
    ("encoding", "is_streamed"), [("raw", False), ("floats", False), ("png", False), ("raw", True), ("list", False)]
)
def test_data_layer_reads_and_transforms_images(encoding, is_streamed, monkeypatch):
    monkeypatch.setattr(records, "MAX_IN_MEMORY_BYTES", 0 if is_streamed else 2**20)
    layer_type, options = write_image_list_source() if encoding == "list" else write_lmdb_source(encoding)
    mean = BGR_IMAGES.mean(0)
    mean_blob = BINARY_MESSAGES["Blob"](num=1, channels=3, height=5, width=6, data=mean.ravel())
    Path("mean.binaryproto").write_bytes(mean_blob.SerializeToString())
    transform = 'transform_param { scale: 0.5 mean_file: "mean.binaryproto" crop_size: 3 mirror: true }'
    data_layer = format_layer(layer_type, f"{options} {transform}", bottoms="", tops="x label")
    batch = Job(import_prototxt(data_layer + LOGITS_LAYER + LOSS_LAYER)).data.val.get_batch(np.arange(4))
    np.testing.assert_allclose(batch["data"], (BGR_IMAGES - mean)[..., 1:4, 1:4] / 2)
    assert batch["label"].tolist() == [0, 1, 2, 0]


def test_all_unsupported_features_are_reported_together():
    Path("net.prototxt").write_text(
        format_layer("Data", 'data_param { source: "db" batch_size: 1 }', "", "x label")
        + format_layer("Python", 'python_param { module: "m" }', name="mine")
        + format_layer("LSTM", "", "y", "z")
        + format_layer("Pooling", "pooling_param { kernel_size: 2 spare: false }", "z", "s")
        + format_layer("Softmax", "softmax_param { axis: 0 }", "s", "p", "soft")
    )
    message = run_cli("import", "caffe", "net.prototxt", "--out", "out", status=2).stderr
    for feature in ("LevelDB", "mine: the type Python", "LSTM", ":4: the field spare", "soft: axis 0"):
        assert feature in message
    assert not Path("out").exists()


def test_existing_output_is_not_overwritten():
    import_prototxt(INPUT + LOGITS_LAYER, ip=[WEIGHT])
    with pytest.raises(InputError, match="exists already"):
        import_prototxt(INPUT + LOGITS_LAYER)


def test_invalid_weights_are_rejected():
    with pytest.raises(InputError, match=r"ip.weight has shape \(3, 120\), but the stored blob has shape \(120, 3\)"):
        import_prototxt(INPUT + LOGITS_LAYER, ip=[WEIGHT.T])
    Path("w.caffemodel").write_bytes(Path("w.caffemodel").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"w.caffemodel: is truncated"):
        leafsolve.import_caffe("in.prototxt", "out", "w.caffemodel")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INPUT + LOGITS_LAYER[:-5], ":2: is truncated"),
        ("layer { " * 99, "nested"),
        ("#" * 2**24, "8 MiB"),
        (INPUT + "layer { name: 3 }", "in.prototxt:2"),
    ],
    ids=["truncated", "nested", "oversized", "syntax error"],
)
def test_invalid_prototxt_is_rejected(text, message):
    with pytest.raises(InputError, match=message):
        import_prototxt(text)
