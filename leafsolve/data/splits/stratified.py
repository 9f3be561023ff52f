"""Seeded, stratified selection of validation samples.

Samples are first selected one by one. Those in clusters are then selected again by cluster, so that a duplicate
does not change the side of any other sample.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.splits.clusters import SINGLE

MAX_DRAW_COUNT = 16  # clusters may mix classes, so the draw with the nearest class counts is kept
MAX_DRAWN_SAMPLES = 2**20  # over all draws


class _Clusters(NamedTuple):
    """The clusters of some samples, in random order."""

    indices: Array  # of the cluster of each clustered sample
    sizes: Array
    strata: Array  # the rarest class of each cluster


def encode_strata(classes: Array | None, sample_count: int) -> Array:
    """Return the index of each sample's class among the sorted classes, or zeros without `classes`."""
    if classes is None:
        return np.broadcast_to(np.uint8(0), sample_count)
    distinct = np.unique(classes)
    return np.searchsorted(distinct, classes).astype(np.min_scalar_type(len(distinct)))


def _shuffle_within_strata(strata: Array, seed: int) -> Array:
    """Return the sample indices, sorted by stratum and shuffled within each."""
    indices: Array = np.arange(len(strata), dtype=np.int32 if len(strata) < 2**31 else np.int64)
    np.random.default_rng([seed, 0, 2]).shuffle(indices)
    return indices[np.argsort(strata[indices], kind="stable")] if strata.any() else indices


def _shuffle_clusters(clusters: Array, strata: Array, seed: int, draw: int = 0) -> _Clusters:
    """Number the clusters in a random order, and assign each to the stratum of its rarest class."""
    is_clustered = clusters != SINGLE
    members = clusters[is_clustered]
    is_present = np.bincount(members) > 0
    new_indices = np.zeros(len(is_present), np.int32)
    new_indices[is_present] = np.random.default_rng([seed, draw, 3]).permutation(np.count_nonzero(is_present))
    indices = new_indices[members]
    sizes = np.bincount(indices)
    strata_by_rarity = np.argsort(np.bincount(strata), kind="stable")
    ranks = np.argsort(strata_by_rarity).astype(strata.dtype)
    lowest_ranks = np.full(len(sizes), ranks.max())
    np.minimum.at(lowest_ranks, indices, ranks[strata[is_clustered]])
    return _Clusters(indices, sizes, strata_by_rarity[lowest_ranks])


def select_holdout(strata: Array, clusters: Array, target_count: int, seed: int) -> Array:
    """Return a mask of about `target_count` validation samples. Each stratum keeps a training sample.

    Args:
        strata: The result of `encode_strata`.
        clusters: The samples that stay together.
        target_count: The number of samples to select, which clusters may only approximate.
        seed: The seed of the selection.
    """
    is_selected = _select_samples(strata, target_count, seed)
    is_clustered = clusters != SINGLE
    if not (is_clustered.any() and is_selected.any()):
        return is_selected
    target_counts = np.bincount(strata[is_selected], minlength=int(strata.max()) + 1)
    draw_count = min(MAX_DRAW_COUNT, MAX_DRAWN_SAMPLES // len(strata) + 1) if strata.any() else 1
    draws = (_select_clusters(is_selected, strata, clusters, seed, draw) for draw in range(draw_count))

    def compute_error(mask: Array) -> tuple[bool, int]:
        counts = np.bincount(strata[mask], minlength=len(target_counts))
        return not mask.any(), int(np.abs(counts - target_counts).sum())

    return min(draws, key=compute_error)


def _select_clusters(is_selected: Array, strata: Array, clusters: Array, seed: int, draw: int) -> Array:
    """Return `is_selected` with its clustered samples replaced by whole clusters, in the random order `draw`."""
    is_selected, is_clustered = is_selected.copy(), clusters != SINGLE
    shuffled = _shuffle_clusters(clusters, strata, seed, draw)
    trained_strata = np.unique(strata[~(is_selected | is_clustered)])
    candidates = _order_candidates(shuffled, trained_strata)
    quota = np.count_nonzero(is_selected & is_clustered)
    fitting = candidates[shuffled.sizes[candidates] < 2 * quota]
    sizes = shuffled.sizes[fitting]
    selected = fitting[np.cumsum(sizes) - sizes / 2 < quota]
    if not len(selected) and not (is_selected & ~is_clustered).any():
        selected = candidates[np.argsort(shuffled.sizes[candidates], kind="stable")[:1]]
    is_selected[is_clustered] = np.isin(shuffled.indices, selected, kind="table")
    return is_selected


def _select_samples(strata: Array, target_count: int, seed: int) -> Array:
    """Return a mask of the `target_count` samples with the lowest quantiles within their shuffled strata."""
    indices = _shuffle_within_strata(strata, seed)
    sizes = np.bincount(strata).tolist() if strata.any() else [len(strata)]
    max_quantile = (target_count + 2 * len(sizes)) / len(strata)  # no higher quantile can be among the lowest
    candidates, quantiles, start = [], [], 0
    for size in sizes:
        candidate_count = max(min(math.ceil(max_quantile * size), size - 1), 0)
        candidates.append(indices[start : start + candidate_count])
        quantiles.append((np.arange(candidate_count) + 0.5) / size)
        start += size
    is_selected = np.zeros(len(strata), bool)
    is_selected[np.concatenate(candidates)[np.argsort(np.concatenate(quantiles), kind="stable")[:target_count]]] = True
    return is_selected


def _order_candidates(clusters: _Clusters, trained_strata: Array) -> Array:
    """Return clusters in an order that interleaves strata. A stratum not in `trained_strata` withholds its last."""
    order = np.argsort(clusters.strata, kind="stable")
    strata, sizes = clusters.strata[order], clusters.sizes[order]
    totals = np.bincount(strata, sizes)
    ends = np.cumsum(sizes) - (np.cumsum(totals) - totals)[strata]
    is_candidate = (ends < totals[strata]) | np.isin(strata, trained_strata)
    # The mean size, and not the cluster's own, so that the selection does not favour small clusters.
    mean_sizes = totals[strata] / np.bincount(strata)[strata]
    quantiles = (ends - sizes + mean_sizes / 2) / totals[strata]
    return np.asarray(order[is_candidate][np.argsort(quantiles[is_candidate], kind="stable")])


def assign_folds(strata: Array, clusters: Array, fold_count: int, seed: int) -> Array:
    """Return the fold of each sample, from 0. The other arguments are those of `select_holdout`."""
    folds = np.empty(len(strata), np.int32)
    folds[_shuffle_within_strata(strata, seed)] = np.arange(len(strata), dtype=np.int32) % fold_count
    is_clustered = clusters != SINGLE
    if is_clustered.any():
        shuffled = _shuffle_clusters(clusters, strata, seed)
        single_counts = np.bincount(folds[~is_clustered], minlength=fold_count).tolist()
        folds[is_clustered] = _balance_clusters(shuffled, single_counts)[shuffled.indices]
    return folds


def _balance_clusters(clusters: _Clusters, fold_sizes: list[int]) -> Array:
    """Return the fold of each cluster: from the largest down, the fold that has least of its stratum."""
    folds = np.empty(len(clusters.sizes), np.int32)
    order = np.lexsort((-clusters.sizes, clusters.strata))
    for members in np.split(order, np.flatnonzero(np.diff(clusters.strata[order])) + 1):
        heap = sorted((0, size, fold) for fold, size in enumerate(fold_sizes))
        for cluster, size in zip(members.tolist(), clusters.sizes[members].tolist(), strict=True):
            stratum_size, _, fold = heap[0]
            folds[cluster] = fold
            fold_sizes[fold] += size
            heapq.heapreplace(heap, (stratum_size + size, fold_sizes[fold], fold))
    return folds
