"""Splits texts into overlapping windows of tokens, so that a token classifier reads texts of any length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.sequences.coverage import select_examples
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.sequences.windows import TokenWindows

MIN_WINDOW_SIZE = 32  # short texts get a power of two from this size on, since each size is compiled
OVERLAP_FRACTION = 0.25


class TextLayout(NamedTuple):
    """Locates the tokens of a text, without the special tokens around them, in the text and in its windows."""

    text: str
    offsets: Array  # the range of characters of each token
    word_indices: Array
    window_slices: list[slice]  # the positions that each window predicts: those that are farthest from its edges


@dataclass(frozen=True, eq=False)
class OverlappingWindows(TokenWindows):
    """One or more consecutive samples for each text of `layouts`."""

    layouts: Sequence[TextLayout] = ()


def plan_windows(token_count: int, capacity: int) -> Iterator[tuple[int, int, int]]:
    """Yield the first token of each window of `capacity` tokens, and the range of tokens that it predicts."""
    last_start = max(token_count - capacity, 0)
    starts = [*range(0, last_start, capacity - int(capacity * OVERLAP_FRACTION)), last_start]
    boundaries = [(start + capacity + following) // 2 for start, following in pairwise(starts)]
    return zip(starts, [0, *boundaries], [*boundaries, token_count], strict=True)


def encode_overlapping_windows(encoder: TextEncoder, texts: Sequence[str]) -> OverlappingWindows:
    """Return the windows of `texts`, each with the tokenizer's special tokens around it."""
    windows, layouts = [], []
    for text, encoding in zip(texts, encoder.iterate_encodings(texts, with_offsets=True), strict=True):
        token_ids = np.array(encoding.ids, np.int32)
        content_positions = np.flatnonzero(np.equal(encoding.special_tokens_mask, 0))
        first = int(content_positions[0]) if len(content_positions) else 0
        stop = first + len(content_positions)
        prefix, content, suffix = np.split(token_ids, [first, stop])
        capacity = max(encoder.length - len(prefix) - len(suffix), 1)
        window_slices = []
        for start, predicted_start, predicted_stop in plan_windows(len(content), capacity):
            windows.append(np.concatenate([prefix, content[start : start + capacity], suffix]))
            window_slices.append(slice(first + predicted_start - start, first + predicted_stop - start))
        offsets = np.array(encoding.offsets[first:stop], np.int32)
        layouts.append(TextLayout(text, offsets, np.array(encoding.word_ids[first:stop], np.int32), window_slices))
    lengths = np.array(list(map(len, windows)), np.int32)
    size = min(max(1 << (int(lengths.max()) - 1).bit_length(), MIN_WINDOW_SIZE), encoder.length)
    values = np.concatenate([*windows, np.zeros(1, np.int32)])  # an empty window reads one token of padding
    starts = np.cumsum(lengths) - lengths
    return OverlappingWindows(values, starts, size, np.maximum(lengths, 1), select_examples(texts), layouts=layouts)
