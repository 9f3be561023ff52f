"""64-bit hashes of samples. They are saved in `SampleRecord`s, so changing one needs a new file format."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray
from leafsolve.data.tables.cell_parsing import ParsedNumber, is_missing_marker
from leafsolve.data.tables.lists import VectorData
from leafsolve.data.tables.table import MAX_EXACT_INTEGER, ColumnData, Table
from leafsolve.data.tables.units import is_currency

CHUNK_VALUES = 2**16
MAX_ROUNDED_MAGNITUDE = 2**12  # larger numbers, such as identifiers and timestamps, are hashed as float64
MISSING_WORD = np.uint64(2**64 - 1)
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix_bits(words: Array) -> Array:
    """Return the SplitMix64 output for each uint64 state in `words`."""
    words = words + GOLDEN_GAMMA
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(multiplier)
    return np.asarray(words ^ (words >> np.uint64(31)))


def iterate_chunks(sample_count: int, sample_size: int = 1) -> Iterator[slice]:
    """Yield consecutive slices of samples, each of about `CHUNK_VALUES` values."""
    chunk_size = max(CHUNK_VALUES // max(sample_size, 1), 1)
    return (slice(start, min(start + chunk_size, sample_count)) for start in range(0, sample_count, chunk_size))


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _encode_numbers(numbers: Array) -> Array:
    """Return a uint64 for each number, which does not depend on whether it was stored as float32 or float64."""
    numbers = np.asarray(numbers, np.float64) + 0.0  # −0 becomes 0
    with np.errstate(over="ignore"):
        rounded = np.where(np.abs(numbers) < MAX_ROUNDED_MAGNITUDE, numbers.astype(np.float32), numbers)
    return np.where(np.isnan(numbers), MISSING_WORD, rounded.view(np.uint64))


def _encode_texts(cells: ColumnData) -> Array:
    """Return a uint64 for each distinct text, and last for no text. Case and the spelling of numbers are ignored."""

    def is_plain(number: ParsedNumber | None) -> bool:
        return bool(number and (not number.unit or is_currency(number.unit)) and abs(number.value) <= MAX_EXACT_INTEGER)

    numbers = [number.resolve_value(".") if number and is_plain(number) else np.nan for number in cells.parsed_numbers]
    words = _encode_numbers(np.array([*numbers, np.nan]))
    codes = [code for code in np.flatnonzero(np.isnan(numbers)).tolist() if not is_missing_marker(cells.texts[code])]
    words[codes] = hash_texts(cells.texts[code].casefold() for code in codes)
    return words


def encode_cells(cells: ColumnData) -> Iterator[tuple[slice, Array]]:
    """Yield chunks of rows with a uint64 for each cell: equal for equal values, and `MISSING_WORD` for none."""
    if isinstance(cells, VectorData):
        yield from _encode_samples(cells.vectors)
        return
    text_words = _encode_texts(cells)
    for chunk in iterate_chunks(len(cells.codes)):
        codes = cells.codes[chunk]
        yield chunk, np.where(codes < 0, _encode_numbers(cells.numbers[chunk]), text_words[codes])


def hash_rows(table: Table, names: Sequence[str]) -> Array:
    """Return the hash of each row's cells in the columns `names`. It does not depend on inferred column formats."""
    hashes = np.zeros(table.row_count, np.uint64)
    for name in names:
        for chunk, words in encode_cells(table[name]):
            hashes[chunk] = mix_bits(hashes[chunk] ^ words)
    return hashes


def hash_samples(dataset: Dataset, names: Sequence[str]) -> Array:
    """Return the hash of each sample's untransformed values in the arrays `names`."""
    hashes = np.zeros(dataset.total_count, np.uint64)
    for name in names:
        for chunk, words in _encode_samples(dataset.arrays[name]):
            hashes[chunk] = mix_bits(hashes[chunk] ^ words)
    return hashes


def _encode_samples(array: IndexableArray) -> Iterator[tuple[slice, Array]]:
    if (scanned_hashes := getattr(array, "hashes", None)) is not None:  # a lazy array is not read again
        yield slice(None), scanned_hashes
        return
    sample_size = math.prod(array.shape[1:])
    position_keys = mix_bits(np.arange(sample_size, dtype=np.uint64))
    for chunk in iterate_chunks(array.shape[0], sample_size):
        values = np.asarray(array[np.arange(chunk.start, chunk.stop)]).reshape(chunk.stop - chunk.start, sample_size)
        words = _pack_bytes(values) if values.dtype == np.uint8 else _encode_numbers(values)
        yield chunk, mix_bits(words ^ position_keys[: words.shape[1]]).sum(axis=1, dtype=np.uint64)


def _pack_bytes(values: Array) -> Array:
    """Return the uint8 matrix `values` as uint64 words, with each row padded with zeros."""
    padded = np.zeros((len(values), math.ceil(values.shape[1] / 8) * 8), np.uint8)
    padded[:, : values.shape[1]] = values
    return padded.view(np.uint64)


def hash_texts(texts: Iterable[str]) -> Array:
    """Return the hash of each of `texts`."""
    return np.fromiter((_hash_bytes(text.encode(errors="surrogatepass")) for text in texts), np.uint64)


def hash_files(paths: Iterable[str]) -> Array:
    """Return the hash of each file's content."""
    return np.fromiter((_hash_bytes(Path(path).read_bytes()) for path in paths), np.uint64)
