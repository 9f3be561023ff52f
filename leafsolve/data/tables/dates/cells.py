"""The cells of a date column, split into fields."""

import re
from collections.abc import Collection, Sequence
from typing import NoReturn

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.dates.fields import DateFields
from leafsolve.data.dates.layouts import is_date_text
from leafsolve.data.tables.cell_parsing import may_be_missing_marker
from leafsolve.data.tables.options import ParseOptions, format_set_argument
from leafsolve.data.tables.table import ColumnData, Table

SAMPLE_SIZE = 1000  # cells that decide whether a column holds dates
ZERO_DATE_PATTERN = re.compile(r"0000-00-00( 00:00:00)?")  # MySQL's missing value


def is_missing_date(text: str, markers: Collection[str]) -> bool:
    return text in markers or may_be_missing_marker(text) or bool(ZERO_DATE_PATTERN.fullmatch(text))


def has_date_texts(cells: ColumnData, markers: Collection[str] = ()) -> bool:
    """Return whether most values of `cells` are dates or times, and not numbers."""
    if not cells.raw_texts:
        return False
    is_value = cells.map_texts((text not in markers for text in cells.texts), False) | ~np.isnan(cells.numbers)
    codes = cells.codes[is_value]
    sample = np.random.default_rng(0).choice(codes, min(SAMPLE_SIZE, len(codes)), replace=False)
    texts = [cells.texts[code] if code >= 0 else "0" for code in sample]
    return 2 * sum(map(is_date_text, texts)) > sum(not is_missing_date(text, markers) for text in texts)


class DateCells:
    """The fields of the distinct `texts` of column `name`. `markers` are its missing-value markers."""

    def __init__(
        self, table: Table, name: str, texts: Sequence[str], options: ParseOptions, markers: Collection[str]
    ) -> None:
        self.table = table
        self.name = name
        self.options = options
        self.markers = markers
        self.texts = table[name].as_text.texts
        self.fields = DateFields(texts)

    def expand_to_rows(self, text_values: Array) -> Array:
        """Expand one number per distinct text to one per row, with NaN for an empty cell."""
        return np.asarray(np.append(text_values, np.nan)[self.table[self.name].as_text.codes])

    def _find_first_row(self, is_selected: Array) -> int:
        return int((self.expand_to_rows(is_selected) == 1).argmax())

    def describe_first_match(self, is_selected: Array) -> str:
        """Return the location and the content of the first cell whose text `is_selected`."""
        return self.table.describe_cell(self.name, self._find_first_row(is_selected))

    def reject_texts(self, is_invalid: Array, message: str) -> NoReturn:
        text = self.texts[self.table[self.name].as_text.codes[self._find_first_row(is_invalid)]]
        argument = format_set_argument("gaps", value=[*(self.options.gaps or ()), text])
        raise DateParseError(
            f"{self.describe_first_match(is_invalid)}, {message}. If that is a missing value, pass {argument}"
        )


class DateParseError(InputError):
    """A cell is not a date."""
