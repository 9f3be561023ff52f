"""Exports a table's preprocessing as ONNX nodes, with one input per column."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import tzinfo

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.data.dates.zones import find_transitions
from leafsolve.data.robust import FeatureEncoding, RankEncoding, get_embedding_offsets, is_embedded
from leafsolve.data.tables.columns import MISSING_CODE, UNSEEN_CODE, Column, parse_numeric_markers
from leafsolve.data.tables.onnx_categories import export_category_codes, list_spellings
from leafsolve.data.transforms.tables import TableInput
from leafsolve.interop.onnx.graph import OnnxGraph


def export_table_input(graph: OnnxGraph, transform: TableInput) -> dict[str, str]:
    """Add an input for each column that is not text, and return the feature arrays by name."""
    columns = transform.feature_columns
    embedding_offsets = iter(get_embedding_offsets(columns))
    float64_names = {column.name for column in columns if column.needs_float64 or column.type == "date"}
    features = defaultdict(list)
    for index, column in enumerate(columns):
        markers = column.get_missing_markers(transform.parse_options)
        encoding = transform.encodings[index] if transform.encodings else None
        if not column.categories:
            dtype = np.float64 if column.name in float64_names else np.float32
            x = _export_number(graph, column, dtype)
            marker_values = [] if column.type == "labels" else np.array(parse_numeric_markers(markers), dtype).tolist()
            for array_name, feature in _export_numeric_features(graph, x, column, marker_values, encoding):
                features[array_name].append(feature)
            continue
        codes = export_category_codes(graph, column, markers)
        if encoding and is_embedded(column):
            offset = graph.add_integers(next(embedding_offsets) - UNSEEN_CODE)  # which is the lowest code
            features["codes"].append(graph.add_cast(graph.add_node("Add", codes, offset)))
        else:
            one_hot_codes = list(range(len(column.categories)))
            if encoding and encoding.has_missing:
                one_hot_codes.append(MISSING_CODE)
            features["data"].append(graph.add_cast(graph.add_node("Equal", codes, graph.add_integers(*one_hot_codes))))
    return {array_name: graph.add_node("Concat", *parts, axis=1) for array_name, parts in features.items()}


def _add_float64(graph: OnnxGraph, value: ArrayLike) -> str:
    return graph.add_constant(value, np.float64)


def _export_number(graph: OnnxGraph, column: Column, dtype: type[np.floating]) -> str:
    """Return the (N, 1) float64 values of `column`, from an input that the elements of a list share.

    NaN is a missing value, and a date is a number of seconds since 1970. A vector is (N, length). Labels are
    (N, any length) strings, padded with empty ones.
    """
    is_declared = any(graph_input.name == column.name for graph_input in graph.inputs)
    if column.element is None:
        x = graph.add_input(column.name, (), dtype)
        return graph.add_cast(graph.add_node("Unsqueeze", x, graph.add_integers(1)), np.float64)
    if isinstance(column.element, int):
        if not is_declared:
            graph.add_input(column.name, (column.length or 1,), dtype)
        return graph.add_cast(graph.add_slice(column.name, 1, column.element, column.element + 1), np.float64)
    if not is_declared:
        graph.add_input(column.name, (f"{column.name} length",), object)
    spellings = [column.element] if column.exact else list_spellings(column.element)
    matches = graph.add_node(
        "LabelEncoder",
        column.name,
        domain="ai.onnx.ml",
        keys_strings=spellings,
        values_floats=[1.0] * len(spellings),
        default_float=0.0,
    )
    count = graph.add_node("ReduceSum", matches, graph.add_integers(1))
    return graph.add_cast(graph.add_node("Sign", count), np.float64)


def _export_numeric_features(
    graph: OnnxGraph, x: str, column: Column, markers: Iterable[float], encoding: FeatureEncoding | None
) -> Iterator[tuple[str, str]]:
    """Yield each feature of `x`, the values of `column`, with the name of its array."""
    is_missing = graph.add_node("IsNaN", graph.add_cast(x))
    for marker in markers:
        is_marker = graph.add_node("Equal", x, _add_float64(graph, marker))
        is_missing = graph.add_node("Or", is_missing, is_marker)

    def zero_missing_values(feature: str) -> str:
        return graph.add_node("Where", is_missing, graph.add_constant(0), graph.add_cast(feature))

    center, std = (encoding.median, encoding.std) if encoding else (column.mean, column.std)
    standardized = graph.add_node(
        "Div", graph.add_node("Sub", x, _add_float64(graph, center)), _add_float64(graph, std)
    )
    if encoding is None:
        yield "data", zero_missing_values(standardized)
        return
    bounds = [_add_float64(graph, bound) for bound in encoding.bounds]
    yield "data", zero_missing_values(graph.add_node("Clip", standardized, *bounds))
    if encoding.has_missing:
        yield "data", graph.add_cast(is_missing)
    local = _export_local_time(graph, x, encoding.cycle_zone) if encoding.cycle_zone else x
    for rank_encoding in encoding.ranks:
        yield "ranks", zero_missing_values(_export_ranks(graph, local if rank_encoding.period else x, rank_encoding))


def _export_local_time(graph: OnnxGraph, x: str, zone: tzinfo) -> str:
    """Convert the Unix times `x` to wall-clock seconds, with the offset that follows the transitions up to each."""
    transitions, offsets = find_transitions(zone)
    starts = _add_float64(graph, np.append(-np.inf, transitions))
    has_started = graph.add_cast(graph.add_node("GreaterOrEqual", x, starts), np.float64)
    offset = graph.add_node("MatMul", has_started, _add_float64(graph, np.diff(offsets, prepend=0)[:, None]))
    return graph.add_node("Add", x, offset)


def _export_ranks(graph: OnnxGraph, x: str, encoding: RankEncoding) -> str:
    """Interpolate linearly between the knots of `encoding`, as a weighted sum of clipped ramps."""
    if encoding.period:
        period = _add_float64(graph, encoding.period)
        cycle_count = graph.add_node("Floor", graph.add_node("Div", x, period))
        x = graph.add_node("Sub", x, graph.add_node("Mul", cycle_count, period))
    # A last ramp of height 0 keeps the arrays nonempty if there is only one knot.
    starts = _add_float64(graph, np.append(encoding.knots[:-1], 0))
    widths = _add_float64(graph, np.append(np.diff(encoding.knots), 1))
    heights = _add_float64(graph, np.append(np.diff(encoding.levels), 0)[:, None])
    ramps = graph.add_node("Div", graph.add_node("Sub", x, starts), widths)
    ramps = graph.add_node("Clip", ramps, _add_float64(graph, 0), _add_float64(graph, 1))
    return graph.add_node("Add", graph.add_node("MatMul", ramps, heights), _add_float64(graph, encoding.levels[0]))
