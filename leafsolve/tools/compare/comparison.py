"""`compare`: the best metrics of several runs, and the iterations and time that each took to reach a target."""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from leafsolve.base.errors import InputError, format_suggestion
from leafsolve.base.files import PathLike
from leafsolve.storage.sweep_files import Settings, Status
from leafsolve.tools.compare.logs import RunGroup, RunLog, read_groups
from leafsolve.tools.compare.scales import choose_comparable_metric, find_scale_difference


class MetricSummary(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation; None for a single value

    @staticmethod
    def from_values(values: Sequence[float]) -> "MetricSummary":
        return MetricSummary(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class ComparisonRow:
    """One run, or the seeds and folds of one combination."""

    settings: Settings  # those in which it differs from other rows
    runs: dict[Path, Status]
    ranked_run_count: int  # the runs that contribute to the fields below
    scores: dict[str, MetricSummary]  # at each run's best validation
    iterations: float | None  # the median to reach the target; None unless most runs reach it
    seconds: float | None

    @property
    def has_failures(self) -> bool:
        """Whether any of its runs diverged or failed."""
        return any(status in ("diverged", "failed") for status in self.runs.values())


@dataclass(frozen=True)
class Comparison:
    score: str  # the name of the ranking metric
    target: float | None
    rows: list[ComparisonRow]  # the best first; rows with failures come after all others

    @property
    def best(self) -> ComparisonRow | None:
        return next((row for row in self.rows if row.ranked_run_count), None)


def compare(runs: Iterable[PathLike] | PathLike, score: str | None = None, target: float | None = None) -> Comparison:
    """Rank runs, or the combinations of sweeps.

    Args:
        runs: One or several run directories, sweep directories or metrics files.
        score: The metric to rank by. The default is the one that all runs monitored, or else the loss. If its
            scale differs between the runs, it is a metric whose scale does not, such as accuracy.
        target: The value of `score` to report iterations and seconds for. The default is the best value that more
            than half of the runs reach.
    """
    paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else list(map(Path, runs))
    return rank_groups(read_groups(paths, pool_repeats=False), score, target)


def rank_groups(groups: Sequence[RunGroup], metric: str | None = None, target: float | None = None) -> Comparison:
    """Return a row for each group, sorted by `metric`. The defaults are those of `compare`."""
    logs = [log for group in groups for log in group.runs if log.is_rankable]
    metric = _select_metric(logs, metric) if logs else metric or "loss"
    sign = logs[0].get_sign(metric) if logs else 1
    if target is None and logs:
        target = sign * statistics.median_high(sign * log.find_best_record(metric)[metric] for log in logs)
    elif target is not None and not math.isfinite(target):
        raise InputError(f"target should be a finite number, not {target}")

    def get_sort_key(row: ComparisonRow) -> tuple[bool, float]:
        return (row.has_failures, sign * row.scores[metric].mean) if row.ranked_run_count else (True, math.inf)

    rows = [_summarize_group(group, metric, target or 0) for group in groups]
    return Comparison(metric, target, sorted(rows, key=get_sort_key))


def _select_metric(logs: Sequence[RunLog], requested: str | None) -> str:
    """Return `requested`, or the default metric. All of `logs` have it, on one scale."""
    monitored_metrics = {log.monitored_metric for log in logs}
    metric = requested or (monitored_metrics.pop() if len(monitored_metrics) == 1 else "loss")
    for log in logs:
        if metric not in log.metric_names:
            raise InputError(f"{log.path}: has no metric '{metric}' {format_suggestion(metric, log.metric_names)}")
    configs = [log.config for log in logs]
    shared_names = [name for name in logs[0].metric_names if all(name in log.metric_names for log in logs)]
    error_names = [name for name in shared_names if logs[0].get_sign(name) > 0]
    if not (difference := find_scale_difference(configs, metric, metric in error_names)):
        return metric
    comparable_metric = choose_comparable_metric(configs, shared_names, error_names)
    if requested:
        raise InputError(
            f"the runs differ in {difference}, which changes the scale of {metric}: pass --score {comparable_metric}"
        )
    return comparable_metric


def _summarize_group(group: RunGroup, metric: str, target: float) -> ComparisonRow:
    logs = [log for log in group.runs if log.is_rankable]
    values_by_metric: dict[str, list[float]] = {}
    iterations, seconds = [], []  # of the runs that reach the target
    for log in logs:
        for name, value in log.get_best_metrics(metric).items():
            values_by_metric.setdefault(name, []).append(value)
        if (iteration := log.find_target_iteration(metric, target)) is not None:
            iterations.append(iteration)
            seconds.append(log.interpolate_seconds(iteration))
    ended_count = sum(log.status != "pending" for log in group.runs)
    return ComparisonRow(
        settings=group.settings,
        runs={log.path: log.status for log in group.runs},
        ranked_run_count=len(logs),
        scores={name: MetricSummary.from_values(values) for name, values in values_by_metric.items()},
        iterations=_compute_censored_median(iterations, ended_count),
        seconds=_compute_censored_median(seconds, ended_count),
    )


def _compute_censored_median(values: Sequence[float], total_count: int) -> float | None:
    """Return the median of `values` padded with infinity to `total_count`, or None if it is infinite."""
    if 2 * len(values) <= total_count:
        return None
    return statistics.median([*values, *[math.inf] * (total_count - len(values))])
