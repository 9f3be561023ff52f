"""Resized crops, colour jitter and mixup."""

import colorsys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import leafsolve
from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.augmentation import AugmentOptions
from leafsolve.data.augmenter import Augmenter
from leafsolve.data.images.colour_jitter import jitter_colours
from leafsolve.data.images.resized_crops import draw_boxes, resize_crops
from leafsolve.data.stream import SampleStream
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.training.job import Job
from tests.helpers import MLP, assert_same_bits, make_config, make_samples

PIXELS = np.random.default_rng(0).integers(256, size=(46, 3, 6, 7), dtype=np.uint8)
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
ALL_OPTIONS = {"resized_crop": True, "flip": True, "mixup": 0.4, **JITTER}


def create_stream(arrays, options, inputs=None, class_count=None, shuffle=True):
    data = Dataset(arrays)
    return SampleStream(data, 0, shuffle, Augmenter(AugmentOptions(**options), data, inputs, class_count))


def adjust_reference(image, index, change):
    grey = np.tensordot([0.2989, 0.587, 0.114], image, 1)
    if index < 3:
        return np.clip((1 + change) * image - change * (0, grey.mean(), grey)[index], 0, 1)
    hue, saturation, value = np.vectorize(colorsys.rgb_to_hsv, [float] * 3)(*image)
    return np.array(np.vectorize(colorsys.hsv_to_rgb, [float] * 3)((hue + change) % 1, saturation, value))


def test_colour_jitter_matches_its_definition_in_any_order():
    rng = np.random.default_rng(1)
    changes, orders = rng.uniform(-0.5, 0.5, (46, 4)), rng.random((46, 4)).argsort(axis=1)
    expected = PIXELS / 255
    for sample, order in enumerate(orders):
        for index in order:
            expected[sample] = adjust_reference(expected[sample], index, changes[sample, index])
    np.testing.assert_allclose(jitter_colours(PIXELS / 255, changes, orders, 1), expected, atol=1e-5)
    np.testing.assert_allclose(jitter_colours(PIXELS, changes, orders, 255), 255 * expected, atol=0.501)


def test_grey_images_have_no_hue_or_saturation():
    stream = create_stream({"data": PIXELS[:, :1]}, {"hue": 0.5, "saturation": 1}, shuffle=False)
    assert np.array_equal(stream.read_samples(0, 46)["data"], PIXELS[:, :1])


def test_channel_order_and_layout_do_not_change_the_augmentation():
    options = {"resized_crop": True, "flip": True, **JITTER}
    expected = create_stream({"data": PIXELS}, options).read_samples(0, 9)["data"]
    inputs = ArrayInput(image=ImageDecoding(shape=[3, 6, 7], bgr=True, channels_last=True))
    actual = create_stream({"data": PIXELS[:, ::-1].transpose(0, 2, 3, 1)}, options, inputs).read_samples(0, 9)["data"]
    assert np.array_equal(actual.transpose(0, 3, 1, 2)[:, ::-1], expected)


def test_boxes_have_the_requested_area_and_aspect_ratio():
    top, left, height, width = draw_boxes(np.random.default_rng(0), 999, (200, 300), (20, 30), (0.2, 0.6)).T
    assert min(top.min(), left.min()) >= 0 and (top + height).max() <= 200 and (left + width).max() <= 300
    areas, aspects = height * width / 60000, width / height / 1.5
    np.testing.assert_allclose([areas.min(), areas.max(), aspects.min(), aspects.max()], [0.2, 0.6, 0.75, 4 / 3], 0.03)


@pytest.mark.parametrize("size", [(9, 11), (3, 2)])
@pytest.mark.parametrize("mode", ["bilinear", "nearest-exact"])
def test_resized_crops_match_pytorch(size, mode):
    images, interpolates = PIXELS[:1].astype(np.float32), mode == "bilinear"
    expected = torch.nn.functional.interpolate(
        torch.tensor(images[..., 1:6, 2:5]), size, mode=mode, antialias=interpolates
    )
    np.testing.assert_allclose(resize_crops(images, np.array([[1, 2, 5, 3]]), size, interpolates), expected, atol=1e-3)


def test_masks_get_the_same_crop_without_new_values():
    masks = np.tile(np.kron([[0, 9], [4, 7]], np.ones((8, 8), int)), (30, 1, 1))
    batch = create_stream({"data": masks[:, None] / 1, "label": masks}, {"resized_crop": 0.2, "flip": True})
    batch = batch.read_samples(0, 30)
    is_flat = np.isin(batch["data"][:, 0], [0, 9, 4, 7])
    assert set(np.unique(batch["label"])) == {0, 9, 4, 7}
    assert np.mean(batch["label"][is_flat] == batch["data"][:, 0][is_flat]) > 0.999


def test_samples_depend_only_on_their_stream_position():
    arrays = {"data": PIXELS, "label": np.arange(46) % 3}
    expected = create_stream(arrays, ALL_OPTIONS, class_count=3).read_samples(0, 120)
    selection = np.array([2, 3, 5, 19, 59])
    actual = create_stream(arrays, ALL_OPTIONS, class_count=3).read_samples(40, 60, selection)
    assert_same_bits(actual, {name: array[40 + selection] for name, array in expected.items()})


@pytest.mark.parametrize("class_count", [5, None])
def test_mixup_mixes_images_targets_and_weights_alike(class_count):
    values, weights = np.arange(5), np.array([1, 0, 2, 3, 1.0])
    arrays = {"data": np.broadcast_to(values[:, None, None, None], (5, 1, 2, 2)), "label": values}
    stream = create_stream(arrays | {SAMPLE_WEIGHT_NAME: weights}, {"mixup": 1}, class_count=class_count)
    batch = stream.read_samples(0, 2000)
    means = batch["label"] @ values if class_count else batch["label"]
    np.testing.assert_allclose(means, batch["data"][:, 0, 0, 0], atol=1e-5)
    assert np.mean(means % 1 > 0) > 0.4
    expected_mean = np.average(values, weights=weights)
    assert np.average(means, weights=batch[SAMPLE_WEIGHT_NAME]) == pytest.approx(expected_mean, 0.03)


@pytest.mark.thorough
def test_run_with_every_augmentation_resumes_exactly():
    def train_weights(out, max_iter, resume=False):
        data = {"train": make_samples() | {"data": PIXELS}, "augment": ALL_OPTIONS}
        leafsolve.train(make_config(data=data, net=MLP, train={"max_iter": max_iter}), out, resume=resume)
        return load_file(f"{out}/model.safetensors")

    partial_weights = train_weights("resumed", 5)
    expected = train_weights("whole", 12)
    assert not any(np.array_equal(partial_weights[name], expected[name]) for name in expected)
    assert_same_bits(train_weights("resumed", 12, resume=True), expected)


@pytest.mark.parametrize(
    ("arrays", "augment", "message"),
    [
        ({"label": PIXELS[:, 0] % 2}, {"mixup": 0.2}, "mixup does not apply to masks"),
        ({"data": PIXELS - 99.0}, {"hue": 0.1}, "floats from 0 to 1"),
        ({"data": PIXELS[:, :2]}, {"hue": 0.1}, "1 or 3 channels"),
        ({}, {"resized_crop": [0.9, 0.1]}, "min <= max"),
        ({}, {"resized_crop": True, "pad": 1}, "pad does not apply"),
    ],
)
def test_inapplicable_augmentation_is_rejected(arrays, augment, message):
    net = [{"type": "Convolution", "num_output": 2, "kernel_size": 1}, MLP[-1]]
    data = {"train": make_samples() | {"data": PIXELS} | arrays, "augment": augment}
    with pytest.raises(InputError, match=message):
        Job(make_config(data=data, net=net))
