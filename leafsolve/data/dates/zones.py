"""Time zones, named "UTC", by an offset such as "+03:00", or as in IANA. The zone of the machine is never used."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

import numpy as np

from leafsolve.base.arrays import Array

_ABBREVIATIONS_BY_HOURS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST CDT",
    -4: "EDT",
    -3: "BRT",
    0: "Z UT UTC GMT WET",
    1: "CET MEZ BST WEST WAT",
    2: "CEST MESZ EET SAST CAT",
    3: "EEST MSK EAT",
    7: "WIB ICT",
    8: "HKT SGT AWST",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
# In seconds. CST, IST and AST are absent, since each is common in several parts of the world.
ABBREVIATION_OFFSETS = {
    name: hours * 3600 for hours, names in _ABBREVIATIONS_BY_HOURS.items() for name in names.split()
}
US_CENTRAL_OFFSET = -6 * 3600
US_ABBREVIATIONS = frozenset(["EST", "EDT", "CDT", "MST", "MDT", "PST", "PDT"])
# Many zones share their offsets. These are tried first.
COMMON_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)
MAX_CHECKED_TRANSITIONS = 200
TRANSITION_YEARS = ("1800", "2200")
SUPPORTED_SECONDS = (-6.2e10, 2.53e11)  # within the years 1 to 9999, which `datetime` can hold
_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?([-+])([01]\d):?([0-5]\d)(?::(\d\d))?")


@cache
def _list_zone_names() -> list[str]:
    return sorted(files("tzdata").joinpath("zones").read_text(encoding="utf-8").split())


def find_zone(name: str) -> tzinfo | None:
    """Return the zone `name`, or None if there is none."""
    if name == "UTC":
        return UTC
    if offset := _OFFSET_PATTERN.fullmatch(name):
        hours, minutes, seconds = map(int, offset.groups("0")[1:])
        return timezone(int(f"{offset[1]}1") * timedelta(hours=hours, minutes=minutes, seconds=seconds))
    return ZoneInfo(name) if name in _list_zone_names() else None


def format_offset(offset: float) -> str:
    """Return a UTC offset in seconds as text such as +05:30."""
    return str(timezone(timedelta(seconds=offset)))[3:] or "+00:00"


def _to_whole_seconds(seconds: Array) -> Array:
    return np.asarray(np.floor(np.nan_to_num(seconds).clip(*SUPPORTED_SECONDS)), np.int64).ravel()


def get_utc_offsets(zone: tzinfo, seconds: Array) -> Array:
    """Return the offset of `zone` at each of the Unix times `seconds`."""
    if isinstance(zone, timezone):
        return np.full(np.shape(seconds), zone.utcoffset(None).total_seconds())
    import pandas as pd

    instants = _to_whole_seconds(seconds)
    local_times = pd.DatetimeIndex(instants.astype("datetime64[s]"), tz=UTC).tz_convert(zone).tz_localize(None)
    return np.asarray(local_times.to_numpy().astype(np.int64) - instants, float).reshape(np.shape(seconds))


def find_transitions(zone: tzinfo) -> tuple[Array, Array]:
    """Return the Unix times in `TRANSITION_YEARS` at which `zone` changes its offset, and the offsets around them."""
    days = np.arange(*TRANSITION_YEARS, dtype="datetime64[D]").astype("datetime64[s]").astype(np.int64)
    offsets = get_utc_offsets(zone, days)
    changes = np.flatnonzero(np.diff(offsets))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():  # bisection
        middle = (before + after) // 2
        has_changed = get_utc_offsets(zone, middle) != offsets[changes]
        before, after = np.where(has_changed, before, middle), np.where(has_changed, middle, after)
    return after, np.append(offsets[0], offsets[changes + 1])


def convert_to_utc(zone: tzinfo, local_seconds: Array, is_second_occurrence: Array | bool = False) -> Array:
    """Return the Unix times of wall-clock times in `zone`. A time that daylight saving skips moves forward."""
    if isinstance(zone, timezone):
        return np.asarray(local_seconds - get_utc_offsets(zone, local_seconds))
    day = timedelta(days=1).total_seconds()
    before, after = (local_seconds - get_utc_offsets(zone, local_seconds + shift) for shift in (-day, day))
    seconds = np.array(before)
    is_near = (before != after) & ~np.isnan(before)  # within a day of a transition
    is_before, is_after = (
        np.abs(times[is_near] + get_utc_offsets(zone, times[is_near]) - np.asarray(local_seconds)[is_near]) < 1
        for times in map(np.asarray, (before, after))
    )
    prefers_after = ~is_before | np.broadcast_to(is_second_occurrence, seconds.shape)[is_near]
    seconds[is_near] = np.where(is_after & prefers_after, np.asarray(after)[is_near], seconds[is_near])
    return seconds


def convert_rows_to_utc(zone: tzinfo, local_seconds: Array) -> Array:
    """Like `convert_to_utc`, but where consecutive rows run through the repeated hour twice, both are kept."""
    seconds = convert_to_utc(zone, local_seconds)
    later_seconds = convert_to_utc(zone, local_seconds, True)
    is_repeat = False
    for row in np.flatnonzero(later_seconds > seconds):
        continues_hour = row > 0 and abs(later_seconds[row - 1] - later_seconds[row]) < 3600
        is_repeat = bool(continues_hour and (is_repeat or local_seconds[row] <= local_seconds[row - 1]))
        if is_repeat:
            seconds[row] = later_seconds[row]
    return seconds


def infer_zone(seconds: Array, offsets: Array, preferred: str | None) -> str:
    """Return a zone that has `offsets` at the Unix times `seconds`: `preferred` if it does, and UTC if none does."""

    def list_candidates() -> Iterator[str]:
        if preferred:
            yield preferred
        if not np.ptp(offsets):
            yield format_offset(offsets[0]) if offsets[0] else "UTC"
        yield from (*COMMON_ZONES, *_list_zone_names())

    order = np.argsort(seconds)
    transitions = np.flatnonzero(np.diff(offsets[order]))[:MAX_CHECKED_TRANSITIONS]
    sample = order[np.concatenate([transitions, transitions + 1])]
    instants = [
        datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=int(s)) for s in _to_whole_seconds(seconds[sample])
    ]
    for name in list_candidates():
        zone = find_zone(name) or UTC
        pairs = zip(instants, offsets[sample], strict=True)
        matches_sample = all(time.astimezone(zone).utcoffset() == timedelta(seconds=offset) for time, offset in pairs)
        if matches_sample and np.array_equal(get_utc_offsets(zone, seconds), offsets):
            return name
    return "UTC"
