"""Reads the rows of a file or of an object in memory, with their nested values as JSON has them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.data.sources.base import FileSource, Source
from leafsolve.data.sources.named import NamedSource
from leafsolve.data.sources.tables import TABLE_SUFFIXES
from leafsolve.data.tables.chat_columns import MEANINGFUL_COLUMNS, SYSTEM_COLUMNS, VARIABLE_COLUMNS, has_chat_columns
from leafsolve.data.tables.frames import is_pandas_null
from leafsolve.data.tables.json_lines import JSON_SUFFIXES, OBJECT_START_PATTERN, iterate_json_objects
from leafsolve.data.tables.options import ColumnFormat, ParseOptions, normalize_column_name
from leafsolve.data.tables.reading import open_table
from leafsolve.data.tables.streams import get_format_suffix, read_content
from leafsolve.data.tables.table import ColumnData, Table

TEXT_COLUMNS = dict.fromkeys(
    sorted({*MEANINGFUL_COLUMNS, *SYSTEM_COLUMNS, *VARIABLE_COLUMNS}), ColumnFormat(type="text", exact=True)
)


class Row(NamedTuple):
    location: str  # the prefix of error messages
    cells: dict[str, Any]  # by `normalize_key` of the column's name


def normalize_key(name: Any) -> str:
    """Return a column's name in lower case, with underscores for spaces."""
    return normalize_column_name(str(name)).replace(" ", "_")


def read_rows(source: Source, options: ParseOptions) -> list[Row]:
    """Return the rows of `source`. `options` say how to parse a file."""
    located: Iterable[tuple[str, Mapping[str, Any]]]
    if not isinstance(source, FileSource):
        if isinstance(source, NamedSource) or isinstance(source.value, tuple):
            raise InputError(f"{source.name}: expected conversations in a file, a data frame or a list")
        records = _iterate_records(source.value)
        located = ((f"{source.name}: row {number}", record) for number, record in enumerate(records, 1))
    elif _is_json(source):
        if options.first_line or options.last_line:
            raise InputError(f"{source.name}: data.first_line and data.last_line do not apply to JSON")
        objects = iterate_json_objects(source.name, source.read_text(options.encoding))
        located = ((f"{source.name}:{line_number}", record) for line_number, record in objects)
    else:
        table = open_table(source.value, options, TEXT_COLUMNS, has_totals=False)
        located = _iterate_table_records(table)
    rows = [Row(location, _normalize_keys(record, location)) for location, record in located]
    if not rows:
        raise InputError(f"{source.name}: has no conversations")
    return rows


def is_conversation_file(source: Source) -> bool:
    """Return whether `source` is a JSON file or a table with the columns of a chat format."""
    if not isinstance(source, FileSource) or get_format_suffix(source.path) not in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
        return False
    try:
        return has_chat_columns(read_rows(source, ParseOptions())[0].cells)
    except InputError:
        return False


def _normalize_keys(record: Mapping[Any, Any], location: str) -> dict[str, Any]:
    cells = {normalize_key(name): cell for name, cell in record.items()}
    if len(cells) < len(record):
        raise InputError(f"{location}: two columns have the same name, apart from case: {', '.join(map(str, record))}")
    return cells


def _is_json(source: FileSource) -> bool:
    suffix = get_format_suffix(source.path)
    if suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES) or source.path.is_dir():
        return suffix in JSON_SUFFIXES and not source.path.is_dir()
    if source.path.is_fifo():  # which can be read only once
        return True
    return bool(OBJECT_START_PATTERN.match(read_content(source.path)[:1000].decode("utf-8-sig", "replace")))


def _iterate_table_records(table: Table) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and the cells of each row. Rows count from 1 below the header."""
    for index, cells in enumerate(zip(*map(_decode_column, table.columns), strict=True)):
        row_index = index if table.row_indices is None else table.row_indices[index]
        yield f"{table.source}: row {row_index + 1}", dict(zip(table.names, cells, strict=True))


def _decode_column(column: ColumnData) -> list[Any]:
    """Return the cells. A Parquet struct has the fields of all its kind, so those that are null are omitted."""
    texts = column.to_strings(verbatim=True)
    if column.declared_type != "text":
        return texts
    return [json.loads(text or "null", object_hook=_omit_nulls) for text in texts]


def _omit_nulls(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _iterate_records(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a data frame, a dict of columns, or a sequence of rows or of lists of messages."""
    items: Iterable[Any]
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        columns = {name: value[name] for name in getattr(value, "column_names", getattr(value, "columns", value))}
        lengths = {
            -1 if isinstance(cells, str) or not hasattr(cells, "__len__") else len(cells) for cells in columns.values()
        }
        if len(lengths) > 1 or -1 in lengths:
            raise InputError("the data: expected columns of one length, or a list of rows")
        items = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    else:
        items = value if isinstance(value, Iterable) else (value[index] for index in range(len(value)))
    for item in map(_convert_to_json, items):
        yield item if isinstance(item, dict) else {"prompt" if isinstance(item, str) else "messages": item}


def _convert_to_json(value: Any) -> Any:
    """Return `value` with arrays as lists, NumPy's scalars as Python's, and missing values as None."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    for method_name in ("tolist", "to_list", "as_py"):  # of NumPy and pandas, Polars, and Arrow
        if hasattr(value, method_name):
            return _convert_to_json(getattr(value, method_name)())
    return None if is_pandas_null(value) or value != value else value
