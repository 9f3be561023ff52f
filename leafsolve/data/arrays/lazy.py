"""A dataset whose samples are read from a `SampleReader` for each batch."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from leafsolve.base.arrays import SAMPLE_WEIGHT_NAME, Array, Dataset, IndexableArray
from leafsolve.base.errors import InputError
from leafsolve.base.ranks import get_process_group
from leafsolve.base.terminal import format_list, track_progress, warn
from leafsolve.data.arrays.samples import DEFAULT_NAMES, Sample, SampleReader

MAX_CACHED_LABEL_VALUES = 64  # per sample
SCAN_CHUNK_SIZE = 256
REREAD_COUNT = 32  # the number of samples that are read twice, to detect randomness that cannot be seeded


@dataclass(frozen=True, eq=False)
class LazyArray:
    """The field `name` of the samples of `reader`, each read with its default seed."""

    reader: SampleReader
    name: str
    hashes: Array | None = None  # of each sample, if the dataset was scanned
    cached_values: Array | None = None  # of all samples, for a small label

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reader.sample_count, *self.reader.fields[self.name].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.fields[self.name].dtype if self.cached_values is None else self.cached_values.dtype

    def __getitem__(self, indices: Array | slice) -> Array:
        if self.cached_values is not None:
            return self.cached_values[indices]
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(self.reader.sample_count))
        return self.reader.read_arrays([self.name], indices)[self.name]


@dataclass(frozen=True, eq=False)
class LazyDataset(Dataset):
    """A dataset of `LazyArray`s. Only sample weights, and labels given as class names, are ordinary arrays."""

    class_names: Array | None = None  # of each sample, as scanned

    is_lazy: ClassVar[bool] = True

    def _get_lazy_arrays(self) -> dict[str, LazyArray]:
        return {name: array for name, array in self.arrays.items() if isinstance(array, LazyArray)}

    def read_arrays(self, indices: Array, sample_seeds: Array | None) -> dict[str, Array]:
        """Read all fields of a sample with one call, so that a random transform keeps input and label aligned."""
        lazy_arrays = self._get_lazy_arrays()
        if sample_seeds is None and all(array.cached_values is not None for array in lazy_arrays.values()):
            return super().read_arrays(indices, sample_seeds)
        reader = next(iter(lazy_arrays.values())).reader
        batch = reader.read_arrays([name for name in self.arrays if name != SAMPLE_WEIGHT_NAME], indices, sample_seeds)
        if SAMPLE_WEIGHT_NAME in self.arrays:
            batch[SAMPLE_WEIGHT_NAME] = self.arrays[SAMPLE_WEIGHT_NAME][indices]
        if self.class_names is not None and "label" in batch:
            for index, name in zip(indices, batch["label"], strict=True):
                if name != self.class_names[index]:
                    raise InputError(
                        f"{reader.get_location(index)}: 'label' changed from '{self.class_names[index]}' to '{name}': "
                        "return class indices if labels are random"
                    )
            batch["label"] = self.arrays["label"][indices]
        return batch

    def compute_digest(self) -> str:
        """Return the digest of the sample hashes that the scan computed."""
        hashes = {name: array.hashes for name, array in self._get_lazy_arrays().items() if array.hashes is not None}
        arrays = {name: array for name, array in self.arrays.items() if not isinstance(array, LazyArray)}
        return Dataset(arrays | hashes, indices=self.indices).compute_digest()


class _Scan(NamedTuple):
    """The summary of a range of samples."""

    hashes: Array  # (samples, fields)
    labels: Array | None


def _hash_field(reader: SampleReader, sample: Sample, name: str, index: int) -> int:
    try:
        array = reader.convert_field(sample, name, index)
    except InputError:
        if name in DEFAULT_NAMES:
            raise
        return 0  # the net may not use this field; if it does, reading the batch reports the error
    return int.from_bytes(hashlib.sha256(array.tobytes()).digest()[:8], "little")


def _scan_samples(reader: SampleReader, indices: range) -> _Scan:
    label_field = reader.fields.get("label")
    keeps_labels = label_field is not None and math.prod(label_field.shape) <= MAX_CACHED_LABEL_VALUES

    def summarize_sample(sample: Sample, index: int) -> tuple[list[int], Array | None]:
        hashes = [_hash_field(reader, sample, name, index) for name in reader.fields]
        return hashes, reader.convert_field(sample, "label", index) if keeps_labels else None

    hashes, labels = zip(*reader.map_samples(summarize_sample, indices), strict=True)
    return _Scan(np.array(hashes, np.uint64), np.stack(labels) if keeps_labels else None)


def _scan_chunks(reader: SampleReader, starts: range) -> Iterator[_Scan]:
    for start in starts:
        yield _scan_samples(reader, range(start, min(start + SCAN_CHUNK_SIZE, reader.sample_count)))


def create_unlabelled_dataset(reader: SampleReader) -> LazyDataset:
    """Return the numeric fields of `reader` as a dataset, without reading any sample."""
    names = [name for name, field in reader.fields.items() if field.dtype.kind != "U"]
    return LazyDataset({name: LazyArray(reader, name) for name in names}, reader.name)


def scan_dataset(reader: SampleReader) -> LazyDataset:
    """Validate every sample of `reader`, in parallel over MPI ranks, and keep only its hashes and a small label."""
    starts = range(0, reader.sample_count, SCAN_CHUNK_SIZE)
    chunks = get_process_group().distribute_work(partial(_scan_chunks, reader), starts)
    scans = list(track_progress(chunks, "Scanning samples", len(starts)))
    hashes = np.concatenate([scan.hashes for scan in scans])
    label_chunks = [scan.labels for scan in scans if scan.labels is not None]
    labels = np.concatenate(label_chunks) if label_chunks else None

    reread_hashes = _scan_samples(reader, range(min(REREAD_COUNT, reader.sample_count))).hashes
    is_unseeded = (reread_hashes != hashes[: len(reread_hashes)]).any(axis=0)
    if is_unseeded.any():
        names = [f"'{name}'" for name, differs in zip(reader.fields, is_unseeded, strict=True) if differs]
        warn(
            f"{reader.name}: two reads of a sample with the same seed differ in {format_list(names)}, so runs are not "
            "reproducible, and resuming is not exact: draw from the global generators of random, NumPy or PyTorch"
        )
        hashes[:, is_unseeded] = np.arange(reader.sample_count)[:, None]  # identifies these samples by index only

    arrays: dict[str, IndexableArray] = {
        name: LazyArray(reader, name, field_hashes, labels if name == "label" else None)
        for name, field_hashes in zip(reader.fields, hashes.T, strict=True)
    }
    dataset = LazyDataset(arrays, reader.name)
    if labels is not None and labels.dtype.kind == "U":
        return replace(dataset, arrays=arrays | {"label": labels}, class_names=labels)
    return dataset
