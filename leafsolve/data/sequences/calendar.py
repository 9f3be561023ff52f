"""Calendar features: where each step lies within the day, the week and the year."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.dates.formats import SECONDS_PER_DAY, DateFormat
from leafsolve.data.sequences.baseline import MAX_DEFAULT_LENGTH
from leafsolve.data.sequences.frequency import DAYS_PER_MONTH, FIRST_MONDAY, Frequency, to_datetime64

CalendarField = Literal["hour", "weekday", "month", "day_of_year"]

PERIODS: dict[CalendarField, float] = {"hour": 24, "weekday": 7, "month": 12, "day_of_year": 365.25}
PERIOD_DAYS: dict[CalendarField, float] = {"hour": 1, "weekday": 7, "month": 365, "day_of_year": 365}
HARMONIC_COUNT = 3
MIN_PERIOD_COUNT = 3  # that the series must span for a field to be a default


def compute_calendar_field(field: CalendarField, ticks: Array, frequency: Frequency, date_format: DateFormat) -> Array:
    """Return `field` at each of `ticks`, in local time. Monday is 0, January and its first day are 1."""
    times = frequency.get_local_starts(ticks, date_format)
    if field == "hour":
        return np.asarray(times % SECONDS_PER_DAY / 3600)
    if field == "weekday":
        return np.asarray((times - FIRST_MONDAY) // SECONDS_PER_DAY % 7)
    return np.asarray(
        (to_datetime64(times, "M" if field == "month" else "D") - to_datetime64(times, "Y")).astype(int) + 1
    )


def get_angular_frequencies(field: CalendarField) -> Array:
    """Return the factors that convert `field` to the angles whose sines, and then cosines, are its features."""
    return np.asarray(2 * np.pi / PERIODS[field] * np.arange(1, HARMONIC_COUNT + 1))


def encode_calendar_field(field: CalendarField, values: Array) -> Array:
    """Return the (features, steps) encoding of `values`."""
    angles = np.outer(get_angular_frequencies(field), values)
    return np.concatenate([np.sin(angles), np.cos(angles)])


def _get_step_days(frequency: Frequency) -> float:
    """Return the mean length of a step."""
    if frequency.unit in ("month", "month day"):
        return frequency.step * DAYS_PER_MONTH / (len(frequency.slots) or 1)
    return frequency.step * (7 / len(frequency.slots) if frequency.unit == "business" else 1 / SECONDS_PER_DAY)


def list_applicable_fields(frequency: Frequency) -> list[CalendarField]:
    """Return the fields whose period is longer than a step of `frequency`."""
    if frequency.unit == "number":
        return []
    step_days = _get_step_days(frequency)
    return [field for field in PERIODS if step_days < PERIOD_DAYS[field]]


def choose_default_fields(frequency: Frequency, step_counts: Sequence[int]) -> list[CalendarField]:
    """Return the fields of the periods that the baseline lacks and that series of `step_counts` steps repeat."""
    step_days = _get_step_days(frequency)
    fields: list[CalendarField] = ["hour", "weekday"] if MAX_DEFAULT_LENGTH * step_days < 7 else []
    if step_days < 7:
        fields.append("day_of_year")
    applicable_fields, span_days = list_applicable_fields(frequency), np.median(step_counts) * step_days
    return [name for name in applicable_fields if name in fields and span_days >= MIN_PERIOD_COUNT * PERIOD_DAYS[name]]
