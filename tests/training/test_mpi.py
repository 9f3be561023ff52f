"""Data-parallel runs under a real MPI launcher."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import leafsolve
from leafsolve.storage.run_files import read_metrics
from tests.helpers import (
    COMMAND,
    MLP,
    assert_close,
    assert_same_bits,
    make_config,
    make_samples,
    mark_thorough_except,
    write_config_file,
    write_regression_table,
)

pytestmark = pytest.mark.thorough

MPIEXEC = Path(sys.executable).with_name("mpiexec")
TIMEOUT_SECONDS = 240
NET = [
    {"type": "Convolution", "num_output": 3, "kernel_size": 2, "bias": False},
    {"type": "BatchNorm", "name": "norm"},
    {"type": "Dropout", "ratio": 0.2},
    *MLP[:3],
    {"type": "SoftmaxCrossEntropy", "class_weights": [1, 2, 3, 4], "ignore_label": 0},
]
PID_PLUGIN = """
import os, pathlib
pathlib.Path("pid" + os.environ["PMI_RANK"]).write_text(str(os.getpid()))
"""
FAILING_PLUGIN = """import os
from leafsolve.layers import NumpyLayer
class Failing(NumpyLayer):
    def forward(self, x):
        assert os.environ["PMI_RANK"] == "0" or (x == 1).all(), "not on rank 0"
        return x
"""
PAIRING_PLUGIN = """
from leafsolve.layers import Layer, NumpyLayer, Param
class Pairing(Layer):
    def weights(self, shape):
        return {"weight": Param(shape[1:], init=0.1)}
    def emit(self, tape, x, weight):
        similarities = tape.einsum("nc,mc->nm", tape.elementwise(lambda x, w: x * w, x, weight), x)
        return tape.einsum("nm,mc->nc", similarities, x)
class AddPrevious(NumpyLayer):
    def forward(self, x):
        return x + x[range(-1, len(x) - 1)]
    def backward(self, grad, x):
        return grad + grad[range(1 - len(x), 1)]
"""
OPEN_COUNTING_PLUGIN = """
import os
from PIL import Image
from leafsolve.data.images import decoding
decoding.FILES_PER_TASK = 3
open_image = Image.open
def count_and_open(*args, **options):
    with open("opened" + os.environ["PMI_RANK"], "a") as file:
        file.write(".")
    return open_image(*args, **options)
Image.open = count_and_open
"""


def write_image_config(batch_size=5, solver_type="Momentum", net=NET, **train_options):
    np.savez("d.npz", data=np.random.default_rng(0).standard_normal((46, 1, 4, 4)), label=make_samples()["label"])
    solver_options = {"line_search": "none"} if solver_type == "LBFGS" else {"clip_gradients": 0.5}
    config = make_config(
        data={"train": "d.npz", "val": 0.05, "batch_size": batch_size, "augment": True},
        net=net,
        solver={"type": solver_type, "iter_size": 2, **solver_options},
        train={"max_iter": 8, "log_interval": 3, **train_options},
    )
    write_config_file(config)


def start_mpi_training(rank_count, *arguments):
    command = [MPIEXEC, "-n", str(rank_count), *COMMAND, "train", "c.yaml", *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_mpi_training(rank_count, *arguments, status=0):
    """Train c.yaml on `rank_count` ranks, assert the exit status, and return the output."""
    process = start_mpi_training(rank_count, *arguments)
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def assert_matches_single_process(directory):
    expected_run = leafsolve.train("c.yaml", "single")
    assert_close(load_file(f"{directory}/model.safetensors"), expected_run.model.weights(), 1e-4)
    for record, expected in zip(read_metrics(Path(directory)), expected_run.metrics, strict=True):
        assert record.pop("phase") == expected.pop("phase")
        assert record | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-4, abs=1e-6)


def wait_for_checkpoint(process, min_iteration):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    checkpoints = Path("run/checkpoints")
    while not any(int(path.stem.removeprefix("iter-")) >= min_iteration for path in checkpoints.glob("iter-*")):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("rank_count", "batch_size", "solver_type"),
    mark_thorough_except([(2, 5, "Momentum"), (3, 2, "LAMB"), (2, 23, "LBFGS")], (3, 2, "LAMB")),
)
def test_ranks_reach_the_weights_of_a_single_process(rank_count, batch_size, solver_type):
    """With three ranks, one has no training samples, and one has no validation samples."""
    write_image_config(batch_size, solver_type, ema=0.5)
    assert run_mpi_training(rank_count).count(f"{rank_count} ranks") == 1
    assert [path.name for path in Path("runs").iterdir()] == ["c"]
    assert_matches_single_process("runs/c")


def test_ranks_pool_sample_weights_of_soft_labels():
    rng = np.random.default_rng(0)
    np.savez("d.npz", data=make_samples()["data"], label=rng.dirichlet(np.ones(4), 46), w=rng.integers(0, 3, 46) / 2)
    data = {"train": "d.npz", "val": 0.3, "sample_weight": "w"}
    write_config_file(make_config(data=data, solver={"iter_size": 2}, train={"max_iter": 4}))
    run_mpi_training(2, "--set", "kernels=gpu")
    assert_matches_single_process("runs/c")


def test_layers_that_pair_samples_see_those_of_all_ranks():
    Path("pairing.py").write_text(PAIRING_PLUGIN)
    np.savez("d.npz", **make_samples())
    net = [*MLP[:2], {"type": "Pairing"}, {"type": "AddPrevious"}, *MLP[2:]]
    data = {"train": "d.npz", "val": 0.3, "batch_size": 2}
    write_config_file(make_config(plugins=["pairing.py"], data=data, net=net, train={"max_iter": 4}))
    run_mpi_training(3)
    assert_matches_single_process("runs/c")


def test_each_rank_gathers_its_samples_from_the_device_dataset():
    write_image_config()
    run_mpi_training(2, "--set", "kernels=gpu")
    assert_matches_single_process("runs/c")


def test_regression_metrics_are_reduced_over_ranks():
    config = write_regression_table("t.csv")
    write_config_file(
        config | {"net": [{"type": "Linear", "num_output": 1}, {"type": "Huber"}], "train": {"epochs": 1}}
    )
    run_mpi_training(3)
    assert_matches_single_process("runs/c")


@pytest.mark.parametrize("first_lr_mult", mark_thorough_except([1, 0], 0))
def test_checkpoint_resumes_with_another_rank_count(first_lr_mult):
    write_image_config(net=[NET[0] | {"lr_mult": first_lr_mult}, *NET[1:]])
    run_mpi_training(2, "--out", "run", "--set", "train.max_iter=4")
    run_mpi_training(3, "--out", "run", "--resume")
    assert_matches_single_process("run")


def test_unsynchronized_batch_norm_saves_the_statistics_of_rank_0():
    write_image_config(6, net=[NET[1] | {"sync": False, "momentum": 1}, *MLP], max_iter=1)
    run_mpi_training(2, "--out", "run", "--set=data.shuffle=false", "--set=data.val=0", "--set=data.augment=false")
    rank_0_samples = np.load("d.npz")["data"][6:9]  # the first half of the second batch
    running_mean = load_file("run/model.safetensors")["norm.running_mean"]
    np.testing.assert_allclose(running_mean, rank_0_samples.mean(), rtol=1e-4)


def test_killed_job_resumes_exactly():
    Path("pid.py").write_text(PID_PLUGIN)
    write_image_config(max_iter=300, checkpoint_interval=10)
    run_mpi_training(2, "--out", "uninterrupted")
    for signal_number, iteration in ((signal.SIGKILL, 30), (signal.SIGTERM, 90)):
        process = start_mpi_training(2, "--out", "run", "--resume", "--set", "plugins=pid.py")
        wait_for_checkpoint(process, iteration)
        os.kill(int(Path("pid1").read_text()), signal_number)
        output = process.communicate(timeout=60)[0]
        assert process.returncode != 0
        assert ("stopped at iteration" in output) == (signal_number == signal.SIGTERM)
    run_mpi_training(2, "--out", "run", "--resume")
    assert_same_bits(load_file("run/model.safetensors"), load_file("uninterrupted/model.safetensors"))


def test_failing_rank_aborts_the_job_with_its_message():
    Path("failing.py").write_text(FAILING_PLUGIN)
    write_image_config(net=[{"type": "Failing"}, *MLP])
    output = run_mpi_training(2, "--set", "plugins=failing.py", status=2)
    assert "rank 1: failing.py:5: layer failing1: AssertionError: not on rank 0" in output
    assert run_mpi_training(2, status=2).count("unknown layer type") == 1
    write_image_config()
    assert run_mpi_training(2, "--set", "solver.base_lr=1e38", status=1).count("diverged") == 1


def test_image_decoding_is_distributed_over_ranks():
    Path("count.py").write_text(OPEN_COUNTING_PLUGIN)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(21, 4, 4), dtype=np.uint8)):
        Path(f"images/{index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{index % 4}/{index}.png")
    data = {"train": "images", "image_size": 4, "channels": "grey"}
    write_config_file(make_config(data=data, train={"max_iter": 3}))
    run_mpi_training(2, "--set", "plugins=count.py")
    assert [len(Path(f"opened{rank}").read_text()) for rank in range(2)] == [12, 9]
    assert_matches_single_process("runs/c")
