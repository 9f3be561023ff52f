"""Rows of packed sequences, and their division among ranks."""

import numpy as np
import pytest

from leafsolve.base.arrays import POSITIONS_NAME
from leafsolve.net.packing import MASK_NAME, build_rows, choose_row_lengths, pack_sequences


@pytest.mark.parametrize(
    ("token_counts", "group_size", "expected"),
    [
        ([10, 20], 3, (64,)),
        ([100] * 50, 8, (256,)),
        ([100] * 50 + [300], 8, (320,)),
        ([100] * 500 + [2000], 8, (256, 2016)),
        ([1000] * 50, 1, (1024,)),
    ],
)
def test_row_lengths_follow_from_the_data(token_counts, group_size, expected):
    assert choose_row_lengths(np.array(token_counts), group_size, preferred_length=256) == expected


@pytest.mark.parametrize("seed", range(20))
def test_each_sequence_is_in_one_row_of_one_rank(seed):
    rng = np.random.default_rng(seed)
    lengths, rank_count = rng.integers(1, 65, rng.integers(1, 12)), rng.integers(1, 6)
    sequences = [(np.full(length, index), np.arange(length) % 3 - 1) for index, length in enumerate(lengths)]
    packs = pack_sequences(sequences, (32, 64))
    positions, rank_token_counts = {index: [] for index in range(len(lengths))}, np.zeros(rank_count)
    for rank in range(rank_count):
        for row in build_rows(packs, 64, 0, rank, rank_count):
            (indices,) = row.arrays[MASK_NAME].nonzero()
            assert indices.max() < row.length
            rank_token_counts[rank] += len(indices)
            for index in indices:
                positions[row.arrays["data"][index]].append(row.arrays[POSITIONS_NAME][index])
    assert list(positions.values()) == [list(range(length)) for length in lengths]
    assert np.abs(rank_token_counts - lengths.sum() / rank_count).max() <= lengths.max()
