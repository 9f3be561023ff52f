"""A run that is stopped, killed or out of disk space resumes to the same bits as an uninterrupted one."""

import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.base.tensor_files import read_tensors, write_tensors
from leafsolve.storage.run_files import read_metrics
from tests.helpers import COMMAND, MLP, assert_same_bits, make_config, make_samples, run_cli, write_config_file

START_TIMEOUT_SECONDS = 120


def make_stateful_config(max_iter, solver_type="Adam", **train_options):
    """Return a config with all that has state: shuffling, augmentation, dropout, statistics, EMA and a plateau."""
    images = np.random.default_rng(0).standard_normal((46, 1, 4, 4), np.float32)
    np.savez("d.npz", data=images, label=make_samples()["label"])
    return make_config(
        data={"train": "d.npz", "val": 0.2, "augment": True},
        net=[MLP[0], {"type": "BatchNorm"}, {"type": "Dropout", "ratio": 0.1}, *MLP[1:]],
        solver={
            "type": solver_type,
            "iter_size": 2,
            "lr_policy": {"type": "plateau", "patience": 1, "factor": 0.9, "min_lr": 1e-3},
        },
        train={"max_iter": max_iter, "log_interval": 7, "val_interval": 5, "ema": 0.9, **train_options},
    )


def read_untimed_log(directory):
    return [record | {"seconds": 0} for record in read_metrics(Path(directory))]


def assert_same_run(directory, expected_directory, model_names=("model", "best")):
    for name in model_names:
        expected = load_file(f"{expected_directory}/{name}.safetensors")
        assert_same_bits(load_file(f"{directory}/{name}.safetensors"), expected)
    assert read_untimed_log(directory) == read_untimed_log(expected_directory)


@pytest.mark.parametrize("solver_type", ["Adam", "NAdam", "Muon", "LBFGS"])
def test_extended_run_resumes_exactly(solver_type, capsys):
    leafsolve.train(make_stateful_config(40, solver_type), "uninterrupted")
    leafsolve.train(make_stateful_config(23, solver_type), "resumed")
    leafsolve.train(make_stateful_config(40, solver_type), "resumed", resume=True)
    assert "changed train.max_iter: 23 -> 40" in capsys.readouterr().out
    assert_same_run("resumed", "uninterrupted", model_names=["model"])
    leafsolve.train(make_stateful_config(40, solver_type), "resumed", resume=True)
    assert_same_run("resumed", "uninterrupted", model_names=["model"])


def start_run_and_wait_for_log(min_log_size, **streams):
    """Start or resume c.yaml in a subprocess, and return it once its log exceeds `min_log_size` bytes."""
    process = subprocess.Popen([*COMMAND, "train", "c.yaml", "--out", "resumed", "--resume"], **streams)
    log_path = Path("resumed/metrics.jsonl")
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not (log_path.exists() and log_path.stat().st_size > min_log_size):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return process


@pytest.fixture
def full_log_size():
    """Write c.yaml, train it without interruption, and return the size of its log."""
    write_config_file(make_stateful_config(3000, checkpoint_interval=37, val_interval=50))
    run_cli("train", "c.yaml", "--out", "uninterrupted")
    return Path("uninterrupted/metrics.jsonl").stat().st_size


@pytest.mark.thorough
def test_run_killed_at_random_times_resumes_exactly(full_log_size):
    rng = random.Random(0)
    for fraction in sorted(rng.uniform(0, 0.7) for _ in range(4)):
        process = start_run_and_wait_for_log(fraction * full_log_size, stdout=subprocess.DEVNULL)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    run_cli("train", "c.yaml", "--out", "resumed", "--resume")
    assert_same_run("resumed", "uninterrupted")
    assert len(list(Path("resumed/checkpoints").iterdir())) == 3


def test_signal_saves_a_checkpoint_and_exits_even_with_stdout_closed(full_log_size):
    for fraction, signal_number in ((0.1, signal.SIGINT), (0.5, signal.SIGTERM)):
        reader = subprocess.Popen(["true"], stdin=subprocess.PIPE)
        reader.wait()
        with reader.stdin as broken_pipe:
            streams = {"stdout": broken_pipe, "stderr": subprocess.PIPE, "text": True}
            process = start_run_and_wait_for_log(fraction * full_log_size, **streams)
        process.send_signal(signal_number)
        message = process.communicate()[1]
        assert process.returncode == 128 + signal_number
        saved_iteration = int(max(Path("resumed/checkpoints").iterdir()).stem.removeprefix("iter-"))
        assert f"stopped at iteration {saved_iteration};" in message
    run_cli("train", "c.yaml", "--out", "resumed", "--resume")
    assert_same_run("resumed", "uninterrupted")


def test_full_disk_leaves_the_previous_checkpoint_intact(monkeypatch):
    config = make_stateful_config(40, checkpoint_interval=10, keep=1)
    open_path = Path.open

    def open_on_full_disk(path, *arguments, **options):
        if "iter-000000030" in path.name:
            path.touch()
            return open("/dev/full", *arguments, **options)  # every write to it fails with ENOSPC
        return open_path(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", open_on_full_disk)
        leafsolve.train(config, "resumed")
    assert [path.name for path in Path("resumed/checkpoints").iterdir()] == ["iter-000000020.safetensors"]
    leafsolve.train(config, "resumed", resume=True)
    assert_same_run("resumed", leafsolve.train(config, "uninterrupted").folder)


def test_damaged_checkpoints_are_skipped(capsys):
    config = make_stateful_config(40, checkpoint_interval=10)
    leafsolve.train(config)
    shutil.copytree("runs/run", "runs/run-2")
    _, corrupted_path, truncated_path = sorted(Path("runs/run-2/checkpoints").iterdir())
    corrupted_path.write_bytes(corrupted_path.read_bytes()[:-1] + b"\1")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    leafsolve.train(config, resume=True)
    output = capsys.readouterr().out
    assert output.count("is damaged") == 2
    assert "Resuming from iteration 20" in output
    assert_same_run("runs/run-2", "runs/run")


def test_new_hyperparameters_are_applied_and_another_net_is_rejected():
    config = make_config(solver={"type": "SGD"})
    leafsolve.train(config, "run")
    overrides = [
        "solver.base_lr=0.5",
        "solver.momentum=0.5",
        "train.max_iter=30",
        "train.ema=0.5",
        "data.batch_size=3",
        "net.hidden.lr_mult=2",
    ]
    assert leafsolve.train(config, "run", resume=True, overrides=overrides).metrics[-1]["lr"] == 0.5
    saved_config = Path("run/config.yaml").read_text()
    for key, value in (("solver.type", "Adam"), ("net.1.type", "ReLU"), ("net.hidden.num_output", 3)):
        with pytest.raises(InputError, match=f"cannot resume.*{value}"):
            leafsolve.train(config, "run", resume=True, overrides={key: value})
    assert Path("run/config.yaml").read_text() == saved_config


def test_newer_format_is_rejected():
    leafsolve.train(make_config(), "run")
    for path in Path("run").glob("**/*.safetensors"):
        tensors, description = read_tensors(path)
        write_tensors(path, tensors, description | {"format_version": 99})
    for action in (lambda: leafsolve.load("run"), lambda: leafsolve.train(make_config(), "run", resume=True)):
        with pytest.raises(InputError, match="format 99"):
            action()


@pytest.mark.parametrize(
    ("override", "message"), [("train.max_iter=3", "past the config's 3"), ("seed=5", "another seed")]
)
def test_changes_that_would_falsify_the_log_are_rejected(override, message):
    leafsolve.train(make_stateful_config(10), "run")
    with pytest.raises(InputError, match=message):
        leafsolve.train(make_stateful_config(10), "run", resume=True, overrides=[override])


@pytest.mark.parametrize("array_name", ["data", "label"])
@pytest.mark.parametrize("index", range(0, 46, 9))
def test_one_changed_sample_is_detected(array_name, index):
    leafsolve.train(make_config(data={"val": 0.5}, train={"max_iter": 2}), "run")
    samples = make_samples()
    samples[array_name][index] = (samples[array_name][index] + 1) % 4
    with pytest.raises(InputError, match="another set of rows"):
        leafsolve.train(make_config(data={"train": samples, "val": 0.5}), "run", resume=True)


def test_losses_on_different_validation_sets_are_not_compared():
    def make_validated_config(val, max_iter):
        return make_config(
            data={"val": val},
            solver={"lr_policy": {"type": "plateau", "patience": 3}},
            train={"max_iter": max_iter, "early_stopping": 4, "val_interval": 5},
        )

    noisy_samples = make_samples(200, 1)
    noisy_samples["label"][::4] = 0
    leafsolve.train(make_validated_config(make_samples(), 30), "run")
    run = leafsolve.train(make_validated_config(noisy_samples, 60), "run", resume=True)
    new_losses = [record["loss"] for record in run.metrics if record["phase"] == "val" and record["iter"] >= 30]
    assert run.iterations == 60
    assert run.metrics[-2]["lr"] == 0.01
    assert leafsolve.load("run").evaluate(noisy_samples)["loss"] == min(new_losses)

    unvalidated_model = leafsolve.train(make_config(train={"max_iter": 70}), "run", resume=True).model
    assert_same_bits(leafsolve.load("run").weights(), unvalidated_model.weights())
