"""The host memory that this process may still use."""

import ctypes
import gc
import math
import sys
from pathlib import Path

from leafsolve.base.ranks import get_process_group

CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")  # of a container, whose limit psutil does not report


def get_resident_bytes() -> int:
    """Return the physical memory that this process uses."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_unused_memory() -> None:
    """Free reference cycles, and return the heap's free pages to the system, which glibc otherwise keeps."""
    gc.collect()
    if sys.platform == "linux" and (trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heap(0)


def get_available_bytes() -> float:
    """Return this rank's part of the memory that can be allocated without swapping."""
    import psutil

    rank_count = get_process_group().local_size
    limit_text = CGROUP_LIMIT_PATH.read_text().strip() if CGROUP_LIMIT_PATH.exists() else ""
    limit = int(limit_text) if limit_text.isdigit() else math.inf
    return min(int(psutil.virtual_memory().available) / rank_count, limit / rank_count - get_resident_bytes())
