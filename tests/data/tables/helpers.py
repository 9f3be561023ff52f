"""Sample tables, and functions that write them and load them as `init` and `train` do."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl

import leafsolve
from leafsolve.config import Document
from leafsolve.data.sources import open_source
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.reading import open_table
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config

ROW_COUNT = 60
FLOATS = np.random.default_rng(0).standard_normal(ROW_COUNT).round(2)
INTEGERS = [10 + index * 37 % 47 for index in range(ROW_COUNT)]
LABELS = ["up" if value > 0 else "down" for value in FLOATS]
HEADER = ["a", "v", "y"]
ROWS = [list(row) for row in zip(FLOATS.tolist(), INTEGERS, LABELS, strict=True)]

CITIES = ["Zürich", "São Paulo", "Paris, TX"]
CUSTOMER_HEADER = ["customer_id", "name", "size", "income", "city", "joined", "kind"]
CUSTOMER_ROWS = [
    [
        100 + 3 * index,
        f"person {index}",
        "" if index == 4 else round(0.37 * (index * 7 % 11) + 0.25, 2),
        900.5 + 130 * (index % 9),
        CITIES[index % 3],
        f"2024-01-{index % 4 + 13}",
        "abcd"[index * 7 % 11 // 3],
    ]
    for index in range(40)
]


def format_rows(rows, separator=","):
    """Return `rows` as delimited text, without quoting."""
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write_text(text, path="t.csv"):
    Path(path).write_text(text)
    return path


def write_rows(rows, path="t.csv", format_cell=str, preamble="", encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(preamble)
        csv.writer(file, **dialect).writerows(map(format_cell, row) for row in rows)
    return path


def write_columns(path="t.csv", separator=",", **columns):
    """Write a table of `ROW_COUNT` rows, in which each column repeats its values."""
    cells = (np.resize(np.array(values, object), ROW_COUNT) for values in columns.values())
    return write_rows([columns, *zip(*cells, strict=True)], path, delimiter=separator)


def write_customers(path="t.csv", **options):
    return write_rows([CUSTOMER_HEADER, *CUSTOMER_ROWS], path, **options)


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("t.xlsx")
    return "t.xlsx"


def make_customer_config(source, net=MLP, **data_options):
    return make_config(data={"train": source, "target": "kind", "val": 0.2, **data_options}, net=net)


def read_table(path):
    return open_table(path, ParseOptions(), {})


def init_and_load(path, *overrides, task=None):
    """Run `init` with plain features, and return the `TrainingData` of its config, without a validation set."""
    config_path = Path("config.yaml")
    config_path.unlink(missing_ok=True)
    features = [] if Path(path).suffix == ".npz" else ["data.features=plain"]
    write_initial_config(config_path, Path(path), [*features, *overrides], task)
    return Job(config_path, ["data.val=0"]).data


def init_and_train(path, *overrides):
    init_and_load(path, *overrides)
    return leafsolve.train("config.yaml", "run", overrides=["train.epochs=3"], quiet=True).model


def read_data_section():
    """Return the `data` section of the config that `init_and_load` wrote."""
    return Document.from_file(Path("config.yaml")).data["data"]


def get_input_names(data):
    return [column.name for column in data.preprocessing.inputs.columns]


def get_column_values(data, name):
    """Return a numeric input column of the training set, with its standardization undone."""
    index = get_input_names(data).index(name)
    column = data.preprocessing.inputs.columns[index]
    assert not column.categories
    return data.train.arrays["data"].compact[data.train.indices, index] * column.std + column.mean


def load_unlabelled(preprocessing, source):
    """Return the dataset that `predict` would run on."""
    return preprocessing.load_dataset(open_source(source), labelled=False)


def extract_overrides(message):
    """Return the value of each `--set` argument that an error message suggests."""
    return [shlex.split(argument)[0] for argument in re.findall(r"--set ('[^']*'|\S+?)(?:;| if|$)", str(message))]
