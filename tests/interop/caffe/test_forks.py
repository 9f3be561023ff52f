"""The layers of Caffe's forks, against PyTorch. The weights are encoded independently of the importer's schema."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import leafsolve
from leafsolve import InputError
from leafsolve.model.predictions import write_predictions
from tests.helpers import load_reference_model, sample_normal
from tests.interop.caffe.helpers import INPUT, X, format_layer

IMAGES = torch.tensor(X)
SCALE, SHIFT, MEAN, STD = (torch.tensor(sample_normal(4, seed=seed)) for seed in range(4))
KERNELS = torch.tensor(sample_normal(4, 1, 3, 3))
MAX_POOL_LAYER = format_layer(
    "Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }", tops="p mask", name="pool"
)
MEAN_POOL_LAYER = format_layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", tops="a", name="mean")


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + encode_varint(number // 128)


def encode_field(field_number, content):
    """Encode a length-delimited protobuf field."""
    return encode_varint(8 * field_number + 2) + encode_varint(len(content)) + content


def encode_blob(tensor):
    shape = encode_field(1, b"".join(map(encode_varint, tensor.shape)))
    return encode_field(7, shape) + encode_field(5, tensor.numpy().tobytes())


def import_model(text, *blobs):
    """Import a deploy net in which the layer "it" has the stored weights `blobs`."""
    Path("in.prototxt").write_text(INPUT + text)
    layer = encode_field(1, b"it") + b"".join(encode_field(7, encode_blob(blob)) for blob in blobs)
    Path("w.caffemodel").write_bytes(encode_field(100, layer))
    return load_reference_model(leafsolve.import_caffe("in.prototxt", "out", "w.caffemodel" if blobs else None))


@pytest.mark.parametrize(
    ("text", "blobs", "expected"),
    [
        (
            format_layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }"),
            [],
            F.max_pool2d(IMAGES, 2),
        ),
        (
            format_layer("ConvolutionDepthwise", "convolution_param { num_output: 4 kernel_size: 3 }"),
            [KERNELS, SHIFT],
            F.conv2d(IMAGES, KERNELS, SHIFT, groups=4),
        ),
        (format_layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"), [], IMAGES[:, [0, 2, 1, 3]]),
        (
            MEAN_POOL_LAYER + format_layer("Axpy", bottoms="a x x"),
            [],
            IMAGES.mean((2, 3), keepdim=True) * IMAGES + IMAGES,
        ),
        (
            format_layer("BN", "bn_param { frozen: true }"),
            [blob[None] for blob in (SCALE, SHIFT, MEAN, STD**2)],
            F.batch_norm(IMAGES, MEAN, STD**2, SCALE, SHIFT),
        ),
        (
            format_layer("BN", "bn_param { bn_mode: INFERENCE }"),
            [SCALE, SHIFT],
            IMAGES * SCALE[:, None, None] + SHIFT[:, None, None],
        ),
        (
            format_layer("Interp", "interp_param { zoom_factor: 3 }"),
            [],
            F.interpolate(IMAGES, (13, 16), None, "bilinear", True),
        ),
        (
            MAX_POOL_LAYER + format_layer("Upsample", "upsample_param { scale: 2 pad_out_h: true }", "p mask"),
            [],
            F.max_unpool2d(*F.max_pool2d(IMAGES, 2, ceil_mode=True, return_indices=True), 2, output_size=(5, 6)),
        ),
        (
            format_layer("Reduction", "reduction_param { operation: SUMSQ axis: 2 coeff: 3 }"),
            [],
            3 * (IMAGES**2).sum((2, 3)),
        ),
        (format_layer("ArgMax", "argmax_param { axis: 1 }"), [], IMAGES.argmax(1, keepdim=True)),
        (
            format_layer("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
            [],
            torch.stack(IMAGES.flatten(1).topk(2)[::-1], 1)[..., None],
        ),
        (format_layer("Softmax", "softmax_param { axis: -1 }"), [], IMAGES.softmax(3)),
        (
            format_layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
            [SCALE],
            F.normalize(IMAGES) * SCALE[:, None, None],
        ),
        (format_layer("Permute", "permute_param { order: 0 order: 2 }"), [], IMAGES.permute(0, 2, 1, 3)),
        (
            format_layer("ReLU") + format_layer("Accuracy", bottoms="y label", tops="a", name="left over"),
            [],
            IMAGES.relu(),
        ),
    ],
)
def test_layer_matches_its_definition(text, blobs, expected):
    np.testing.assert_allclose(import_model(text, *blobs).predict(X), expected, atol=1e-4)


def test_prior_boxes_match_ssd():
    options = "prior_box_param { min_size: 2 max_size: 4.5 aspect_ratio: 4 variance: 0.2 }"
    corners, variances = import_model(MEAN_POOL_LAYER + format_layer("PriorBox", options, "a x")).predict(X)[0]
    sizes = np.array([(2, 2), (3, 3), (4, 1), (1, 4)]) / [6, 5]
    np.testing.assert_allclose(corners.reshape(4, 4), np.hstack([0.5 - sizes / 2, 0.5 + sizes / 2]), atol=1e-6)
    np.testing.assert_allclose(variances, 0.2)


def test_detections_are_decoded_suppressed_and_written_as_boxes():
    boxes = np.float32([[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.45], [0.5, 0.5, 0.7, 0.9]])
    arrays = {
        "offsets": np.float32([[0] * 8 + [5, 0, 0, 10 * np.log(2)]]),
        "scores": np.float32([[0.1, 0.8, 0.1, 0, 0.9, 0.1, 0.4, 0, 0.6]]),
        "priors": np.stack([boxes.ravel(), np.full(12, 0.1)])[None],
    }
    config = {"type": "Detections", "inputs": list(arrays), "num_classes": 3, "threshold": 0.2, "keep": 4}
    model = leafsolve.Model(leafsolve.Net([config], {name: array.shape for name, array in arrays.items()}))
    write_predictions(model, arrays, Path("boxes.csv"))
    rows = np.loadtxt("boxes.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(rows, [[0, 1, 0.9, *boxes[1]], [0, 2, 0.6, 0.6, 0.3, 0.8, 1.1]], atol=1e-6)


def test_pooling_mask_is_rejected_outside_upsample():
    with pytest.raises(InputError, match="a pooling mask as a bottom"):
        import_model(MAX_POOL_LAYER + format_layer("ReLU", bottoms="mask"))
