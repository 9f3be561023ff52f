"""Losses that declare a task, and a task that is defined in one plug-in file."""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.config.plugins import load_plugin
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import make_config, run_cli, sample_normal

FOCAL_LOSS = """
import numpy as np
from leafsolve.layers import Loss
from leafsolve.ops import axis, sum_over

class Focal(Loss):
    {declaration}

    def emit(self, tape, x, label):
        tape.expect_classes(label, x.shape[1])
        c = axis(x.shape[1])
        log_p = tape.map(x.shape[:1], lambda n: x[n, label[n]] - np.log(sum_over([c], np.exp(x[n, c]))))
        return tape.elementwise(lambda z: -((1 - np.exp(z)) ** 2) * z, log_p)
"""
COUNTS_TASK = """
import numpy as np
from leafsolve import InputError
from leafsolve.layers import Loss
from leafsolve.tasks import Task, TaskOptions
from leafsolve.tasks.metrics import OutputCollector

class Poisson(Loss):
    task = "counts"

    def formula(self, x, y):
        return np.exp(x) - y * x

class CountOptions(TaskOptions):
    max_count: int = 1000

class CountMetrics(OutputCollector):
    def compute_results(self):
        log_rates, counts = self.gather()
        return {"count_error": float(np.abs(np.exp(log_rates) - counts).mean())}

class Counts(Task):
    options_type = CountOptions
    error_metrics = ("count_error",)
    default_loss = "Poisson"

    output_count: int = 0

    @classmethod
    def from_graph(cls, graph, preprocessing):
        return cls(output_count=graph.output_shape[1])

    def fit_data(self, options, seed, inherited):
        data = super().fit_data(options, seed, inherited)
        if data.train.arrays["label"].max() > options.max_count:
            raise InputError(f"a count exceeds {options.max_count}")
        return data

    def create_metrics(self, graph, preprocessing, dataset, group):
        return CountMetrics(dataset, group)

    def decode_output(self, output, preprocessing, dataset, start):
        return np.exp(output)

    def emit_onnx_tail(self, graph, output, preprocessing, values):
        return graph.add_node("Exp", output), np.dtype(np.float32)
"""


def make_focal_config(declaration, **data_options):
    Path("focal.py").write_text(FOCAL_LOSS.format(declaration=declaration))
    species = np.arange(90) % 3
    frame = pd.DataFrame(
        {"size": species + sample_normal(90) / 10, "species": np.array(["cat", "dog", "owl"])[species]}
    )
    frame.to_csv("t.csv", index=False)
    return make_config(
        plugins=["focal.py"],
        data={"train": "t.csv", "target": "species", "val": 0.2} | data_options,
        net=[{"type": "Linear", "num_output": 3}, {"type": "Focal"}],
        solver={"base_lr": 0.1},
        train={"max_iter": 150},
    )


@pytest.mark.parametrize(
    ("declaration", "data_options"),
    [('task = "classes"', {}), ("", {"task": "classes"}), ("", {"columns": {"species": "category"}})],
    ids=["loss", "config", "column"],
)
def test_focal_loss_trains_on_class_names_and_reports_accuracy(declaration, data_options):
    run = leafsolve.train(make_focal_config(declaration, **data_options), "run")
    assert run.metrics[-1]["accuracy"] == 1
    assert run.metrics[-1]["baseline_accuracy"] == pytest.approx(1 / 3)
    model = leafsolve.load("run", plugins=["focal.py"])
    assert model.classify({"size": [2.0, 0.0, 1.0]}).tolist() == ["owl", "cat", "dog"]


def test_unknown_task_of_a_loss_is_reported_with_its_definition():
    with pytest.raises(InputError, match=r"focal.py:\d+: Focal declares the unknown task 'clases' \(did you mean"):
        Job(make_focal_config('task = "clases"'))


def make_counts_config(**data_options):
    Path("counts.py").write_text(COUNTS_TASK)
    hours = sample_normal(200)
    pd.DataFrame({"hours": hours, "visits": np.rint(np.exp(2 + hours / 2))}).to_csv("t.csv", index=False)
    return make_config(
        plugins=["counts.py"],
        data={"train": "t.csv", "target": "visits", "val": 0.2, "batch_size": 20} | data_options,
        net=[{"type": "Linear", "num_output": 1}, {"type": "Poisson"}],
        solver={"base_lr": 0.05},
        train={"max_iter": 200, "val_interval": 20, "monitor": "count_error"},
    )


def test_task_in_one_file_is_trained_scored_saved_decoded_and_exported():
    run = leafsolve.train(make_counts_config(), "run")
    errors = [record["count_error"] for record in run.metrics if record["phase"] == "val"]
    assert json.loads(Path("run/best.json").read_text())["count_error"] == min(errors) < 0.5

    assert "Counts from the plug-in counts.py" in run_cli("predict", "run", "t.csv", status=2).stderr
    frame = pd.read_csv("t.csv")
    output = run_cli("predict", "run", "t.csv", "--plugin", "counts.py").stdout
    predictions = pd.read_csv(io.StringIO(output))["prediction"]
    assert np.abs(predictions - frame["visits"]).mean() < 0.5

    model = leafsolve.load("run", plugins=["counts.py"])
    assert (model.task.name, model.task.output_count) == ("counts", 1)
    model.export("m.onnx")
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(None, {"hours": np.float32(frame["hours"])})
    np.testing.assert_allclose(exported[:, 0], predictions, rtol=1e-4)


def test_task_in_one_file_adds_options_to_the_data_section():
    assert Job(make_counts_config(task="counts", max_count=500)).resolved_config["data"]["max_count"] == 500
    with pytest.raises(InputError, match="a count exceeds 3"):
        Job(make_counts_config(task="counts", max_count=3))
    with pytest.raises(InputError, match="max_count does not apply to data without task: counts"):
        Job(make_counts_config(max_count=3))


def test_task_in_one_file_has_a_default_net():
    make_counts_config()
    load_plugin(Path("counts.py"))
    write_initial_config(Path("c.yaml"), Path("t.csv"), ["data.target=visits"], "counts")
    job = Job("c.yaml")
    assert (job.task.name, type(job.config.net[-1]).__name__) == ("counts", "Poisson")
