"""The source of a Python object with `__len__` and `__getitem__`, such as a PyTorch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from leafsolve.base.arrays import Dataset
from leafsolve.data.array_fitting import (
    BYTE_SCALE,
    TrainingSamples,
    decode_training_images,
    describe_arrays,
    fit_image_decoding,
)
from leafsolve.data.arrays.lazy import create_unlabelled_dataset, scan_dataset
from leafsolve.data.arrays.samples import DEFAULT_NAMES, Sample, SampleReader, is_array_or_image, is_image
from leafsolve.data.options import ARRAY_OPTIONS, IMAGE_OPTIONS, DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sources.arrays import ARRAY_PROTOCOLS, InMemoryArraySource
from leafsolve.data.sources.base import Source
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform

BULK_PROTOCOLS = (*ARRAY_PROTOCOLS, "__dataframe__", "__arrow_c_stream__")  # of objects that are read as a whole
PROBE_SAMPLE_COUNT = 32  # the samples from which the image size, channels and pixel range are inferred


class IndexedSource(Source):
    """Samples that are read by index for each batch."""

    description = "an indexable dataset"
    accepted_options = (*ARRAY_OPTIONS, *IMAGE_OPTIONS)

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.name = type(value).__name__

    @staticmethod
    def matches(value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and _is_structured_sample(value[0])
        if isinstance(value, Mapping | tuple) or any(hasattr(type(value), name) for name in BULK_PROTOCOLS):
            return False
        return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, Table)

    def read_samples(self, inputs: ArrayInput, targets: TargetTransform, labelled: bool) -> Dataset:
        reader = SampleReader(self.value, self.name)
        if inputs.image and (images := _probe_images(reader)):
            reader.infer_fields(inputs.image.create_converter(images))
        else:
            reader.infer_fields(None)
        dataset = scan_dataset(reader) if labelled else create_unlabelled_dataset(reader)
        inputs.scaling.warn_if_prescaled(dataset)
        return dataset

    def has_images(self) -> bool:
        return _has_input_images(SampleReader(self.value, self.name))

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        reader = SampleReader(self.value, self.name)
        images = _probe_images(reader)
        if not images:
            options.reject_other_options("samples without Pillow images", ARRAY_OPTIONS)
            reader.infer_fields(None)
            return describe_arrays(scan_dataset(reader))
        decoding = fit_image_decoding(options, images, previous, keep_common_size=True)
        if has_masks:
            decoding.resize = None  # a mask covers the whole image, so the image must not be cropped
        decode_training_images(decoding, self.name, images, None, fitting=not previous)  # sets the pixel range
        reader.infer_fields(decoding.create_converter(images))
        return TrainingSamples(scan_dataset(reader), BYTE_SCALE, decoding)

    def read_table(self, request: TableRequest) -> Table:
        """Read all samples into memory as rows."""
        reader = SampleReader(self.value, self.name)
        rows = reader.read_raw_samples(range(reader.sample_count))
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        if tuple(names) == DEFAULT_NAMES:
            return InMemoryArraySource(tuple(columns.values())).read_table(request)
        return InMemoryArraySource(columns["data"] if list(names) == ["data"] else columns).read_table(request)


def _is_structured_sample(item: Any) -> bool:
    """Return whether the list `item` is a sample with several values, rather than a row of a table or an array."""
    if isinstance(item, Mapping):
        return any(map(is_array_or_image, item.values()))
    if not (isinstance(item, tuple) and len(item) == 2):
        return False
    return is_array_or_image(item[0]) or (isinstance(item[0], list | tuple) and np.isscalar(item[1]))


def _list_input_images(sample: Sample) -> list[Any]:
    return [value for name, value in sample.items() if name != "label" and is_image(value)]


def _has_input_images(reader: SampleReader) -> bool:
    return bool(_list_input_images(reader.read_raw_samples([0])[0]))


def _probe_images(reader: SampleReader) -> list[Any]:
    """Return the Pillow images of evenly spaced samples, or [] if sample 0 has none."""
    if not _has_input_images(reader):
        return []
    indices = np.linspace(0, reader.sample_count - 1, min(reader.sample_count, PROBE_SAMPLE_COUNT), dtype=int)
    return [image for sample in reader.read_raw_samples(indices.tolist()) for image in _list_input_images(sample)]
