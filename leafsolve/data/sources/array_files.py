"""Sources of arrays on disk: NumPy files, HDF5 files and LMDB databases."""

from abc import abstractmethod
from pathlib import Path

from leafsolve.base.arrays import Dataset
from leafsolve.base.memoization import memoize
from leafsolve.data.arrays.numpy_files import read_numpy_arrays
from leafsolve.data.arrays.records import is_hdf5, is_lmdb, read_hdf5, read_lmdb
from leafsolve.data.sources.arrays import ArraySource
from leafsolve.data.sources.base import FileSource


class ArrayFileSource(ArraySource, FileSource):
    """Arrays in a file, which a sweep reads once."""

    def read_arrays(self) -> Dataset:
        return memoize("arrays", self.name, self._read_file)

    @abstractmethod
    def _read_file(self) -> Dataset: ...


class NumpyFileSource(ArrayFileSource):
    """An `.npz` file, an `.npy` file, or a directory of `.npy` files."""

    @staticmethod
    def matches(value: Path) -> bool:
        return value.suffix.lower() in (".npz", ".npy") or (value.is_dir() and any(value.glob("*.[nN][pP][yY]")))

    def _read_file(self) -> Dataset:
        return read_numpy_arrays(self.path)


class Hdf5Source(ArrayFileSource):
    """An HDF5 file, or a list of them."""

    is_rgb = False

    @staticmethod
    def matches(value: Path) -> bool:
        return is_hdf5(value)

    def _read_file(self) -> Dataset:
        return read_hdf5(self.path)


class LmdbSource(ArrayFileSource):
    """An LMDB database of Caffe's Datum records."""

    is_rgb = False

    @staticmethod
    def matches(value: Path) -> bool:
        return is_lmdb(value)

    def _read_file(self) -> Dataset:
        return read_lmdb(self.path)
