"""The tensors of a safetensors file, as read-only views of a memory map."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from safetensors import safe_open

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike

HEADER_LENGTH_BYTES = 8
DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class MappedTensors(Mapping[str, Array]):
    """The tensors of the file `path`, in their stored dtypes. A tensor is resident only while its array is alive.

    Replacing or deleting the file has no effect on it. After a write in place, each lookup raises `InputError`, but an
    earlier array would see the write: so use an array at once, or copy it.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = path
        with safe_open(path, "np"):  # validates the header's offsets and shapes
            self._file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._version = self._get_version()
        self._memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._data_offset = HEADER_LENGTH_BYTES + int.from_bytes(self._memory[:HEADER_LENGTH_BYTES], "little")
        self._entries: dict[str, Any] = json.loads(self._memory[HEADER_LENGTH_BYTES : self._data_offset])
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self._dtypes = {name: _parse_dtype(entry["dtype"]) for name, entry in sorted(self._entries.items())}

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        if self._get_version() != self._version:
            raise InputError(f"{self._path}: was overwritten while it was being read: open it again")
        start = self._data_offset + entry["data_offsets"][0]
        elements = np.frombuffer(self._memory, self._dtypes[name], math.prod(entry["shape"]), start)
        if elements.size and hasattr(mmap, "MADV_DONTNEED"):
            misalignment = start % mmap.PAGESIZE
            page_range = start - misalignment, misalignment + elements.nbytes
            weakref.finalize(elements, self._memory.madvise, mmap.MADV_DONTNEED, *page_range)
        return elements.reshape(entry["shape"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._dtypes)

    def __len__(self) -> int:
        return len(self._dtypes)


def _parse_dtype(name: str) -> np.dtype[Any]:
    if name not in DTYPE_NAMES:
        raise TypeError(f"unsupported dtype {name}")
    if name == "BF16":
        import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
    return np.dtype(DTYPE_NAMES[name])
