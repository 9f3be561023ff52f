"""Writes explanations as CSV, with one line for each row and target."""

from collections.abc import Collection, Mapping, Sequence
from typing import TextIO

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.model.explanation.attributions import Attributions
from leafsolve.model.explanation.saliency import Saliency
from leafsolve.tasks.csv_output import read_identifiers

GRID_SIZE = 8  # the maximum number of cells along each axis of a saliency map


def _sum_grid_cells(maps: Array) -> dict[str, Array]:
    """Return the sum of `maps` over each cell of a grid, by a name that has its first pixel's coordinates."""
    tops, lefts = (np.unique(np.arange(GRID_SIZE) * size // GRID_SIZE) for size in maps.shape[2:])
    sums = np.add.reduceat(np.add.reduceat(maps, tops, axis=2), lefts, axis=3)
    return {f"y{tops[row]}_x{lefts[column]}": sums[..., row, column] for row, column in np.ndindex(sums.shape[2:])}


def _make_unique(title: str, user_titles: Collection[str]) -> str:
    return _make_unique(f"{title}_", user_titles) if title in user_titles else title


def write_explanation_csv(file: TextIO, explanation: Attributions | Saliency, dataset: Dataset) -> None:
    """Write `explanation` of `dataset`. A title that is also one of the user's gets a trailing underscore."""
    if isinstance(explanation, Attributions):
        columns = dict(zip(explanation.columns, np.moveaxis(explanation.values, 2, 0), strict=True))
        totals = {"baseline": explanation.baselines, "prediction": explanation.predictions}
    else:
        columns, totals = _sum_grid_cells(explanation.maps), {"prediction": explanation.predictions}
    identifiers: Mapping[str, Sequence[object]] = read_identifiers(dataset)
    user_titles = {*columns, *identifiers}
    if explanation.targets.shape[1] > 1:
        identifiers = {_make_unique("row", user_titles): range(dataset.total_count), **identifiers}
    titles = [*columns, *(_make_unique(title, user_titles) for title in (*totals, "target")), *identifiers]
    print(*map(escape_csv_field, titles), sep=",", file=file)
    arrays = [*columns.values(), *totals.values()]
    for index, target in np.ndenumerate(explanation.targets):
        texts = [target, *(cells[int(explanation.rows[index[0]])] for cells in identifiers.values())]
        fields = [*(f"{array[index]:.15g}" for array in arrays), *(escape_csv_field(str(text)) for text in texts)]
        file.write(",".join(fields) + "\n")
