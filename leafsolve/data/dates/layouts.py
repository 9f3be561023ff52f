"""The syntax of dates and times.

A text's *shape* is the text with every digit replaced by 0. A column has few shapes, and each has one `Layout`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache

from leafsolve.data.dates.names import ENGLISH_MONTHS, find_month, is_weekday, normalize_name

Span = tuple[int, int]

MAX_LENGTH = 100
TO_SHAPE = str.maketrans("123456789", "0" * 9)
# Full-width, Arabic-Indic and Persian digits, and the variants of punctuation.
TO_ASCII = str.maketrans(
    "０１２３４５６７８９٠١٢٣٤٥٦٧٨٩۰۱۲۳۴۵۶۷۸۹−–‐‑／：．\u202f\u2009", "0123456789" * 3 + "----/:.  "
)
FILLER_WORDS = frozenset(  # ordinal suffixes, and the words between fields
    [
        *("st", "nd", "rd", "th", "er", "o", "of", "the", "at", "t"),
        *("de", "del", "as", "feira", "um", "den", "kl", "uhr", "r", "г"),
    ]
)
UNIT_WORDS = {"年": "year", "月": "month", "日": "day", "년": "year", "월": "month", "일": "day"}
PERIOD_WORDS = {"q": "quarter", "m": "month", "w": "week"}
COMPACT_FIELDS = ("month", "day", "hour", "minute", "second")  # two digits each, after the year

_MERIDIEM = r" ?(?P<meridiem>[AaPp])\.? ?[Mm]\b\.?"
_ZONE = (
    r"(?: ?(?P<zone_name>[A-Z][a-z]+(?:/[A-Za-z_-]+)+)"
    r"|(?: ?(?P<abbreviation>Z|UTC?|utc|MSK|MSD|MES?Z|WIB|WITA|(?!(?:OCT|OKT|SAT|SEPT)\b)[A-Z]{2,4}T)\b)?"
    r"(?: ?(?P<sign>[-+])(?P<offset_hour>00?)(?::?(?P<offset_minute>00)(?::(?P<offset_second>00))?)?(?![-/.0])"
    r"(?: [A-Z]{3,5}$| \(.*\)$|\[.*\]$)?)?)"
)
_FRACTION = r"(?:[.,:](?P<fraction>0+))?"
_TIME_PATTERNS = [
    re.compile(time + _ZONE)
    for time in (
        rf"(?<!0)(?P<hour>00?):(?P<minute>00?)(?::(?P<second>00?){_FRACTION})?(?!0)(?:{_MERIDIEM})?",
        rf"(?<=0[T ])(?P<hour>00?)[.h](?P<minute>00)(?:\.(?P<second>00){_FRACTION})?(?!\.?0)(?:{_MERIDIEM})?",
        r"(?<!0)(?P<hour>00?)[時时시] ?(?:(?P<minute>00?)[分분] ?(?:(?P<second>00?)[秒초])?)?",
        rf"(?<= )(?P<hour>00?){_MERIDIEM}",
        rf"(?:(?<=0{{8}}[T _])|(?<=0000-00-00[T ]))(?P<hour>00)(?:(?P<minute>00)(?:(?P<second>00){_FRACTION})?)?(?!0)",
    )
]
_TIME_FIELDS = ("hour", "minute", "second", "fraction", "offset_hour", "offset_minute", "offset_second")
_TOKEN_PATTERN = re.compile(r"0+|[^\W\d_]+")
_DATE_CHARACTERS_PATTERN = re.compile(r"(?:[^\W_]|[-/.,:'’ ()])*")
_NUMERIC_DATE_PATTERN = re.compile(r"0+ ?([-/.]) ?0+ ?\1 ?0+")


@dataclass
class Layout:
    """The position of each field in the texts of one shape.

    In 01/02/2024 the fields are `first`, `middle` and `year`, and in 01/02/24 `first`, `middle` and `last`. Which is
    the day is a property of the column.
    """

    spans: dict[str, Span] = field(default_factory=dict)
    month: int | None = None  # if it is given by name
    separator: str = ""  # of `first` and `middle`
    meridiem: str = ""  # "a" or "p"
    offset_sign: int = 0  # 0 without a numeric UTC offset
    zone: str = ""  # an abbreviation or an IANA name

    @property
    def has_date(self) -> bool:
        return bool(self.spans.keys() - _TIME_FIELDS)


@lru_cache(maxsize=2**14)
def find_layout(shape: str) -> Layout | None:
    """Return the layout of `shape`, or None if it is not a date or a time."""
    if len(shape) > MAX_LENGTH or "0" not in shape:
        return None
    for pattern in _TIME_PATTERNS:
        if time := pattern.search(shape):
            layout = _create_time_layout(time)
            date = shape[: time.start()] + " " * len(time[0]) + shape[time.end() :]
            if date.isspace():
                is_range_or_score = re.fullmatch(r"0+:0|0+:0+ ?[-+].*", shape)  # such as 10:00-11:00 or 3:1
                return None if is_range_or_score else layout
            if _add_date_fields(layout, date) and not _lacks_day(layout):
                return layout
    layout = Layout()
    return layout if _add_date_fields(layout, shape) else None


def _lacks_day(layout: Layout) -> bool:
    return not layout.spans.keys() & {"day", "first", "weekday"}


def _create_time_layout(time: re.Match[str]) -> Layout:
    groups = time.groupdict("")
    return Layout(
        spans={name: time.span(name) for name in _TIME_FIELDS if groups.get(name)},
        meridiem=groups.get("meridiem", "").lower(),
        offset_sign={"+": 1, "-": -1, "": 0}[groups["sign"]],
        zone=groups["zone_name"] or groups["abbreviation"].upper(),
    )


def _add_date_fields(layout: Layout, shape: str) -> bool:
    """Add the fields of `shape`, in which the time is blank, to `layout`. Return whether it is a date."""
    if not _DATE_CHARACTERS_PATTERN.fullmatch(shape):
        return False
    tokens = list(_TOKEN_PATTERN.finditer(shape))
    numbers = [token.span() for token in tokens if token[0][0] == "0"]
    words = [normalize_name(token[0]) for token in tokens if token[0][0] != "0"]
    if not 0 < len(numbers) <= 3 or len(words) > 5:
        return False
    if len(numbers) == 1 and numbers[0][1] - numbers[0][0] > 4 and set(words) <= {"t"}:
        return _add_compact_fields(layout, shape, numbers[0])

    widths = "".join({1: "n", 2: "n", 4: "Y"}.get(end - start, "?") for start, end in numbers)
    units = [UNIT_WORDS[token[0][0]] for token in tokens if token[0][0] in UNIT_WORDS]  # a weekday may follow
    if units[:2] == ["year", "month"]:
        names = units[: len(numbers)] if widths in ("Yn", "Ynn") else []
    elif len(words) == 1 and words[0] in PERIOD_WORDS:
        period = PERIOD_WORDS[words[0]]
        names = {"Yn": ["year", period], "nY": [period, "year"]}.get(widths, [])
        names = ["year", "week", "weekday"] if (period, widths) == ("week", "Ynn") else names
    else:
        words = [word for word in words if word not in FILLER_WORDS]
        find_names = _name_numeric_fields if len(numbers) == 3 or not words else _name_fields_beside_month
        names = find_names(layout, shape, widths, words)
    layout.spans |= dict(zip(names, numbers, strict=False))
    return len(names) == len(numbers)


def _add_compact_fields(layout: Layout, shape: str, span: Span) -> bool:
    """Add the fields of a number such as 202401, 20240131 or 20240131235959."""
    start, end = span
    if end - start not in ((8,) if layout.spans else (6, 8, 10, 12, 14)) or shape.strip("0T "):
        return False
    spans = ((index, index + 2) for index in range(start + 4, end, 2))
    layout.spans |= {"year": (start, start + 4), **dict(zip(COMPACT_FIELDS, spans, strict=False))}
    return True


def _name_numeric_fields(layout: Layout, shape: str, widths: str, words: list[str]) -> list[str]:
    """Return the field names of a date without a month name."""
    if len(widths) < 3:
        return {"0000": ["year"], "0000-00": ["year", "month"], "0000/00": ["year", "month"]}.get(shape) or (
            ["month", "year"] if shape in ("0/0000", "00/0000", "00-0000") else []
        )
    date = _NUMERIC_DATE_PATTERN.search(shape)
    if not date or widths not in ("Ynn", "nnY", "nnn") or len(words) > 1 or not all(map(is_weekday, words)):
        return []
    if widths == "Ynn":
        return ["year", "month", "day"]
    layout.separator = date[1]
    if widths == "nnY":
        return ["first", "middle", "year"]
    return ["first", "middle", "last"] if date[0].endswith("00") else []  # 1.2.3 is a version


def _name_fields_beside_month(layout: Layout, shape: str, widths: str, words: list[str]) -> list[str]:
    """Return the field names of a date whose `words` are a month, and optionally a weekday."""
    names = {"nY": ["day", "year"], "Yn": ["year", "day"], "Y": ["year"], "nn": ["day", "year"], "n": ["day"]}
    if widths not in names or len(words) > (1 if len(widths) == 1 else 2):
        return []
    has_date_punctuation = re.fullmatch(r"00?\. ?\D+|\D+-00|00?-\D+", shape) and not shape.isupper()
    is_label = widths == "n" and not has_date_punctuation  # such as "set 1" or "PRO-12"
    if is_label and words[0] not in ENGLISH_MONTHS:
        return []
    for month, *weekdays in (words[::-1], words):
        layout.month = find_month(month)
        if layout.month and all(map(is_weekday, weekdays)):
            is_month_and_year = re.fullmatch(r"\D+[-/'’]00", shape)  # a spreadsheet's Jan-24
            return ["year"] if is_month_and_year else names[widths]
    return []


def is_date_text(text: str) -> bool:
    """Return whether `text` has the syntax of a date or a time. A number such as 20240131 does not count."""
    if len(text) > MAX_LENGTH:
        return False
    text = text if text.isascii() else text.translate(TO_ASCII)
    layout = None if text.isdecimal() else find_layout(text.translate(TO_SHAPE))
    if layout is None:
        return False
    if layout.month or "year" not in layout.spans or len(layout.spans) > 2:
        return True
    fields = {name: int(text[start:end]) for name, (start, end) in layout.spans.items()}
    years = range(1800, 2100) if any(map(str.isalpha, text)) else range(1000, 3000)  # 1500 m2 is an area
    return fields["year"] in years and 1 <= fields.get("month", 1) <= 12 and fields.get("quarter", 1) <= 4
