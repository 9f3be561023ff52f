"""Arrays: reading, validation, scaling, splitting and the order of batches."""

from pathlib import Path

import numpy as np
import pytest

import leafsolve
from leafsolve import InputError
from leafsolve.base.arrays import Dataset
from leafsolve.data.augmentation import AugmentOptions
from leafsolve.data.augmenter import Augmenter
from leafsolve.data.stream import SampleStream
from leafsolve.training.job import Job
from tests.helpers import MLP, make_config, make_samples, read_net_inputs


def create_job(source, net=MLP, **data):
    return Job(make_config(data={"train": source, **data}, net=net))


def test_x_and_y_are_accepted_and_unneeded_arrays_ignored():
    x, y = make_samples().values()
    np.savez("d.npz", X=x, y=y, notes=np.array([{}], object), other=np.full(3, np.nan), title="text")
    batch = read_net_inputs(create_job("d.npz").data.train)
    assert batch.keys() == {"data", "label"} and np.array_equal(batch["data"], x)


def test_npy_directory_is_memory_mapped():
    Path("set").mkdir()
    for name, array in make_samples().items():
        np.save(f"set/{name}.npy", array)
    assert isinstance(create_job("set").data.train.arrays["data"].base, np.memmap)


def test_text_labels_become_classes():
    data = make_samples()
    run = leafsolve.train(make_config(data={"train": data | {"label": np.array(list("dcba"))[data["label"]]}}))
    assert run.model.classes == list("abcd")


def make_samples_with_value(name, index, value):
    data = {key: array.astype(float) for key, array in make_samples().items()}
    data[name][index] = value
    return data


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (make_samples_with_value("data", 7, np.nan), "d.npz: row 7 of 'data' holds nan"),
        (make_samples_with_value("data", 8, 1e300), r"row 8 of 'data' holds 1e\+300"),
        (make_samples_with_value("label", 9, -1), "d.npz: 'label' has -1 in row 9"),
        (make_samples_with_value("label", 9, 1.5), "1.5 in row 9"),
        (make_samples() | {"label": make_samples()["label"] + 1}, "look 1-based"),
        (make_samples() | {"label": np.zeros(3)}, "data has 46 rows, label has 3 rows"),
        ({"data": np.zeros((0, 7))}, "no rows"),
        ({"data": np.array([{}], object)}, "never loaded"),
        ({"data": np.zeros((9, 7)), "labels": np.zeros(9)}, "did you mean 'labels'"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        create_job("d.npz")


@pytest.mark.parametrize("name", ["d.npz", "d.npy"])
@pytest.mark.parametrize("length", [0, 300])
def test_empty_and_truncated_files_are_rejected(name, length):
    (np.savez if name == "d.npz" else np.save)(name, make_samples()["data"])
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    with pytest.raises(InputError, match=f"{name}: is empty, truncated"):
        create_job(name)


def test_mean_scale_and_std_are_applied_per_channel():
    images = np.random.default_rng(0).integers(256, size=(6, 2, 3, 3), dtype=np.uint8)
    data = {"data": images, "label": np.zeros(6, np.uint8)}
    np.testing.assert_allclose(read_net_inputs(create_job(data).data.train)["data"], images / 255, rtol=1e-6)
    batch = read_net_inputs(create_job(data, mean=[1, 2], scale=3, std=[4, 5]).data.train)
    np.testing.assert_allclose(batch["data"][:, 1], (images[:, 1] - 2.0) * 3 / 5, rtol=1e-6)
    assert not batch["label"].any()
    with pytest.raises(InputError, match="one for each channel"):
        create_job(data, mean=[1, 2, 3])


def test_stream_yields_whole_epochs_from_any_position():
    data = Dataset({"data": np.arange(7)})
    assert SampleStream(data, 0, False, None).read_samples(5, 11)["data"].tolist() == [i % 7 for i in range(5, 16)]
    samples = SampleStream(data, 0, True, None).read_samples(0, 21)["data"]
    assert (
        np.sort(samples.reshape(3, 7)).tolist() == [list(range(7))] * 3
        and len({*map(tuple, samples.reshape(3, 7))}) == 3
    )
    assert np.array_equal(SampleStream(data, 0, True, None).read_samples(6, 9)["data"], samples[6:15])
    assert not np.array_equal(SampleStream(data, 1, True, None).read_samples(0, 21)["data"], samples)


def test_augmentation_keeps_image_and_mask_aligned():
    image = np.arange(30).reshape(1, 1, 5, 6)
    data = Dataset({"data": image, "label": image[:, 0]}, crop_size=(3, 4))
    batch = SampleStream(data, 0, True, Augmenter(AugmentOptions(crop=[3, 4], flip=True), data)).read_samples(0, 300)
    windows = {
        image[0, 0, y : y + 3, x : x + 4][:, ::direction].tobytes()
        for y in range(3)
        for x in range(3)
        for direction in (1, -1)
    }
    assert {sample.tobytes() for sample in batch["data"]} == windows
    assert np.array_equal(batch["data"][:, 0], batch["label"])
    assert np.array_equal(read_net_inputs(data)["data"], image[..., 1:4, 1:5])
    assert (
        len(
            {
                sample.tobytes()
                for sample in SampleStream(data, 0, True, Augmenter(AugmentOptions(pad=1), data)).read_samples(0, 300)[
                    "data"
                ]
            }
        )
        == 9
    )
