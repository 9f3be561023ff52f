"""Reads the logs of runs, and groups the runs that repeat one experiment."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.config.document import Document
from leafsolve.storage.run_files import is_metric, read_metrics, read_minimized_metrics
from leafsolve.storage.sweep_files import Settings, is_sweep, read_outcome, read_plan, remove_repeat_keys
from leafsolve.tools.compare.settings import find_differing_settings

Record = dict[str, Any]  # one line of metrics.jsonl


class RunLog:
    """The metrics, config and status of one run."""

    def __init__(self, path: Path, in_sweep: bool = False) -> None:
        """`path` is a run directory or its metrics file. A run `in_sweep` may not have logged anything yet."""
        self.path = path
        self.directory = path.parent if path.is_file() else path
        self.records = [] if in_sweep and not (path / "metrics.jsonl").exists() else read_metrics(path)
        self.status = read_outcome(self.directory).status
        if self.status == "pending" and not in_sweep:
            self.status = "finished" if (self.directory / "model.safetensors").exists() else "unfinished"

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved config, or an empty one if the run has none."""
        path = self.directory / "config.yaml"
        config = Document.from_file(path).data if path.exists() else {}
        if not (isinstance(config, dict) and isinstance(config.get("train", {}), dict)):
            raise InputError(f"{path}: is not the config of a run")
        return config

    @cached_property
    def evaluations(self) -> list[Record]:
        """The validation records, or the training records if there are none."""
        return self.select_records("val", "loss") or self.select_records("train", "loss")

    @cached_property
    def _minimized_metrics(self) -> set[str]:
        logged_keys = (key for record in self.records for key in record)
        return read_minimized_metrics(self.directory, self.config, logged_keys)

    @property
    def is_rankable(self) -> bool:
        """Whether the run is compared with others. A sweep's run must have finished."""
        return self.status in ("finished", "unfinished") and bool(self.evaluations)

    @property
    def metric_names(self) -> list[str]:
        return list(filter(is_metric, self.evaluations[-1]))

    @property
    def monitored_metric(self) -> str:
        """The metric that selected the best model. A net's only loss is logged as `loss`, whatever its name."""
        name: str = self.config.get("train", {}).get("monitor", "loss")
        return name if name in self.metric_names else "loss"

    @property
    def iteration_count(self) -> int:
        return int(self.records[-1]["iter"])

    def select_records(self, phase: str, key: str) -> list[Record]:
        return [record for record in self.records if record.get("phase") == phase and key in record]

    def get_sign(self, metric: str) -> int:
        """Return 1 if a lower `metric` is better, and -1 otherwise."""
        return 1 if metric in self._minimized_metrics else -1

    def find_best_record(self, metric: str) -> Record:
        """Return the evaluation with the best `metric`, breaking ties by the lower loss."""
        sign = self.get_sign(metric)
        records = (record for record in self.evaluations if metric in record)
        return min(records, key=lambda record: (sign * record[metric], record["loss"]))

    def get_best_metrics(self, metric: str) -> dict[str, float]:
        """Return all metrics of the evaluation with the best `metric`."""
        return {key: value for key, value in self.find_best_record(metric).items() if is_metric(key)}

    def find_target_iteration(self, metric: str, target: float) -> int | None:
        """Return the first iteration at which `metric` is at least as good as `target`, if there is one."""
        sign = self.get_sign(metric)
        for record in self.evaluations:
            if metric in record and sign * record[metric] <= sign * target:
                return int(record["iter"])
        return None

    def interpolate_seconds(self, iterations: Any) -> Any:
        """Return the elapsed time at one or several `iterations`. Only training records have a time."""
        timed_records = self.select_records("train", "seconds")
        timed_iterations = [0, *(record["iter"] for record in timed_records)]
        seconds = [0.0, *(record["seconds"] for record in timed_records)]
        return np.interp(iterations, timed_iterations, seconds).tolist()


class RunGroup(NamedTuple):
    settings: Settings  # those in which it differs from other groups
    runs: list[RunLog]


def read_groups(paths: Sequence[Path], pool_repeats: bool) -> list[RunGroup]:
    """Read the runs and sweeps at `paths`.

    Runs that differ only in seed or fold form one group if they belong to one sweep, or if `pool_repeats` is set.
    """
    if not paths:
        raise InputError("name at least one run or sweep")
    paths = list({path.resolve(): path for path in paths}.values())
    if len(paths) == 1 and is_sweep(paths[0]):
        return _group_repeats(_read_sweep_runs(paths[0]))
    logs_by_path = {
        path: [log for _, log in _read_sweep_runs(path) if log.config] if is_sweep(path) else [RunLog(path)]
        for path in paths
    }
    all_logs = [log for logs in logs_by_path.values() for log in logs]
    settings = dict(zip(all_logs, find_differing_settings([log.config for log in all_logs]), strict=True))
    if pool_repeats:
        return _group_repeats((settings[log], log) for log in all_logs)
    groups = []
    for path, logs in logs_by_path.items():
        if is_sweep(path):
            groups += _group_repeats((settings[log], log) for log in logs)
        else:
            groups.append(RunGroup(settings[logs[0]], logs))
    return groups


def _read_sweep_runs(directory: Path) -> list[tuple[Settings, RunLog]]:
    runs = read_plan(directory)["runs"]
    return [(settings, RunLog(directory / name, in_sweep=True)) for name, settings in runs.items()]


def _group_repeats(runs: Iterable[tuple[Settings, RunLog]]) -> list[RunGroup]:
    """Group runs across seeds and folds. Runs with identical settings stay apart: they differ outside their configs."""
    groups: dict[tuple[str, int], RunGroup] = {}
    occurrences = Counter[str]()
    for settings, log in runs:
        shared_settings = remove_repeat_keys(settings)
        group_key = repr(shared_settings), occurrences[repr(settings)]
        groups.setdefault(group_key, RunGroup(shared_settings, [])).runs.append(log)
        occurrences[repr(settings)] += 1
    return list(groups.values())
