"""Clusters of samples that must stay on one side of a split.

A cluster array has an index from 0 for each sample, or `SINGLE` for a sample that is in no cluster.
"""

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.splits.hashing import iterate_chunks

SINGLE = -1


def cluster_equal_keys(keys: Array, ignored_key: np.uint64 | None = None) -> Array:
    """Return the clusters of samples whose `keys` are equal, and are not `ignored_key`."""
    repeated_keys = _find_repeated_keys(keys)
    repeated_keys = repeated_keys[repeated_keys != ignored_key]
    if not len(repeated_keys):
        return np.broadcast_to(np.int32(SINGLE), len(keys))
    clusters = np.empty(len(keys), np.int32)
    for chunk in iterate_chunks(len(keys)):
        indices = np.searchsorted(repeated_keys, keys[chunk]).clip(max=len(repeated_keys) - 1)
        clusters[chunk] = np.where(repeated_keys[indices] == keys[chunk], indices, SINGLE)
    return clusters


def _find_repeated_keys(keys: Array) -> Array:
    sorted_keys = np.sort(keys)
    is_second = sorted_keys[1:] == sorted_keys[:-1]
    is_second[1:] &= ~is_second[:-1]
    return np.asarray(sorted_keys[1:][is_second])


def merge_clusters(first: Array, second: Array) -> Array:
    """Return the connected components of samples that share a cluster in `first` or in `second`."""
    offset = int(first.max()) + 1
    node_count = offset + int(second.max()) + 1
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    in_both = (first != SINGLE) & (second != SINGLE)
    for edge in np.unique(first[in_both].astype(np.int64) * node_count + second[in_both] + offset).tolist():
        first_root, second_root = map(find_root, divmod(edge, node_count))
        parents[second_root] = first_root
    roots = np.array([*map(find_root, range(node_count)), SINGLE], np.int32)
    return np.asarray(roots[np.where((first == SINGLE) & (second != SINGLE), second + offset, first)])


def spread_over_clusters(values: Array, clusters: Array) -> Array:
    """Return `values` with each cluster's maximum for all of its samples. Of a mask, that is whether any is set."""
    is_clustered = clusters != SINGLE
    maxima = np.full(clusters.max() + 1, values.min())
    np.maximum.at(maxima, clusters[is_clustered], values[is_clustered])
    result = values.copy()
    result[is_clustered] = maxima[clusters[is_clustered]]
    return result


def measure_clusters(clusters: Array) -> tuple[int, int]:
    """Return the number of clusters, with each single sample counted as one, and the size of the largest."""
    sizes = np.bincount(clusters[clusters != SINGLE])
    return int(np.count_nonzero(sizes) + len(clusters) - sizes.sum()), int(sizes.max(initial=1))
