"""Reads a column of dates: infers one format from all its cells, and parses them by it."""

from leafsolve.data.tables.dates.cells import DateParseError, has_date_texts
from leafsolve.data.tables.dates.numbers import has_compact_days
from leafsolve.data.tables.dates.parts import is_time_of_day
from leafsolve.data.tables.dates.reading import Times, has_times, read_times

__all__ = ["DateParseError", "Times", "has_compact_days", "has_date_texts", "has_times", "is_time_of_day", "read_times"]
