"""Fine-tuning never validates on samples that its weights were trained on."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from leafsolve import InputError
from leafsolve.config.options import remove_keys
from leafsolve.data.splits.hashing import hash_texts, mix_bits
from leafsolve.data.splits.records import BloomFilter
from leafsolve.storage.migrations import migrate_resolved_config
from leafsolve.storage.model_file import ModelFile, write_model
from leafsolve.training.job import Job
from tests.data.splits.helpers import load_data, make_table, split_rows
from tests.helpers import ROOT


def test_hashes_are_those_of_saved_files():
    assert mix_bits(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first output for seed 0
    assert hash_texts(["a"]).tobytes().hex() == "40f89e395b66422f"


def test_bloom_filter_has_no_false_negatives_and_few_false_positives():
    hashes = mix_bits(np.arange(220_000, dtype=np.uint64))
    bloom_filter = BloomFilter.from_hashes(hashes[:20_000])
    is_member = bloom_filter.find_members(hashes)
    assert is_member[:20_000].all() and is_member[20_000:].mean() < 1e-4
    assert len(base64.b64decode(bloom_filter.bits)) == 60_000


def create_job(table, seed, net=None, **train):
    net = net or [{"type": "Linear", "name": "output", "num_output": 1}]
    data = {"train": table, "target": "y", "val": 0.2}
    config = {"seed": seed, "data": data, "net": [*net, {"type": "MeanSquaredError"}], "solver": {"type": "SGD"}}
    return Job(config | {"train": {"max_iter": 1, **train}})


def save_model(job, path):
    weights = {name: np.zeros(shape, np.float32) for name, shape in job.graph.parameter_shapes.items()}
    write_model(path, ModelFile(job.graph, weights, job.data.preprocessing, job.task))
    return path


def get_inputs(table, dataset):
    return set(zip(table.a.iloc[dataset.indices], table.b.iloc[dataset.indices], strict=True))


@pytest.mark.parametrize("method", ["weights", "refit", "pretrained"])
def test_chain_on_a_growing_shuffled_table_validates_on_unseen_rows(method):
    table, trained, job = make_table(300), set(), None
    for stage in range(3):
        start = {}
        if job:
            path = save_model(job, f"{stage}.safetensors")
            pretrained = {"type": "Sequential", "layers": [{"type": "Pretrained", "model": path}]}
            start = {"net": [pretrained]} if method == "pretrained" else {"weights": path, "refit": method == "refit"}
        job = create_job(table, stage, **start)
        assert len(job.data.val) == len(table) // 5
        assert not get_inputs(table, job.data.val) & trained
        trained |= get_inputs(table, job.data.train)
        assert len(trained) == len(table) * 4 // 5
        table = pd.concat([table, make_table(100, stage + 1)]).sample(frac=1, random_state=stage)


def test_records_survive_other_formats_columns_and_targets():
    table = make_table(c=np.arange(200) % 3)
    first = load_data(table.astype("float32"))
    table[["y", "c", "b", "a"]].assign(y=1 - table.y, d=table.a * 2).to_csv("t.csv", index=False)
    second = load_data("t.csv", seed=1, target="y", drop="b", val=0.3, records=first.preprocessing.records)
    assert second.val.indices.tolist() == first.val.indices.tolist()


def test_other_data_is_split_as_without_records():
    records = load_data(make_table()).preprocessing.records
    assert split_rows(make_table(seed=1), records=records) == split_rows(make_table(seed=1))


@pytest.mark.parametrize("options", [{"folds": 2, "fold": 1}, {"split": "latest", "val": 0.5}, {"group": "person"}])
def test_every_split_avoids_trained_rows(options):
    table = make_table(400, person=np.arange(400) // 4)
    first = load_data(table[:302], drop="person")
    val_rows = split_rows(table, drop="person", seed=1, records=first.preprocessing.records, **options)[1]
    keys = table.person.to_numpy() if "group" in options else np.arange(400)
    assert val_rows and not set(keys[val_rows]) & set(keys[first.train.indices])


def test_validation_file_loses_its_trained_rows(capsys):
    table = make_table()
    records = load_data(table[:100], val=0).preprocessing.records
    assert load_data(make_table(seed=1), val=table[90:], records=records).val.indices.tolist() == list(range(10, 110))
    assert "left out 10 samples that the weights were trained on" in capsys.readouterr().err
    for options in ({"val": table[:50]}, {"val": 0.1}, {"split": "latest"}):
        with pytest.raises(InputError, match="the initial weights were trained on the samples"):
            load_data(table[:100], records=records, **options)


def test_images_are_recognized_at_another_size():
    for index in range(40):
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(f"images/{index % 2}/{index}.png")
    first = load_data("images", task="classes")
    second = load_data("images", seed=1, task="classes", image_size=4, records=first.preprocessing.records)
    assert second.val.indices.tolist() == first.val.indices.tolist()


def test_text_validates_on_unseen_passages():
    seen, unseen = ("".join(f"{letter * 40} {number}\n" for number in range(100, 200)) for letter in "ab")
    Path("first.txt").write_text(seen)
    Path("second.txt").write_text(seen + unseen[:900] + seen[:2700])
    records = load_data("first.txt", task="language", length=8).preprocessing.records
    data = load_data("second.txt", task="language", length=8, val=3600.5 / 8100, records=records)
    decode_token = data.preprocessing.inputs.text.decode_token
    text = "".join(map(decode_token, data.val.get_batch(np.arange(len(data.val)))["data"].ravel().tolist()))
    assert text == unseen[:896]
    Path("third.txt").write_text(seen[:900])
    with pytest.raises(InputError, match=r"third\.txt: the initial weights were trained on"):
        load_data("second.txt", task="language", length=8, val="third.txt", records=records)


def test_resumed_fine_tuning_keeps_its_split_and_records():
    table = make_table(300)
    path = save_model(create_job(table[:200], 0), "first.safetensors")
    job = create_job(table, 1, weights=path)
    config = job.resolved_config | {"data": job.resolved_config["data"] | {"train": table}}
    assert Job(config, checkpoint=job.identity).identity == job.identity


def test_split_of_a_format_2_run_is_repeated_from_its_config(capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-2/table_regression", ".", dirs_exist_ok=True)
    expected = Job("config.yaml", ["data.split_duplicates=true"]).data.val.indices.tolist()
    overrides = ["seed=123", "train.weights=run"]
    assert Job("config.yaml", overrides).data.val.indices.tolist() != expected
    assert "an earlier release, which did not record the samples" in capsys.readouterr().err
    Path("run/config.yaml").write_text(Path("config.yaml").read_text().replace("data.csv", "../data.csv"))
    assert Job("config.yaml", overrides).data.val.indices.tolist() == expected


def test_resumed_run_of_format_2_keeps_duplicates_on_both_sides():
    table = pd.concat([make_table(50)] * 3)
    job = create_job(table, 0)
    config = job.resolved_config | {"data": job.resolved_config["data"] | {"train": table}}
    saved_config = migrate_resolved_config(remove_keys(job.resolved_config, ["launch_mode"]))
    resumed = Job(config, checkpoint=job.identity | {"config": saved_config, "preprocessing": None})
    assert resumed.data.val.indices.tolist() == split_rows(make_table(150), val=0.2)[1] != job.data.val.indices.tolist()
    assert resumed.resolved_config["data"]["split_duplicates"]
