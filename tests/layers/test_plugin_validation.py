"""Plug-ins whose results could not be reproduced are rejected."""

import random

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.layers import Elementwise, NumpyLayer
from leafsolve.solvers import SGD
from tests.helpers import MLP, make_config, make_layer


@pytest.mark.parametrize(
    "sample_random", [np.random.normal, lambda: random.random() < 2, lambda: np.random.default_rng().random()]
)
def test_host_random_numbers_in_traced_code_are_rejected(sample_random):
    class Noisy(Elementwise):
        def formula(self, x):
            return x + sample_random()

    class Jitter(SGD):
        def compute_update_value(self, gradient, update):
            return gradient * sample_random()

    emit_layer = make_layer(lambda tape, x: tape.elementwise(lambda value: value * sample_random(), x))
    for sections in ({"net": [Noisy(), *MLP]}, {"net": [emit_layer, *MLP]}, {"solver": {"type": "Jitter"}}):
        with pytest.raises(InputError, match="is traced once"):
            leafsolve.train(make_config(**sections))


@pytest.mark.parametrize(("base_class", "method_name"), [(Elementwise, "formula"), (NumpyLayer, "forward")])
def test_changed_formula_is_rejected_and_an_equivalent_one_is_accepted(base_class, method_name):
    def define_layer(function):
        type("Act", (base_class,), {method_name: lambda self, x: function(x), "__module__": __name__})

    define_layer(lambda x: np.maximum(x, 0.01 * x))
    config = make_config(net=["Act", *MLP])
    leafsolve.train(config, "run")
    define_layer(lambda x: np.where(x > 0, x, x / 100))
    leafsolve.load("run")
    for slope, limit in ((0.011, 1e30), (0.01, 6), (0.01, 255), (0.01, 65504)):
        define_layer(lambda x, slope=slope, limit=limit: np.minimum(np.maximum(x, slope * x), limit))
        for action in (lambda: leafsolve.load("run"), lambda: leafsolve.train(config, "run", resume=True)):
            with pytest.raises(InputError, match=r"Act at .* no longer computes"):
                action()
