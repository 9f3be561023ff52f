"""Caffe's layers, losses and fillers, against their definitions in NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn import functional as F

import leafsolve
from tests.helpers import sample_normal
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

CHANNEL_BIAS = BIAS[:, None, None]
KERNEL = sample_normal(4, 2, 3, 2)
CONVOLUTION_PARAM = "convolution_param { kernel_h: 3 kernel_w: 2 stride: 2 pad: 1 pad: 0 group: 2 num_output: 4 }"
TANH_LAYER = format_layer("TanH", tops="t", name="tanh")


def run_torch(function, *arrays, **options):
    return function(*map(torch.tensor, arrays), **options).numpy()


@pytest.mark.parametrize(
    ("text", "blobs", "expected"),
    [
        (
            format_layer("Convolution", CONVOLUTION_PARAM),
            [KERNEL, BIAS.reshape(1, 1, 1, 4)],
            run_torch(F.conv2d, X, KERNEL, BIAS, stride=2, padding=(1, 0), groups=2),
        ),
        (
            format_layer("Deconvolution", CONVOLUTION_PARAM),
            [KERNEL, BIAS],
            run_torch(F.conv_transpose2d, X, KERNEL, BIAS, stride=2, padding=(1, 0), groups=2),
        ),
        (
            format_layer("InnerProduct", "inner_product_param { num_output: 3 transpose: true bias_term: false }"),
            [WEIGHT.T],
            X.reshape(4, -1) @ WEIGHT.T,
        ),
        (
            format_layer("Pooling", "pooling_param { kernel_size: 2 }"),
            [],
            run_torch(F.max_pool2d, X, kernel_size=2, stride=1),
        ),
        (
            format_layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
            [],
            run_torch(F.avg_pool2d, X, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        ),
        (
            format_layer("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL k: 9 }"),
            [],
            X * (1 + run_torch(F.avg_pool2d, X * X, kernel_size=3, stride=1, padding=1)) ** -0.75,
        ),
        (
            format_layer("BatchNorm"),
            [BIAS, 2 * BIAS * BIAS, np.float32([4])],
            (X - CHANNEL_BIAS / 4) / np.sqrt(CHANNEL_BIAS * CHANNEL_BIAS / 2 + 1e-5),
        ),
        (format_layer("Scale", "scale_param { bias_term: true }"), [BIAS, -BIAS], X * CHANNEL_BIAS - CHANNEL_BIAS),
        (format_layer("Bias"), [BIAS], X + CHANNEL_BIAS),
        (
            format_layer("Pooling", "pooling_param { global_pooling: true }", tops="g")
            + format_layer("Flatten", "", "g", "f")
            + format_layer("Scale", "scale_param { axis: 0 }", "x f"),
            [],
            X * X.max((2, 3), keepdims=True),
        ),
        (
            format_layer("PReLU", "prelu_param { channel_shared: true }"),
            [np.float32(0.5).reshape(())],
            np.where(X > 0, X, X / 2),
        ),
        (format_layer("Power", "power_param { power: 3 scale: 2 shift: 1 }"), [], (2 * X + 1) ** 3),
        (format_layer("Exp", "exp_param { base: 2 scale: 3 shift: 1 }"), [], 2 ** (3 * X + 1)),
        (format_layer("Log", "log_param { base: 10 scale: 3 shift: 4 }"), [], np.log10(3 * X + 4)),
        (format_layer("AbsVal") + format_layer("BNLL", "", "y", "y"), [], np.log1p(np.exp(np.abs(X)))),
        (format_layer("Swish", "swish_param { beta: 2 }"), [], X / (1 + np.exp(-2 * X))),
        (format_layer("Clip", "clip_param { min: -0.2 max: 0.5f }"), [], X.clip(-0.2, 0.5)),
        (TANH_LAYER + format_layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", "x t"), [], 2 * X - np.tanh(X)),
        (
            format_layer("Split", tops="a b") + format_layer("Eltwise", "eltwise_param { operation: PROD }", "a b"),
            [],
            X * X,
        ),
        (
            format_layer("Slice", "slice_param { axis: -1 }", tops="a b c")
            + format_layer("Silence", "", "b", "")
            + format_layer("Concat", "", "c a"),
            [],
            np.concatenate([X[..., 4:], X[..., :2]], 1),
        ),
        (
            format_layer("Pooling", "pooling_param { kernel_size: 3 }", tops="p")
            + format_layer("Crop", "crop_param { offset: 1 offset: 2 }", "x p"),
            [],
            X[..., 1:4, 2:6],
        ),
        (format_layer("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 0 } }"), [], X.reshape(4, 24, 5)),
        (format_layer("Flatten", "flatten_param { axis: 2 }"), [], X.reshape(4, 4, 30)),
    ],
    ids=lambda value: value.split('"')[3] if isinstance(value, str) else "",  # the first layer's type
)
def test_layer_matches_its_definition(text, blobs, expected):
    layer_blobs = {"it": blobs} if blobs else {}
    model = leafsolve.load(import_prototxt(INPUT + text, **layer_blobs))
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-4, atol=1e-5)


LOGITS = X.reshape(4, -1) @ WEIGHT.T
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))
CROSS_ENTROPY = run_torch(F.cross_entropy, LOGITS, LABELS.astype(int), reduction="none")
HINGE_LOSSES = np.maximum(1 + np.where(LABELS[:, None] == range(3), -LOGITS, LOGITS), 0)
SIGMOID_LAYER = format_layer("Sigmoid", bottoms="s", tops="p", name="p")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_layer("SoftmaxWithLoss", "loss_param { ignore_label: 2 }", "s label"), CROSS_ENTROPY[[0, 2]].mean()),
        (
            format_layer("SoftmaxWithLoss", "loss_param { ignore_label: 2 normalize: false }", "s label"),
            CROSS_ENTROPY[[0, 2]].sum() / 4,
        ),
        (
            format_layer("SoftmaxWithLoss", "loss_param { normalization: NONE } loss_weight: 3", "s label"),
            3 * CROSS_ENTROPY.sum(),
        ),
        (
            format_layer("Softmax", "", "s", "p") + format_layer("MultinomialLogisticLoss", "", "p label"),
            CROSS_ENTROPY.mean(),
        ),
        (format_layer("HingeLoss", "", "s label"), HINGE_LOSSES.sum() / 4),
        (format_layer("HingeLoss", "hinge_loss_param { norm: L2 }", "s label"), (HINGE_LOSSES**2).sum() / 4),
        (SIGMOID_LAYER + format_layer("EuclideanLoss", "", "s p"), ((LOGITS - PROBABILITIES) ** 2).sum() / 8),
        (
            SIGMOID_LAYER + format_layer("SigmoidCrossEntropyLoss", "", "s p"),
            (np.log1p(np.exp(LOGITS)) - LOGITS * PROBABILITIES).sum() / 4,
        ),
    ],
    ids=range(8),
)
def test_loss_is_normalized_as_in_caffe(text, expected):
    config = import_prototxt(HDF5_LAYER + LOGITS_LAYER + text, ip=[WEIGHT])
    run = leafsolve.train(config, overrides=["train.max_iter=1"])
    assert run.metrics[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_batch_norm_averages_as_in_caffe_and_absorbs_its_scale():
    batch_norm = format_layer("BatchNorm", "batch_norm_param { moving_average_fraction: 0.5 }", name="bn")
    scale = format_layer("Scale", bottoms="y", tops="y")
    logits = LOGITS_LAYER.replace('bottom: "x"', 'bottom: "y"')
    config = import_prototxt(HDF5_LAYER + batch_norm + scale + logits + LOSS_LAYER)
    weights = leafsolve.train(config, overrides=["train.max_iter=2", "data.batch_size=2"]).model.weights()
    assert set(weights) == {"bn.weight", "bn.running_mean", "bn.running_var", "bn.running_count", "ip.weight"}
    batch_variances = X.reshape(2, 2, 4, 30).var((1, 3), ddof=1)
    np.testing.assert_allclose(weights["bn.running_var"], np.average(batch_variances, 0, [1, 2]), rtol=1e-5)


def test_parameters_are_shared_by_name():
    def format_inner_product(name, params):
        return format_layer("InnerProduct", f"inner_product_param {{ num_output: 3 }} {params}", tops=name, name=name)

    layers = [
        format_inner_product("a", 'param { name: "w" } param { name: "b" }'),
        format_inner_product("b", 'param { name: "w" } param { name: "b" }'),
        format_inner_product("c", 'param { name: "w" lr_mult: 3 }'),
        format_layer("Eltwise", bottoms="a b c", tops="s"),
    ]
    run = leafsolve.train(import_prototxt(HDF5_LAYER + "".join(layers) + LOSS_LAYER), "run")
    multipliers = [
        (parameter.name, parameter.lr_mult, parameter.decay_mult) for parameter in run.model.net.table.parameters
    ]
    assert multipliers == [("a.weight", 3, 1), ("a.bias", 1, 1), ("c.bias", 1, 1)]
    np.testing.assert_array_equal(leafsolve.load("run/model.safetensors").predict(x=X), run.model.predict(x=X))


def test_fillers_initialize_a_net_without_weights(capsys):
    bilinear = 'convolution_param { num_output: 1 kernel_size: 4 weight_filler { type: "bilinear" } }'
    text = INPUT + format_layer("Deconvolution", bilinear, name="up")
    fillers = {"zero": "", "ball": 'type: "positive_unitball"', "sparse": 'type: "gaussian" sparse: 10'}
    for name, filler in fillers.items():
        options = f"inner_product_param {{ num_output: 100 weight_filler {{ {filler} }} }}"
        text += format_layer("InnerProduct", options, name=name)
    weights = load_file(import_prototxt(text))
    assert "initialized by its fillers" in capsys.readouterr().out
    np.testing.assert_allclose(weights["up.weight"][3, 0], np.outer(*[[0.25, 0.75, 0.75, 0.25]] * 2))
    np.testing.assert_allclose(weights["ball.weight"].sum(1), 1, rtol=1e-5)
    assert not weights["zero.weight"].any()
    assert (weights["sparse.weight"] != 0).mean() == pytest.approx(0.1, abs=0.01)
