"""Images reach a model as its image processor prepares them with Pillow."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from leafsolve import InputError
from leafsolve.data.images import resizing
from leafsolve.data.images.resizing import ResizeOptions
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.vision.processors import PROCESSORS, read_image_processor
from tests.helpers import record_calls
from tests.interop.hub.checkpoints import PHOTO

SETTINGS = {
    "size": [None, 20, 400, [18, 23], {"height": 23, "width": 18}, {"shortest_edge": 21}, {"longest_edge": 30}],
    "crop_size": [None, 15, 33, {"height": 9, "width": 26}],
    "crop_pct": [None, 0.8, 1.2],
    "default_to_square": [None, None, True, False],
    "do_center_crop": [None, True, False],
    "do_resize": [None, True, True, True, False],
    "resample": [None, *range(6)],
    "do_rescale": [None, False],
    "rescale_factor": [None, 0.01],
    "do_normalize": [None, True, False],
    "image_mean": [None, 0.2, [0.1, 0.2, 0.3]],
    "image_std": [None, 2, [0.4, 0.5, 0.6]],
}


def read_inputs(**settings):
    """Return the input transform for an image processor's `settings`."""
    Path("config.json").write_text("{}")
    Path("preprocessor_config.json").write_text(json.dumps(settings))
    repository = Repository(".")
    transform = read_image_processor(repository, "ViT").transform
    repository.reject_unread_settings()
    repository.rejections.raise_if_any()
    return transform


def assert_matches_transformers(transform, class_name, image, message=""):
    pixels = transform.image.create_converter([image])(image, "image")[None]
    mean, factor = transform.scaling.get_coefficients(pixels.shape)
    expected = getattr(transformers, f"{class_name}ImageProcessorPil").from_pretrained(".")(image).pixel_values
    np.testing.assert_allclose((pixels - mean) * factor, expected, rtol=1e-5, atol=1e-4, err_msg=message)


@pytest.mark.parametrize("class_name", PROCESSORS)
def test_defaults_are_those_of_the_class(class_name):
    assert_matches_transformers(read_inputs(feature_extractor_type=f"{class_name}FeatureExtractor"), class_name, PHOTO)


@pytest.mark.parametrize("class_name", PROCESSORS)
def test_random_settings_are_applied_or_rejected(class_name):
    generator = np.random.default_rng(0)
    applied_count = 0
    for _ in range(40):
        settings = {key: values[generator.integers(len(values))] for key, values in SETTINGS.items()}
        settings = {key: value for key, value in settings.items() if value is not None}
        try:
            transform = read_inputs(image_processor_type=f"{class_name}ImageProcessor", **settings)
        except InputError:
            continue
        image = PHOTO.resize(generator.integers(3, 70, 2).tolist())
        assert_matches_transformers(transform, class_name, image, str(settings))
        applied_count += 1
    assert applied_count >= 8


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK"])
def test_image_modes_are_converted_as_in_transformers(mode):
    image = PHOTO.convert(mode)
    if "A" in mode:
        image.putalpha(PHOTO.getchannel(0))
    assert_matches_transformers(read_inputs(image_processor_type="BitImageProcessor"), "Bit", image)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("image_processor_type", "DetrImageProcessor"),
        ("size", {"shortest_edge": 20, "longest_edge": 30}),
        ("size", {"shortest_edge": 20}),
        ("do_pad", True),
        ("do_flip_channel_order", True),
        ("image_mean", [0.5, 0.5]),
        ("image_std", 0),
        ("resample", 9),
    ],
)
def test_unsupported_setting_is_rejected_by_name(key, value):
    with pytest.raises(InputError, match=f"preprocessor_config.json:{key}"):
        read_inputs(**{key: value})


def test_strip_is_resized_only_within_the_crop(monkeypatch):
    options, strip = ResizeOptions(filter="bicubic", shorter=20), PHOTO.resize((301, 7))
    expected = np.asarray(options.resize_image(strip, 16, 16), int)
    monkeypatch.setattr(resizing, "MAX_RESIZED_PIXELS", 1000)
    calls = record_calls(monkeypatch, Image.Image, "resize")
    assert np.abs(np.asarray(options.resize_image(strip, 16, 16)) - expected).max() <= 1
    assert [call[1] for call in calls] == [(16, 16)]
