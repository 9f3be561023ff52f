"""The graph that layers emit their ops on. It adds the training mode, MPI ranks, index checks and random numbers."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.ranks import Shard
from leafsolve.ops import Expr, Index, Shape, Tensor, axes, log, ravel_index, runtime_scalar, sqrt, where
from leafsolve.ops.autodiff_graph import AutodiffGraph
from leafsolve.ops.expr import apply_function, random_uniform


class IndexConstraint(NamedTuple):
    """The values that a layer accepts in an input that it uses as an index."""

    limit: int  # exclusive
    ignored_value: int | None
    layer_name: str
    min_value: int = 0  # 1 for sequence lengths


class Tape(AutodiffGraph):
    """Records one pass of a net.

    Args:
        training: Whether it is a training pass.
        shard: This rank's part of each batch in an MPI job.
        context_length: If positive, a pass decodes the positions from `first_position` on, and layers cache up to this
            many positions between passes. Those after the run-time scalar `last_index` of a pass are padding.
        noise_shapes: Those of the untruncated pass, so that truncating the sequences changes no random sample.
        is_calibrating: Whether running statistics are the mean over the passes so far, which `draw` counts from 1.
        caches: The persistent tensors of another tape, such as one for prompts, to share with it.
    """

    def __init__(
        self, training: bool, shard: Shard | None = None, context_length: int = 0,
        noise_shapes: Mapping[str, Sequence[int]] = {}, is_calibrating: bool = False,
        caches: dict[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.training = training
        self.shard = shard
        self.context_length = context_length
        self.first_position = Index.of(runtime_scalar("position") if context_length else 0)
        self.caches = {} if caches is None else caches
        self.positions: Tensor | None = None  # (N, L), if samples are packed: each token's index within its sequence
        self.position_mask: Tensor | None = None  # (N, L): 0 at the unused positions, which projections skip
        self.noise_shapes = dict(noise_shapes)  # by the name of the random stream
        self.is_calibrating = is_calibrating
        self.is_frozen = False  # whether the weights of the current layer are frozen
        self.is_exporting = False  # if so, the structure of the ops should not depend on the sequence length
        self.member_count = 1  # of an ensemble, whose members are each compared with the targets
        self.index_constraints: list[tuple[Tensor, IndexConstraint]] = []
        self.soft_labels: dict[Tensor, str] = {}  # the name of a layer that reads each as probabilities
        self.all_reducing_labels: set[str] = set()  # of the layers that call `across_ranks`
        self._unfilled_sources: dict[Tensor, Tensor] = {}  # by the result of `fill_padding`
        self._reshape_sources: dict[Tensor, Tensor] = {}
        self._noise_counts: Counter[str] = Counter()  # calls of `make_noise_function` so far, by layer
        self._cache_counts: Counter[str] = Counter()  # and those of `get_cache`

    def get_position(self, n: Index, t: Index) -> Index:
        """Return the position within its sequence of index `t` of sample `n`, which may be packed or being decoded."""
        return Index.of(self.positions[n, t]) if self.positions else self.first_position + t

    def get_cache(self, shape: Shape, **attributes: Any) -> Tensor:
        """Return the current layer's next persistent tensor, which tapes with the same `caches` share."""
        self._cache_counts[self.label] += 1
        name = f"{self.label} {self._cache_counts[self.label]}"
        return self.caches.setdefault(name, Tensor(shape, persistent=True, **attributes))

    def reshape(self, x: Tensor, shape: Sequence[int], **attributes: Any) -> Tensor:
        y = super().reshape(x, shape, **attributes)
        if y is not x and y.shape[:1] == x.shape[:1] and y.dtype is x.dtype:
            self._reshape_sources.setdefault(y, x)
        return y

    def get_reshape_source(self, x: Tensor) -> Tensor:
        """Return the earliest tensor from which reshapes that preserve the samples and the gradient lead to `x`."""
        while x in self._reshape_sources and x not in self.custom_gradients:
            x = self._reshape_sources[x]
        return x

    def batch_size(self, x: Tensor) -> int:
        """Return the global batch size. In an MPI job, `x` holds only this rank's samples."""
        return self.shard.batch_size if self.shard else x.shape[0]

    def across_ranks(self, *sums: Tensor) -> list[Tensor]:
        """Convert `sums` over this rank's samples, which must have one shape, to sums over the global batch."""
        self.all_reducing_labels.add(self.label)
        if (shard := self.shard) is None:
            return list(sums)
        outputs = [local_sum.create_like(dtype="float32") for local_sum in sums]
        totals = self.call_host(lambda *arrays: list(shard.sum_over_ranks(np.stack(arrays))), sums, outputs)
        if self.is_recording:
            self.backward_of(*totals)(lambda *gradients: zip(sums, self.across_ranks(*gradients), strict=True))
        return totals

    def expect_classes(self, tensor: Tensor, count: int, ignored: int | None = None) -> None:
        """Declare that `tensor` holds integers below `count`, or `ignored`. Data is then validated, and is int32."""
        source = self.get_reshape_source(tensor)
        source = self.get_reshape_source(self._unfilled_sources.get(source, source))
        self.index_constraints.append((source, IndexConstraint(count, ignored, self.label)))

    def expect_probabilities(self, tensor: Tensor) -> None:
        """Declare that `tensor` is a distribution over axis 1. Data is then validated."""
        self.soft_labels.setdefault(self._unfilled_sources.get(tensor, tensor), self.label)

    def expect_lengths(self, lengths: Tensor, max_length: int) -> Tensor:
        """Declare that `lengths` holds integers from 1 to `max_length`, and return it with shape (N,)."""
        self.index_constraints.append((lengths, IndexConstraint(max_length + 1, None, self.label, min_value=1)))
        return self.reshape(lengths, lengths.shape[:1])

    def fill_padding(self, x: Tensor, lengths: Tensor, value: float = 0.0) -> Tensor:
        """Return `x` with `value` beyond each sample's entry of `lengths`. The last axis has the positions."""
        n, *_, position = indices = axes(x.shape)
        y = self.tensor(indices, where(position < lengths[n], x[indices], value), dtype=x.dtype, order=x.order)
        self._unfilled_sources[y] = x
        return y

    def gather(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        y = super().gather(x, axis, index)
        self.expect_classes(index, x.shape[axis])
        return y

    def recur(
        self, step: Callable[..., Sequence[Tensor]], *initial: Tensor | Shape, length: int, reverse: bool = False
    ) -> list[Tensor]:
        if not self.context_length:
            return super().recur(step, *initial, length=length, reverse=reverse)
        # Incremental decoding: continue from the states that the previous pass cached.
        caches = [self.get_cache(state.shape if isinstance(state, Tensor) else state) for state in initial]
        start_states = []
        for cache, state in zip(caches, initial, strict=True):
            indices = axes(cache.shape)
            initial_value = state[indices] if isinstance(state, Tensor) else 0
            start_states.append(self.tensor(indices, where(self.first_position > 0, cache[indices], initial_value)))
        new_states = super().recur(step, *start_states, length=length)
        last_index = runtime_scalar("last_index") if length > 1 else 0
        for cache, state in zip(caches, new_states, strict=True):
            indices = axes(cache.shape)
            self.store(indices, (cache[indices], state[*indices, last_index]))
        return new_states

    def make_noise_function(self, shape: Sequence[int], row_axis: int | None = 0) -> Callable[..., Expr]:
        """Return a function from indices into `shape` to uniform random samples in [0, 1).

        The samples depend on the seed, the pass, the layer's name and its number of earlier calls. They are indexed
        by the global batch along `row_axis`, so they do not depend on the number of ranks.
        """
        call_count = self._noise_counts[self.label]
        self._noise_counts[self.label] += 1
        stream_name = f"{self.label} {call_count}" if call_count else self.label
        shape = self.noise_shapes.setdefault(stream_name, shape)
        keys = (
            runtime_scalar(partial(_derive_random_key, stream_name, 0)),
            runtime_scalar(partial(_derive_random_key, stream_name, 1)),
        )
        dims = sorted(range(len(shape)), key=lambda dim: dim != row_axis)  # the batch axis first
        offset = 0
        if self.shard and row_axis is not None:
            offset = self.shard.computed_range.start * (math.prod(shape) // shape[row_axis])

        def sample_at(*indices: Index) -> Expr:
            counter = ravel_index([indices[dim] for dim in dims], [shape[dim] for dim in dims])
            return random_uniform(counter + offset, keys)

        return sample_at

    def uniform(self, shape: Sequence[int], row_axis: int | None = 0) -> Tensor:
        """Return uniform random samples in [0, 1). `row_axis` is the batch axis of `shape`, or None."""
        return self.map(shape, self.make_noise_function(shape, row_axis), row_axis=row_axis)

    def normal(self, shape: Sequence[int], row_axis: int | None = 0) -> Tensor:
        """Return standard normal samples, by the Box–Muller transform. `row_axis` is the batch axis, or None."""
        u = self.uniform(shape, row_axis)
        v = self.uniform(shape, row_axis)
        return self.elementwise(lambda u, v: sqrt(-2 * log(1 - u)) * apply_function("cos", 2 * math.pi * v), u, v)


def _derive_random_key(stream_name: str, key_index: int, scalars: Mapping[str, Any]) -> int:
    """Return a 24-bit key from the run-time seed and pass number."""
    text = f"{scalars['seed']} {scalars['draw']} {key_index} {stream_name}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=3).digest())
