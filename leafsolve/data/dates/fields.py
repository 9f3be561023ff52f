"""Extracts the numeric fields of many dates at once, and converts them to wall-clock times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.dates.formats import MAX_FRACTION_DIGITS, SECONDS_PER_DAY
from leafsolve.data.dates.layouts import TO_ASCII, TO_SHAPE, Layout, find_layout

FieldOrder = Literal["dmy", "mdy", "ymd"]

DEFAULT_YEAR = 2000  # of a text without one; a leap year
DEFAULT_FIRST_YEAR = 1950  # of the hundred years that two digits denote
MAX_YEAR_GAP = 10  # within one run of two-digit years
FIELD_DEFAULTS = {"year": DEFAULT_YEAR, "month": 1, "day": 1, "weekday": 1}  # 0 for the other fields
MAX_OFFSET_HOURS = 15


class DateFields:
    """The fields of each of `texts`."""

    def __init__(self, texts: Sequence[str]) -> None:
        texts = [text if text.isascii() else text.translate(TO_ASCII) for text in texts]
        indices_by_shape = defaultdict(list)
        for index, text in enumerate(texts):
            indices_by_shape[text.translate(TO_SHAPE)].append(index)

        self.layouts: list[Layout] = []
        self.layout_indices = np.full(len(texts), -1)  # -1 for a text that is not a date
        self._values: dict[str, Array] = {}
        for shape, indices in indices_by_shape.items():
            if layout := find_layout(shape):
                self._add_layout(layout, np.array(indices), "".join([texts[index] for index in indices]))

    def _add_layout(self, layout: Layout, indices: Array, joined_texts: str) -> None:
        self.layout_indices[indices] = len(self.layouts)
        self.layouts.append(layout)
        digits = np.frombuffer(joined_texts.encode("ascii", "replace"), np.uint8).reshape(len(indices), -1) - ord("0")
        for name, (start, end) in layout.spans.items():
            width = MAX_FRACTION_DIGITS if name == "fraction" else end - start
            weights = 10 ** np.arange(width)[::-1][: end - start]
            self[name][indices] = digits[:, start : start + len(weights)] @ weights
        if layout.month:
            self["month"][indices] = layout.month

    def __getitem__(self, name: str) -> Array:
        """Return the field `name` of each text."""
        if name not in self._values:
            self._values[name] = np.full(len(self.layout_indices), FIELD_DEFAULTS.get(name, 0), np.int32)
        return self._values[name]

    def expand(self, layout_values: Sequence[float]) -> Array:
        """Expand one value per layout to one per text. A text that is not a date gets 0."""
        return np.array([*layout_values, False]).take(self.layout_indices)

    def has_field(self, name: str) -> Array:
        """Return whether each text has the field `name`."""
        return self.expand([name in layout.spans for layout in self.layouts])

    def get_max_width(self, name: str) -> int:
        """Return the largest number of digits that the field `name` has in any text."""
        spans = (layout.spans.get(name, (0, 0)) for layout in self.layouts)
        return max((end - start for start, end in spans), default=0)

    def get_years(self, order: FieldOrder) -> tuple[Array, Array]:
        """Return each text's year as it is written, and whether that has two digits."""
        has_last = self.has_field("last")
        spans = (layout.spans.get("year", (0, 4)) for layout in self.layouts)
        is_short = has_last | self.expand([end - start <= 2 for start, end in spans])
        return np.where(has_last, self["first" if order == "ymd" else "last"], self["year"]), is_short

    def compute_local_seconds(self, order: FieldOrder, first_year: int | None) -> Array:
        """Return each text's wall-clock time in seconds since 1970, or NaN if it is invalid.

        Args:
            order: The meaning of the fields of 01/02/03.
            first_year: The earliest year that two digits denote. If None, it is inferred.
        """
        years, is_short = self.get_years(order)
        first_year = first_year or infer_first_year(years[is_short])
        years = np.where(is_short, first_year + (years - first_year) % 100, years)
        month_field, day_field = {"dmy": ("middle", "first"), "mdy": ("first", "middle"), "ymd": ("middle", "last")}[
            order
        ]
        is_unordered = self.has_field("first")
        months = np.where(is_unordered, self[month_field], self["month"])
        months = np.where(self.has_field("quarter"), 3 * self["quarter"] - 2, months)
        days = _count_days(years, months, np.where(is_unordered, self[day_field], self["day"]))
        if (has_week := self.has_field("week")).any():
            days[has_week] = _count_iso_week_days(years[has_week], self["week"][has_week], self["weekday"][has_week])
        return np.where(self.layout_indices < 0, np.nan, days * SECONDS_PER_DAY + self._compute_time_of_day())

    def _compute_time_of_day(self) -> Array:
        """Return the seconds since midnight, or NaN if they are invalid. 24:00 is the end of the day."""
        hours = self["hour"]
        has_meridiem = self.expand([bool(layout.meridiem) for layout in self.layouts])
        is_afternoon = self.expand([layout.meridiem == "p" for layout in self.layouts])
        hours = np.where(has_meridiem & (hours <= 12), hours % 12 + 12 * is_afternoon, hours)
        seconds = 3600 * hours + 60 * self["minute"] + self["second"] + self["fraction"] / 10**MAX_FRACTION_DIGITS
        field_sets = {frozenset(layout.spans) - {"fraction"} for layout in self.layouts}
        may_be_durations = len(field_sets) == 1 and not self.layouts[0].has_date  # such as 27:15:00
        is_valid = (may_be_durations | (seconds <= SECONDS_PER_DAY)) & (self["minute"] < 60) & (self["second"] <= 60)
        is_valid &= (self["offset_hour"] <= MAX_OFFSET_HOURS) & (self["offset_minute"] < 60)
        return np.where(is_valid, seconds, np.nan)

    def compute_offsets(self) -> Array:
        """Return each text's numeric UTC offset in seconds, or NaN. As in ISO 8601, GMT+0300 is east of Greenwich."""
        signs = self.expand([layout.offset_sign or np.nan for layout in self.layouts]).astype(float)
        return np.asarray(signs * (3600 * self["offset_hour"] + 60 * self["offset_minute"] + self["offset_second"]))


def infer_first_year(short_years: Array) -> int:
    """Return the first of the hundred years that the two-digit `short_years` denote.

    That is `DEFAULT_FIRST_YEAR`, unless it would split a run of years, as in 30, 31, ..., 99, 00, ..., 05.
    """
    years = np.unique(DEFAULT_FIRST_YEAR + (short_years - DEFAULT_FIRST_YEAR) % 100)
    if not len(years):
        return DEFAULT_FIRST_YEAR
    gaps = np.diff(years, prepend=years[-1] - 100)
    if gaps[0] > MAX_YEAR_GAP or gaps[0] == gaps.max():
        return DEFAULT_FIRST_YEAR
    first_year = int(years[gaps.argmax()])
    midpoint = first_year + (100 - gaps.max()) // 2
    return first_year - 100 * int(midpoint >= DEFAULT_FIRST_YEAR + 80)


def _count_days(years: Array, months: Array, days: Array) -> Array:
    """Return the days since 1970, or NaN for a date that does not exist."""
    import pandas as pd

    is_in_range = (years >= 1) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)
    parts = {"year": years[is_in_range], "month": months[is_in_range], "day": days[is_in_range]}
    day_counts = np.full(len(years), np.nan)
    if is_in_range.any():
        dates = pd.to_datetime(pd.DataFrame(parts), errors="coerce").to_numpy("datetime64[D]")
        day_counts[is_in_range] = (dates - np.datetime64(0, "D")) / np.timedelta64(1, "D")
    return day_counts


def _count_iso_week_days(years: Array, weeks: Array, weekdays: Array) -> Array:
    """Return the days since 1970 of ISO week dates, or NaN for one that does not exist."""

    def find_first_monday(year_values: Array) -> Array:
        january_4 = _count_days(year_values, np.ones_like(years), np.full_like(years, 4))
        return np.asarray(january_4 - (january_4 + 3) % 7)  # day 0 is a Thursday

    days = find_first_monday(years) + 7 * (weeks - 1) + weekdays - 1
    is_valid = (weeks >= 1) & (weekdays >= 1) & (weekdays <= 7) & (days < find_first_monday(years + 1))
    return np.where(is_valid, days, np.nan)
