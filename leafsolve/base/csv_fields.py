"""Escapes text for CSV files that may be opened in a spreadsheet."""

import csv
import io
import re

from leafsolve.base.terminal import escape_control_characters


def escape_csv_field(text: str) -> str:
    """Return `text` as a CSV field, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    if text.isalnum() and text.isascii():
        return text
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[-+]+|[-+][\d.,]+%?", text)
    prefix = "'" if is_formula else ""
    line = io.StringIO()
    csv.writer(line).writerow([prefix + escape_control_characters(text)])
    return line.getvalue().removesuffix("\r\n")
