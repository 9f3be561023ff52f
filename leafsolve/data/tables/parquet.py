"""Streams Parquet files with DuckDB, a chunk of rows at a time, into arrays that may be memory-mapped."""

import binascii
import glob
import json
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from leafsolve.base.arrays import Array, allocate_array
from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.data.tables.arrow_schema import read_tick_rates
from leafsolve.data.tables.bulk_parsing import connect_duckdb
from leafsolve.data.tables.frames import YEARLY_PERIOD_DTYPE_PATTERN
from leafsolve.data.tables.lists import VectorData
from leafsolve.data.tables.options import ColumnType
from leafsolve.data.tables.table import MAX_EXACT_INTEGER, ColumnData, Table

NUMERIC_SQL_TYPE_PATTERN = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
METADATA_QUERY = (
    "select decode(key), decode(value) from parquet_kv_metadata($1) where key in ('pandas', 'ARROW:schema')"
)
NESTED_TYPE_IDS = ("struct", "list", "array", "map")
EPOCH_YEAR = 1970
DUCKDB_VECTOR_ROWS = 2048
CHUNK_VALUES = 2**19


def read_parquet(source: str, parts: Sequence[Path | bytes], root: Path | None, nested_as_text: bool) -> Table:
    """Read `parts`, which are files or their content, as one table. Columns are matched by name.

    Each directory named `key=value` below `root`, if given, gives a column.
    """
    try:
        with tempfile.TemporaryDirectory() as directory, connect_duckdb() as database:
            if root and "=" in os.path.abspath(root):  # DuckDB would take partitions from the whole path
                (link := Path(directory, "root")).symlink_to(os.path.abspath(root), target_is_directory=True)
                parts = [link / part.relative_to(root) for part in parts if isinstance(part, Path)]
            patterns = [_get_pattern(part, Path(directory, str(index))) for index, part in enumerate(parts)]
            relation = database.read_parquet(patterns, union_by_name=True, hive_partitioning=bool(root))
            sql_types = [
                duckdb.sqltype("VARCHAR") if nested_as_text and sql_type.id in NESTED_TYPE_IDS else sql_type
                for sql_type in relation.types
            ]
            metadata = dict(database.sql(METADATA_QUERY, params=[patterns[0]]).fetchall())
            tick_rates = read_tick_rates(metadata["ARROW:schema"]) if "ARROW:schema" in metadata else {}
            builders = [
                builder
                for index, (name, sql_type) in enumerate(zip(relation.columns, sql_types, strict=True))
                for builder in _plan_column(relation, name, f"#{index + 1}", sql_type, tick_rates.get(index))
            ]
            columns = _fetch_columns(database, relation, builders)
            warnings = _describe_partial_columns(database, patterns)
    except (duckdb.Error, struct.error, binascii.Error) as error:
        raise InputError(f"{source}: is truncated, corrupt or unsupported ({str(error).splitlines()[0]})") from error
    names = [builder.name for builder in builders]
    _apply_pandas_metadata(dict(zip(names, columns, strict=True)), json.loads(metadata.get("pandas", "{}")))
    return Table(source, names, columns, is_typed=True, warnings=warnings)


def _get_pattern(part: Path | bytes, temporary_path: Path) -> str:
    """Return a glob pattern for `part`, or for a copy if its path is not valid UTF-8, which DuckDB requires."""
    if isinstance(part, bytes):
        temporary_path.write_bytes(part)
    elif str(part).encode(errors="replace") == os.fsencode(part):
        return glob.escape(os.path.abspath(part))
    else:
        partitions = [name for name in part.parent.parts if "=" in name]
        temporary_path = temporary_path.joinpath(*partitions, "part")
        temporary_path.parent.mkdir(parents=True)
        shutil.copyfile(part, temporary_path)
    return glob.escape(str(temporary_path))


def _describe_partial_columns(database: Any, patterns: Sequence[str]) -> list[str]:
    query = """select name from (select name, file_name from parquet_schema($1) where type is not null)
        group by name having count(distinct file_name) < $2 order by name"""
    names = [name for (name,) in database.execute(query, [patterns, len(patterns)]).fetchall()]
    return [f"some parts lack {format_list(names)}, so their rows have missing values there"] if names else []


class _ColumnBuilder:
    """Collects the chunks of one column.

    Args:
        name: The column's name.
        declared_type: The type that the schema implies.
        length: The length of a vector.
        expressions: The SQL for the cells, by their form: `number`, `text` or `vector`.
    """

    def __init__(self, name: str, declared_type: ColumnType | None = None, length: int = 1, **expressions: str) -> None:
        self.name = name
        self.declared_type = declared_type
        self.length = length
        self.expressions = expressions
        self._arrays: dict[str, Array] = {}
        self._text_codes: dict[str, int] = {}

    def allocate(self, row_count: int, array_count: int) -> None:
        """Allocate the column, in a temporary file if `array_count` such arrays exceed the memory limit."""
        for form in self.expressions:
            shape = (self.length, row_count) if form == "vector" else (row_count,)
            self._arrays[form] = allocate_array(shape, np.int32 if form == "text" else float, array_count).T

    def store_chunk(self, form: str, rows: slice, series: Any) -> None:
        if form == "text":
            chunk_codes, texts = series.factorize()
            codes = [self._text_codes.setdefault(text, len(self._text_codes)) for text in texts.tolist()]
            self._arrays[form][rows] = np.array([*codes, -1])[chunk_codes]
        else:
            self._arrays[form][rows] = np.stack(series.tolist()) if form == "vector" else series.to_numpy()

    def build(self, row_count: int) -> ColumnData:
        if "vector" in self._arrays:
            return VectorData.from_vectors(self._arrays["vector"])
        cells = ColumnData.from_numbers(self._arrays.get("number", np.broadcast_to(np.nan, row_count)))
        codes = self._arrays["text"] if self._text_codes else cells.codes
        return replace(cells, raw_texts=list(self._text_codes), codes=codes, declared_type=self.declared_type)


def _plan_column(
    relation: Any, name: str, column: str, sql_type: Any, ticks_per_second: int | None = None
) -> Iterator[_ColumnBuilder]:
    """Yield a builder for the SQL expression `column`, or for each field of a struct."""
    type_name = str(sql_type)
    number, text = f"{column}::double", f"nullif({column}::varchar, '')"
    if sql_type.id == "struct":
        for key, field_type in sql_type.children:
            field = f"struct_extract({column}, {duckdb.ConstantExpression(key)})"
            yield from _plan_column(relation, f"{name}.{key}", field, field_type)
    elif sql_type.id in ("list", "array", "map"):
        yield _plan_list_column(relation, name, column, sql_type.children[0][1] if sql_type.id != "map" else sql_type)
    elif type_name == "INTERVAL":
        yield _ColumnBuilder(name, number=_fill_nulls(f"epoch({column})"))
    elif type_name == "BIGINT" and ticks_per_second:
        yield _ColumnBuilder(name, number=_fill_nulls(f"{number} / {ticks_per_second}"))
    elif type_name.endswith(("BIGINT", "HUGEINT")):
        is_exact = f"abs({number}) < {MAX_EXACT_INTEGER}"
        exact_number = _fill_nulls(f"if({is_exact}, {number}, null)")
        yield _ColumnBuilder(name, number=exact_number, text=f"if({is_exact}, null, {text})")
    elif NUMERIC_SQL_TYPE_PATTERN.fullmatch(type_name):
        yield _ColumnBuilder(name, number=_fill_nulls(number))
    else:
        yield _ColumnBuilder(name, text=text)


def _plan_list_column(relation: Any, name: str, column: str, item_type: Any) -> _ColumnBuilder:
    """Return a builder of vectors for numeric lists of one length, and otherwise of JSON text."""
    text = f"to_json({column})::varchar"
    if item_type.id in NESTED_TYPE_IDS:
        return _ColumnBuilder(name, "text", text=text)
    if not (item_type.id == "boolean" or NUMERIC_SQL_TYPE_PATTERN.fullmatch(str(item_type))):
        return _ColumnBuilder(name, "labels", text=text)
    lengths = relation.project(f"nullif(len({column}), 0) as length")
    ((min_length, max_length),) = lengths.aggregate("min(length), max(length)").fetchall()
    if "INT" in str(item_type) and (min_length != max_length or max_length == 1):
        return _ColumnBuilder(name, "labels", text=text)
    if min_length != max_length or not max_length:
        return _ColumnBuilder(name, "vector", text=text)
    padded = f"list_resize(coalesce({column}::double[], []), {max_length})"
    return _ColumnBuilder(name, length=max_length, vector=f"[{_fill_nulls('item')} for item in {padded}]")


def _fill_nulls(expression: str) -> str:
    return f"coalesce({expression}, 'nan'::double)"


def _fetch_columns(database: Any, relation: Any, builders: Sequence[_ColumnBuilder]) -> list[ColumnData]:
    ((row_count,),) = relation.count("*").fetchall()
    for builder in builders:
        builder.allocate(row_count, len(builders))
    outputs = [(builder, form) for builder in builders for form in builder.expressions]
    projections = (f"{builder.expressions[form]} as output{index}" for index, (builder, form) in enumerate(outputs))
    relation.create_view("parts")
    result = database.execute(f"select {', '.join(projections)} from parts")
    vector_count = max(CHUNK_VALUES // DUCKDB_VECTOR_ROWS // sum(builder.length for builder in builders), 1)
    start = 0
    while len(chunk := result.fetch_df_chunk(vector_count)):
        for (builder, form), (_, series) in zip(outputs, chunk.items(), strict=True):
            builder.store_chunk(form, slice(start, start + len(chunk)), series)
        start += len(chunk)
    return [builder.build(row_count) for builder in builders]


def _apply_pandas_metadata(columns: Mapping[str, ColumnData], metadata: Mapping[str, Any]) -> None:
    """Declare the index, categorical, time zone and period columns of a file that pandas wrote."""
    for description in metadata.get("columns", []):
        name = description.get("field_name")
        if name not in columns:
            continue
        cells = columns[name]
        if name in metadata.get("index_columns", []):
            cells.declared_type = "identifier"
        elif description.get("pandas_type") == "categorical":
            cells.declared_type = "category"
        cells.time_zone = (description.get("metadata") or {}).get("timezone")
        dtype_name = str(description.get("numpy_type"))
        if YEARLY_PERIOD_DTYPE_PATTERN.match(dtype_name):
            cells.numbers = cells.numbers + EPOCH_YEAR
        elif dtype_name.startswith("period"):
            _format_periods(cells, dtype_name.removeprefix("period[").removesuffix("]"))


def _format_periods(cells: ColumnData, frequency: str) -> None:
    """Replace the ordinals of pandas periods in `cells` with their text, as a data frame gives it."""
    import pandas as pd

    ordinals = cells.as_text
    cells.raw_texts = [str(pd.Period(ordinal=int(text), freq=frequency)) for text in ordinals.raw_texts]
    cells.numbers, cells.codes = ordinals.numbers, ordinals.codes
    cells.declared_type = cells.declared_type or "date"
