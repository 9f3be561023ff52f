"""The baseline forecast as ONNX nodes. Each function mirrors one of `leafsolve.data.sequences.baseline`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from leafsolve.data.sequences.baseline import (
    LIKELIHOOD_POWER,
    MAX_LOG_GROWTH,
    MIN_SQUARED_ERROR,
    Baseline,
    build_filter_bank,
)
from leafsolve.data.sequences.forecast import ForecastOptions

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph


class BaselineEmitter:
    """Emits nodes on float64 windows of shape (N × targets, length)."""

    def __init__(self, graph: OnnxGraph, options: ForecastOptions, baseline: Baseline) -> None:
        self._graph = graph
        self._options = options
        self._min_mask = np.arange(options.length - 1) >= options.length - baseline.min_length
        bank = build_filter_bank(tuple(baseline.seasons), options.length, options.horizon)
        self._whitening, self._gains = graph.add_constant(bank.whitening), graph.add_constant(bank.gains)
        self._log_stds = graph.add_constant(bank.log_stds, np.float64)

    def emit_output_scaling(self, columns: str) -> tuple[str, str]:
        """Return the (N, targets, 1) factor and (N, targets, horizon) offset for (N, columns, length) `columns`."""
        graph, options = self._graph, self._options
        windows = graph.add_reshape(graph.add_slice(columns, 1, 0, options.targets), -1, options.length)
        is_changed = self._emit("Sign", self._emit("Abs", self._emit_differences(windows)))
        mask = self._emit("Sign", self._emit("CumSum", is_changed, graph.add_constant(1, np.int64)))
        mask = self._emit("Max", mask, graph.add_constant(self._min_mask, np.float64))
        naive_errors = graph.add_reshape(self._emit_naive_error(windows, mask), -1, options.targets, 1)
        floors = graph.add_constant(np.array(options.floors[: options.targets])[:, None], np.float64)
        forecasts = self._emit_forecasts(windows, self._emit_reversed(mask))
        offset = graph.add_reshape(forecasts, -1, options.targets, options.horizon)
        return self._emit("Add", naive_errors, floors), offset

    def _emit(self, operator: str, *inputs: str | float, **attributes: object) -> str:
        names = (value if isinstance(value, str) else self._graph.add_constant(value, np.float64) for value in inputs)
        return self._graph.add_node(operator, *names, domain=None, **attributes)

    def _emit_sum(self, x: str, axis: int) -> str:
        return self._emit("ReduceSum", x, self._graph.add_integers(axis))

    def _emit_differences(self, windows: str, lag: int = 1) -> str:
        later = self._graph.add_slice(windows, 1, lag, self._options.length)
        return self._emit("Sub", later, self._graph.add_slice(windows, 1, 0, -lag))

    def _emit_reversed(self, x: str) -> str:
        """Return the last `length` - 1 steps of `x`, from the latest to the earliest."""
        return self._emit("Gather", x, self._graph.add_integers(*range(-1, -self._options.length, -1)), axis=1)

    def _emit_naive_error(self, windows: str, mask: str) -> str:
        season, length = self._options.season, self._options.length
        mask = self._graph.add_slice(mask, 1, 0, length - season)
        errors = self._emit("Mul", self._emit("Abs", self._emit_differences(windows, season)), mask)
        return self._emit("Div", self._emit_sum(errors, 1), self._emit("Max", self._emit_sum(mask, 1), 1))

    def _emit_forecasts(self, windows: str, mask: str) -> str:
        emit = self._emit
        last_values = self._graph.add_slice(windows, 1, -1, self._options.length)
        is_positive = emit("Greater", emit("ReduceMin", windows, axes=[1]), 0)
        logs = emit("Log", emit("Where", is_positive, windows, 1))
        changes, likelihoods = self._emit_models(windows, mask)
        log_changes, log_likelihoods = self._emit_models(logs, mask)
        log_likelihoods = emit("Sub", log_likelihoods, self._emit_sum(emit("Mul", self._emit_reversed(logs), mask), 1))
        likelihoods = emit("Concat", likelihoods, emit("Where", is_positive, log_likelihoods, -np.inf), axis=0)
        growth = emit("Sub", emit("Exp", emit("Min", log_changes, MAX_LOG_GROWTH)), 1)
        changes = emit("Concat", changes, emit("Mul", last_values, growth), axis=0)
        weights = emit("Softmax", emit("Mul", likelihoods, LIKELIHOOD_POWER), axis=0)
        return emit("Add", last_values, self._emit_sum(emit("Mul", weights, changes), 0))

    def _emit_models(self, windows: str, mask: str) -> tuple[str, str]:
        """Return the (models, N, horizon) changes from the last value, and the (models, N, 1) log-likelihoods."""
        graph, emit = self._graph, self._emit
        differences = self._emit_reversed(self._emit_differences(windows))
        scales = emit("ReduceMax", emit("Abs", differences), axes=[1])
        scales = emit("Where", emit("Greater", scales, 0), scales, 1)
        errors = emit("MatMul", graph.add_cast(emit("Div", differences, scales)), self._whitening)
        errors = graph.add_transpose(graph.add_reshape(errors, 0, -1, self._options.length - 1), (1, 0, 2))
        errors = emit("Mul", errors, graph.add_cast(mask))
        squared_errors = self._emit_sum(graph.add_cast(emit("Mul", errors, errors), np.float64), 2)
        log_norms = emit("Log", emit("Mul", emit("Sqrt", emit("Add", squared_errors, MIN_SQUARED_ERROR)), scales))
        log_stds = graph.add_transpose(graph.add_reshape(emit("MatMul", mask, self._log_stds), 0, 0, 1), (1, 0, 2))
        likelihoods = emit("Neg", emit("Add", emit("Mul", self._emit_sum(mask, 1), log_norms), log_stds))
        return emit("Mul", graph.add_cast(emit("MatMul", errors, self._gains), np.float64), scales), likelihoods
