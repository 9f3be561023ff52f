"""Causal attention over the keys and values that the passes of incremental decoding keep in a cache.

The cache is divided into blocks, and a pass computes only those that its queries can read. So its cost follows the
position rather than the size of the cache.
"""

import math

from leafsolve.layers.blockwise_attention import ScoreFunction
from leafsolve.layers.tape import Tape
from leafsolve.ops import Graph, Index, Tensor, axes, dot_over, exp, max_over, sum_over, to_expr, where
from leafsolve.ops.expr import apply_function

MAX_BLOCK_SIZE = 128


def update_kv_cache(tape: Tape, x: Tensor, head_size: int) -> Tensor:
    """Write `x` from `tape.first_position` on into a cache of (samples, heads, positions, channels), and return it."""
    n, h, t, d = indices = axes((x.shape[0], x.shape[1] // head_size, x.shape[2], head_size))
    block_size = min(tape.context_length, MAX_BLOCK_SIZE)
    capacity = math.ceil(tape.context_length / block_size) * block_size
    cache = tape.get_cache((x.shape[0], x.shape[1] // head_size, capacity, head_size), order=(0, 1, 2, 3))
    tape.store(indices, (cache.at(n, h, tape.first_position + t, d), x[n, h * head_size + d, t]))
    return cache


def attend_to_cache(
    tape: Tape, queries: Tensor, keys: Tensor, values: Tensor, score: ScoreFunction | None, window: int | None
) -> Tensor:
    """Return the attention of `queries`, (N, C, L), over the caches `keys` and `values`.

    `score` and `window` are as in `BlockwiseAttention`. The indices are n (sample), k (key head), g (query head of its
    group), d (channel of a head), i (query), b (block) and j (key of a block).
    """
    batch_size, width, query_count = queries.shape
    _, key_head_count, capacity, head_size = keys.shape
    group_size, block_size = width // head_size // key_head_count, min(capacity, MAX_BLOCK_SIZE)
    block_count = capacity // block_size
    span = min(math.ceil(((window or capacity) + query_count - 2) / block_size) + 1, block_count)  # in blocks
    n, k, g, d, i = axes((batch_size, key_head_count, group_size, head_size, query_count))
    b, j, offset = axes((block_count, block_size, span))
    h, key = k * group_size + g, b * block_size + j
    last_block = apply_function("floor", (to_expr(tape.first_position) + (query_count - 1)) / block_size)
    used_block = Index.of(last_block) - offset  # a store to a negative one is skipped, with all that it computes

    graph = Graph(tape.label)  # unlike the tape, it keeps a mask and its contraction in one op
    distance = to_expr(tape.first_position) + to_expr(i) - to_expr(key)
    is_visible = (distance >= 0) & (distance < window) if window else distance >= 0
    product = dot_over([d], queries[n, h * head_size + d, i], keys[n, k, key, d])
    logit = score(product, n, h, i, key) if score else product * head_size**-0.5
    logits = Tensor.row_major((batch_size, key_head_count, group_size, block_count, block_size, query_count))
    graph.store([n, k, g, b, j, i], (logits[n, k, g, b, j, i], where(is_visible, logit, -math.inf)))

    used_logit = logits.at(n, k, g, used_block, j, i)
    block_maxima, block_sums = (Tensor.row_major((*logits.shape[:3], block_count, query_count)) for _ in range(2))
    graph.store([n, k, g, offset, i], (block_maxima.at(n, k, g, used_block, i), max_over([j], used_logit)))
    row_max = max_over([offset], block_maxima.at(n, k, g, used_block, i, fill=-math.inf))
    row_maxima = graph.tensor([n, k, g, i], row_max, order=(0, 1, 2, 3), row_axis=None)
    weights = logits.create_like()
    used_weight = weights.at(n, k, g, used_block, j, i)
    graph.store([n, k, g, offset, j, i], (used_weight, exp(used_logit - row_maxima[n, k, g, i])))
    graph.store([n, k, g, offset, i], (block_sums.at(n, k, g, used_block, i), sum_over([j], used_weight)))
    row_sum = sum_over([offset], block_sums.at(n, k, g, used_block, i))
    row_sums = graph.tensor([n, k, g, i], row_sum, order=(0, 1, 2, 3), row_axis=None)

    is_used = (to_expr(b) <= last_block) & (to_expr(b) > last_block - span)
    block_output = where(is_used, dot_over([j], weights[n, k, g, b, j, i], values[n, k, key, d]), 0)
    block_outputs = graph.tensor([n, k, b, i, g, d], block_output, order=(0, 1, 2, 3, 4, 5), row_axis=None)
    total = sum_over([b], block_outputs[n, k, b, i, g, d], limit=last_block + 1)
    y = Tensor(queries.shape)
    graph.store([n, k, g, d, i], (y[n, h * head_size + d, i], total / row_sums[n, k, g, i]))
    for op in graph.ops:
        tape.add_op(op)
    return y
