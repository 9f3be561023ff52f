"""The infinite stream of training samples, which is a pure function of the seed and the stream position."""

from functools import lru_cache

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.data.augmenter import Augmenter


class SampleStream:
    """The epochs of `data` concatenated, each shuffled if `shuffle` is set, and augmented by `augmenter`."""

    def __init__(self, data: Dataset, seed: int, shuffle: bool, augmenter: Augmenter | None) -> None:
        self.data = data
        self.seed = seed
        self.shuffle = shuffle
        self.augmenter = augmenter
        self._get_epoch = lru_cache(maxsize=2)(self._draw_epoch)
        self._first_sample_seed = np.random.default_rng([seed, 0, 3]).integers(2**62)

    def _draw_epoch(self, epoch: int) -> tuple[Array, Array]:
        rng = np.random.default_rng([self.seed, epoch, 1])
        sample_count = len(self.data)
        indices = rng.permutation(sample_count) if self.shuffle else np.arange(sample_count)
        if not self.augmenter:
            return indices, np.empty((sample_count, 0))
        return indices, self.augmenter.draw_parameters(rng, sample_count)

    def draw_indices(self, start: int, count: int, selection: Array | slice = slice(None)) -> tuple[Array, Array]:
        """Return the dataset indices of some samples of the stream, and their random parameters for augmentation.

        Args:
            start: The stream position of the first sample.
            count: The number of consecutive samples.
            selection: The subset of these samples to return, such as those of one MPI rank.
        """
        epoch_size = len(self.data)
        parts = []
        for epoch in range(start // epoch_size, (start + count - 1) // epoch_size + 1):
            offset = start - epoch * epoch_size
            parts.append([array[max(offset, 0) : offset + count] for array in self._get_epoch(epoch)])
        indices, parameters = (np.concatenate(arrays)[selection] for arrays in zip(*parts, strict=True))
        return indices, parameters

    def read_samples(self, start: int, count: int, selection: Array | slice = slice(None)) -> dict[str, Array]:
        """Return the augmented samples that `draw_indices` selects for the same arguments."""
        if not (self.augmenter and self.augmenter.options.mixup):
            return self._read_unmixed_samples(start, count, selection)
        offsets = np.arange(count)[selection]
        read_offsets = np.union1d(offsets, offsets + 1)  # mixup pairs each sample with the next one in the stream
        samples = self._read_unmixed_samples(start, count + 1, read_offsets)
        fractions = self.draw_indices(start, count, selection)[1]["mixup_fraction"]
        return self.augmenter.mix_samples(samples, np.searchsorted(read_offsets, offsets), fractions)

    def _read_unmixed_samples(self, start: int, count: int, selection: Array | slice) -> dict[str, Array]:
        indices, parameters = self.draw_indices(start, count, selection)
        sample_seeds = self._first_sample_seed + np.arange(start, start + count)[selection]
        if self.augmenter:
            return self.augmenter.read_samples(indices, parameters, sample_seeds)
        return self.data.get_batch(indices, None, sample_seeds)
