"""Attention computed for one block of queries and one block of keys at a time, as in FlashAttention (Dao, 2022).

The softmax's row maximum and row sum are carried across blocks, and the backward pass recomputes the logits, so memory
is linear in the sequence length. That is why the backward pass is written by hand.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from leafsolve.layers.attention_blocks import plan_blocks
from leafsolve.layers.base import Gradients
from leafsolve.layers.tape import Tape
from leafsolve.ops import (
    Expr,
    Graph,
    Index,
    Loop,
    Shape,
    Tensor,
    Value,
    axes,
    axis,
    differentiate,
    dot_over,
    exp,
    max_over,
    maximum,
    ravel_index,
    sum_over,
    to_expr,
    where,
)
from leafsolve.ops.derivatives import find_differentiable_loads
from leafsolve.ops.index import collect_axes, infer_shape

MIN_FLOAT32 = float(np.finfo(np.float32).min)  # the initial row maximum: with −∞, a fully masked block would give NaN

ScoreFunction = Callable[..., Expr]  # of a dot product, and the indices of its sample, head, query and key


class BlockwiseAttention:
    """Emits attention for `queries`, `keys` and `values` of shape (N, C, L), with the heads concatenated along C.

    The indices are n (sample), h (head), d (channel of a head), c (channel), and i and j (query and key of a block).

    `score` converts a dot product to a logit, by default by scaling it. It must be affine in the dot product, with a
    derivative that needs no gradient, and each of its loads must cover a tensor.
    A query whose logits are all −∞ gives 0.
    `head_shape` is the number of heads, or the sizes of several axes of heads, which `score` indexes separately.

    With one axis of heads, `keys` and `values` may have fewer heads, each for a group of consecutive query heads.
    A `causal` query reads at most `window` keys, and none from before its sequence in `tape.positions`.
    """

    def __init__(
        self, tape: Tape, queries: Tensor, keys: Tensor, values: Tensor, head_shape: int | Shape, causal: bool,
        dropout: float, lengths: Tensor | None, score: ScoreFunction | None = None, window: int | None = None,
    ) -> None:  # fmt: skip
        self.tape = tape
        self.queries, self.keys, self.values = queries, keys, values
        batch_size, width, query_count = queries.shape
        key_count = keys.shape[2]
        self.causal, self.window = causal, window
        self.g = axis(group_size := width // keys.shape[1])
        if isinstance(head_shape, int):
            kv_head = axis(head_shape // group_size)
            self.head_indices: tuple[Index, ...] = (kv_head * group_size + self.g,)
        else:
            self.head_indices = axes(head_shape)
            kv_head = ravel_index(self.head_indices, head_shape)
        self.h = ravel_index(self.head_indices, infer_shape(self.head_indices))
        self.head_count = head_count = math.prod(infer_shape(self.head_indices))
        head_size = width // head_count
        self.score = score or (lambda product, *indices: product * head_size**-0.5)

        blocks = plan_blocks(tape, query_count, key_count, causal, window)
        self.iteration_space = blocks.iteration_space
        self.n, self.d, self.i, self.j = axes((batch_size, head_size, *blocks.shape))
        self.c = self.h * head_size + self.d
        self.kv_c = kv_head * head_size + self.d
        self.query = self.i + blocks.first_query
        self.key = self.j + blocks.first_key
        self.mask = self.key < (lengths[self.n] if lengths else key_count)
        self.mask = self._mask_by_position(self.query, self.key, self.mask)
        self.dropout_scale: Value = 1
        if dropout and tape.training:
            noise = tape.make_noise_function((batch_size, head_count, key_count, query_count))
            self.dropout_scale = where(noise(self.n, self.h, self.key, self.query) < dropout, 0, 1 / (1 - dropout))

    def _mask_by_position(self, query: Index, key: Index, value: Expr) -> Expr:
        """Return `value` where `query` may read `key`, and 0 elsewhere."""
        distance = query - key
        if self.causal:
            value = where(key <= query, value, 0)
        if self.window:  # an index comparison could be folded away, but an exported file takes longer sequences too
            value = where(to_expr(distance) < self.window, value, 0)
        if self.causal and (positions := self.tape.positions):
            value = where(distance <= positions.at(self.n, query), value, 0)
        return value

    @contextmanager
    def _loop_over_blocks(self, accumulators: dict[Tensor, float]) -> Iterator[tuple[Graph, Callable[[Expr], Expr]]]:
        """Yield the loop body, and a function that loads an accumulator's value from the previous iteration.

        `accumulators` maps each to its initial value. A single block needs no loop and no initialization.
        """
        body = Graph(self.tape.label)
        if math.prod(self.iteration_space.sizes) == 1:
            yield body, lambda load: to_expr(accumulators[load.data.tensor])
            for op in body.ops:
                self.tape.add_op(op)
            return
        yield body, lambda load: load
        for tensor, initial_value in accumulators.items():
            indices = axes(tensor.shape)
            self.tape.store(indices, (tensor[indices], initial_value))
        self.tape.add_op(Loop((), self.iteration_space, body.label).replace_body(body.ops))

    def _create_block(self) -> Expr:
        """Return the element of a new tensor for each query and key. Queries are innermost, so softmax vectorizes."""
        indices = self.n, self.h, self.i, self.j
        return Tensor(infer_shape(indices), order=(0, 1, 3, 2))[indices]

    def _store_block(self, body: Graph, value: Expr) -> Expr:
        element = self._create_block()
        body.store(element.indices, (element, value))
        return element

    def _apply_dropout(self, body: Graph, probabilities: Expr) -> Expr:
        if not isinstance(self.dropout_scale, Expr):
            return probabilities
        return self._store_block(body, probabilities * self.dropout_scale)

    def _create_row_statistic(self) -> Tensor:
        """Return a tensor with one value for each sample, head and query."""
        return Tensor((self.queries.shape[0], self.head_count, self.queries.shape[2]), order=(0, 1, 2))

    def _compute_logits(self) -> Expr:
        query = self.queries.at(self.n, self.c, self.query)
        key = self.keys.at(self.n, self.kv_c, self.key)
        logit = self.score(dot_over([self.d], query, key), self.n, *self.head_indices, self.query, self.key)
        return where(self.mask, logit, -math.inf)

    def emit_forward(self) -> Tensor:
        """Emit the forward pass, register the backward pass, and return the output."""
        n, h, d, c, i, j = self.n, self.h, self.d, self.c, self.i, self.j
        row_maxima = self._create_row_statistic()
        row_sums = self._create_row_statistic()
        weighted_sums = Tensor(self.queries.shape)
        row_max = row_maxima.at(n, h, self.query)
        row_sum = row_sums.at(n, h, self.query)
        weighted_sum = weighted_sums.at(n, c, self.query)
        initial_values = {row_maxima: MIN_FLOAT32, row_sums: 0, weighted_sums: 0}
        with self._loop_over_blocks(initial_values) as (body, load_previous):
            logits = self._store_block(body, self._compute_logits())
            running_max = maximum(load_previous(row_max), max_over([j], logits))
            stored = body.tensors([n, h, i], running_max, exp(load_previous(row_max) - running_max), order=(0, 1, 2))
            new_max, correction = (tensor[n, h, i] for tensor in stored)
            probabilities = self._store_block(body, exp(logits - new_max))
            new_sum = load_previous(row_sum) * correction + sum_over([j], probabilities)
            body.store([n, h, i], (row_max, new_max), (row_sum, new_sum))
            probabilities = self._apply_dropout(body, probabilities)
            block_sum = dot_over([j], probabilities, self.values.at(n, self.kv_c, self.key))
            body.store([n, h, d, i], (weighted_sum, load_previous(weighted_sum) * correction + block_sum))

        tape = self.tape
        (t,) = axes(weighted_sums.shape[2:])
        y = weighted_sums.create_like()
        inverse_sums = row_sums.create_like()  # not merged with the maxima, which a large finite mask would round away
        tape.store([n, h, t], (inverse_sums[n, h, t], where(row_sums[n, h, t] == 0, 0, 1 / row_sums[n, h, t])))
        tape.store([n, h, d, t], (y[n, c, t], weighted_sums[n, c, t] * inverse_sums[n, h, t]))
        tape.backward_of(y)(lambda dy: self._emit_backward(y, row_maxima, inverse_sums, dy))
        return y

    def _emit_backward(self, y: Tensor, row_maxima: Tensor, inverse_sums: Tensor, dy: Tensor) -> Gradients:
        n, h, d, c, i, j = self.n, self.h, self.d, self.c, self.i, self.j
        query, key, g, kv_c = self.query, self.key, self.g, self.kv_c
        (t,) = axes(y.shape[2:])
        row_dots = self._create_row_statistic()  # the sum over keys of each probability times its gradient
        self.tape.store([n, h, t], (row_dots[n, h, t], sum_over([d], dy[n, c, t] * y[n, c, t])))
        dq, dk, dv = (Tensor(x.shape) for x in (self.queries, self.keys, self.values))
        product = Tensor((1,))[0]  # a placeholder to differentiate by
        derivative = differentiate(self.score(product, n, *self.head_indices, query, key), product)
        has_bias = bool(find_differentiable_loads(self.score(to_expr(0), n, *self.head_indices, query, key)))
        all_dlogits = Tensor((*row_dots.shape, self.keys.shape[2]), order=(0, 1, 3, 2))
        with self._loop_over_blocks(dict.fromkeys((dq, dk, dv), 0)) as (body, load_previous):
            exponentials = exp(self._compute_logits() - row_maxima.at(n, h, query))
            probabilities = self._store_block(body, exponentials * inverse_sums.at(n, h, query))
            dprobabilities = dot_over([d], dy.at(n, c, query), self.values.at(n, kv_c, key)) * self.dropout_scale
            dlogit = probabilities * (dprobabilities - row_dots.at(n, h, query))
            dproducts = self._create_block()
            bias_stores = [(all_dlogits.at(n, h, query, key), dlogit)] if has_bias else []  # dead unless it is trained
            body.store([n, h, i, j], (dproducts, dlogit * derivative), *bias_stores)
            probabilities = self._apply_dropout(body, probabilities)
            for gradient, contribution in (
                (dv.at(n, kv_c, key), dot_over([g, i], probabilities, dy.at(n, c, query))),
                (dk.at(n, kv_c, key), dot_over([g, i], dproducts, self.queries.at(n, c, query))),
                (dq.at(n, c, query), dot_over([j], dproducts, self.keys.at(n, kv_c, key))),
            ):
                body.store(gradient.indices, (gradient, load_previous(gradient) + contribution))
        yield from ((self.queries, dq), (self.keys, dk), (self.values, dv))
        yield from self._emit_bias_gradients(all_dlogits)

    def _emit_bias_gradients(self, dlogits: Tensor) -> Gradients:
        """Yield the gradient of each tensor that `score` reads, such as a relative position bias."""
        query, key = axes(dlogits.shape[2:])
        indices = self.n, self.h, query, key
        logit = self.score(to_expr(0), self.n, *self.head_indices, query, key)
        for load in find_differentiable_loads(logit):
            broadcast_indices = [Index.of(other) for other in collect_axes(indices) if other not in load.axes]
            term = self._mask_by_position(query, key, dlogits[indices] * differentiate(logit, load))
            gradient = load.data.tensor.create_like(dtype="float32")
            self.tape.store(load.indices, (gradient.at(*load.indices), sum_over(broadcast_indices, term)))
            yield load.data.tensor, gradient
