"""Inherited preprocessing never overrides an option of the config in silence."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from leafsolve import InputError
from leafsolve.data.preprocessing import InheritedPreprocessing
from leafsolve.tasks.base import get_task_type
from tests.helpers import make_samples

TEXTS = [f"the {word} was number {index} of them all" for index, word in enumerate(["good film", "bad play"] * 20)]
TABLE = pd.DataFrame({"a": np.arange(40) % 5, "note": TEXTS, "y": np.arange(40.0) ** 2})


def load_data(task_name, section, previous=None):
    task = get_task_type(task_name)()
    return task.load_data(task.options_type.from_config(section), 0, InheritedPreprocessing(previous, previous))


def create_section(task_name, directory):
    if task_name == "values":
        return {"train": TABLE, "target": "y", "text": "note", "features": "plain", "tokens": "subwords"}
    if task_name == "language":
        (directory / "text.txt").write_text("\n".join(TEXTS))
        return {"train": str(directory / "text.txt"), "tokens": "characters", "length": 8}
    for index in range(20):
        (directory / f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index, 0, 9)).save(directory / f"images/{index % 2}/{index}.png")
    return {"train": str(directory / "images"), "channels": "rgb"}


@pytest.mark.parametrize(
    ("task_name", "key", "value"),
    [
        ("values", "features", "robust"),
        ("values", "categorical", "a"),
        ("values", "columns", {"a": "category"}),
        ("values", "columns", {"y": {"unit": "kg"}}),
        ("values", "text", []),
        ("values", "tokens", "characters"),
        ("values", "vocabulary", 5),
        ("language", "tokens", "subwords"),
        ("classes", "channels", "grey"),
    ],
)
def test_contradicted_option_is_rejected(task_name, key, value, tmp_path):
    section = create_section(task_name, tmp_path)
    previous = load_data(task_name, section).with_scaled_arrays(["data"]).preprocessing
    assert load_data(task_name, section, previous).preprocessing.data_schema == previous.data_schema
    with pytest.raises(InputError, match=rf"{key}.* but the initial weights were trained with.*train.refit"):
        load_data(task_name, section | {key: value}, previous)


def test_notation_of_numbers_follows_the_config():
    previous = load_data("values", {"train": TABLE[["a", "y"]], "target": "y"}).preprocessing
    table = pd.DataFrame({"a": ["1,500", "-9"] * 20, "y": np.arange(40.0)})
    section = {"train": table, "target": "y", "val": 0, "decimal": ",", "columns": {"a": {"gaps": ["-9"]}}}
    (column,) = previous.inputs.columns
    inputs = load_data("values", section, previous).train.get_batch(np.arange(2))["data"]
    np.testing.assert_allclose(inputs[:, 0], [(1.5 - column.mean) / column.std, 0], rtol=1e-6)


def test_contradicted_statistics_are_reported(capsys):
    section = {"train": make_samples(), "mean": 1, "label_mean": 2, "label_std": 3}
    previous = load_data("values", section).with_scaled_arrays(["data"]).preprocessing
    data = load_data("values", section | {"mean": 5, "label_mean": 6}, previous)
    assert "mean, label_mean stay as the weights were trained" in capsys.readouterr().err
    assert data.preprocessing.targets.mean == [2]
