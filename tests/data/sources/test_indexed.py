"""Python objects with `__len__` and `__getitem__` as sources."""

import random
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import leafsolve
from leafsolve import InputError
from leafsolve.data.stream import SampleStream
from leafsolve.training.job import Job
from tests.helpers import MLP, ROOT, assert_close, assert_same_bits, make_config, make_samples, read_net_inputs
from tests.training.test_mpi import MPIEXEC

X, Y = make_samples().values()
CLASS_NAMES = np.array(["ant", "bee", "cat", "dog"])
Pair = namedtuple("Pair", "x y")


class FunctionDataset:
    """Sample i is `get_sample(i)`. `indices` records the calls."""

    def __init__(self, get_sample, length=None):
        self.get_sample = get_sample
        self.length = len(X) if length is None else length
        self.indices = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.indices.append(index)
        return self.get_sample(index)


class NoisyDataset(torch.utils.data.Dataset):
    """Adds noise from all three global generators."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = random.gauss(0, 1) + np.random.randn(7) + torch.randn(7).numpy()
        return torch.from_numpy(X[index] + 0.1 * noise), int(Y[index])


def make_dataset_config(dataset, **data):
    return make_config(data={"train": dataset, "val": 0.2} | data)


def replace_sample(index, sample):
    return FunctionDataset(lambda i: sample if i == index else (X[i], Y[i]))


def make_image(index, size=(6, 4)):
    return Image.new("RGB", size, (5 * index, 0, 255))


@pytest.mark.parametrize(
    "dataset",
    [
        torch.utils.data.TensorDataset(torch.from_numpy(X).requires_grad_(), torch.from_numpy(Y)),
        FunctionDataset(lambda i: (X[i].tolist(), int(Y[i]))),
        FunctionDataset(lambda i: [X[i], Y[i]]),
        FunctionDataset(lambda i: (X[i], str(CLASS_NAMES[Y[i]]))),
        FunctionDataset(lambda i: Pair(X[i], Y[i])),
        FunctionDataset(lambda i: {"data": X[i], "label": Y[i], "path": f"{i}.png", "boxes": np.zeros((i, 4))}),
        list(zip(X, Y, strict=True)),
        [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)],
    ],
    ids=["tensors", "python", "list", "class names", "named tuple", "dict", "list of tuples", "list of dicts"],
)
def test_every_sample_form_gives_the_same_split_and_inputs_as_arrays(dataset):
    actual = Job(make_dataset_config(dataset)).data
    expected = Job(make_dataset_config((X, Y))).data
    assert_same_bits(read_net_inputs(actual.train), read_net_inputs(expected.train))
    assert_same_bits(read_net_inputs(actual.val), read_net_inputs(expected.val))


def test_train_evaluate_and_predict_match_arrays():
    labels = CLASS_NAMES[Y]
    dataset = FunctionDataset(lambda i: (torch.from_numpy(X[i]), labels[i]))
    model = leafsolve.train(make_dataset_config(dataset, val=dataset)).model
    expected = leafsolve.train(make_dataset_config((X, labels), val=(X, labels))).model
    assert_close(model.weights(), expected.weights(), 1e-6)
    assert model.classes == CLASS_NAMES.tolist()
    assert model.evaluate(dataset) == model.evaluate(X, labels)
    np.testing.assert_array_equal(model.predict(dataset), model.predict(X))
    inputs = FunctionDataset(X.__getitem__)
    np.testing.assert_array_equal(model.classify(inputs), model.classify(X))
    assert inputs.indices.count(20) == 1


def test_bfloat16_and_boolean_tensors_are_converted():
    dataset = FunctionDataset(lambda i: (torch.full((7,), i, dtype=torch.bfloat16), torch.tensor(i % 2 == 1)))
    inputs = read_net_inputs(Job(make_dataset_config(dataset, val=0)).data.train)
    assert inputs["data"][:, 0].tolist() == list(range(len(X)))
    assert inputs["label"].tolist() == [0, 1] * (len(X) // 2)


def test_integer_label_in_sample_0_does_not_truncate_later_floats():
    net = [{"type": "Linear", "num_output": 1}, {"type": "MeanSquaredError"}]
    dataset = FunctionDataset(lambda i: (X[i], i / 2 if i else 0))
    data = Job(make_config(data={"train": dataset}, net=net)).data.train
    assert read_net_inputs(data)["label"][:3].tolist() == [0, 0.5, 1]
    assert SampleStream(data, 0, False, None).read_samples(0, 3)["label"].tolist() == [0, 0.5, 1]


def test_images_are_resized_and_scaled_like_image_files():
    dataset = FunctionDataset(lambda i: (make_image(i, (6 + i, 9)), CLASS_NAMES[Y[i]]))
    config = make_dataset_config(dataset, val=0, image_size=[4, 5], channels="bgr", augment={"flip": True})
    pixels = read_net_inputs(Job(config).data.train)["data"]
    assert pixels.shape == (len(X), 3, 4, 5)
    np.testing.assert_allclose(pixels[2, :, 0, 0], [1, 0, 10 / 255], rtol=1e-6)
    model = leafsolve.train(config).model
    dataset[2][0].save("2.png")
    np.testing.assert_allclose(model.predict("2.png"), model.predict(dataset)[2:3], atol=1e-6)


def test_mask_images_are_class_indices():
    masks = np.random.default_rng(0).integers(3, size=(len(X), 4, 6), dtype=np.uint8)
    dataset = FunctionDataset(lambda i: (make_image(i), Image.fromarray(masks[i])))
    net = [{"type": "Convolution", "num_output": 3, "kernel_size": 1}, {"type": "SoftmaxCrossEntropy"}]
    job = Job(make_config(data={"train": dataset}, net=net))
    assert job.task.name == "segmentation"
    np.testing.assert_array_equal(read_net_inputs(job.data.train)["label"], masks)


def test_sweep_over_folds_of_a_subset():
    dataset = torch.utils.data.Subset(NoisyDataset(), range(40))
    config = make_config(data={"train": dataset, "val": None})
    leafsolve.sweep(config, {"solver.base_lr": [0.01]}, "sweep", folds=2)
    results = [leafsolve.assess(leafsolve.load(path), dataset) for path in Path("sweep").rglob("model.safetensors")]
    assert [result["samples"] for result in results] == [40, 40]


@pytest.mark.thorough
def test_samples_are_not_held_in_memory():
    sample_bytes = 4 * 2**15
    dataset = FunctionDataset(lambda i: (np.full(2**15, i / 1000, np.float32), i % 4), length=4000)
    config = make_dataset_config(dataset, val=0.02)
    leafsolve.train(config)  # so that imports and compilation are not measured
    tracemalloc.start()
    leafsolve.train(config)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(dataset) * sample_bytes / 4


def test_each_draw_has_new_randomness_that_is_shared_by_input_and_label():
    def get_sample(index):
        label = random.randrange(4)
        return np.float32([label, np.random.rand(), torch.rand(()), 0, 0, 0, 0]), label

    data = Job(make_dataset_config(FunctionDataset(get_sample, length=5), val=0)).data.train
    batch = SampleStream(data, 0, False, None).read_samples(0, 40)
    assert batch["data"][:, 0].tolist() == batch["label"].tolist()
    assert len(np.unique(batch["data"][:, 1:3])) == 80
    assert np.array_equal(SampleStream(data, 0, False, None).read_samples(7, 9)["data"], batch["data"][7:16])
    assert not np.array_equal(SampleStream(data, 1, False, None).read_samples(0, 40)["data"], batch["data"])


def test_random_transforms_resume_exactly_and_leave_the_global_generators_unchanged():
    def seed_generators():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    config = make_dataset_config(NoisyDataset())
    seed_generators()
    expected_sample = NoisyDataset()[0][0]
    seed_generators()
    uninterrupted = leafsolve.train(config)
    assert torch.equal(NoisyDataset()[0][0], expected_sample)
    leafsolve.train(config, "run", overrides={"train.max_iter": 7})
    resumed = leafsolve.train(make_dataset_config(NoisyDataset()), "run", resume=True)
    assert_same_bits(resumed.model.weights(), uninterrupted.model.weights())
    assert resumed.metrics[-1] == uninterrupted.metrics[-1]


def test_training_reads_samples_again_behind_frozen_layers():
    frozen = {"type": "Linear", "num_output": 1024, "lr_mult": 0}
    dataset = FunctionDataset(lambda i: (np.random.rand(1024), i % 4), length=10)
    leafsolve.train(make_config(data={"train": dataset}, net=[frozen, *MLP], train={"max_iter": 200}))
    assert dataset.indices.count(9) >= 100


@pytest.mark.parametrize(
    "changed", [replace_sample(17, (X[17] + 1, Y[17])), FunctionDataset(lambda i: (X[i], Y[i]), length=45)]
)
def test_resume_detects_a_changed_dataset(changed):
    leafsolve.train(make_dataset_config(replace_sample(None, None)), "run")
    with pytest.raises(InputError, match="cannot resume"):
        leafsolve.train(make_dataset_config(changed), "run", resume=True)


def test_unseeded_randomness_warns_and_still_resumes(capsys):
    dataset = FunctionDataset(lambda i: (X[i] + np.random.default_rng().random(), Y[i]))
    leafsolve.train(make_dataset_config(dataset), "run", overrides={"train.max_iter": 7})
    assert "differ in 'data', so runs are not reproducible" in " ".join(capsys.readouterr().err.split())
    assert leafsolve.train(make_dataset_config(dataset), "run", resume=True).iterations == 20


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (FunctionDataset(lambda i: (X[i], Y[i]), length=47), "sample 46: __getitem__ raised IndexError"),
        (replace_sample(17, (X[0, :5], 1)), r"sample 17: 'data' has shape \(5,\), but in sample 0 it has \(7,\)"),
        (replace_sample(17, (X[0] * np.nan, 1)), "sample 17: 'data' contains nan"),
        (replace_sample(17, (None, 1)), "sample 17: 'data' is None, expected numbers"),
        (replace_sample(17, ([[1], [2, 3]], 1)), "sample 17: 'data' cannot be converted"),
        (replace_sample(17, (np.zeros(7, np.uint8), 1)), "sample 17: 'data' has dtype uint8"),
        (replace_sample(17, (X[0], "cat")), "sample 17: 'label' has dtype str, but"),
        (replace_sample(17, X[0]), "sample 17: 'label' is missing"),
        (replace_sample(17, (X[0], X[0], 1)), "sample 17: is a tuple of 3 values"),
        (replace_sample(17, (X[0], 9)), "'label' has 9 .* 17"),
        (FunctionDataset(None, length=0), "FunctionDataset: has no samples"),
        (torch.utils.data.DataLoader(NoisyDataset()), "got DataLoader: pass its attribute `dataset`"),
        (NoisyDataset, "is the class NoisyDataset: pass an instance"),
    ],
)
def test_invalid_samples_are_reported_before_training(dataset, message):
    with pytest.raises(InputError, match=message):
        Job(make_dataset_config(dataset))


@pytest.mark.parametrize(
    ("usual_label", "later_label", "message"),
    [(lambda i: Y[i], 9, "'label' has 9 .* 17"), (lambda i: CLASS_NAMES[Y[i]], "eel", "sample 17: 'label' changed")],
)
def test_labels_that_become_invalid_during_training_are_reported(usual_label, later_label, message):
    dataset = FunctionDataset(
        lambda i: (X[i], later_label if dataset.indices.count(i) > 5 and i == 17 else usual_label(i))
    )
    with pytest.raises(InputError, match=message):
        leafsolve.train(make_config(data={"train": dataset}, train={"max_iter": 100}))


@pytest.mark.parametrize("option", [{"target": "label"}, {"image_size": 8}, {"class_depth": 1}, {"length": 3}])
def test_inapplicable_options_are_rejected(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} does not apply to"):
        Job(make_dataset_config(NoisyDataset(), **option))


def test_table_model_takes_samples_that_are_rows():
    columns = {"a": X[:, 0], "b": X[:, 1], "class": CLASS_NAMES[Y]}
    model = leafsolve.train(make_config(data={"train": columns, "target": "class"})).model
    rows = FunctionDataset(lambda i: {name: column[i] for name, column in columns.items()})
    assert model.evaluate(rows) == model.evaluate(columns)
    np.testing.assert_array_equal(model.predict(FunctionDataset(lambda i: X[i, :2])), model.predict(columns))


TRAINING_SCRIPT = """
import random, sys
import numpy as np
import leafsolve
from tests.helpers import make_config

class Dataset:
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return np.random.randn(7) + random.random() + index % 4, index % 4

leafsolve.train(make_config(data={"train": Dataset(), "val": 0.1, "batch_size": 6}), sys.argv[1])
assert "torch" not in sys.modules
"""


@pytest.mark.thorough
def test_mpi_matches_one_process_without_importing_pytorch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("train.py").write_text(TRAINING_SCRIPT)
    subprocess.run([sys.executable, "train.py", "single"], check=True)
    subprocess.run([MPIEXEC, "-n", "2", sys.executable, "train.py", "mpi"], stdin=subprocess.DEVNULL, check=True)
    assert_close(load_file("mpi/model.safetensors"), load_file("single/model.safetensors"), 1e-4)
