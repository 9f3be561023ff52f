"""Reads delimited text files: with the csv module, or with DuckDB if they are large and regular."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list
from leafsolve.data.tables.bulk_parsing import detect_number_syntax, parse_column, parse_with_duckdb
from leafsolve.data.tables.cell_parsing import parse_number
from leafsolve.data.tables.grid import classify_cell
from leafsolve.data.tables.layout import HEAD_ROW_COUNT, HeaderOption, Layout, RowRange, detect_layout
from leafsolve.data.tables.options import (
    IDENTIFIER_NAME_PATTERN,
    ExpectedColumns,
    ParseOptions,
    format_set_argument,
    has_verbatim_text,
    normalize_column_name,
)
from leafsolve.data.tables.quoting import detect_quoting, has_balanced_quotes, has_necessary_quotes
from leafsolve.data.tables.table import ColumnData, Table, normalize_text

SEPARATORS = ("\t", ";", ",", "|")
WHITESPACE_SEPARATOR = " "  # matches any run of spaces and tabs
NO_SEPARATOR = "\x1f"  # does not occur in text, so each line is one cell
TAIL_CHARACTERS = 2**13  # at the end of the file, searched for a footer
SEPARATOR_SAMPLE_CHARACTERS = 2**19
MIN_DUCKDB_CHARACTERS = 2**21
MAX_DUCKDB_COLUMNS = 1000
WORD_PATTERN = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')  # quoted or unquoted
QUOTING_HINT = f"If quotes are text, pass {format_set_argument('quoting', value='false')}"
csv.field_size_limit(2**31 - 1)


class Record(NamedTuple):
    cells: list[str]  # empty for a blank line
    start: int  # character offsets in the text
    stop: int


def read_delimited(source: str, text: str, options: ParseOptions, expected: ExpectedColumns) -> Table:
    if options.last_line:
        line_end = next(islice(re.finditer("\n", text), options.last_line - 1, None), None)
        text = text[: line_end.end()] if line_end else text
    return _DelimitedParser(source, text, options.quoting, has_verbatim_text(expected)).parse_table(options, expected)


class _DelimitedParser:
    def __init__(self, source: str, text: str, quoting: bool | None, has_verbatim_text: bool) -> None:
        self.source = source
        self.text = text
        self.separator = ","
        self.warnings: list[str] = []
        self._has_verbatim_text = has_verbatim_text
        self._first_line = text[: text.find("\n")]
        self._is_quoting_detected = quoting is None
        self._has_necessary_quotes = cache(partial(has_necessary_quotes, text))
        self._uses_quoting = cache(partial(detect_quoting, text) if quoting is None else lambda _: quoting)

    def parse_table(self, options: ParseOptions, expected: ExpectedColumns) -> Table:
        declaration = re.match(r'"?sep=(.)"?\n', self.text)  # Excel's convention
        self.separator = options.separator or (declaration[1] if declaration else self._detect_separator(expected))
        sample = self._sample_records(declaration.end() if declaration else 0, options.first_line or 0)
        line_numbers = self._get_line_numbers(sample)
        header = self._resolve_header_option(options, sample, line_numbers)
        row_range = RowRange.from_options(options, line_numbers)
        layout = detect_layout(self.source, [record.cells for record in sample], expected, header, row_range)
        layout.reject_ambiguous_start(self.source, "line", line_numbers)
        body_sample = sample[layout.start : layout.stop]
        if self._has_row_names(layout.header, body_sample):
            layout = layout._replace(header=["", *layout.header])

        sample_rows = [record.cells for record in body_sample if len(record.cells) == len(layout.header)]
        syntaxes = [
            detect_number_syntax(
                [row[index] for row in sample_rows], expected.get(normalize_column_name(name)), options
            )
            for index, name in enumerate(_fill_missing_names(layout.header))
        ]
        start = sample[layout.start - 1].stop if layout.start else sample[0].start
        stop = sample[layout.stop].start if layout.stop < len(sample) else len(self.text)
        columns = self._parse_large_body(start, stop, syntaxes) or self._parse_body(start, stop, syntaxes, layout)
        if not options.last_line:
            columns = self._drop_padding_rows(columns, stop)

        warnings = layout.format_warnings("line", line_numbers) + self.warnings
        detected_options = ParseOptions(separator=self.separator, header=None if layout.has_header else False)
        return Table(self.source, layout.header, columns, detected_options, warnings=warnings)

    def _get_line_number(self, record: Record) -> int:
        return self.text.count("\n", 0, record.start) + 1

    def _get_line_numbers(self, records: Sequence[Record]) -> list[int]:
        offsets = pairwise([0, *(record.start for record in records)])
        return list(accumulate((self.text.count("\n", *span) for span in offsets), initial=1))[1:]

    def _drop_padding_rows(self, columns: list[ColumnData], stop: int) -> list[ColumnData]:
        """Return `columns` without their trailing empty rows, which end at the character offset `stop`."""
        if not (padding_count := _count_padding_rows(columns)):
            return columns
        argument = format_set_argument("last_line", value=str(self.text.count("\n", 0, stop - 1) + 1))
        self.warnings.append(f"skipped {padding_count:,} empty rows at the end; if they are data, pass {argument}")
        return [cells[np.arange(len(cells.codes) - padding_count)] for cells in columns]

    def _iterate_records(self, separator: str, start: int = 0, stop: int | None = None) -> Iterator[Record]:
        """Yield the records between the character offsets `start` and `stop`."""
        text = self.text
        stop = len(text) if stop is None else stop
        offset, last_line = start, ""

        def iterate_lines() -> Iterator[str]:
            nonlocal offset, last_line
            while offset < stop:
                line_end = text.find("\n", offset, stop) + 1 or stop
                last_line, offset = text[offset:line_end], line_end
                yield last_line

        # A space after a separator is text, unless the header has one too.
        keeps_spaces = self._has_verbatim_text and f"{separator} " not in self._first_line
        whitespace = "\n" if keeps_spaces else None
        rows: Iterator[list[str]]
        if separator == WHITESPACE_SEPARATOR:
            rows = map(_split_words if self._uses_quoting(separator) else str.split, iterate_lines())
        else:
            quoting: Any = csv.QUOTE_MINIMAL if self._uses_quoting(separator) else csv.QUOTE_NONE
            rows = csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=not keeps_spaces, quoting=quoting)
        for cells in rows:
            is_multiline = offset - start > len(last_line)
            if is_multiline:
                record = Record(cells, start, offset)
                yield from self._split_at_stray_quotes(record, separator) or [record]
            else:
                yield Record(cells if len(cells) > 1 or last_line.strip(whitespace) else [], start, offset)
            start = offset

    def _sample_records(self, start: int, first_line: int) -> list[Record]:
        """Return the records from the offset `start` to well after `first_line`, and the last records of the file."""
        head = list(islice(self._iterate_records(self.separator, start), first_line + HEAD_ROW_COUNT))
        head_stop = head[-1].stop if head else len(self.text)
        tail_start = max(self.text.rfind("\n", 0, -TAIL_CHARACTERS) + 1, head_stop)
        has_quoting = self._uses_quoting(self.separator)
        while has_quoting and tail_start > head_stop and self.text.count('"', tail_start) % 2:  # in a quoted cell
            tail_start = self.text.find("\n", self.text.index('"', tail_start)) + 1 or len(self.text)
        return [*head, *self._iterate_records(self.separator, tail_start)]

    def _split_at_stray_quotes(self, record: Record, separator: str) -> list[Record]:
        """Return the lines of a multiline `record` as records, if each is a complete row and its quotes are literal.

        Return an empty list if the file quotes other cells, or if the separators are a sentence's punctuation.
        """
        text = self.text[record.start : record.stop]
        lines = [
            Record(
                match[0].removesuffix("\n").split(separator), record.start + match.start(), record.start + match.end()
            )
            for match in re.finditer(".+\n?", text)
        ]
        width = len(record.cells)
        if len(lines) < 2 or width < 2 or any(len(line.cells) != width for line in lines):
            return []
        is_prose = all(
            not line.cells[0] or all(cell[:1] in ("", " ") for cell in line.cells[1:]) for line in lines[:-1]
        )
        if is_prose and f"{separator} " not in self._first_line:
            return []
        has_numeric_column = any(
            all(classify_cell(line.cells[column].strip('" ')) not in ("text", "blank") for line in lines)
            for column in range(width)
        )
        has_quoted_tabs = separator == "\t" and self._is_quoting_detected  # which are rarer than stray quotes
        is_tabular = has_quoted_tabs or has_numeric_column or len(lines) * (width - 1) > 5
        if is_tabular and has_balanced_quotes(text, separator) and not self._has_necessary_quotes(separator):
            return lines
        return []

    def _has_row_names(self, header: Sequence[str], body: Sequence[Record]) -> bool:
        """Return whether each row starts with a unique name that has no header cell, as R writes them."""
        records = [record for record in body if record.cells]
        names = {record.cells[0] for record in records if len(record.cells) == len(header) + 1}
        if len(names) < max(len(records), 1) or not any(record.cells[-1] for record in records):
            return False
        if all(self.text[record.start] == '"' for record in records):
            return True
        return (
            self.separator in (WHITESPACE_SEPARATOR, "\t")
            and len(records) > 2
            and all(name.isdecimal() or classify_cell(name) == "text" for name in names)
            and not IDENTIFIER_NAME_PATTERN.search(header[0])
        )

    def _resolve_header_option(
        self, options: ParseOptions, sample: Sequence[Record], line_numbers: Sequence[int]
    ) -> HeaderOption:
        """Return `options.header`, with a line number converted to an index into `sample`."""
        header = options.header
        if type(header) is not int:
            return header
        if header == 0:
            return False
        for index, record in enumerate(sample[:HEAD_ROW_COUNT]):
            if line_numbers[index] == header and any(record.cells):
                return index
        raise InputError(
            f"{self.source}:{header}: is not a header: "
            f"data.header must be a nonempty line among the first {HEAD_ROW_COUNT}"
        )

    def _detect_separator(self, expected: ExpectedColumns) -> str:
        if self._has_verbatim_text and normalize_column_name(self._first_line.strip('"')) in expected:
            return NO_SEPARATOR  # one column, whose texts may contain any separator, and its name too
        sample_stop = self.text.find("\n", SEPARATOR_SAMPLE_CHARACTERS) + 1 or len(self.text)

        def score_candidate(separator: str) -> tuple[int, int]:
            records = islice(self._iterate_records(separator, 0, sample_stop), HEAD_ROW_COUNT)
            return _score_separator(separator, [record.cells for record in records if any(record.cells)], expected)

        return max([*SEPARATORS, WHITESPACE_SEPARATOR, NO_SEPARATOR], key=score_candidate)

    def _parse_large_body(self, start: int, stop: int, syntaxes: Sequence[str | None]) -> list[ColumnData] | None:
        """Parse the data rows with DuckDB. Return None if they are few, or if the csv module could disagree."""
        if stop - start <= MIN_DUCKDB_CHARACTERS or not 1 < len(syntaxes) < MAX_DUCKDB_COLUMNS:
            return None
        has_quotes = self._uses_quoting(self.separator) and '"' in self.text
        has_space_before_quote = (
            has_quotes and ' "' in self.text and re.search(f'{re.escape(self.separator)} +"', self.text)
        )
        if self.separator == WHITESPACE_SEPARATOR or has_space_before_quote:
            return None
        columns = parse_with_duckdb(self.text[start:stop], self.separator, has_quotes, syntaxes)
        if columns and has_quotes:
            texts = (text for cells in columns for text in cells.raw_texts)
            if any("\n" in text and text.count(self.separator) >= len(columns) - 1 for text in texts):
                return None  # stray quotes may have merged rows into this cell
        return columns

    def _parse_body(self, start: int, stop: int, syntaxes: Sequence[str | None], layout: Layout) -> list[ColumnData]:
        """Parse the data rows with the csv module."""
        width = len(syntaxes)
        rows = []
        comments = []
        blank_line_count = 0
        for record in self._iterate_records(self.separator, start, stop):
            cells = record.cells
            if self.text.find("\n", record.start, record.stop - 1) >= 0:
                self._validate_quotes(record)
            if not cells:
                blank_line_count += 1
            elif len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
                if width == 1:  # a blank line is an empty cell
                    rows += [[""]] * blank_line_count
                rows.append(cells[:width])
                blank_line_count = 0
            elif cells[0].startswith("#"):
                comments.append(record)
            elif "".join(cells).strip():
                head = islice(self._iterate_records(self.separator, start, stop), HEAD_ROW_COUNT)
                affects_all_rows = all(len(other.cells) in (0, len(cells)) for other in head)
                message = _describe_width_mismatch(len(cells), layout, affects_all_rows)
                raise InputError(
                    f"{self.source}:{self._get_line_number(record)}: {message}{self._suggest_options(record)}"
                )
        if comments:
            lines = format_list(list(map(str, self._get_line_numbers(comments))))
            self.warnings.append(f"skipped line {lines} as a comment")
        return [parse_column(texts, syntax) for texts, syntax in zip(zip(*rows, strict=True), syntaxes, strict=False)]

    def _suggest_options(self, record: Record) -> str:
        """Return the options that could explain why `record` has the wrong number of cells."""
        line_number = self._get_line_number(record)
        hint = ""
        if self._uses_quoting(self.separator) and self.text.find('"', record.start, record.stop) >= 0:
            hint = f". {QUOTING_HINT}"
        if self.text.count("\n", record.start) < line_number:
            hint += f". If the table ends above it, pass {format_set_argument('last_line', value=str(line_number - 1))}"
        return hint

    def _validate_quotes(self, record: Record) -> None:
        """Reject an unclosed quote, which would merge the following rows into one cell."""
        if not has_balanced_quotes(self.text[record.start : record.stop], self.separator):
            location = f"{self.source}:{self._get_line_number(record)}"
            raise InputError(f"{location}: a quote opens here and is never closed. {QUOTING_HINT}")


def _split_words(line: str) -> list[str]:
    return [unquoted or quoted.replace('""', '"') for quoted, unquoted in WORD_PATTERN.findall(line)]


def _count_header_names(separator: str, rows: Sequence[list[str]], expected: ExpectedColumns) -> int:
    """Count the distinct `expected` names in the first of `rows`, unless that is a sentence which contains them."""
    header, *body = rows
    name_count = len({name for name in map(normalize_column_name, header) if name in expected})
    if separator != WHITESPACE_SEPARATOR or 2 * name_count > len(header):
        return name_count
    aligned_count = sum(len(row) - len(header) in (0, 1) for row in body)  # row names have no header cell
    return name_count if 2 * aligned_count >= len(body) else 0


def _score_separator(separator: str, rows: Sequence[list[str]], expected: ExpectedColumns) -> tuple[int, int]:
    """Score the `rows` that `separator` produces: by the expected names in one row, then by the rows of equal width."""
    rejected = (0, -1)
    header_scores = [
        (_count_header_names(separator, rows[index:], expected), len(row)) for index, row in enumerate(rows[:50])
    ]
    name_count, header_width = max(header_scores, default=(0, 0))
    has_wide_header = name_count > 0 and header_width != 1
    # Titles can outnumber the data rows, so rows of one cell do not count against a header of several.
    width_counts = Counter(len(row) for row in rows if len(row) > 1 or not has_wide_header)
    width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    if width < 2:
        return (name_count, 0) if separator == NO_SEPARATOR else rejected

    regular_rows = [row for row in rows if len(row) == width]
    if separator == WHITESPACE_SEPARATOR:
        middle_row = regular_rows[len(regular_rows) // 2]
        has_numbers = any(classify_cell(cell) == "number" for cell in middle_row)
        if any(cell.endswith(SEPARATORS) for cell in middle_row) or not (name_count or has_numbers):
            return rejected
    if separator in (",", WHITESPACE_SEPARATOR):  # these also occur inside the values of a single column
        if name_count and header_width == 1:
            return rejected
        if len(rows[0]) == 1 and all(parse_number(separator.join(row).strip()) for row in regular_rows):
            return rejected
    return name_count, len(regular_rows)


def _fill_missing_names(header: Sequence[str]) -> list[str]:
    return [name or f"column {index + 1}" for index, name in enumerate(header)]


def _describe_width_mismatch(cell_count: int, layout: Layout, affects_all_rows: bool) -> str:
    names = _fill_missing_names(layout.header)
    message = f"the {'header' if layout.has_header else 'table'} has {len(names)} columns, but this row has"
    if cell_count < len(names):
        return f"{message} only {cell_count}: complete the row"
    message += f" {cell_count}: a cell that contains the separator must be quoted"
    if not (affects_all_rows and layout.has_header):
        return message
    extra_names = [f"unnamed {index + 1}" for index in range(cell_count - len(names))]
    return (
        f"{message}. If the first columns have no name, "
        f"pass {format_set_argument('header', value=extra_names + names)}; "
        f"if the last, {format_set_argument('header', value=names + extra_names)}"
    )


def _count_padding_rows(columns: list[ColumnData]) -> int:
    """Count the trailing rows of empty cells that spreadsheets export. A single one is data."""
    is_empty_row = np.ones(len(columns[0].codes) if columns else 0, bool)
    for cells in columns:
        if is_empty_row[-2:].all():
            has_no_text = cells.map_texts((not normalize_text(text) for text in cells.raw_texts), True)
            is_empty_row &= np.isnan(cells.numbers) & has_no_text
    padding_count = int(is_empty_row[::-1].argmin()) if len(columns) > 1 else 0
    return padding_count if padding_count > 1 else 0
