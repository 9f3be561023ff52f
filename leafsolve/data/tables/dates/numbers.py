"""Times that are written as numbers: 20240131, 202412, Unix times and a spreadsheet's serial numbers."""

import re
from collections.abc import Collection

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.dates.formats import EPOCH_DIGITS, SECONDS_PER_DAY, DateFormat, NumberUnit
from leafsolve.data.tables.dates.cells import SAMPLE_SIZE, is_missing_date
from leafsolve.data.tables.table import ColumnData

EPOCH_RANGE = (3e8, 4.2e9)  # in seconds: from 1979 to 2103
SERIAL_RANGE = (25_569, 73_051)  # a spreadsheet's day numbers of 1970 and 2100
COMPACT_DAY_RANGE = (1900_00_00, 2100_00_00)
MIN_COMPACT_DAYS = 4
_MONTH, _DAY = r"(0[1-9]|1[012])", r"(0[1-9]|[12]\d|3[01])"
COMPACT_DATE_PATTERN = re.compile(
    rf"(1[5-9]|2[01])\d\d{_MONTH}{_DAY}?|(19|20)\d\d{_MONTH}{_DAY}([01]\d|2[0-4])([0-5]\d){{0,2}}"
)
COMPACT_WEEK_PATTERN = re.compile(r"((?:19|20)\d\d)(0[1-9]|[1-4]\d|5[0-3])")


def read_plain_numbers(cells: ColumnData, markers: Collection[str] = ()) -> Array | None:
    """Return the number of each cell, or None unless there are numbers and all other cells are missing."""
    try:
        numbers = cells.to_numbers(np.nan if is_missing_date(text, markers) else float(text) for text in cells.texts)
    except ValueError:
        return None
    numeric_markers = [float(marker) for marker in markers if re.fullmatch(r"-?\d+", marker)]
    numbers = np.where(np.isin(numbers, numeric_markers), np.nan, numbers)
    return None if np.isnan(numbers).all() else numbers


def _match_integers(pattern: re.Pattern[str], numbers: Array) -> bool:
    distinct_numbers = np.unique(numbers[~np.isnan(numbers)])
    return all(number % 1 == 0 and pattern.fullmatch(f"{number:.0f}") for number in distinct_numbers)


def are_compact_weeks(numbers: Array) -> bool:
    """Return whether `numbers` are such as 202452. A counter would also have 202454, and a YYMMDD date no 52."""
    return _match_integers(COMPACT_WEEK_PATTERN, numbers) and bool(np.nanmax(numbers % 100) >= 52)


def are_compact_dates(numbers: Array) -> bool:
    return _match_integers(COMPACT_DATE_PATTERN, numbers) or are_compact_weeks(numbers)


def has_compact_days(cells: ColumnData, markers: Collection[str]) -> bool:
    """Return whether `cells` hold numbers such as 20240131, and enough of them to rule out chance."""
    if not (cells.raw_texts or COMPACT_DAY_RANGE[0] <= np.fmax.reduce(cells.numbers[:SAMPLE_SIZE], initial=0)):
        return False  # without scanning each numeric column of a large table
    numbers = read_plain_numbers(cells, markers)
    if numbers is None or not _is_in_range(numbers, COMPACT_DAY_RANGE):
        return False
    return len(np.unique(numbers)) >= MIN_COMPACT_DAYS and _match_integers(COMPACT_DATE_PATTERN, numbers)


def _is_in_range(numbers: Array, limits: tuple[float, float]) -> bool:
    return bool(limits[0] <= np.nanmin(numbers) and np.nanmax(numbers) < limits[1])


def infer_epoch_unit(numbers: Array) -> NumberUnit | None:
    """Return the unit in which all `numbers` are Unix times within `EPOCH_RANGE`."""
    units = (unit for unit, digits in EPOCH_DIGITS.items() if _is_in_range(numbers / 10**digits, EPOCH_RANGE))
    return next(units, None)


def infer_number_unit(numbers: Array, trained_unit: NumberUnit | None) -> NumberUnit | None:
    """Return the unit of `numbers`, or None if their digits are fields, as in 20240131."""
    unit = "excel" if _is_in_range(numbers, SERIAL_RANGE) else infer_epoch_unit(numbers)
    if unit and unit == trained_unit:
        return unit
    return None if are_compact_dates(numbers) else unit or trained_unit


def convert_numbers(numbers: Array, unit: NumberUnit, zone: str | None) -> tuple[Array, DateFormat]:
    """Return `numbers` in `unit` as Unix times, and their format."""
    date_format = DateFormat(number_unit=unit, zone=zone)
    if unit == "excel":
        seconds = date_format.from_local(np.round((numbers - SERIAL_RANGE[0]) * SECONDS_PER_DAY))
    else:
        seconds = numbers / 10 ** EPOCH_DIGITS[unit]
    date_format.precision = "second" if np.nanmax(date_format.to_local(seconds) % SECONDS_PER_DAY) else "day"
    return seconds, date_format
