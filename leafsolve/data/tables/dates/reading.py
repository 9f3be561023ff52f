"""Converts the date columns of a table to Unix times."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.data.dates.formats import MAX_FRACTION_DIGITS, DateFormat
from leafsolve.data.tables.dates.cells import DateCells, has_date_texts
from leafsolve.data.tables.dates.field_order import read_local_seconds
from leafsolve.data.tables.dates.numbers import (
    COMPACT_WEEK_PATTERN,
    are_compact_dates,
    are_compact_weeks,
    convert_numbers,
    infer_epoch_unit,
    infer_number_unit,
    read_plain_numbers,
)
from leafsolve.data.tables.dates.offsets import apply_zone
from leafsolve.data.tables.dates.parts import is_time_of_day, join_date_parts, normalize_time_of_day
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.table import Table

FUTURE_YEAR_COUNT = 10  # that two digits can denote after a training column of over a century


class Times(NamedTuple):
    seconds: Array  # the Unix time of each row, or NaN
    format: DateFormat


def has_times(table: Table, name: str) -> bool:
    """Return whether column `name` holds dates, as text or as numbers such as 202412 or Unix times. Years do not."""
    cells = table[name]
    if cells.declared_type == "date" or has_date_texts(cells):
        return True
    numbers = read_plain_numbers(cells)
    return numbers is not None and (are_compact_dates(numbers) or infer_epoch_unit(numbers) is not None)


def read_times(
    table: Table,
    names: str | Sequence[str],
    options: ParseOptions,
    trained: DateFormat | None = None,
    markers: Collection[str] = (),
) -> Times:
    """Read a column of dates, or the columns that hold the parts of one.

    Args:
        table: The table.
        names: The column or columns.
        options: The user's options, which take precedence over `trained`.
        trained: The format of the training column. It settles what the cells leave ambiguous.
        markers: The column's own missing-value markers.
    """
    names = [names] if isinstance(names, str) else names
    trained = trained or DateFormat()
    markers = {*markers, *(options.gaps or ())}
    if len(names) > 1:
        table = join_date_parts(table, names, markers)
        names = table.names
    column = table[names[0]]
    zone = options.time_zone or column.time_zone
    numbers = read_plain_numbers(column, markers)
    if numbers is not None and (unit := infer_number_unit(numbers, trained.number_unit)):
        return Times(*convert_numbers(numbers, unit, zone or trained.zone))
    texts = column.as_text.texts
    if numbers is not None and are_compact_weeks(numbers):
        texts = [COMPACT_WEEK_PATTERN.sub(r"\1-W\2", text) for text in texts]
    elif is_time_of_day(table, names[0]):
        texts = list(map(normalize_time_of_day, texts))
    return _read_texts(DateCells(table, names[0], texts, options, markers), zone, trained)


def _read_texts(cells: DateCells, zone: str | None, trained: DateFormat) -> Times:
    fields = cells.fields
    local_seconds, date_format = read_local_seconds(cells, trained)
    is_present = ~np.isnan(local_seconds)
    lacks_year = is_present & ~(fields.has_field("year") | fields.has_field("last"))
    is_trained_with_year = trained.has_year and trained.first_year is not None
    if lacks_year.any() and (is_trained_with_year or (is_present & ~lacks_year).any()):
        cells.reject_texts(lacks_year, "which has no year, unlike the column's other dates")

    date_format.has_year = not lacks_year.any()
    date_format.first_year = cells.options.first_year or _choose_first_year(local_seconds[is_present])
    date_format.precision = "second" if fields.get_max_width("hour") else "day"
    date_format.fraction_digits = min(fields.get_max_width("fraction"), MAX_FRACTION_DIGITS)
    date_format.zone = zone
    return Times(apply_zone(cells, local_seconds, date_format, trained), date_format)


def _choose_first_year(local_seconds: Array) -> int | None:
    """Return the first of the hundred years that are centred on `local_seconds`, or that end soon after them."""
    if not len(local_seconds):
        return None
    years = local_seconds.astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    first, last = int(years.min()), int(years.max())
    return first - (99 - (last - first)) // 2 if last - first < 100 else last + FUTURE_YEAR_COUNT - 99
