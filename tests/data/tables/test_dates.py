"""Date columns, against `datetime`, `zoneinfo` and Babel as references."""

import time
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from babel.dates import format_date

from leafsolve.base.errors import InputError
from leafsolve.data.dates.formats import DateFormat
from leafsolve.data.dates.layouts import is_date_text
from leafsolve.data.dates.names import LOCALES, find_month, load_month_names
from leafsolve.data.tables.dates import has_times, is_time_of_day, read_times
from leafsolve.data.tables.frames import table_from_columns
from leafsolve.data.tables.options import ParseOptions
from leafsolve.storage.migrations import _migrate_preprocessing_2
from leafsolve.training.job import Job
from tests.data.tables.helpers import load_unlabelled, read_table, write_rows, write_workbook
from tests.helpers import make_config

DAYS = [datetime(2022, 1, 1) + timedelta(index) for index in range(730)]
NEW_YORK = ZoneInfo("America/New_York")


def read_column(cells, trained=None, **options):
    return read_times(table_from_columns({"t": cells}), "t", ParseOptions(**options), trained)


def to_seconds(times):
    times = [datetime.fromisoformat(time) if isinstance(time, str) else time for time in times]
    return [time.replace(tzinfo=time.tzinfo or UTC).timestamp() for time in times]


def format_all(times, pattern):
    return [time.strftime(pattern) for time in times]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mon Jan 15 2024 12:00:00 GMT+0300 (Moscow Standard Time)", "2024-01-15 12:00+03:00"),
        ("2024-01-15 12:00:00 UTC-05:00", "2024-01-15 12:00-05:00"),
        ("Mon Jan 15 12:00:00 EST 2024", "2024-01-15 12:00-05:00"),
        ("Wed Oct 10 20:19:24 +0000 2018", "2018-10-10 20:19:24"),
        ("2024-01-15 12:00:00.5 +0530 IST", "2024-01-15 12:00:00.5+05:30"),
        ("2024-07-15 12:00 Europe/Berlin", "2024-07-15 12:00+02:00"),
        ("2024-07-15T12:00:00+02:00[Europe/Berlin]", "2024-07-15 12:00+02:00"),
        ("10/Oct/2000:13:55:36 -0700", "2000-10-10 13:55:36-07:00"),
        ("20240131T235958Z", "2024-01-31 23:59:58"),
        ("2024-01-31T07", "2024-01-31 07:00"),
        ("01JAN2020:00:00:00", "2020-01-01"),
        ("Jan 1st, 2024 at 12:05 a.m.", "2024-01-01 00:05"),
        ("1/31/24 5 PM", "2024-01-31 17:00"),
        ("13.03.2004 18.00.00", "2004-03-13 18:00"),
        ("2024-01-31 24:00", "2024-02-01"),
        ("mar, 5 de enero de 2021", "2021-01-05"),
        ("２０２４年１月５日(金) 9時30分", "2024-01-05 09:30"),
        ("Okt-24", "2024-10-01"),
        ("Q3 1981", "1981-07-01"),
        ("1850M02", "1850-02-01"),
        ("2020-W53", "2020-12-28"),
        ("1492-10-12", "1492-10-12"),
        ("0001-01-01", "0001-01-01"),
        ("9999-12-31 23:59:59", "9999-12-31 23:59:59"),
    ],
)
def test_text_is_detected_and_parsed(text, expected):
    assert is_date_text(text)
    assert read_column([text]).seconds.tolist() == to_seconds([expected])


@pytest.mark.parametrize(
    "text", ["12 marks", "set 1", "PRO-12", "1500 m2", "3:1", "10:00-11:00", "1.2.3", "2019-20", "Model 2020", "2024"]
)
def test_other_text_is_not_a_date(text):
    assert not is_date_text(text)


@pytest.mark.parametrize(
    "pattern", ["%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%y %H:%M", "%a %d %b %Y %H:%M:%S", "%Y%m%d%H%M"]
)
def test_random_times_are_parsed_exactly(pattern):
    times = [DAYS[0] + timedelta(minutes=int(m)) for m in np.random.default_rng(0).integers(-(10**7), 10**7, 300)]
    assert read_column(format_all(times, pattern)).seconds.tolist() == to_seconds(times)


@pytest.mark.parametrize("locale", ["de", "fr", "es", "pt", "it", "nl", "sv", "pl", "ru", "tr", "ja", "ko"])
def test_month_names_of_other_languages(locale):
    for style in ("long", "full"):
        assert read_column([format_date(day, style, locale) for day in DAYS[::11]]).seconds.tolist() == to_seconds(
            DAYS[::11]
        )


def test_no_name_denotes_different_months_in_two_languages():
    assert [
        name
        for locale in LOCALES
        for name, month in load_month_names(locale).items()
        if find_month(name) not in (month, None)
    ] == []


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%Y", "%y-%m-%d"])
def test_order_of_rows_settles_the_order_of_fields(pattern):
    sorted_days = [day for day in DAYS if day.day <= 12][::5]
    months = [datetime(2001 + index // 12, index % 12 + 1, 1) for index in np.random.default_rng(0).permutation(36)]
    for days in (sorted_days, sorted_days[::-1], months):
        assert read_column(format_all(days, pattern)).seconds.tolist() == to_seconds(days)


def test_hours_across_midnight_settle_the_order_of_fields():
    hours = [datetime(2021, 4, 3) + timedelta(hours=index) for index in range(48)]
    assert read_column(format_all(hours, "%d/%m/%Y %H:%M")).seconds.tolist() == to_seconds(hours)


def test_ambiguous_order_needs_an_option_or_the_training_format():
    cells = ["03/04/2021", "01/02/2021"]
    day_first = read_column(["31/01/2021"]).format
    expected = to_seconds(["2021-04-03", "2021-02-01"])
    assert read_column(cells, day_first=True).seconds.tolist() == expected
    assert read_column(cells, day_first).seconds.tolist() == expected
    assert read_column(cells, DateFormat(day_first=False), day_first=True).seconds.tolist() == expected
    assert read_column(["01/31/2021"], day_first).seconds.tolist() == to_seconds(["2021-01-31"])
    for training_cell in ("2021-01-31", "31.01.2021", "01/01/2021"):
        with pytest.raises(InputError, match=r"row 1 .*'03/04/2021'.*--set data.day_first=true or"):
            read_column(cells, read_column([training_cell]).format)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["31/01/2021", "30/01/2021", "01/29/2021"], {}, "row 3 .*'01/29/2021', but another row holds '31/01/2021'"),
        (["01/02/2021", "01/29/2021"], {"day_first": True}, "row 2 .*--set data.day_first=false"),
        (["2021-01-01", "2021-02-30"], {}, "row 2 .*'2021-02-30', expected a date.*data.gaps"),
        (["2021-01-01", "2021-01-01 25:00"], {}, "row 2 "),
        (["2021-01-01", "13:30"], {}, "row 2 .*has no year"),
        (["2021-01-01 12:00 IST"], {}, "'IST' does not identify a time zone: pass --set data.time_zone"),
    ],
)
def test_invalid_column_is_rejected(cells, options, message):
    with pytest.raises(InputError, match=message):
        read_column(cells, **options)


def test_missing_values():
    seconds = read_column(["2021-01-01", "", "NaT", "0000-00-00", "9999-12-31"], gaps=["9999-12-31"]).seconds
    assert np.isnan(seconds).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(("first", "last"), [(1960, 1995), (1930, 2005), (1990, 2055), (2020, 2024)])
def test_two_digit_years_stay_in_order(first, last):
    years = [datetime(year, 1, 1) for year in range(first, last + 1)]
    times = read_column(format_all(years, "%b-%y"))
    assert times.seconds.tolist() == to_seconds(years)
    assert read_column([f"{years[0]:%b-%y}"], times.format).seconds.tolist() == to_seconds(years[:1])
    assert read_column(["Jan-60"], first_year=1800).seconds.tolist() == to_seconds(["1860-01-01"])


@pytest.mark.parametrize("pattern", ["%Y-%m-%d %H:%M:%S%z", "%Y-%m-%d %H:%M %Z", "%Y-%m-%d %H:%M"])
def test_zone_is_kept_across_daylight_saving(pattern, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    time.tzset()
    hours = [(datetime(2023, 3, 1, tzinfo=UTC) + timedelta(hours=index)).astimezone(NEW_YORK) for index in range(6600)]
    try:
        times = read_column(format_all(hours, pattern), time_zone=None if "z" in pattern.lower() else NEW_YORK.key)
    finally:
        monkeypatch.undo()
        time.tzset()
    assert times.seconds.tolist() == to_seconds(hours)
    assert times.format.zone == NEW_YORK.key
    assert times.format.format_times(times.seconds) == list(map(str, hours))


def test_ambiguous_abbreviation_keeps_its_training_zone():
    trained = read_column(["2021-01-01 12:00 IST"], time_zone="Asia/Kolkata").format
    assert read_column(["2021-06-01 12:00 IST"], trained).seconds.tolist() == to_seconds(["2021-06-01 12:00+05:30"])


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "1500-02-01"],
        ["2024-01-31 00:00:00"],
        ["2024-01-31 13:00:00.250+05:30", "2024-01-31 13:00:01.000+05:30"],
        ["2024-01-31 13:00:00.123457"],
        ["2300-01-31 13:00:00.001"],
        [1_700_000_000_123, 1_700_000_000_373],
        [1_700_000_000_123_456_000],
        [1_700_000_000.25],
    ],
)
def test_output_keeps_the_zone_and_the_digits(cells):
    times = read_column(cells)
    assert times.format.format_times(times.seconds) == list(map(str, cells))


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([202412, 202501], ["2024-12-01", "2025-01-01"]),
        ([202452, 202501], ["2024-12-23", "2024-12-30"]),
        ([20240131], ["2024-01-31"]),
        ([2024013124], ["2024-02-01"]),
        ([1_700_000_000], ["2023-11-14 22:13:20"]),
        ([2023, 2024], None),
        ([202412, 202413], None),
    ],
)
def test_numbers_as_times(numbers, expected):
    assert has_times(table_from_columns({"t": numbers}), "t") == bool(expected)
    assert not expected or read_column(numbers).seconds.tolist() == to_seconds(expected)


@pytest.mark.parametrize(
    "patterns",
    [
        {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"},
        {"time": "%I:%M %p", "date": "%Y-%m-%d 00:00:00"},
        {"day": "%Y%m%d", "time": "%H%M"},
        {"date": "%b %d %Y", "HourOfDay": "%H", "minute": "%M"},
        {"Year": "%Y", "Month": "%B", "Day": "%d", "hr": "%H", "min": "%M"},
    ],
)
def test_time_in_several_columns(patterns):
    times = [DAYS[0] + timedelta(minutes=450 * index) for index in range(200)]
    table = table_from_columns({name: format_all(times, pattern) for name, pattern in patterns.items()})
    assert read_times(table, list(patterns), ParseOptions()).seconds.tolist() == to_seconds(times)


def test_dotted_dates_are_not_times_of_day():
    for pattern, expected in (("%d.%m.%y", False), ("%m.%d.%y", False), ("%H.%M.%S", True)):
        assert is_time_of_day(table_from_columns({"t": format_all(DAYS, pattern)}), "t") == expected


def test_typed_cells():
    times = [datetime(1960, 3, 4, 5, 6, 7), datetime(2300, 1, 2)]
    pl.DataFrame({"t": times, "y": [1, 2]}).write_parquet("t.parquet")
    workbook = write_workbook(data=[["t", "y"], [times[0], 1], [date(2300, 1, 2), 2]])
    for table in (read_table("t.parquet"), read_table(workbook), table_from_columns(pd.DataFrame({"t": times}))):
        assert read_times(table, "t", ParseOptions()).seconds.tolist() == to_seconds(times)

    zoned = pd.DataFrame({"t": pd.date_range("2024-01-01", periods=3, tz=NEW_YORK)})
    zoned.to_parquet("zoned.parquet")
    for table in (read_table("zoned.parquet"), *map(table_from_columns, (zoned, pl.from_pandas(zoned)))):
        seconds, date_format = read_times(table, "t", ParseOptions())
        assert (seconds.tolist(), date_format.zone) == (to_seconds(zoned["t"]), NEW_YORK.key)


def write_dated_table(days, pattern, path):
    return write_rows([["date", "y"], *([day.strftime(pattern), index % 4] for index, day in enumerate(days))], path)


def test_prediction_file_in_another_spelling_gives_the_same_features():
    data = {
        "train": write_dated_table(DAYS, "%d/%m/%Y", "t.csv"),
        "target": "y",
        "features": "robust",
        "day_first": True,
    }
    preprocessing = Job(make_config(data=data)).data.preprocessing
    expected = load_unlabelled(preprocessing, "t.csv").compute_digest()
    for pattern in ("%Y-%m-%d", "%m/%d/%y", "%Y%m%d", "%d %B %Y"):
        path = write_dated_table(DAYS, pattern, "new.csv")
        assert load_unlabelled(preprocessing, path).compute_digest() == expected


def test_training_file_in_another_spelling_gives_the_same_features():
    digests = set()
    for pattern in ("%Y-%m-%d", "%m/%d/%y", "%Y%m%d", "%d %B %Y"):
        data = {"train": write_dated_table(DAYS, pattern, "t.csv"), "target": "y", "features": "robust"}
        digests.add(Job(make_config(data=data)).data.train.compute_digest())
    assert len(digests) == 1


def test_option_settles_an_ambiguous_validation_or_prediction_file():
    train, val = write_dated_table(DAYS, "%F", "t.csv"), write_dated_table(DAYS[31:35], "%d/%m/%Y", "val.csv")
    config = make_config(data={"train": train, "val": val, "target": "y", "features": "robust"})
    with pytest.raises(InputError, match=r"val\.csv.*data\.day_first=true"):
        Job(config)
    data = Job(config, ["data.day_first=true"]).data
    iso_path = write_dated_table(DAYS[31:35], "%F", "iso.csv")
    expected = load_unlabelled(data.preprocessing, iso_path).arrays["data"][:]
    assert np.array_equal(data.val.arrays["data"][:], expected)
    month_first = data.preprocessing.model_copy(
        update={"inputs": data.preprocessing.inputs.with_overrides({"day_first": False})}
    )
    path = write_dated_table(DAYS[31:35], "%m/%d/%Y", "new.csv")
    assert np.array_equal(load_unlabelled(month_first, path).arrays["data"][:], expected)


def test_format_2_keeps_its_order_and_century():
    knots = to_seconds(["1977-01-01", "2076-01-01"])
    flat = {
        "columns": [{"type": "text"}, {"type": "date"}],
        "codings": [{"day_first": True, "rankings": [{"knots": knots}]}],
    }
    trained = DateFormat.from_config(_migrate_preprocessing_2(flat)["inputs"]["encodings"][0]["date_format"])
    assert read_column(["03.04.60"], trained).seconds.tolist() == to_seconds(["2060-04-03"])
