"""Finds the column of a table that names image files."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.images.locating import ROOT_HINT, ImageLocator, has_image_suffix, normalize_path
from leafsolve.data.profiling.base import select_example_indices
from leafsolve.data.tables.table import Table

MAX_PROBED_DIRECTORIES = 200
MAX_PROBED_FILES = 20  # in each directory
MAX_PROBED_COLUMNS = 20  # for names without a suffix
MAX_PROBED_ROWS = 10**6
MIN_TABULAR_INPUTS = 3  # with as many other columns, a table whose images are missing is an ordinary table


def find_image_column(table: Table, names: Sequence[str], root: Path) -> str | None:
    """Return the column among `names` in which most cells name images under `root`, with or without their suffix."""
    locator = ImageLocator(root)
    list_stems = cache(lambda: _probe_image_stems(root))

    def names_files(name: str) -> bool:
        cells = [cell for cell in table[name][select_example_indices(table.row_count)].to_strings() if cell]
        candidates = locator.find_files(cells)
        return 2 * sum(map(bool, candidates.values())) > max(len(candidates), len(cells) / 10)

    def may_hold_stems(name: str) -> bool:
        if table.row_count > MAX_PROBED_ROWS or not list_stems():
            return False
        texts = table[name].as_text.texts
        is_distinct = 2 * len(texts) > table.row_count
        return is_distinct and not list_stems().isdisjoint(normalize_path(text)[-1] for text in texts)

    path_names = [name for name in names if _holds_image_paths(table, name)]
    if matches := list(filter(names_files, path_names)):
        if len(matches) > 1:
            raise InputError(
                f"{table.source}: the columns {format_list(matches)} each name images, and a net takes one: "
                "pass --set data.image=COLUMN"
            )
        return matches[0]
    stem_names = [name for name in names[:MAX_PROBED_COLUMNS] if may_hold_stems(name) and names_files(name)]
    if len(stem_names) > 1:
        raise InputError(
            f"{table.source}: each of the columns {format_list(stem_names)} may name the images under {root}: "
            "pass --set data.image=COLUMN, or --drop those that do not"
        )
    if stem_names or (path_names and len(names) - len(path_names) < MIN_TABULAR_INPUTS):
        return (stem_names or path_names)[0]  # loading reports the files that are missing
    if path_names:
        warn(f"{table.source}: '{path_names[0]}' names images that are not under {root.absolute()}: {ROOT_HINT}")
    return None


def _holds_image_paths(table: Table, name: str) -> bool:
    texts = table[name].raw_texts[:1000]
    return 2 * sum(has_image_suffix(text.strip().partition("?")[0]) for text in texts) > len(texts)


def _probe_image_stems(root: Path) -> set[str]:
    """Return the normalized stems of a few images in `root` and in two levels of its subdirectories."""
    stems = set()
    for directory in islice(chain([root], root.glob("*/"), root.glob("*/*/")), MAX_PROBED_DIRECTORIES):
        if os.path.isdir(directory) and os.access(directory, os.R_OK):
            with os.scandir(directory) as entries:
                names = [entry.name for entry in islice(entries, MAX_PROBED_FILES) if has_image_suffix(entry.name)]
            stems |= {normalize_path(name, keeps_suffix=False)[-1] for name in names}
    return stems
