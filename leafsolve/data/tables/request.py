"""What a model needs of a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ColumnFormat, ParseOptions, normalize_column_name
from leafsolve.data.tables.reading import open_table
from leafsolve.data.tables.table import Table


@dataclass(frozen=True)
class TableRequest:
    """The columns that a source should provide, and how to parse its file."""

    parse_options: ParseOptions
    columns: Sequence[Column]  # the inputs, in the order in which an array without column names holds them
    targets: Sequence[Column]
    extra: Sequence[Column] = ()  # required, but neither inputs nor targets
    named_only: bool = False  # whether an array without column names is rejected
    pair_names: Sequence[str] = ()  # the columns of a list of text pairs, if the model takes pairs

    @property
    def text_column(self) -> str | None:
        """The name of the only input column, if it is text."""
        return self.columns[0].name if [column.type for column in self.columns] == ["text"] else None

    def split_pairs(self, pairs: Sequence[Sequence[str]]) -> dict[str, list[str]]:
        """Return the two columns of a list of text `pairs`."""
        if not self.pair_names:
            raise InputError("the list: has text pairs, but the model takes one text per sample: pass a list of texts")
        for index, pair in enumerate(pairs):
            if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
                raise InputError(f"the list: item {index} should be a pair of texts like the first, got {pair!r:.80}")
        return {name: [pair[index] for pair in pairs] for index, name in enumerate(self.pair_names)}

    def describes_table(self, lines: Sequence[str]) -> bool:
        """Return whether `lines` are a table with the requested columns, rather than one text each."""
        options = self.parse_options
        if options.header is False:
            return False
        if isinstance(options.header, int) or (options.header and all("\t" in line for line in lines)):
            return True
        names = {normalize_column_name(column.name) for column in self.columns}
        if all(re.search("[,;|]", line) for line in lines if line):
            first_cells = re.split(r"[,;|\t]", lines[0])
        else:
            first_cells = re.split(r"[,;|](?! )|\t", lines[0])  # in a sentence, a space follows the punctuation
        return any(normalize_column_name(cell.strip('" ')) in names for cell in first_cells)

    def open_table(self, value: Any) -> Table:
        """Open a file, a data frame, or columns or rows in memory, expecting the requested columns."""
        expected = {column.name: column for column in (*self.columns, *self.targets, *self.extra)}
        expected = dict.fromkeys(self.pair_names, self.columns[0]) | expected if self.pair_names else expected
        return open_table(value, self.parse_options, expected, [column.name for column in self.targets])


def read_text_column(value: Any, parse_options: ParseOptions, verbatim: bool) -> list[str]:
    """Return the column `text` of the table `value`, normalized unless `verbatim`."""
    expected = {"text": ColumnFormat(type="text", exact=verbatim or None)}
    return open_table(value, parse_options, expected)["text"].to_strings(verbatim)
