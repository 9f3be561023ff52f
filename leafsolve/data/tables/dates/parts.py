"""Joins a time that is spread over several columns, such as a date and an hour, into one column of text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.data.dates.layouts import is_date_text
from leafsolve.data.dates.names import find_month, normalize_name
from leafsolve.data.tables.cell_parsing import may_be_missing_marker
from leafsolve.data.tables.table import ColumnData, Table

PART_NAME_PATTERNS = {
    "year": r"year|yr|yyyy|jahr|ann[eé]e|a[ñn]o",
    "quarter": r"quarter|qtr|quartal",
    "month": r"month|mon|mo|mnth|monat|mois|mes",
    "week": r"week|wk|woche",
    "day": r"day|dy|da|tag|jour|d[ií]a",
    "hour": r"hour|hr|stunde|heure|hora",
    "minute": r"minute|min",
    "second": r"second|sec",
}
# The text of each valid combination of parts. "date" is a whole date, and "clock" a whole time of day.
DATE_TEMPLATES = ("{date}", "{year}-{month}-{day}", "{year}-{month}-1", "{year}-Q{quarter}", "{year}-W{week}")
TIME_TEMPLATES = ("", " {clock}", " {hour}:00", " {hour}:{minute}", " {hour}:{minute}:{second}")
MAX_HOUR = 24
SAMPLE_SIZE = 100

_CLOCK_PATTERN = re.compile(r"(?i)(?:1899-12-3\d |1900-01-01 )?(\d\d?(?::\d.*|\.[0-5]\d\.[0-5]\d|h\d\d| ?[ap]\.?m\.?))")
_DOTTED_DATE_PATTERNS = [  # 18.01.24 and 01.18.24 are not times of day
    re.compile(r"(0?[1-9]|[1-9]\d)\.(0[1-9]|1[012])\.\d\d"),
    re.compile(r"(0?[1-9]|1[012])\.(0[1-9]|[12]\d|3[01])\.\d\d"),
]
_MIDNIGHT_PATTERN = re.compile(r"[ T]0?0:00(:00(\.0+)?)?$")


def is_time_of_day(table: Table, name: str) -> bool:
    """Return whether column `name` holds times such as 13:30 or 18.00.00, without a date."""
    cells = table[name]
    matches = (_CLOCK_PATTERN.fullmatch(text) for text in cells.texts if not may_be_missing_marker(text))
    if not (np.isnan(cells.numbers).all() and all(matches)):
        return False
    values = [text for text in cells.texts if not may_be_missing_marker(text)]
    return not any(all(map(pattern.fullmatch, values)) for pattern in _DOTTED_DATE_PATTERNS)


def normalize_time_of_day(text: str) -> str:
    """Return a time such as 18.00.00 or 18h00 with colons, and without a spreadsheet's placeholder date."""
    clock = _CLOCK_PATTERN.fullmatch(text)
    return re.sub(r"^(\d+)[.h](\d+)", r"\1:\2", re.sub(r"^(\d+\.\d+)\.", r"\1:", clock[1])) if clock else text


def join_date_parts(table: Table, names: Sequence[str], markers: Collection[str]) -> Table:
    """Return a table whose only column has the times that the columns `names` hold together."""
    parts = [_infer_part(table, name) for name in names]
    templates = (date + time for date in DATE_TEMPLATES for time in TIME_TEMPLATES)
    template = next((text for text in templates if sorted(re.findall(r"{(\w+)}", text)) == sorted(parts)), None)
    if template is None:
        raise InputError(
            f"{table.source}: the columns {format_list(list(names))} do not form a time: expected a date and a time of "
            "day, or numbers in columns named year, month, day, hour, minute and second"
        )
    columns = [table[name].as_text for name in names]
    codes = np.zeros(table.row_count, np.int64)
    for cells in columns:
        keys = codes * (len(cells.texts) + 1) + cells.codes + 1
        _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    part_texts = [
        np.array([*_normalize_part(part, cells.texts, markers), ""], object)[cells.codes[first_rows]]
        for part, cells in zip(parts, columns, strict=True)
    ]
    texts = [
        template.format_map(dict(zip(parts, row, strict=True))) if all(row) else "NA"
        for row in zip(*part_texts, strict=True)
    ]
    joined = ColumnData(np.full(table.row_count, np.nan), texts, codes)
    return replace(table, header=[" + ".join(names)], columns=[joined])


def _infer_part(table: Table, name: str) -> str:
    """Return which part of a time column `name` holds, by its cells or else by its name."""
    if is_time_of_day(table, name):
        return "clock"
    texts = [text for text in table[name].as_text.texts if not may_be_missing_marker(text)]
    if any(is_date_text(text) or re.fullmatch(r"\d{8}", text) for text in texts[:SAMPLE_SIZE]):
        return "date"
    has_minutes = any(text.isdecimal() and int(text) > MAX_HOUR for text in texts)  # such as 1330
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    for word in words:
        for part, pattern in PART_NAME_PATTERNS.items():
            if re.fullmatch(f"({pattern})s?", word):
                return "clock" if part == "hour" and has_minutes else part
    if any("time" in word for word in words):
        return "clock" if has_minutes else "hour"
    return "unknown"


def _normalize_part(part: str, texts: Sequence[str], markers: Collection[str]) -> list[str]:
    """Return `texts` as the templates expect `part`, with "" for a missing value."""

    def normalize(text: str) -> str:
        if text in markers or may_be_missing_marker(text):
            return ""
        if part == "date":
            return _MIDNIGHT_PATTERN.sub("", text)
        if part == "clock" and text.isdecimal():
            return ":".join(re.findall("..", text.zfill(clock_width)))
        if part == "clock":
            return normalize_time_of_day(text)
        if part == "month" and not text.isdecimal():
            return str(find_month(normalize_name(text)) or text)
        return text.lstrip("QqWw")

    clock_width = 6 if any(text.isdecimal() and len(text) > 4 for text in texts) else 4
    return list(map(normalize, texts))
