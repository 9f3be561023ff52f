"""Measures running statistics again, for weights other than those that were trained, such as an average."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from leafsolve.base.arrays import Array, ChannelScaling
from leafsolve.base.ranks import Shard
from leafsolve.net.graph import NetGraph
from leafsolve.net.trace import Trace
from leafsolve.params import ParameterStore

MAX_CALIBRATION_BATCHES = 50


class StatisticsCalibrator:
    """Runs training passes of `graph` that change nothing but the running statistics in `store`.

    A BatchNorm takes the mean over the batches, as `torch.optim.swa_utils.update_bn` does.
    """

    def __init__(
        self, graph: NetGraph, store: ParameterStore, seed: int, shard: Shard | None = None,
        pixel_scaling: Mapping[str, ChannelScaling] = {},
    ) -> None:  # fmt: skip
        batch_size = shard and len(shard.computed_range)
        self._trace = Trace(graph, True, batch_size, shard=shard, pixel_scaling=pixel_scaling, is_calibrating=True)
        self._store = store
        self._seed = seed
        (self._program,) = store.backend.compile(self._trace.tape.take_ops())

    @contextmanager
    def use_statistics(self, batches: Iterable[Mapping[str, Array]]) -> Iterator[None]:
        """Give the net the statistics of `batches` at its current weights, within the block."""
        with self._store.preserve_statistics():
            for batch_number, batch in enumerate(batches, 1):
                self._trace.upload_batches(self._store.backend, batch)
                self._program(seed=self._seed, draw=batch_number)
            yield
