"""Parsing the text of one cell."""

import random

import pytest

from leafsolve.data.tables.cell_parsing import is_date, parse_number

NUMBERS = {
    "12": (12, ""), "-.5": (-0.5, ""), "5.": (5, ""), "1e-3": (1e-3, ""), "−33": (-33, ""), "０．２５": (0.25, ""),
    "1,234.5": (1234.5, ""), "1.234,5": (1234.5, ""), "1 234 567,8": (1234567.8, ""), "1'234": (1234, ""),
    "$1,36,170.00": (136170, "$"), "12,34,567": (1234567, ""), "0,125": (0.125, ""), "1234,567": (1234.567, ""),
    "R$ 33": (33, "R$"), "Rs.500": (500, "Rs."), "12,50 zł": (12.5, "zł"), "CHF 12.–": (12, "CHF"), "€12": (12, "€"),
    "12,- €": (12, "€"), "₹ 7": (7, "₹"), "$1.2M": (1.2e6, "$"), "-$5": (-5, "$"), "$-5": (-5, "$"),
    "($1,450.5)": (-1450.5, "$"), "$ (5)": (-5, "$"), "1450.5-": (-1450.5, ""), "$-": (0, "$"), "- €": (0, "€"),
    "5%": (0.05, "%"), "(2.5 %)": (-0.025, "%"), "3.5 kg": (3.5, "kg"), "20°C": (20, "°C"), "48 m²": (48, "m²"),
    "90 km/h": (90, "km/h"), "5 m/s": (5, "m/s"), "800 sq ft": (800, "sq ft"), "5'6\"": (5.5, "ft"), "6'0": (6, "ft"),
}  # fmt: skip


@pytest.mark.parametrize("text", NUMBERS)
def test_number_is_parsed_with_its_unit(text):
    number = parse_number(text)
    assert (pytest.approx(number.value), number.unit) == NUMBERS[text]
    assert not number.ambiguous_separator


@pytest.mark.parametrize(
    "text",
    [
        "1 2",
        "10 20 30",
        "1_000",
        "0x10",
        "1 1/2",
        "5%5",
        "1.2.3",
        "1,23,45",
        "(5",
        "--5",
        "A1",
        "person 3",
        "2nd",
        "3+",
        "<5",
        "10-20",
        "inf",
        "12:30",
        "",
    ],
)
def test_other_text_is_not_a_number(text):
    assert parse_number(text) is None


def test_formatted_numbers_round_trip():
    rng = random.Random(0)
    for _ in range(500):
        value = round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 9), 3)
        thousands_separator, decimal_separator = rng.choice([",.", ".,", " ,", "'."])
        digits = f"{abs(value):,.{rng.choice([3, 3, 5])}f}"
        digits = digits.translate(str.maketrans(",.", thousands_separator + decimal_separator))
        text = rng.choice(["{}", "${}", "{} €", "{} kg"]).format(digits)
        if value < 0:
            text = rng.choice(["-{}", "({})"]).format(text)
        assert parse_number(text).resolve_value(decimal_separator) == value, text


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31",
        "31.1.24",
        "1/31/2024 9:05 PM",
        "2024-01-31T10:00:00+01:00",
        "31 Jan 2024",
        "5 May",
        "January 31, 2024",
        "Jan-24",
        "2024-01",
        "1981 Q2",
        "Mon, 01 Jan 2024 10:00:00 GMT",
        "31. März 2024",
        "2024年1月31日",
        "Jan 1, 2024 at 5:00 PM",
        "10/Oct/2000:13:55:36 -0700",
        "01JAN2020:00:00:00",
        "1 de enero de 2020",
        "5 September",
        "12:30",
    ],
)
def test_date_is_recognized(text):
    assert is_date(text, parse_number(text))
