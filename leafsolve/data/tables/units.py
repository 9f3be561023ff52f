"""The currencies and units of numeric cells, and the unit families that one column may mix."""

import re
from collections.abc import Collection

_CURRENCY_CODES = (
    "AED ARS AUD BDT BGN BHD BRL CAD CHF CLP CNY COP CZK DKK DZD EGP ETB EUR GBP GHS HKD HRK HUF IDR ILS INR IQD IRR "
    "ISK JOD JPY KES KRW KWD KZT LKR MAD MXN MYR NGN NOK NPR NZD OMR PEN PHP PKR PLN QAR RMB RON RSD RUB SAR SEK SGD "
    "THB TND TRY TWD TZS UAH UGX USD UYU VND XAF XOF ZAR Rs Rp RM Ksh KSh Tk Fr SFr kr Kr zł Kč Ft lei Bs S/ TL руб грн"
).replace(" ", "|")
CURRENCY_PATTERN = re.compile(rf"(?:[A-Z]{{1,3}} ?)?[$¢£¤¥֏؋৳฿៛₠-⃀﷼円元]|(?:{_CURRENCY_CODES})\.?|R(?= )")
DECIMAL_POINT_CURRENCIES = ("$", "£", "¥", "₹", "US$", "USD")  # usually written with a decimal point
THREE_DECIMAL_CURRENCIES = ("BHD", "IQD", "JOD", "KWD", "OMR", "TND")

MAGNITUDE_FAMILY = "k, M, bn"  # the unit of a column in which K and M are magnitudes, not kelvins or moles


def _expand_spellings(factors: dict[str, float]) -> dict[str, float]:
    """Return `factors` with one entry for each of the space-separated spellings in a key."""
    return {unit: factor for spellings, factor in factors.items() for unit in spellings.split()}


# The conversion factor of each unit, by family. Spellings of more than two characters match in any case.
UNIT_FAMILIES: dict[str, dict[str, float]] = {
    MAGNITUDE_FAMILY: _expand_spellings(
        {"k K thousand": 1e3, "万": 1e4, "L lac lakh": 1e5, "M m mn MM mio million": 1e6, "Cr cr crore": 1e7}
        | {"亿 億": 1e8, "B b bn billion": 1e9, "T tn trillion": 1e12}
    ),
    "CR, DR": _expand_spellings({"CR Cr cr": 1, "DR Dr dr": -1}),
    "CR": {"CR": -1},  # credits among unmarked debits
    "N, S": _expand_spellings({"N °N": 1, "S °S": -1}),
    "E, W": _expand_spellings({"E °E": 1, "W °W": -1}),
    "h, min": _expand_spellings({"h hr hour": 60, "m min minute": 1, "s sec second": 1 / 60}),  # in minutes
}
# These have other meanings too, such as litres or metres, so they do not identify a family by themselves.
_AMBIGUOUS_UNITS = frozenset(["L", "m", "MM", "Cr", "cr", "B", "b", "T", "s"])


def is_currency(unit: str) -> bool:
    return bool(CURRENCY_PATTERN.fullmatch(unit)) or unit == "R"


def is_currency_code(text: str) -> bool:
    """Return whether `text` is a currency code or abbreviation, ignoring case."""
    return bool(re.fullmatch(rf"(?:{_CURRENCY_CODES})\.?", text, re.IGNORECASE))


def is_same_unit(first: str, second: str) -> bool:
    """Compare two units. Words may differ in case and plural; symbols such as mW and MW, or m and ms, may not."""
    if min(len(first), len(second)) < 2 or {first[0], second[0]} == {"m", "M"}:
        return first == second
    word_ending = r"s?\.?(?: |$)"
    return re.sub(word_ending, "", first.lower()) == re.sub(word_ending, "", second.lower())


def _split_currency(unit: str) -> tuple[str, str]:
    """Return the leading currency of `unit`, or "", and the remainder."""
    first_word, _, remainder = unit.partition(" ")
    return (first_word, remainder) if is_currency(first_word) else ("", unit)


def _normalize_unit(unit: str) -> str:
    unit = unit.rstrip(".").replace("° ", "°")
    return unit.lower().removesuffix("s") if len(unit) > 2 else unit


def find_unit_family(cell_units: Collection[str]) -> str | None:
    """Return the column unit, such as "$ k, M, bn", if `cell_units` mix the units of one family. "" means no unit."""
    parts = list(map(_split_currency, cell_units))
    currencies = {currency for currency, _ in parts if currency}
    spellings = {_normalize_unit(remainder) for _, remainder in parts}
    units = spellings - {""}
    if not units or len(currencies) > 1:
        return None
    for family, factors in UNIT_FAMILIES.items():
        ambiguous_units = _AMBIGUOUS_UNITS - {"Cr", "cr"} if family == "CR, DR" else _AMBIGUOUS_UNITS
        if not units <= factors.keys() or units <= ambiguous_units:
            continue
        if family in (MAGNITUDE_FAMILY, "CR"):
            matches = len(spellings) > 1 or len(min(units)) > 3  # a whole word, such as "million", suffices
        else:
            matches = len({factors[unit] for unit in units}) > 1
        if matches:
            return " ".join([*currencies, family])
    return None


def get_conversion_factor(column_unit: str, cell_unit: str) -> float | None:
    """Return the factor that converts a value from `cell_unit` to `column_unit`, or None if they are incompatible."""
    column_currency, family = _split_currency(column_unit)
    cell_currency, remainder = _split_currency(cell_unit)
    if family in UNIT_FAMILIES and (not cell_currency or is_same_unit(cell_currency, column_currency)):
        return UNIT_FAMILIES[family].get(_normalize_unit(remainder)) if remainder else 1
    return 1 if not cell_unit or is_same_unit(cell_unit, column_unit) else None
