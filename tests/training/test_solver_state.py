"""A solver that is written in Python resumes with whatever state it keeps, or is rejected before training."""

import itertools
import json
import random
from collections import Counter, deque
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.solvers import SGD, Adam, ISolver
from tests.helpers import assert_same_bits, make_config


class NestedStateSolver(ISolver, abstract=True):
    inner: ISolver = Adam(base_lr=0.01)

    def init(self, net):
        super().init(net)
        self.inner.init(net)
        self.other_solvers = [SGD(momentum=0.9)]
        self.other_solvers[0].init(net)
        self.recent_gradients = deque(maxlen=3)
        self.namespace = SimpleNamespace(iterations=set())
        self.pairs = [(net, np.zeros(1))]
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)

    def compute_update(self, net, iteration):
        gradient = net.learnable_weights_gradients()[0]
        self.recent_gradients.append(gradient.numpy() * sum(generator.random() for generator in self.generators))
        self.namespace.iterations.add(iteration)
        step_count = self.pairs[0][1]
        step_count += 1
        gradient.assign(np.mean(self.recent_gradients, axis=0) * len(self.namespace.iterations) + step_count / 99)
        (self.inner if iteration % 2 else self.other_solvers[0]).compute_update(net, iteration)


def assert_resumes_exactly(create_solver):
    expected = leafsolve.train(make_config() | {"solver": create_solver()}).model.weights()
    leafsolve.train(make_config(train={"max_iter": 9}) | {"solver": create_solver()}, "run")
    run = leafsolve.train(make_config() | {"solver": create_solver()}, "run", resume=True)
    assert_same_bits(run.model.weights(), expected)


def test_solver_resumes_with_its_queues_generators_and_inner_solvers():
    assert_resumes_exactly(NestedStateSolver)


def test_solver_resumes_with_its_views_closures_and_class_attributes():
    def create_solver():
        class AliasingSolver(ISolver, abstract=True):
            iterations = {}  # noqa: RUF012

            def init(self, net):
                super().init(net)
                self.buffer = np.zeros(20)
                self.view = self.buffer[2:20:2]
                self.gradients = gradients = []

                def append_and_get_first(gradient):
                    gradients.append(gradient)
                    return gradients[0]

                self.append_and_get_first = append_and_get_first

            def compute_update(self, net, iteration):
                bias = net.learnable_weights_data()[1]
                gradient = net.learnable_weights_gradients()[1].numpy()
                self.buffer *= 0.9
                self.view += gradient + self.append_and_get_first(gradient)
                type(self).iterations[iteration] = True
                bias.assign(bias.numpy() - self.view / (len(self.iterations) + len(self.gradients)))

        return AliasingSolver()

    assert_resumes_exactly(create_solver)


def test_solver_resumes_with_custom_state_and_recomputes_derived_attributes():
    class Noisy(ISolver):
        noise_std: float = 0.1

        def init(self, net):
            super().init(net)
            self.rng = np.random.default_rng(0)
            self.visit_counts = Counter()
            self.scale = 2 * self.noise_std

        def compute_update(self, net, iteration):
            self.visit_counts[iteration // 3] += 1
            weight = net.learnable_weights_data()[0]
            weight.assign(weight.numpy() + self.rng.normal(0, self.scale / self.visit_counts[iteration // 3]))

        def state(self):
            rng_state = np.frombuffer(json.dumps(self.rng.bit_generator.state).encode(), np.uint8)
            return super().state() | ({"rng": rng_state} if self.visit_counts else {})

        def load_state(self, state):
            super().load_state(state)
            self.rng.bit_generator.state = json.loads(bytes(state["rng"]))

    assert_resumes_exactly(Noisy)
    solver = Noisy(noise_std=3)
    leafsolve.train(make_config(train={"max_iter": 22}) | {"solver": solver}, "run", resume=True)
    assert solver.scale == 6
    assert solver.visit_counts == dict.fromkeys(range(7), 3) | {7: 1}


@pytest.mark.parametrize("value", [itertools.count(), np.random.default_rng().random, partial(sum, [])])
def test_unserializable_solver_state_is_rejected_before_training(value):
    class UnserializableSolver(NestedStateSolver):
        def init(self, net):
            super().init(net)
            self.steps = value

    with pytest.raises(InputError, match="would lose its `steps`"):
        leafsolve.train(make_config() | {"solver": UnserializableSolver()})
    assert not Path("runs").exists()
