"""Delimited text: quoting, separators, encodings, and the agreement of the two parsers."""

from pathlib import Path

import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.data.sources import open_source
from leafsolve.data.tables import delimited
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.request import TableRequest
from tests.data.tables.helpers import (
    FLOATS,
    HEADER,
    INTEGERS,
    LABELS,
    ROW_COUNT,
    ROWS,
    extract_overrides,
    format_rows,
    get_column_values,
    init_and_load,
    init_and_train,
    load_unlabelled,
    read_table,
    write_columns,
    write_rows,
    write_text,
)


def test_quoted_cells_keep_separators_and_newlines():
    cells = ["x\n,,\ny", "x\n\ny", 'p\n"\nq', "a,b"]
    table = read_table(write_columns(a=cells, v=INTEGERS))
    assert table.row_count == ROW_COUNT
    assert table["a"].texts == cells


def test_unclosed_quote_is_reported_with_its_line():
    path = write_text(format_rows([HEADER, *ROWS[:5], [1, 2, '"up'], *ROWS[5:]]))
    with pytest.raises(InputError, match=r"t.csv:7: a quote opens here") as error:
        init_and_load(path)
    assert init_and_load(path, *extract_overrides(error.value)).preprocessing.classes == ['"up', "down", "up"]


@pytest.mark.parametrize("min_duckdb_characters", [0, 2**21])
def test_tab_separated_text_is_read_with_or_without_quoting(monkeypatch, min_duckdb_characters):
    monkeypatch.setattr(delimited, "MIN_DUCKDB_CHARACTERS", min_duckdb_characters)
    rng = np.random.default_rng(0)
    for _ in range(5):
        texts = rng.choice(['"Go" he said', '"open', 'closed"', '"whole"', "plain text", '5" disk'], ROW_COUNT).tolist()
        rows = [("y", "text"), *zip(LABELS, texts, strict=True)]
        for path in (write_text(format_rows(rows, "\t"), "a.tsv"), write_rows(rows, "b.tsv", delimiter="\t")):
            assert read_table(path)["text"].to_strings() == texts


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Text" is bad\ngood\n', ['"Text" is bad', "good"]),
        ("Text, he said\ngood\n", ["Text, he said", "good"]),
        ("a\tb\nc\td\n", ["a\tb", "c\td"]),
        ('id,"text"\n1,good\n', ["good"]),
        ("id, text\n1, good\n", ["good"]),
    ],
)
def test_txt_file_has_one_text_per_line_unless_it_has_a_header(text, expected):
    request = TableRequest(ParseOptions(), [Column(name="text", type="text")], [])
    assert open_source(write_text(text, "t.txt")).read_table(request)["text"].to_strings() == expected


@pytest.mark.parametrize("min_duckdb_characters", [0, 2**21])
def test_two_stray_quotes_do_not_merge_rows(monkeypatch, min_duckdb_characters):
    monkeypatch.setattr(delimited, "MIN_DUCKDB_CHARACTERS", min_duckdb_characters)
    stray_quotes = {5: '"big', 20: '12"'}
    rows = [[stray_quotes.get(index, "k"), *row] for index, row in enumerate(ROWS)]
    data = init_and_load(write_text(format_rows([["n", *HEADER], *rows])))
    np.testing.assert_allclose(get_column_values(data, "v"), INTEGERS, atol=1e-4)


def test_multiline_cell_in_a_middle_column_is_not_split():
    path = write_columns(a=FLOATS, v=INTEGERS, n=["p\nq", "r"], k=INTEGERS, y=LABELS)
    assert len(init_and_load(path).train) == ROW_COUNT


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("other_cell", ["plain words", "some| words"])
@pytest.mark.parametrize("cell", ["Roses are red|\nviolets blue", "One| two\n" * 7 + "end", "Up| he said\n|Anon\nok"])
def test_multiline_cell_with_separators_is_not_split(separator, other_cell, cell):
    cells = [text.replace("|", separator) for text in [other_cell] * 5 + [cell] + [other_cell] * 5]
    path = write_rows([("text", "y"), *zip(cells, range(11), strict=True)], delimiter=separator)
    assert read_table(path).row_count == 11


def test_single_column_is_not_split_at_spaces():
    preprocessing = init_and_load(write_columns(city=["New York", "Los Angeles"], y=LABELS)).preprocessing
    assert len(load_unlabelled(preprocessing, write_text("city\nNew York\nLos Angeles\n", "new.csv"))) == 2


@pytest.mark.parametrize("word", ["é", "£5", "€x", "北京", "°C", "–x"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_encoding_of_a_small_file_is_detected(word, encoding):
    Path("t.csv").write_text(f"town,x\n{word},1\n", encoding, errors="replace")
    assert read_table("t.csv")["town"].texts == [word.encode(encoding, "replace").decode(encoding)]


def test_configured_encoding_is_saved_and_utf8_is_still_read():
    rows = [[value, "да" if value > 0 else "нет"] for value in FLOATS]
    model = init_and_train(write_rows([["a", "y"], *rows], encoding="cp1251"), "data.encoding=cp1251")
    assert model.classes == ["да", "нет"]
    assert model.evaluate("t.csv")["samples"] == ROW_COUNT
    assert model.evaluate(write_rows([["a", "y"], [1, "да"]], "new.csv"))["samples"] == 1


@pytest.mark.parametrize(("separator", "decimal_separator"), [(",", "."), (";", ",")])
def test_csv_module_and_duckdb_agree(monkeypatch, separator, decimal_separator):
    rng = np.random.default_rng(0)
    floats = [f"{value:.3f}".replace(".", decimal_separator) for value in rng.standard_normal(900)]
    columns = [floats, rng.integers(-9, 99, 900), rng.choice(["p", '"q\nr"', "", " s"], 900)]
    rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
    rows[500][:2] = ["NA", "007"]
    rows[501][:2] = ["1_0", "$5"]
    rows[502] = ["", "", ""]
    path = write_text(format_rows([["Title"], HEADER, *rows[:600], [], *rows[600:], [], ["Source: us"]], separator))
    monkeypatch.setattr(delimited, "TAIL_CHARACTERS", 200)
    csv_table = read_table(path)

    monkeypatch.setattr(delimited, "MIN_DUCKDB_CHARACTERS", 4000)
    monkeypatch.delattr(delimited._DelimitedParser, "_parse_body")
    duckdb_table = read_table(path)

    assert csv_table.row_count == duckdb_table.row_count == 900
    for expected, actual in zip(csv_table.columns, duckdb_table.columns, strict=True):
        np.testing.assert_array_equal(actual.numbers, expected.numbers)
        np.testing.assert_array_equal(actual.map_texts(actual.texts, ""), expected.map_texts(expected.texts, ""))
