"""Times every command and public function, on generated inputs of a given scale."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import lmdb
import numpy as np
from PIL import Image

import leafsolve
from benchmarks.harness import time_calls
from benchmarks.nets import LENET, NORM, RELU, conv, dense, linear
from leafsolve.config.document import to_yaml
from leafsolve.data.arrays.caffe_schema import BINARY_MESSAGES

SCALES = {"Small": 0.01, "Default": 1, "Ten times": 10}
LOSS = {"type": "SoftmaxCrossEntropy"}

# The commands, by a description of their input at scale 1. Each may write to `out`.
COMMANDS = {
    "": ["--help", "schema", "devices", "doctor"],
    "CSV, 100,000 × 20": [
        "init table.csv --out out/config.yaml",
        "check table.yaml",
        "train table.yaml --out out",
        "evaluate table table.csv",
        "predict table table.csv --out out/predictions.csv",
    ],
    "10,000 PNG files": [
        "init images --out out/config.yaml",
        "train images.yaml --out out",
        "predict pictures images --out out/predictions.csv",
    ],
    "50,000 images in `.npz`": ["train arrays.yaml --out out", "evaluate arrays arrays.npz"],
    "50,000 images in LMDB": ["train records.yaml --out out"],
    "60 layers": [
        "check deep.yaml",
        "check deep.yaml --gradients",
        "train deep.yaml --out out",
        "time deep.yaml",
        "export deep --out out/model.onnx",
    ],
    "6 million weights": [
        "import caffe deploy.prototxt --weights net.caffemodel --out out",
        "export net --out out/model.onnx",
    ],
    "10,000 log lines": ["plot log --out out/curves.png"],
}


def write_config(name, layers, run_directory=None, **data):
    """Write `name`.yaml, a config of one iteration, and train it if `run_directory` is set."""
    config = {"data": data, "net": [*layers, LOSS], "solver": {"type": "Adam"}, "train": {"max_iter": 1}}
    Path(f"{name}.yaml").write_text(to_yaml(config))
    if run_directory:
        leafsolve.train(f"{name}.yaml", run_directory, quiet=True)


def write_table(row_count, rng):
    """Write a CSV file and its config and run, and return its columns."""
    columns = {f"x{index}": rng.standard_normal(row_count).round(4) for index in range(17)}
    columns |= {name: rng.choice(list("abcde"), row_count).astype(object) for name in ("color", "town", "label")}
    duckdb.sql("from columns").write_csv("table.csv")
    write_config("table", dense(64, 5), "table", train="table.csv", target="label")
    return columns


def write_images(image_count, rng):
    """Write images as .npz and LMDB, and a fifth of them as PNG files, with configs. Return the images and labels."""
    images = rng.integers(256, size=(image_count, 1, 28, 28), dtype=np.uint8)
    labels = np.arange(image_count) % 10
    for index, image in enumerate(images[: image_count // 5, 0]):
        Path(f"images/{labels[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{labels[index]}/{index}.png", compress_level=1)
    write_config("images", LENET, "pictures", train="images")
    np.savez("arrays.npz", data=images, label=labels)
    write_config("arrays", LENET, "arrays", train="arrays.npz")
    with lmdb.open("records", map_size=2**33) as database, database.begin(write=True) as transaction:
        for index, image in enumerate(images):
            datum = BINARY_MESSAGES["Datum"](channels=1, height=28, width=28, data=image.tobytes(), label=labels[index])
            transaction.put(b"%08d" % index, datum.SerializeToString())
    write_config("records", LENET, train="records")
    return images, labels


def write_caffe_model(output_count, rng):
    """Write a Caffe model of one layer with 1,000 inputs, and import it."""
    Path("deploy.prototxt").write_text(
        'input: "x" input_shape { dim: 1 dim: 1000 } layer { name: "ip" type: "InnerProduct" bottom: "x" top: "y" '
        f"inner_product_param {{ num_output: {output_count} bias_term: false }} }}"
    )
    blob = {"shape": {"dim": [output_count, 1000]}, "data": rng.random(output_count * 1000, np.float32).tolist()}
    message = BINARY_MESSAGES["Net"](layers=[{"name": "ip", "blobs": [blob]}])
    Path("net.caffemodel").write_bytes(message.SerializeToString())
    leafsolve.import_caffe("deploy.prototxt", "net", "net.caffemodel")


def write_log(record_count, rng):
    Path("log").mkdir()
    records = ({"phase": "train", "iter": index, "lr": 0.1, "loss": rng.random()} for index in range(record_count))
    Path("log/metrics.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))


def time_command(command_line):
    """Return the seconds of the second of two runs, for which the kernels are cached."""
    for _ in range(2):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").mkdir()
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "leafsolve", *command_line.split()], capture_output=True, check=True)
    return time.perf_counter() - start


def time_functions(columns, images, labels):
    table_model, lenet, large_model = map(leafsolve.load, ("table", "arrays", "net"))
    weights = list(large_model.weights().values())
    gradients = [weight.copy() for weight in weights]
    stepper = leafsolve.Stepper(leafsolve.solvers.Adam(), weights)
    layer = leafsolve.layers.Layer.from_config(conv(16, 3, 1))
    input_shape = (max(len(images) // 12_500, 1), 16, 8, 8)
    calls = {
        ("100,000 × 20 in a dict", "Model.classify"): lambda: table_model.classify(columns),
        ("50,000 images in an array", "Model.predict"): lambda: lenet.predict(images),
        ("50,000 images in an array", "assess"): lambda: leafsolve.assess(lenet, (images, labels)),
        ("6 million weights", "load"): lambda: leafsolve.load("net"),
        ("6 million weights", "Model.save"): lambda: large_model.save("out/model.safetensors"),
        ("6 million weights", "Stepper.step"): lambda: stepper.step(gradients),
        ("4 × 16 × 8 × 8", "check_layer"): lambda: leafsolve.check_layer(layer, input_shape),
    }
    return [(*titles, time_calls(call, budget_seconds=0.3, round_count=1)) for titles, call in calls.items()]


def time_all(scale):
    """Return (input description, command or function, seconds) for each, with the input sizes times `scale`."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        columns = write_table(int(100_000 * scale), rng)
        images, labels = write_images(int(50_000 * scale), rng)
        blocks = [conv(16, 3, 1), NORM, RELU] * max(int(20 * scale), 1)
        write_config("deep", [*blocks, linear(10)], "deep", dataset="digits")
        write_caffe_model(int(6000 * scale), rng)
        write_log(int(10_000 * scale), rng)
        results = [
            (description, command_line, time_command(command_line))
            for description, command_lines in COMMANDS.items()
            for command_line in command_lines
        ]
        return results + time_functions(columns, images, labels)
