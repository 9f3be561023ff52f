"""Finds the image files that the cells of a table column name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_count, format_list
from leafsolve.data.images.directories import IMAGE_SUFFIXES, list_image_files
from leafsolve.data.tables.table import Table

URL_PATTERN = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|data:image/")
MAX_REPORTED_ROWS = 8
ROOT_HINT = "to name the directory of the images, pass --set data.image_root=DIRECTORY"

PathKey = tuple[str, ...]


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends like an image file, in any case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def normalize_path(path: str, keeps_suffix: bool = True) -> PathKey:
    """Return the parts of `path`, without the distinctions of separator, case and Unicode form.

    An integer without a suffix loses its leading zeros, as it does in a spreadsheet.
    """
    text = unicodedata.normalize("NFC", path if keeps_suffix else os.path.splitext(path)[0]).casefold()
    *directories, name = [part for part in re.split(r"[/\\]", text) if part not in ("", ".")] or [""]
    return *directories, name.lstrip("0") or "0" if name.isdecimal() else name


class ImageLocator:
    """Looks up paths relative to the directory `root`, and then as the ends of the paths of the images under it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._get_index = cache(self._index_files)

    @cached_property
    def _files(self) -> list[str]:
        try:
            return list_image_files(self.root) if self.root.is_dir() else []
        except InputError:  # it has no images
            return []

    def _index_files(self, part_count: int, keeps_suffix: bool) -> dict[PathKey, list[str]]:
        index = defaultdict(list)
        for file in self._files:
            index[normalize_path(os.path.abspath(file), keeps_suffix)[-part_count:]].append(file)
        return index

    def _find_candidates(self, cell: str) -> list[str]:
        if not cell or URL_PATTERN.match(cell):
            return []
        for name in (cell, cell.replace("\\", "/")):
            if os.path.isfile(path := os.path.join(self.root, name)):
                return [os.path.normpath(path) if ".." not in name else path]
        key = normalize_path(cell)
        return self._get_index(len(key), has_image_suffix(cell)).get(key, [])

    def _is_relative_to_root(self, cell: str, file: str) -> bool:
        is_direct = len(normalize_path(os.path.relpath(file, self.root))) == len(normalize_path(cell))
        return is_direct or os.path.isabs(cell) or ".." in cell

    def find_files(self, cells: Sequence[str]) -> dict[str, list[str]]:
        """Return the files that each of `cells` may name.

        If most are relative to `root` itself, all must be, so that a namesake in a subdirectory is never used.
        """
        candidates = {cell: self._find_candidates(cell) for cell in dict.fromkeys(cells)}
        direct = {
            cell: [file for file in files if self._is_relative_to_root(cell, file)]
            for cell, files in candidates.items()
        }
        return direct if 2 * sum(map(bool, direct.values())) >= len(direct) else candidates


def locate_images(table: Table, name: str, rows: Sequence[int], root: Path) -> list[str]:
    """Return the file that each of `rows` names in the column `name`. Raise `InputError` for those without one."""
    cells = table[name].to_strings()
    candidates = ImageLocator(root).find_files([cells[row] for row in rows])
    if invalid_rows := [row for row in rows if len(candidates[cells[row]]) != 1]:
        lines = [
            f"{table.describe_cell(name, row)}, {_describe_failure(cells[row], candidates[cells[row]], root)}"
            for row in invalid_rows[:MAX_REPORTED_ROWS]
        ]
        summary = f"{format_count(len(invalid_rows), 'row')} of {len(rows):,} without an image: correct or remove them"
        raise InputError("\n".join([*lines, f"{summary}; {ROOT_HINT}"]))
    return [candidates[cells[row]][0] for row in rows]


def _describe_failure(cell: str, files: list[str], root: Path) -> str:
    if URL_PATTERN.match(cell):
        return "a URL, which is never fetched: download the image, and list its path"
    if files:
        return f"which matches several files: {format_list(files, 3)}"
    return f"but there is no such image under {root.absolute()}" if cell else "expected the path of an image"


@contextmanager
def locate_image_errors(table: Table, name: str, rows: Sequence[int], files: Sequence[str]) -> Iterator[None]:
    """Prefix each line of an `InputError` that starts with one of `files` with the cell that names that file."""
    try:
        yield
    except InputError as error:
        row_by_file = dict(zip(files, rows, strict=True))
        lines = str(error).splitlines()
        line_rows = [row_by_file.get(line.partition(": ")[0]) for line in lines]
        if all(row is None for row in line_rows):
            raise
        located_lines = (
            line if row is None else f"{table.describe_cell(name, row)}: {line}"
            for line, row in zip(lines, line_rows, strict=True)
        )
        raise InputError("\n".join(located_lines)) from None
