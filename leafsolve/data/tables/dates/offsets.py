"""Infers the zone of a date column, and converts its wall-clock times to Unix times."""

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.dates.formats import DateFormat
from leafsolve.data.dates.zones import (
    ABBREVIATION_OFFSETS,
    US_ABBREVIATIONS,
    US_CENTRAL_OFFSET,
    convert_rows_to_utc,
    convert_to_utc,
    find_zone,
    infer_zone,
)
from leafsolve.data.tables.dates.cells import DateCells
from leafsolve.data.tables.options import format_set_argument


def apply_zone(cells: DateCells, local_seconds: Array, date_format: DateFormat, trained: DateFormat) -> Array:
    """Return the Unix time of each row, and record the zone in `date_format` unless that has one.

    A cell without a zone is in that of the other cells, or else in that of the training column.
    """
    names = {layout.zone for layout in cells.fields.layouts} - {""}
    offsets = _compute_offsets(cells, local_seconds, trained)
    seconds = local_seconds - offsets
    has_offset = ~np.isnan(seconds)
    if not date_format.zone and has_offset.any():
        preferred = min(filter(find_zone, names - ABBREVIATION_OFFSETS.keys()), default=trained.zone)
        date_format.zone = infer_zone(seconds[has_offset], offsets[has_offset], preferred)
    date_format.zone = date_format.zone or trained.zone
    date_format.abbreviations = sorted(name for name in names - ABBREVIATION_OFFSETS.keys() if name.isalpha()) or None

    row_seconds, row_local_seconds = cells.expand_to_rows(seconds), cells.expand_to_rows(local_seconds)
    is_naive = np.isnan(row_seconds) & ~np.isnan(row_local_seconds)
    row_seconds[is_naive] = convert_rows_to_utc(date_format.get_zone(), row_local_seconds[is_naive])
    return row_seconds


def _compute_offsets(cells: DateCells, local_seconds: Array, trained: DateFormat) -> Array:
    """Return the UTC offset that each distinct text gives by number or by name, or NaN."""
    offsets = cells.fields.compute_offsets()
    layout_names = ["" if layout.offset_sign else layout.zone for layout in cells.fields.layouts]
    has_us_names = not US_ABBREVIATIONS.isdisjoint(layout_names)
    known_offsets = ABBREVIATION_OFFSETS | ({"CST": US_CENTRAL_OFFSET} if has_us_names else {})
    for name in sorted(set(layout_names) - {""}):
        has_name = cells.fields.expand([layout_name == name for layout_name in layout_names])
        if name in known_offsets:
            offsets[has_name] = known_offsets[name]
            continue
        trained_zone = trained.zone if name in (trained.abbreviations or ()) else None
        zone = find_zone(name if "/" in name else cells.options.time_zone or trained_zone or "")
        if zone is None:
            raise InputError(
                f"{cells.describe_first_match(has_name)}, and '{name}' does not identify a time zone: pass "
                f"{format_set_argument('time_zone', value='ZONE')}, with a name such as America/Chicago or Asia/Kolkata"
            )
        is_standard_time = name.endswith("ST")
        seconds = convert_to_utc(zone, local_seconds[has_name], is_second_occurrence=is_standard_time)
        offsets[has_name] = np.round(local_seconds[has_name] - seconds)
    return offsets
