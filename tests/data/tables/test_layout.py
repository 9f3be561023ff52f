"""Header, footer and summary detection: which rows of a file are data."""

import numpy as np
import pytest

from leafsolve import InputError
from leafsolve.config import Document
from leafsolve.data.tables.options import ColumnFormat, ParseOptions
from leafsolve.data.tables.reading import open_table
from leafsolve.training.job import Job
from tests.data.tables.helpers import (
    CUSTOMER_ROWS,
    FLOATS,
    HEADER,
    INTEGERS,
    LABELS,
    ROW_COUNT,
    ROWS,
    extract_overrides,
    format_rows,
    get_column_values,
    get_input_names,
    init_and_load,
    init_and_train,
    load_unlabelled,
    make_customer_config,
    read_table,
    write_columns,
    write_rows,
    write_text,
    write_workbook,
)

QUOTED_HEADER = [f'"{name}"' for name in HEADER]
LAYOUTS = {
    "spaces": format_rows([HEADER, *ROWS], "   "),
    "R row names": format_rows([QUOTED_HEADER, *([f'"{number}"', *row] for number, row in enumerate(ROWS, 1))], " "),
    "data frame index": format_rows([["", *HEADER], *([index % 30, *row] for index, row in enumerate(ROWS))]),
    "units": format_rows([HEADER, ["m", "kg", ""], *ROWS]),
    "dashes for units": format_rows([HEADER, ["-", "-", ""], *ROWS]),
    "descriptions": format_rows([HEADER, ["First reading", "Second reading", "Outcome"], *ROWS]),
    "column groups": format_rows([["Inputs", "", "Output"], HEADER, *ROWS]),
    "metadata above": format_rows([["Report", "Sales", "2024"], ["Rows", 60, ""], [], HEADER, *ROWS]),
    "full-width title": format_rows([["Made by", "the", "team"], HEADER, *ROWS]),
    "notes below": format_rows([HEADER, *ROWS, [], ["Source: the office", " 2024"], ["* provisional"]]),
    "scattered notes": format_rows([HEADER, *ROWS, ["Notes", "", ""], ["", "as of", ""], ["", "", "end"]]),
    "quoted note": format_rows([HEADER, *ROWS, ["______"], ['"Until 1980: estimates\n\nLater: counts"'], ["Us, 2020"]]),
    "padded notes": format_rows([HEADER, *ROWS, ["Figures are rounded", "", ""]], ";"),
    "total": format_rows([HEADER, *ROWS, ["Total", sum(INTEGERS), ""]]),
    "unlabelled total": format_rows([HEADER, *ROWS, [FLOATS.sum().round(2), sum(INTEGERS), ""]]),
    "mean": format_rows([HEADER, *ROWS, ["Average", round(np.mean(INTEGERS), 2), ""]]),
    "subtotals": format_rows(
        [HEADER, *ROWS[:9], ["Subtotal", sum(INTEGERS[:9]), ""], *ROWS[9:], ["Subtotal", sum(INTEGERS[9:]), ""]]
    ),
    "concatenated files": format_rows([HEADER, *ROWS[:30], HEADER, *ROWS[30:]]),
    "Markdown": "".join(f"| {' | '.join(map(str, row))} |\n" for row in [HEADER, ["---"] * 3, *ROWS]),
    "code fence": f"```csv\n{format_rows([HEADER, *ROWS])}```\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("overrides", [(), ("data.target=y",)])
def test_header_and_data_rows_are_detected(layout, overrides):
    data = init_and_load(write_text(LAYOUTS[layout], "t.data"), *overrides)
    assert get_input_names(data) == ["a", "v"]
    np.testing.assert_allclose(get_column_values(data, "a"), FLOATS, atol=1e-5)
    np.testing.assert_allclose(get_column_values(data, "v"), INTEGERS, atol=1e-5)


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [[2, 2, "up"], *ROWS],
        [["A title"], *ROWS],
        [[label, "pq"[integer % 2], "rst"[integer % 3]] for _, integer, label in ROWS],
    ],
)
def test_headerless_table_keeps_its_first_row(rows):
    path = write_text(format_rows(rows))
    with pytest.raises(InputError, match="no header was detected"):
        init_and_load(path, "data.target=up")
    assert len(init_and_load(path, "data.target=column 3").train) == sum(len(row) == 3 for row in rows)


def test_first_row_of_a_label_and_a_text_is_data_unless_it_has_an_expected_name():
    rows = [[label, f"see you at gate {index} today"] for index, label in enumerate(LABELS)]
    assert read_table(write_rows(rows)).row_count == ROW_COUNT
    assert open_table(write_rows([["up", "text"], *rows]), ParseOptions(), {"up": ColumnFormat()}).names == [
        "up",
        "text",
    ]


def test_headerless_prediction_file_may_omit_the_target():
    training_path = write_text(format_rows(row[::-1] for row in ROWS))
    new_path = write_text(format_rows([ROWS[0][1::-1]]), "new.csv")
    model = init_and_train(training_path, "data.target=column 1")
    np.testing.assert_allclose(model.predict(new_path), model.predict(training_path)[:1], atol=1e-6)


@pytest.mark.parametrize("names", [["0", "1", "2"], ["2019", "2020", "y"], ["400.5", "401", "y"]])
def test_column_names_may_be_numbers(names):
    path = write_rows([names, *([value, integer, integer % 2] for value, integer, _ in ROWS)])
    assert len(init_and_load(path, f"data.target={names[-1]}").train) == ROW_COUNT


def test_duplicate_names_are_prefixed_with_the_row_above():
    rows = [[value, integer, integer, value, label] for value, integer, label in ROWS]
    path = write_rows([["A", "", "B", "", ""], ["min", "max", "min", "max", "y"], *rows])
    assert get_input_names(init_and_load(path)) == ["A min", "A max", "B min", "B max"]


@pytest.mark.parametrize("header", [HEADER, ["T", "t", "v", "y"], ["v", "v", "a", "y"]])
def test_suggested_override_fixes_a_short_or_duplicated_header(header):
    path = write_rows([header, *([index, *row] for index, row in enumerate(ROWS))])
    with pytest.raises(InputError, match=r"3 columns, but this row has 4|two columns") as error:
        init_and_load(path)
    data = init_and_load(path, extract_overrides(error.value)[0])
    assert data.preprocessing.classes == ["down", "up"]
    assert len(data.train) == len(load_unlabelled(data.preprocessing, path)) == ROW_COUNT


@pytest.mark.parametrize(
    "header", ["#,size,kind", ",size,kind", "Sizes, by kind\nid,size,kind", "# made by hand\nid,size,kind"]
)
def test_header_of_a_narrow_table_is_detected(header):
    rows = [[index, row[3], row[6]] for index, row in enumerate(CUSTOMER_ROWS)]
    path = write_text(f"{header}\n{format_rows(rows)}")
    assert get_input_names(Job(make_customer_config(path)).data) == ["size"]


def test_prediction_file_may_have_the_configured_header():
    path = write_text(format_rows(ROWS))
    preprocessing = init_and_load(path, "data.header=[a, v, y]", "data.target=y").preprocessing
    features = [
        load_unlabelled(preprocessing, write_text(text, "new.csv")).arrays["data"].compact.tolist()
        for text in ("1,20\n", "a,v\n1,20\n", "v,id,a\n20,x,1\n", "a,v,y\n1,20,up\n")
    ]
    assert len(features[0]) == 1
    assert features == [features[0]] * 4
    assert len(load_unlabelled(preprocessing, write_text(",\n1,20\n", "new.csv"))) == 2


SALES_HEADER = ["region", "units", "price", "y"]
SALES = [
    [["north", "south", "east"][index % 3], integer, value, 3 * integer + index]
    for index, (value, integer, _) in enumerate(ROWS)
]


def make_summary(label, rows=SALES, statistic=np.sum):
    return [label, *(round(float(statistic([row[column] for row in rows])), 2) for column in (1, 2, 3))]


SALES_WITH_OTHER_ROWS = {
    "leading total": [make_summary("All regions"), *SALES],
    "arbitrary label": [*SALES, make_summary("World")],
    "bold label": [*SALES, make_summary("**Total**")],
    "stale total": [*SALES, make_summary("Total", SALES[:-2])],
    "short total": [*SALES, ["Total", sum(INTEGERS)]],
    "statistics": [*SALES, make_summary("Median", statistic=np.median), make_summary("SD", statistic=np.std)],
    "extremes": [*SALES, make_summary("Min", statistic=np.min), make_summary("Max", statistic=np.max)],
    "unlabelled subtotals": [
        *SALES[:20],
        make_summary("", SALES[:20]),
        *SALES[20:],
        make_summary("", SALES[20:]),
        make_summary(""),
    ],
    "years": [["", 2020, 2020, 2021], *SALES],
    "column numbers": [[1, 2, 3, 4], *SALES],
    "column numbers in parentheses": [["(1)", "(2)", "(3)", "(4)"], *SALES],
    "units with numbers": [["", "1000 t", "$000", "%"], *SALES],
    "second table": [*SALES, [], ["Summary", "n", "mean", "sum"], ["north", 20, 0.1, 2500], ["east", 20, 0.2, 2600]],
}


@pytest.mark.parametrize("case", SALES_WITH_OTHER_ROWS)
def test_rows_that_are_not_data_are_skipped(case):
    rows = [SALES_HEADER, *SALES_WITH_OTHER_ROWS[case]]
    for path in (write_text(format_rows(rows)), write_workbook(Data=rows)):
        np.testing.assert_allclose(get_column_values(init_and_load(path), "units"), INTEGERS, atol=1e-4)


def test_total_may_be_a_category():
    firms = [*(f"firm {index % 7}" for index in range(ROW_COUNT - 1)), "Total"]
    path = write_columns(firm=firms, loss=["Total", "Partial"], v=INTEGERS, y=LABELS)
    assert len(init_and_load(path).train) == ROW_COUNT


@pytest.mark.parametrize(
    "text",
    [
        "# a v y\n" + format_rows(ROWS, " "),
        "# a,v,y\n" + format_rows([value, integer, integer % 2] for value, integer, _ in ROWS),
        format_rows([HEADER, *ROWS], " ") + "Measured by the lab in 2020\n",
        format_rows([HEADER, *ROWS]) + "\x1a",
        format_rows([HEADER, *ROWS]).rstrip() + "\x1a",
    ],
)
def test_comment_markers_and_trailers_are_skipped(text):
    data = init_and_load(write_text(text))
    assert len(data.preprocessing.classes) == 2
    np.testing.assert_allclose(get_column_values(data, "a"), FLOATS, atol=1e-5)


@pytest.fixture
def preprocessing():
    return init_and_load(write_rows([HEADER, *ROWS])).preprocessing


def count_samples(preprocessing, text):
    return len(load_unlabelled(preprocessing, write_text(text, "new.csv")))


@pytest.mark.parametrize(
    "body",
    [
        "Ann,1,2\n#N/A,#N/A,#N/A",
        "Ann,1,2\n#A12,,",
        ",-,\nBob,1,2\nCy,3,4",
        "Ann,1,2\n*Bob,,",
        "Ann,-,\nBob,1,2\nCy,3,4",
        "Ann,--,--\nBob,1,2\nCy,3,4",
        "Ann,pending,pending\nBob,1,2\nCy,3,4",
        "Ann,10,1\nBob,20,2\nAll Saints,30,5\nZed,5,5",
        "Ann,10,1\nBob,20,2\nCy,30,2\nMean Bean Cafe,20,7",
        "Ann,10,1\nBob,20,2\nTotal Wine,,",
        "Ann,10,1\nBob,20,2\nCy,5,1\nMax,20,2",
        "A,1,\nB,2,\nC,1,\nD,3,1\n,7,",
        "A,1,1\nB,2,2\nC,3,3",
        "Ann,10,1\n,,\nBob,20,\nCy,,",
        "Ann,10,1\n\nBob,,",
        ",,",
    ],
)
def test_every_row_of_a_small_file_is_kept(preprocessing, body):
    preprocessing = preprocessing.with_overrides({"gaps": ["--", "pending"]})
    assert count_samples(preprocessing, f"name,a,v\n{body}\n") == len(body.replace("\n\n", "\n").split("\n"))


@pytest.mark.parametrize(
    "text",
    [
        "Export\nMade today\nBy me\na,v\n1,20\n",
        "a,v\n1,20\n\nSource: us\nAll rights reserved\nPage 1\n",
        "a,v\nkg,m\n1,20\n",
        "a,v\n1,20\nTotal,20\n",
    ],
)
def test_single_row_is_detected_among_titles_and_notes(preprocessing, text):
    assert count_samples(preprocessing, text) == 1


@pytest.mark.parametrize("body", ["1,234,5", "1,234,5\n2,500,6", "1,2\n3,4\n5", "5 kg,3 cm\n1,2\n3,4"])
def test_malformed_row_is_rejected(preprocessing, body):
    with pytest.raises(InputError, match=r"this row has|row 1 of"):
        count_samples(preprocessing, f"a,v\n{body}\n")


@pytest.mark.parametrize(
    ("text", "row_count"),
    [('a\n1\n""\n2\n""\n', 4), ("a\n1\n\n2\n\n", 3), ("a,n\n1,p\n,\n2,q\n,\n", 4), ("a,n\n1,p\n\n2,q\n,\n,\n", 2)],
)
def test_empty_rows_get_predictions_unless_they_are_padding(text, row_count):
    model = init_and_train(write_columns(a=FLOATS, y=LABELS))
    assert len(model.predict(write_text(text, "new.csv"))) == row_count


def test_trailing_empty_rows_do_not_depend_on_earlier_rows(preprocessing, capsys):
    assert [count_samples(preprocessing, f"a,v\n1,2\n{row}\n3,4\n,\n,\n") for row in ("5,6", ",")] == [3, 3]
    overrides = Document.from_overrides(extract_overrides(capsys.readouterr().err.strip()), "data").data["data"]
    assert count_samples(preprocessing.with_overrides(overrides), "a,v\n1,2\n,\n3,4\n,\n,\n") == 5


def test_word_under_each_column_name_is_part_of_the_header():
    rows = [[integer, label, label, label] for _, integer, label in ROWS]
    data = init_and_load(write_rows([["v", "p", "q", "y"], ["", *["Response"] * 3], *rows]))
    assert (len(data.train), data.preprocessing.classes) == (ROW_COUNT, ["down", "up"])


@pytest.mark.parametrize("write_file", [write_rows, lambda rows: write_workbook(Data=rows)])
def test_line_options_replace_detection(write_file, capsys):
    path = write_file([["Title"], HEADER, ["m", "kg", "unit"], *ROWS, ["Source: us", "", ""]])
    assert read_table(path).row_count == ROW_COUNT
    warnings = capsys.readouterr().err
    assert all(text in warnings for text in ("1 is skipped as a title", "first_line=3", "last_line=64"))
    assert open_table(path, ParseOptions(first_line=3, last_line=64), {}).row_count == ROW_COUNT + 2
    table = open_table(path, ParseOptions(first_line=6, last_line=40), {})
    assert table["v"].to_strings() == list(map(str, INTEGERS[2:37]))


def test_suggested_override_ends_the_table_above_an_unrecognized_note():
    path = write_rows([HEADER, *ROWS, [1, 2]])
    with pytest.raises(InputError, match="only 2") as error:
        init_and_load(path)
    assert len(init_and_load(path, *extract_overrides(error.value)).train) == ROW_COUNT


@pytest.mark.parametrize("units", [["", "", "-", "-"], ["-"] * 4, ["", "–", "", ""]])
@pytest.mark.parametrize("write_table", [write_rows, lambda rows: write_workbook(Data=rows)], ids=["text", "sheet"])
def test_first_row_of_dashes_is_ambiguous_unless_dashes_recur(preprocessing, units, write_table):
    rows = [["a", "v", "w", "z"], units, *([value, integer, 1, 2] for value, integer, _ in ROWS)]
    with pytest.raises(InputError, match="2 has only dashes") as error:
        load_unlabelled(preprocessing, write_table(rows))
    for override, row_count in zip(extract_overrides(str(error.value)), (ROW_COUNT, ROW_COUNT + 1), strict=True):
        overrides = Document.from_overrides([override], "data").data["data"]
        assert read_row_count(write_table(rows), **overrides) == row_count
    assert read_row_count(write_table([*rows[:9], [1, 2, "-", 3], *rows[9:]])) == ROW_COUNT + 2


def read_row_count(path, **options):
    return open_table(path, ParseOptions(**options), {}).row_count


@pytest.mark.parametrize("names", [["text"], ["id", "text"], ["id", "text", "label"]])
@pytest.mark.parametrize("sentence", ["this text is a text about 2 text files", "the label on the text is 1 of many"])
def test_column_names_in_prose_do_not_select_the_space_separator(names, sentence):
    texts = [sentence, *(f"{index % 3} " + "more words " * (index % 9) + "here" for index in range(40))]
    rows = [[text if name == "text" else index for name in names] for index, text in enumerate(texts)]
    table = open_table(write_rows([names, *rows]), ParseOptions(), {"text": ColumnFormat(), "label": ColumnFormat()})
    assert table["text"].to_strings() == texts
