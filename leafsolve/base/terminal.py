"""Terminal output and text formatting. User-supplied text is never interpreted as markup or control codes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, track

from leafsolve.base.memoization import memoize

Item = TypeVar("Item")

active_progress: ContextVar[Progress | None] = ContextVar("active_progress", default=None)  # two would interleave


class Terminal(Console):
    """A console that prints text literally."""

    muted = False  # set on every MPI rank but the first

    def __init__(self, stderr: bool = False, quiet: bool = False) -> None:
        super().__init__(stderr=stderr, quiet=quiet or self.muted, markup=False, highlight=False, emoji=False)

    def print_line(self, text: str) -> None:
        """Print `text`, escaping control characters and those that the stream cannot encode."""
        if not self.quiet:
            self.out(escape_control_characters(text).encode(self.encoding, "backslashreplace").decode(self.encoding))

    def on_broken_pipe(self) -> None:
        """Discard further output, but keep running when the reader closes the pipe."""
        with suppress(SystemExit):
            super().on_broken_pipe()


def escape_control_characters(text: str) -> str:
    """Replace surrogates and control characters, except tab and newline, with backslash escapes."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def format_number(value: float) -> str:
    """Format `value` with four decimals, so that columns align, or with similar precision if it is large or small."""
    if 1e4 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e4 else f"{value:.3g}"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def truncate_lines(lines: list[str], max_count: int) -> list[str]:
    """Return the first `max_count` of `lines`, and a line that counts the rest."""
    return [*lines[:max_count], f"and {len(lines) - max_count:,} more"] if len(lines) > max_count else lines


def warn(text: str) -> None:
    """Print `text` to stderr, at most once within a `memoization_scope`."""
    memoize("warnings", text, lambda: Terminal(stderr=True).print_line(text))


def track_progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Iterate over `items`, with a progress bar on stderr if that is a terminal."""
    console = Terminal(stderr=True)
    return track(items, description, total, console=console, transient=True) if console.is_terminal else items


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar in the active display, or else on stderr if that is a terminal. Yield the setter of its count."""
    with ExitStack() as stack:
        progress = active_progress.get()
        if progress is None:
            console = Terminal(stderr=True)
            progress = Progress(console=console, transient=True, disable=not console.is_terminal)
            if console.is_terminal:
                stack.enter_context(progress)
        task_id = progress.add_task(description, total=total, status="")
        stack.callback(progress.remove_task, task_id)
        yield lambda count: progress.update(task_id, completed=count)
