"""Updates without gradients, or with non-finite values, are rejected."""

import numpy as np
import pytest

import leafsolve
from leafsolve import DivergedError, InputError
from leafsolve.solvers import LBFGS, SGD, Adam
from tests.helpers import MLP, make_samples, sample_normal


def test_non_finite_step_leaves_the_weights_unchanged():
    weights, expected_weights = [np.ones(4, np.float32)], [np.ones(4, np.float32)]
    stepper = leafsolve.Stepper(Adam(clip_gradients=1), weights)
    with pytest.raises(DivergedError, match="step 1: the gradients hold"):
        stepper.step([np.float32([np.inf, 1, 1, 1])])
    stepper.step([sample_normal(4)])
    leafsolve.Stepper(Adam(clip_gradients=1), expected_weights).step([sample_normal(4)])
    with pytest.raises(DivergedError, match="the update gives"):
        leafsolve.Stepper(SGD(base_lr=1e30), weights).step([np.full(4, 1e30, np.float32)])
    with pytest.raises(DivergedError):
        leafsolve.Stepper(LBFGS(line_search="none", base_lr=1e39), weights).step(lambda: (1.0, [sample_normal(4)]))
    np.testing.assert_array_equal(weights, expected_weights)


def test_update_requires_gradients():
    net = leafsolve.Net(MLP, {"data": (46, 7), "label": (46,)})
    solver = Adam()
    solver.init(net)
    net.forward(**make_samples())
    with pytest.raises(InputError, match=r"net.backward\(\) before each update"):
        solver.compute_update(net, 0)
    net.learnable_weights_gradients()[1].assign(np.ones(9))
    solver.compute_update(net, 0)
