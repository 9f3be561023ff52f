"""Detects the rows of a table that are not data: totals, statistics and repeated headers."""

import re
from collections.abc import Callable

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.terminal import format_list
from leafsolve.data.tables.cell_parsing import parse_number
from leafsolve.data.tables.table import ColumnData, Table

_TOTAL_WORDS = (
    r"(?:sub-?)?tot(?:al[set]?|aal|aux)|sum|summe|somme|suma|gesamt\w*|insgesamt|overall"
    r"|итого|всего|合计|合計|总计|總計|합계"
)
STATISTICS: dict[str, Callable[[Array], float]] = {  # by the pattern of their labels
    "average|avg|mean": np.mean,
    "median": np.median,
    r"sd|st(?:andard|d)?\W*(?:dev\w*)?": lambda values: float(np.std(values, ddof=1)),
    "min(?:imum)?": np.min,
    "max(?:imum)?": np.max,
    "count": len,
}
TOTAL_LABEL_PATTERN = re.compile(rf"[\W_]*(?:(?:.{{1,40}} )?(?:{_TOTAL_WORDS})|all)[\W_]*", re.IGNORECASE)
STATISTIC_LABEL_PATTERN = re.compile(
    rf"[\W_]*(?:{'|'.join(f'({pattern})' for pattern in STATISTICS)})[\W_]*", re.IGNORECASE
)
# Also matches names, such as "Total Wine".
WEAK_LABEL_PATTERN = re.compile(rf"\W*(?:.{{1,40}} )?(?:{_TOTAL_WORDS}|average|mean|all)\b.{{0,30}}", re.IGNORECASE)
MAX_LABEL_COLUMNS = 3
MAX_NUMERIC_COLUMNS = 12
RELATIVE_TOLERANCE = 2e-3
# A sum of fewer terms can match by chance: in several columns at once, and in a single column.
MIN_TERMS_FOR_SEVERAL_COLUMNS = 4
MIN_TERMS_FOR_ONE_COLUMN = 10
MAX_REJECTED_CANDIDATES = 200  # after that many, rows with an empty label are no longer tested as subtotals


def is_summary_label(text: str) -> bool:
    return bool(TOTAL_LABEL_PATTERN.fullmatch(text) or STATISTIC_LABEL_PATTERN.fullmatch(text))


def drop_summary_rows(table: Table, has_totals: bool = True) -> Table:
    """Return `table` without repeated headers, and if `has_totals` without totals and statistics. It warns of them."""
    header_rows = _find_repeated_headers(table)
    rows = sorted({*header_rows, *(_SummaryDetector(table).find_rows() if has_totals else ())})
    if not rows or len(rows) == table.row_count:
        return table
    reason = "a repeated header" if header_rows else "a total"
    table.warnings.append(f"skipped row {format_list([str(row + 1) for row in rows])} as {reason}")
    return table.drop_rows(rows)


def _find_repeated_headers(table: Table) -> list[int]:
    named_columns = [(name, cells) for name, cells in zip(table.header, table.columns, strict=True) if name]
    equals_header = np.full(table.row_count, len(named_columns) > 1)
    for name, cells in named_columns:
        if equals_header.any():
            equals_header &= cells.map_texts((text == name for text in cells.texts), False)
    return np.flatnonzero(equals_header).tolist()


def _has_numbers(cells: ColumnData) -> bool:
    return not cells.raw_texts or not np.isnan(cells.numbers).all() or any(map(parse_number, cells.texts[:9]))


def _read_values(cells: ColumnData) -> Array:
    """Return the value of each cell, or NaN. The column's format has not been inferred yet."""
    has_decimal_comma = any(number and number.decimal_separator == "," for number in cells.parsed_numbers)
    separator = cells.decimal_separator or ("," if has_decimal_comma else ".")
    return cells.to_numbers(number.resolve_value(separator) if number else np.nan for number in cells.parsed_numbers)


def _matches_after_rounding(exact_value: float, cell_value: float) -> bool:
    tolerance = RELATIVE_TOLERANCE * abs(exact_value)
    return any(abs(round(exact_value, digits) - cell_value) <= tolerance for digits in range(5))


class _SummaryDetector:
    """Finds totals and statistics by their labels and values.

    A label alone is not enough, since Total can be a company. A weaker label requires stronger numeric evidence.
    """

    def __init__(self, table: Table) -> None:
        self.labels: dict[int, str] = {}  # by row
        self.unique_label_rows: set[int] = set()  # rows whose label occurs once in its column
        self.misplaced_label_rows: set[int] = set()  # rows whose label is in a numeric column
        self.has_empty_label = np.zeros(table.row_count, bool)  # rows that are empty in a text column
        for cells in table.columns[:MAX_LABEL_COLUMNS]:
            self._collect_labels(cells)

        numeric_columns = list(filter(_has_numbers, table.columns[: 4 * MAX_NUMERIC_COLUMNS]))[:MAX_NUMERIC_COLUMNS]
        self.values = np.array(list(map(_read_values, numeric_columns))).reshape(-1, table.row_count)  # (column, row)
        self.is_term = np.ones(table.row_count, bool)
        self.is_term[list(self.labels)] = False
        self.cumulative_sums = np.cumsum(np.where(self.is_term & np.isfinite(self.values), self.values, 0), axis=1)
        term_rows = np.flatnonzero(self.is_term & ~np.isnan(self.values).all(axis=0))
        self.last_term_row = int(term_rows[-1]) if len(term_rows) else table.row_count - 1

    def _collect_labels(self, cells: ColumnData) -> None:
        is_label = [
            not text[:1].isdecimal() and bool(WEAK_LABEL_PATTERN.fullmatch(text) or is_summary_label(text))
            for text in cells.texts
        ]
        rows = np.flatnonzero(cells.map_texts(is_label, False)).tolist()
        self.labels |= {row: cells.texts[cells.codes[row]] for row in rows}
        self.unique_label_rows |= {row for row in rows if cells.counts[cells.codes[row]] == 1}
        if not _has_numbers(cells):
            self.has_empty_label |= cells.map_texts((not text for text in cells.texts), True)
        elif rows and (~np.isnan(_read_values(cells))).mean() > 0.6:
            self.misplaced_label_rows.update(rows)

    def find_rows(self) -> list[int]:
        """Return the indices of the summary rows."""
        summary_rows: list[int] = []
        subtotal_sums = np.zeros(len(self.values))  # of unlabelled subtotals, which `cumulative_sums` includes
        rejected_count = 0
        candidates = {*self.labels, *np.flatnonzero(self.has_empty_label).tolist(), self.last_term_row} - {0}
        for row in sorted(candidates):
            if rejected_count > MAX_REJECTED_CANDIDATES and row not in self.labels and row != self.last_term_row:
                continue
            if self._is_summary(row, summary_rows[-1] if summary_rows else None, subtotal_sums):
                subtotal_sums += np.nan_to_num(self.values[:, row]) * self.is_term[row]
                self.is_term[row] = False
                summary_rows.append(row)
            else:
                rejected_count += 1

        sums_below_first_row = self.cumulative_sums[:, -1] - self.cumulative_sums[:, 0] - subtotal_sums
        if self._matches_sums(0, sums_below_first_row, slice(1, None)):
            summary_rows.append(0)
        if 2 * len(self.labels.keys() & summary_rows) > len(self.labels):
            return summary_rows
        # Most labelled rows are data, so a label that repeats is a category.
        return [row for row in summary_rows if row in self.unique_label_rows or row not in self.labels]

    def _is_summary(self, row: int, previous_summary_row: int | None, subtotal_sums: Array) -> bool:
        """Return whether `row` is a grand total, a subtotal since `previous_summary_row`, or a trailing statistic."""
        sums_above = self.cumulative_sums[:, row - 1]
        if self._matches_sums(row, sums_above - subtotal_sums, slice(0, row)):
            return True
        if previous_summary_row is not None:
            section_sums = sums_above - self.cumulative_sums[:, previous_summary_row]
            if self._matches_sums(row, section_sums, slice(previous_summary_row + 1, row)):
                return True
        return row > self.last_term_row and self._is_trailing_summary(row, previous_summary_row == row - 1)

    def _get_terms(self, rows: slice) -> Array:
        return self.values[:, rows][:, self.is_term[rows]]

    def _matches_sums(self, row: int, sums: Array, term_rows: slice) -> bool:
        """Return whether `row` equals `sums`, the column sums of `term_rows`, in enough columns to exclude chance."""
        values = self.values[:, row]
        matches = (np.abs(values - sums) <= RELATIVE_TOLERANCE * np.abs(sums)) & (sums != 0)
        match_count = matches.sum()
        if not match_count:
            return False
        terms = np.abs(np.nan_to_num(self._get_terms(term_rows)[matches]))
        term_counts = np.count_nonzero(terms, axis=1)
        nonzero_count = np.count_nonzero(np.nan_to_num(values))
        all_match = match_count == nonzero_count
        enough_match = match_count > nonzero_count / 3

        label = self.labels.get(row, "")
        if TOTAL_LABEL_PATTERN.fullmatch(label):
            is_first_or_last = row == 0 or row >= self.last_term_row
            return bool(all_match or (term_counts.max() > 1 and (is_first_or_last or enough_match)))

        # Count the distinct matching values that exceed each of their terms.
        exceeds_terms = np.abs(values[matches]) > terms.max(axis=1, initial=0)
        weak_count = len(set(values[matches][exceeds_terms & (term_counts >= MIN_TERMS_FOR_SEVERAL_COLUMNS)]))
        strong_count = len(set(values[matches][exceeds_terms & (term_counts >= MIN_TERMS_FOR_ONE_COLUMN)]))
        if label:
            return bool((weak_count and enough_match) or (all_match and nonzero_count > 1 and term_counts.min() > 1))
        if weak_count > 2 or strong_count > 1:
            return True
        has_empty_label = self.has_empty_label[row]
        is_exact = np.allclose(values[matches], sums[matches], rtol=1e-9, atol=0)
        is_unlabelled_total = all_match and (
            (weak_count > 1 and has_empty_label)
            or (weak_count and match_count > 2)
            or (strong_count and (has_empty_label or is_exact))
        )
        evidence_count = len(self.values) + bool(self.has_empty_label.any()) + weak_count
        return bool(is_unlabelled_total and evidence_count > 2)

    def _is_trailing_summary(self, row: int, follows_summary: bool) -> bool:
        """Return whether a labelled row below all data is a statistic, or a total that is stale or has no values."""
        if row not in self.unique_label_rows or row < 2:
            return False
        label = self.labels[row]
        if row in self.misplaced_label_rows or (follows_summary and is_summary_label(label)):
            return True
        values = self.values[:, row]
        comparisons = [
            (value, terms)
            for value, column in zip(values, self._get_terms(slice(0, row)), strict=True)
            if not np.isnan(value) and len(terms := column[np.isfinite(column)]) > 2
        ]
        if TOTAL_LABEL_PATTERN.fullmatch(label):
            approximate_count = sum(_is_approximate_sum(value, terms) for value, terms in comparisons)
            has_no_values = len(values) and np.isnan(values).all()
            if has_no_values or 2 * approximate_count >= max(len(comparisons), 1):
                return True

        label_match = STATISTIC_LABEL_PATTERN.fullmatch(label)
        statistic: Callable[[Array], float] = np.mean
        if label_match and label_match.lastindex:
            statistic = list(STATISTICS.values())[label_match.lastindex - 1]
        min_term_count = 3 if label_match and statistic is np.mean else MIN_TERMS_FOR_ONE_COLUMN
        match_count = sum(
            len(terms) >= min_term_count and _matches_after_rounding(float(statistic(terms)), value)
            for value, terms in comparisons
        )
        if label_match and match_count:
            return 2 * match_count >= len(comparisons)
        return 2 * match_count > len(comparisons)


def _is_approximate_sum(value: float, terms: Array) -> bool:
    if len(terms) < MIN_TERMS_FOR_SEVERAL_COLUMNS:
        return False
    return bool(abs(value / (terms.sum() or np.inf) - 1) < 0.25 and value > terms.max())
