"""Writes predictions as CSV with one line per sample."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field


class CsvBatch(NamedTuple):
    """The CSV columns of a batch of predictions."""

    titles: Sequence[str]
    values: Array  # (samples, columns)
    first_column: Iterable[str] | None = None  # escaped text that precedes `values`


def read_identifiers(dataset: Dataset) -> dict[str, list[str]]:
    """Return the file paths of the samples, or else the cells of the identifier columns, by title."""
    if dataset.file_paths:
        return {"file": dataset.file_paths}
    return {name: read_cells() for name, read_cells in dataset.identifier_columns.items()}


def write_csv_batches(file: TextIO, batches: Iterable[CsvBatch], dataset: Dataset) -> None:
    """Write a header and `batches` to `file`. Each line ends with its sample's file path or identifier columns."""
    identifiers = read_identifiers(dataset)
    suffixes: Iterator[str] = (
        map(_format_suffix, zip(*identifiers.values(), strict=True)) if identifiers else repeat("")
    )
    for index, (titles, values, first_column) in enumerate(batches):
        if index == 0:
            print(*map(escape_csv_field, [*titles, *identifiers]), sep=",", file=file)
        prefixes = repeat("") if first_column is None else (f"{cell}," for cell in first_column)
        pattern = ",".join(["%.15g" if values.dtype == np.float64 else "%.7g"] * values.shape[1])
        lines = zip(values, prefixes, suffixes, strict=False)
        file.writelines(f"{prefix}{pattern % tuple(row.tolist())}{suffix}\n" for row, prefix, suffix in lines)


def _format_suffix(cells: Iterable[str]) -> str:
    return "".join(f",{escape_csv_field(cell)}" for cell in cells)
