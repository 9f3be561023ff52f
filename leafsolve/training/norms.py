"""The L2 norms of each layer's weights, gradients and update, for `train.log_norms`."""

import math
from collections.abc import Callable

from leafsolve.ops import Tensor, axis
from leafsolve.params import ParameterStore
from leafsolve.solvers.history import SolverState
from leafsolve.solvers.update import Update
from leafsolve.storage.run_files import NORM_TYPES


class NormMeter:
    """Computes the norms of the trained weights of `table` on the device."""

    def __init__(self, table: ParameterStore) -> None:
        self._table = table
        self._norms = Tensor.row_major((len(NORM_TYPES), len(table.trained)), persistent=True)
        state = SolverState(table)
        before, after = Update(state), Update(state)
        before.history.weight = before.weight
        weight_axis = axis(len(table.trained))
        for row, values in enumerate((after.weight, after.gradient, after.weight - after.history.weight)):
            norm = after.compute_tensor_norms(values)[weight_axis]
            after.graph.store([weight_axis], (self._norms[row, weight_axis], norm))
        self._copy_weights, self._compute_norms = table.backend.compile(before.emit_ops(), after.emit_ops())

    def measure_step(self, run_step: Callable[[], None]) -> dict[str, float]:
        """Call `run_step`, and return its norms under the keys `<norm type>/<layer>`."""
        self._copy_weights()
        run_step()
        self._compute_norms(passes=max(self._table.previous_passes, 1))
        layer_norms: dict[str, float] = {}
        for norm_type, norms in zip(NORM_TYPES, self._table.backend.read(self._norms).tolist(), strict=True):
            for weight, norm in zip(self._table.trained, norms, strict=True):
                key = f"{norm_type}/{weight.name.rpartition('.')[0]}"
                layer_norms[key] = math.hypot(layer_norms.get(key, 0), norm)
        return layer_norms
