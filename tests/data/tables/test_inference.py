"""The column types and formats that `init` infers, and the overrides that it suggests for ambiguous columns."""

import numpy as np
import pytest

from leafsolve import InputError
from tests.data.tables.helpers import (
    FLOATS,
    INTEGERS,
    LABELS,
    ROW_COUNT,
    extract_overrides,
    get_column_values,
    get_input_names,
    init_and_load,
    load_unlabelled,
    read_data_section,
    write_columns,
)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([f"€{integer}" for integer in INTEGERS], INTEGERS),
        ([f"{integer} {'year' if integer % 2 else 'years'}" for integer in INTEGERS], INTEGERS),
        ([" $-   ", "$5.00", "($7.00)"], [0, 5, -7]),
        (["-", "5.00", "(7.00)"], [0, 5, -7]),
        (["$142,593", "$51,235"], [142593, 51235]),
        (["950", "1,200", "14,357"], [950, 1200, 14357]),
        (["$15.000", "$990"], [15000, 990]),
        (["$3.459", "$3.290"], [3.459, 3.29]),
        (["Rp 15.000", "Rp 20.000"], [15000, 20000]),
        (["$4.7 million", "$2 billion", "$950,000"], [4.7e6, 2e9, 95e4]),
        (["950M", "2B", "700m", "3B"], [95e7, 2e9, 7e8, 3e9]),
        (["₹45 Lac", "₹1.2 Cr"], [45e5, 12e6]),
        (["5.50 CR", "7.00 DR"], [5.5, -7]),
        (["$5.50 CR", "$7.00"], [-5.5, 7]),
        (["4.5°N", "7.25°S"], [4.5, -7.25]),
        (["1h 47m", "2h", "47m", "1h 5m 30s"], [107, 120, 47, 65.5]),
        (["1.849", "1.270"], [1.849, 1.27]),
        (["950", "1.2k", "3M"], [950, 1200, 3e6]),
        (["5%", "0", "12.5%"], [0.05, 0, 0.125]),
        (["5'11", "6'0"], [5 + 11 / 12, 6]),
        (["..", "1", "***", "3", "unknown", "#DIV/0!"], [2, 1, 2, 3, 2, 2]),
        (range(1900, 1960), range(1900, 1960)),
    ],
)
def test_formatted_numbers_are_parsed(cells, expected):
    data = init_and_load(write_columns(v=cells, k=["p", "q"], y=LABELS))
    np.testing.assert_allclose(get_column_values(data, "v"), np.resize(expected, ROW_COUNT), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("template", "factor"),
    [
        ("R{}.00", 1), ("N{},000", 1000), ("US ${}.00", 1), ("Php {}", 1), ("rs {}", 1), ("BTC {}.0", 1),
        ("Rs. {},000/-", 1000), ('{}"', 1), ("{}'", 1), ("{} sq. ft.", 1), ("{} L/100km", 1), ("{} miles per hour", 1),
        ("%{}", 0.01), ("{},000+", 1000), ("{}.0D+02", 100), ('="{}"', 1), ("'{}", 1), ("\u200e{}", 1),
        ("{} marks", 1), ("{} decibels", 1), ("{} ft 0 in", 1), ("{}.000 €", 1000),
    ],
)  # fmt: skip
def test_arbitrary_unit_is_read_identically_in_training_and_in_a_single_row(template, factor):
    data = init_and_load(write_columns(a=FLOATS, v=list(map(template.format, INTEGERS)), y=LABELS))
    np.testing.assert_allclose(get_column_values(data, "v"), np.multiply(INTEGERS, factor), rtol=1e-4)
    first_row = load_unlabelled(data.preprocessing, {"a": [FLOATS[0]], "v": [template.format(INTEGERS[0])]})
    np.testing.assert_allclose(first_row.arrays["data"].compact, data.train.arrays["data"].compact[:1], atol=1e-6)


def test_configured_unit_is_stripped():
    data = init_and_load(write_columns(v=["R1", "R2"], y=LABELS), "data.columns.v.unit=R")
    np.testing.assert_allclose(get_column_values(data, "v")[:2], [1, 2], atol=1e-6)


@pytest.mark.parametrize(
    ("cells", "column_type"),
    [
        (["2020-01-01", "unknown", "2020-01-03", "soon", "2020-01-05"], "date"),
        (["1st", "2nd", "3rd", "3rd"], "category"),
        (["1A", "2A", "2B"], "category"),
        (["0", "+", "++", "+++"], "category"),
        ([f"{'PC ' * (index % 4 == 0)}{17000 + 7 * index}" for index in range(ROW_COUNT)], "identifier"),
        (range(1, ROW_COUNT + 1), "identifier"),
    ],
)
def test_non_numeric_types_are_inferred(cells, column_type):
    init_and_load(write_columns(a=FLOATS, v=cells, y=LABELS))
    assert read_data_section()["columns"]["v"] == column_type


@pytest.mark.parametrize("cells", [["Grade 1", "Grade 2", "Grade 3"], ["Q1", "Q2", "Q3"], ["v1.0", "v1.1", "v2.0"]])
def test_numbered_labels_are_categories(cells):
    assert init_and_load(write_columns(v=cells, y=LABELS)).preprocessing.inputs.columns[0].categories == cells


@pytest.mark.parametrize(
    ("name", "cells"),
    [("temperature", range(20, 80)), ("x", range(ROW_COUNT)), ("Index", range(5)), ("", range(1950, 2010))],
)
def test_measurements_are_not_identifiers(name, cells):
    assert len(get_input_names(init_and_load(write_columns(**{name: cells}, a=FLOATS, y=LABELS)))) == 2


def test_dropped_column_does_not_affect_the_decimal_separator():
    path = write_columns("t.tsv", "\t", v=["1.849", "1.270"], rooms=["1,2", "3,4", "5,6"], y=LABELS)
    data = init_and_load(path, "data.drop=rooms")
    np.testing.assert_allclose(get_column_values(data, "v")[:2], [1.849, 1.27], rtol=1e-6)


@pytest.mark.parametrize(
    "columns",
    [
        {"Sepal.Length=": [*INTEGERS[:3], "refused"], "y": LABELS},
        {"v": ["5 kg", "7 kg", *(f"{integer} kg" for integer in INTEGERS[:20]), "500 g"], "y": LABELS},
        {"v": ["$5", "€7", "$9"], "y": LABELS},
        {"v": ["1,234", "5"], "y": LABELS},
        {"a": FLOATS, "v": ["1.250", "2.500", "120"], "y": LABELS},
        {"a": FLOATS, "v": ["$15.000", "$20.000"], "y": LABELS},
        {"a": FLOATS, "v": ["10.500 €", "20.000 €"], "y": LABELS},
        {"v": [f"GEL {integer}" for integer in INTEGERS], "y": LABELS},
        {"v": [cell for value in FLOATS for cell in (value, "BDL")], "y": LABELS},
        {"a": FLOATS, "y": ["1", "X", "2"]},
        {"a": FLOATS, "y": ["Aaa", "AAA", "Baa"]},
        {"a": FLOATS, "y": ["BB", "Bb", "bb", "unknown"]},
        {"a": FLOATS, "y": ["NA", *["Europe", "Asia", "Middle East"] * 5]},
        {"v": ["1.849", "1.270"], "rooms": ["1", "1,2"], "y": LABELS},
        {"a": FLOATS, "y": ["+", "-", "?", "++"]},
        {"a": FLOATS, "y": ["EU", "APAC", "EU", "AS", "EU", "AS", "EU", "NA"]},
        {"a": FLOATS, "y": ["a", "A", "b"]},
    ],
)
def test_ambiguous_column_suggests_two_working_overrides(columns):
    path = write_columns(**columns)
    with pytest.raises(InputError) as error:
        init_and_load(path)
    first_override, second_override = extract_overrides(error.value)
    first, second = init_and_load(path, first_override), init_and_load(path, second_override)
    assert first.preprocessing.to_config() != second.preprocessing.to_config()


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["500", "1,000", "5,000", "1"], ["1", "500", "1,000", "5,000"]),
        (["1.0", "1.1", "1.10", "01"], ["01", "1.0", "1.1", "1.10"]),
        (["0.0", "1.0", "1.0", "1"], ["0.0", "1.0"]),
        (["Yes", "Yes", "yes", "No", "NO", "No", "NA", ""], ["No", "Yes"]),
    ],
)
def test_class_names_keep_their_spelling(cells, classes):
    assert init_and_load(write_columns(a=FLOATS, y=cells), task="classes").preprocessing.classes == classes


def test_single_class_is_rejected():
    with pytest.raises(InputError, match="only the class 'up'"):
        init_and_load(write_columns(a=FLOATS, y=["up"]))


@pytest.mark.parametrize("response", [np.arange(ROW_COUNT) + 0.5, np.cos(np.linspace(0, 6.28, ROW_COUNT)).round(3)])
def test_counter_that_predicts_the_target_is_ambiguous(response):
    path = write_columns(dose=range(ROW_COUNT), a=FLOATS, y=response)
    with pytest.raises(InputError, match="'dose' counts the rows") as error:
        init_and_load(path)
    names = [get_input_names(init_and_load(path, override)) for override in extract_overrides(error.value)]
    assert names == [["dose", "a"], ["a"]]
    assert get_input_names(init_and_load(write_columns(Obs=range(ROW_COUNT), a=FLOATS, y=response))) == ["a"]
