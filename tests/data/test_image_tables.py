"""Tables that list image files with their targets."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import leafsolve
from leafsolve.base.errors import InputError
from leafsolve.data.sources import open_source
from leafsolve.model.predictions import write_predictions
from leafsolve.ops.reference_backend import ReferenceBackend
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import load_reference_model, make_config

REGRESSION_NET = [{"type": "Linear", "num_output": 1}, {"type": "MeanSquaredError"}]
ROW_COUNT = 30


@pytest.fixture(autouse=True)
def image_files():
    """Each image has its index as its brightness."""
    Path("set/Photos").mkdir(parents=True)
    for index in range(ROW_COUNT):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(f"set/Photos/{index:03}.png")


def write_table(pattern="Photos/{:03}.png", extra_lines=(), path="set/labels.csv"):
    lines = [
        f"{pattern.format(index)},{index + 0.5},{'ab'[index % 2]},{('a;b', 'b;c', 'c', 'a')[index % 4]},"
        f"p{index // 3},{index % 3 + 1}"
        for index in range(ROW_COUNT)
    ]
    Path(path).write_text("\n".join(["photo,age,kind,tags,patient,weight", *lines, *extra_lines, ""]))


def create_config(**options):
    data = {"train": "set/labels.csv", "image": "photo", "target": "age", "val": 0.2} | options
    return make_config(data=data, net=REGRESSION_NET)


def read_indices(dataset):
    return dataset.get_batch(np.arange(len(dataset)))["data"][:, 0, 0, 0].astype(int)


@pytest.mark.parametrize(
    "pattern", ["Photos/{:03}.png", ".\\photos\\{:03}.PNG", "{:03}.png", "{:03}", "{}", "set/Photos/{:03}.png"]
)
def test_init_finds_the_images_however_their_paths_are_written(pattern):
    write_table(pattern)
    summary = write_initial_config(Path("config.yaml"), Path("set/labels.csv"), ["data.target=age"], base_model="none")
    section = yaml.safe_load(Path("config.yaml").read_text())["data"]
    assert (section["image"], section["group"], section["drop"]) == ("photo", "patient", ["kind", "tags", "weight"])
    assert "data.drop" in summary
    data = Job("config.yaml").data
    scaling = data.preprocessing.targets.get_output_scaling()
    labels = data.train.get_batch(np.arange(len(data.train)))["label"]
    np.testing.assert_allclose(scaling.apply(labels)[:, 0], read_indices(data.train) + 0.5, atol=1e-4)
    assert set(read_indices(data.train) // 3).isdisjoint(read_indices(data.val) // 3)


@pytest.mark.parametrize(("target", "task", "size"), [("kind", "classes", 2), ("tags", "multilabel", 3)])
def test_init_infers_the_task_from_the_target(target, task, size):
    write_table()
    write_initial_config(Path("config.yaml"), Path("set/labels.csv"), [f"data.target={target}"], base_model="none")
    job = Job("config.yaml")
    assert (job.task.name, job.graph.output_shape[1]) == (task, size)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("Photos/099.png", "no such image"),
        ("https://example.invalid/a.png", "never fetched"),
        ("Photos/broken.png", "corrupt image"),
        ("", "expected the path"),
        ("only.png", "no such image"),
    ],
)
def test_invalid_cell_is_named_with_its_line(cell, message):
    Path("set/Photos/broken.png").write_text("no image")
    Image.new("RGB", (8, 8)).save("set/Photos/only.png")
    for file in Path("set/Photos").glob("0*.png"):
        Path("set", file.name).write_bytes(file.read_bytes())
    write_table("{:03}.png", [f"{cell},1,a,a,p0,1"])
    with pytest.raises(InputError, match=f"labels.csv(:32|: row 31).*{message}"):
        Job(create_config())


def test_ambiguous_names_need_a_root():
    Path("set/test").mkdir()
    Image.new("RGB", (8, 8)).save("set/test/001.png")
    write_table("{:03}")
    with pytest.raises(InputError, match="several files"):
        Job(create_config())
    assert len(Job(create_config(image_root="set/Photos", val=0)).data.train) == ROW_COUNT


def test_weights_duplicates_and_unlabelled_rows(capsys):
    duplicates = [f"Photos/{index:03}.png,1,a,a,p0,{index % 3 + 1}" for index in range(ROW_COUNT)]
    write_table(extra_lines=["missing.png,,a,a,p0,1", *duplicates])
    data = Job(create_config(sample_weight="weight")).data
    assert set(read_indices(data.train)).isdisjoint(read_indices(data.val))
    assert np.array_equal(data.val.read_sample_weights(), read_indices(data.val) % 3 + 1)
    assert "left out kind, tags" in capsys.readouterr().err
    dataset = data.preprocessing.load_dataset(open_source("set/labels.csv"), labelled=True)
    assert np.array_equal(dataset.read_sample_weights(), read_indices(dataset) % 3 + 1)


def test_config_without_the_option_reads_an_ordinary_table():
    write_table()
    assert Job(create_config(image=None)).data.preprocessing.table_input


def test_model_predicts_tables_and_directories_alike():
    write_table()
    write_table("{}", path="other.csv")
    job = Job(create_config(val="set/labels.csv"))
    net = leafsolve.Net(job.graph.layers, job.graph.input_shapes, backend=ReferenceBackend())
    leafsolve.Model(net, job.data.preprocessing, job.task).save("model.safetensors")
    model = load_reference_model("model.safetensors")
    write_predictions(model, "set/labels.csv", Path("0.csv"))
    write_predictions(model, "set/Photos", Path("1.csv"))
    model.preprocessing = model.preprocessing.with_overrides({"image_root": "set/Photos"})
    write_predictions(model, "other.csv", Path("2.csv"))
    texts = {Path(f"{index}.csv").read_text() for index in range(3)}
    assert len(texts) == 1 and "set/Photos/029.png" in texts.pop()
