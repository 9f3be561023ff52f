"""Batches that are gathered on the device equal those that the host prepares."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import leafsolve
from leafsolve.opencl.backend import OpenCLBackend
from leafsolve.ops import DType
from leafsolve.training import batch_loader, device_dataset
from leafsolve.training.device_dataset import DeviceDataset
from tests.helpers import MLP, assert_same_bits, make_config, make_samples, sample_normal

PIXELS = np.random.default_rng(0).integers(256, size=(46, 3, 6, 7), dtype=np.uint8)
MASKS = (PIXELS[:, 0] > 99).astype(int)
SEGMENTATION_NET = [{"type": "Convolution", "num_output": 2, "kernel_size": 1}, MLP[-1]]
CROP_AND_FLIP = {"pad": 2, "crop": [5, 4], "flip": True}
CASES = {  # the data options, the net, and the type of `data` on the device
    "vectors": ({"train": make_samples(), "mean": 0.5, "std": 3}, MLP, DType.FLOAT32),
    "uint8 images": (
        {"train": make_samples() | {"data": PIXELS}, "mean": [9, 99, 50], "augment": CROP_AND_FLIP},
        MLP,
        DType.UINT8,
    ),
    "float images": (
        {"train": make_samples() | {"data": sample_normal(46, 2, 5, 5)}, "augment": True, "shuffle": False},
        MLP,
        DType.FLOAT32,
    ),
    "masks": ({"train": {"data": PIXELS, "label": MASKS}, "augment": True}, SEGMENTATION_NET, DType.UINT8),
}


@pytest.mark.parametrize("case", CASES)
def test_device_streamed_and_resumed_runs_have_the_same_bits(case, monkeypatch):
    data, net, expected_dtype = CASES[case]
    uploaded_datasets = []
    upload_arrays = DeviceDataset._upload_arrays

    def record_upload(dataset, backend):
        uploaded_datasets.append(dataset)
        upload_arrays(dataset, backend)

    def train_weights(out, max_iter=30, resume=False):
        leafsolve.train(
            make_config(kernels="gpu", data=data, net=net, train={"max_iter": max_iter}), out, resume=resume
        )
        return load_file(f"{out}/model.safetensors")

    monkeypatch.setattr(batch_loader, "MAX_SLOTS", 4)
    monkeypatch.setattr(device_dataset, "MAX_UPLOAD_VALUES", 500)
    monkeypatch.setattr(DeviceDataset, "_upload_arrays", record_upload)
    expected = train_weights("device")
    assert uploaded_datasets[0].tensors["data"].dtype is expected_dtype

    train_weights("resumed", 13)
    assert_same_bits(train_weights("resumed", resume=True), expected)

    monkeypatch.setattr(OpenCLBackend, "max_dataset_bytes", 0)
    uploaded_datasets.clear()
    assert_same_bits(train_weights("streamed"), expected)
    assert not uploaded_datasets
