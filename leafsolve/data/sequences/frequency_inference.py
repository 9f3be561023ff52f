"""Infers the frequency of time series from their times, so that a few irregular rows do not change it."""

import re
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.data.dates.formats import SECONDS_PER_DAY, DateFormat
from leafsolve.data.sequences.frequency import (
    DAYS_PER_MONTH,
    DURATIONS,
    MAX_JITTER,
    MONTH_COUNTS,
    SECONDS_PER_WEEK,
    WEEKDAYS,
    Frequency,
    find_slot_indices,
    get_days_of_month,
)

STEP_PATTERN = re.compile(r"(?P<count>\d+(\.\d+)?)? *(?P<business>business )?(?P<name>times a month|[a-z]+?)s?")
ROUND_STEPS = np.array(  # in seconds; times with jitter are taken to have the nearest
    [count * unit for count in (1, 2, 5, 10, 15, 20, 30) for unit in (1, 60)]
    + [hours * 3600 for hours in (1, 2, 3, 4, 6, 8, 12, 24, 7 * 24)]
)
MIN_REGULAR_FRACTION = 0.9  # of the intervals, which must be multiples of the step
MAX_IRREGULAR_FRACTION = 0.02  # of the rows, which may lie outside the calendar
MIN_SLOT_SECONDS = 60
RECENT_WEEK_COUNT = 53  # a time of the week without rows in that many last weeks is no longer in the calendar


class SeriesTimes(NamedTuple):
    """The time and the series of each row of a table."""

    times: Array
    series_indices: Array
    date_format: DateFormat | None  # None if the times are plain numbers
    is_binned: bool = False  # whether the rows within one step are aggregated

    @property
    def local_times(self) -> Array:
        return self.date_format.to_local(self.times) if self.date_format else self.times

    def compute_intervals(self, is_local: bool) -> Array:
        """Return the positive differences between consecutive times of one series, in wall-clock time if `is_local`."""
        order = np.lexsort((self.times, self.series_indices))
        intervals = np.diff((self.local_times if is_local else self.times)[order])
        intervals = np.round(intervals, 6) if self.date_format else intervals
        return np.asarray(intervals[(np.diff(self.series_indices[order]) == 0) & (intervals > 0)])


def parse_step(step: str | float, rows: SeriesTimes) -> Frequency:
    """Parse the option `step`. Business hours and days of the month are those that `rows` have."""
    if not rows.date_format:
        if isinstance(step, str):
            raise OptionError(f"step should be a number, as the times are, not '{step}'", "step")
        return Frequency(unit="number", step=step)
    match = STEP_PATTERN.fullmatch(str(step).strip().lower())
    if match and (count := float(match["count"] or 1)):
        name, seconds = match["name"], count * DURATIONS.get(match["name"], 0)
        if match["business"]:
            if _can_have_slots(seconds):
                return _create_business_frequency(seconds, _find_open_slots(rows, seconds))
        elif seconds:
            return _create_fixed_frequency(seconds, rows)
        elif count.is_integer() and name in MONTH_COUNTS:
            return Frequency(unit="month", step=count * MONTH_COUNTS[name])
        elif count.is_integer() and name == "weekday":
            return Frequency(unit="business", step=count, slots=WEEKDAYS)
        elif count.is_integer() and name == "times a month":
            return Frequency(unit="month day", slots=_find_month_days(rows, int(count)))
    raise OptionError(
        f"step should be such as '15 minutes', '1 business hour', '1 weekday' or '3 months', not '{step}'", "step"
    )


def infer_frequency(rows: SeriesTimes, is_summed: bool = False) -> Frequency:
    """Return the frequency of `rows`. If they are `is_summed`, only weekends are skipped: other empty steps are 0."""
    intervals = rows.compute_intervals(is_local=True)
    if not len(intervals):
        return Frequency(unit="second" if rows.date_format else "number")
    if not rows.date_format:
        return Frequency(unit="number", step=_average_near(intervals, _find_base_interval(intervals)))
    if frequency := _infer_monthly_frequency(rows, intervals):
        return frequency
    seconds = _find_base_interval(intervals, SECONDS_PER_DAY)
    if np.mean(intervals % seconds == 0) < MIN_REGULAR_FRACTION:
        nearest = ROUND_STEPS[np.abs(np.log(ROUND_STEPS / seconds)).argmin()]
        seconds = float(nearest) if abs(nearest / seconds - 1) < 0.1 else _average_near(intervals, seconds)
    if _can_have_slots(seconds):
        frequency = _create_business_frequency(seconds, _find_open_slots(rows, seconds))
        if len(frequency.slots) < frequency.slots_per_week and (not is_summed or str(frequency) == "1 weekday"):
            return frequency
    return _create_fixed_frequency(seconds, rows)


def _get_median(values: Array) -> float:
    return float(np.quantile(values, 0.5, method="lower"))


def _average_near(intervals: Array, interval: float) -> float:
    """Return the mean of the `intervals` near `interval`, which averages out the rounding of fractional times."""
    near_intervals = intervals[np.abs(intervals - interval) <= interval / 20]
    is_exact = np.mean(near_intervals == interval) > 0.99 if len(near_intervals) else True
    return interval if is_exact else float(near_intervals.mean())


def _find_base_interval(intervals: Array, *further_candidates: float) -> float:
    """Return the median of `intervals`, or if many are not multiples of it, a shorter candidate that divides them."""
    median = _get_median(intervals)
    for candidate in (median, float(np.quantile(intervals, 0.1, method="lower")), *further_candidates):
        ratios = intervals / candidate
        is_multiple = np.abs(ratios - np.maximum(np.round(ratios), 1)) <= MAX_JITTER
        if candidate <= median and (~is_multiple).sum() <= max(2, (1 - MIN_REGULAR_FRACTION) * len(intervals)):
            return candidate
    return median


def _infer_monthly_frequency(rows: SeriesTimes, intervals: Array) -> Frequency | None:
    """Return a frequency of months or of days of the month, unless a fixed interval such as four weeks fits."""
    days = np.round(intervals / SECONDS_PER_DAY)
    median_days = _get_median(days)
    if median_days < 9 or (median_days < 365 and len(days) > 3 and np.mean(days % median_days == 0) >= 0.85):
        return None
    if median_days >= 27:
        return Frequency(unit="month", step=max(_find_base_interval(np.maximum(np.round(days / DAYS_PER_MONTH), 1)), 1))
    month_days = _find_month_days(rows, round(DAYS_PER_MONTH / median_days))
    is_regular = len(month_days) > 1 and np.isin(get_days_of_month(rows.local_times), month_days).mean() > 0.6
    return Frequency(unit="month day", slots=month_days) if is_regular else None


def _find_month_days(rows: SeriesTimes, count: int) -> list[int]:
    """Return the `count` most frequent days of the month."""
    days, counts = np.unique(get_days_of_month(rows.local_times), return_counts=True)
    return sorted(days[np.argsort(-counts, kind="stable")[:count]].tolist())


def _create_fixed_frequency(seconds: float, rows: SeriesTimes) -> Frequency:
    """Days are local. Shorter steps are elapsed time, unless they keep their time of day across daylight saving."""
    is_local = seconds % SECONDS_PER_DAY == 0
    if not is_local and seconds > 3600 and SECONDS_PER_DAY % seconds == 0:
        local_count, elapsed_count = (np.sum(rows.compute_intervals(flag) % seconds == 0) for flag in (True, False))
        is_local = rows.is_binned or bool(local_count >= elapsed_count)
    return Frequency(unit="local second" if is_local else "second", step=seconds)


def _create_business_frequency(slot_seconds: float, slots: list[int]) -> Frequency:
    return Frequency(unit="business", slot_seconds=slot_seconds, slots=slots)


def _can_have_slots(seconds: float) -> bool:
    return seconds >= MIN_SLOT_SECONDS and SECONDS_PER_DAY % seconds == 0


def _find_open_slots(rows: SeriesTimes, slot_seconds: float) -> list[int]:
    """Return the slots of a week in which `rows` occur. Under two weeks of rows have the same hours on each day."""
    indices = np.unique(find_slot_indices(rows.local_times, slot_seconds, rows.is_binned)[0])
    slots_per_week, slots_per_day = round(SECONDS_PER_WEEK / slot_seconds), round(SECONDS_PER_DAY / slot_seconds)
    if np.ptp(indices) >= 2 * slots_per_week:
        is_open = _find_open_phases(indices, slots_per_week)
        recent_indices = indices[indices > indices[-1] - RECENT_WEEK_COUNT * slots_per_week]
        is_still_open = is_open & _find_open_phases(recent_indices, slots_per_week)
        return np.flatnonzero(is_still_open if is_still_open.any() and not rows.is_binned else is_open).tolist()
    days = np.unique(indices // slots_per_day)
    skips_weekends = np.isin(days % 7, WEEKDAYS).all() and np.ptp(days // 7) > 0
    is_open_day = np.isin(np.arange(7), WEEKDAYS) | ~skips_weekends
    open_day_indices = np.searchsorted(days, indices // slots_per_day) * slots_per_day + indices % slots_per_day
    return np.flatnonzero(np.outer(is_open_day, _find_open_phases(open_day_indices, slots_per_day))).tolist()


def _find_open_phases(indices: Array, period: int) -> Array:
    """Return whether each remainder modulo `period` occurs regularly among the distinct `indices`."""
    counts = np.bincount(indices % period, minlength=period)
    period_count = np.ptp(indices) / period
    is_open = counts > max(counts.max() / 10, counts.max() >= 4)
    if counts[~is_open].sum() > max(2, MAX_IRREGULAR_FRACTION * len(indices)):
        is_open = counts > 0
    missing_fraction = max(1 - counts[is_open].mean() / max(period_count, 1), 0)
    could_be_chance = period_count < 2 or missing_fraction**period_count > 0.01
    return np.asarray(is_open | could_be_chance)
