"""A run directory is found again, and is never overwritten or shared."""

import os
import shutil
from pathlib import Path

import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.storage.run_directory import RunDirectory
from tests.helpers import MLP, make_config, write_config_file, write_regression_table


def test_run_directory_is_never_overwritten_or_shared():
    leafsolve.train(make_config(), "run")
    with pytest.raises(InputError, match="--resume"):
        leafsolve.train(make_config(), "run")
    with RunDirectory(Path("run")).acquire_lock(resume=True), pytest.raises(InputError, match="another run"):
        leafsolve.train(make_config(), "run", resume=True)
    Path("config.yaml").write_text("the user's file")
    with pytest.raises(InputError, match="would overwrite"):
        leafsolve.train(make_config(), ".", resume=True)


def test_invalid_job_creates_no_directory():
    with pytest.raises(InputError, match="needs a loss"):
        leafsolve.train(make_config(net=MLP[:2]), "run")
    assert not Path("run").exists()


def test_resume_without_a_checkpoint_starts_from_scratch_and_archives_the_results(capsys):
    leafsolve.train(make_config(), "run", resume=True)
    assert "No checkpoint" in capsys.readouterr().out
    model_bytes = Path("run/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoints")
    leafsolve.train(make_config(seed=1), "run", resume=True)
    assert Path("run/earlier/model.safetensors").read_bytes() == model_bytes


def test_resume_finds_the_run_of_a_config_on_another_drive(monkeypatch):
    def raise_drive_error(*paths):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    config_path = write_config_file(write_regression_table("t.csv"))
    monkeypatch.setattr(os.path, "relpath", raise_drive_error)
    assert leafsolve.train(config_path).folder == leafsolve.train(config_path, resume=True).folder
