"""Soft labels and sample weights in the criteria, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, create_dataset
from leafsolve.base.errors import InputError
from leafsolve.layers import (
    Accuracy,
    Hinge,
    Huber,
    LogSoftmax,
    Loss,
    NegativeLogLikelihood,
    Softmax,
    SoftmaxCrossEntropy,
)
from leafsolve.net.graph import NetGraph
from leafsolve.net.inference import Inference
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops.reference_backend import ReferenceBackend

CLASS_WEIGHTS = [1.0, 2.5, 0.25]


class QuarticError(Loss):
    def formula(self, x, y):
        return (x - y) ** 4


def create_graph(layers, arrays):
    return NetGraph(layers, {name: array.shape for name, array in arrays.items()})


def compute_loss_and_gradient(layers, **arrays):
    backend = ReferenceBackend()
    trace = TrainingTrace(create_graph(layers, arrays), input_gradients=["data"])
    trace.upload_batches(backend, arrays)
    backend.compile(trace.ops)[0](seed=0, draw=0, adds=0)
    return backend.read(trace.losses)[0], backend.read(trace.input_gradients["data"])


def evaluate(layers, **arrays):
    inference = Inference(create_graph(layers, arrays), ReferenceBackend())
    return inference.evaluate(inference.validate_dataset(create_dataset(arrays, "the arrays")))


def create_batch(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape), torch.tensor(rng.normal(size=shape)).softmax(1).numpy()


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4, 3)])
@pytest.mark.parametrize("class_weights", [None, CLASS_WEIGHTS])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_soft_cross_entropy_matches_pytorch(shape, class_weights, smoothing):
    logits, labels = create_batch(shape)
    x = torch.tensor(logits, requires_grad=True)
    weight = class_weights and torch.tensor(class_weights, dtype=torch.float64)
    expected = F.cross_entropy(x, torch.tensor(labels), weight, label_smoothing=smoothing)
    expected.backward()
    nets = [[SoftmaxCrossEntropy(class_weights=class_weights, label_smoothing=smoothing)]]
    if not smoothing:
        nets.append([LogSoftmax(), NegativeLogLikelihood(class_weights=class_weights)])
    for layers in nets:
        loss, gradient = compute_loss_and_gradient(layers, data=logits, label=labels)
        assert loss == pytest.approx(expected.item())
        np.testing.assert_allclose(gradient, x.grad, atol=1e-7)


def test_soft_labels_may_be_the_output_of_a_layer():
    logits, teacher = create_batch((5, 3))
    layers = [Softmax(name="targets", inputs=["teacher"]), SoftmaxCrossEntropy(inputs=["data", "targets"])]
    loss, _ = compute_loss_and_gradient(layers, data=logits, teacher=teacher)
    assert loss == pytest.approx(F.cross_entropy(torch.tensor(logits), torch.tensor(teacher).softmax(1)).item())


def test_accuracy_compares_with_the_most_probable_class():
    logits, labels = create_batch((40, 3))
    labels[:10] = [0, 0.5, 0.5]
    results = evaluate([SoftmaxCrossEntropy(), Accuracy(name="top2", top_k=2)], data=logits, label=labels)
    assert results["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == labels.argmax(1)))
    assert results["top2"] == pytest.approx(np.mean(logits.argmin(1) != labels.argmax(1)))


@pytest.mark.parametrize("row", [[0.5, 0.2, 0.2], [1.5, -0.5, 0], [0, 0, 0]])
def test_row_that_is_no_distribution_is_rejected(row):
    logits, labels = create_batch((5, 3))
    labels[3] = row
    with pytest.raises(InputError, match=r"row 3 of 'label'.*sum to 1"):
        evaluate([SoftmaxCrossEntropy()], data=logits, label=labels)


@pytest.mark.parametrize(
    ("loss", "message"), [(Hinge(), "not soft labels"), (SoftmaxCrossEntropy(ignore_label=0), "does not apply")]
)
def test_options_that_need_class_indices_reject_soft_labels(loss, message):
    with pytest.raises(InputError, match=message):
        NetGraph([loss], {"data": (5, 3), "label": (5, 3)})


@pytest.mark.parametrize(
    ("loss", "has_indices"),
    [
        (SoftmaxCrossEntropy(class_weights=CLASS_WEIGHTS, ignore_label=1, label_smoothing=0.1), True),
        (SoftmaxCrossEntropy(class_weights=CLASS_WEIGHTS), False),
        (Hinge(reduction="per_sample"), True),
        (Huber(), False),
        (QuarticError(), False),
    ],
)
def test_integer_weight_equals_repeating_the_sample(loss, has_indices):
    logits, labels = create_batch((6, 3, 2))
    labels = labels.argmax(1) if has_indices else labels
    counts = np.array([1, 0, 3, 2, 1, 0])
    weighted = {"data": logits, "label": labels, SAMPLE_WEIGHT_NAME: counts}
    repeated = {"data": logits.repeat(counts, 0), "label": labels.repeat(counts, 0)}
    value, gradient = compute_loss_and_gradient([loss], **weighted)
    expected_value, repeated_gradient = compute_loss_and_gradient([loss], **repeated)
    expected_gradient = np.zeros_like(logits)
    np.add.at(expected_gradient, np.arange(6).repeat(counts), repeated_gradient)
    assert value == pytest.approx(expected_value)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-7)
    assert evaluate([loss], **weighted) == pytest.approx(evaluate([loss], **repeated) | {"samples": 6})

    value, gradient = compute_loss_and_gradient([loss], **weighted | {SAMPLE_WEIGHT_NAME: np.zeros(6)})
    assert value == 0
    assert not gradient.any()
