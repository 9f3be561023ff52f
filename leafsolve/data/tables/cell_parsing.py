"""Parses the text of one cell: formatted numbers, dates and missing-value markers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from leafsolve.data.dates.layouts import is_date_text
from leafsolve.data.tables.units import CURRENCY_PATTERN, is_currency, is_currency_code, is_same_unit

STANDARD_MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "nan", "null", "?", "-", "<na>", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"]
)
NONSTANDARD_MISSING_PATTERN = re.compile(
    r"[-–—−.…*_?#:/\\]+|\\n|x+|[(\[<].{1,2}[)\]>]|n[./ ]?[acdrs]\.?|k\. ?a\.?|nat|none|nil|tb[ad]|#\w+[!?]?"
    r"|[(\[<]?(missing|unknown|undefined|blank|empty|null|no data|not (applicable|available|known|recorded))[)\]>]?",
    re.IGNORECASE,
)
OTHER_SEPARATOR = {".": ",", ",": "."}  # the thousands separator for each decimal separator, and vice versa
CURRENCY_MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "m": 1e6, "mn": 1e6, "B": 1e9, "bn": 1e9}

_CURRENCY = CURRENCY_PATTERN.pattern
_UNIT = r"(?!(?i:st|nd|rd|th|am|pm)\b)(?:[%‰°℃℉㎀-㏟]|/?[^\W\d_])(?:[^\W\d]|[/·°^.]|[23]\b){0,11}(?: [^\W\d]{1,6})?"
# Matches the text around a number, with "#" in place of the digits.
_AFFIXES_PATTERN = re.compile(
    rf"(?P<outer_open>\()? *(?P<sign>[-+])? *(?P<prefix>{_CURRENCY}|%)? *(?P<inner_sign>[-+])? *(?P<inner_open>\()? *"
    rf"#(?:[.,]-*|/[-=])? *(?P<inner_close>\))? *(?:(?P<magnitude>{'|'.join(CURRENCY_MAGNITUDES)})\b)? *"
    rf"(?P<unit>{_CURRENCY}|{_UNIT})? *(?P<outer_close>\))? *(?P<trailing_sign>-)?"
)
_NUMBER_PARTS_PATTERN = re.compile(  # prefix, digits with separators, exponent, suffix
    r"(\D{0,12}?)((?:(?<![^\W\d])[.,])?\d(?:[\d.,' ]{0,60}\d)?)([eE][-+]?\d{1,4}|[dD][-+]\d{2,3})?(.{0,30})"
)
_GROUPED_PATTERN = re.compile(r"(?!0)(?:\d{1,3}([.,' ])\d{3}(?:\1\d{3})*|\d\d?(?:,\d\d)+(,)\d{3})(?:([.,])(\d+))?")
_UNGROUPED_PATTERN = re.compile(r"(\d*)(?:([.,])(\d+))?")
_ACCOUNTING_ZERO_PATTERN = re.compile(rf"({_CURRENCY}) *-\?*|- *({_CURRENCY})")
_FEET_PATTERN = re.compile(r"(\d+) ?(?:'|ft\.?|feet|foot),? ?((?:1[01]|0?\d)(?:\.\d+)?)? ?(?:\"|''|in\.?|inch(?:es)?)?")
_DURATION_PATTERN = re.compile(
    r"(?:(\d+) ?h(?:(?:ou)?rs?)?,? ?)?(?:(\d+) ?m(?:in(?:ute)?s?)?,? ?)?(?:(\d+(?:\.\d+)?) ?s(?:ec(?:ond)?s?)?)?"
)
_SPREADSHEET_ESCAPE_PATTERN = re.compile(r'="(.*)"|\'([^\']*)')  # ="5" and '5 make a spreadsheet keep 5 as text
_ANY_UNIT_PATTERN = re.compile(
    r"(?P<sign>[-(]?)(?P<prefix>[^\W\d_]{1,4}(?:\.? |\.)?)?(?P<number>-?\d(?:[\d.,' ]*\d)?)"
    r"(?P<suffix> ?(?!(?i:st|nd|rd|th)\b|/0|.*\.\w{3}$)(?:[^\W\d_]|[\"'+/°%])[^()]{0,30})?(?P<close>\)?)"
)
_TO_ASCII = str.maketrans("−–—‐－＋．，％＄￥￡（）’′″”\xa0\u202f\u2009", "-----+.,%$¥£()''\"\"   ")


class ParsedNumber(NamedTuple):
    """The number in a cell. Text such as 1,234 has two possible values."""

    value: float  # if `ambiguous_separator` is the decimal separator
    grouped_value: float  # if it is the thousands separator
    unit: str = ""
    decimal_separator: str = ""  # if the text determines it
    ambiguous_separator: str = ""

    def resolve_value(self, decimal_separator: str) -> float:
        """Return the value in a column that uses `decimal_separator`."""
        return self.value if self.ambiguous_separator == decimal_separator else self.grouped_value


def is_missing_marker(text: str) -> bool:
    """Return whether `text` is empty or a standard missing-value marker, such as NA."""
    return text.lower() in STANDARD_MISSING_MARKERS


def may_be_missing_marker(text: str) -> bool:
    """Return whether `text` can only mean a missing value in a column of numbers or dates."""
    return is_missing_marker(text) or bool(NONSTANDARD_MISSING_PATTERN.fullmatch(text))


def is_date(text: str, number: ParsedNumber | None) -> bool:
    """Return whether `text`, which parses as `number`, is a date. "5 May" is one, although May could be a unit."""
    return (not number or bool(number.unit)) and is_date_text(text)


def are_years(values: Iterable[float]) -> bool:
    return all(1500 <= value <= 2200 and value % 1 == 0 for value in values)


def parse_number(text: str) -> ParsedNumber | None:
    """Parse a number with its sign, separators, currency and unit. Return None if `text` is not a number."""
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    if text.startswith(("=", "'")) and (escaped := _SPREADSHEET_ESCAPE_PATTERN.fullmatch(text)):
        text = escaped[1] or escaped[2] or ""
    parts = _NUMBER_PARTS_PATTERN.fullmatch(text)
    if not parts:
        zero = _ACCOUNTING_ZERO_PATTERN.fullmatch(text)
        return ParsedNumber(0, 0, zero[1] or zero[2]) if zero else None

    prefix, digits, exponent, suffix = parts.groups("")
    exponent = exponent and f"e{exponent[1:]}"  # Fortran writes D
    affixes = _parse_affixes(prefix, suffix)
    if match := _GROUPED_PATTERN.fullmatch(digits):
        thousands_separator = match[1] or match[2]
        decimal_separator, fraction = match[3] or "", match[4] or ""
        integer = digits.removesuffix(decimal_separator + fraction).replace(thousands_separator, "")
    elif match := _UNGROUPED_PATTERN.fullmatch(digits):
        thousands_separator = ""
        integer, decimal_separator, fraction = match.groups("")
    if not (affixes and match) or (decimal_separator and decimal_separator == thousands_separator):
        return _parse_compound_quantity(text)

    factor, unit = affixes
    value = factor * float(f"{integer}.{fraction}{exponent}")
    has_one_separator = len(integer) + 1 == len(digits)
    if thousands_separator in OTHER_SEPARATOR and has_one_separator:
        decimal_value = factor * float(digits.replace(",", ".") + exponent)
        if exponent:
            return ParsedNumber(decimal_value, decimal_value, unit, thousands_separator)
        return ParsedNumber(decimal_value, value, unit, ambiguous_separator=thousands_separator)
    return ParsedNumber(value, value, unit, decimal_separator or OTHER_SEPARATOR.get(thousands_separator, ""))


@lru_cache(maxsize=256)
def _parse_affixes(prefix: str, suffix: str) -> tuple[float, str] | None:
    """Return the factor and the unit that the text around a number's digits specifies, or None if it is invalid."""
    match = _AFFIXES_PATTERN.fullmatch(f"{prefix}#{suffix}")
    if not match:
        return None
    groups = match.groupdict("")
    opening = groups["outer_open"] + groups["inner_open"]
    closing = groups["inner_close"] + groups["outer_close"]
    signs = opening + groups["sign"] + groups["inner_sign"] + groups["trailing_sign"]
    if len(opening) != len(closing) or len(signs) > 1:
        return None

    factor = -1.0 if signs in ("(", "-") else 1.0
    currency, magnitude, unit = groups["prefix"], groups["magnitude"], groups["unit"]
    if magnitude and (currency or is_currency(unit)):
        factor *= CURRENCY_MAGNITUDES[magnitude]
    elif magnitude:
        unit = suffix.strip("() -")
    unit = f"{currency.replace(' ', '')} {unit}".strip()
    return factor / {"%": 100, "‰": 1000}.get(unit, 1), unit


def _parse_compound_quantity(text: str) -> ParsedNumber | None:
    """Parse feet with inches, or hours with minutes and seconds."""
    if match := _FEET_PATTERN.fullmatch(text):
        feet = int(match[1]) + float(match[2] or 0) / 12
        return ParsedNumber(feet, feet, "ft")
    if (match := _DURATION_PATTERN.fullmatch(text)) and any(match.groups()):
        hours, minutes, seconds = map(float, match.groups("0"))
        total_minutes = 60 * hours + minutes + seconds / 60
        return ParsedNumber(total_minutes, total_minutes, "min")
    return None


def parse_number_with_any_unit(text: str) -> ParsedNumber | None:
    """Parse a number with an arbitrary prefix or suffix as its unit, such as R47.50 or 47 sq. ft.

    Only the other cells of the column can confirm that the affix is a unit.
    """
    match = _ANY_UNIT_PATTERN.fullmatch(text.translate(_TO_ASCII))
    if not match or bool(match["prefix"]) == bool(match["suffix"]):
        return None
    number = parse_number(match.expand(r"\g<sign>\g<number>\g<close>"))
    return number and number._replace(unit=(match["prefix"] or match["suffix"]).strip())


def find_common_unit(texts: Sequence[str]) -> str | None:
    """Return the unit that `parse_number_with_any_unit` finds in most `texts`.

    A prefix on integers, as in "Grade 5", is a label and not a unit, unless it is a currency code.
    """
    parsed = [(text, number) for text in texts if (number := parse_number_with_any_unit(text))]
    unit_counts = Counter(number.unit for _, number in parsed)
    unit = max(unit_counts, key=unit_counts.__getitem__, default="")
    matching = [(text, number) for text, number in parsed if is_same_unit(number.unit, unit)]
    is_version_prefix = unit.lower() in ("v", "v.")
    if len(matching) < max(0.8 * len(texts), 3) or is_version_prefix:
        return None
    separator_count = sum(bool(number.decimal_separator or number.ambiguous_separator) for _, number in matching)
    is_amount = is_currency_code(unit) and min(number.value for _, number in matching) > 1
    is_suffix = not matching[0][0].startswith(unit)
    return unit if 2 * separator_count > len(matching) or is_amount or is_suffix else None
