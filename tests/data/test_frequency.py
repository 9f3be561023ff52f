"""Frequencies are calendars: the steps of a series and the times that follow it match pandas' date ranges."""

import numpy as np
import pandas as pd
import pytest

from leafsolve import InputError
from leafsolve.data.sequences.forecast import get_windows
from leafsolve.tasks.forecast import Forecast
from leafsolve.tasks.forecast_data import ForecastDataOptions

FUTURE_COUNT = 30


def load_series(columns, **options):
    """Return the time index and the only series of a table in which the value of a row is its index."""
    frame = pd.DataFrame(columns)
    frame = frame if "y" in frame else frame.assign(y=np.arange(len(frame), dtype=float))
    frame.to_csv("t.csv", index=False)
    section = {"train": "t.csv", "task": "forecast", "target": "y", "length": 4, "horizon": 2, "val": 0} | options
    windows = get_windows(Forecast().load_data(ForecastDataOptions.from_config(section), 0).train)
    (series,) = windows.series
    return windows.forecast.timing, series


def make_range(frequency, start="2023-01-01", count=400, zone=None):
    return pd.date_range(start, periods=count, freq=frequency, tz=zone)


def make_intraday_range(frequency, first, last, day_count):
    times = pd.date_range("2023-03-08", periods=day_count, freq="B")
    times = pd.date_range(times[0], times[-1] + pd.Timedelta(days=1), freq=frequency, tz="America/New_York")
    return times[times.day_of_week < 5].to_series().between_time(first, last).index


CALENDARS = [
    (make_range("h", "2023-10-20", zone="Europe/Berlin"), "1 hour"),
    (make_range("250ms"), "0.25 seconds"),
    (make_range("6h").tz_localize("America/New_York"), "6 hours"),
    (make_range("6h", zone="America/New_York"), "6 hours"),
    (make_range("D", count=460).tz_localize("Europe/Berlin"), "1 day"),
    (make_range("W-WED"), "1 week"),
    (make_range("28D", count=80), "4 weeks"),
    (make_range("B", "2023-01-02 16:00", zone="Asia/Kolkata"), "1 weekday"),
    (make_range(pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")), "1 business day"),
    (make_range(pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri")), "1 business day"),
    (make_range("bh"), "1 business hour"),
    (make_intraday_range("5min", "09:30", "15:55", 30), "5 business minutes"),
    (make_intraday_range("30min", "09:30", "15:30", 10), "30 business minutes"),
    (make_range("SMS", count=100), "2 times a month"),
    (make_range("SME", count=100), "2 times a month"),
    (make_range("MS", "2010-01-01", 100, "Europe/London"), "1 month"),
    (make_range("ME", count=100), "1 month"),
    (make_range("BME", count=100), "1 month"),
    (make_range("WOM-3FRI", count=100), "1 month"),
    (pd.DatetimeIndex([start + pd.DateOffset(day=30) for start in make_range("MS", count=92)]), "1 month"),
    (make_range("QE", count=80), "1 quarter"),
    (make_range("QS-FEB", count=80), "1 quarter"),
    (make_range("YE-JUN", "1900-01-01", 80), "1 year"),
]


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(("times", "step"), CALENDARS)
def test_calendar_has_no_gaps_and_is_continued(times, step, is_explicit):
    time_index, series = load_series({"when": times[:-FUTURE_COUNT]}, step=step if is_explicit else None)
    assert str(time_index.clock) == step
    np.testing.assert_array_equal(series.values[:, 0], np.arange(len(times) - FUTURE_COUNT))
    future_times = list(map(pd.Timestamp, time_index.format_future_times(series, FUTURE_COUNT)))
    assert future_times == list(times[-FUTURE_COUNT:])
    assert future_times[0].utcoffset() == times[-FUTURE_COUNT].utcoffset()


@pytest.mark.parametrize(("times", "step"), CALENDARS)
def test_missing_rows_and_an_irregular_row_move_no_other(times, step, capsys):
    rng = np.random.default_rng(0)
    indices = np.delete(np.arange(len(times)), rng.choice(np.arange(12, len(times) - 1), 3, replace=False))
    irregular_time = times[10] + (times[11] - times[10]) * 0.3
    time_index, series = load_series(
        {"when": times[indices].insert(11, irregular_time), "y": np.insert(indices, 11, -1)}
    )
    assert str(time_index.clock) == step
    all_indices = np.arange(len(times))
    np.testing.assert_array_equal(series.values[:, 0], np.where(np.isin(all_indices, indices), all_indices, np.nan))
    assert "row 12 " in capsys.readouterr().err


def test_saturday_does_not_replace_a_missing_monday():
    times = make_range("B").delete(5).insert(5, pd.Timestamp("2023-01-07"))
    assert np.isnan(load_series({"date": times})[1].values[5, 0])


def test_calendar_is_that_of_the_last_year(capsys):
    earlier_times = make_range(pd.offsets.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat"), "2020-01-06", 600)
    times = earlier_times.append(make_range("B", earlier_times[-1] + pd.Timedelta(days=1), 310))
    time_index, series = load_series({"date": times[:-10]})
    np.testing.assert_array_equal(series.values[:, 0], np.flatnonzero(times[:-10].day_of_week < 5))
    assert list(map(pd.Timestamp, time_index.format_future_times(series, 10))) == list(times[-10:])
    assert "left out 100 such rows" in capsys.readouterr().err


def test_many_irregular_rows_are_rejected():
    with pytest.raises(InputError, match=r"not aligned to the step of 1 weekday.*data.repeats=mean"):
        load_series({"date": make_range("D")}, step="1 weekday")


def test_jitter_and_arbitrary_times_of_day_keep_the_step():
    rng = np.random.default_rng(0)
    for frequency, low, high, step in (("h", -90, 90, "1 hour"), ("D", 6 * 3600, 22 * 3600, "1 day")):
        time_index, series = load_series(
            {"t": make_range(frequency) + pd.to_timedelta(rng.integers(low, high, 400), "s")}
        )
        assert str(time_index.clock) == step
        np.testing.assert_array_equal(series.values[:, 0], np.arange(400))


def test_repeated_hour_of_wall_clock_times(capsys):
    columns = {"time": make_range("h", "2023-11-01", zone="America/New_York").tz_localize(None)}
    np.testing.assert_array_equal(load_series(columns)[1].values[:, 0], np.delete(np.arange(400), 98))
    assert "data.time_zone" in capsys.readouterr().err
    np.testing.assert_array_equal(load_series(columns, time_zone="America/New_York")[1].values[:, 0], np.arange(400))


HOURS, MONTHS = make_range("h", count=480), make_range("MS", count=48)


@pytest.mark.parametrize(
    ("columns", "next_time"),
    [
        ({"date": HOURS.strftime("%d/%m/%Y"), "time": HOURS.strftime("%H:%M")}, "2023-01-21 00:00:00"),
        ({"date": HOURS.date, "hour": HOURS.hour}, "2023-01-21 00:00:00"),
        ({"year": HOURS.year, "month": HOURS.month, "day": HOURS.day, "hour": HOURS.hour}, "2023-01-21 00:00:00"),
        ({"Year": MONTHS.year, "Month": MONTHS.month}, "2027-01-01"),
        ({"period": MONTHS.strftime("%Y%m")}, "2027-01-01"),
        ({"date": 44927 + np.arange(40)}, "2023-02-10"),
        ({"time": 1_700_000_000_123 + 250 * np.arange(400)}, "1700000100123"),
        ({"step": 123_456_789_012_345 + np.arange(40)}, "123456789012385"),
        ({"year": np.round(1950 + np.arange(121) / 12, 4)}, "1960.0833"),
    ],
)
def test_time_columns_are_found_and_keep_their_digits(columns, next_time):
    time_index, series = load_series(columns)
    assert not np.isnan(series.values).any()
    assert time_index.format_future_times(series, 1) == [next_time]


@pytest.mark.parametrize(("step", "rule"), [("1 day", "D"), ("6 hours", "6h"), ("1 week", "W-MON"), ("1 month", "MS")])
@pytest.mark.parametrize("aggregation", ["sum", "mean"])
def test_aggregation_matches_pandas(step, rule, aggregation):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.sort(rng.integers(0, 365 * 86400, 500)), "s")
    values = pd.Series(rng.integers(1, 9, 500), times)
    expected = values.resample(rule, closed="left", label="left").agg(aggregation)
    time_index, series = load_series({"t": times, "y": values.to_numpy()}, step=step, repeats=aggregation)
    np.testing.assert_allclose(series.values[:, 0], expected)
    assert pd.Timestamp(time_index.format_future_times(series, 1)[0]) == expected.index.shift(1)[-1]
