"""Loading solver state: from an earlier release, and of another solver."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.config.plugins import load_plugin
from leafsolve.solvers import LBFGS, SGD, Adam, AMSGrad, ISolver, Muon
from tests.helpers import ROOT, assert_same_bits
from tests.solvers.saved_states import SAVED_STEP_COUNT, create_solvers, create_stepper, take_steps

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/solver-states"


@pytest.mark.parametrize("name", ["lbfgs", "attributes", "wrappers", "mixed"])
def test_released_state_resumes(name):
    stepper = create_stepper(create_solvers()[name])
    stepper.load(FIXTURE_DIRECTORY / f"{name}.safetensors")
    with np.load(FIXTURE_DIRECTORY / f"{name}.npz") as recorded:
        for index, weight in enumerate(stepper.weights):
            weight[...] = recorded[f"saved{index}"]
        take_steps(stepper, SAVED_STEP_COUNT)
        for index, weight in enumerate(stepper.weights):
            np.testing.assert_allclose(weight, recorded[f"final{index}"], atol=1e-4)


def test_lbfgs_subclass_saves_its_attributes():
    class Counting(LBFGS):
        def compute_update(self, net, iteration):
            self.call_count = getattr(self, "call_count", 0) + 1
            super().compute_update(net, iteration)

    original = create_stepper(Counting())
    take_steps(original, 2)
    original.save("state.safetensors")
    restored = create_stepper(Counting())
    restored.load("state.safetensors")
    assert restored.solver.call_count == 2


def test_unused_history_is_ignored():
    """Earlier releases saved history for frozen parameters, and Muon's v for matrices."""
    original = create_stepper(Muon())
    take_steps(original, 1)
    state = original.solver.state()
    unused_history = {"0.v": np.ones((3, 3)), "3.m": np.ones(2), "3.v": np.ones(2)}
    assert state.keys().isdisjoint(unused_history)
    solver = create_stepper(Muon()).solver
    solver.load_state(state | unused_history)
    assert_same_bits(solver.state(), state)


@pytest.mark.parametrize(
    ("saved_type", "loading_type", "message"),
    [(Adam, SGD, "0.m is unexpected"), (AMSGrad, Adam, "0.v_max is unexpected"), (SGD, Adam, "0.m is missing")],
)
def test_state_of_another_solver_is_rejected(saved_type, loading_type, message):
    state = create_stepper(saved_type()).solver.state()
    with pytest.raises(InputError, match=message):
        create_stepper(loading_type()).solver.load_state(state)


def test_history_of_another_shape_is_rejected():
    solver = create_stepper(Adam()).solver
    with pytest.raises(InputError, match=r"1.m has shape \(5,\), expected \(4,\)"):
        solver.load_state(solver.state() | {"1.m": np.zeros(5)})


STATEFUL_PLUGIN = """
import itertools, random, threading
import numpy as np
import solver_helpers
from leafsolve.solvers import ISolver

{definition}

class ExternalState(ISolver):
    def compute_update(self, net, iteration):
        for weight in net.table.get_arrays().values():
            weight.assign(weight.numpy() + {expression})
"""
EXTERNAL_STATES = {
    "container": ("ITEMS = []", "(ITEMS.append(1) or len(ITEMS))"),
    "rebound": ("count = 0\ndef bump():\n global count; count += 1; return count", "bump()"),
    "undefined": ("def bump():\n global count; count = globals().get('count', 0) + 1; return count", "bump()"),
    "default": ("def bump(items=[]):\n items.append(1); return len(items)", "bump()"),
    "module": ("", "(solver_helpers.ITEMS.append(1) or len(solver_helpers.ITEMS))"),
    "class": ("class Counter:\n n = 0\ndef bump():\n Counter.n += 1; return Counter.n", "bump()"),
    "new attribute": ("def bump(cls):\n cls.n = getattr(cls, 'n', 0) + 1; return cls.n", "bump(type(self))"),
    "numpy": ("np.random.seed(1)", "np.random.rand()"),
    "random": ("random.seed(1); LOCK = threading.Lock()", "random.random() + LOCK.locked()"),
}


@pytest.fixture
def load_stepper(monkeypatch):
    """Returns a function that loads a plug-in as a new process would."""
    Path("solver_helpers.py").write_text("ITEMS = []")
    monkeypatch.syspath_prepend(Path.cwd())
    random_states = random.getstate(), np.random.get_state()

    def load(definition, expression):
        sys.modules.pop("solver_helpers", None)
        Path("stateful.py").write_text(STATEFUL_PLUGIN.format(definition=definition, expression=expression))
        load_plugin(Path("stateful.py"))
        return create_stepper(ISolver.from_config({"type": "ExternalState"}))

    yield load
    random.setstate(random_states[0])
    np.random.set_state(random_states[1])


@pytest.mark.parametrize("name", EXTERNAL_STATES)
def test_state_outside_the_solver_is_restored(load_stepper, name):
    original = load_stepper(*EXTERNAL_STATES[name])
    take_steps(original, 2)
    original.save("state.safetensors")
    saved_weights = [weight.copy() for weight in original.weights]
    take_steps(original, 1)
    restored = load_stepper(*EXTERNAL_STATES[name])
    restored.load("state.safetensors")
    for weight, saved_weight in zip(restored.weights, saved_weights, strict=True):
        weight[...] = saved_weight
    take_steps(restored, 1)
    for actual, expected in zip(restored.weights, original.weights, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_global_iterator_is_rejected(load_stepper):
    with pytest.raises(InputError, match=r"would lose its `global.stateful.COUNTER`"):
        load_stepper("COUNTER = itertools.count()", "next(COUNTER)").save("state.safetensors")


@pytest.mark.parametrize(("solver_type", "option"), [(Muon, "ns_steps"), (LBFGS, "history_size")])
def test_unrolled_sizes_are_limited(solver_type, option):
    with pytest.raises(InputError, match=option):
        solver_type(**{option: 10**6})
