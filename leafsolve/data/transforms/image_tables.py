"""Reads the image files and the targets that a table lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError, OptionError
from leafsolve.config import Options
from leafsolve.data.images.locating import locate_image_errors, locate_images
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.base import TargetTransform, override_parse_options
from leafsolve.data.transforms.tables import TableInput

if TYPE_CHECKING:
    from leafsolve.data.sources import Source

LISTING_KEYS = ("image", "image_root", *ParseOptions.get_fields())

ImageDecoder = Callable[[list[str]], Dataset]


class ImageListing(Options):
    """The `column` of a table that names image files."""

    column: str
    parse_options: ParseOptions = ParseOptions()
    separator: str | None = None  # of the training file
    _root: str | None = None  # from the override `image_root`; it belongs to one table, so it is never saved

    @classmethod
    def from_overrides(cls, listing: Self | None, overrides: Mapping[str, Any]) -> Self:
        """Return a copy of `listing`, or a new one, with `overrides` of the `LISTING_KEYS`."""
        parse_overrides = dict(overrides)
        column, root = parse_overrides.pop("image", listing and listing.column), parse_overrides.pop("image_root", None)
        if not column:
            raise OptionError("the model was not trained on a table: also set image, the column of image paths")
        result = (listing or cls(column="")).model_copy(update={"column": str(column)})
        result.parse_options = override_parse_options(result.parse_options, parse_overrides)
        result._root = None if root is None else str(root)
        return result

    def load_dataset(self, source: Source, decode: ImageDecoder, targets: TargetTransform, labelled: bool) -> Dataset:
        """Read the table `source`, and `decode` its images."""
        if labelled and not targets.get_columns():
            raise InputError(f"{source.name}: the model has no target column: use a directory of class directories")
        columns = [Column(name=self.column, type="identifier")]
        table = source.read_table(TableRequest(self.parse_options, columns, targets.get_columns()))
        if not table.has_column(self.column):
            raise InputError(
                f"{table.source}: has no column '{self.column}': to name the column of image paths, "
                "pass --set data.image=COLUMN"
            )
        rows = self.encode_targets(table, targets) if labelled else Dataset({}, indices=np.arange(table.row_count))
        return self.read_images(table, rows, Path(self._root or source.get_image_root()), decode)

    def encode_targets(self, table: Table, targets: TargetTransform) -> Dataset:
        """Return the labels and weights of `table`, with the rows that have a target selected."""
        encoder = TableInput(columns=[], parse_options=self.parse_options, separator=self.separator)
        return encoder.encode(table, targets, labelled=True)

    def read_images(self, table: Table, rows: Dataset, root: Path, decode: ImageDecoder) -> Dataset:
        """Return the samples that `rows` selects from `table`, each with its image from under `root`."""
        indices = rows.get_source_indices(np.arange(len(rows)))
        if not len(indices):
            raise InputError(f"{table.source}: no row has a target")
        files = locate_images(table, self.column, indices.tolist(), root)
        with locate_image_errors(table, self.column, indices.tolist(), files):
            images = decode(files)
        return replace(images, arrays={**images.arrays, **{name: rows.arrays[name][indices] for name in rows.arrays}})
