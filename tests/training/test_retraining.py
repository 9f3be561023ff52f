import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.base.failures import Interrupted
from leafsolve.storage.model_file import read_model
from leafsolve.training.job import Job
from leafsolve.training.logger import MetricsLogger
from leafsolve.training.retraining import find_equivalent_length


@pytest.fixture
def config(tmp_path):
    values = 5 + np.sin(np.arange(100)) + np.random.default_rng(0).normal(0, 0.1, 100)
    pd.DataFrame({"t": np.arange(100), "y": values}).to_csv(tmp_path / "data.csv", index=False)
    data = {"train": tmp_path / "data.csv", "task": "forecast", "target": "y", "length": 8, "horizon": 2}
    return {
        "data": data | {"batch_size": 16, "val": 0.2},
        "net": [{"type": "Linear", "num_output": 2}, {"type": "MeanAbsoluteError"}],
        "solver": {"type": "Adam", "base_lr": 0.02, "lr_policy": "cosine"},
        "train": {"epochs": 4, "log_interval": 3, "retrain": True},
    }


def assert_same_weights(first, second):
    first_weights, second_weights = read_model(first).weights, read_model(second).weights
    for name in first_weights:
        np.testing.assert_array_equal(first_weights[name], second_weights[name])


def select_validations(run):
    return [record for record in run.metrics if record["phase"] == "val"]


@pytest.mark.parametrize(
    ("policy", "best_iteration", "expected"), [("fixed", 300, 300), ("cosine", 50, 99), ("cosine", 1000, 1000)]
)
def test_length_keeps_the_sum_of_learning_rates(config, policy, best_iteration, expected):
    job = Job(config, {"solver.lr_policy": policy, "train.max_iter": 1000})
    assert find_equivalent_length(job, best_iteration) == expected


def test_trains_on_all_steps_and_keeps_the_validation_records(config, tmp_path):
    config["solver"]["lr_policy"] = "fixed"
    run = leafsolve.train(config, tmp_path / "run", quiet=True)
    plain = leafsolve.train(config, tmp_path / "plain", overrides={"train.retrain": False}, quiet=True)
    assert select_validations(run) == select_validations(plain)
    assert_same_weights(run.folder / "best.safetensors", plain.folder)
    best_iteration = min(select_validations(run), key=lambda record: record["loss"])["iter"]
    last_record = json.loads((run.folder / "retraining/metrics.jsonl").read_text().splitlines()[-1])
    assert last_record["iter"] == pytest.approx(best_iteration * 91 / 71, abs=1)  # the counts of windows

    model = leafsolve.load(run.folder)
    assert model.preprocessing.inputs.histories[0].trained_tick == 99
    assert model.preprocessing.inputs.windows.floors == run.best.preprocessing.inputs.windows.floors
    np.testing.assert_array_equal(model.predict(config["data"]["train"]), run.model.predict(config["data"]["train"]))
    with pytest.raises(InputError, match="trained on all of its times"):
        model.evaluate(config["data"]["train"])

    leafsolve.train(config, run.folder, resume=True, overrides={"train.retrain": False}, quiet=True)
    assert_same_weights(run.folder, plain.folder)


@pytest.mark.parametrize("directory_name", ["stopped", "retraining"])
def test_resumes_exactly(config, tmp_path, monkeypatch, directory_name):
    expected = leafsolve.train(config, tmp_path / "whole", quiet=True)
    write_record = MetricsLogger.write_record

    def write_and_interrupt(logger, *arguments):
        if logger._directory.path.name == directory_name:
            signal.raise_signal(signal.SIGINT)
        return write_record(logger, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted) as caught:
        patch.setattr(MetricsLogger, "write_record", write_and_interrupt)
        leafsolve.train(config, tmp_path / "stopped", quiet=True)
    assert caught.value.directory == tmp_path / "stopped"
    run = leafsolve.train(config, tmp_path / "stopped", resume=True, quiet=True)
    assert_same_weights(run.folder, expected.folder)
    assert select_validations(run) == select_validations(expected)
    assert not Path(run.folder, "retraining/earlier").exists()


def test_starts_again_after_a_longer_run(config, tmp_path):
    config["solver"]["lr_policy"] = "fixed"
    leafsolve.train(config, tmp_path / "run", overrides={"train.epochs": 1}, quiet=True)
    run = leafsolve.train(config, tmp_path / "run", resume=True, quiet=True)
    assert_same_weights(run.folder, leafsolve.train(config, tmp_path / "whole", quiet=True).folder)


def test_rejects_plateau(config, tmp_path):
    config["solver"]["lr_policy"] = "plateau"
    with pytest.raises(InputError, match="retrain has no validation"):
        leafsolve.train(config, tmp_path / "run", quiet=True)
