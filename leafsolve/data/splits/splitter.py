"""Splits samples as the `data` section and the history of the initial weights require."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import format_count, warn
from leafsolve.data.options import DataOptions
from leafsolve.data.splits.clusters import (
    SINGLE,
    cluster_equal_keys,
    measure_clusters,
    merge_clusters,
    spread_over_clusters,
)
from leafsolve.data.splits.hashing import MISSING_WORD
from leafsolve.data.splits.keys import SampleKeys
from leafsolve.data.splits.records import BloomFilter, SampleRecord
from leafsolve.data.splits.stratified import assign_folds, encode_strata, select_holdout

MIN_DISTINCT_INPUTS = 20  # with fewer, holding some out removes much of what there is to learn


class Split(NamedTuple):
    """The sorted indices of the training and validation samples, and the record of them for the model."""

    train: Array
    val: Array
    record: SampleRecord


def split_samples(
    keys: SampleKeys, classes: Array | None, options: DataOptions, seed: int, records: Sequence[SampleRecord]
) -> Split:
    """Split samples into a training set and a validation set.

    Args:
        keys: The inputs, groups and times of the samples.
        classes: The class of each sample, to stratify by, or None.
        options: The `data` section of the config.
        seed: The seed of a random split.
        records: Samples that an inherited record was trained on are never validated on.
    """
    is_train, is_val = _Splitter(keys, classes, options, seed, records).compute_masks()
    names, hashes = keys.get_recorded_hashes()
    trained, held_out = (BloomFilter.from_hashes(hashes[mask]) for mask in (is_train, is_val))
    record = SampleRecord(names=names, trained=trained, held_out=held_out)
    return Split(np.flatnonzero(is_train), np.flatnonzero(is_val), record)


def find_recorded_samples(keys: SampleKeys, records: Sequence[SampleRecord]) -> tuple[Array, Array]:
    """Return masks of the samples that the initial weights were trained on, and of those that were held out."""
    was_trained, was_held_out = np.zeros((2, len(keys.input_hashes)), bool)
    for record in (record for record in records if record.is_inherited):
        hashes = keys.get_comparable_hashes(record)
        was_trained |= record.trained.find_members(hashes)
        was_held_out |= record.held_out.find_members(hashes)
    return was_trained, was_held_out


def create_no_unseen_samples_error(source: str) -> OptionError:
    """Return the error for validation data that the initial weights were trained on."""
    return OptionError(
        f"{source}: the initial weights were trained on the samples that validation would use: "
        "set data.val to a file of other samples, or to 0",
        "val",
    )


class _Splitter:
    """The arguments are those of `split_samples`."""

    def __init__(
        self, keys: SampleKeys, classes: Array | None, options: DataOptions, seed: int, records: Sequence[SampleRecord]
    ) -> None:
        self._keys = keys
        self._classes = classes
        self._options = options
        self._seed = seed
        self._records = records
        self._sample_count = len(keys.input_hashes)
        self._no_clusters = np.broadcast_to(np.int32(SINGLE), self._sample_count)

    def compute_masks(self) -> tuple[Array, Array]:
        """Return the masks of the training and the validation samples."""
        options = self._options
        groups = self._no_clusters
        if options.group:
            groups = cluster_equal_keys(self._keys.read_groups(options.group), MISSING_WORD)
        if not options.validation_fraction:
            return np.ones(self._sample_count, bool), np.zeros(self._sample_count, bool)
        self._validate_counts(groups)
        duplicates = self._no_clusters
        if not options.split_duplicates and self._keys.input_names:
            duplicates = cluster_equal_keys(self._keys.input_hashes)
        if options.split == "latest":
            return self._split_by_time(groups, duplicates)
        is_val = self._select_randomly(groups, duplicates)
        return ~is_val, is_val

    def _validate_counts(self, groups: Array) -> None:
        options = self._options
        part_count = (options.folds or 1) + (options.split == "latest" or not options.folds)
        if options.group and (group_count := measure_clusters(groups)[0]) < part_count:
            raise OptionError(
                f"'{options.group}' has {format_count(group_count, 'group')}, but the split needs {part_count:,}: "
                "set data.group to another column, or to null",
                "group",
            )
        if options.folds and part_count > self._sample_count:
            raise OptionError(f"{self._sample_count:,} samples cannot be split into {options.folds:,} folds", "folds")

    # Random splits

    def _select_randomly(self, groups: Array, duplicates: Array) -> Array:
        """Return the validation mask. Duplicates are separated only if no split keeps them together."""
        strata = encode_strata(self._classes, self._sample_count)
        recorded = find_recorded_samples(self._keys, self._records)
        clusters = merge_clusters(groups, duplicates) if self._options.group else duplicates
        cluster_count, largest_size = measure_clusters(clusters)
        links_most_groups = self._options.group and 2 * largest_size > self._sample_count
        if cluster_count >= (self._options.folds or 2) and not links_most_groups:
            is_val = self._select_unseen(strata, clusters, *recorded)
            if is_val.any():
                if not self._options.group and cluster_count < min(MIN_DISTINCT_INPUTS, self._sample_count / 2):
                    self._warn_of_few_inputs(cluster_count, "training lacks those that validation holds out")
                return is_val
        is_val = self._select_unseen(strata, groups, *recorded)
        if not is_val.any() and recorded[0].any():
            raise create_no_unseen_samples_error(self._keys.source)
        if is_val.any() and not self._options.group:
            self._warn_of_few_inputs(cluster_count, "validation repeats inputs of training")
        return is_val

    def _warn_of_few_inputs(self, distinct_count: int, consequence: str) -> None:
        warn(
            f"{self._keys.source}: has only {format_count(distinct_count, 'distinct input')}, so {consequence}; "
            "if new data will have the same inputs, set data.split_duplicates to true"
        )

    def _select_unseen(self, strata: Array, clusters: Array, was_trained: Array, was_held_out: Array) -> Array:
        """Return the validation mask, which has no cluster with a sample that the initial weights were trained on."""
        options, fraction = self._options, self._options.validation_fraction
        if not was_trained.any():
            return self._select_part(strata, clusters, max(round(fraction * self._sample_count), 1))
        is_unseen = ~spread_over_clusters(was_trained, clusters)
        # Samples that were held out before stand in for all earlier ones, so that most new samples are trained on.
        is_earlier = is_unseen & spread_over_clusters(was_held_out, clusters) & (not options.folds)
        is_new = is_unseen & ~is_earlier
        new_count = np.count_nonzero(is_new)
        is_val = np.zeros(self._sample_count, bool)
        for is_candidate, represented_count in ((is_earlier, self._sample_count - new_count), (is_new, new_count)):
            target_count = max(round(fraction * represented_count), 1)
            if is_candidate is is_earlier and np.count_nonzero(is_earlier) <= 1.5 * target_count:
                is_val |= is_earlier
            elif is_candidate.any():
                is_val[is_candidate] = self._select_part(strata[is_candidate], clusters[is_candidate], target_count)
        return is_val

    def _select_part(self, strata: Array, clusters: Array, target_count: int) -> Array:
        """Return the mask of the validation fold, or without folds, of about `target_count` samples."""
        if self._options.folds and self._options.fold:
            return np.asarray(assign_folds(strata, clusters, self._options.folds, self._seed) == self._options.fold - 1)
        return select_holdout(strata, clusters, target_count, self._seed)

    # Splits by time

    def _split_by_time(self, groups: Array, duplicates: Array) -> tuple[Array, Array]:
        """Train on all samples before the validation period. Later ones, of later folds, are in neither set."""
        times = self._read_times(groups)
        start, end = self._find_validation_period(times)
        is_train, is_val = times < start, (times >= start) & (times < end)
        if not (is_train.any() and is_val.any()):
            raise OptionError(
                f"{self._keys.source}: has too few distinct times to validate on the latest: "
                f"{'lower data.folds' if self._options.folds else 'set data.val to 0'}, or set data.split to random",
                "split",
            )
        was_trained = spread_over_clusters(find_recorded_samples(self._keys, self._records)[0], groups)
        is_val &= ~was_trained
        if not is_val.any():
            raise create_no_unseen_samples_error(self._keys.source)
        # Training on a later copy would leak the future, so it is in neither set.
        is_new = is_val & ~spread_over_clusters(is_train, duplicates)
        return is_train, is_new if is_new.any() else is_val

    def _read_times(self, groups: Array) -> Array:
        """Return the time of each sample, or with groups, the rank of its group's last time. Missing is earliest."""
        if not self._options.time:
            times = np.arange(self._sample_count, dtype=float)
        else:
            times = self._keys.read_times(self._options)
            times = np.where(np.isnan(times), -np.inf, times)
        if not self._options.group:
            return times
        last_times = np.rec.fromarrays([spread_over_clusters(times, groups), groups])
        return np.unique(last_times, return_inverse=True)[1].astype(float)

    def _find_validation_period(self, times: Array) -> tuple[float, float]:
        """Return its first time, and the first time after it. Folds are those of scikit-learn's TimeSeriesSplit."""
        options = self._options
        if options.folds and options.fold:
            size = self._sample_count // (options.folds + 1)
            start = self._sample_count - (options.folds - options.fold + 1) * size
        else:
            size = max(round(options.validation_fraction * self._sample_count), 1)
            start = self._sample_count - size
        distinct_times, counts = np.unique(times, return_counts=True)
        if len(distinct_times) < 2:
            return np.inf, np.inf
        boundaries = np.cumsum(counts)[:-1]  # the number of samples before each distinct time but the first

        def find_nearest_time(sample_index: int) -> float:
            if sample_index == self._sample_count:
                return np.inf
            return float(distinct_times[1 + np.abs(boundaries - sample_index).argmin()])

        return find_nearest_time(start), find_nearest_time(start + size)
