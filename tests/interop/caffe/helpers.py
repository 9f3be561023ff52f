"""Sample data, and functions that write and import small Caffe projects."""

from pathlib import Path

import h5py
import numpy as np

import leafsolve
from leafsolve.data.arrays.caffe_schema import BINARY_MESSAGES

_rng = np.random.default_rng(0)
X = _rng.uniform(-1, 1, (4, 4, 5, 6)).astype(np.float32)
LABELS = np.float32([0, 2, 1, 2])
WEIGHT = _rng.standard_normal((3, 120), np.float32) / 10
BIAS = _rng.standard_normal(4, np.float32)


def format_layer(layer_type, options="", bottoms="x", tops="y", name="it"):
    """Return a layer as prototxt. `bottoms` and `tops` are space-separated blob names."""
    blobs = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name}" type: "{layer_type}" {" ".join(blobs)} {options} }}\n'


INPUT = 'input: "x" input_shape { dim: 4 dim: 4 dim: 5 dim: 6 }\n'
HDF5_LAYER = 'layer { type: "HDF5Data" top: "x" top: "label" hdf5_data_param { source: "list.txt" batch_size: 4 } }\n'
LOGITS_LAYER = format_layer(
    "InnerProduct", "inner_product_param { num_output: 3 bias_term: false }", tops="s", name="ip"
)
LOSS_LAYER = format_layer("SoftmaxWithLoss", bottoms="s label", name="loss")


def make_blob(array):
    return {"shape": {"dim": array.shape}, "data": array.ravel()}


def import_prototxt(text, **layer_blobs):
    """Import `text` with the stored weights `layer_blobs`, and `X` and `LABELS` as the data of `HDF5_LAYER`."""
    with h5py.File("data.h5", "w") as file:
        file.update({"x": X, "label": LABELS})
    Path("list.txt").write_text("data.h5\n")
    Path("in.prototxt").write_text(text)
    layers = [{"name": name, "blobs": list(map(make_blob, arrays))} for name, arrays in layer_blobs.items()]
    Path("w.caffemodel").write_bytes(BINARY_MESSAGES["Net"](layers=layers).SerializeToString())
    return leafsolve.import_caffe("in.prototxt", "out", "w.caffemodel" if layer_blobs else None)
