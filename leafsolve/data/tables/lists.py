"""Columns whose cells are lists: vectors of numbers, or sets of labels."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.tables.cell_parsing import is_missing_marker, parse_number
from leafsolve.data.tables.options import ColumnType
from leafsolve.data.tables.table import ColumnData, normalize_text, number_to_text

LIST_TYPES = ("vector", "labels")
LABEL_SEPARATORS = ("|", ";", ",", " ")
QUOTED_ITEM_PATTERN = re.compile(r"""\s*(?:'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,]+))""")
MAX_SAMPLED_LISTS = 2000


@dataclass(eq=False)
class VectorData(ColumnData):
    """A column of numeric lists of one length, from a typed source."""

    vectors: Array = field(kw_only=True)  # (rows, length), with NaN for missing values

    @staticmethod
    def from_vectors(vectors: Array) -> VectorData:
        empty = ColumnData.from_numbers(np.broadcast_to(np.nan, len(vectors)))
        return VectorData(empty.numbers, [], empty.codes, declared_type="vector", vectors=vectors)

    @cached_property
    def as_text(self) -> ColumnData:
        return ColumnData.from_texts(list(map(_format_vector, self.vectors)))

    def __getitem__(self, row_indices: Array) -> ColumnData:
        return replace(super().__getitem__(row_indices), vectors=self.vectors[row_indices])  # type: ignore[call-arg]


def _format_vector(vector: Array) -> str | None:
    return None if np.isnan(vector).all() else f"[{', '.join(map(number_to_text, vector.tolist()))}]"


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | set) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def convert_lists(cells: Sequence[Any]) -> ColumnData:
    """Return a column of `cells`, some of which are lists. Those that are not vectors are kept as JSON text."""
    cells = [_to_list(cell) if is_list(cell) else cell if cell == cell else None for cell in cells]
    present = [cell for cell in cells if cell not in (None, [])]
    column_type = infer_list_type([cell if isinstance(cell, list) else [cell] for cell in present])
    if column_type == "vector" and len({len(cell) if isinstance(cell, list) else 0 for cell in present} - {0}) == 1:
        with suppress(TypeError, ValueError):  # a scalar among the lists, which is reported with its row later
            missing = [None] * len(present[0])
            return VectorData.from_vectors(np.array([missing if cell in (None, []) else cell for cell in cells], float))
    texts = [cell if cell is None or isinstance(cell, str) else format_json(cell) for cell in cells]
    return replace(ColumnData.from_texts(texts), declared_type=column_type)


def _to_list(cell: Any) -> list[Any]:
    if isinstance(cell, np.ndarray):
        return list(cell.tolist())
    return sorted(cell, key=str) if isinstance(cell, set) else list(cell)


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)())


def infer_list_type(lists: Sequence[list[Any]]) -> ColumnType:
    """Return the type of a column of the nonempty `lists`. Integers are labels if the lists differ in length."""
    item_types = {item_type for items in lists for item_type in set(map(type, items))} - {type(None)}
    if not all(issubclass(item_type, str | int | float | np.generic) for item_type in item_types):
        return "text"
    if not item_types or any(issubclass(item_type, str) for item_type in item_types):
        return "labels"
    lengths = set(map(len, lists))
    if len(lengths) == 1 and lengths != {1}:
        return "vector"
    return "vector" if any(item % 1 > 0 for items in lists for item in items if item) else "labels"


def parse_list(text: str) -> list[Any] | None:
    """Return the items of a list in brackets, as JSON, Python, NumPy or DuckDB write it. Return None for other text."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text))
    with suppress(ValueError):
        words = text[1:-1].replace(",", " ").split()
        return [None if word in ("None", "NULL") else float(word) for word in words]
    return ["".join(groups) for groups in QUOTED_ITEM_PATTERN.findall(text[1:-1])]


def split_labels(text: str, separator: str | None) -> list[str]:
    """Return the distinct labels in `text`: a list in brackets, or labels between occurrences of `separator`."""
    items = parse_list(text)
    if items is None:
        items = text.split(separator) if separator else [text]
    labels = (number_to_text(item) if isinstance(item, float) else str(item) for item in items if item is not None)
    return list(dict.fromkeys(filter(None, map(normalize_text, labels))))


def _sample_texts(cells: ColumnData) -> list[str]:
    texts = map(normalize_text, cells.raw_texts[:MAX_SAMPLED_LISTS])
    return [text for text in texts if not is_missing_marker(text)]


def _infer_bracketed_type(cells: ColumnData) -> ColumnType | None:
    """Return the type of a column whose texts are all lists in brackets, or None for any other column."""
    lists = []
    for text in _sample_texts(cells):
        if (items := parse_list(text)) is None:
            return None
        lists.append(items)
    if max(map(len, lists), default=0) < 2 and [] not in lists:
        return None
    return infer_list_type(list(filter(None, lists)))


def infer_list_column_type(cells: ColumnData, is_target: bool) -> ColumnType | None:
    """Return the type of a column of lists, or None. Delimited labels are inferred only in a target."""
    if cells.declared_type in LIST_TYPES:
        return cells.declared_type
    return _infer_bracketed_type(cells) or ("labels" if is_target and _infer_label_separator(cells) else None)


def _infer_label_separator(cells: ColumnData) -> str | None:
    """Return the separator at which the texts of `cells` split into varying combinations of recurring labels."""
    texts = _sample_texts(cells)
    if any(parse_list(text) is not None for text in texts) or _are_formatted_numbers(texts):
        return None
    return next((separator for separator in LABEL_SEPARATORS if _are_label_combinations(texts, separator)), None)


def choose_label_separator(cells: ColumnData) -> str | None:
    """Return the separator of a column that is known to hold labels, or None for lists in brackets."""
    texts = _sample_texts(cells)
    if cells.declared_type in LIST_TYPES or any(parse_list(text) is not None for text in texts):
        return None
    punctuation = (separator for separator in LABEL_SEPARATORS[:-1] if any(separator in text for text in texts))
    return _infer_label_separator(cells) or next(punctuation, LABEL_SEPARATORS[0])


def _are_formatted_numbers(texts: Collection[str]) -> bool:
    return 10 * sum(bool(parse_number(text)) for text in texts) > 9 * len(texts)


def _are_label_combinations(texts: Collection[str], separator: str) -> bool:
    lists = [split_labels(text.casefold(), separator) for text in texts]
    counts = Counter(label for labels in lists for label in labels)
    combinations = [labels for labels in lists if len(labels) > 1]
    recurring_count = sum(all(counts[label] > 1 for label in labels) for labels in combinations)
    is_phrase = separator == " " and len(lists) < 2 * len(counts)  # such as "agree" and "strongly agree"
    return len(set(map(len, lists))) > 1 and 2 * recurring_count > len(combinations) and not is_phrase
