"""Segmentation, from masks in files and in arrays."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import leafsolve
from leafsolve import InputError
from leafsolve.tools.init.writer import write_initial_config
from leafsolve.training.job import Job
from tests.helpers import run_cli, sample_normal

SCAN_COUNT = 20


def save_scans():
    """Write noisy images of a rectangle to scans/images, and its masks to scans/masks."""
    generator = np.random.default_rng(0)
    for name in ("images", "masks"):
        Path("scans", name).mkdir(parents=True)
    for index in range(SCAN_COUNT):
        top, left = generator.integers(6, size=2)
        mask = np.zeros((11, 14), np.uint8)
        mask[top : top + 5, left : left + 6] = 255
        noise = generator.integers(100, size=mask.shape, dtype=np.uint8)
        Image.fromarray(mask // 2 + noise).save(f"scans/images/img_{index}.png")
        Image.fromarray(mask).save(f"scans/masks/{index}_mask.png")


def read_masks(path_pattern):
    return np.stack([Image.open(path_pattern.format(index)) for index in range(SCAN_COUNT)])


@pytest.mark.thorough
def test_masks_are_learned_scored_and_written():
    save_scans()
    assert "masks of 2 classes: 0, 255" in write_initial_config(Path("c.yaml"), Path("scans"))
    model = leafsolve.train("c.yaml", "run", overrides=["train.max_iter=40"]).best
    run_cli("predict", "run", "scans", "--out", "predicted")
    predicted, expected = read_masks("predicted/img_{}.png"), read_masks("scans/masks/{}_mask.png")
    expected_iou = metrics.jaccard_score(expected.ravel(), predicted.ravel(), average="macro")
    assert model.evaluate("scans")["iou"] == pytest.approx(expected_iou)
    assert (predicted == expected).mean() > 0.95
    assert "exists already" in run_cli("predict", "run", "scans", "--out", "scans/images", status=2).stderr

    Path("scans/masks/3_mask.png").unlink()
    with pytest.raises(InputError, match=r"needs one mask.*img_3.png"):
        Job("c.yaml")


def test_masks_in_arrays_are_detected():
    np.savez("d.npz", data=sample_normal(9, 2, 16, 16), label=(sample_normal(9, 16, 16) > 0) * 2)
    write_initial_config(Path("c.yaml"), Path("d.npz"))
    job = Job("c.yaml")
    assert job.graph.output_shape[1:] == (3, 16, 16)
    assert job.task.name == "segmentation"
