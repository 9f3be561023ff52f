"""Replaces softmax(f(Q Kᵀ)) V by blockwise attention, whose memory is linear in the sequence length.

It matches the expressions that the operators recorded, not their nodes, so f may be any sequence of elementwise
operators and reshapes that is affine in the product. The ops that it replaces are dead code, unless a node reads them.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers.blockwise_attention import BlockwiseAttention
from leafsolve.layers.graph.arrays import SampleArrayBuilder
from leafsolve.layers.graph.definition import GraphNode
from leafsolve.layers.tape import Tape
from leafsolve.ops import Expr, Index, Tensor, TracedArray, differentiate, ravel_index, to_expr, where
from leafsolve.ops.arrays import get_array_indices
from leafsolve.ops.derivatives import find_differentiable_loads
from leafsolve.ops.expr import PRIMITIVES, REDUCTIONS, apply_function, collect_nodes
from leafsolve.ops.index import Axis, collect_axes, infer_shape
from leafsolve.ops.inlining import inline_loads
from leafsolve.ops.rewriting import reindex_expr, rewrite_exprs, substitute_nodes
from leafsolve.ops.tensor import is_in_bounds

MAX_MASKED_LOGIT = -1e30  # beside an unmasked logit, its probability is exactly 0


def _is_elementwise(value: Expr) -> bool:
    """Return whether `value` has no reduction and no indirect index, so that recomputing it is cheap."""
    return not any(node.op in REDUCTIONS or len(node.children) > len(node.args) for node in collect_nodes([value]))


def _is_affine(score: Expr, product: Expr) -> bool:
    """Return whether `score` is affine in `product`, with a derivative that needs no gradient."""
    partials = [differentiate(score, load) for load in find_differentiable_loads(score)]
    return product not in set(collect_nodes(partials)) and not find_differentiable_loads(differentiate(score, product))


def _fold_constants(node: Expr) -> Expr:
    """Simplify `node`, where a logit that is masked stays masked whatever is added to it."""
    if node.op == "add" and (masks := [arg for arg in node.args if _is_masked(arg)]):
        return min(masks, key=lambda mask: mask.data)
    return apply_function(node.op, *node.args) if node.op in PRIMITIVES else node


def _is_masked(logit: Expr) -> bool:
    return logit.op == "constant" and logit.data <= MAX_MASKED_LOGIT


class AttentionFuser:
    """Fuses the attention of one trace."""

    def __init__(self, tape: Tape, builder: SampleArrayBuilder) -> None:
        self.tape = tape
        self.builder = builder
        self.sample = builder.batch_index
        self._logits: dict[Tensor, TracedArray] = {}  # by the tensor that stores their softmax
        self._copy_bias = cache(self._copy_bias_uncached)  # all blocks of a transformer share their mask

    def fuse_node(self, node: GraphNode, inputs: Sequence[Any], output: Any) -> Any:
        """Return the fused equivalent of the stored `output` of `node`, or else `output`."""
        if not (inputs and isinstance(inputs[0], TracedArray)):
            return output
        if node.op == "Softmax":
            default_axis = -1 if node.version >= 13 else 1
            if node.attributes.get("axis", default_axis) in (-1, output.ndim - 1) and output.value.op == "load":
                self._logits[output.value.data.tensor] = inputs[0]
        elif node.op == "MatMul" and (fused := self._fuse_product(*map(self.builder.to_array, inputs))) is not None:
            return fused
        return output

    def _fuse_product(self, probabilities: TracedArray, values: TracedArray) -> TracedArray | None:
        """Return `probabilities @ values` if they are a recorded softmax, with zeros for NaN or not, and fusable."""
        if not any(logits.shape[-2:] == probabilities.shape[-2:] for logits in self._logits.values()):
            return None

        def should_inline(load: Expr, stored: Expr) -> bool:
            return load.data.tensor not in self._logits and _is_elementwise(stored)

        value = inline_loads(self.tape, probabilities.value, should_inline)
        load = value.args[2] if value.op == "where" else value
        is_guarded = value is where(apply_function("isnan", load), 0, load)
        if load.op != "load" or load.data.tensor not in self._logits or not (value is load or is_guarded):
            return None
        logits = self._logits[load.data.tensor]
        key, stored_key = probabilities.indices[-1], load.indices[-1]
        if not (is_in_bounds(load) and stored_key.key == key.key and logits.shape[-1] == probabilities.shape[-1]):
            return None
        if any(key.axes & index.axes for index in load.indices[:-1]):
            return None
        element = logits.evaluate_at(*load.indices[-logits.ndim :])  # a reshape may have merged the axes of the heads
        return self.fuse_logits(TracedArray(self.builder, probabilities.shape, element), values)

    def fuse_logits(self, logits: TracedArray, values: TracedArray) -> TracedArray | None:
        """Return `softmax(logits) @ values`, or None if blockwise attention cannot compute it."""
        if (
            min(logits.ndim, values.ndim) < 2
            or min(logits.shape[-2:]) == 1
            or not self.builder.is_batched(logits.value)
        ):
            return None
        *heads, query, key = logits.indices
        position_axes = query.axes | key.axes

        def should_inline(load: Expr, stored: Expr) -> bool:
            return position_axes <= load.axes and (stored.op == "dot" or _is_elementwise(stored))

        score = inline_loads(self.tape, logits.value, should_inline)
        dots = [node for node in collect_nodes([score]) if node.op == "dot"]
        if len(dots) != 1 or [reduced.size for reduced in dots[0].data] != [values.shape[-1]]:
            return None
        (dot,) = dots
        queries, keys = sorted(dot.args, key=lambda operand: key.axes <= operand.axes)
        product = Tensor((1,))[0]  # a placeholder for `dot`
        (score,) = substitute_nodes([score], {dot: product})
        head_shape = logits.shape[:-2]
        is_broadcast = np.broadcast_shapes(head_shape, values.shape[:-2]) != head_shape
        if key.axes <= queries.axes or query.axes <= keys.axes or is_broadcast or not _is_affine(score, product):
            return None

        channel = Index.of(dot.data[0])
        head = ravel_index(heads, head_shape)
        value = values.broadcast_to((*head_shape, *values.shape[-2:])).evaluate_at(*heads, key, channel)
        q, k, v = (
            self._store_heads(element, head, channel, position)
            for element, position in ((queries, query), (keys, key), (value, key))
        )
        score, is_causal = self._extract_causal_mask(score, product, query, key)
        (score,) = rewrite_exprs([score], partial(self._prepare_load, product, logits.indices))

        def compute_score(new_product: Expr, *indices: Index) -> Expr:
            return substitute_nodes(
                [reindex_expr(score, (self.sample, *logits.indices), *indices)], {product: new_product}
            )[0]

        y = BlockwiseAttention(self.tape, q, k, v, head_shape, is_causal, 0, None, compute_score).emit_forward()
        output_shape = (*logits.shape[:-1], values.shape[-1])
        *heads, query, channel = get_array_indices(output_shape)
        element = y[self.sample, ravel_index([*heads, channel], (*head_shape, values.shape[-1])), query]
        return TracedArray(logits.builder, output_shape, element)

    def _store_heads(self, element: Expr, head: Index, channel: Index, position: Index) -> Tensor:
        """Return a sequence (N, C, L) of `element`, read from before the reshapes that split the heads."""

        def should_inline(load: Expr, stored: Expr) -> bool:
            return _is_elementwise(stored) and sum(node.op == "load" for node in collect_nodes([stored])) == 1

        indices = self.sample, head * infer_shape([channel])[0] + channel, position
        return self.tape.tensor(indices, inline_loads(self.tape, element, should_inline), order=(0, 2, 1), row_axis=0)

    @staticmethod
    def _extract_causal_mask(score: Expr, product: Expr, query: Index, key: Index) -> tuple[Expr, bool]:
        """Return `score` for the keys up to the query and True, if constants mask all later keys. Else keep it."""
        lower_values, upper_values = {}, {}
        loads = [node for node in collect_nodes([score]) if node.op == "load" and node is not product]
        query_count, key_count = infer_shape([query, key])
        for load in loads:
            if query_count == key_count and (matrix := _read_constant_matrix(load, query, key)) is not None:
                lower, upper = matrix[-1, 0], matrix[0, -1]
                if np.array_equal(matrix, np.where(np.tri(key_count, dtype=bool), lower, upper)):
                    lower_values[load], upper_values[load] = to_expr(float(lower)), to_expr(float(upper))
        lower_score, upper_score = (
            rewrite_exprs(substitute_nodes([score], constants), _fold_constants)[0]
            for constants in (lower_values, upper_values)
        )
        # With a finite mask, a query whose keys are all masked, as by padding, attends to later keys too.
        has_unmasked_key = len(lower_values) == len(loads) and not _is_masked(lower_score)
        if lower_values and _is_masked(upper_score) and (upper_score.data == -math.inf or has_unmasked_key):
            return lower_score, True
        return score, False

    def _prepare_load(self, product: Expr, indices: tuple[Index, ...], node: Expr) -> Expr:
        if node.op != "load" or node is product:
            return node
        *heads, query, key = indices
        return self._copy_bias(node, collect_axes([self.sample, *heads, key, query]))

    def _copy_bias_uncached(self, load: Expr, ordered_axes: tuple[Axis, ...]) -> Expr:
        """Return a load of a copy of what `load` reads, with `ordered_axes` in memory, as in a block of logits."""
        indices = [Index.of(axis) for axis in ordered_axes if axis in load.axes] or [Index.of(0)]
        row_axis = 0 if self.sample.axes & load.axes else None
        return self.tape.tensor(indices, load, order=tuple(range(len(indices))), row_axis=row_axis).at(*indices)


def _read_constant_matrix(load: Expr, row: Index, column: Index) -> Array | None:
    """Return the values of `load` for each `row` and `column`, if it reads a constant by those indices alone."""
    values = load.data.tensor.initial_value
    if not isinstance(values, np.ndarray) or load.axes != row.axes | column.axes or not is_in_bounds(load):
        return None
    grids = dict(zip(collect_axes([row, column]), np.indices(infer_shape([row, column]), sparse=True), strict=True))
    subscripts = (
        index.offset + sum(index.get_coefficient(axis) * grid for axis, grid in grids.items() if axis in index.axes)
        for index in load.indices
    )
    return np.asarray(values[tuple(subscripts)])
