"""Converts SIGINT and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar


class SignalHandler:
    """Records the number of the latest signal, which is 0 until one arrives."""

    last_signal = 0
    last_process_signal: ClassVar[int] = 0  # of any handler, even if it arrived too late to stop a run

    @contextmanager
    def install(self) -> Iterator[None]:
        """Handle signals within the block. Drivers install handlers at their first build, so enter it after that."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.getsignal(number) or signal.SIG_DFL for number in signal_numbers}
        for number in signal_numbers:
            signal.signal(number, self._record_signal)
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _record_signal(self, signal_number: int, frame: object) -> None:
        self.last_signal = SignalHandler.last_process_signal = signal_number
