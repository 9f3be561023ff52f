"""Opens a table from a file, a directory, standard input, a data frame, or columns or rows in memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.files import is_standard_input
from leafsolve.base.memoization import memoize
from leafsolve.base.terminal import warn
from leafsolve.config import Options
from leafsolve.data.tables.decoding import decode_text
from leafsolve.data.tables.frames import table_from_columns, table_from_rows
from leafsolve.data.tables.json_lines import JSON_SUFFIXES, OBJECT_START_PATTERN, read_json_table
from leafsolve.data.tables.options import (
    ColumnFormat,
    ExpectedColumns,
    ParseOptions,
    has_verbatim_text,
    normalize_column_name,
)
from leafsolve.data.tables.parquet_parts import PARQUET_SIGNATURE, is_parquet_file, list_parts
from leafsolve.data.tables.streams import get_format_suffix, read_content
from leafsolve.data.tables.table import Table

WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # a zip archive (.xlsx, .ods), a compound file (.xls)


def open_table(
    source: Any,
    options: ParseOptions,
    expected: Mapping[str, ColumnFormat],
    targets: Sequence[str] = (),
    has_totals: bool = True,
) -> Table:
    """Read a table, and print its warnings.

    Args:
        source: A path, a data frame, a dict of columns, a list of row dicts, or a pair (data frame, targets).
        options: How to parse a file.
        expected: The formats of columns that the table should have, by name. They help to locate it in a file.
        targets: The names of the target columns, which a file without a header may lack.
        has_totals: Whether rows of a file may be totals or statistics, which are skipped.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source), options, expected, targets, has_totals)
    if isinstance(source, tuple):
        frame, target_columns = source[0], _split_target_columns(source[1])
        if len(target_columns) != len(targets):
            raise InputError(
                f"expected {len(targets)} target columns ({', '.join(targets)}), got {len(target_columns)}"
            )
        source = {str(name): frame[name] for name in frame.columns} | dict(zip(targets, target_columns, strict=True))
    elif isinstance(source, list):
        return table_from_rows(source)
    is_series = getattr(source, "ndim", 2) == 1  # one row of a data frame
    return table_from_rows([source.to_dict()]) if is_series else table_from_columns(source)


def _open_file(
    path: Path, options: ParseOptions, expected: Mapping[str, ColumnFormat], targets: Sequence[str], has_totals: bool
) -> Table:
    expected = {normalize_column_name(name): column_format for name, column_format in expected.items()}
    format_values = {name: _get_option_values(column_format, ColumnFormat) for name, column_format in expected.items()}
    cache_key = (str(path), _get_option_values(options, ParseOptions), format_values, has_totals)
    table = memoize("tables", cache_key, lambda: _read_file(path, options, expected, has_totals))
    if table.detected_options.header is False and isinstance(options.header, list):
        table = _assign_header(table, options.header, targets)
    for warning in table.warnings:
        warn(f"{table.source}: {warning}")
    return table


def _get_option_values(options: Options, base_class: type[Options]) -> list[Any]:
    """Return the values of only those `options` that `base_class` declares."""
    return [getattr(options, name) for name in base_class.get_fields()]


def _read_file(path: Path, options: ParseOptions, expected: ExpectedColumns, has_totals: bool) -> Table:
    """Read a table in the format that its content indicates. Large readers are imported on first use."""
    from leafsolve.data.tables.delimited import read_delimited
    from leafsolve.data.tables.summaries import drop_summary_rows

    if path.is_dir():
        return _read_parquet(path, list_parts(path), options)
    if not is_standard_input(path) and is_parquet_file(path):
        return _read_parquet(path, [path], options)
    content = read_content(path)
    if content.startswith(PARQUET_SIGNATURE):
        return _read_parquet(path, [content], options)
    if content.startswith(WORKBOOK_SIGNATURES):
        from leafsolve.data.tables.spreadsheets import read_workbook

        return drop_summary_rows(read_workbook(path, content, options, expected), has_totals)

    keeps_quoted_text = has_verbatim_text(expected) and options.quoting is not False
    text, encoding = decode_text(path, content, options.encoding, keeps_quoted_text)
    del content
    suffix = get_format_suffix(path)
    if suffix in JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and OBJECT_START_PATTERN.match(text)):
        _reject_line_options(path, options)
        table = read_json_table(str(path), text)
    else:
        table = drop_summary_rows(read_delimited(str(path), text, options, expected), has_totals)
    table.detected_options.encoding = encoding
    return table


def _read_parquet(path: Path, parts: Sequence[Path | bytes], options: ParseOptions) -> Table:
    from leafsolve.data.tables.parquet import read_parquet

    _reject_line_options(path, options)
    return read_parquet(str(path), parts, path if path.is_dir() else None, bool(options.nested_as_text))


def _reject_line_options(path: Path, options: ParseOptions) -> None:
    if options.first_line or options.last_line:
        raise InputError(f"{path}: data.first_line and data.last_line apply only to delimited text and spreadsheets")


def _assign_header(table: Table, names: list[str], targets: Sequence[str]) -> Table:
    """Give a table without a header the column `names`, with or without `targets`."""
    for header in (names, [name for name in names if name not in targets]):
        if len(header) == len(table.names):
            return replace(table, header=header)
    raise InputError(f"{table.source}: has no header and {len(table.names)} columns, expected {len(names)}")


def _split_target_columns(targets: Any) -> list[Array]:
    if np.ndim(targets) not in (1, 2):
        raise InputError("pair a data frame with its targets, one per row, or set `target` to their column name")
    if hasattr(targets, "columns"):
        return [targets[name] for name in targets.columns]
    return [targets] if np.ndim(targets) == 1 else list(np.asarray(targets).T)


def choose_target_names(frame: Any, targets: Any) -> list[str]:
    """Return names for the columns of `targets` that do not collide with a different column of `frame`."""
    columns = _split_target_columns(targets)
    if hasattr(targets, "columns"):
        names = list(targets.columns)
    elif getattr(targets, "name", None):
        names = [targets.name]
    else:
        names = ["label"] if len(columns) == 1 else [f"label {index}" for index in range(len(columns))]
    frame_columns = {normalize_column_name(str(name)): frame[name] for name in frame.columns}

    def resolve_collision(name: str, column: Array) -> str:
        existing = frame_columns.get(normalize_column_name(name), column)
        is_same = existing is column or np.array_equal(np.asarray(existing).astype(str), np.asarray(column).astype(str))
        return name if is_same else f"{name} (target)"

    return [resolve_collision(str(name), column) for name, column in zip(names, columns, strict=True)]
