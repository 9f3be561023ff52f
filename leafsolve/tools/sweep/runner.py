"""`sweep`: trains the pending runs of a plan."""

import gc
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from leafsolve.base.errors import InputError
from leafsolve.base.failures import DivergedError, Interrupted, describe_failure
from leafsolve.base.files import PathLike
from leafsolve.base.memoization import memoization_scope
from leafsolve.base.ranks import get_process_group
from leafsolve.base.terminal import Terminal, format_count
from leafsolve.config.document import format_assignments
from leafsolve.config.plugins import require_outside_plugin
from leafsolve.storage.sweep_files import Outcome, is_sweep, read_plan
from leafsolve.tools.compare.comparison import Comparison, ComparisonRow
from leafsolve.tools.compare.logs import RunLog
from leafsolve.tools.compare.settings import format_settings
from leafsolve.tools.sweep.directory import SweepDirectory
from leafsolve.tools.sweep.grid import AxisSpecs, build_overrides, parse_axes
from leafsolve.tools.sweep.planning import ConfigSource, SweepPlan, create_plan
from leafsolve.training.display import format_metrics
from leafsolve.training.run import train
from leafsolve.training.signals import SignalHandler

GC_THRESHOLD_SECONDS = 2.0  # after a longer run, a full garbage collection frees its buffers at negligible cost


@dataclass(frozen=True)
class Sweep:
    """The results of a sweep whose runs have all ended."""

    folder: Path
    results: list[dict[str, Any]]  # the rows of results.csv
    summary: Comparison

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def best(self) -> ComparisonRow | None:
        """The best combination, or None if no run finished."""
        return self.summary.best


def sweep(
    config: ConfigSource,
    over: AxisSpecs,
    out: PathLike,
    *,
    seeds: int | None = None,
    folds: int | None = None,
    device: str | int | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    quiet: bool = False,
) -> Sweep:
    """Train `config` with each combination of the values in `over`, for each seed and fold.

    Another call with the same `out`, later or concurrently in another process, trains the remaining runs.

    Args:
        config: The path of a config, or a config as a mapping.
        over: Lists of values by dotted key, or strings such as "solver.base_lr=1e-3,1e-2".
        out: The sweep's directory.
        seeds: The number of seeds, counting up from the config's.
        folds: The number of cross-validation folds.
        device: The device for every run, in place of the config's.
        overrides: Settings for every run, as values by dotted key or as KEY=VALUE strings.
        quiet: Whether to suppress progress output.
    """
    require_outside_plugin("sweeps")
    if get_process_group().size > 1:
        raise InputError("a sweep does not run under MPI: start it several times with one --out, to share its runs")
    terminal = Terminal(quiet=quiet)
    with memoization_scope():
        plan = create_plan(
            config,
            parse_axes(over),
            [*_list_split_overrides(Path(out)), *format_assignments(overrides)],
            seeds,
            folds,
            device,
        )
        directory = SweepDirectory(Path(out), plan)
        pending_count = len(directory.list_pending_runs())
        heading = f"Sweeping {format_count(len(plan.jobs), 'combination')} in {format_count(len(plan.runs), 'run')}"
        terminal.print_line(heading + (f", {pending_count:,} remaining" if pending_count < len(plan.runs) else ""))
        _train_pending_runs(directory, terminal, blocking=False)
        if locked_runs := directory.list_pending_runs():
            terminal.print_line(f"Waiting for {format_count(len(locked_runs), 'run')} in other processes")
            _train_pending_runs(directory, terminal, blocking=True)  # resumes the run of a process that dies
    return Sweep(directory.path, directory.write_results(), directory.write_summary())


def _list_split_overrides(directory: Path) -> list[str]:
    """Return the overrides with which a sweep in `directory` keeps its splits, if an earlier release began it."""
    if is_sweep(directory) and all(job["data"].get("split_duplicates") for job in read_plan(directory)["jobs"]):
        return ["data.split_duplicates=true"]
    return []


def _train_pending_runs(directory: SweepDirectory, terminal: Terminal, blocking: bool) -> None:
    """Train each pending run under its lock. Unless `blocking`, skip those that another process has locked."""
    for run_name in directory.list_pending_runs():
        with suppress(Timeout), directory.get_run_lock(run_name).acquire(blocking=blocking):
            if directory.is_pending(run_name):
                _execute_run(directory, run_name, terminal)


def _execute_run(directory: SweepDirectory, run_name: str, terminal: Terminal) -> None:
    """Train one run, then record and print its outcome."""
    start_time = time.perf_counter()
    run_directory = directory.path / run_name
    terminal.print_line(f"{run_name}  {format_settings(directory.plan.runs[run_name])}")
    SignalHandler.last_process_signal = 0
    outcome = _train_run(directory.plan, run_directory)
    directory.record_outcome(run_name, outcome)
    terminal.print_line(f"{' ' * len(run_name)}  {_format_outcome(outcome, run_directory)}")
    if SignalHandler.last_process_signal:
        raise Interrupted(SignalHandler.last_process_signal, directory.path)
    if time.perf_counter() - start_time > GC_THRESHOLD_SECONDS:
        gc.collect()


def _train_run(plan: SweepPlan, run_directory: Path) -> Outcome:
    overrides = build_overrides(plan.runs[run_directory.name], plan.fixed_overrides)
    try:
        train(plan.config, run_directory, resume=True, device=plan.device, overrides=overrides, quiet=True)
    except Exception as error:
        exit_status, message = describe_failure(error)
        if exit_status > 128:  # a library has wrapped Ctrl-C
            raise
        return Outcome("diverged" if isinstance(error, DivergedError) else "failed", message.strip())
    return Outcome("finished")


def _format_outcome(outcome: Outcome, run_directory: Path) -> str:
    """Return a finished run's best metrics, or else its error without the advice on divergence."""
    log = RunLog(run_directory, in_sweep=True)
    if log.is_rankable:
        return format_metrics(log.get_best_metrics(log.monitored_metric))
    cause = outcome.error.partition(". Lower solver.")[0]
    return f"failed: {cause}" if outcome.status == "failed" else cause
