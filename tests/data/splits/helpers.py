"""Loads the data of a config without building a net."""

import numpy as np
import pandas as pd

from leafsolve.data.preprocessing import InheritedPreprocessing
from leafsolve.tasks import get_task_type, parse_data_options


def load_data(train, seed=0, task="values", records=(), **options):
    """Return the TrainingData of `train`. `records` are those of the initial weights."""
    if isinstance(train, pd.DataFrame):
        options.setdefault("target", "y")
    inherited = [record.model_copy(update={"is_inherited": True}) for record in records]
    parsed = parse_data_options({"train": train, "task": task, **options})
    return get_task_type(task)().load_data(parsed, seed, InheritedPreprocessing(records=inherited))


def split_rows(train, **options):
    """Return the training and validation indices of `train` as lists."""
    data = load_data(train, **options)
    return data.train.indices.tolist(), data.val.indices.tolist()


def make_table(row_count=200, seed=0, **columns):
    """Return a table with distinct inputs `a` and `b`, the target `y`, and `columns`."""
    values = np.random.default_rng(seed).normal(size=(3, row_count)).round(5)
    return pd.DataFrame(dict(zip("aby", values, strict=True)) | columns)
