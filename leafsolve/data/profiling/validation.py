"""Chooses how `init` splits a table: by a repeated identifier, by date, or at random."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.column_formats import get_declared_formats, get_input_names
from leafsolve.data.options import DataOptions
from leafsolve.data.splits.clusters import SINGLE, cluster_equal_keys, measure_clusters
from leafsolve.data.splits.hashing import MISSING_WORD, hash_rows
from leafsolve.data.splits.keys import encode_column, read_row_times
from leafsolve.data.splits.splitter import MIN_DISTINCT_INPUTS
from leafsolve.data.tables.cell_parsing import are_years
from leafsolve.data.tables.dates.parts import is_time_of_day
from leafsolve.data.tables.dates.reading import has_times
from leafsolve.data.tables.options import ColumnFormat, normalize_column_name
from leafsolve.data.tables.table import Table

# The patterns match the lower-case words of a column name, joined by spaces.
_ID_WORD = r"(?:id|ids|uuid|guid|identifier)"
_NUMBER_WORD = r"(?:no|nr|num|number|code|key|name)"
_INDIVIDUAL = (
    r"(?:subject|subj|patient|pat|person|participant|individual|respondent|user|customer|client|member|student|pupil"
    r"|child|employee|worker|household|family|speaker|player|driver|animal|mouse|rat|chick|cow|pig|firm)"
)
INDIVIDUAL_PATTERN = re.compile(
    rf"{_ID_WORD}|[psu]id|nr|id ?{_NUMBER_WORD}|{_INDIVIDUAL}|"
    rf"(?:\w+ )?{_INDIVIDUAL} ?(?:{_ID_WORD}|{_NUMBER_WORD})|{_ID_WORD} ?{_INDIVIDUAL}"
)
IDENTIFIER_PATTERN = re.compile(rf".+ {_ID_WORD}|{_ID_WORD} .+|(?:.+ )?serial(?: {_NUMBER_WORD})?")
CATEGORY_PATTERN = re.compile(
    r"\b(?:category|type|class|kind|status|region|state|country|city|zip|brand|colou?r|genre|department|language"
    r"|channel|source|level|month|week|day|hour|year)\b"
)
TIME_PATTERN = re.compile(r"(?:.+ )?(?:date|datetime|time|timestamp|year|yr|month|quarter|period)(?: .+)?|ts|ds")
OCCASION_PATTERN = re.compile(rf"{TIME_PATTERN.pattern}|wave|visit|week|day|days")
BIRTH_PATTERN = re.compile(r"birth|born|\bdob\b|built|founded")

MIN_INDIVIDUAL_COUNT = 5
MIN_GROUP_COUNT = 20  # of any other identifier; with fewer values it is a category
MIN_REPEATED_FRACTION = 0.1  # of the rows
MIN_REPEATS = 5  # rows per distinct input, above which repeats are no accident
MIN_DISTINCT_TIMES = 10
MIN_DISTINCT_YEARS = 20
MIN_ORDERED_FRACTION = 0.9  # of the steps between consecutive rows that change the time
LATEST_FRACTION = 0.1


class SplitChoice(NamedTuple):
    """Keys of the `data` section, and the reason for the first of them."""

    keys: dict[str, Any]
    reason: str


def choose_split(
    table: Table, formats: Mapping[str, ColumnFormat], options: DataOptions, class_name: str | None
) -> SplitChoice | None:
    """Return the keys that keep related rows on one side of the split, or None if the rows look independent.

    Args:
        table: The training table.
        formats: The inferred formats of the columns other than the targets.
        options: The `data` section as far as the user has set it. A column that it declares as an input is no group.
        class_name: The target column, if it holds classes.
    """
    declared_keys = {
        key for key, declared in get_declared_formats(options).items() if declared.type not in (None, "identifier")
    }
    candidates = [
        name
        for name, column_format in formats.items()
        if column_format.type in ("number", "category", "identifier")
        and normalize_column_name(name) not in declared_keys
        and _has_other_inputs(name, formats)
    ]

    def choose_group(pattern: re.Pattern[str], min_count: int) -> SplitChoice | None:
        names = (name for name in candidates if pattern.fullmatch(_get_words(name)))
        names = (name for name in names if not CATEGORY_PATTERN.search(_get_words(name)))
        return next(filter(None, (_choose_group(table, name, min_count) for name in names)), None)

    return (
        choose_group(INDIVIDUAL_PATTERN, MIN_INDIVIDUAL_COUNT)
        or _choose_panel(table, candidates, formats)
        or choose_latest(table, formats, options, class_name)
        or choose_group(IDENTIFIER_PATTERN, MIN_GROUP_COUNT)
        or _choose_split_duplicates(table, formats, options)
    )


def _get_words(name: str) -> str:
    """Return the words of `name` in lower case: "patient id" for PatientID or patient_id."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _has_other_inputs(name: str, formats: Mapping[str, ColumnFormat]) -> bool:
    """Return whether there is more to learn from than identifiers, unlike in ratings of items by users."""
    return any(
        other != name
        and column_format.type in ("number", "category", "text")
        and not IDENTIFIER_PATTERN.fullmatch(_get_words(other))
        for other, column_format in formats.items()
    )


def _choose_group(table: Table, name: str, min_count: int) -> SplitChoice | None:
    """Choose the column `name` if it has at least `min_count` values, and they repeat as identifiers do."""
    numbers = table[name].numbers
    words = encode_column(table[name])
    clusters = cluster_equal_keys(words, MISSING_WORD)
    group_count, largest_size = measure_clusters(clusters[words != MISSING_WORD])
    is_repeated = np.mean(clusters != SINGLE) >= MIN_REPEATED_FRACTION
    if not is_repeated or group_count < min_count or largest_size > table.row_count / 4 or (numbers % 1 > 0).any():
        return None
    reason = f"'{name}' is an identifier that repeats, with {group_count:,} values in {table.row_count:,} rows"
    return SplitChoice({"group": name}, f"{reason}: validation holds out whole groups")


def _choose_split_duplicates(
    table: Table, formats: Mapping[str, ColumnFormat], options: DataOptions
) -> SplitChoice | None:
    """Choose to split by row if holding out an input would leave a category untrained, and new data will repeat it."""
    names = [name for name in get_input_names(table, options) if formats[name].type not in ("identifier", "empty")]
    if options.split_duplicates is not None or not names:
        return None
    distinct_count = measure_clusters(cluster_equal_keys(hash_rows(table, names)))[0]
    is_one_category = [formats[name].type for name in names] == ["category"] and not options.text
    if (
        distinct_count >= MIN_DISTINCT_INPUTS and not is_one_category
    ) or table.row_count < MIN_REPEATS * distinct_count:
        return None
    reason = f"{table.row_count:,} rows have only {distinct_count:,} distinct inputs, which new data will repeat"
    return SplitChoice({"split_duplicates": True}, f"{reason}: training needs them all")


def _choose_panel(table: Table, candidates: list[str], formats: Mapping[str, ColumnFormat]) -> SplitChoice | None:
    """Choose a column of any name whose values each have consecutive rows, one for each of the same occasions."""
    occasion_names = [
        name for name in formats if formats[name].type == "date" or OCCASION_PATTERN.fullmatch(_get_words(name))
    ]
    for name in (name for name in candidates if occasion_names and name not in occasion_names):
        words = encode_column(table[name])
        run_count = 1 + np.count_nonzero(words[1:] != words[:-1])
        if not MIN_GROUP_COUNT <= run_count <= table.row_count / 2 or len(np.unique(words)) != run_count:
            continue
        for occasion_name in occasion_names:
            occasion_count = len(np.unique(encode_column(table[occasion_name])))
            is_dense = 2 * table.row_count >= run_count * occasion_count
            if is_dense and len(np.unique(hash_rows(table, [name, occasion_name]))) == table.row_count:
                return _choose_group(table, name, MIN_GROUP_COUNT)
    return None


def choose_latest(
    table: Table, formats: Mapping[str, ColumnFormat], options: DataOptions, class_name: str | None
) -> SplitChoice | None:
    """Choose the first column of dates or years that orders the rows. The arguments are those of `choose_split`."""
    for name in sorted(formats, key=lambda name: formats[name].type != "date"):
        words = _get_words(name)
        if BIRTH_PATTERN.search(words) or not (formats[name].type == "date" or TIME_PATTERN.fullmatch(words)):
            continue
        with suppress(InputError):  # the column holds no times
            names, min_count = _get_time_columns(table, name, formats, options)
            times = read_row_times(table, names, options) if names else np.zeros(0)
            if _is_ordered(times[~np.isnan(times)], min_count) and not _separates_classes(table, times, class_name):
                reason = f"the rows are in the order of '{', '.join(names)}': validation holds out the latest"
                return SplitChoice({"split": "latest", "time": names if len(names) > 1 else name}, reason)
    return None


def _get_time_columns(
    table: Table, name: str, formats: Mapping[str, ColumnFormat], options: DataOptions
) -> tuple[list[str], int]:
    """Return the columns of the date that starts with `name`, if any, and the distinct values that it must have."""
    if formats[name].type == "date" or has_times(table, name):
        return [] if is_time_of_day(table, name) else [name], MIN_DISTINCT_TIMES
    years = read_row_times(table, [name], options)
    if np.isnan(years).all() or not are_years(np.floor([np.nanmin(years), np.nanmax(years)]).tolist()):
        return [], 0
    names = [name]
    for part in ("month", "day"):
        if not (table.has_column(part) and formats.get(table.names[table.get_column_index(part)])):
            break
        names.append(table.names[table.get_column_index(part)])
    return names, MIN_DISTINCT_YEARS


def _is_ordered(times: Array, min_count: int) -> bool:
    """Return whether `times` mostly rise or mostly fall, over at least `min_count` distinct values."""
    steps = np.sign(np.diff(times))
    steps = steps[steps != 0]
    if not len(steps) or len(np.unique(times)) < min_count:
        return False
    return bool(max(np.mean(steps > 0), np.mean(steps < 0)) >= MIN_ORDERED_FRACTION)


def _separates_classes(table: Table, times: Array, class_name: str | None) -> bool:
    """Return whether the latest rows have only one class, as in a file that is sorted by class."""
    if not class_name:
        return False
    classes = encode_column(table[class_name])
    is_labelled = classes != MISSING_WORD
    classes, times = classes[is_labelled], times[is_labelled]
    return len(np.unique(classes[times >= np.nanquantile(times, 1 - LATEST_FRACTION)])) < 2
