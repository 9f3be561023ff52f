"""Parses the unformatted numbers of a text file in bulk. Other cells are parsed later, once per distinct text."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.data.tables.cell_parsing import OTHER_SEPARATOR, is_missing_marker, parse_number
from leafsolve.data.tables.options import ColumnFormat, ParseOptions
from leafsolve.data.tables.table import ColumnData

MAX_CATEGORICAL_VALUES = 20  # a column with more distinct fractions is unlikely to need their original spelling

# Unformatted numbers by decimal separator, with "" for integers: as regular expressions, and as SQL conversions.
NUMBER_PATTERNS = {"": re.compile(r"0|-?[1-9][0-9]{0,14}")} | {
    separator: re.compile(rf"-?[0-9]+(?:\{separator}[0-9]+)?(?:[eE][-+]?[0-9][0-9]?)?") for separator in ".,"
}
NUMBER_SQL = {
    "": "if(length({0}) < 16 and try_cast({0} as bigint)::varchar = {0}, try_cast({0} as double), null)",
    ".": "if(contains({0}, '_'), null, try_cast({0} as double))",
    ",": "if(contains({0}, '_') or contains({0}, '.'), null, try_cast(replace({0}, ',', '.') as double))",
}


def connect_duckdb() -> Any:
    """Return a DuckDB connection that downloads no extensions, and whose results do not depend on the time zone."""
    import duckdb

    return duckdb.connect(config={"autoinstall_known_extensions": False}).execute("set TimeZone = 'UTC'")


def detect_number_syntax(sample: Sequence[str], expected: ColumnFormat | None, options: ParseOptions) -> str | None:
    """Return the key in `NUMBER_PATTERNS` that matches a column's `sample`, or None if its cells must stay text."""
    if expected and expected.is_verbatim:
        return None
    texts = [text for text in dict.fromkeys(sample) if not is_missing_marker(text)][: 3 * MAX_CATEGORICAL_VALUES]
    if texts and all(map(NUMBER_PATTERNS[""].fullmatch, texts)):
        return ""
    if len(texts) <= MAX_CATEGORICAL_VALUES or (expected and expected.type == "category"):
        return None
    configured_separator = options.decimal or (expected.decimal if expected else None)
    for separator in [configured_separator] if configured_separator else OTHER_SEPARATOR:
        if not all(map(NUMBER_PATTERNS[separator].fullmatch, texts)):
            continue
        if any(number and number.decimal_separator == separator for number in map(parse_number, texts)):
            return separator
    return None


def parse_column(texts: Sequence[str], syntax: str | None) -> ColumnData:
    """Build a column in which the `texts` that match `NUMBER_PATTERNS[syntax]` are numbers."""
    if syntax is None:
        return ColumnData.from_texts(texts)
    matches = list(map(NUMBER_PATTERNS[syntax].fullmatch, texts))
    numbers = np.array([float(match[0].replace(",", ".")) if match else np.nan for match in matches])
    unmatched_texts = [None if match else text for text, match in zip(texts, matches, strict=True)]
    return ColumnData.from_texts(unmatched_texts, numbers, syntax)


def parse_with_duckdb(
    body: str, separator: str, has_quotes: bool, syntaxes: Sequence[str | None]
) -> list[ColumnData] | None:
    """Return the equivalent of `parse_column` for each column of `body`, or None if its rows are irregular."""
    import duckdb

    inner_columns, outer_columns = ["*"], []
    for index, syntax in enumerate(syntaxes):
        text, number = f"text{index}", f"number{index}"
        if syntax is None:
            outer_columns.append(text)
            continue
        inner_columns.append(f"{NUMBER_SQL[syntax].format(text)} as {number}")
        outer_columns.append(f"if(isfinite({number}), null, {text}) as {text}")
        outer_columns.append(f"if(isfinite({number}), {number}, 'nan'::double) as {number}")
    query = f"""select {", ".join(outer_columns)} from (select {", ".join(inner_columns)} from
        read_csv($1, auto_detect=false, header=false, quote=$4, escape=$4, delim=$2, columns=$3))"""
    schema = {f"text{index}": "varchar" for index in range(len(syntaxes))}

    with tempfile.TemporaryDirectory() as directory, connect_duckdb() as database:
        body_path = Path(directory, "body")
        body_path.write_bytes(body.encode())
        try:
            arrays = database.sql(query, params=[str(body_path), separator, schema, '"' * has_quotes]).fetchnumpy()
        except duckdb.InvalidInputException:
            return None
    return [
        ColumnData.from_masked_texts(arrays.pop(f"text{index}"), arrays.pop(f"number{index}", None), syntax or "")
        for index, syntax in enumerate(syntaxes)
    ]
