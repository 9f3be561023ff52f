"""One table in every file format and dialect, and the errors for invalid files."""

import gzip
import io
import json
import sys
import unicodedata
from pathlib import Path

import duckdb
import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.config.options import remove_keys
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.reading import open_table
from leafsolve.storage.migrations import FORMAT_2_PARSE_OPTIONS
from leafsolve.training.job import Job
from tests.data.tables.helpers import (
    CUSTOMER_HEADER,
    CUSTOMER_ROWS,
    init_and_load,
    make_customer_config,
    read_table,
    write_customers,
    write_rows,
    write_text,
    write_workbook,
)

FORMAT_DEPENDENT_KEYS = ["fingerprints", "parse_options", "separator", "decimal", "unit"]


def load_encoded(path):
    """Return the encoded training set, and the parts of its preprocessing that do not depend on the file format."""
    data = Job(make_customer_config(path)).data
    arrays = {name: array.tolist() for name, array in data.train.get_batch(np.arange(len(data.train))).items()}
    return arrays, remove_keys(data.preprocessing.to_config(), FORMAT_DEPENDENT_KEYS)


def format_with_decimal_comma(cell):
    return f"{cell:,}".translate(str.maketrans(",.", ".,")) if isinstance(cell, float) else cell


def write_xlsx():
    return write_workbook(Data=[["Customers"], [], CUSTOMER_HEADER, *CUSTOMER_ROWS])


def write_parquet():
    duckdb.read_csv(write_customers()).write_parquet("t.parquet")
    return "t.parquet"


def write_parquet_parts():
    """Write the last column as a Hive partition, beside the files that Spark adds."""
    for index, row in enumerate(duckdb.read_csv(write_customers()).to_arrow_table().to_batches(1)):
        Path(directory := f"parts/{index}/kind={row['kind'][0]}").mkdir(parents=True)
        duckdb.from_arrow(row.drop_columns("kind")).write_parquet(f"{directory}/part-0")
    Path("parts/_SUCCESS").touch()
    return "parts"


def write_json(path, template="{}\n", separator="\n", **options):
    rows = (
        {name: cell for name, cell in zip(CUSTOMER_HEADER, row, strict=True) if cell != ""} for row in CUSTOMER_ROWS
    )
    return write_text(template.format(separator.join(json.dumps(row, **options) for row in rows)), path)


def compress(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    return f"{path}.gz"


def replace_cell(row_index, column_index, value):
    """Return the header and the rows of the customer table, with one cell replaced."""
    rows = [list(row) for row in CUSTOMER_ROWS]
    rows[row_index][column_index] = value
    return [CUSTOMER_HEADER, *rows]


WRITERS = {
    "tabs": lambda: write_customers("t.tsv", delimiter="\t"),
    "semicolons and decimal commas": lambda: write_customers(delimiter=";", format_cell=format_with_decimal_comma),
    "quoted decimal commas": lambda: write_customers(format_cell=format_with_decimal_comma),
    "thousands and currency": lambda: write_customers(
        format_cell=lambda cell: f"${cell:,}" if isinstance(cell, float) else cell
    ),
    "byte-order mark": lambda: write_customers(encoding="utf-8-sig"),
    "cp1252": lambda: write_customers(encoding="cp1252"),
    "utf-16": lambda: write_customers(encoding="utf-16", delimiter="\t"),
    "title": lambda: write_customers(preamble="Customers, by city\n\n"),
    "padded title": lambda: write_customers(preamble="Customers,,,,,,\n,,,,,,\n"),
    "separator declaration": lambda: write_customers(preamble="sep=;\n", delimiter=";"),
    "blank rows": lambda: write_rows(
        [CUSTOMER_HEADER, [], *CUSTOMER_ROWS[:9], [""] * 7, [" "], *CUSTOMER_ROWS[9:], [], []]
    ),
    "spaces and N/A": lambda: write_customers(format_cell=lambda cell: f" {cell} " if cell != "" else "N/A"),
    "trailing separators": lambda: write_rows([*row, ""] for row in (CUSTOMER_HEADER, *CUSTOMER_ROWS)),
    "day-first dates": lambda: write_customers(format_cell=lambda cell: ".".join(str(cell).split("-")[::-1])),
    "decomposed accents": lambda: write_customers(format_cell=lambda cell: unicodedata.normalize("NFD", str(cell))),
    "xlsx": write_xlsx,
    "parquet": write_parquet,
    "parquet parts": write_parquet_parts,
    "JSON Lines": lambda: write_json("t.data", "\ufeff{}", "\r\n\n", ensure_ascii=False),
    "JSON array": lambda: write_json("t.json", "[\n{}\n]\n", ",\n", indent=2),
    "gzip": lambda: compress(write_customers(encoding="utf-16")),
    "gzip of JSON Lines": lambda: compress(write_json("t.jsonl")),
}


@pytest.mark.parametrize("variant", WRITERS)
def test_every_format_gives_the_same_data(variant):
    assert load_encoded(WRITERS[variant]()) == load_encoded(write_customers("clean.csv"))


@pytest.mark.parametrize("cell", ["($1,450.5)", "1450.5-"])
def test_accounting_negatives_equal_plain_ones(cell):
    assert load_encoded(write_rows(replace_cell(6, 3, cell))) == load_encoded(write_rows(replace_cell(6, 3, -1450.5)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (replace_cell(6, 2, "big"), "t.csv: row 7 of column 'size' holds 'big'"),
        (replace_cell(6, 2, "inf"), "row 7 of column 'size' holds 'inf'"),
        ([CUSTOMER_HEADER, *CUSTOMER_ROWS, CUSTOMER_ROWS[0][:3]], "t.csv:42: .*only 3"),
        ([CUSTOMER_HEADER], "t.csv: is empty"),
        ([[]], "t.csv: is empty"),
        ([["a", "A", "kind"], [1, 2, "x"]], "two columns"),
        ([["a", "kinds"], [1, "x"]], "did you mean 'kinds'"),
        ([["a", "kind"], ["1,234", "x"], ["5", "y"]], "data.decimal"),
    ],
)
def test_invalid_table_is_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        load_encoded(write_rows(rows))


@pytest.mark.parametrize("write_file", [write_xlsx, write_parquet, WRITERS["gzip"]])
def test_truncated_file_is_rejected(write_file):
    path = Path(write_file())
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=f"{path}: is truncated"):
        load_encoded(str(path))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1, "kind": "x"', "t.jsonl:22: invalid JSON"),
        ('{"a": 1, "a": 2}', "t.jsonl:22: .*duplicate key 'a'"),
        ("[1, 2]", "t.jsonl:22: expected a JSON object"),
        ('{"a": "big", "kind": "x"}', "t.jsonl:22: 'a' holds 'big'"),
    ],
)
def test_invalid_json_line_is_named(line, message):
    lines = [json.dumps({"a": index / 4, "kind": "xy"[index % 2]}) for index in range(20)]
    with pytest.raises(InputError, match=message):
        load_encoded(write_text("\n".join([*lines, "", line, *lines]), "t.jsonl"))


def test_nested_objects_become_columns_and_lists_of_them_stay_json():
    messages = [{"role": "user", "content": "a\u2028b"}]
    rows = [{"user": {"age": 3, "home": {"it's": "Bern"}}, "messages": messages}, {"user": None, "late": 1}]
    write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "t.jsonl")
    duckdb.read_json("t.jsonl").write_parquet("t.parquet")
    for table in map(read_table, ("t.jsonl", "t.parquet", rows)):
        assert table.names == ["user.age", "user.home.it's", "messages", "late"]
        assert [table[name].to_strings() for name in ("user.age", "late")] == [["3", ""], ["", "1"]]
        assert json.loads(table["messages"].to_strings()[0]) == messages


def test_parquet_parts_are_matched_by_name(capsys):
    for name, query in {
        "p=a/1": "1 as x, 2 as y",
        "p=__HIVE_DEFAULT_PARTITION__/2": "4 as y, 3.5 as x, 5 as z",
    }.items():
        Path("parts", name).parent.mkdir(parents=True)
        duckdb.sql(f"select {query}").write_parquet(f"parts/{name}.parquet")
    write_text("x\n1\n", "parts/more.csv")
    table = read_table("parts")
    columns = {name: table[name].to_strings() for name in table.names}
    assert columns == {"x": ["3.5", "1"], "y": ["4", "2"], "z": ["5", ""], "p": ["", "a"]}
    warnings = capsys.readouterr().err
    assert "skipped more.csv" in warnings
    assert "some parts lack z" in warnings


def test_directories_above_the_parts_are_not_partitions():
    Path("x=9/parts/p=a").mkdir(parents=True)
    duckdb.sql("select 1 as x").write_parquet("x=9/parts/p=a/part.parquet")
    table = read_table("x=9/parts")
    assert {name: table[name].to_strings() for name in table.names} == {"x": ["1"], "p": ["a"]}


def test_models_of_format_2_read_nested_parquet_values_as_text():
    duckdb.sql("select ['a', 'b'] as tags, {'k': 1} as record").write_parquet("nested.parquet")
    table = open_table("nested.parquet", ParseOptions(**FORMAT_2_PARSE_OPTIONS), {})
    assert {name: table[name].to_strings() for name in table.names} == {"tags": ["[a, b]"], "record": ["{'k': 1}"]}


def test_parquet_splits_are_not_merged():
    Path("parts").mkdir()
    for split in ("train", "test"):
        duckdb.sql("select 1 as x").write_parquet(f"parts/{split}-00000-of-00001.parquet")
    with pytest.raises(InputError, match="holds several splits"):
        read_table("parts")


@pytest.mark.parametrize("variant", ["tabs", "parquet", "xlsx", "gzip of JSON Lines"])
def test_standard_input_equals_the_file(monkeypatch, variant):
    path = WRITERS[variant]()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(path).read_bytes())))
    assert load_encoded("-") == load_encoded(path)
    assert Job(make_customer_config("-")).resolved_config["data"]["train"] == "-"
    Path(path).unlink()
    assert len(init_and_load("-", "data.target=kind").train) == 40
