"""The names of months and weekdays. They never depend on the machine's locale."""

import unicodedata
from functools import cache
from itertools import product

LOCALES = (
    *("de", "de_AT", "fr", "es", "es_PE", "pt", "it", "nl", "sv", "da", "nb", "fi"),
    *("pl", "cs", "hu", "ro", "el", "tr", "ru", "uk", "id"),
)
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
ENGLISH_MONTHS = {name[:length]: month for month, name in enumerate(_MONTHS.split(), 1) for length in (3, None)}
ENGLISH_MONTHS["sept"] = 9
ENGLISH_WEEKDAYS = {name[:length] for name in _WEEKDAYS.split() for length in (3, None)} | {"tues", "thur", "thurs"}
WINDOWS_MONTHS = {"mrz": 3}  # an abbreviation that CLDR lacks


def normalize_name(name: str) -> str:
    """Return `name` in lower case, without accents and punctuation."""
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKD", name.casefold()))).replace("ı", "i")


@cache
def load_month_names(locale: str) -> dict[str, int]:
    """Return the month of each normalized name in `locale`. Spreadsheets abbreviate to three or four letters."""
    from babel import Locale

    months = Locale.parse(locale).months
    pairs = {
        (normalize_name(name), month)
        for context, width in product(("format", "stand-alone"), ("wide", "abbreviated"))
        for month, name in months[context][width].items()
    }
    prefixes = {(name[:length], month) for name, month in pairs for length in (3, 4)}
    if any(ENGLISH_MONTHS.get(name, month) != month for name, month in prefixes):  # Finnish "mar" is November
        return dict(pairs)
    unique_prefixes = {name: month for name, month in prefixes if sum(name == other for other, _ in prefixes) == 1}
    return unique_prefixes | dict(pairs)


@cache
def _load_weekday_names(locale: str) -> set[str]:
    from babel import Locale

    days = Locale.parse(locale).days["format"]
    names = {normalize_name(name) for width in ("wide", "abbreviated", "short") for name in days[width].values()}
    return {name.removesuffix("feira") for name in names}  # Portuguese has a hyphen before it


def find_month(name: str) -> int | None:
    """Return the month, from 1 to 12, that the normalized `name` denotes in English or in one of `LOCALES`."""
    if month := (ENGLISH_MONTHS | WINDOWS_MONTHS).get(name):
        return month
    if len(name) < 3 or name in ENGLISH_WEEKDAYS:
        return None
    return next((names[name] for names in map(load_month_names, LOCALES) if name in names), None)


def is_weekday(name: str) -> bool:
    """Return whether the normalized `name` is a weekday."""
    return name in ENGLISH_WEEKDAYS or any(
        name in _load_weekday_names(locale) for locale in (*LOCALES, "ja", "zh", "ko")
    )
