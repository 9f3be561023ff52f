"""Prints a comparison of runs, and the summary of a sweep."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from leafsolve.base.terminal import format_number, warn
from leafsolve.cli.common import print_line
from leafsolve.cli.reports import show_table
from leafsolve.tools.compare.comparison import Comparison, ComparisonRow, MetricSummary
from leafsolve.tools.compare.settings import format_settings, format_value

if TYPE_CHECKING:
    from leafsolve.tools.sweep.runner import Sweep


def _format_metric(summary: MetricSummary | None) -> str:
    if summary is None:
        return ""
    return format_number(summary.mean) + ("" if summary.std is None else f" ± {summary.std:.2g}")


def _format_runs(row: ComparisonRow) -> str:
    """Format the first run of `row`, the number of further runs, and the statuses other than finished."""
    first_run, *other_runs = row.runs
    text = f"{first_run} +{len(other_runs)}" if other_runs else str(first_run)
    status_counts = Counter(status for status in row.runs.values() if status != "finished")
    statuses = ", ".join(f"{count} {status}" if other_runs else status for status, count in status_counts.items())
    return f"{text} ({statuses})" if statuses else text


def show_comparison(comparison: Comparison) -> None:
    """Print a row for each group of runs, with the settings that differ and the best metrics."""
    rows, ranking_metric = comparison.rows, comparison.score
    setting_keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    has_repeats = any(row.ranked_run_count > 1 for row in rows)
    all_metric_names = dict.fromkeys([ranking_metric, *(name for row in rows for name in row.scores)])
    metric_names = list(all_metric_names)[: 2 if has_repeats else 4]
    cells = (
        [
            _format_runs(row),
            *(format_value(row.settings[key]) if key in row.settings else "" for key in setting_keys),
            *(_format_metric(row.scores.get(name)) for name in metric_names),
            "-" if row.iterations is None else f"{row.iterations:,.0f}",
            "-" if row.seconds is None else f"{row.seconds:,.{3 if row.seconds < 1 else 1}f}",
        ]
        for row in rows
    )
    show_table(["run", *setting_keys, *metric_names, "steps", "seconds"], cells, text_columns=1 + len(setting_keys))
    if comparison.best and comparison.target is not None:
        print_line(
            f"Metrics are at each run's best {ranking_metric}. "
            f"Steps and seconds are to {ranking_metric} {format_number(comparison.target)}."
        )
    if has_repeats:
        print_line(
            "Over seeds and folds, metrics are the mean ± the standard deviation, and steps and seconds the median."
        )


def show_sweep(sweep: Sweep) -> None:
    """Print the comparison of a sweep's combinations, and the best one."""
    print_line("")
    show_comparison(sweep.summary)
    best, results_path = sweep.best, sweep.folder / "results.csv"
    if not best:
        warn(f"no run finished: {results_path} has each error")
        return
    metric_name = sweep.summary.score
    settings = format_settings(best.settings) or "the only combination"
    run_path = next(path for path, status in best.runs.items() if status == "finished")
    print_line(f"Best: {settings}, with {metric_name} {_format_metric(best.scores[metric_name])}")
    print_line(f"Its config is {run_path / 'config.yaml'}. Each run has a row in {results_path}")
