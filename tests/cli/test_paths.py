"""Commands protect the user's files, and accept any file name."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import leafsolve
from tests.helpers import run_cli, sample_normal, write_regression_table


@pytest.mark.thorough
def test_output_never_overwrites_an_input_or_the_training_data():
    def get_predict_error(data_path, output_path):
        return run_cli("predict", "m.safetensors", data_path, "--out", output_path, status=2).stderr

    Path("old").mkdir()
    leafsolve.train(write_regression_table("old/t.csv"), "old/run")
    write_regression_table("new.csv", 50)
    shutil.copy("old/run/best.safetensors", "m.safetensors")
    Path("link.csv").symlink_to("new.csv")
    assert "is an input" in get_predict_error("link.csv", "new.csv")
    Path("old").rename("moved")
    assert "was trained on" in get_predict_error("new.csv", "moved/t.csv")
    Path("moved/t.csv").rename("renamed.csv")
    assert "was trained on" in get_predict_error("new.csv", "renamed.csv")
    for _ in range(2):
        run_cli("predict", "m.safetensors", "new.csv", "--out", "moved/p.csv")
    assert b"old" not in Path("m.safetensors").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
@pytest.mark.thorough
def test_file_names_and_consoles_that_are_not_utf_8(monkeypatch, suffix):
    table = pd.DataFrame({"größe": sample_normal(40), "y": ["да", "нет"] * 20})
    getattr(table, f"to_{suffix.replace('xlsx', 'excel')}")(f"t.{suffix}", index=False)
    stem = os.fsdecode(b"caf\xe9")
    os.rename(f"t.{suffix}", f"{stem}.{suffix}")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    run_cli("init", f"{stem}.{suffix}", "--out", f"{stem}.yaml")
    run_cli("train", f"{stem}.yaml", "--set", "train.epochs=1")
    assert run_cli("predict", f"runs/{stem}", f"{stem}.{suffix}").stdout.startswith("prediction,да,нет")
