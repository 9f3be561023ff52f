"""The on-disk cache that shortens later starts. A corrupt entry is treated as missing."""

import atexit
import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from leafsolve.base.files import write_atomically

MAX_ENTRIES = 500  # per namespace


def ensure_writable_directory(directory: Path) -> bool:
    """Create `directory` if it is missing, and return whether it is writable."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(directory) and os.access(directory, os.W_OK)


def get_cache_directory() -> Path:
    """Return the user's cache directory or, if that is not writable, a temporary one that is removed at exit."""
    directory = Path(os.environ.get("LEAFSOLVE_CACHE") or user_cache_path("leafsolve"))
    return directory if ensure_writable_directory(directory) else _get_temporary_directory()


@cache
def _get_temporary_directory() -> Path:
    directory = tempfile.TemporaryDirectory(prefix="leafsolve-", ignore_cleanup_errors=True)
    atexit.register(directory.cleanup)
    return Path(directory.name)


class CacheEntry:
    """The bytes cached in `namespace` under `key`, a string that covers everything they depend on.

    `directory` holds the namespace, and defaults to the user's cache directory.
    """

    def __init__(self, namespace: str, key: str, directory: Path | None = None) -> None:
        digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
        self.path = (directory or get_cache_directory()) / namespace / digest

    def read(self) -> bytes | None:
        """Return the content, or None if the entry is missing or corrupt."""
        with suppress(OSError):
            checksum, _, content = self.path.read_bytes().partition(b"\n")
            if checksum == self._compute_checksum(content):
                return content
        return None

    def write(self, content: bytes) -> None:
        """Store `content`. I/O errors are ignored, since a missing entry only costs time."""
        with suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            write_atomically(self.path, self._compute_checksum(content) + b"\n" + content)
            self._evict_oldest_entries()

    def _compute_checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + content).hexdigest().encode()

    def _evict_oldest_entries(self) -> None:
        paths = list(self.path.parent.iterdir())
        if len(paths) > MAX_ENTRIES:
            paths.sort(key=os.path.getmtime)
            for path in paths[: MAX_ENTRIES // 4]:
                path.unlink()
