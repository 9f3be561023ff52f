"""Runs a net's forward and backward passes, for `train` and for a user's own loop."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from leafsolve.base.arrays import Array
from leafsolve.net.trace import TrainingTrace
from leafsolve.ops import Op, Program, Tensor
from leafsolve.params import ParameterStore


class PassInput(NamedTuple):
    """What a pass runs on: `batch`, or else the batch already in `slot`."""

    number: int  # keys random layers
    slot: int = 0
    batch: Mapping[str, Array] | None = None
    pooled_passes: int = 0  # see `TrainingTrace`


class TrainingPasses:
    """Compiles each of `phases` to a program. The last is the backward pass, or both passes if it is the only one."""

    def __init__(self, trace: TrainingTrace, store: ParameterStore, seed: int, *phases: Sequence[Op]) -> None:
        self.trace = trace
        self._store = store
        self._seed = seed
        *self._forward_programs, self._backward_program = store.backend.compile(*phases)

    def _get_scalars(self, source: PassInput) -> dict[str, int]:
        return {"slot": source.slot, "seed": self._seed, "draw": source.number, "pooled_passes": source.pooled_passes}

    def _upload_batch(self, source: PassInput) -> None:
        if source.batch:
            self.trace.upload_batches(self._store.backend, source.batch)

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if shard := self.trace.tape.shard:
            backend = self._store.backend
            backend.write(tensor, shard.sum_over_ranks(backend.read(tensor)), copy=False)

    def forward(self, source: PassInput) -> None:
        """Run the forward pass."""
        self._upload_batch(source)
        for program in self._forward_programs:
            program(**self._get_scalars(source))

    def backward(self, source: PassInput, is_last: bool = True) -> None:
        """Add to the gradients. If this `is_last` pass of an update, sum them over the ranks."""
        store = self._store
        store.replays[store.passes :] = [partial(self._replay_pass, source, is_last)]
        self._backward_program(**self._get_scalars(source), adds=store.begin_pass())
        if is_last:
            self._sum_over_ranks(store.trained_gradients)

    def _replay_pass(self, source: PassInput, is_last: bool) -> float:
        self.forward(source)
        self.backward(source, is_last)
        return float(self._store.backend.read(self.trace.losses)[source.slot])

    @cached_property
    def _counting_program(self) -> Program:
        return self._store.backend.compile(self.trace.build_counting_ops())[0]

    def pool_denominators(self, sources: Sequence[PassInput]) -> Sequence[PassInput]:
        """Return `sources`, which form one update, set to divide each loss by its mean denominator over them all."""
        if not self.trace.denominator_sums:
            return sources
        for index, source in enumerate(sources):
            self._upload_batch(source)
            self._counting_program(**self._get_scalars(source), adds=index > 0)
        self._sum_over_ranks(self.trace.denominator_sums)
        return [source._replace(pooled_passes=len(sources)) for source in sources]
