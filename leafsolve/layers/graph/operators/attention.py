"""The operators Attention and RotaryEmbedding."""

import math

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.attention_fusion import AttentionFuser
from leafsolve.layers.graph.context import Context
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.ops import detach


def _split_heads(x: Operand, head_count: int | None, attribute: str) -> Operand:
    """Return `x` with the axes (batch, head, position, channel). Without a head axis, `head_count` is required."""
    if x.ndim == 4 and head_count in (None, 0, x.shape[1]):
        return x
    if x.ndim != 3 or not head_count or x.shape[2] % head_count:
        raise OptionError(f"{attribute} {head_count} does not match an input of shape {x.shape}")
    return x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)


def _merge_heads(x: Operand) -> Operand:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def _repeat_heads(x: Operand, head_count: int) -> Operand:
    """Repeat each head of the keys or values `x` for its group of query heads."""
    if x.shape[1] == head_count:
        return x
    batch_size, group_count, *head_shape = x.shape
    repeated = np.broadcast_to(x[:, :, None], (batch_size, group_count, head_count // group_count, *head_shape))
    return repeated.reshape(batch_size, head_count, *head_shape)


def _convert_mask(mask: Operand, is_boolean: bool, key_count: int) -> Operand:
    """Return `mask` as a term of the logits. Keys beyond its last axis are masked."""
    bias = np.where(mask, 0, -math.inf) if is_boolean else mask
    if mask.shape[-1] >= key_count:
        return bias
    return np.concatenate([bias, np.full((*mask.shape[:-1], key_count - mask.shape[-1]), -math.inf)], axis=-1)


def _compute_probabilities(logits: Operand) -> Operand:
    """Return the softmax over the last axis, with zeros for a row that is fully masked."""
    maxima = detach(logits.max(-1, keepdims=True))
    exponentials: Operand = np.where(logits == -math.inf, 0, np.exp(logits - maxima)).copy()
    sums = exponentials.sum(-1, keepdims=True)
    return exponentials / np.where(sums == 0, 1, sums)


@register("Attention")
def attend(
    q: Operand, k: Operand, v: Operand, mask: Operand = None, past_key: Operand = None, past_value: Operand = None,
    key_lengths: Operand = None, /, *, context: Context, is_causal: int = 0, kv_num_heads: int | None = None,
    left_window_size: int = -1, q_num_heads: int | None = None, qk_matmul_output_mode: int = 0,
    right_window_size: int = -1, scale: float | None = None, softcap: float = 0.0, softmax_precision: int = 1,
) -> tuple[Operand, Operand, Operand, Operand]:  # fmt: skip
    """Return the output, the keys and values with their past, and the stage `qk_matmul_output_mode` of the logits."""
    if (past_key is None) != (past_value is None) or not (past_key is None or key_lengths is None):
        raise OptionError("past_key and past_value must be given together, and without nonpad_kv_seqlen")
    if qk_matmul_output_mode not in range(4):
        raise OptionError(f"qk_matmul_output_mode must be from 0 to 3, got {qk_matmul_output_mode}")
    queries = _split_heads(context.to_array(q), q_num_heads, "q_num_heads")
    keys, values = (_split_heads(context.to_array(x), kv_num_heads, "kv_num_heads") for x in (k, v))
    if past_key is not None:
        keys, values = np.concatenate([past_key, keys], axis=2), np.concatenate([past_value, values], axis=2)
    _, head_count, query_count, head_size = queries.shape
    key_count = keys.shape[2]

    products = queries @ _repeat_heads(keys, head_count).swapaxes(2, 3) * (head_size**-0.5 if scale is None else scale)
    logits = capped = np.tanh(products / softcap) * softcap if softcap > 0 else products
    if mask is not None:
        logits = logits + _convert_mask(mask, context.input_dtypes[3] == np.bool_, key_count)
    first_query: Operand = 0 if past_key is None else past_key.shape[2]
    if key_lengths is not None:
        key_lengths = key_lengths[:, None, None, None]
        logits = np.where(np.arange(key_count) < key_lengths, logits, -math.inf)
        first_query = key_lengths - query_count
    for sign, window_size in ((1, 0 if is_causal else right_window_size), (-1, left_window_size)):
        if window_size >= 0:
            distances = np.arange(key_count) - np.arange(query_count)[:, None] - first_query
            logits = np.where(sign * distances <= window_size, logits, -math.inf)

    probabilities = _compute_probabilities(logits)
    repeated_values = _repeat_heads(values, head_count)
    y = AttentionFuser(context.tape, context.builder).fuse_logits(logits, repeated_values)
    if y is None:
        y = probabilities @ repeated_values
    stages = products, capped, logits, probabilities
    return _merge_heads(y) if q.ndim == 3 else y, keys, values, stages[qk_matmul_output_mode]


@register("RotaryEmbedding")
def rotate_pairs(
    x: Operand, cos: Operand, sin: Operand, positions: Operand = None, /, *, context: Context, interleaved: int = 0,
    num_heads: int | None = None, rotary_embedding_dim: int = 0,
) -> Operand:  # fmt: skip
    heads = _split_heads(x, num_heads, "num_heads")
    pair_count, remainder = divmod(rotary_embedding_dim or heads.shape[3], 2)
    if remainder or cos.shape[-1] != pair_count:
        raise OptionError(f"cos_cache of shape {cos.shape} does not match {2 * pair_count + remainder} channels")
    if positions is not None:
        cos, sin = (context.take(cache, positions, 0) for cache in (cos, sin))
    cos, sin = cos[:, None], sin[:, None]
    rotated = heads[..., : 2 * pair_count]
    a, b = (
        (rotated[..., ::2], rotated[..., 1::2])
        if interleaved
        else (rotated[..., :pair_count], rotated[..., pair_count:])
    )
    y = np.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2).reshape(rotated.shape)
    if rotated.shape != heads.shape:
        y = np.concatenate([y, heads[..., 2 * pair_count :]], axis=-1)
    return _merge_heads(y) if x.ndim == 3 else y
