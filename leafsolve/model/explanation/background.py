"""The background: the rows whose values replace the columns that are left out of a coalition."""

from dataclasses import replace

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray
from leafsolve.data.robust import encode_raw_features
from leafsolve.data.tables.columns import Column, FeatureMatrix
from leafsolve.data.transforms.tables import TableInput
from leafsolve.model.explanation.columns import read_scaled_inputs
from leafsolve.model.explanation.outputs import ExplainedOutputs

BACKGROUND_SIZE = 16
MAX_CANDIDATES = 4096
SWAP_ROUNDS = 3


def sample_rows(dataset: Dataset, max_count: int) -> Dataset:
    """Return `dataset`, or `max_count` of its rows, chosen with a fixed seed, in their order."""
    if len(dataset) <= max_count:
        return dataset
    positions = np.sort(np.random.default_rng(0).choice(len(dataset), max_count, replace=False))
    return replace(dataset, indices=dataset.get_source_indices(positions))


def summarize_rows(dataset: Dataset, outputs: ExplainedOutputs) -> Dataset:
    """Return at most `BACKGROUND_SIZE` rows whose mean inputs and mean outputs are close to those of `dataset`."""
    if len(dataset) <= BACKGROUND_SIZE:
        return dataset
    candidates = sample_rows(dataset, MAX_CANDIDATES)
    arrays = read_scaled_inputs(candidates, np.arange(len(candidates))).values()
    inputs = np.hstack([array.reshape(len(array), -1) for array in arrays])
    features = np.hstack([_normalize_block(inputs), _normalize_block(outputs.compute_values(candidates))])
    return replace(dataset, indices=candidates.get_source_indices(_select_balanced_rows(features)))


def _normalize_block(values: Array) -> Array:
    """Return `values` with centered columns of equal variance, and a total variance of at most 1."""
    deviations = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
    return np.asarray((values - values.mean(axis=0)) / deviations / np.sqrt(values.shape[1]))


def _select_balanced_rows(features: Array) -> Array:
    """Return the indices of a random sample, after swaps that bring the sum of its centered `features` closer to 0."""
    selected = np.random.default_rng(0).choice(len(features), BACKGROUND_SIZE, replace=False)
    squared_norms = (features**2).sum(axis=1)
    for slot in np.tile(np.arange(BACKGROUND_SIZE), SWAP_ROUNDS):
        others = np.delete(selected, slot)
        costs = squared_norms + 2 * (features @ features[others].sum(axis=0))
        costs[others] = np.inf
        selected[slot] = costs.argmin()
    return np.sort(selected)


def create_typical_rows(inputs: TableInput) -> Dataset:
    """Return rows made of the training statistics: central numbers, categories by their frequency, and empty text."""
    columns = inputs.feature_columns
    generator = np.random.default_rng(0)
    centers = [encoding.median for encoding in inputs.encodings] if inputs.encodings else [0.0] * len(columns)
    values = [
        _sample_codes(column, generator) if column.categories else np.full(BACKGROUND_SIZE, center)
        for column, center in zip(columns, centers, strict=True)
    ]
    arrays: dict[str, IndexableArray]
    if inputs.encodings:
        arrays = encode_raw_features(BACKGROUND_SIZE, columns, inputs.encodings, values)
    else:
        arrays = {"data": FeatureMatrix(BACKGROUND_SIZE, [len(column.categories or ()) for column in columns], values)}
    if inputs.text:
        arrays |= inputs.text.encode_padded([""] * BACKGROUND_SIZE, "text", "the background")
    return Dataset(arrays)


def _sample_codes(column: Column, generator: np.random.Generator) -> Array:
    """Return a stratified sample of the categories of `column`, which are equally likely if it has no counts."""
    totals = np.cumsum(column.counts or np.ones(len(column.categories or ())))
    fractions = (generator.permutation(BACKGROUND_SIZE) + 0.5) / BACKGROUND_SIZE
    return np.asarray(np.searchsorted(totals, fractions * totals[-1]))


def create_zero_row(dataset: Dataset) -> Dataset:
    """Return one sample that is 0 after scaling, and so equals `data.mean`, in the shapes of `dataset`."""
    return Dataset({name: np.zeros((1, *dataset.get_sample_shape(name)), np.float32) for name in dataset.arrays})
