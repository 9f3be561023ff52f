"""Running statistics belong to the weights that are evaluated."""

import numpy as np
import pytest
import torch

import leafsolve
from leafsolve.ops import ReferenceBackend
from leafsolve.solvers import ScheduleFree
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import MLP, assert_close, assert_same_bits, make_config, make_samples, mark_thorough_except

LAYERS = [MLP[0], {"type": "BatchNorm", "name": "norm"}, *MLP[1:]]
SAMPLES = make_samples(20)
SCHEDULE_FREE = {"type": "ScheduleFree", "base_lr": 0.1}
SECTIONS = {
    "schedule_free": {"solver": SCHEDULE_FREE},
    "wrapped": {"solver": {"type": "Lookahead", "solver": SCHEDULE_FREE, "base_lr": 0.1}},
    "both": {"solver": SCHEDULE_FREE, "train": {"ema": 0.9}},
}


def read_weights(net):
    return {name: array.numpy() for name, array in net.table.get_arrays().items()}


def assert_calibrated(weights):
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.BatchNorm1d(9))
    model[0].load_state_dict({key: torch.tensor(weights[f"hidden.{key}"]).float() for key in ("weight", "bias")})
    torch.optim.swa_utils.update_bn(torch.tensor(SAMPLES["data"]).split(5), model)
    assert_close(
        weights, {f"norm.{key}": getattr(model[1], key).numpy() for key in ("running_mean", "running_var")}, 1e-4
    )


@pytest.mark.parametrize(
    ("case", "kernels"),
    mark_thorough_except(
        [*((case, None) for case in SECTIONS), ("both", "cpu"), ("both", "gpu")], None, key=lambda case: case[1]
    ),
)
def test_training_evaluates_calibrated_statistics_and_keeps_its_own(case, kernels):
    config = make_config(data={"train": SAMPLES, "shuffle": False}, net=LAYERS, **SECTIONS[case])
    step = create_train_step(Job(config | {"kernels": kernels or "auto"}), {}, None if kernels else ReferenceBackend())
    for _ in range(6):
        step.queue_iterations()
    state = step.snapshot_state().tensors
    with step.use_evaluated_weights():
        assert_calibrated(read_weights(step.net))
    assert_same_bits(step.snapshot_state().tensors, state)


def test_manual_loop_calibrates_on_its_recent_batches():
    net = leafsolve.Net(LAYERS, {"data": (5, 7), "label": (5,)}, backend=ReferenceBackend())
    solver = ScheduleFree(base_lr=0.1)
    solver.init(net)
    for iteration, indices in enumerate(np.arange(20).reshape(4, 5)):
        net.forward(**{name: array[indices] for name, array in SAMPLES.items()})
        net.backward()
        solver.compute_update(net, iteration)
    trained_weights = read_weights(net)
    with solver.evaluated_weights():
        assert_calibrated(read_weights(net))
    assert_same_bits(read_weights(net), trained_weights)
