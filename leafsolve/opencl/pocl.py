"""PoCL's cache of compiled kernels. PoCL finds no device if it cannot write it, and crashes if it is damaged."""

import json
import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from leafsolve.base.cache import CacheEntry, ensure_writable_directory, get_cache_directory
from leafsolve.base.ranks import get_usable_cores, limit_threads

PLATFORM = "Portable Computing Language"
BITCODE, ELF = b"BC\xc0\xde", b"\x7fELF\x02\x01"  # magic numbers; the latter for 64-bit little-endian files
SHARDS = "??"  # the pattern of the subdirectories that hold the programs' directories


def get_version(driver_version: str) -> tuple[int, ...]:
    """Return the major and minor version in PoCL's `driver_version`."""
    return tuple(map(int, re.findall(r"\d+", driver_version)[:2]))


@cache
def prepare_environment() -> Path:
    """Set PoCL's thread count and cache directory, and return the latter. Call it before OpenCL starts."""
    if len(get_usable_cores()) < (os.cpu_count() or 1):
        limit_threads(len(get_usable_cores()))
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pocl", "kcache")
    directory = Path(os.environ.get("POCL_CACHE_DIR") or default_directory)
    if not (ensure_writable_directory(directory) and all(map(ensure_writable_directory, directory.glob(SHARDS)))):
        os.environ["POCL_CACHE_DIR"] = str(directory := get_cache_directory() / "pocl")
    return directory


@contextmanager
def repair_cache(key: str) -> Iterator[None]:
    """Delete the damaged files of the program `key` before the block builds it, and record its new files afterwards."""
    directory, start = prepare_environment(), time.time() - 1
    entry = CacheEntry("leafsolve-programs", key, directory)  # in PoCL's cache, so that both are deleted together
    names: list[str] = list(json.loads(entry.read() or "[]"))  # of the program's directories
    if not names:
        _repair_unrecorded_programs(directory, is_record_damaged=entry.path.exists())
    _delete_truncated_files(directory / name for name in names)
    yield
    with suppress(OSError):
        if not any(
            (directory / name / "last_accessed").stat().st_mtime > start
            for name in names
            if (directory / name).exists()
        ):
            changed = (shard for shard in directory.glob(SHARDS) if shard.stat().st_mtime > start)
            new_files = [
                file for shard in changed for file in shard.glob("*/program.bc") if file.stat().st_mtime > start
            ]
            if new_names := [str(file.parent.relative_to(directory)) for file in new_files]:
                entry.write(json.dumps(new_names).encode())


def _repair_unrecorded_programs(directory: Path, is_record_damaged: bool) -> None:
    """Check every program in `directory` on its first use, and if the records that locate them are damaged."""
    marker = CacheEntry("leafsolve-checked", "", directory)
    if is_record_damaged or marker.read() is None:
        _repair_all_programs(directory)
        marker.write(b"")


@cache
def _repair_all_programs(directory: Path) -> None:
    _delete_truncated_files(directory.glob(f"{SHARDS}/*"))


def _delete_truncated_files(program_directories: Iterable[Path]) -> None:
    for directory in program_directories:
        for file in [directory / "program.bc", *directory.glob("*/*/*.so")]:
            with suppress(OSError):
                if not _is_complete(file):
                    file.unlink()


def _is_complete(file: Path) -> bool:
    """Return whether `file` is untruncated. A shared library ends with its section table."""
    with file.open("rb") as stream:
        header, size = stream.read(64), file.stat().st_size
        if file.suffix == ".bc":
            return header.startswith(BITCODE) and len(header) == 64 and _find_bitcode_end(stream) == size
    if len(header) < 64 or not any(header):
        return False
    table_offset, entry_size, entry_count = struct.unpack_from("<Q10xHH", header, 40)
    return not header.startswith(ELF) or bool(size >= table_offset + entry_size * entry_count)


def _find_bitcode_end(stream: BinaryIO) -> int:
    """Return the offset after the last top-level block, each of which starts with a 32-bit header and word count."""
    offset = stream.seek(len(BITCODE))
    while any(block_header := stream.read(8)):
        offset = stream.seek(offset + 8 + 4 * int.from_bytes(block_header[4:], "little"))
    return offset
