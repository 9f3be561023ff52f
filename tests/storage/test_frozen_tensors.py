"""A run writes its frozen tensors once, in a file that its checkpoints share."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.storage.run_directory import RunDirectory
from leafsolve.training.job import Job
from leafsolve.training.steps import create_train_step
from tests.helpers import MLP, assert_close, assert_same_bits, make_config, make_samples

FROZEN_NAMES = {"net/hidden.weight", "net/hidden.bias"}


def make_frozen_config(max_iter, **sections):
    net = [MLP[0] | {"lr_mult": 0}, {"type": "BatchNorm", "name": "norm"}, *MLP[1:]]
    options = {"max_iter": max_iter, "checkpoint_interval": 5, "val_interval": 5, "ema": 0.5}
    return make_config(data={"val": 0.2}, net=net, train=options, **sections)


def list_frozen_files(directory):
    return list(Path(directory).glob("checkpoints/frozen-*"))


def test_frozen_tensors_are_written_once_and_are_in_no_checkpoint():
    leafsolve.train(make_frozen_config(10), "run")
    (frozen_path,) = list_frozen_files("run")
    status = frozen_path.stat()
    leafsolve.train(make_frozen_config(30), "run", resume=True)
    assert list_frozen_files("run") == [frozen_path]
    assert (frozen_path.stat().st_ino, frozen_path.stat().st_mtime_ns) == (status.st_ino, status.st_mtime_ns)
    assert set(load_file(frozen_path)) == FROZEN_NAMES
    checkpoint_paths = list(Path("run").glob("checkpoints/iter-*"))
    assert len(checkpoint_paths) == 3
    for path in checkpoint_paths:
        names = load_file(path)
        assert {"net/norm.running_mean", "ema/scores.weight"} <= set(names)
        assert not [name for name in names if "hidden" in name]


@pytest.mark.parametrize("solver_type", ["Adam", "ScheduleFree", "LBFGS", "Muon"])
def test_snapshots_hold_no_frozen_tensor(solver_type):
    step = create_train_step(Job(make_frozen_config(10, solver={"type": solver_type})), {})
    step.queue_iterations()
    names = step.snapshot_state().tensors
    assert "net/scores.weight" in names
    assert not [name for name in names if "hidden" in name]


def test_moved_run_resumes_exactly_without_its_initial_weights_and_its_models_are_self_contained():
    leafsolve.train(make_frozen_config(5, seed=1), "base")
    overrides = ["train.weights=base"]
    leafsolve.train(make_frozen_config(30), "uninterrupted", overrides=overrides)
    leafsolve.train(make_frozen_config(15), "run", overrides=overrides)
    shutil.rmtree("base")
    Path("run").rename("moved")
    leafsolve.train(make_frozen_config(30), "moved", overrides=overrides, resume=True)
    shutil.rmtree("moved/checkpoints")
    for name in ("model", "best"):
        weights = leafsolve.load(f"moved/{name}.safetensors").weights()
        assert_same_bits(weights, load_file(f"uninterrupted/{name}.safetensors"))


def replace_with_other_run(path):
    leafsolve.train(make_frozen_config(5, seed=1), "other")
    shutil.copy(*list_frozen_files("other"), path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "is damaged"),
        (replace_with_other_run, "is damaged"),
    ],
)
def test_missing_or_damaged_frozen_file_is_an_error_that_changes_nothing(corrupt, message):
    leafsolve.train(make_frozen_config(10), "run")
    (frozen_path,) = list_frozen_files("run")
    corrupt(frozen_path)
    paths = sorted(Path("run").rglob("*"))
    with pytest.raises(InputError, match=f"{frozen_path.name}: {message}.*iter-000000010.*train.weights"):
        leafsolve.train(make_frozen_config(20), "run", resume=True)
    assert sorted(Path("run").rglob("*")) == paths


def test_layers_are_frozen_and_unfrozen_on_resume():
    frozen_weight = leafsolve.train(make_frozen_config(10), "run").model.weights()["hidden.weight"]
    (first_path,) = list_frozen_files("run")
    overrides = {"net.hidden.lr_mult": 1e-6, "net.scores.lr_mult": 0}
    model = leafsolve.train(make_frozen_config(11), "run", resume=True, overrides=overrides).model
    assert_close(model.weights(), {"hidden.weight": frozen_weight}, 1e-5)  # its average starts from its value
    assert len(list_frozen_files("run")) == 2

    leafsolve.train(make_frozen_config(30), "run", resume=True, overrides=overrides)
    (second_path,) = list_frozen_files("run")
    assert second_path != first_path
    assert set(load_file(second_path)) == {"net/scores.weight", "net/scores.bias"}


def test_best_model_with_other_frozen_values_is_evaluated_without_changing_the_run():
    trained_config = make_frozen_config(30, solver={"base_lr": 0.1})
    trained_config["net"][0] = MLP[0]
    trained_config["data"]["val"] = make_samples(30, seed=1) | {"label": np.arange(30) % 4}
    leafsolve.train(trained_config, "run")
    best_weight = load_file("run/best.safetensors")["hidden.weight"]
    last_weight = load_file("run/checkpoints/iter-000000030.safetensors")["net/hidden.weight"]
    assert not np.array_equal(best_weight, last_weight)

    config = make_frozen_config(35)
    config["data"]["val"] = make_samples(30, seed=2)
    model = leafsolve.train(config, "run", resume=True).model
    np.testing.assert_array_equal(model.weights()["hidden.weight"], last_weight)
    assert len(list_frozen_files("run")) == 1


def test_frozen_tensor_that_a_callback_assigns_is_saved():
    def train_with_assignments(max_iter, out, resume=False):
        hidden = leafsolve.layers.Linear(name="hidden", num_output=9, lr_mult=0)

        def increment_bias(record):
            if record["phase"] == "val" and record["iter"] in (10, 15):
                bias = hidden.learnable_weights_data()[1]
                bias.assign(bias.numpy() + 1)

        config = make_frozen_config(max_iter)
        config["net"][0] = hidden
        return leafsolve.train(config, out, resume=resume, callbacks=increment_bias).model.weights()

    expected = train_with_assignments(30, "uninterrupted")
    np.testing.assert_array_equal(expected["hidden.bias"], 2)
    assert not load_file("uninterrupted/best.safetensors")["hidden.bias"].any()  # validated before the assignments
    train_with_assignments(20, "run")
    assert_same_bits(train_with_assignments(30, "run", resume=True), expected)


def count_inodes(directory):
    paths = [*Path(directory).glob("*.safetensors"), *list_frozen_files(directory)]
    return len({path.stat().st_ino for path in paths})


def test_large_frozen_tensors_are_shared_by_the_files_of_a_run(monkeypatch):
    leafsolve.train(make_frozen_config(30), "separate")
    monkeypatch.setattr("leafsolve.training.model_saver.MIN_SHARED_BYTES", 1)

    leafsolve.train(make_frozen_config(10), "run")
    assert count_inodes("run") == 1
    leafsolve.train(make_frozen_config(30), "run", resume=True)
    shutil.copytree("run", "copy")
    leafsolve.train(make_frozen_config(30), "copy", resume=True)
    for directory in ("run", "copy"):
        shutil.rmtree(f"{directory}/checkpoints")
        for name in ("model", "best"):
            weights = leafsolve.load(f"{directory}/{name}.safetensors").weights()
            assert_same_bits(weights, load_file(f"separate/{name}.safetensors"))


def test_best_model_of_a_killed_run_opens_and_becomes_self_contained_on_resume(monkeypatch):
    monkeypatch.setattr("leafsolve.training.model_saver.MIN_SHARED_BYTES", 1)

    def copy_run(record):
        if (record["phase"], record["iter"]) == ("val", 15):
            shutil.copytree("run", "killed")

    leafsolve.train(make_frozen_config(20), "run", callbacks=copy_run)
    assert not Path("killed/best.safetensors").exists()
    assert "net/hidden.weight" not in load_file("killed/checkpoints/best.safetensors")
    expected = leafsolve.load("killed").weights()
    with RunDirectory(Path("killed")).acquire_lock(resume=True):
        shutil.rmtree("killed/checkpoints")
    assert_same_bits(leafsolve.load("killed").weights(), expected)
