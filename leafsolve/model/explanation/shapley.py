"""Shapley values by antithetic permutation sampling.

A chain starts at a background row, and replaces its columns by those of the explained row in the order of a
permutation. Each column is credited with the change of the output at its step, so the credits of a chain add up.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.model.explanation.columns import ColumnMap

MIN_CHAIN_COUNT = 32
MAX_EXACT_COLUMNS = 3  # up to which every permutation is used


@dataclass(frozen=True, eq=False)
class _ChainArray:
    """A lazy array of one input. Each of `points` is the index of a row, of a chain and of a step."""

    rows: Array
    chain_starts: Array
    element_steps: Array  # for each chain, the step after which each element comes from the row
    points: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.points), *self.rows.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    def __getitem__(self, indices: Any) -> Array:
        row, chain, step = self.points[indices].T
        is_from_row = self.element_steps[chain] < step.astype(np.int32).reshape(-1, *[1] * (self.rows.ndim - 1))
        return np.asarray(np.where(is_from_row, self.rows[row], self.chain_starts[chain]))


def _choose_permutations(background_size: int, column_count: int) -> Array:
    """Return the step of each column, in the shape (background rows, permutations, columns)."""
    if column_count <= MAX_EXACT_COLUMNS:
        return np.tile(list(itertools.permutations(range(column_count))), (background_size, 1, 1))
    pair_count = math.ceil(MIN_CHAIN_COUNT / 2 / background_size)
    steps = np.random.default_rng(0).permuted(
        np.tile(np.arange(column_count), (background_size, pair_count, 1)), axis=2
    )
    return np.concatenate([steps, column_count - 1 - steps], axis=1)


class ShapleySampler:
    """Attributes `compute_values` to `columns`, against the rows `background`. All rows use the same chains."""

    def __init__(
        self, compute_values: Callable[[Dataset], Array], columns: ColumnMap, background: Mapping[str, Array]
    ) -> None:
        column_count = len(columns.names)
        permutations = _choose_permutations(len(next(iter(background.values()))), column_count)
        self._compute_values = compute_values
        self._column_steps = permutations.reshape(-1, column_count).astype(np.int32)
        self._chain_starts = {name: np.repeat(background[name], permutations.shape[1], 0) for name in columns.indices}
        self._element_steps = {name: self._column_steps.take(index, axis=1) for name, index in columns.indices.items()}
        self._step_count = column_count + 1
        self.evaluations_per_row = len(self._column_steps) * self._step_count

    def _find_new_points(self, rows: Mapping[str, Array], row_count: int) -> Array:
        """Return for each row, chain and step whether the inputs differ from those of the previous step."""
        is_new = np.zeros((row_count, len(self._column_steps), self._step_count), bool)
        is_new[:, :, 0] = True
        for name, steps in self._element_steps.items():
            row, chain, *element = np.nonzero(rows[name][:, None] != self._chain_starts[name])
            is_new[row, chain, steps[chain, *element] + 1] = True
        return is_new

    def attribute_rows(self, rows: Mapping[str, Array], output_indices: Array) -> tuple[Array, Array]:
        """Return the baselines, shaped like `output_indices`, and the attributions (rows, outputs, columns)."""
        is_new = self._find_new_points(rows, len(output_indices))
        points = np.argwhere(is_new)
        arrays = {
            name: _ChainArray(rows[name], self._chain_starts[name], steps, points)
            for name, steps in self._element_steps.items()
        }
        values = self._compute_values(Dataset(arrays, "the rows combined with the background"))
        values = np.take_along_axis(values, output_indices[points[:, 0]], axis=1)
        values = values[is_new.cumsum().reshape(is_new.shape) - 1]
        changes = np.take_along_axis(np.diff(values, axis=2), self._column_steps[None, :, :, None], axis=2)
        return values[:, :, 0].mean(axis=1), changes.mean(axis=1).transpose(0, 2, 1)
