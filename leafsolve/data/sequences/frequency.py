"""The calendar of a time series: it converts times to counts of ticks, and back."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.terminal import format_count
from leafsolve.config import Options
from leafsolve.config.types import NonNegativeInt, PositiveFloat
from leafsolve.data.dates.formats import SECONDS_PER_DAY, DateFormat

if TYPE_CHECKING:
    import pandas as pd

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
FIRST_MONDAY = 4 * SECONDS_PER_DAY  # the timestamp of 1970-01-05
DAYS_PER_MONTH = 365.25 / 12
LAST_DAY = 31  # of any month
WEEKDAYS = [0, 1, 2, 3, 4]
DURATIONS = {"week": SECONDS_PER_WEEK, "day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}
MONTH_COUNTS = {"year": 12, "quarter": 3, "month": 1}
MAX_JITTER = 0.2  # the fraction of a step by which a time may deviate


class Ticks(NamedTuple):
    values: Array
    deviations: Array  # of each time from its tick, in ticks; infinite outside business hours


class Frequency(Options):
    """The interval of a time series: `step` ticks, where a tick is one `unit`.

    A `second` is elapsed time, and a `local second` is wall-clock time, in which every day has 24 hours. A `business`
    tick is one of the `slots` of `slot_seconds` that a week is cut into from Monday 00:00. A `month day` is one of the
    days `slots` of each month.
    """

    unit: Literal["number", "second", "local second", "business", "month day", "month"]
    step: PositiveFloat = 1.0
    slots: list[NonNegativeInt] = []  # noqa: RUF012
    slot_seconds: PositiveFloat = SECONDS_PER_DAY
    rolls_forward: bool = False  # whether a time outside `slots` counts towards the next one, as in format 2

    @property
    def slots_per_week(self) -> int:
        return round(SECONDS_PER_WEEK / self.slot_seconds)

    @property
    def step_option(self) -> float | str:
        """The value of the option `step` that selects this frequency."""
        return self.step if self.unit == "number" else str(self)

    def to_ticks(self, times: Array, date_format: DateFormat, is_binned: bool) -> Ticks:
        """Convert `times` to ticks. If `is_binned`, a time belongs to the tick before it, and else to the nearest."""
        if self.unit in ("number", "second"):
            return Ticks(times, np.zeros(len(times)))
        local_times = date_format.to_local(times)
        if self.unit == "local second":
            return Ticks(local_times, np.zeros(len(times)))
        if self.unit == "business":
            return self._to_business_ticks(local_times, is_binned)
        months = to_datetime64(local_times, "M").astype(int)
        if self.unit == "month":  # any day is valid, and the deviation only ranks the rows of one month
            days = get_days_of_month(local_times)
            return Ticks(months.astype(float), np.abs(days - find_mode(days)) / LAST_DAY * MAX_JITTER / 2)
        grid = np.arange((months.min() - 1) * len(self.slots), (months.max() + 2) * len(self.slots))
        positions = np.interp(local_times // SECONDS_PER_DAY * SECONDS_PER_DAY, self._get_month_day_starts(grid), grid)
        ticks = np.floor(positions) if is_binned else np.round(positions)
        return Ticks(ticks, np.abs(positions - ticks) * (not is_binned))

    def _to_business_ticks(self, local_times: Array, is_binned: bool) -> Ticks:
        indices, deviations = find_slot_indices(local_times, self.slot_seconds, is_binned)
        weeks, slots = np.divmod(indices, self.slots_per_week)
        is_open = np.isin(slots, self.slots) | self.rolls_forward
        ticks = weeks * len(self.slots) + np.searchsorted(self.slots, slots)
        return Ticks(ticks.astype(float), np.where(is_open, deviations, np.inf))

    def _get_month_day_starts(self, ticks: Array) -> Array:
        month_indices, slot_indices = np.divmod(ticks.astype(int), len(self.slots))
        months = month_indices.astype("datetime64[M]")
        days = months.astype("datetime64[D]") + np.take(self.slots, slot_indices) - 1
        return np.asarray(np.minimum(days, (months + 1).astype("datetime64[D]") - 1).astype(float) * SECONDS_PER_DAY)

    def get_bin_origin(self, first_time: float, date_format: DateFormat) -> float:
        """Return a tick at which a bin starts: at local midnight on a Monday, in January, or at the first number."""
        if self.unit == "number":
            return first_time
        if self.unit == "second":
            return float(FIRST_MONDAY + first_time - date_format.to_local(np.array([first_time]))[0])
        return FIRST_MONDAY if self.unit == "local second" else 0

    def format_ticks(self, ticks: Array, recent_times: Array, date_format: DateFormat) -> list[str]:
        """Return the time of each of `ticks` as text, with the day, time of day and digits of `recent_times`."""
        if self.unit == "number":
            digit_count = max(_count_decimals(recent_times), _count_decimals(np.array([self.step])) % 10)
            return [np.format_float_positional(tick, digit_count, trim="-") for tick in ticks]
        if self.unit == "second":
            return date_format.format_times(ticks)
        local_times = self._to_local_times(ticks, date_format.to_local(recent_times))
        is_intraday = (self.step if self.unit == "local second" else self.slot_seconds) < SECONDS_PER_DAY
        if not (date_format.zone or is_intraday):  # omits a time of 00:00, which typed dates and bins have
            date_format = date_format.model_copy(update={"precision": "day"})
        return date_format.format_times(date_format.from_local(local_times))

    def get_local_starts(self, ticks: Array, date_format: DateFormat) -> Array:
        """Return the wall-clock time at which each of `ticks` starts."""
        if self.unit == "second":
            return date_format.to_local(ticks)
        if self.unit == "month":
            return np.round(ticks).astype(int).astype("datetime64[M]").astype("datetime64[s]").astype(float)
        return self._to_local_times(ticks, np.zeros(1))

    def _to_local_times(self, ticks: Array, recent_local_times: Array) -> Array:
        if self.unit == "local second":
            return ticks
        offsets = recent_local_times % self.slot_seconds
        offset = find_mode(offsets) if np.mean(offsets == find_mode(offsets)) > 0.5 else 0
        if self.unit == "business":
            weeks, slot_indices = np.divmod(ticks.astype(int), len(self.slots))
            indices = weeks * self.slots_per_week + np.take(self.slots, slot_indices)
            return np.asarray(FIRST_MONDAY + indices * self.slot_seconds + offset)
        if self.unit == "month day":
            return self._get_month_day_starts(ticks) + offset
        days = _apply_offset(_infer_month_offset(recent_local_times), ticks.astype(int).astype("datetime64[M]"))
        return np.asarray(days.astype(float) * SECONDS_PER_DAY + offset)

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.step:.10g}"
        if self.unit == "month day":
            return f"{len(self.slots)} times a month"
        sizes = MONTH_COUNTS if self.unit == "month" else DURATIONS
        step = self.step * (self.slot_seconds if self.unit == "business" else 1)
        if self.unit == "business" and (self.slots, self.slot_seconds) == (WEEKDAYS, SECONDS_PER_DAY):
            return format_count(round(self.step), "weekday")
        name = next((name for name, size in sizes.items() if step % size == 0), "second")
        count = np.format_float_positional(step / sizes[name], 12, trim="-")
        return re.sub(r"^(1 .*)s$", r"\1", f"{count} {'business ' if self.unit == 'business' else ''}{name}s")

    def infer_season(self, times: Array) -> int:
        """Return the step count of the first of a day, a week and a year that has 2 to 400 steps, or else 1."""
        periods: list[float] = [SECONDS_PER_DAY, SECONDS_PER_WEEK, 52 * SECONDS_PER_WEEK]
        if self.unit == "number":
            periods = [1] if times.min() > 1000 and times.max() < 2200 else []  # fractional years
        elif self.unit == "business":
            daily_counts = np.unique(np.multiply(self.slots, self.slot_seconds) // SECONDS_PER_DAY, return_counts=True)
            periods = [find_mode(daily_counts[1]), len(self.slots)]
        elif self.unit in ("month", "month day"):
            periods = [12 * (len(self.slots) or 1)]
        for period in periods:
            step_count = period / self.step
            if 2 <= round(step_count) <= 400 and abs(step_count - round(step_count)) < 0.25:
                return round(step_count)
        return 1


def to_datetime64(seconds: Array, resolution: str) -> Array:
    return np.floor(seconds).astype(np.int64).astype("datetime64[s]").astype(f"datetime64[{resolution}]")


def get_days_of_month(local_times: Array) -> Array:
    """Return the day of the month of each time, with `LAST_DAY` for the last day of any month."""
    days, months = to_datetime64(local_times, "D"), to_datetime64(local_times, "M")
    return np.where((days + 1).astype("datetime64[M]") > months, LAST_DAY, (days - months).astype(int) + 1)


def find_mode(values: Array) -> float:
    """Return the most frequent of `values`."""
    distinct_values, counts = np.unique(values, return_counts=True)
    return float(distinct_values[counts.argmax()])


def find_typical_index(positions: Array) -> int:
    """Return the index of one of `positions` whose fractional part is nearest to their circular mean."""
    phases = np.exp(2j * np.pi * (positions % 1))
    return int(np.abs(phases - phases.mean()).argmin())


def find_slot_indices(local_times: Array, slot_seconds: float, is_binned: bool) -> tuple[Array, Array]:
    """Return the slot of each time, counted from `FIRST_MONDAY`, and its deviation from the typical time in a slot."""
    positions = (local_times - FIRST_MONDAY) / slot_seconds
    shifted = positions - positions[find_typical_index(positions)] % 1
    deviations = np.abs(shifted - np.round(shifted))
    if is_binned or has_arbitrary_times_of_day(deviations, slot_seconds):
        return np.floor(positions).astype(int), np.zeros(len(positions))
    return np.round(shifted).astype(int), deviations


def has_arbitrary_times_of_day(deviations: Array, step_seconds: float) -> bool:
    """Return whether the rows are daily, but at no typical time, so that the date alone gives their step."""
    return step_seconds == SECONDS_PER_DAY and bool((deviations > MAX_JITTER).any())


def _count_decimals(values: Array) -> int:
    """Return the number of decimals that `values` need, at most 10."""
    return next((count for count in range(10) if (np.round(values, count) == values).all()), 10)


def _apply_offset(offset: pd.offsets.BaseOffset, months: Array) -> Array:
    """Return the day that `offset` selects in each of `months`."""
    import pandas as pd

    starts = pd.DatetimeIndex(months.astype("datetime64[s]"))
    days = [start + offset if "day" in offset.kwds else offset.rollforward(start) for start in starts]
    return np.asarray(pd.DatetimeIndex(days).to_numpy().astype("datetime64[D]"))


def _infer_month_offset(local_times: Array) -> pd.offsets.BaseOffset:
    """Return the rule that selects most of `local_times` within their months, or else the first of the month."""
    import pandas as pd

    days, months = to_datetime64(local_times, "D"), to_datetime64(local_times, "M")
    day_numbers = (days - months).astype(int) + 1
    week, weekday = (
        int(find_mode((day_numbers - 1) // 7)),
        int(find_mode(pd.DatetimeIndex(days).day_of_week.to_numpy())),
    )
    best_offset: pd.offsets.BaseOffset = pd.offsets.MonthBegin()
    best_fraction = 0.5
    for offset in (
        pd.offsets.MonthEnd(),
        pd.DateOffset(day=int(find_mode(day_numbers))),
        pd.offsets.BMonthEnd(),
        pd.offsets.BMonthBegin(),
        pd.offsets.LastWeekOfMonth(weekday=weekday),  # type: ignore[arg-type]
        pd.offsets.WeekOfMonth(week=min(week, 3), weekday=weekday),
    ):
        if best_fraction < 1 and (fraction := np.mean(_apply_offset(offset, months) == days)) > best_fraction:
            best_offset, best_fraction = offset, fraction
    return best_offset
