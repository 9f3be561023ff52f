"""Accumulated passes equal one larger batch, where the denominators of the losses depend on the data."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import leafsolve
from leafsolve.layers import Loss
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import LBFGS, SAM, SGD
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import assert_close, make_config, mark_thorough_except, sample_normal

CLASS_WEIGHTS = [0.1, 1.0, 5.0]
LAYERS = [
    {"type": "Linear", "name": "fc", "num_output": 3, "flatten": False},
    {"type": "SoftmaxCrossEntropy", "ignore_label": -100},
    {"type": "SoftmaxCrossEntropy", "inputs": ["fc", "other"], "class_weights": CLASS_WEIGHTS, "loss_weight": 0.5},
]
WEIGHTS = {"fc.weight": sample_normal(3, 4, seed=1), "fc.bias": sample_normal(3, seed=2)}


def make_arrays():
    label, other = np.random.default_rng(0).integers(0, 3, (2, 6, 5))
    label[:2, 1:] = label[2:4] = -100  # the second batch of two samples has no label at all
    return {"data": sample_normal(6, 4, 5), "label": label, "other": other}


def compute_torch_step(arrays):
    """Return the loss of all samples, and the weights after one step with a learning rate of 1."""
    weight, bias = weights = [torch.tensor(array, requires_grad=True) for array in WEIGHTS.values()]
    data, label, other = map(torch.tensor, arrays.values())
    logits = weight @ data + bias[:, None]
    loss = cross_entropy(logits, label) + 0.5 * cross_entropy(logits, other, torch.tensor(CLASS_WEIGHTS))
    loss.backward()
    return loss.item(), {name: (w - w.grad).detach().numpy() for name, w in zip(WEIGHTS, weights, strict=True)}


def run_manual_step(layers, solver, batch_size, reads_gradients=False):
    arrays = make_arrays()
    shapes = {name: (batch_size, *array.shape[1:]) for name, array in arrays.items()}
    net = leafsolve.Net(layers, shapes, backend=ReferenceBackend(), weights=WEIGHTS)
    solver.init(net)
    for start in range(0, 6, batch_size):
        net.forward(**{name: array[start : start + batch_size] for name, array in arrays.items()})
        if reads_gradients:
            net.learnable_weights_gradients()[0].numpy()
        net.backward()
    solver.compute_update(net, 0)
    return {name: array.numpy() for name, array in net.table.get_arrays().items()}


@pytest.mark.parametrize("kernels", mark_thorough_except(["cpu", "gpu"], "cpu"))
def test_iter_size_matches_one_pytorch_batch(kernels):
    data = {"train": make_arrays(), "batch_size": 2, "shuffle": False}
    config = make_config(data=data, net=LAYERS, solver={"type": "SGD", "base_lr": 1, "iter_size": 3}, kernels=kernels)
    step = create_train_step(Job(config), WEIGHTS)
    step.queue_iterations()
    step.synchronize()
    expected_loss, expected_weights = compute_torch_step(make_arrays())
    assert step.counters.loss_sum / step.counters.loss_count == pytest.approx(expected_loss, rel=1e-5)
    assert_close(step.weights.read_mutable(), expected_weights, 1e-5)


@pytest.mark.parametrize("reads_gradients", [False, True])
def test_manual_accumulation_matches_one_pytorch_batch(reads_gradients):
    assert_close(
        run_manual_step(LAYERS, SGD(base_lr=1), 2, reads_gradients), compute_torch_step(make_arrays())[1], 1e-5
    )


@pytest.mark.parametrize("create_solver", [LBFGS, lambda: SAM(solver=SGD(base_lr=1))])
def test_solvers_that_repeat_passes_accumulate_like_one_batch(create_solver):
    assert_close(run_manual_step(LAYERS, create_solver(), 2), run_manual_step(LAYERS, create_solver(), 6), 1e-5)


def test_denominator_may_depend_on_the_output():
    class PositiveMean(Loss):
        def formula(self, x, y):
            return np.where(x > 0, (x - y) ** 2, 0)

        def emit_element_weights(self, tape, x, y):
            return tape.elementwise(lambda x: x > 0, x)

    slices = [{"type": "Slice", "name": "target", "inputs": "data", "stop": 3}]
    layers = [LAYERS[0], *slices, {"type": "PositiveMean", "inputs": ["fc", "target"]}]
    assert_close(run_manual_step(layers, SGD(base_lr=1), 2), run_manual_step(layers, SGD(base_lr=1), 6), 1e-5)


def test_repeated_passes_leave_running_statistics_alone():
    def compute_running_mean(loss):
        return run_manual_step([LAYERS[0], {"type": "BatchNorm", "name": "norm"}, loss], SGD(), 2)["norm.running_mean"]

    plain_loss = {"type": "SoftmaxCrossEntropy", "inputs": ["norm", "other"]}
    np.testing.assert_allclose(compute_running_mean(LAYERS[1]), compute_running_mean(plain_loss), rtol=1e-6)


def test_constant_denominators_are_not_pooled():
    assert TrainingTrace(Job(make_config()).graph, accumulates=True).denominator_sums is None
