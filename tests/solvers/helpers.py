"""Small training problems that the solver tests share."""

import numpy as np

from leafsolve import Net, Stepper
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import ISolver
from tests.helpers import MLP, make_samples

SHAPES = [(5, 13), (70,), (1,), (20, 3, 2), (4,)]
STEP_COUNT = 40
LR_POLICY = {"type": "exp", "gamma": 0.95}
LR_FACTORS = 0.95 ** np.arange(STEP_COUNT)
INNER_SOLVERS = {  # the required options of the solvers that contain others
    "Lookahead": {"solver": "Adam"},
    "SAM": {"solver": "Adam"},
    "Cautious": {"solver": "Adam"},
    "Mixed": {"solvers": {"matrices": "Muon", "rest": "Adam"}},
}


def make_problem(shapes=SHAPES):
    """Return initial weights, and gradients for each step. Those have a nonzero mean, which Prodigy needs to adapt."""
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in shapes[:-1]] + [np.zeros(shapes[-1], np.float32)]
    gradient_steps = [
        [0.3 * weight + rng.standard_normal(weight.shape, np.float32) * rng.uniform(0.1, 2) for weight in weights]
        for _ in range(STEP_COUNT)
    ]
    return weights, gradient_steps


def assert_final_weights(solver_config, expected_weights, shapes=SHAPES):
    """Assert that a solver reaches `expected_weights` on `make_problem`, within 0.1% of the distance moved."""
    initial_weights, gradient_steps = make_problem(shapes)
    solver = ISolver.from_config(solver_config | {"lr_policy": LR_POLICY})
    stepper = Stepper(solver, [weight.copy() for weight in initial_weights])
    for gradients in gradient_steps:
        stepper.step(gradients)
    for actual, expected, initial in zip(stepper.evaluated(), expected_weights, initial_weights, strict=True):
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected - initial) + 1e-6


def make_net(layers=MLP, batch_size=10):
    return Net(layers, {"data": (batch_size, 7), "label": (batch_size,)}, backend=ReferenceBackend())


def read_weights(net):
    return {name: array.numpy() for name, array in net.table.get_arrays().items()}


def train_net(solver, batch_count=1, step_count=6, layers=MLP, resume_at=None):
    """Return the weights after `step_count` updates on ten samples, accumulated over `batch_count` batches.

    At the iteration `resume_at`, the state is saved and loaded into a new solver.
    """
    net = make_net(layers, 10 // batch_count)
    solver.init(net)
    for iteration in range(step_count):
        if iteration == resume_at:
            solver.save("state.safetensors")
            solver = ISolver.from_config(solver.to_config())
            solver.init(net)
            solver.load("state.safetensors")
        for indices in np.split(np.arange(10), batch_count):
            net.forward(**{name: array[indices] for name, array in make_samples(10).items()})
            net.backward()
        solver.compute_update(net, iteration)
    return read_weights(net)
