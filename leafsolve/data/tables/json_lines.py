"""Reads JSON Lines, or a JSON array of objects, with one row per object."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.data.tables.frames import table_from_rows
from leafsolve.data.tables.table import Table

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OBJECT_START_PATTERN = re.compile(r'\s*\[?\s*\{\s*["}]')
GAP_PATTERN = re.compile(r"[\s,\ufeff]*")  # between two objects


def read_json_table(source: str, text: str) -> Table:
    """Return a table with a column for each key of the objects in `text`. Its messages name lines."""
    line_numbers = []

    def iterate_rows() -> Iterator[dict[str, Any]]:
        for line_number, record in iterate_json_objects(source, text):
            line_numbers.append(line_number)
            yield record

    table = table_from_rows(iterate_rows(), source)
    table.line_numbers = np.array(line_numbers)
    return table


def iterate_json_objects(source: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the number of the first line of each object in `text`, and the object. `source` prefixes messages."""
    decoder = json.JSONDecoder(object_pairs_hook=_create_object)
    array = re.fullmatch(r"\s*\[(\s*\{.*)\]\s*", text, re.DOTALL)
    offset, stop = array.span(1) if array else (0, len(text))
    line_number, line_offset = 1, 0
    while (gap := GAP_PATTERN.match(text, offset)) and gap.end() < stop:
        line_number += text.count("\n", line_offset, gap.end())
        line_offset = gap.end()
        try:
            record, offset = decoder.raw_decode(text, line_offset)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}:{line_number}: invalid JSON: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f'{source}:{line_number}: expected a JSON object, such as {{"x": 1, "y": "a"}}')
        yield line_number, record


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"duplicate key '{max(keys, key=keys.count)}'")
    return record
