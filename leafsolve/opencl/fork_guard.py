"""OpenCL's threads do not survive a fork, so a child that used them would deadlock."""

import os
from functools import cache

from leafsolve.base.errors import DeviceError

_get_first_pid = cache(os.getpid)  # of the first process that used OpenCL


def is_forked() -> bool:
    return _get_first_pid() != os.getpid()


def require_not_forked() -> None:
    """Raise `DeviceError` in a forked child. Call it before each use of OpenCL."""
    if is_forked():
        raise DeviceError(
            "OpenCL cannot be used after a fork from a process that had started it: start workers with "
            "multiprocessing.get_context('spawn'), or load models only in the workers"
        )
