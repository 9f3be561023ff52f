"""First use: `init`'s inferences, warnings about likely mistakes, and resuming."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import leafsolve
from leafsolve import InputError
from leafsolve.config import Document
from leafsolve.config.document import to_yaml
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples

CONVOLUTION = {"type": "Convolution", "num_output": 2, "kernel_size": 1}


def test_init_finds_split_directories_and_train_rejects_them_as_classes():
    for name in ("train/cat", "train/dog", "test/cat", "test/dog"):
        Path("pets", name).mkdir(parents=True)
        Image.new("L", (9, 8)).save(f"pets/{name}/1.png")
    assert "2 classes: cat, dog" in write_initial_config(Path("config.yaml"), Path("pets"))
    data = Document.from_file(Path("config.yaml")).data["data"]
    assert (data["train"], data["val"], data["image_size"]) == ("pets/train", "pets/test", [8, 9])
    with pytest.raises(InputError, match="contains splits, not classes"):
        Job("config.yaml", ["data.train=pets"])


def test_init_accepts_task_and_column_options():
    Path("t.csv").write_text("zip,age,noise,rooms\n" + "".join(f"{i % 4}0,{i}.5,1,{i % 3}\n" for i in range(30)))
    columns = ["data.target=rooms", "data.drop=noise", "data.categorical=zip"]
    assert "2 columns in use, and 3 classes" in write_initial_config(Path("a.yaml"), Path("t.csv"), columns, None)
    assert "2 columns in use, and 1 value" in write_initial_config(Path("b.yaml"), Path("t.csv"), columns, "values")
    assert Job("b.yaml").data.preprocessing.inputs.columns[0].categories == ["00", "10", "20", "30"]


@pytest.mark.parametrize(
    ("shape", "net", "warning"),
    [
        ((7,), [*MLP[:3], {"type": "Softmax"}, MLP[3]], "remove the Softmax"),
        ((9, 8, 3), [CONVOLUTION, *MLP], "use data.transpose(0, 3, 1, 2)"),
        ((8, 8), [CONVOLUTION, *MLP], "grey images need data[:, None]"),
    ],
)
def test_likely_mistakes_produce_warnings(shape, net, warning, capsys):
    Job(make_config(data={"train": (np.zeros((6, *shape)), np.arange(6) % 4)}, net=net))
    assert warning in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"net": [{"type": "Dense"}]}, "did you mean 'Linear'"),
        ({"batch_size": 3}, "did you mean 'data.batch_size'"),
        ({"net": [{"type": "Linear", "num_output:3": None}]}, "put a space after the colon"),
        ({"data": {"train": (np.zeros((4, 7)), np.ones((4, 4)))}}, "sum to 1"),
    ],
)
def test_conventions_of_other_frameworks_produce_hints(overrides, message):
    with pytest.raises(InputError, match=message):
        Job(make_config(**overrides))


def write_config(directory, seed):
    Path(directory).mkdir(exist_ok=True)
    np.savez(f"{directory}/data.npz", **make_samples(seed=seed))
    Path(directory, "config.yaml").write_text(to_yaml(make_config(data={"train": "data.npz", "val": 0.2})))
    return f"{directory}/config.yaml"


def test_resume_distinguishes_configs_with_the_same_file_name():
    first, second = (leafsolve.train(write_config(name, seed)).folder for seed, name in enumerate("ab"))
    assert leafsolve.train("a/config.yaml", resume=True).folder == first != second
    assert leafsolve.train(second, resume=True, overrides={"train.max_iter": 30}).folder == second


def test_resuming_never_holds_out_rows_that_were_trained_on():
    leafsolve.train(write_config("a", 0))
    with pytest.raises(InputError, match="another set of rows"):
        leafsolve.train(write_config("a", 1), resume=True)


@pytest.mark.parametrize("overrides", [{"val": 0.4}, {"train": make_samples(60)}, {"train": make_samples(seed=1)}])
def test_resume_detects_changed_samples_with_a_large_offset(overrides):
    def make_offset_config(train=None, val=0.2):
        arrays = train or make_samples()
        return make_config(data={"train": arrays | {"data": arrays["data"] + 5000}, "val": val})

    leafsolve.train(make_offset_config(), "run")
    with pytest.raises(InputError, match="would hold out rows that it has trained on"):
        leafsolve.train(make_offset_config(**overrides), "run", resume=True)


def test_project_directory_with_checkpoints_is_not_a_run_directory():
    config = Path(write_config("project", 0))
    text = config.read_text()
    Path("project/checkpoints").mkdir()
    assert leafsolve.train(config).folder == leafsolve.train(config, resume=True).folder == Path("runs/config")
    with pytest.raises(InputError, match="would overwrite"):
        leafsolve.train(config, "project", resume=True)
    assert config.read_text() == text
