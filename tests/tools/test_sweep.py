"""Sweeps. All use one small net, so that its kernels are compiled once."""

import csv
import errno
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.base.memoization import memoization_scope
from leafsolve.cli.main import main
from leafsolve.data.images import decoding
from leafsolve.data.sources import array_files
from leafsolve.data.tables import reading
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.storage.run_files import read_metrics
from leafsolve.tools.sweep import runner
from leafsolve.tools.sweep.grid import parse_axes
from leafsolve.training.job import Job
from leafsolve.training.loop import TrainingLoop
from tests.helpers import (
    COMMAND,
    MLP,
    ROOT,
    assert_same_bits,
    make_config,
    make_samples,
    record_calls,
    write_config_file,
)

LEARNING_RATES = {"solver.base_lr": [0.001, 0.1]}
HANGING_POLICY = """
import os
import time

from leafsolve.solvers import Policy


class Hang(Policy):
    def rate(self, base_lr, i):
        while i == 12 and "HANG" in os.environ:
            time.sleep(1)
        return base_lr
"""


@pytest.fixture(autouse=True)
def write_inputs():
    np.savez("d.npz", **make_samples())
    write_config_file(make_config(data={"train": "d.npz", "val": 0.2}, train={"log_interval": 5}), "c.yaml")


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs a command line in this process, checks its exit status and returns its output."""

    def run(command_line, status=0):
        monkeypatch.setattr(sys, "argv", ["leafsolve", *shlex.split(command_line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        assert "Traceback" not in output
        return output

    return run


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_runs_equal_standalone_training_and_are_summarized(run_command, monkeypatch):
    reads = record_calls(monkeypatch, array_files, "read_numpy_arrays")
    builds = record_calls(monkeypatch, OpenCLBackend, "build_program")
    leafsolve.train("c.yaml", quiet=True)
    kernel_sources = {source for _, source in builds}
    output = run_command("sweep c.yaml --over solver.base_lr=1e-3:1e-1:2 --seeds 2 --set seed=5 --out s")
    assert len(reads) == 2
    assert {source for _, source in builds} == kernel_sources

    rows = read_csv("s/results.csv")
    losses = {"0.001": [], "0.1": []}
    assert [(row["solver.base_lr"], row["seed"]) for row in rows] == [(lr, seed) for seed in "56" for lr in losses]
    for row in rows:
        standalone = leafsolve.train("c.yaml", overrides=[f"{key}={row[key]}" for key in ("seed", "solver.base_lr")])
        assert_same_bits(load_file(f"s/{row['run']}/model.safetensors"), standalone.model.weights())
        best_loss = min(record["loss"] for record in standalone.metrics if record["phase"] == "val")
        assert float(row["loss"]) == best_loss
        losses[row["solver.base_lr"]].append(best_loss)
    for row, values in zip(read_csv("s/summary.csv"), (losses["0.1"], losses["0.001"]), strict=True):
        assert float(row["loss_mean"]) == pytest.approx(np.mean(values))
        assert float(row["loss_std"]) == pytest.approx(np.std(values, ddof=1))
    assert f"Best: solver.base_lr=0.1, with loss {statistics.mean(losses['0.1']):.4f} ±" in output
    assert str(Path("s/run-002/config.yaml")) in output
    run_command("plot s --out s.svg")
    assert "2 runs" in Path("s.svg").read_text()


def test_outcomes_are_recorded_and_only_failed_runs_are_retried(run_command, monkeypatch):
    command_line = "sweep c.yaml --over solver.base_lr=3e38,0.01,0.02 --out s"

    def train_with_full_disk(config, out, **options):
        if out.name == "run-002":
            raise OSError(errno.ENOSPC, "No space left on device", "=disk")
        return leafsolve.train(config, out, **options)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "train", train_with_full_disk)
        output = run_command(command_line)
    assert "Best: solver.base_lr=0.02" in output
    assert "solver.clip_gradients" not in output  # the advice on divergence is left to results.csv
    rows = read_csv("s/results.csv")
    assert [row["status"] for row in rows] == ["diverged", "failed", "finished"]
    assert "diverged at iteration" in rows[0]["error"]
    assert rows[1]["error"] == "'=disk: No space left on device"
    run_command("plot s --linear --time")

    train_calls = record_calls(monkeypatch, runner, "train")
    run_command(command_line)
    assert [out.name for _, out in train_calls] == ["run-002"]
    assert read_csv("s/results.csv")[1]["status"] == "finished"


def test_exit_status_is_1_if_no_run_finishes(run_command):
    assert "no run finished" in run_command("sweep c.yaml --over solver.base_lr=3e38 --out s", status=1)


def test_signal_at_end_of_run_stops_sweep(run_command, monkeypatch):
    command_line = "sweep c.yaml --over solver.base_lr=0.1,0.2 --out s"
    finish_run = TrainingLoop._finish_run

    def signal_and_finish_run(loop):
        signal.raise_signal(signal.SIGTERM)
        return finish_run(loop)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_finish_run", signal_and_finish_run)
        assert "same command" in run_command(command_line, status=128 + signal.SIGTERM)
    assert len(read_csv("s/results.csv")) == 1
    assert "1 remaining" in run_command(command_line)


def test_processes_share_runs_and_resume_that_of_a_killed_process(monkeypatch):
    """The other process hangs in its first run, after a checkpoint."""
    Path("hang.py").write_text(HANGING_POLICY)
    overrides = ["plugins=hang.py", "solver.lr_policy=hang", "train.checkpoint_interval=10"]
    uninterrupted = leafsolve.train("c.yaml", overrides=[*overrides, "solver.base_lr=0.001"])
    arguments = ["sweep", "c.yaml", "--over=solver.base_lr=0.001,0.1", "--out=s"]
    arguments += [f"--set={override}" for override in overrides]
    other_process = subprocess.Popen([*COMMAND, *arguments], env=os.environ | {"HANG": "1"})
    trained_runs = []

    def train_and_kill_other_process(config, out, **options):
        trained_runs.append(out.name)
        leafsolve.train(config, out, **options)
        other_process.kill()

    try:
        while not any(Path("s").glob("run-001/checkpoints/iter-*")):
            assert other_process.poll() is None
            time.sleep(0.02)
        first_record = read_metrics(Path("s/run-001"))[0]
        monkeypatch.setattr(runner, "train", train_and_kill_other_process)
        sweep = leafsolve.sweep("c.yaml", LEARNING_RATES, "s", overrides=overrides, device="cpu")
    finally:
        other_process.kill()
        other_process.wait()
    assert trained_runs == ["run-002", "run-001"]
    assert [row["status"] for row in sweep.results] == ["finished"] * 2
    assert read_metrics(Path("s/run-001"))[0] == first_record  # including its seconds, so the run did not restart
    assert_same_bits(load_file("s/run-001/model.safetensors"), uninterrupted.model.weights())
    FileLock("s/run-001/.claim").acquire(blocking=False)


def test_plan_of_previous_release_resumes():
    """The fixture is the sweep.json of the same call in the release with format 2."""
    Path("s").mkdir()
    shutil.copy(ROOT / "tests/fixtures/format-2-sweep.json", "s/sweep.json")
    sweep = leafsolve.sweep("c.yaml", {"solver.base_lr": [0.1]}, "s")
    assert [row["status"] for row in sweep.results] == ["finished"]


def test_directory_with_other_contents_is_rejected_unchanged():
    arguments = {"over": {"solver.base_lr": [0.1]}, "out": "s"}
    leafsolve.sweep("c.yaml", **arguments)
    original_results = Path("s/results.csv").read_bytes()
    for changes, message in [
        ({"over": LEARNING_RATES}, r"another sweep \(solver.base_lr: 0.1 -> 0.001,0.1\)"),
        ({"seeds": 2}, "seed: 0 -> 0,1"),
        ({"overrides": {"train.max_iter": 9}}, r"\(train.max_iter: 20 -> 9"),
        ({"out": "s/run-001"}, "holds metrics.jsonl"),
        ({"out": "c.yaml"}, "is a file"),
    ]:
        with pytest.raises(InputError, match=message):
            leafsolve.sweep("c.yaml", **arguments | changes)
    np.savez("d.npz", **make_samples(seed=1))
    with pytest.raises(InputError, match="other data"):
        leafsolve.sweep("c.yaml", **arguments)
    assert Path("s/results.csv").read_bytes() == original_results


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over solver.base_lr=0.1,-1", "--over solver.base_lr=-1: solver Adam"),
        ("--over solver.lr=1,2", "did you mean 'base_lr'"),
        ("--over net.scores.num_output=4,2", "The invalid combination is net.scores.num_output=2"),
        ("--over solver.type=Adam,SGD --set solver.beta1=0.5", "each type its own options"),
        ("--over 'solver=SGD,{type: Mixed, solvers: {hiden: SGD}}'", "no unassigned tensor matches 'hiden'"),
        ("--over solver.base_lr", "should be KEY=VALUE"),
        ("--over solver.base_lr=", "has no values"),
        ("--over solver.base_lr=1,,2", "--over solver.base_lr=1,,2: expected"),
        ("--over solver.base_lr=0:1:3", "LOW:HIGH:COUNT"),
        ("--over solver.base_lr=1e-3..1", "LOW:HIGH:COUNT"),
        ("--over solver.base_lr=0.1,1e-1", "value 0.1 twice"),
        ("--over seed=1 --over seed=2", "given twice"),
        ("--over seed=1,-2", "The invalid combination is seed=-2"),
        ("--over seed=1,2 --seeds 2", "both set seed"),
        ("--over solver.base_lr=1,2 --set solver.base_lr=3", "sets that key itself"),
        ("--seeds 0", "from 1"),
        ("--seeds 9999 --folds 2", "at most 10,000 runs"),
        ("--folds 47", "46 samples cannot be split into 47 folds"),
        ("--folds 3 --set data.val=d.npz", "data.val sets the validation data"),
        ("--folds 3 --set data.task=forecast", "must validate on what comes last"),
    ],
)
def test_invalid_sweep_is_rejected_before_writing(run_command, arguments, message):
    assert message in run_command(f"sweep c.yaml --out s {arguments}", status=2)
    assert not Path("s").exists()


def test_values_are_yaml_or_ranges():
    specs = ["a=1e-4:1e-2:5", "b=0,16:128:4", 'c=[3, 3],"x,y",3 epochs,{type: step, stepsize: 2},null']
    assert parse_axes(specs) == {
        "a": [1e-4, 3.16e-4, 1e-3, 3.16e-3, 1e-2],
        "b": [0, 16, 32, 64, 128],
        "c": [[3, 3], "x,y", "3 epochs", {"type": "step", "stepsize": 2}, None],
    }
    assert parse_axes({"a": np.array([1.5, 2]), "b": range(2)}) == {"a": [1.5, 2], "b": [0, 1]}


def test_solver_objects_and_folds_from_python():
    over = {"solver.base_lr": [0.05], "solver": [leafsolve.solvers.Adam(), {"type": "Adam", "lr_policy": "cosine"}]}
    sweep = leafsolve.sweep(make_config(), over, "s", folds=2)
    assert [row["data.fold"] for row in sweep.results] == [1, 1, 2, 2]
    logs = [read_metrics(Path("s", row["run"])) for row in sweep.results]
    assert [log[-2]["lr"] == 0.05 for log in logs] == [True, False] * 2
    assert logs[0][-1]["samples"] == 23
    assert sweep.best.ranked_run_count == 2
    assert read_csv("s/results.csv")[1]["solver"] == "{type: Adam, lr_policy: cosine}"
    with pytest.raises(InputError, match="another fold"):
        leafsolve.train(make_config(data={"val": None, "folds": 2, "fold": 2}), "s/run-001", resume=True)


def test_table_is_read_once_and_fitted_to_each_fold(monkeypatch):
    values = np.random.default_rng(0).normal(size=30).round(3)
    Path("t.csv").write_text("x,kind\n" + "".join(f"{x},{'aab'[index % 3]}\n" for index, x in enumerate(values)))
    config = make_config(data={"train": "t.csv", "target": "kind", "val": None, "folds": 5})
    reads = record_calls(monkeypatch, reading, "_read_file")
    with memoization_scope():
        folds = [Job(config, {"data.fold": fold}).data for fold in range(1, 6)]
    assert len(reads) == 1
    assert sorted(index for data in folds for index in data.val.indices) == list(range(30))
    for data in folds:
        assert sum(data.val.indices % 3 == 2) == 2
        assert set(data.train.indices) == set(range(30)) - set(data.val.indices)
        assert data.preprocessing.inputs.columns[0].mean == pytest.approx(values[data.train.indices].mean())


def test_images_are_decoded_once_per_size(monkeypatch):
    for index in range(8):
        Path(f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 9 * index).save(f"photos/{index % 2}/{index}.png")
    config = make_config(data={"train": "photos", "val": 0.25}, net=MLP)
    decode_calls = record_calls(monkeypatch, decoding, "decode_images")
    with memoization_scope():
        jobs = [Job(config, {"seed": seed, "data.image_size": size}) for seed in (0, 1) for size in (4, 6)]
    assert len(decode_calls) == 2
    assert [job.graph.input_shapes["data"][-1] for job in jobs] == [4, 6, 4, 6]
