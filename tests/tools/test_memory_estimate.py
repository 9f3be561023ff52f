import pytest

from leafsolve.tools.memory_estimate import estimate_memory
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import make_config, sample_normal

HIDDEN = [{"type": "Linear", "num_output": 600}, {"type": "TanH"}, {"type": "Dropout"}]
HEAD = [{"type": "Linear", "num_output": 4}, {"type": "SoftmaxCrossEntropy"}]


def create_job(depth, **sections):
    data = {"train": {"data": sample_normal(1024, 600), "label": [0, 1, 2, 3] * 256}, "batch_size": 1024}
    return Job(
        make_config(data=data, net=[{"type": "Sequential", "layers": HIDDEN, "repeat": depth}, *HEAD], **sections)
    )


@pytest.mark.thorough
def test_estimate_is_near_the_allocated_memory():
    backend = (step := create_train_step(create_job(8), {})).net.backend
    assert step.solver.history
    assert estimate_memory(create_job(8)).device == pytest.approx(backend.allocated_bytes, rel=0.1)


def test_estimate_follows_recompute():
    plain, recomputing = (estimate_memory(create_job(12, recompute=value)) for value in (False, True))
    assert (plain.recomputes, recomputing.recomputes) == (False, True)
    assert plain.weights == pytest.approx(12 * 600 * 600 * 4, rel=0.01)
    assert plain.solver_state == pytest.approx(3 * plain.weights, rel=0.01)
    assert recomputing.activations < 0.8 * plain.activations
