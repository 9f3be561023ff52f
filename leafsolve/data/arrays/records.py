"""Reads Caffe's data sources without conversion: LMDB databases, HDF5 files or lists of them, and image lists."""

import io
import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import MAX_IN_MEMORY_BYTES, Array, Dataset, allocate_array, create_dataset
from leafsolve.base.errors import InputError, require_extra
from leafsolve.base.terminal import track_progress
from leafsolve.data.images.directories import IMAGE_SUFFIXES

COPY_CHUNK_VALUES = 2**22
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
LIST_SUFFIXES = ("", ".txt", ".lst", ".list")


def _read_first_entry(path: Path) -> str:
    """Return the first non-blank line in lower case, or "" if `path` cannot be a list file."""
    if not (path.is_file() and path.suffix.lower() in LIST_SUFFIXES):
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return next((line.strip().lower() for line in file if line.strip()), "")


def is_lmdb(path: Path) -> bool:
    """Return whether `path` is the directory of an LMDB database."""
    return (path / "data.mdb").is_file()


def is_hdf5(path: Path) -> bool:
    """Return whether `path` is an HDF5 file, or a list of HDF5 files."""
    return path.suffix.lower() in HDF5_SUFFIXES or _read_first_entry(path).endswith(HDF5_SUFFIXES)


def is_image_list(path: Path) -> bool:
    """Return whether the first line of `path` is an image file name followed by a class index."""
    entry = _read_first_entry(path)
    if not entry or re.search("[,;|]", entry):
        return False
    return Path(entry.rsplit(maxsplit=1)[0]).suffix in IMAGE_SUFFIXES and entry[-1].isdecimal()


def resolve_caffe_path(name: str, referring_file: Path) -> Path:
    """Resolve the path `name`, which `referring_file` contains.

    Caffe resolves paths against the working directory. The fallbacks are the ancestor directories of `referring_file`,
    and then a sibling of it with the same base name.
    """
    directories = [Path(), *referring_file.absolute().parents]
    candidates = [*(directory / name for directory in directories), referring_file.parent / Path(name).name]
    return next((path for path in candidates if path.exists()), Path(name))


def _read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_hdf5(path: Path) -> Dataset:
    """Return the top-level datasets of the HDF5 file `path`, or those of the files that it lists, concatenated."""
    with require_extra("caffe"):
        import h5py

    if path.suffix.lower() in HDF5_SUFFIXES:
        file_paths = [path]
    else:
        file_paths = [resolve_caffe_path(line, path) for _, line in _read_numbered_lines(path)]
    with ExitStack() as open_files:
        parts = []
        for file_path in file_paths:
            try:
                file = open_files.enter_context(h5py.File(file_path, "r"))
            except OSError as error:
                raise InputError(f"{file_path}: is missing, truncated or not an HDF5 file ({error})") from error
            parts.append({key: item for key, item in file.items() if isinstance(item, h5py.Dataset) and item.ndim})
        try:
            arrays = {key: _concatenate_datasets([part[key] for part in parts]) for key in parts[0]}
        except (KeyError, OSError) as error:
            raise InputError(f"{path}: its files are corrupt, or differ in their datasets ({error})") from error
    return create_dataset(arrays, str(path))


def _concatenate_datasets(datasets: Sequence[Any]) -> Array:
    """Concatenate HDF5 datasets. A large result is memory-mapped: in place if contiguous, else as a temporary copy."""
    first = datasets[0]
    dtype = np.result_type(*(dataset.dtype for dataset in datasets))
    if any(dataset.shape[1:] != first.shape[1:] for dataset in datasets):
        raise KeyError(first.name)
    if dtype.kind == "O":
        return np.concatenate([dataset[()] for dataset in datasets])
    if len(datasets) == 1 and first.nbytes > MAX_IN_MEMORY_BYTES and (file_offset := first.id.get_offset()):
        return np.memmap(first.file.filename, first.dtype, "r", file_offset, first.shape)
    result = allocate_array((sum(map(len, datasets)), *first.shape[1:]), dtype)
    offset = 0
    for dataset in datasets:
        chunk_length = max(COPY_CHUNK_VALUES // max(math.prod(dataset.shape[1:]), 1), (dataset.chunks or [1])[0])
        for start in range(0, len(dataset), chunk_length):
            stop = min(start + chunk_length, len(dataset))
            result[offset + start : offset + stop] = dataset[start:stop]
        offset += len(dataset)
    return result


def read_image_list(path: Path, root: str) -> tuple[list[Path], Array]:
    """Return the files and labels of the list `path`. A line is a file name relative to `root`, and a class index."""
    file_names, labels = [], []
    for line_number, line in _read_numbered_lines(path):
        *name, label = line.rsplit(maxsplit=1)
        if not name or not label.removeprefix("-").isdecimal():
            raise InputError(f"{path}:{line_number}: expected a file name and a class index, got '{line}'")
        file_names.append(str(Path(root, name[0])))
        labels.append(int(label))
    # The base directory that resolves the first file is used for all files.
    first_path = str(resolve_caffe_path(file_names[0], path))
    if first_path.endswith(file_names[0]):
        base_directory = Path(first_path.removesuffix(file_names[0]))
        return [base_directory / name for name in file_names], np.array(labels)
    return [resolve_caffe_path(name, path) for name in file_names], np.array(labels)


@cache
def _open_environment(path: Path, modification_time: int) -> Any:
    """Open an LMDB environment. It is cached because a process may open each database only once."""
    with require_extra("caffe"):
        import lmdb

    try:
        environment = lmdb.open(str(path), readonly=True, lock=False)
    except lmdb.Error as error:
        raise InputError(f"{path}: is not an LMDB database ({error})") from error
    expected_bytes = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if (path / "data.mdb").stat().st_size < expected_bytes:
        raise InputError(f"{path}: is truncated")
    return environment


class LmdbArray:
    """The Datum records of an LMDB database as an array whose samples are parsed on access."""

    def __init__(self, path: Path) -> None:
        from leafsolve.data.arrays.caffe_schema import parse_message

        self.path = path
        self._parse_message = parse_message
        self._environment = _open_environment(path.resolve(), (path / "data.mdb").stat().st_mtime_ns)
        record_count = self._environment.stat()["entries"]
        if not record_count:
            raise InputError(f"{path}: contains no records")
        self._keys: list[bytes] = []
        labels: list[int] = []
        with self._environment.begin() as transaction:
            for key, value in track_progress(transaction.cursor(), "Reading records", record_count):
                self._keys.append(key)
                labels.append(parse_message("Datum", value, f"{path}: record {len(labels)}").label)
            first_sample = self._read_sample(transaction, 0)
        self.labels = np.array(labels)
        self.shape = (record_count, *first_sample.shape)
        self.dtype = first_sample.dtype

    def _read_sample(self, transaction: Any, index: int) -> Array:
        datum = self._parse_message("Datum", transaction.get(self._keys[index]), self.path)
        if datum.encoded:
            from leafsolve.data.images.decoding import decode_bgr

            return decode_bgr(io.BytesIO(datum.data), f"{self.path}: record {index}")
        values = np.frombuffer(datum.data, np.uint8) if datum.data else np.array(datum.floats, np.float32)
        shape = (datum.channels, datum.height, datum.width)
        if values.size != math.prod(shape) or not values.size:
            raise InputError(f"{self.path}: record {index} has {values.size} values for the shape {shape}")
        return values.reshape(shape)

    def __getitem__(self, indices: Sequence[int] | Array | slice) -> Array:
        indices = range(self.shape[0])[indices] if isinstance(indices, slice) else indices
        batch = np.empty((len(indices), *self.shape[1:]), self.dtype)
        with self._environment.begin() as transaction:
            for position, index in enumerate(indices):
                sample = self._read_sample(transaction, index)
                if sample.shape != self.shape[1:]:
                    raise InputError(
                        f"{self.path}: record {index} has shape {sample.shape}, but the first has {self.shape[1:]}"
                    )
                batch[position] = sample
        return batch


def read_lmdb(path: Path) -> Dataset:
    """Return the samples and labels of the LMDB database `path`. A small database is loaded into memory."""
    samples = LmdbArray(path)
    fits_in_memory = math.prod(samples.shape) * samples.dtype.itemsize <= MAX_IN_MEMORY_BYTES
    return Dataset({"data": samples[:] if fits_in_memory else samples, "label": samples.labels}, str(path))
