"""Gives a layer the samples of all MPI ranks. Each rank runs it on the whole batch, and keeps its own outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.ranks import Shard
from leafsolve.layers.tape import Tape
from leafsolve.ops import DType, Tensor

HostFunction = Callable[[Array], Array]


class BatchGatherer:
    """Converts tensors between the samples of `shard` and the whole batch, with gradients."""

    def __init__(self, tape: Tape, shard: Shard) -> None:
        self._tape = tape
        self._shard = shard

    def gather_samples(self, x: Tensor) -> Tensor:
        """Return the concatenation of every rank's `x`."""
        sum_over_ranks = self._shard.sum_over_ranks
        return self._emit_resize(
            x,
            self._shard.batch_size,
            forward=lambda local: sum_over_ranks(self._pad_array(local)),
            backward=lambda gradient: self._slice_array(sum_over_ranks(gradient)),
        )

    def select_samples(self, x: Tensor) -> Tensor:
        """Return this rank's samples of the whole batch `x`."""
        return self._emit_resize(x, len(self._shard.computed_range), self._slice_array, self._pad_array)

    @contextmanager
    def suspend_sharding(self) -> Iterator[None]:
        """Make layers emit their ops as for a single process, within the block."""
        self._tape.shard = None
        try:
            yield
        finally:
            self._tape.shard = self._shard

    def _slice_array(self, whole: Array) -> Array:
        return np.asarray(whole[self._shard.computed_range])

    def _pad_array(self, local: Array) -> Array:
        whole = np.zeros((self._shard.batch_size, *local.shape[1:]), local.dtype)
        whole[self._shard.computed_range] = local
        return whole

    def _emit_resize(self, x: Tensor, batch_size: int, forward: HostFunction, backward: HostFunction) -> Tensor:
        tape = self._tape
        y = x.create_like(shape=(batch_size, *x.shape[1:]))
        tape.call_host(lambda array: [forward(array)], [x], [y])
        if not y.dtype.is_integer:
            dx = x.create_like(dtype=DType.FLOAT32)
            tape.backward_of(y)(lambda dy: [(x, tape.call_host(lambda array: [backward(array)], [dy], [dx])[0])])
        return y
