"""Maps exceptions to exit statuses and messages."""

import signal
import traceback
from pathlib import Path

from leafsolve.base.errors import DeviceError, DeviceMemoryError, InputError


class DivergedError(RuntimeError):
    """Training produced NaN or infinity."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after a checkpoint was saved. Without an `iteration`, `directory` is a sweep's."""

    def __init__(self, signal_number: int, directory: Path, iteration: int | None = None) -> None:
        if iteration is None:
            super().__init__(f"stopped; the same command resumes the sweep in {directory}")
        else:
            super().__init__(f"stopped at iteration {iteration}; --resume continues {directory} from its checkpoint")
        self.signal_number = signal_number
        self.directory = directory


def describe_failure(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for `error`. Only an unexpected exception gets a traceback."""
    if isinstance(error, Interrupted):
        return 128 + error.signal_number, str(error)
    if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # DuckDB wraps Ctrl-C
        return 128 + signal.SIGINT, "interrupted"
    if isinstance(error, InputError | DeviceMemoryError):
        return 2, str(error)
    if isinstance(error, OSError) and error.filename:
        return 1, f"{error.filename}: {error.strerror}"
    if isinstance(error, DeviceError | DivergedError | OSError | MemoryError):
        return 1, str(error) or "out of memory"
    return 1, "".join(traceback.format_exception(error))
