"""Exports the known inputs of a forecast, and the lower bounds of its targets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from leafsolve.data.sequences.calendar import get_angular_frequencies
from leafsolve.data.sequences.forecast import ForecastOptions
from leafsolve.data.sequences.history import SeriesHistory
from leafsolve.data.sequences.known import KnownInputs
from leafsolve.data.tables.onnx_categories import export_category_codes, list_spellings
from leafsolve.data.tables.options import ParseOptions

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph


def export_known_inputs(graph: OnnxGraph, known: KnownInputs, step_count: int, parse_options: ParseOptions) -> str:
    """Add an input of `step_count` steps for each known covariate and calendar field. Return the array `known`."""

    def add_numbers(name: str) -> str:
        return graph.add_node("Unsqueeze", graph.add_input(name, (step_count,), np.float64), graph.add_integers(1))

    def export_features() -> Iterator[str]:
        for column in known.columns:
            if column.categories:
                codes = export_category_codes(graph, column, column.get_missing_markers(parse_options), (step_count,))
                yield graph.add_node("Equal", codes, graph.add_constant(np.c_[: len(column.categories)], np.int64))
            else:
                centered = graph.add_node("Sub", add_numbers(column.name), graph.add_constant(column.mean, np.float64))
                yield graph.add_node("Div", centered, graph.add_constant(column.std, np.float64))
        for field in known.calendar:
            frequencies = graph.add_constant(get_angular_frequencies(field)[:, None], np.float64)
            angles = graph.add_cast(graph.add_node("Mul", add_numbers(f"calendar.{field}"), frequencies))
            yield from (graph.add_node(operator, angles) for operator in ("Sin", "Cos"))

    return graph.add_node("Concat", *map(graph.add_cast, export_features()), axis=1)


def export_lower_bounds(
    graph: OnnxGraph, windows: str, forecast: ForecastOptions, histories: Sequence[SeriesHistory]
) -> str:
    """Return `ForecastWindows.lower_bounds` of the raw (N, columns, length) `windows`, as (N, targets, 1)."""
    zero = graph.add_constant(0, np.float64)
    minimum = graph.add_node("ReduceMin", graph.add_slice(windows, 1, 0, forecast.targets), axes=[2])
    is_signed = graph.add_node("Less", minimum, zero)
    was_signed = _export_training_signs(graph, forecast, histories)
    return graph.add_node(
        "Where", graph.add_node("Or", is_signed, was_signed), graph.add_constant(-np.inf, np.float64), zero
    )


def _export_training_signs(graph: OnnxGraph, forecast: ForecastOptions, histories: Sequence[SeriesHistory]) -> str:
    """Return whether each target was negative in training. If that depends on the series, its keys are inputs."""
    if not (forecast.clips_negative and histories):
        return graph.add_constant(not forecast.clips_negative, bool)
    signs = np.array([np.isfinite(history.get_negative_ticks()) for history in histories])
    if (signs == signs[0]).all():
        return graph.add_constant(signs[0][:, None], bool)
    matches = [
        _match_keys(graph, name, [history.key[index] for history in histories], forecast.timing.folds_case)
        for index, name in enumerate(forecast.timing.series)
    ]
    is_series = graph.add_cast(reduce(partial(graph.add_node, "And"), matches))
    counts = graph.add_node("MatMul", is_series, graph.add_constant(signs))
    return graph.add_cast(graph.add_node("Unsqueeze", counts, graph.add_integers(2)), bool)


def _match_keys(graph: OnnxGraph, name: str, keys: Sequence[str], folds_case: bool) -> str:
    """Add the string input `name`, and return whether it equals each of `keys`, as (N, keys)."""
    codes = {spelling: code for code, key in enumerate(keys) for spelling in list_spellings(key) if folds_case}
    codes |= {key: codes.get(key, code) for code, key in enumerate(keys)}
    texts = graph.add_node("Unsqueeze", graph.add_input(f"series.{name}", (), object), graph.add_integers(1))
    options = {"keys_strings": list(codes), "values_int64s": list(codes.values()), "default_int64": -1}
    input_codes = graph.add_node("LabelEncoder", texts, domain="ai.onnx.ml", **options)
    return graph.add_node("Equal", input_codes, graph.add_integers(*map(codes.__getitem__, keys)))
