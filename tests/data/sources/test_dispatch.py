"""Which adapter a value gets, and which options and views each adapter rejects."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import leafsolve
from leafsolve import InputError
from leafsolve.data.options import DataOptions
from leafsolve.data.sources import open_source
from leafsolve.training.job import Job
from tests.helpers import make_config, make_samples

X, Y = make_samples().values()
FRAME = pd.DataFrame({"a": X[:, 0], "label": Y})
IMAGE = Image.new("L", (4, 4))


class TabularDataset(torch.utils.data.TensorDataset):
    columns = ("a", "b")


@pytest.fixture
def files():
    np.savez("arrays.npz", data=X, label=Y)
    FRAME.to_csv("table.csv", index=False)
    Path("photos/cat").mkdir(parents=True)
    IMAGE.save("photos/cat/1.png")
    Path("images.txt").write_text("photos/cat/1.png 0\n")
    Path("parts.txt").write_text("part.h5\n")


@pytest.mark.parametrize(
    ("value", "class_name"),
    [
        ("arrays.npz", "NumpyFileSource"),
        ("table.csv", "TableFileSource"),
        ("photos", "ImageDirectorySource"),
        ("photos/cat/1.png", "ImageFileSource"),
        ("images.txt", "ImageListSource"),
        ("parts.txt", "Hdf5Source"),
        ("digits", "NamedSource"),
        (X, "InMemoryArraySource"),
        (torch.from_numpy(X), "InMemoryArraySource"),
        ((X, Y), "InMemoryArraySource"),
        (list(X), "InMemoryArraySource"),
        ([(1.0, 2.0), (3.0, 4.0)], "InMemoryArraySource"),
        (FRAME["a"], "InMemoryArraySource"),
        (FRAME, "InMemoryTableSource"),
        (FRAME.iloc[0], "InMemoryTableSource"),
        ((FRAME, Y), "InMemoryTableSource"),
        ([{"a": 1.0}], "InMemoryTableSource"),
        (["a text"], "ItemListSource"),
        (IMAGE, "ItemListSource"),
        ([(IMAGE, "cat")], "IndexedSource"),
        ([([1.0, 2.0], 0)], "IndexedSource"),
        (TabularDataset(torch.zeros(3, 2)), "IndexedSource"),
    ],
)
def test_value_selects_its_adapter(files, value, class_name):
    assert type(open_source(value)).__name__ == class_name


@pytest.mark.parametrize(
    ("path", "option", "description"),
    [
        ("arrays.npz", {"image_size": 4}, "arrays"),
        ("arrays.npz", {"separator": ";"}, "arrays"),
        ("table.csv", {"mean": 1}, "a table"),
        ("table.csv", {"augment": True}, "a table"),
        ("photos", {"image_root": "."}, "a directory of images"),
        ("images.txt", {"class_depth": 1}, "an image list"),
        ("table.csv", {"task": "language", "target": "a"}, "the task language"),
        ("table.csv", {"task": "forecast", "scale": 2}, "the task forecast"),
    ],
)
def test_inapplicable_option_is_rejected(files, path, option, description):
    with pytest.raises(InputError, match=f"{list(option)[-1]} does not apply to {description}"):
        Job(make_config(data={"train": path} | option))


def test_option_that_no_source_lists_is_rejected(monkeypatch):
    class ExtendedOptions(DataOptions):
        new_option: int | None = None

    monkeypatch.setattr("leafsolve.data.options.DataOptions", ExtendedOptions)
    with pytest.raises(InputError, match="new_option does not apply to arrays"):
        open_source(X).validate_options(ExtendedOptions(train=X, new_option=1))


def test_source_without_the_needed_view_is_rejected(files):
    array_model = leafsolve.train(make_config()).model
    with pytest.raises(InputError, match=r"table.csv: the model takes arrays, got a table"):
        array_model.predict("table.csv")
    table_model = leafsolve.train(make_config(data={"train": "table.csv", "target": "label"})).model
    with pytest.raises(InputError, match="photos: the model takes a table, got a directory of images"):
        table_model.predict("photos")
    with pytest.raises(InputError, match="cannot train on an image file"):
        Job(make_config(data={"train": "photos/cat/1.png"}))
    with pytest.raises(InputError, match=r"arrays.npz: the model takes a table, got arrays"):
        Job(make_config(data={"train": "arrays.npz", "task": "forecast", "target": "a"}))
