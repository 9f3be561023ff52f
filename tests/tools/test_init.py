"""The task and the default net that `init` chooses."""

import csv
from pathlib import Path

import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.tasks import Task
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job

RNG = np.random.default_rng(0)
IMAGES = RNG.random((30, 1, 8, 8))


def create_initial_job(labels, task=None, overrides=()):
    np.savez("d.npz", data=IMAGES, label=labels)
    write_initial_config(Path("c.yaml"), Path("d.npz"), overrides, task)
    return Job("c.yaml")


@pytest.mark.parametrize(
    ("labels", "task", "expected_task", "output_shape"),
    [
        (np.arange(30) % 3, None, "classes", (3,)),
        (np.arange(30) % 3, "values", "values", (1,)),
        (RNG.random((30, 2)), None, "values", (2,)),
        (RNG.integers(2, size=(30, 4)), None, "multilabel", (4,)),
        (np.eye(3)[np.arange(30) % 3], None, "classes", (3,)),
        (np.eye(3)[np.arange(30) % 3], "multilabel", "multilabel", (3,)),
        (RNG.integers(3, size=(30, 8, 8)), None, "segmentation", (3, 8, 8)),
    ],
)
def test_labels_determine_the_task_and_the_output(labels, task, expected_task, output_shape):
    job = create_initial_job(labels, task)
    assert (job.task.name, job.graph.output_shape[1:]) == (expected_task, output_shape)


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (np.eye(3)[np.arange(30) % 3] / 2, "classes", "probabilities that sum to 1"),
        (RNG.random(30), "classes", "classes should be names, or integers"),
        (np.ones(30), None, "only the class '1'"),
        (np.arange(30), "segmentation", "masks should be class indices"),
        (np.arange(30), "multilabel", "multilabel targets should be"),
        (np.arange(30), "forecast", "needs a table, got arrays"),
        (np.arange(30), "clases", "did you mean 'classes'"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_rejected(labels, task, message):
    with pytest.raises(InputError, match=message):
        create_initial_job(labels, task)


def test_plugin_task_gets_a_default_net_with_its_loss():
    class Median(Task):
        default_loss = "MeanAbsoluteError"

    job = create_initial_job(RNG.random(30), "median")
    assert isinstance(job.task, Median)
    assert type(job.config.net[-1]).__name__ == "MeanAbsoluteError"


@pytest.mark.parametrize("overrides", [["data.folds=3", "data.fold=1"], ["data.augment={crop: 6}"]])
def test_folds_and_crops_give_a_valid_config(overrides):
    job = create_initial_job(np.arange(30) % 3, overrides=overrides)
    assert len(job.data.val) == (10 if job.config.data.folds else 3)


def test_config_selects_mixed_precision():
    assert create_initial_job(np.arange(30) % 3).config.precision == "mixed"


def test_config_loads_with_any_column_names():
    names = [
        "why? " * 40 + "end",
        "two\nlines",
        "a: b # c",
        "<<",
        "٣",
        "1e3",
        "null",
        "- x",
        "p\u2028q",
        "\x7f",
        "{'\"",
    ]
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[*names, "y"], *RNG.random((30, len(names) + 1)).round(2)])
    write_initial_config(Path("c.yaml"), Path("t.csv"), ["data.header=true"])
    assert list(Job("c.yaml").config.data.columns) == [*names, "y"]
