"""Weights in their stored dtypes, processed in blocks of rows so that no whole copy is ever resident."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError

BLOCK_ELEMENTS = 2**20
INT8_LIMIT = 127
SCALE_MASK = 0xFFFFFF00  # leaves 16 significant bits: products are exact, and quantizing them again changes nothing
EXPONENT_MASKS = {"bfloat16": 0x7F80, "float16": 0x7C00}  # all of these bits are set in NaN and infinity


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array whose rows are read or computed on each access, by `read_rows(slice)`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_rows: Callable[[slice], Array]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        return self.read_rows(rows)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        result = np.empty(self.shape, dtype or self.dtype)
        copy_row_blocks(self, result)
        return result


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """The int8 `values` times one of the float32 `scales` for each row. NumPy converts it to that product."""

    values: Array | LazyArray
    scales: Array | LazyArray

    dtype = np.dtype(np.int8)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: slice) -> Array:
        values = _copy_float_rows(self.values, rows)
        values *= _align_with_rows(self.scales[rows], self.ndim)
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        result = np.empty(self.shape, dtype or np.float32)
        copy_row_blocks(self, result)
        return result


StoredArray = Array | LazyArray | QuantizedArray


def as_stored_array(value: Any) -> StoredArray:
    """Return an array-like `value` as one of the types of `StoredArray`."""
    return value if isinstance(value, LazyArray | QuantizedArray) else np.asarray(value)


def release_pages(array: Array) -> None:
    """Remove `array` from the resident set, if it views a read-only file map. A later access reads the file again."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if isinstance(owner, mmap.mmap) and array.size and hasattr(mmap, "MADV_DONTNEED"):
        content = np.frombuffer(owner, np.uint8)
        if not content.flags.writeable:  # a copy-on-write map would lose its changes
            start, stop = (address - content.ctypes.data for address in byte_bounds(array))
            start = max(start - 2**21, 0)  # a page fault also maps earlier pages, up to a huge page
            start -= start % mmap.PAGESIZE
            owner.madvise(mmap.MADV_DONTNEED, start, stop - start)


def iterate_row_blocks(array: StoredArray) -> Iterator[tuple[slice, Array]]:
    """Yield consecutive ranges of rows with their values, and release each block's mapped pages afterwards."""
    array = array if array.ndim else np.reshape(array, 1)
    row_count = max(BLOCK_ELEMENTS // max(math.prod(array.shape[1:]), 1), 1)
    for start in range(0, array.shape[0], row_count):
        rows = slice(start, min(start + row_count, array.shape[0]))
        block = array[rows]
        yield rows, block
        release_pages(block)


def iterate_bytes(array: StoredArray) -> Iterator[memoryview]:
    """Yield the row-major bytes of `array`, one block of rows at a time."""
    for _, block in iterate_row_blocks(array):
        if not block.flags.c_contiguous:
            source, block = block, np.empty(block.shape, block.dtype)
            copy_elements(source, block)
        yield block.reshape(-1).view(np.uint8).data


def copy_row_blocks(source: StoredArray, destination: Array) -> None:
    """Copy `source` to `destination`, which has its shape and any dtype and layout."""
    for rows, block in iterate_row_blocks(source):
        copy_elements(block, destination[rows])


def copy_elements(source: Array, destination: Array) -> None:
    """Copy between arrays of one shape. A transposition is done in strips of 64 rows that stay in cache."""
    if source.dtype == destination.dtype and source.dtype.name in EXPONENT_MASKS:  # NumPy copies integers faster
        source, destination = source.view(np.uint16), destination.view(np.uint16)
    is_transposed = source.flags.c_contiguous and destination.strides[0] < max(destination.strides)
    strip_size = 64 if is_transposed else max(len(source), 1)
    for start in range(0, len(source), strip_size):
        destination[start : start + strip_size] = source[start : start + strip_size]


def reshape_stored(array: StoredArray, shape: tuple[int, ...]) -> StoredArray:
    """Return `array` in `shape`, without reading it if the number of rows stays the same."""
    if isinstance(array, np.ndarray) or array.shape[:1] != shape[:1]:
        return np.reshape(np.asarray(array), shape)
    if isinstance(array, QuantizedArray):
        values = reshape_stored(array.values, shape)
        assert not isinstance(values, QuantizedArray)
        return QuantizedArray(values, array.scales)
    return LazyArray(shape, array.dtype, lambda rows: array[rows].reshape(-1, *shape[1:]))


def is_finite(array: StoredArray) -> bool:
    """Return whether `array` holds no NaN or infinity."""
    if isinstance(array, QuantizedArray):
        return is_finite(array.scales)
    blocks = (block for _, block in iterate_row_blocks(array))
    if mask := EXPONENT_MASKS.get(array.dtype.name):
        return all((block.view(np.uint16) & mask).max(initial=0) < mask for block in blocks)
    return all(np.isfinite(block).all() for block in blocks)


def are_equal(a: StoredArray, b: StoredArray) -> bool:
    """Return whether two arrays of one shape have the same values, whatever their dtypes."""
    blocks = zip(iterate_row_blocks(a), iterate_row_blocks(b), strict=True)
    return all(np.array_equal(x.astype(np.float32), y.astype(np.float32)) for (_, x), (_, y) in blocks)


def quantize_rows(array: StoredArray) -> QuantizedArray:
    """Return `array` in int8, with each row's largest magnitude at 127. A `QuantizedArray` is returned as it is."""
    if isinstance(array, QuantizedArray):
        return array
    scales = np.empty(array.shape[0], np.float32)
    for rows, block in iterate_row_blocks(array):
        scales[rows] = np.abs(np.asarray(block, np.float32)).reshape(len(block), -1).max(1) / INT8_LIMIT
    scales = (scales.view(np.uint32) & SCALE_MASK).view(np.float32)
    divisors = _align_with_rows(np.where(scales > 0, scales, 1), array.ndim)

    def quantize_block(rows: slice) -> Array:
        with np.errstate(invalid="ignore"):  # a row that is not finite keeps that in its scale
            values = np.rint(_copy_float_rows(array, rows) / divisors[rows])
            return np.asarray(values.clip(-INT8_LIMIT, INT8_LIMIT), np.int8)

    return QuantizedArray(LazyArray(array.shape, np.dtype(np.int8), quantize_block), scales)


def round_to_float16(array: StoredArray, name: str) -> StoredArray:
    """Return `array` in float16. Reading it raises `InputError`, which names it `name`, if a value overflows."""

    def round_block(rows: slice) -> Array:
        try:
            with np.errstate(over="raise"):
                return _copy_float_rows(array, rows).astype(np.float16)
        except FloatingPointError:
            raise InputError(f"{name} exceeds 65504, the largest float16: use the dtype bfloat16 or float32") from None

    return array if array.dtype == np.float16 else LazyArray(array.shape, np.dtype(np.float16), round_block)


def _copy_float_rows(array: StoredArray, rows: slice) -> Array:
    block = array[rows]
    result = block.astype(np.float32)
    release_pages(block)
    return result


def _align_with_rows(vector: Array, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - 1))
