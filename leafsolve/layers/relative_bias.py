"""A learned bias of attention logits, by the distance from the query to the key (Raffel et al., 2020)."""

import math

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers.blockwise_attention import ScoreFunction
from leafsolve.layers.tape import Tape
from leafsolve.ops import DType, Expr, Index, Shape, Tensor, axes

MAX_RELATIVE_DISTANCE = 128  # from which on distances share the last bucket, as in T5 and MPNet


def compute_relative_buckets(offsets: Array, bucket_count: int) -> Array:
    """Return the bucket of each of the `offsets` of a key from its query.

    Each direction has half of the buckets: half of those for one distance each, and the others on a logarithmic scale.
    """
    distances, exact_count = np.abs(offsets), bucket_count // 4
    scaled = (
        np.log2(np.maximum(distances / exact_count, 1)) * exact_count / math.log2(MAX_RELATIVE_DISTANCE / exact_count)
    )
    buckets = np.minimum(np.minimum(distances, exact_count) + scaled.astype(int), 2 * exact_count - 1)
    return np.asarray(buckets + (offsets > 0) * 2 * exact_count)


def create_relative_score(tape: Tape, table: Tensor, query_shape: Shape, key_count: int) -> ScoreFunction:
    """Return the scaled dot product plus the entry of `table`, (buckets, heads), for the key's offset."""
    (bucket_count, head_count), (_, width, query_count) = table.shape, query_shape
    h, query, key, shifted = axes((head_count, query_count, key_count, query_count + key_count - 1))
    max_offset = max(query_count, key_count) - 1
    all_buckets = Tensor.constant(compute_relative_buckets(np.arange(-max_offset, max_offset + 1), bucket_count))
    bucket = all_buckets.at(shifted - tape.first_position + max_offset - (query_count - 1))
    buckets = tape.tensor([shifted], bucket, dtype=DType.INT32, row_axis=None)
    by_offset = tape.tensor([h, shifted], table[buckets[shifted], h], order=(0, 1), row_axis=None)
    bias = tape.tensor([h, query, key], by_offset[h, key - query + query_count - 1], order=(0, 2, 1), row_axis=None)

    def compute_score(product: Expr, n: Index, h: Index, query: Index, key: Index) -> Expr:
        return product * math.pow(width // head_count, -0.5) + bias.at(h, query, key)

    return compute_score
