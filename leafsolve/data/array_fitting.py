"""Fits the transforms of training arrays and images."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array, Dataset, is_distribution
from leafsolve.base.errors import OptionError
from leafsolve.data.arrays.numpy_files import read_numpy_arrays
from leafsolve.data.augmentation import AugmentOptions
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.sample_weights import add_array_weights
from leafsolve.data.splits.keys import ArrayKeys
from leafsolve.data.splits.splitter import split_samples
from leafsolve.data.tables.columns import Column
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import CenterCrop, InputScaling
from leafsolve.data.transforms.targets import ClassTargets, RawTargets, TargetPolicy

BYTE_SCALE = 1 / 255
MAX_EXAMINED_IMAGES = 200  # for the range of their pixels


class TrainingSamples(NamedTuple):
    """The unscaled training arrays of a source, and the preprocessing that the source implies."""

    dataset: Dataset
    default_scale: float
    image: ImageDecoding | None = None  # how image files become samples like these
    targets: TargetTransform | None = None
    test: Dataset | None = None  # the default validation set


def describe_arrays(dataset: Dataset, is_rgb: bool = True) -> TrainingSamples:
    """Return `dataset` with the defaults for 8-bit images, if it has any. Unless `is_rgb`, colour order is unknown."""
    inputs = dataset.arrays.get("data", next(iter(dataset.arrays.values())))
    if inputs.dtype != np.uint8 or len(inputs.shape) <= 2:
        return TrainingSamples(dataset, 1.0)
    takes_image_files = len(inputs.shape) == 4 and inputs.shape[1] in ((1, 3) if is_rgb else (1,))
    return TrainingSamples(
        dataset, BYTE_SCALE, ImageDecoding(shape=list(inputs.shape[1:])) if takes_image_files else None
    )


def fit_image_decoding(
    options: DataOptions, files: list[Any], previous: Preprocessing | None, keep_common_size: bool = False
) -> ImageDecoding:
    """Return the decoding of the training images.

    Args:
        options: The `data` section of the config.
        files: The paths or Pillow images.
        previous: The preprocessing of the initial weights, whose channels, resizing and pixel range are kept.
        keep_common_size: Whether a size that all images share is kept however large it is.
    """
    from leafsolve.data.images.decoding import infer_image_shape

    channels: str | None = options.channels
    size = options.image_size
    decoding = ImageDecoding(shape=[], class_depth=options.class_depth, pixel_range=options.pixel_range)
    previous_inputs = previous.array_input if previous else None
    if previous_inputs and (inherited := previous_inputs.image):
        inherited_channels = "grey" if inherited.shape[0] == 1 else "bgr" if inherited.bgr else "rgb"
        channels = inherited_channels if previous_inputs.scaling.arrays else channels or inherited_channels
        size = size or tuple(inherited.shape[1:])
        if inherited.resize:
            decoding.resize = inherited.resize.rescale(max(inherited.shape[1:]), int(np.max(size)))
        decoding.channels_last = inherited.channels_last
        decoding.pixel_range = inherited.pixel_range or options.pixel_range
    decoding.shape = infer_image_shape(files, channels, size, keep_common_size)
    decoding.bgr = channels == "bgr"
    return decoding


def decode_training_images(
    decoding: ImageDecoding, source_name: str, files: list[Any], labels: Any, fitting: bool
) -> Dataset:
    """Call `decoding.decode`. If `fitting` and an image is high-depth, first infer `decoding.pixel_range`."""
    from leafsolve.data.images.decoding import MissingPixelRangeError, infer_pixel_range

    try:
        return decoding.decode(source_name, files, labels, fitting)
    except MissingPixelRangeError:
        decoding.pixel_range = infer_pixel_range(files)
        return decoding.decode(source_name, files, labels)


def fit_array_data(
    samples: TrainingSamples, options: DataOptions, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing
) -> TrainingData:
    """Fit the transforms of `samples`, and split them. The other arguments are those of `Source.load_training_data`."""
    inputs = fit_array_inputs(samples, options, inherited.inputs.array_input if inherited.inputs else None)
    labels = samples.dataset.arrays.get("label")
    targets = task.fit_array_targets(options, labels, fit_class_names(samples, inherited.outputs), inherited.outputs)
    weight = Column(name=options.sample_weight) if options.sample_weight else None
    targets = targets.model_copy(update={"sample_weight": weight})

    dataset = targets.apply(inputs.apply(samples.dataset))
    if weight:
        dataset = add_array_weights(dataset, weight.name)
    strata = _read_strata(dataset, task) if labels is not None and task.has_discrete_targets else None
    split = split_samples(ArrayKeys(samples.dataset, options), strata, options, seed, inherited.records)
    if samples.test and options.val is None and not options.folds:
        val = targets.apply(inputs.apply(samples.test))
    else:
        val = replace(dataset, indices=split.val)
    train = replace(dataset, indices=split.train)
    return TrainingData(train, val or None, Preprocessing(inputs=inputs, targets=targets, records=[split.record]))


def _read_strata(dataset: Dataset, task: TargetPolicy) -> Array | None:
    """Return the class of each sample, or its most probable one. Return None for other labels, such as masks."""
    labels = dataset.arrays["label"]
    if math.prod(labels.shape) == len(dataset):
        return np.ravel(labels[:])
    takes_classes = task.choose_target_type(lambda: "number") == "category"  # unlike a multilabel task
    if takes_classes and labels.shape[:-1] == (len(dataset),) and is_distribution(values := labels[:]).all():
        return np.asarray(values.argmax(axis=1))
    return None


def fit_array_inputs(samples: TrainingSamples, options: DataOptions, previous: ArrayInput | None = None) -> ArrayInput:
    """Return the input transform that `options` describe. The scaling of `previous`, if it has one, is kept."""
    scaling = parse_scaling(options, samples.default_scale)
    if previous and previous.scaling.arrays:
        scaling = previous.scaling.model_copy(update={"arrays": []})
        scaling.warn_if_prescaled(samples.dataset)
    crop = _fit_crop(options.augment, samples) if options.augment else None
    if options.augment and any(options.augment.colour_limits):
        _validate_colour_jitter(samples)
    return ArrayInput(image=samples.image, scaling=scaling, crop=crop)


def fit_class_names(samples: TrainingSamples, previous: Preprocessing | None = None) -> TargetTransform:
    """Return the target transform that the source implies. Text labels keep the classes of `previous`."""
    labels = samples.dataset.arrays.get("label")
    if labels is None or labels.dtype.kind not in "US":
        return samples.targets or RawTargets()
    previous_classes = previous.classes if previous else None
    return ClassTargets(names=previous_classes or np.unique(np.asarray(labels).astype(str)).tolist())


def parse_scaling(options: DataOptions, default_scale: float) -> InputScaling:
    """Return the scaling that `options` describe."""
    mean = _read_mean(Path(options.mean)) if isinstance(options.mean, str) else np.array(options.mean or [0.0])
    return InputScaling(
        mean=mean.ravel().tolist(),
        mean_shape=list(mean.shape) if mean.ndim > 1 else None,
        scale=default_scale if options.scale is None else options.scale,
        std=options.std or [1.0],
    )


def _read_mean(path: Path) -> Array:
    if not path.is_file():
        raise OptionError(f"mean should be numbers, or a .npy or .binaryproto file, but {path} does not exist", "mean")
    if path.suffix.lower() == ".npy":
        return np.asarray(read_numpy_arrays(path).arrays["data"], float)
    from leafsolve.data.arrays.caffe_schema import read_mean

    return read_mean(path)


def _validate_colour_jitter(samples: TrainingSamples) -> None:
    pixels = samples.dataset.arrays["data"]
    if samples.image:
        return
    if pixels.shape[1] not in (1, 3):
        raise OptionError(f"colour jitter needs 1 or 3 channels, but 'data' has {pixels.shape[1]}", "augment")
    examples = pixels[:: pixels.shape[0] // MAX_EXAMINED_IMAGES + 1]
    if pixels.dtype != np.uint8 and not (pixels.dtype.kind == "f" and 0 <= examples.min() <= examples.max() <= 1):
        raise OptionError(
            f"colour jitter needs uint8 pixels or floats from 0 to 1, but 'data' is {pixels.dtype} from "
            f"{examples.min():g} to {examples.max():g}: save it unscaled, and set data.mean and data.std",
            "augment",
        )


def _fit_crop(augment: AugmentOptions, samples: TrainingSamples) -> CenterCrop | None:
    dataset = samples.dataset
    if "data" not in dataset.arrays or len(dataset.arrays["data"].shape) != 4:
        raise OptionError("augment needs 'data' of shape (N, C, H, W)", "augment")
    size = list(dataset.arrays["data"].shape[2:])
    if augment.pad > 4 * max(size):
        raise OptionError(
            f"pad should not exceed four times the image size {size}, got {augment.pad}", "augment", "pad"
        )
    if not augment.crop:
        return None
    if samples.image and samples.image.channels_last:
        raise OptionError("crop does not apply to a channels-last model: use pad or resized_crop", "augment", "crop")
    crop = CenterCrop(size=np.broadcast_to(augment.crop, 2).tolist(), source_size=size)
    if np.greater(crop.size, size).any():
        raise OptionError(f"crop should not exceed the image size {size}, got {crop.size}", "augment", "crop")
    return crop
