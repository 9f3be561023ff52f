"""The passes of a user's own loop, where the number of batches in an update is known only afterwards."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from leafsolve.base.arrays import Array
from leafsolve.net.graph import NetGraph
from leafsolve.net.passes import PassInput, TrainingPasses
from leafsolve.net.statistics import MAX_CALIBRATION_BATCHES, StatisticsCalibrator
from leafsolve.net.trace import TrainingTrace
from leafsolve.params import ParameterStore


class ManualPasses(TrainingPasses):
    """Keeps the batches that `store` needs later, to pool denominators and to calibrate running statistics."""

    def __init__(self, graph: NetGraph, store: ParameterStore, seed: int, input_gradients: Sequence[str]) -> None:
        trace = TrainingTrace(graph, input_gradients=input_gradients, accumulates=True)
        super().__init__(trace, store, seed, trace.forward_ops, trace.backward_ops)
        self.latest_source: PassInput | None = None
        self._graph = graph
        self._accumulated_sources: list[PassInput] = []
        self._recent_batches: deque[Mapping[str, Array]] = deque(maxlen=MAX_CALIBRATION_BATCHES)
        store.complete_gradients = self._repeat_with_pooled_denominators
        store.calibrate_statistics = self._calibrate_statistics

    def start_pass(self, number: int, batch: Mapping[str, Array]) -> None:
        """Run the forward pass `number` on a new `batch`."""
        self.latest_source = PassInput(number, batch=batch)
        if self._store.has_evaluated_weights and self._store.statistics:
            self._recent_batches.append(batch)
        self.forward(self.latest_source)

    def backward(self, source: PassInput, is_last: bool = True) -> None:
        self._accumulated_sources[self._store.passes :] = [source]
        super().backward(source, is_last)

    def _repeat_with_pooled_denominators(self) -> None:
        """Replace the sum of several passes' gradients by one whose mean is that of a single, larger batch."""
        store = self._store
        sources = self._accumulated_sources[: store.passes]
        is_complete = len(sources) < 2 or sources[-1].pooled_passes == len(sources)
        if is_complete or not self.trace.denominator_sums or store.has_assigned_gradients:
            return
        assert self.latest_source
        store.discard_gradients()
        with store.preserve_statistics():
            for source in self.pool_denominators(sources):
                self.forward(source)
                self.backward(source)
            if self.latest_source.number != sources[-1].number:  # its backward pass is still to come
                self.forward(self.latest_source)

    @cached_property
    def _calibrator(self) -> StatisticsCalibrator:
        return StatisticsCalibrator(self._graph, self._store, self._seed)

    def _calibrate_statistics(self) -> AbstractContextManager[None]:
        return self._calibrator.use_statistics(self._recent_batches) if self._recent_batches else nullcontext()
