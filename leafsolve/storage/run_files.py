"""Reads the files of a run directory that other commands need: its log, its metrics' directions and its data paths."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.base.files import compute_fingerprints, validate_output_path, write_atomically
from leafsolve.config.document import Document
from leafsolve.storage.migrations import infer_minimized_metrics

BEST_RESULTS_FILE = "best.json"  # the best model's validation results
MINIMIZED_METRICS_FILE = "minimized.json"  # the names of the metrics for which lower is better
NORM_TYPES = ("weight_norm", "gradient_norm", "update_norm")  # each is logged as `<norm type>/<layer>`
BOOKKEEPING_KEYS = ("phase", "iter", "samples", "seconds", "lr", "tokens", "threshold")


def is_metric(key: str) -> bool:
    """Return whether `key` of a log record is a loss or a metric of the model."""
    is_norm = key.partition("/")[0] in NORM_TYPES
    return not (key in BOOKKEEPING_KEYS or is_norm or key.startswith("baseline_"))


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the records of the log at `path`, or in the run directory `path`, without an incomplete last line."""
    log_path = path / "metrics.jsonl" if path.is_dir() else path
    try:
        return [dict(json.loads(line)) for line in log_path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{log_path}: is not the log of a run ({error})") from error


def write_best_results(run_directory: Path, results: Mapping[str, Any]) -> None:
    write_atomically(run_directory / BEST_RESULTS_FILE, json.dumps(results).encode())


def read_best_results(run_directory: Path) -> dict[str, Any]:
    """Return the validation results of the run's best model, or {} if they cannot be read."""
    with suppress(OSError, ValueError):
        return dict(json.loads((run_directory / BEST_RESULTS_FILE).read_bytes()))
    return {}


def write_minimized_metrics(run_directory: Path, names: list[str]) -> None:
    write_atomically(run_directory / MINIMIZED_METRICS_FILE, json.dumps(names).encode())


def read_minimized_metrics(run_directory: Path, config: Mapping[str, Any], logged_keys: Iterable[str]) -> set[str]:
    """Return the metrics that the run minimized. If it has no record, they are inferred from its config and log."""
    path = run_directory / MINIMIZED_METRICS_FILE
    if not path.exists():
        return infer_minimized_metrics(config, logged_keys)
    try:
        return set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: is not a list of metric names ({error})") from error


def validate_run_output_path(out: Path, run: Path, *inputs: Path) -> None:
    """Raise an InputError if `out` is one of `inputs`, or data of `run`, which is a run directory or a file in one."""
    data_paths = _list_data_paths(run if run.is_dir() else run.parent) if out.exists() else []
    fingerprints = [fingerprint for path in data_paths for fingerprint in compute_fingerprints(path)]
    validate_output_path(out, [run, *inputs], fingerprints)


def _list_data_paths(run_directory: Path) -> list[str]:
    """Return the data files that the directory's resolved config names, or none if it has no such config."""
    try:
        options = Document.from_file(run_directory / "config.yaml").data["data"]
        values = [options.get(key) for key in ("train", "val", "mean")]
    except (InputError, KeyError, TypeError, AttributeError):
        return []
    return [value for value in values if isinstance(value, str) and os.path.isabs(value)]
