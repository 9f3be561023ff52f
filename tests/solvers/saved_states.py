"""The cases of tests/fixtures/solver-states, which the release with format 2 saved.

To save them, run this file with that release on the path, and the fixture directory as its argument.
"""

import random
import sys
from collections import deque
from pathlib import Path

import numpy as np

from leafsolve import Stepper
from leafsolve.solvers import LBFGS, SAM, SOAP, Adam, ISolver, Lookahead, Mixed, Prodigy, ScheduleFree

SAVED_STEP_COUNT = 3


def create_solvers():
    class Accumulator:
        total = 0.0

    class Stateful(ISolver):
        """Keeps one value of each serializable type."""

        def init(self, net):
            super().init(net)
            self.buffer = np.zeros(4)
            self.view = self.buffer[1:]
            self.recent = deque(maxlen=2)
            self.generators = {"numpy": np.random.default_rng(0), "python": random.Random(0)}
            self.accumulator = Accumulator()
            self.inner = Adam()
            self.inner.init(net)
            count = 0

            def increment_count():
                nonlocal count
                count += 1
                return count

            self.increment_count = increment_count

        def compute_update(self, net, iteration):
            self.view += self.generators["numpy"].random() + self.generators["python"].random()
            self.recent.append(self.increment_count())
            self.accumulator.total += self.buffer.sum() + sum(self.recent)
            self.inner.base_lr = 1 / self.accumulator.total
            self.inner.compute_update(net, iteration)

    return {
        "lbfgs": LBFGS(history_size=2),
        "attributes": Stateful(),
        "wrappers": Lookahead(solver=SAM(solver=Adam(base_lr=0.1)), k=2),
        "mixed": Mixed(solvers={"matrices": SOAP(), "1": Prodigy(d0=0.01), "rest": ScheduleFree()}),
    }


def create_stepper(solver):
    """Return a stepper whose last array is frozen."""
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in ((3, 3), (4,), (2,), (2,))]
    return Stepper(solver, weights, lr_mult=[1, 1, 1, 0])


def take_steps(stepper, count):
    def evaluate_quartic():
        return sum(float((weight**4).sum()) for weight in stepper.weights), [4 * w**3 for w in stepper.weights]

    for _ in range(count):
        stepper.step(evaluate_quartic)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    for name, solver in create_solvers().items():
        stepper = create_stepper(solver)
        take_steps(stepper, SAVED_STEP_COUNT)
        stepper.save(directory / f"{name}.safetensors")
        saved_weights = {f"saved{index}": weight.copy() for index, weight in enumerate(stepper.weights)}
        take_steps(stepper, SAVED_STEP_COUNT)
        final_weights = {f"final{index}": weight for index, weight in enumerate(stepper.weights)}
        np.savez(directory / f"{name}.npz", **saved_weights, **final_weights)
