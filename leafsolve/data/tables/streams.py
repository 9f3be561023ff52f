"""Reads the bytes of a file, a pipe or standard input, and decompresses gzip."""

import gzip
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import TextIO

from leafsolve.base.errors import InputError
from leafsolve.base.files import is_standard_input
from leafsolve.base.ranks import get_process_group

GZIP_SIGNATURE = b"\x1f\x8b"


def read_content(path: Path) -> bytes:
    """Return the uncompressed content of `path`, where `-` is standard input."""
    content = read_standard_input() if is_standard_input(path) else path.read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(GZIP_SIGNATURE) else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: is truncated or corrupt ({error})") from error


def read_standard_input() -> bytes:
    """Return all of standard input, on every call and every MPI rank."""
    return _read_stream(sys.stdin)


@cache
def _read_stream(stream: TextIO | None) -> bytes:
    content = get_process_group().broadcast_result(lambda: stream.buffer.read() if stream else b"")
    if not content:
        raise InputError("-: standard input is empty: pipe the data into the command, or name a file")
    return content


def get_format_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
