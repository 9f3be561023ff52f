"""Reads tables from data frames, dicts of columns and row mappings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.tables.lists import VectorData, convert_lists, format_json, is_list
from leafsolve.data.tables.table import MAX_EXACT_INTEGER, ColumnData, Table

CATEGORY_DTYPE_PATTERN = re.compile(r"category|Categorical|Enum")  # in pandas and Polars
YEARLY_PERIOD_DTYPE_PATTERN = re.compile(r"period\[[AY]")
IN_MEMORY_SOURCE = "the table"


def table_from_columns(columns: Mapping[Any, Any], source: str = IN_MEMORY_SOURCE) -> Table:
    """Convert a data frame or a dict of columns to a table. The key `b` of mappings in column `a` becomes `a.b`."""
    names = list(getattr(columns, "columns", columns))
    if len(set(names)) < len(names):
        raise InputError(f"{source}: two columns are named '{max(names, key=names.count)}'")
    named_cells = [pair for name in names for pair in _convert_column(source, str(name), columns[name])]
    lengths = sorted({len(cells.codes) for _, cells in named_cells})
    if len(lengths) > 1:
        raise InputError(f"{source}: expected columns of one length, got lengths {lengths}")
    return Table(source, [name for name, _ in named_cells], [cells for _, cells in named_cells], is_typed=True)


def table_from_rows(rows: Iterable[Mapping[Any, Any]], source: str = IN_MEMORY_SOURCE) -> Table:
    """Convert row mappings to a table. An absent key is a missing value."""
    return table_from_columns(_transpose_rows(rows), source)


def _transpose_rows(rows: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    row_count = 0
    columns: dict[Any, list[Any]] = defaultdict(lambda: [None] * row_count)
    for row in rows:
        for name, cell in row.items():
            columns[name].append(cell)
        if len(row) < len(columns):
            for name in columns.keys() - row.keys():
                columns[name].append(None)
        row_count += 1
    return columns


def _convert_column(source: str, name: str, column: Any) -> Iterator[tuple[str, ColumnData]]:
    """Yield the name and the cells of `column`, or of each key of its mappings."""
    array = _to_array(column)
    if array.ndim > 2:
        raise InputError(f"{source}: column '{name}' has shape {array.shape}, expected one value or list per row")
    if array.dtype.kind == "m":
        array = array / np.timedelta64(1, "s")
    if array.dtype.kind == "f" or (array.dtype.kind in "iu" and np.abs(array).max(initial=0) <= MAX_EXACT_INTEGER):
        convert = ColumnData.from_numbers if array.ndim == 1 else VectorData.from_vectors
        yield name, _apply_dtype(convert(array.astype(float)), column)
        return

    items = array.astype("datetime64[us]").tolist() if array.dtype.kind == "M" else array.tolist()
    if array.dtype.kind == "M" and getattr(column.dtype, "time_zone", None):  # Polars converts to UTC
        items = [item and f"{item}+00:00" for item in items]
    examples = {type(item): item for item in items}.values()
    if any(map(is_pandas_null, examples)):
        items = [None if is_pandas_null(item) else item for item in items]
    if any(isinstance(example, Mapping) for example in examples):
        if all(item is None or isinstance(item, Mapping) or item != item for item in items):
            for key, values in _transpose_rows(item if isinstance(item, Mapping) else {} for item in items).items():
                yield from _convert_column(source, f"{name}.{key}", values)
            return
        items = [format_json(item) if isinstance(item, Mapping) else item for item in items]
    cells = convert_lists(items) if any(map(is_list, examples)) else ColumnData.from_objects(items)
    yield name, _apply_dtype(cells, column)


def _to_array(column: Any) -> Array:
    if isinstance(column, list | tuple):
        return np.fromiter(column, object, len(column))
    if hasattr(getattr(column, "dtype", None), "is_nested") and column.dtype.is_nested():  # in Polars
        return _to_array(column.to_list())
    return np.atleast_1d(np.asarray(column, None if hasattr(column, "dtype") else object))


def _apply_dtype(cells: ColumnData, column: Any) -> ColumnData:
    """Return `cells` with the type and the time zone that the dtype of `column` declares."""
    dtype = getattr(column, "dtype", "")
    if hasattr(column, "cat") and CATEGORY_DTYPE_PATTERN.match(str(dtype)):
        cells.declared_type = "category"
    elif str(dtype).startswith("period") and not YEARLY_PERIOD_DTYPE_PATTERN.match(str(dtype)):
        cells.declared_type = "date"
    if time_zone := getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None):
        cells.time_zone = str(time_zone)
    return cells


def is_pandas_null(item: Any) -> bool:
    """Return whether `item` is pandas' NA or NaT."""
    return type(item).__name__ in ("NAType", "NaTType")  # by name, so that pandas is not imported
