"""Lists the parts of a table that is a directory of Parquet files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from leafsolve.base.errors import InputError
from leafsolve.base.terminal import format_list, warn

PARQUET_SIGNATURE = b"PAR1\x15"  # the magic number, and the first field of a page header
SPLIT_NAME_PATTERN = re.compile(r"(?:^|/)(train|test|validation|valid|val|dev)(?![a-z=])(?![^/]*=)")


def is_parquet_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE


def walk_data_files(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory`, without those that Hive and Spark hide by a leading `.` or `_`."""

    def is_visible(name: str) -> bool:
        return not name.startswith((".", "_")) or "=" in name

    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        subdirectories[:] = sorted(filter(is_visible, subdirectories))
        yield from (Path(parent, name) for name in sorted(filter(is_visible, names)))


def list_parts(directory: Path) -> list[Path]:
    """Return the Parquet files below `directory`, with `part-2` before `part-10`. Warn about other files."""
    for log_name in ("_delta_log", ".hoodie", "metadata/version-hint.text"):
        if (directory / log_name).exists():
            raise InputError(f"{directory}: has {log_name}, so its files may hold deleted rows: export it as Parquet")
    names = {path.relative_to(directory).as_posix(): is_parquet_file(path) for path in walk_data_files(directory)}
    if other_names := [name for name in names if not names[name]]:
        warn(f"{directory}: skipped {format_list(other_names)}: not Parquet")
    part_names = sorted(filter(names.get, names), key=_get_natural_key)
    splits = {match[1]: name for name in part_names if (match := SPLIT_NAME_PATTERN.search(name.lower()))}
    if "train" in splits and len(splits) > 1:
        raise InputError(
            f"{directory}: holds several splits ({format_list(list(splits))}): pass one file, such as "
            f"{directory / splits['train']}, or a directory that holds the parts of one split"
        )
    return [directory / name for name in part_names]


def _get_natural_key(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))]
