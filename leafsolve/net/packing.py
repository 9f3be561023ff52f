"""Packs token sequences of uneven length into rows of a fixed length, and divides them among MPI ranks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import POSITIONS_NAME, Array

ROW_ALIGNMENT = 32  # row lengths are multiples of it, so that they fill whole tiles
MAX_RARE_TOKEN_FRACTION = 0.25  # of all tokens, in the sequences that only the long rows hold

# The arrays of a row besides the net's inputs. -1 is no index.
MASK_NAME = "row.mask"  # 1 at the positions that this rank computes
SELECTION_NAME = "row.selection"  # the labelled positions, in order
SELECTION_INDICES_NAME = "row.selection_indices"  # for each position of the mask, its index in the selection
ROW_ARRAY_NAMES = ("data", "label", POSITIONS_NAME, MASK_NAME, SELECTION_NAME, SELECTION_INDICES_NAME)

TokenSequence = tuple[Array, Array]  # tokens and their labels; a position with a negative label adds nothing to a loss


class Row(NamedTuple):
    """This rank's input of one pass."""

    number: int  # keys random layers
    length: int
    arrays: dict[str, Array]  # by ROW_ARRAY_NAMES

    def list_chunk_starts(self, chunk_size: int) -> list[int]:
        """Return the offset in the selection of each chunk that has a position of this rank."""
        indices = self.arrays[SELECTION_INDICES_NAME]
        return [int(chunk) * chunk_size for chunk in np.unique(indices[indices >= 0] // chunk_size)]


@dataclass(eq=False)
class PackedSequences:
    """The sequences of one row, over all ranks."""

    length: int
    free_count: int
    sequences: list[TokenSequence] = field(default_factory=list)


def _align_length(length: int) -> int:
    return -(-length // ROW_ALIGNMENT) * ROW_ALIGNMENT


def choose_row_lengths(token_counts: Array, group_size: int, preferred_length: int) -> tuple[int, ...]:
    """Return one row length, or a short and a long one if a few sequences are much longer than the others.

    Args:
        token_counts: The length of each sequence.
        group_size: The number of sequences that are packed together.
        preferred_length: The length that the device needs to be efficient.
    """
    counts = np.sort(token_counts)
    min_length = min(preferred_length, int(counts[-1]) * group_size)
    common_count = counts[np.searchsorted(np.cumsum(counts), (1 - MAX_RARE_TOKEN_FRACTION) * counts.sum())]
    common_count = min(common_count, np.quantile(counts, 0.95, method="lower"))
    short_length, long_length = (_align_length(max(int(count), min_length)) for count in (common_count, counts[-1]))
    return (short_length, long_length) if long_length > 2 * short_length else (long_length,)


def pack_sequences(sequences: Iterable[TokenSequence], row_lengths: Sequence[int]) -> list[PackedSequences]:
    """Assign `sequences` to rows by first-fit decreasing. A new row has the first of `row_lengths` that suffices."""
    packs: list[PackedSequences] = []
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence[0])):
        token_count = len(sequence[0])
        pack = next((pack for pack in packs if pack.free_count >= token_count), None)
        if pack is None:
            length = next(length for length in row_lengths if length >= token_count)
            packs.append(pack := PackedSequences(length, free_count=length))
        pack.sequences.append(sequence)
        pack.free_count -= token_count
    return packs


def build_rows(
    packs: Sequence[PackedSequences], array_size: int, first_number: int = 0, rank: int = 0, rank_count: int = 1
) -> Iterator[Row]:
    """Yield the rows of `packs` in which `rank` has a sequence, with arrays of `array_size`.

    Each rank gets consecutive sequences with about the same number of tokens. They keep their offsets in the row and
    in the selection, so that random layers do not depend on `rank_count`.
    """
    total_count = sum(pack.length - pack.free_count for pack in packs)
    earlier_count = 0
    for number, pack in enumerate(packs, first_number):
        arrays = {name: np.zeros(array_size, np.int32) for name in ROW_ARRAY_NAMES}
        for name in ("label", SELECTION_NAME, SELECTION_INDICES_NAME):
            arrays[name].fill(-1)
        start = 0
        for data, label in pack.sequences:
            span = slice(start, start + len(data))
            arrays["data"][span], arrays["label"][span] = data, label
            if (earlier_count + len(data) // 2) * rank_count // total_count == rank:
                arrays[POSITIONS_NAME][span], arrays[MASK_NAME][span] = np.arange(len(data)), 1
            start, earlier_count = span.stop, earlier_count + len(data)
        selection = np.flatnonzero(arrays["label"] >= 0)
        arrays[SELECTION_NAME][: len(selection)] = selection
        arrays[SELECTION_INDICES_NAME][selection] = np.where(
            arrays[MASK_NAME][selection], np.arange(len(selection)), -1
        )
        if arrays[MASK_NAME].any():
            yield Row(number, pack.length, arrays)
