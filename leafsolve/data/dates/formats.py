"""The format of a date column, which a model saves, and the output of times in it."""

from datetime import UTC, tzinfo
from decimal import Decimal
from typing import Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.data.dates.zones import convert_to_utc, find_zone, format_offset, get_utc_offsets

NumberUnit = Literal["s", "ms", "us", "ns", "excel"]

SECONDS_PER_DAY = 86_400
MAX_FRACTION_DIGITS = 6  # float64 Unix times resolve microseconds
EPOCH_DIGITS: dict[NumberUnit, int] = {"s": 0, "ms": 3, "us": 6, "ns": 9}  # the fraction digits of one tick


class DateFormat(Options):
    """What was inferred about a column of dates, and cannot be seen from one cell."""

    day_first: bool | None = None  # in 01/02/2024; None if no cell has that form
    year_first: bool | None = None  # in 01/02/03
    separator: str | None = None  # of the cells that the order was inferred from; None if an option gave the order
    first_year: int | None = None  # the earliest year that two digits denote
    zone: str | None = None  # None if the times have none, and are then treated as UTC
    abbreviations: list[str] | None = None  # the ambiguous ones, such as IST, that denote `zone`
    precision: Literal["day", "second"] = "day"
    fraction_digits: int = 0  # of a second
    number_unit: NumberUnit | None = None  # if the cells are Unix times or a spreadsheet's serial numbers
    has_year: bool = True

    def validate_options(self) -> None:
        validate_zone(self.zone, "zone")

    def get_zone(self) -> tzinfo:
        return find_zone(self.zone or "UTC") or UTC

    def to_local(self, seconds: Array) -> Array:
        """Convert Unix times to wall-clock seconds in `zone`."""
        return np.asarray(seconds + get_utc_offsets(self.get_zone(), seconds))

    def from_local(self, local_seconds: Array) -> Array:
        """Convert wall-clock seconds in `zone` to Unix times. A repeated time is taken as the earlier one."""
        return convert_to_utc(self.get_zone(), local_seconds)

    def format_times(self, seconds: Array) -> list[str]:
        """Return Unix times in ISO 8601 with the column's zone and digits, or as numbers if the column has those."""
        microseconds = _round_to_microseconds(seconds)
        digits = range(self.fraction_digits, MAX_FRACTION_DIGITS + 1)
        digit_count = next(count for count in digits if not (microseconds % 10 ** (MAX_FRACTION_DIGITS - count)).any())
        if self.number_unit in EPOCH_DIGITS:
            tick_digits = EPOCH_DIGITS[self.number_unit]
            return [_format_ticks(value, tick_digits, digit_count) for value in microseconds.tolist()]

        offsets = get_utc_offsets(self.get_zone(), seconds)
        local_times = microseconds + _round_to_microseconds(offsets)
        texts = np.datetime_as_string(local_times.astype("datetime64[us]")).tolist()
        if self.precision == "day" and not (local_times % (SECONDS_PER_DAY * 10**MAX_FRACTION_DIGITS)).any():
            return [text.partition("T")[0] for text in texts]
        texts = [text.replace("T", " ")[: len(text) - MAX_FRACTION_DIGITS + digit_count].rstrip(".") for text in texts]
        return [
            text + (format_offset(offset) if self.zone else "") for text, offset in zip(texts, offsets, strict=True)
        ]


def validate_zone(name: str | None, option: str) -> None:
    """Raise `OptionError` for `option` if `name` is set and is not a zone."""
    if name is not None and not find_zone(name):
        raise OptionError(f"unknown {option} '{name}': expected a name such as Asia/Kolkata, or UTC+05:30", option)


def _round_to_microseconds(seconds: Array) -> Array:
    """Round to microseconds, or to a coarser power of 10 if float64 cannot resolve those."""
    whole_seconds = np.floor(seconds)
    resolution = 1.5 * np.spacing(np.abs(seconds).max(initial=1.0))
    fractions = np.round(seconds - whole_seconds, min(MAX_FRACTION_DIGITS, int(-np.log10(resolution))))
    return np.asarray(whole_seconds.astype(np.int64) * 10**6 + np.round(fractions * 10**6).astype(np.int64))


def _format_ticks(microseconds: int, tick_digits: int, digit_count: int) -> str:
    return f"{Decimal(microseconds).scaleb(tick_digits - MAX_FRACTION_DIGITS):.{max(digit_count - tick_digits, 0)}f}"
