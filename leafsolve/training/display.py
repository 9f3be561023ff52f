"""A run's progress output: a bar on a terminal, and plain lines elsewhere."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from leafsolve.base.terminal import Terminal, active_progress, format_number
from leafsolve.storage.run_files import is_metric
from leafsolve.training.job import Job

SPEED_ESTIMATE_SECONDS = 300  # the bar estimates the time left from this period, which must span two iterations


class Throughput(NamedTuple):
    """The recent speed of a run that counts tokens."""

    tokens_per_second: float
    remaining_seconds: float

    def format_rate(self) -> str:
        return f"  {self.tokens_per_second:,.0f} tokens/s"


def format_metrics(record: Mapping[str, Any]) -> str:
    """Format the metrics and the learning rate of `record`, with each metric's baseline in parentheses."""

    def format_entry(key: str) -> str:
        baseline = record.get(f"baseline_{key}")
        return f"{key} {format_number(record[key])}" + ("" if baseline is None else f" ({baseline:.3g})")

    return "  ".join(format_entry(key) for key in record if is_metric(key) or key == "lr")


def format_job_summary(job: Job) -> str:
    """Format the counts of parameters, iterations and training samples."""
    weights = [weight for weight in job.graph.parameters.values() if weight.param.learnable]
    trained_count = sum(weight.data.size for weight in weights if weight.is_trained)
    frozen_count = sum(weight.data.size for weight in weights if not weight.is_trained)
    frozen_note = f" ({frozen_count:,} more are frozen)" if frozen_count else ""
    return (
        f"{trained_count:,} parameters{frozen_note}, "
        f"{job.schedule.max_iter:,} iterations over {len(job.data.train):,} samples"
    )


class Display:
    """Prints a run's messages, records and progress, unless `quiet`."""

    def __init__(self, quiet: bool) -> None:
        terminal = Terminal(quiet=quiet)
        self.print_line = terminal.print_line
        self._is_interactive = terminal.is_terminal and not terminal.quiet
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(),
            console=terminal,
            transient=True,
            disable=not self._is_interactive,
            refresh_per_second=4,
            speed_estimate_period=SPEED_ESTIMATE_SECONDS,
        )
        self._task_id = self._progress.add_task("Compiling", total=None, status="")

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        """Show the progress bar within the block, on a terminal."""
        token = active_progress.set(self._progress)
        try:
            with self._progress if self._is_interactive else nullcontext():
                yield
        finally:
            active_progress.reset(token)

    def update_progress(
        self,
        iteration: int,
        max_iter: int,
        loss: float | None,
        learning_rate: float,
        throughput: Throughput | None = None,
    ) -> None:
        """Move the progress bar to `iteration`."""
        status = format_metrics(({} if loss is None else {"loss": loss}) | {"lr": learning_rate})
        status += throughput.format_rate() if throughput else ""
        self._progress.update(self._task_id, description="Training", completed=iteration, total=max_iter, status=status)

    def show_record(
        self, record: Mapping[str, Any], epoch: float, training_loss: float | None, throughput: Throughput | None = None
    ) -> None:
        """Print `record`. On a terminal the bar replaces training records, so validations show `training_loss`."""
        prefix = f"epoch {round(epoch, 1):<5g} iter {record['iter']:<7}"
        if not self._is_interactive:
            suffix = ""
            if throughput and record["phase"] == "train":
                suffix = f"{throughput.format_rate()}  {timedelta(seconds=round(throughput.remaining_seconds))} left"
            self.print_line(f"{prefix} {record['phase']:5} {format_metrics(record)}{suffix}")
        elif record["phase"] == "val":
            self.print_line(f"{prefix} train {format_number(training_loss or 0)}  val {format_metrics(record)}")
