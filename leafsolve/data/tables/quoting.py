"""Decides whether the quotes in delimited text enclose cells."""

import csv
import io
import re

# A tab-separated cell that starts with a quote: the group has its content, unless it is not validly quoted.
QUOTED_TAB_CELL_PATTERN = re.compile(r'(?m)"(?<![^\t\n]")(?:((?:[^"]|"")*+)" *(?=\t|$)|[^\t\n]*)')


def detect_quoting(text: str, separator: str) -> bool:
    """Return False for tab-separated text with cells that a writer which quotes cannot have produced.

    Such cells must outnumber those that show quoting, by an escaped quote or by being the file's first cell.
    """
    if separator != "\t":
        return True
    invalid_count = evidence_count = 0
    for cell in QUOTED_TAB_CELL_PATTERN.finditer(text):
        if cell[1] is None:
            invalid_count += 1
        elif cell.start() == 0 or '""' in cell[1]:
            evidence_count += 1
    return invalid_count <= evidence_count


def has_balanced_quotes(record_text: str, separator: str) -> bool:
    without_trailing_spaces = re.sub(rf'" +(?=[{re.escape(separator)}]|$)', '"', record_text)
    try:
        next(csv.reader(io.StringIO(without_trailing_spaces), delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def has_necessary_quotes(text: str, separator: str) -> bool:
    """Return whether any quoted cell of `text` contains `separator` or a quote."""
    escaped = re.escape(separator)
    quoted_cells = re.finditer(rf'(?m)(?:^|(?<={escaped}))"((?:[^"\n]|"")*+)"(?={escaped}|$)', text)
    return any(separator in cell[1] or '"' in cell[1] for cell in quoted_cells)
