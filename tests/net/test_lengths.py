"""A padded sequence gets the result that PyTorch gives it without padding, or its net is rejected."""

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import mean_absolute_error, r2_score
from torch.nn import functional

import leafsolve
from leafsolve import InputError
from leafsolve.layers import NumpyLayer
from leafsolve.opencl.devices import open_backend
from leafsolve.ops import ReferenceBackend
from leafsolve.storage.migrations import migrate_metadata
from leafsolve.training.job import Job
from tests.helpers import assert_close, make_config, make_layer, mark_thorough_except, sample_normal

LENGTHS = np.array([12, 5, 8, 7])
X = sample_normal(4, 3, 12)
ARRAYS = {"data": X, "data.length": LENGTHS}
MEAN = {"type": "Pooling", "pool": "average", "global_pooling": True}
CONVOLUTION = {"type": "Convolution", "name": "it", "num_output": 3, "kernel_size": 3}
MAX_POOLING = {"type": "Pooling", "kernel_size": 3, "stride": 2, "pad": 1, "round_mode": "ceil"}
CASES = {  # the layers, and a function of one unpadded sequence and the weights of the layer "it"
    "convolution": ([CONVOLUTION], functional.conv1d),
    "same convolution": ([CONVOLUTION | {"pad": 1}], lambda x, w, b: functional.conv1d(x, w, b, padding=1)),
    "strided convolution": (
        [CONVOLUTION | {"pad": 1, "stride": 3, "dilation": 2}],
        lambda x, w, b: functional.conv1d(x, w, b, 3, 1, 2),
    ),
    "deconvolution": (
        [CONVOLUTION | {"type": "Deconvolution", "stride": 2, "pad": 1}],
        lambda x, w, b: functional.conv_transpose1d(x, w, b, 2, 1),
    ),
    "residual": (
        [{"type": "Residual", "layers": [CONVOLUTION | {"pad": 1}]}],
        lambda x, w, b: x + functional.conv1d(x, w, b, padding=1),
    ),
    "max pooling": ([MAX_POOLING], lambda x: functional.max_pool1d(x, 3, 2, 1, ceil_mode=True)),
    "average pooling": (
        [{"type": "Pooling", "pool": "average", "kernel_size": 2, "pad": 1}],
        lambda x: functional.avg_pool1d(x, 2, padding=1),
    ),
    "upsample": ([{"type": "Upsample", "scale": 3}], lambda x: x.repeat_interleave(3, 1)),
    "slice": ([{"type": "Slice", "axis": 2, "start": 1, "stop": 7}], lambda x: x[:, 1:7]),
    "slice to the end": ([{"type": "Slice", "axis": 2, "stop": -2}], lambda x: x[:, :-2]),
    "pad": ([{"type": "Pad", "before": 1, "after": 2, "value": 3}], lambda x: functional.pad(x, (1, 2), value=3)),
    "class token": ([{"type": "ClassToken", "name": "it"}], lambda x, w: torch.cat([w[:, None], x], 1)),
    "log softmax": ([{"type": "LogSoftmax", "axis": 2}], lambda x: x.log_softmax(1)),
    "minimum": ([{"type": "Reduce", "operation": "min", "axes": 2, "keep": True}], lambda x: x.amin(1, True)),
}


def create_net(layers, arrays=ARRAYS, backend=None, **options):
    shapes = {name: array.shape for name, array in arrays.items()}
    return leafsolve.Net(layers, shapes, backend=backend or ReferenceBackend(), **options)


def read_torch_weights(net):
    return [torch.tensor(w.numpy(), dtype=torch.float32, requires_grad=True) for w in net.learnable_weights_data()]


@pytest.mark.parametrize("case", CASES)
def test_result_is_that_of_the_unpadded_sequence_also_in_onnx(case):
    layers, function = CASES[case]
    net = create_net([*layers, MEAN])
    for weight in net.learnable_weights_data():
        weight.assign(sample_normal(*weight.shape))
    weights = read_torch_weights(net)
    samples = [torch.tensor(x[:, :length]) for x, length in zip(X, LENGTHS, strict=True)]
    expected = torch.stack([function(x, *weights).mean(1, keepdim=True) for x in samples]).detach()
    np.testing.assert_allclose(net.predict(**ARRAYS), expected, atol=1e-5)
    leafsolve.Model(net).export("m.onnx")
    np.testing.assert_allclose(onnxruntime.InferenceSession("m.onnx").run(None, ARRAYS)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kernels", mark_thorough_except([None, "cpu", "gpu"], None))
def test_training_pass_matches_pytorch_on_unpadded_sequences(kernels):
    layers = [CONVOLUTION | {"bias": False}, {"type": "BatchNorm", "name": "norm"}, MAX_POOLING, "MeanSquaredError"]
    arrays = ARRAYS | {"label": sample_normal(4, 3, 6, seed=1)}
    net = create_net(layers, arrays, kernels and open_backend("auto", kernels), input_gradients="data")
    loss = float(net.forward(**arrays))
    actual = net.backward() | {w.name: w.numpy() for w in net.learnable_weights_gradients()}
    actual["running_var"] = net.table.get_arrays()["norm.running_var"].numpy()

    data, running_var = torch.tensor(X, requires_grad=True), torch.ones(3)
    kernel, scale, shift = weights = read_torch_weights(net)
    features = [functional.conv1d(x[:, :length], kernel) for x, length in zip(data, LENGTHS, strict=True)]
    normalized = functional.batch_norm(torch.cat(features, 1)[None], torch.zeros(3), running_var, scale, shift, True)
    pooled = [CASES["max pooling"][1](x) for x in normalized[0].split((LENGTHS - 2).tolist(), 1)]
    errors = [y - label[:, : y.shape[1]] for y, label in zip(pooled, torch.tensor(arrays["label"]), strict=True)]
    expected_loss = torch.cat(errors, 1).square().mean()
    expected_loss.backward()
    gradients = zip(["data", *net.learnable_weights_names()], [data, *weights], strict=True)
    assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
    assert_close(actual, {name: x.grad.numpy() for name, x in gradients} | {"running_var": running_var.numpy()}, 1e-4)


@pytest.mark.parametrize(
    "layers",
    [
        ["Flatten", {"type": "Linear", "num_output": 2}],
        [{"type": "Linear", "num_output": 2}],
        [CONVOLUTION | {"kernel_size": 7}, MEAN],  # longer than a sequence
        [{"type": "Slice", "axis": 2, "start": 6}, MEAN],
        [{"type": "Permute", "order": [0, 2, 1]}],
        [{"type": "Reduce", "axes": 1}, "Softmax"],
        [{"type": "Concat", "axis": 2, "inputs": ["data", "data"]}, "Flatten"],
        [CONVOLUTION, {"type": "GRU", "num_output": 2, "bidirectional": True, "output": "last"}],
        [
            CONVOLUTION | {"pad": 2},
            {"type": "Slice", "axis": 2, "stop": 12, "name": "causal"},
            {"type": "Add", "inputs": ["causal", "data"]},
            MEAN,
        ],
        [make_layer(lambda tape, x: tape.map(x.shape, lambda n, c, i: x[n, c, i + 1])), MEAN],
    ],
)
def test_values_of_the_padding_change_nothing(layers):
    net = create_net(layers)
    other = np.where(np.arange(12) < LENGTHS[:, None, None], X, 100)
    np.testing.assert_array_equal(net.predict(**ARRAYS | {"data": other}), net.predict(**ARRAYS))


def test_sum_of_two_arrays_keeps_the_positions_of_both():
    arrays = ARRAYS | {"other": X[::-1], "other.length": LENGTHS[::-1]}
    net = create_net([{"type": "Add", "inputs": ["data", "other"]}, MEAN], arrays)
    sums = np.where(np.arange(12) < LENGTHS[:, None, None], X, 0).sum(axis=2)
    expected = (sums + sums[::-1]) / np.maximum(LENGTHS, LENGTHS[::-1])[:, None]
    np.testing.assert_allclose(net.predict(**arrays)[..., 0], expected, atol=1e-6)


def test_named_lengths_apply_only_to_their_layer():
    layer, arrays = {"type": "LSTM", "name": "it", "num_output": 2}, {"data": X, "n": LENGTHS}
    named = create_net([layer | {"lengths": "n"}, MEAN], arrays).predict(**arrays)
    unpadded_mean = create_net([layer, MEAN]).predict(**ARRAYS)
    np.testing.assert_allclose(named, unpadded_mean * LENGTHS[:, None, None] / X.shape[2], atol=1e-6)


def test_plugin_declares_its_output_length():
    layer = make_layer(lambda tape, x: tape.slice(x, 2, 0, None, 2))
    type(layer).get_output_length = lambda self, length, shape: (length + 1) // 2
    expected = [x[:, :length:2].mean(axis=1) for x, length in zip(X, LENGTHS, strict=True)]
    np.testing.assert_allclose(create_net([layer, MEAN]).predict(**ARRAYS)[..., 0], expected, atol=1e-6)


class Reverse(NumpyLayer, abstract=True):
    def forward(self, x):
        return x[..., ::-1]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "GroupNorm", "group": 1}, "statistics would include the padding"),
        ({"type": "LayerNorm"}, "use a LayerNorm with over: channels"),
        ({"type": "Resize", "scale": 2}, "would interpolate the padding"),
        ({"type": "Slice", "axis": 2, "start": -2}, "counts from the end of the padding"),
        ({"type": "Reduce", "operation": "mean", "axes": 2, "keep": True}, "mean would count the padding"),
        ({"type": "Pad", "after": 2, "reflect": True}, "would mirror the padding"),
        ({"type": "Permute", "order": [0, 2, 1]}, "layer permute1 moves the positions"),
        (make_layer(lambda tape, x: tape.slice(x, 2, 0, None, 2)), "layer it moves the positions"),
        (
            make_layer(lambda tape, x: tape.mean(x, 2, keepdims=True)),
            "layer it: its result for a sequence changes",
        ),
        (Reverse(), "changes when that is padded"),
    ],
)
def test_layer_that_cannot_ignore_padding_is_rejected(layer, message):
    with pytest.raises(InputError, match=f"{message}.*mask_padding: false"):
        create_net([layer, MEAN])
    net = create_net([{"type": "Sequential", "layers": [layer, MEAN], "mask_padding": False}])
    assert np.isfinite(net.predict(**ARRAYS)).all()


def test_format_2_model_and_checkpoint_still_read_padding():
    layers = [CONVOLUTION, MEAN, {"type": "MeanSquaredError"}]
    data = ARRAYS | {"label": sample_normal(4, 3)}
    expected = create_net(layers[:2], {"data": X}).predict(X)
    model = migrate_metadata({"format_version": 2, "net": layers[:2], "inputs": {"data": [], "data.length": []}})
    np.testing.assert_array_equal(create_net(model["net"]).predict(**ARRAYS), expected)

    config = make_config(data={"train": data, "batch_size": 4}, net=layers)
    job = Job(config)
    assert "data.length" in job.graph.input_shapes
    description = job.identity | {"preprocessing": None}
    checkpoint = migrate_metadata({"format_version": 2, "checkpoint": description})["checkpoint"]
    assert "data.length" not in Job(config, checkpoint=checkpoint).graph.input_shapes


@pytest.mark.parametrize("stride", [1, 3])
def test_regression_metrics_exclude_padding(stride):
    lengths = (LENGTHS - 1) // stride + 1
    is_unpadded = np.arange(12 // stride) < lengths[:, None]
    labels = np.where(is_unpadded[:, None], 5 + 2 * X[:, ::-1, ::stride], 99)
    data = {"train": ARRAYS | {"label": labels}, "batch_size": 3, "label_mean": 5, "label_std": 2}
    job = Job(make_config(data=data, net=[CONVOLUTION | {"pad": 1, "stride": stride}, {"type": "MeanSquaredError"}]))
    net = leafsolve.Net(job.graph.standalone_layers, job.graph.input_shapes, backend=ReferenceBackend())
    metrics = job.task.create_metrics(job.graph, job.data.preprocessing, job.data.train, job.ranks)
    net.inference.evaluate(job.data.train, metrics.add_batch)
    results = metrics.compute_results()

    predicted, actual = (array.swapaxes(1, 2)[is_unpadded] for array in (5 + 2 * net.predict(**ARRAYS), labels))
    assert results["mae"] == pytest.approx(mean_absolute_error(actual, predicted), rel=1e-4)
    assert results["r2"] == pytest.approx(r2_score(actual, predicted), rel=1e-4)
    assert results["baseline_rmse"] == pytest.approx(np.sqrt(actual.var(axis=0).mean()), rel=1e-4)
    assert len(results["points"][0]) == lengths.sum()


def test_accuracy_at_each_position_excludes_padding():
    labels = X.argmax(axis=1)
    net = create_net([CONVOLUTION | {"pad": 1}, {"type": "SoftmaxCrossEntropy"}], ARRAYS | {"label": labels})
    is_correct = net.predict(**ARRAYS).argmax(axis=1) == labels
    expected = is_correct[np.arange(12) < LENGTHS[:, None]].mean()
    assert net.evaluate(label=labels, **ARRAYS)["accuracy"] == pytest.approx(expected)
