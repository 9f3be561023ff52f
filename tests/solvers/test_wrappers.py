"""Solvers that contain other solvers."""

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError, Stepper
from leafsolve.solvers import LBFGS, SAM, SGD, Adam, ISolver, Lookahead, Mixed, Wrapper
from tests.helpers import MLP, assert_close, assert_same_bits, make_config, make_samples, mark_thorough_except
from tests.solvers.helpers import make_net, make_problem, read_weights, train_net


def compute_gradients(net):
    net.table.discard_gradients()
    net.forward(**make_samples(10))
    net.backward()
    return [array.numpy() for array in net.learnable_weights_gradients()]


def test_sam_uses_perturbed_gradient_and_updates_statistics_once():
    layers = [MLP[0], {"type": "BatchNorm", "name": "norm"}, *MLP[1:]]
    net = make_net(layers)
    weights = net.learnable_weights_data()
    gradients = compute_gradients(net)
    expected = read_weights(net)
    gradient_norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients))
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.assign(weight.numpy() + 0.3 * gradient / gradient_norm)
    for weight, gradient in zip(weights, compute_gradients(net), strict=True):
        expected[weight.name] -= 0.1 * gradient
    assert_close(train_net(SAM(solver=SGD(), base_lr=0.1, rho=0.3), step_count=1, layers=layers), expected, 1e-9)


def test_sam_wraps_line_search():
    unwrapped = train_net(LBFGS(), step_count=3)
    assert_close(train_net(SAM(solver=LBFGS(), rho=1e-9), step_count=3), unwrapped, 1e-5)
    perturbed = train_net(SAM(solver=LBFGS(), rho=0.1), step_count=3)
    assert not np.allclose(perturbed["hidden.weight"], unwrapped["hidden.weight"])


def test_lookahead_wraps_line_search():
    initial = train_net(SGD(), step_count=0)
    unwrapped = train_net(LBFGS(), step_count=3)
    expected = {name: 0.75 * initial[name] + 0.25 * unwrapped[name] for name in initial}
    assert_close(train_net(Lookahead(solver=LBFGS(), k=3, alpha=0.25), step_count=3), expected, 1e-9)


def test_plugin_wrapper_resumes_and_delegates_learning_rate():
    class Twice(Wrapper):
        def compute_update(self, net, iteration):
            self.solver.compute_update(net, 2 * iteration)
            self.reevaluate()
            self.solver.compute_update(net, 2 * iteration + 1)

    solver = Twice(solver=Adam(), base_lr=0.02)
    assert solver.to_config() == {"type": "Twice", "solver": Adam(base_lr=0.02).to_config()}
    assert_close(train_net(solver, step_count=3, resume_at=2), train_net(Adam(base_lr=0.02), step_count=6), 1e-9)


@pytest.mark.parametrize(("first_type", "second_type"), [("LAMB", "Prodigy"), ("Adafactor", "ScheduleFree")])
def test_mixed_equals_separate_solvers(first_type, second_type):
    configs = {"[03]": {"type": first_type, "weight_decay": 0.1}, "rest": {"type": second_type, "clip_gradients": 2}}
    weights, gradient_steps = make_problem()
    expected = {}
    for config, indices in zip(configs.values(), [(0, 3), (1, 2, 4)], strict=True):
        stepper = Stepper(ISolver.from_config(config), [weights[index].copy() for index in indices])
        for gradients in gradient_steps:
            stepper.step([gradients[index] for index in indices])
        expected |= dict(zip(indices, stepper.evaluated(), strict=True))

    stepper = Stepper(Mixed(solvers=configs), weights)
    for gradients in gradient_steps:
        stepper.step(gradients)
    assert_close(dict(enumerate(stepper.evaluated())), expected, 1e-4)


@pytest.mark.parametrize(
    ("solvers", "message"),
    [
        ({"hiden": "SGD", "rest": "SGD"}, "no unassigned tensor matches 'hiden'"),
        ({"matrices": "SGD"}, "no solver matches hidden.bias"),
        ({"rest": "LBFGS"}, "is not a traced rule"),
        ({"rest": {"type": "SGD", "iter_size": 2}}, "belong on Mixed"),
    ],
)
def test_invalid_mixed_config_is_rejected(solvers, message):
    with pytest.raises(InputError, match=message):
        leafsolve.train(make_config() | {"solver": {"type": "Mixed", "solvers": solvers}})


@pytest.mark.parametrize("kernels", mark_thorough_except(["cpu", "gpu"], "cpu"))
def test_nested_solvers_train_and_resume(kernels):
    rules = {"hidden": {"type": "Cautious", "solver": "SOAP"}, "matrices": "Muon", "rest": "ScheduleFree"}
    config = make_config(train={"max_iter": 24, "log_interval": 4, "log_norms": True}, kernels=kernels)
    config["solver"] = {
        "type": "Lookahead",
        "solver": {"type": "SAM", "solver": {"type": "Mixed", "solvers": rules}},
        "iter_size": 2,
    }
    uninterrupted = leafsolve.train(config)
    leafsolve.train(config, "resumed", overrides={"train.max_iter": 7})
    resumed = leafsolve.train(config, "resumed", resume=True)
    assert_same_bits(resumed.model.weights(), uninterrupted.model.weights())
    losses = [record["loss"] for record in uninterrupted.metrics if record["phase"] == "train"]
    assert losses[-1] < losses[0]
