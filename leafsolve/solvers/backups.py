"""Backs up and restores parameters on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from leafsolve.ops import Graph, Program
from leafsolve.ops.arrays import ArrayBuilder
from leafsolve.params import Parameter
from leafsolve.solvers.history import SolverState
from leafsolve.solvers.update import Update


class WeightBackups:
    """Context managers that undo temporary changes to a net's tensors. Programs are compiled on first use."""

    def __init__(self, state: SolverState) -> None:
        self._table = state.table
        self._evaluation_offsets = state.evaluation_offsets

    @contextmanager
    def preserve_statistics(self) -> Iterator[None]:
        """Restore the running statistics after the block."""
        back_up, restore = self._statistics_programs
        back_up()
        yield
        restore()

    @contextmanager
    def use_evaluated_weights(self) -> Iterator[None]:
        """Add the solver's evaluation offsets to the weights within the block."""
        if not self._evaluation_offsets:
            yield
            return
        back_up, restore, add_offsets = self._evaluation_programs
        back_up()
        add_offsets()
        try:
            with self._table.calibrate_statistics():
                yield
        finally:
            restore()

    def _compile_backup(self, parameters: Sequence[Parameter]) -> list[Program]:
        """Return a program that backs up `parameters`, and one that restores them."""
        if not parameters:
            return self._table.backend.compile([], [])
        state = SolverState(self._table)
        back_up = Update(state, parameters)
        back_up.history.backup = back_up.weight
        restore = Update(state, parameters)
        restore.weight = restore.history.backup
        return self._table.backend.compile(back_up.emit_ops(), restore.emit_ops())

    @cached_property
    def _statistics_programs(self) -> list[Program]:
        return self._compile_backup(self._table.statistics)

    @cached_property
    def _evaluation_programs(self) -> list[Program]:
        graph = Graph("evaluated weights")
        for parameter, tensor in self._evaluation_offsets.items():
            offset = ArrayBuilder(graph, parameter.data).load_tensor(tensor, tensor.shape).reshape(parameter.data.shape)
            weight = parameter.data[offset.indices]
            graph.store(offset.indices, (weight, weight + offset.value))
        return [*self._compile_backup(list(self._evaluation_offsets)), *self._table.backend.compile(graph.ops)]
