"""A lazy array of windows over one token array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset


@dataclass(frozen=True, eq=False)
class TokenWindows:
    """Sample i is `values[starts[i] : starts[i] + size]`, with `padding` from position `lengths[i]` on."""

    values: Array
    starts: Array
    size: int
    lengths: Array | None = None
    example_texts: Sequence[str] = ()  # excerpts of the texts, on which to measure a tokenizer
    padding: int = 0
    holds_tokens: bool = True  # rather than a mask or a segment index for each token

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts), self.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def value_range(self) -> Array:
        """Every integer from the smallest to the largest that a sample can hold."""
        return np.arange(self.values.min(initial=self.padding), self.values.max(initial=self.padding) + 1)

    def __getitem__(self, indices: Any) -> Array:
        positions = np.arange(self.size)
        windows: Array = self.values.take(self.starts[indices, None] + positions, mode="clip")
        if self.lengths is None:
            return windows
        return np.where(positions < self.lengths[indices, None], windows, self.padding)


def get_example_texts(dataset: Dataset) -> Sequence[str]:
    """Return excerpts of the text that `dataset` holds as tokens, if any."""
    return next((array.example_texts for array in dataset.arrays.values() if isinstance(array, TokenWindows)), ())
