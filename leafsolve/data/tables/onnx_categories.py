"""The lookup of a categorical column as ONNX nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from leafsolve.data.tables.columns import MISSING_CODE, UNSEEN_CODE, Column

if TYPE_CHECKING:
    from leafsolve.interop.onnx.graph import OnnxGraph

# The common spellings of the standard markers, since ONNX compares strings case-sensitively.
MISSING_MARKERS = ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "?", "-")


def list_spellings(text: str) -> list[str]:
    return sorted({text, text.lower(), text.upper(), text.title(), text.capitalize()})


def export_category_codes(graph: OnnxGraph, column: Column, markers: Iterable[str], shape: tuple[int, ...] = ()) -> str:
    """Add a string input whose samples have `shape`, and return its (N, 1, *shape) category codes."""
    categories = column.categories or []
    codes = dict.fromkeys([*MISSING_MARKERS, *markers], MISSING_CODE)
    if not column.exact:
        for code, text in enumerate(categories):
            codes |= dict.fromkeys(list_spellings(text), code)
    codes |= {text: code for code, text in enumerate(categories)}
    texts = graph.add_node("Unsqueeze", graph.add_input(column.name, shape, object), graph.add_integers(1))
    return graph.add_node(
        "LabelEncoder",
        texts,
        domain="ai.onnx.ml",
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=UNSEEN_CODE,
    )
