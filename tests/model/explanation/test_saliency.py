"""Saliency maps, against PyTorch's gradients."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional

from leafsolve import InputError, Model, Net
from leafsolve.model.explanation.saliency import STEP_COUNT
from leafsolve.ops import ReferenceBackend
from tests.helpers import sample_normal

LAYERS = [
    {"type": "Convolution", "name": "conv", "num_output": 4, "kernel_size": 3},
    {"type": "BatchNorm", "name": "norm"},
    {"type": "TanH"},
    {"type": "Dropout"},
    {"type": "Linear", "name": "head", "num_output": 3},
]


def create_model(loss, label_shape):
    statistics = {"norm.running_mean": sample_normal(4), "norm.running_var": np.arange(1, 5, dtype=np.float32)}
    shapes = {"data": (2, 3, 6, 7), "label": label_shape}
    return Model(Net([*LAYERS, {"type": loss}], shapes, backend=ReferenceBackend(), weights=statistics))


def compute_expected_map(model, image, select_output):
    weights = {name: torch.tensor(array).float() for name, array in model.weights().items()}
    fractions = (torch.arange(STEP_COUNT) + 0.5) / STEP_COUNT
    blurred, coverage = (gaussian_filter(x, (0, 2, 2), mode="constant") for x in (image, np.ones_like(image)))
    baseline = 0.95 * blurred / coverage
    inputs = torch.lerp(torch.tensor(baseline), torch.tensor(image), fractions.reshape(-1, 1, 1, 1)).requires_grad_()
    hidden = functional.conv2d(inputs, weights["conv.weight"], weights["conv.bias"])
    norm_weights = (weights[f"norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    hidden = functional.batch_norm(hidden, *norm_weights).tanh()
    select_output(functional.linear(hidden.flatten(1), weights["head.weight"], weights["head.bias"])).sum().backward()
    magnitudes = np.abs(inputs.grad.mean(dim=0).numpy() * (image - baseline)).sum(axis=0)
    return magnitudes / magnitudes.sum()


def test_map_of_the_predicted_class_matches_pytorch_in_evaluation_mode():
    model, images = create_model("SoftmaxCrossEntropy", (2,)), sample_normal(2, 3, 6, 7)
    result = model.explain(images)
    np.testing.assert_array_equal(result.images, images.transpose(0, 2, 3, 1))
    for image, (actual,), (name,), index in zip(
        images, result.maps, result.targets, model.classify(images), strict=True
    ):
        assert name == str(index)
        expected = compute_expected_map(model, image, lambda logits, index=index: logits[:, index] - logits.mean(dim=1))
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_regression_has_a_map_for_each_target():
    model, images = create_model("MeanSquaredError", (2, 3)), sample_normal(1, 3, 6, 7)
    expected = [compute_expected_map(model, images[0], lambda y, index=index: y[:, index]) for index in range(3)]
    np.testing.assert_allclose(model.explain(images).maps[0], expected, atol=1e-6)
    with pytest.raises(InputError, match="background does not apply to images"):
        model.explain(images, background=images)
