"""The files and the output of `explain`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import leafsolve
from leafsolve.cli.explanation import explain_predictions
from leafsolve.model.explanation import attributions
from leafsolve.tools.plots.explanations import plot_explanation
from tests.helpers import ROOT, load_reference_model

FIXTURES = ROOT / "tests/fixtures/format-2"


@pytest.fixture(autouse=True)
def use_reference_backend(monkeypatch):
    monkeypatch.setattr(leafsolve, "load", lambda path, *_, **__: load_reference_model(path), raising=False)


def run_explain(name, data, out=None):
    explain_predictions(FIXTURES / name / "run/model.safetensors", [Path(data)], out and Path(out))


def test_importance_uses_a_sample_and_csv_has_every_row(monkeypatch, capsys):
    monkeypatch.setattr(attributions, "MAX_SAMPLE_ROWS", 5)
    table_path = FIXTURES / "table_binary/data.csv"
    run_explain("table_binary", table_path)
    assert "in a sample of 5 of 32 rows" in capsys.readouterr().out
    run_explain("table_binary", table_path, "out.csv")
    lines = pd.read_csv("out.csv")
    assert len(lines) == 32
    np.testing.assert_allclose(lines.loc[:, :"baseline"].sum(axis=1), lines.prediction, atol=1e-6)


def test_images_give_a_picture_an_array_and_a_table():
    directory = FIXTURES / "images/data/light"
    for out in (None, "maps.npy", "maps.csv"):
        run_explain("images", directory, out)
    assert Path("saliency.png").read_bytes().startswith(b"\x89PNG")
    maps, lines = np.load("maps.npy"), pd.read_csv("maps.csv")
    assert [Path(path).name for path in lines.file] == ["1.png", "3.png", "5.png", "7.png"]
    np.testing.assert_allclose(lines.filter(regex=r"y\d+_x\d+").sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(lines.filter(regex="y0_").sum(axis=1), maps[:, 0, 0].sum(axis=1), atol=1e-6)


def test_input_image_is_not_overwritten():
    shutil.copytree(FIXTURES / "images/data/light", "photos")
    with pytest.raises(leafsolve.InputError, match="is an input of this command"):
        run_explain("images", "photos", "photos/1.png")


def test_column_names_are_drawn_as_text():
    totals = np.ones((1, 1))
    names = [r"$\invalid{$", "a\x01b"]
    explanation = attributions.Attributions(names, np.ones((1, 1, 2)), totals, totals, np.array([["y"]]), totals[0], "")
    plot_explanation(explanation, Path("out.svg"))
    content = Path("out.svg").read_text(encoding="utf-8")
    assert names[0] in content
    assert "\x01" not in content
