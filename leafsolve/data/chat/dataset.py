"""Tokenized conversations of uneven length, stored without padding."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.data.sequences.windows import TokenWindows

IGNORED_LABEL = -1


@dataclass(frozen=True, eq=False)
class ConversationDataset(Dataset):
    """One sample per conversation. `label` is the token after that of `data` in a reply, else `IGNORED_LABEL`."""

    def _get_windows(self, name: str) -> TokenWindows:
        windows = self.arrays[name]
        assert isinstance(windows, TokenWindows)
        return windows

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(self._get_windows("data").starts[self.get_source_indices(np.arange(len(self)))])

    @cached_property
    def token_counts(self) -> Array:
        """The length of each selected conversation."""
        lengths = self._get_windows("data").lengths
        assert lengths is not None
        return np.asarray(lengths[self.get_source_indices(np.arange(len(self)))])

    @cached_property
    def label_counts(self) -> Array:
        """The number of labels of each selected conversation."""
        labels = self._get_windows("label")
        counts = np.add.reduceat(labels.values != IGNORED_LABEL, labels.starts, dtype=np.int32)
        return np.asarray(counts[self.get_source_indices(np.arange(len(self)))])

    def get_conversation(self, position: int) -> tuple[Array, Array]:
        """Return the unpadded tokens and labels of the selected conversation at `position`."""
        span = slice(self._starts[position], self._starts[position] + self.token_counts[position])
        return self._get_windows("data").values[span], self._get_windows("label").values[span]

    def with_sample_size(self, size: int) -> ConversationDataset:
        """Return the same conversations, with samples that are padded to `size` tokens."""
        return replace(self, arrays={name: replace(self._get_windows(name), size=size) for name in self.arrays})

    def compute_digest(self) -> str:
        digest = hashlib.sha256(self.token_counts.tobytes())
        for position in range(len(self)):
            for array in self.get_conversation(position):
                digest.update(array.data)
        return digest.hexdigest()


def build_conversation_dataset(
    conversations: Iterable[tuple[Array, Array]], source: str, example_texts: Sequence[str] = ()
) -> ConversationDataset:
    """Return the dataset of `conversations`, each a pair of tokens and labels of one length."""
    tokens, labels = zip(*conversations, strict=True)
    lengths = np.array(list(map(len, tokens)), np.int32)
    data = TokenWindows(
        np.concatenate(tokens, dtype=np.int32), np.cumsum(lengths) - lengths, int(lengths.max()), lengths, example_texts
    )
    label = replace(data, values=np.concatenate(labels, dtype=np.int32), padding=IGNORED_LABEL)
    return ConversationDataset({"data": data, "label": label}, source)
