"""A sweep's output directory, which several processes may share: its plan, locks and result tables."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from leafsolve.base.csv_fields import escape_csv_field
from leafsolve.base.errors import InputError
from leafsolve.base.files import write_atomically
from leafsolve.storage.run_directory import RESULT_NAMES
from leafsolve.storage.sweep_files import OUTCOME_FILE, PLAN_FILE, Outcome, is_sweep, read_outcome, read_plan
from leafsolve.tools.compare.comparison import Comparison, ComparisonRow, compare
from leafsolve.tools.compare.logs import RunLog
from leafsolve.tools.compare.settings import format_value
from leafsolve.tools.sweep.planning import SweepPlan
from leafsolve.training.resuming import find_differences

RESULTS_FILE = "results.csv"
SUMMARY_FILE = "summary.csv"


class SweepDirectory:
    def __init__(self, path: Path, plan: SweepPlan) -> None:
        """Create the directory, or reopen it if it holds the same plan. Failed runs become pending again."""
        self.path = path
        self.plan = plan
        self._final_rows: dict[str, dict[str, Any]] = {}  # of the runs that will not be retried
        if path.exists() and not path.is_dir():
            raise InputError(f"{path}: is a file, so it cannot be the sweep's directory")
        conflicts = [name for name in (*RESULT_NAMES, RESULTS_FILE, SUMMARY_FILE, *plan.runs) if (path / name).exists()]
        if conflicts and not is_sweep(path):
            raise InputError(f"{path}: holds {conflicts[0]}, but is not a sweep: choose another directory (--out)")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")
        plan_json = json.dumps({"runs": plan.runs, "jobs": plan.jobs})
        with self._lock:
            if is_sweep(path):
                self._require_same_plan(read_plan(path), json.loads(plan_json))
            else:
                write_atomically(path / PLAN_FILE, plan_json.encode())
            for name in plan.runs:
                if read_outcome(path / name).status == "failed":
                    (path / name / OUTCOME_FILE).unlink()

    def _require_same_plan(self, saved_plan: Mapping[str, Any], new_plan: Mapping[str, Any]) -> None:
        if saved_plan == new_plan:
            return
        changes = [
            *find_differences(_format_axes(saved_plan), _format_axes(new_plan)),
            *find_differences(saved_plan["jobs"], new_plan["jobs"]),
        ]
        change = changes[0].lstrip("0123456789.") if changes else "another order"  # without the job's index
        cause = "other data" if change.startswith("data.rows.") else change
        raise InputError(
            f"{self.path}: holds another sweep ({cause}): repeat its command to resume it, "
            "or choose another directory (--out)"
        )

    def is_pending(self, run_name: str) -> bool:
        return read_outcome(self.path / run_name).status == "pending"

    def list_pending_runs(self) -> list[str]:
        return list(filter(self.is_pending, self.plan.runs))

    def get_run_lock(self, run_name: str) -> BaseFileLock:
        """Return the lock that a process holds while it trains a run. The OS releases it if the process dies."""
        (self.path / run_name).mkdir(exist_ok=True)
        return FileLock(self.path / run_name / ".claim")

    def record_outcome(self, run_name: str, outcome: Outcome) -> None:
        write_atomically(self.path / run_name / OUTCOME_FILE, json.dumps(outcome._asdict()).encode())
        self.write_results()

    def write_results(self) -> list[dict[str, Any]]:
        """Write and return one row for each run that has ended, in any process."""
        with self._lock:
            rows = [row for name in self.plan.runs if (row := self._get_result_row(name))]
            columns = dict.fromkeys(key for row in rows for key in row if key != "error")
            _write_csv(self.path / RESULTS_FILE, [*columns, "error"], rows)
        return rows

    def _get_result_row(self, run_name: str) -> dict[str, Any] | None:
        """Return a run's row of results.csv, or None if the run is pending."""
        if run_name in self._final_rows:
            return self._final_rows[run_name]
        outcome = read_outcome(self.path / run_name)
        if outcome.status == "pending":
            return None
        row = {"run": run_name, **self.plan.runs[run_name], "status": outcome.status}
        if outcome.status == "finished":
            log = RunLog(self.path / run_name)
            row["iterations"] = log.iteration_count
            row["seconds"] = log.interpolate_seconds(log.iteration_count)
            row["best_iteration"] = log.find_best_record(log.monitored_metric)["iter"]
            row |= log.get_best_metrics(log.monitored_metric)
        row["error"] = outcome.error
        if outcome.status != "failed":
            self._final_rows[run_name] = row
        return row

    def write_summary(self) -> Comparison:
        """Write one row for each combination, the best first, and return the comparison."""
        comparison = compare(self.path)
        rows = [_build_summary_row(row) for row in comparison.rows]
        columns = list(dict.fromkeys(key for row in rows for key in row))
        with self._lock:
            _write_csv(self.path / SUMMARY_FILE, columns, rows)
        return comparison


def _format_axes(plan: Mapping[str, Any]) -> dict[str, str]:
    """Return the distinct values of each swept key, as `--over` lists them."""
    runs = list(plan["runs"].values())
    return {key: ",".join(dict.fromkeys(format_value(run[key]) for run in runs)) for key in runs[0]}


def _build_summary_row(row: ComparisonRow) -> dict[str, Any]:
    cells = row.settings | {"runs": len(row.runs), "finished": row.ranked_run_count}
    for metric, summary in row.scores.items():
        cells[f"{metric}_mean"] = summary.mean
        cells[f"{metric}_std"] = summary.std
    return cells


def _format_cell(value: Any) -> str:
    if value is None or value == "":
        return ""
    return repr(value) if type(value) in (int, float) else escape_csv_field(format_value(value))


def _write_csv(path: Path, columns: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
    table: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    text = "".join(",".join(map(_format_cell, cells)) + "\n" for cells in table)
    write_atomically(path, text.encode())
