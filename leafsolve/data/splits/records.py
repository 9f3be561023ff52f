"""What a model remembers of its split, so that fine-tuning does not validate on samples that it was trained on."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.config import Options
from leafsolve.data.splits.hashing import iterate_chunks, mix_bits

BYTES_PER_SAMPLE = 3  # with `MAX_PROBE_COUNT` probes, 4 in 100,000 other samples are false positives
MIN_FILTER_BYTES = 384
MAX_FILTER_BYTES = 3 * 2**21
MAX_PROBE_COUNT = 8


class BloomFilter(Options):
    """A set of hashes with rare false positives and no false negatives. Its members cannot be listed."""

    bits: Annotated[str, Field(pattern=r"^([A-Za-z0-9+/]{4})+$", repr=False)]  # in Base64, without padding
    probe_count: Annotated[int, Field(ge=1, le=MAX_PROBE_COUNT)]

    @staticmethod
    def from_hashes(hashes: Array) -> BloomFilter:
        """Return the filter that contains `hashes`."""
        byte_count = min(max(BYTES_PER_SAMPLE * len(hashes), MIN_FILTER_BYTES), MAX_FILTER_BYTES)
        optimal_probe_count = round(math.log(2) * 8 * byte_count / max(len(hashes), 1))
        probe_count = min(max(optimal_probe_count, 1), MAX_PROBE_COUNT)
        bits = np.zeros(byte_count, np.uint8)
        for _, byte_indices, masks in _iterate_probes(hashes, byte_count, probe_count):
            np.bitwise_or.at(bits, byte_indices, masks)
        return BloomFilter(bits=base64.b64encode(bits.tobytes()).decode(), probe_count=probe_count)

    def find_members(self, hashes: Array) -> Array:
        """Return a mask of the `hashes` that the filter contains."""
        bits = np.frombuffer(base64.b64decode(self.bits), np.uint8)
        is_member = np.ones(len(hashes), bool)
        for chunk, byte_indices, masks in _iterate_probes(hashes, len(bits), self.probe_count):
            is_member[chunk] &= (bits[byte_indices] & masks) > 0
        return is_member


def _iterate_probes(hashes: Array, byte_count: int, probe_count: int) -> Iterator[tuple[slice, Array, Array]]:
    """Yield, for each chunk of `hashes` and each probe, the index and the bit mask of a byte for each hash."""
    for chunk in iterate_chunks(len(hashes)):
        words = hashes[chunk]
        for _ in range(probe_count):
            words = mix_bits(words)
            yield chunk, ((words >> 3) % byte_count).astype(np.intp), np.uint8(1) << (words & 7).astype(np.uint8)


class SampleRecord(Options):
    """The inputs that one run trained on, and those that it held out."""

    names: list[str]  # the columns or arrays that were hashed; empty for the content of image files
    trained: BloomFilter
    held_out: BloomFilter
    is_inherited: bool = False  # whether that run preceded the one that saved the record


def deduplicate_records(records: Iterable[SampleRecord]) -> list[SampleRecord]:
    """Return the distinct `records` in order."""
    return list({repr(record.to_config()): record for record in records}.values())
