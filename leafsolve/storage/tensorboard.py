"""Writes a run's log as TensorBoard events."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leafsolve.base.errors import require_extra


@contextmanager
def open_tensorboard_log(run_directory: Path, iteration: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a callback that writes a record. Existing events after `iteration` are purged, as a resume needs."""
    with require_extra("tensorboard"):
        from tensorboardX import SummaryWriter

    with SummaryWriter(
        str(run_directory.absolute() / "tensorboard"), purge_step=iteration + 1, flush_secs=10
    ) as writer:

        def write_record(record: Mapping[str, Any]) -> None:
            for key in record.keys() - {"phase", "iter", "samples", "seconds"}:
                writer.add_scalar(f"{record['phase']}/{key}", record[key], record["iter"])

        yield write_record
