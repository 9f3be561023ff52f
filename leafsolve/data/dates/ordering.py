"""Evidence from the rows of a column on whether 01/02/03 starts with the day, the month or the year."""

from collections.abc import Mapping

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.dates.fields import FieldOrder
from leafsolve.data.dates.formats import SECONDS_PER_DAY

MIN_SORTED_DAYS = 10  # fewer could be in order by chance
MIN_REGULAR_TIMES = 5
INTERVAL_TOLERANCE = 0.12  # the lengths of months differ by 11%
REGULAR_COVERAGE = 0.8
IRREGULAR_COVERAGE = 0.5


def filter_by_row_order(readings: Mapping[FieldOrder, Array]) -> list[FieldOrder]:
    """Return the orders whose times, one per row, are sorted or evenly spaced where those of the others are not."""
    times = {order: values[~np.isnan(values)] for order, values in readings.items()}
    days = {order: np.floor(values / SECONDS_PER_DAY) for order, values in times.items()}
    orders = [order for order in days if _are_sorted(days[order])] or list(days)
    for values in (times, days):
        coverages = {order: _compute_step_coverage(values[order]) for order in orders}
        if max(coverages.values()) >= REGULAR_COVERAGE:
            orders = [order for order in orders if coverages[order] >= IRREGULAR_COVERAGE]
    return orders


def _are_sorted(days: Array) -> bool:
    signs = np.sign(np.diff(days))
    return bool(np.count_nonzero(signs) + 1 >= MIN_SORTED_DAYS and ((signs >= 0).all() or (signs <= 0).all()))


def _compute_step_coverage(times: Array) -> float:
    """Return the fraction of the range of `times` that intervals of about the median length cover."""
    intervals = np.diff(np.unique(times))
    if len(intervals) + 1 < MIN_REGULAR_TIMES:
        return 0.0
    is_regular = np.abs(intervals / np.median(intervals) - 1) <= INTERVAL_TOLERANCE
    return float(intervals[is_regular].sum() / intervals.sum())
