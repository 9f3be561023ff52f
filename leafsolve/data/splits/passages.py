"""Records running text by passage, since its windows start elsewhere once the text changes."""

import re
from collections.abc import Sequence

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.splits.hashing import hash_texts
from leafsolve.data.splits.records import BloomFilter, SampleRecord

PASSAGE_PATTERN = re.compile(r"[^\n.!?。]+[\n.!?。]*|[\n.!?。]+")  # a sentence or a line
MIN_PASSAGE_LENGTH = 32  # characters; shorter passages recur in unrelated texts


def _hash_passages(passages: Sequence[str]) -> tuple[Array, Array]:
    """Return the indices and the hashes of the long `passages`."""
    indices = np.flatnonzero([len(passage) >= MIN_PASSAGE_LENGTH for passage in passages])
    return indices, hash_texts(passages[index].strip() for index in indices.tolist())


def record_passages(training_text: str) -> SampleRecord:
    """Return the record of a run that trains on `training_text`."""
    hashes = _hash_passages(PASSAGE_PATTERN.findall(training_text))[1]
    return SampleRecord(names=[], trained=BloomFilter.from_hashes(hashes), held_out=BloomFilter.from_hashes(hashes[:0]))


def remove_trained_passages(text: str, records: Sequence[SampleRecord]) -> str:
    """Return `text` without the passages that `records` were trained on. A short one follows the preceding long one."""
    passages = PASSAGE_PATTERN.findall(text)
    indices, hashes = _hash_passages(passages)
    trained_masks = [record.trained.find_members(hashes) for record in records if record.is_inherited]
    if not (trained_masks and len(indices)):
        return text
    preceding = (np.searchsorted(indices, np.arange(len(passages)), "right") - 1).clip(0)
    was_trained = np.any(trained_masks, axis=0)[preceding]
    return "".join(passage for passage, is_removed in zip(passages, was_trained, strict=True) if not is_removed)
