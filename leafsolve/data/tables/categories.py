"""The values of a categorical column: spelling variants, missing-value markers and category lookup."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from leafsolve.data.tables.cell_parsing import is_missing_marker, parse_number
from leafsolve.data.tables.table import ColumnData

INTEGER_PATTERN = re.compile(r"(-?(?:0|[1-9]\d*))(?:[.,]00?)?")
BOOLEAN_WORDS = {"true", "false", "yes", "no", "y", "n", "t", "f"}
AMBIGUOUS_MARKERS = ("na", "nan", "null", "-", "?")  # missing-value markers that can also be category names
REGION_PATTERN = re.compile(r"(?i)europ|asia|africa|america|oceania|pacific|\b(?:eu|emea|apac|latam)\b")
CASE_SENSITIVE_CODE_PATTERN = re.compile(r"(?i)[bc]?(?:([a-z])\1+)+[-+\d]?")  # the rating Aaa, the genotype Bb
MAX_MISSING_FRACTION = 0.15  # a more frequent marker may be a category


def count_values(cells: ColumnData) -> Counter[str]:
    """Count the occurrences of each nonempty value, with numbers converted to text."""
    counts: Counter[str] = Counter()
    for text, count in zip(cells.as_text.texts, cells.as_text.counts, strict=True):
        counts[text] += count
    del counts[""]
    return counts


def may_be_category(marker: str, counts: Counter[str], is_typed: bool) -> bool:
    """Return whether a missing-value marker resembles the other values: - beside +, NA beside EU, or X beside 1.

    A source that `is_typed` has a null value, so it needs no marker.
    """
    if marker in ("nan", "NaN", "<NA>"):  # a data frame's null values, converted to text
        return False
    values = [text for text in counts if not is_missing_marker(text)]
    is_north_america = marker == "NA" and any(map(REGION_PATTERN.search, values))
    if is_typed or marker.lower() in ("x", "none", "nil") or is_north_america:
        return True
    if marker.lower() not in AMBIGUOUS_MARKERS:
        return False
    if len(values) < 2 or marker in ("Na", "Nan"):
        return True
    if all(text.lower() in BOOLEAN_WORDS or parse_number(text) for text in values):
        return False

    def resembles_marker(text: str) -> bool:
        if marker.isalpha():
            return len(text) <= len(marker) + 3 and text.isalpha() and text.isupper() == marker.isupper()
        return len(text) <= 2 and not text.isalnum()

    is_frequent = counts[marker] > MAX_MISSING_FRACTION * counts.total()
    return is_frequent or 2 * sum(map(resembles_marker, values)) >= len(values)


def _group_spellings(texts: Collection[str]) -> list[list[str]]:
    """Group `texts` by value if all are integers (1 and 1.0), and otherwise by their case-folded form."""
    are_integers = all(map(INTEGER_PATTERN.fullmatch, texts))
    groups = defaultdict(list)
    for text in texts:
        groups[INTEGER_PATTERN.sub(r"\1", text) if are_integers else text.casefold()].append(text)
    return list(groups.values())


def find_ambiguous_spellings(texts: Collection[str]) -> list[str]:
    """Return two texts that differ only in case but may be distinct values (a and A, mW and MW), or an empty list."""
    has_words = any(re.search(r"[^\W\d]{3}", text) for text in texts)
    for group in _group_spellings(texts):
        if len(group) < 2:
            continue
        example = group[0]
        has_regular_case = all(text in (text.lower(), text.upper(), text.title(), text.capitalize()) for text in group)
        is_word = len(example) > 4 or (has_words and len(example) > 1 and has_regular_case)
        if CASE_SENSITIVE_CODE_PATTERN.fullmatch(example) or not (is_word or INTEGER_PATTERN.fullmatch(example)):
            return sorted(group)[:2]
    return []


def list_categories(counts: Counter[str], exact: bool) -> list[str]:
    """Return the categories, each in its most frequent spelling: numbers first by value, then text alphabetically."""
    groups = [[text] for text in counts] if exact else _group_spellings(counts)

    def get_sort_key(text: str) -> tuple[bool, float, str, str]:
        number = parse_number(text)
        if number and not number.unit:
            return False, number.resolve_value("."), text.lower(), text
        return True, 0, text.lower(), text

    return sorted((min(group, key=lambda text: (-counts[text], text)) for group in groups), key=get_sort_key)


def _get_lookup_key(text: str) -> str | float:
    """Return a key that ignores case and number format, and equates true and false with 1 and 0."""
    if re.fullmatch(r"[-+]?\d{1,15}(\.\d*|,00?)?", text):
        return float(text.replace(",", "."))
    return {"true": 1.0, "false": 0.0}.get(text.casefold(), text.casefold())


def find_category_indices(categories: Sequence[str], texts: Iterable[str], exact: bool | None) -> list[int]:
    """Return the index of each text in `categories`, or -1. Without an exact match, a unique lookup key is used."""
    exact_indices = {category: index for index, category in enumerate(categories)}
    keys = list(map(_get_lookup_key, categories))
    key_counts = Counter(keys)
    key_indices = {
        key: index for index, key in enumerate(keys) if key_counts[key] == 1 and not (exact and isinstance(key, str))
    }
    return [
        exact_indices[text] if text in exact_indices else key_indices.get(_get_lookup_key(text), -1) for text in texts
    ]
