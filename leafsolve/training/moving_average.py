"""The exponential moving average of a net's weights, for `train.ema`."""

from collections.abc import Iterator
from contextlib import contextmanager

from leafsolve.ops import Graph, axes, runtime_scalar
from leafsolve.params import DeviceArray, ParameterStore


class MovingAverage:
    """An average with `decay`, in a tensor that is laid out like the weights of `table`."""

    def __init__(self, table: ParameterStore, decay: float) -> None:
        average = table.create_flat_tensor()
        indices = axes(table.data.shape)
        old_average, weight = average[indices], table.data[indices]
        graph = Graph("ema")
        graph.store(indices, (old_average, old_average + runtime_scalar("rate") * (weight - old_average)))
        graph.store(indices, (old_average, weight), (weight, old_average))
        self._update_program, self._swap_program = table.backend.compile(graph.ops[:1], graph.ops[1:])
        self.decay = decay
        self.arrays = {weight.name: DeviceArray(weight, weight.get_subtensor(average)) for weight in table.packed}

    def update_average(self, update_count: int) -> None:
        """Add the current weights as update number `update_count`, with bias correction for the initial zeros."""
        self._update_program(rate=(1 - self.decay) / (1 - self.decay**update_count))

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Swap the average with the net's weights within the block."""
        self._swap_program()
        try:
            yield
        finally:
            self._swap_program()
