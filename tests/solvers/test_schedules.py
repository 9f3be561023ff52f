"""Learning rate policies against PyTorch's schedulers."""

import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import leafsolve
from leafsolve.solvers import SGD
from tests.helpers import make_config


def make_optimizer():
    return torch.optim.SGD([torch.zeros(1)], lr=0.5, momentum=0.9)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("policy", "make_scheduler"),
    [
        ("fixed", lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1)),
        ({"type": "step", "stepsize": 7, "gamma": 0.3}, lambda optimizer: lr_scheduler.StepLR(optimizer, 7, 0.3)),
        ({"type": "multistep", "steps": [3, 20]}, lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 20])),
        ({"type": "exp", "gamma": 0.9}, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)),
        (
            {"type": "inv", "gamma": 0.1, "power": 0.75},
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda i: (1 + i / 10) ** -0.75),
        ),
        ({"type": "poly", "power": 2, "max_iter": 30}, lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 30, 2)),
        (
            {"type": "sigmoid", "gamma": -0.5, "stepsize": 9},
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda i: 1 / (1 + math.exp((i - 9) / 2))),
        ),
        (
            {"type": "cosine", "min_lr": 0.1, "max_iter": 30},
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30, 0.1),
        ),
        (
            {"type": "cosine_restarts", "period": 7},
            lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7),
        ),
        (
            {"type": "cosine_restarts", "period": 3, "growth": 2, "min_lr": 0.1},
            lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, 2, 0.1),
        ),
        (
            {"type": "wsd", "max_iter": 30, "warmup": 4, "decay": 0.4, "min_lr": 0.05},
            lambda optimizer: lr_scheduler.LambdaLR(
                optimizer, lambda i: np.interp(i, [0, 3, 18, 30], [0.25, 1, 1, 0.1])
            ),
        ),
        (
            {"type": "wsd", "max_iter": 30, "shape": "sqrt"},
            lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda i: 1 - math.sqrt(max(i - 24, 0) / 6)),
        ),
        ({"type": "one_cycle", "max_iter": 30}, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, 30)),
        ({"type": "fixed", "warmup": 4}, lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3)),
    ],
)
def test_policy_matches_pytorch(policy, make_scheduler):
    solver = SGD(base_lr=0.5, lr_policy=policy)
    scheduler = make_scheduler(make_optimizer())
    for iteration in range(29):
        assert solver.rate(iteration) == pytest.approx(scheduler.get_last_lr()[0])
        scheduler.step()


def test_plateau_matches_pytorch():
    options = {"factor": 0.5, "patience": 2, "threshold": 0.01, "cooldown": 1, "min_lr": 0.01}
    solver = SGD(base_lr=0.5, lr_policy={"type": "plateau", **options})
    scheduler = lr_scheduler.ReduceLROnPlateau(make_optimizer(), **options)
    for loss in np.random.default_rng(0).uniform(1, 2, 50):
        solver.lr_policy.observe(loss)
        scheduler.step(loss)
        assert solver.rate(0) == pytest.approx(scheduler.get_last_lr()[0])
    assert solver.rate(0) == 0.01


def test_epochs_are_converted_to_iterations():
    """46 samples in updates of 2 × 5 make 4.6 iterations per epoch."""
    solver = {
        "iter_size": 2,
        "base_lr": 1,
        "lr_policy": {"type": "multistep", "steps": ["1 epoch"], "gamma": 0.5, "warmup": "0.4 epochs"},
    }
    run = leafsolve.train(make_config(solver=solver, train={"max_iter": "1.5 Epochs", "log_interval": 1}))
    assert [record["lr"] for record in run.metrics] == [0.5, 1, 1, 1, 1, 0.5, 0.5]


def test_cosine_requires_max_iter_outside_train():
    with pytest.raises(leafsolve.InputError, match="max_iter"):
        leafsolve.Stepper(SGD(lr_policy="cosine"), [np.ones(1)])
