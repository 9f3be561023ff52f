"""The files in a sweep directory: the plan of its runs, and the outcome of each run."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.storage.migrations import migrate_resolved_config

PLAN_FILE = "sweep.json"
OUTCOME_FILE = "outcome.json"
REPEAT_KEYS = ("seed", "data.fold")  # runs that differ only in these keys are repeats of one experiment

Settings = dict[str, Any]  # config values by dotted key
Status = Literal["finished", "diverged", "failed", "pending", "unfinished"]  # only a standalone run is "unfinished"


class Outcome(NamedTuple):
    status: Status
    error: str = ""


def is_sweep(directory: Path) -> bool:
    return (directory / PLAN_FILE).is_file()


def remove_repeat_keys(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in REPEAT_KEYS}


def read_plan(sweep_directory: Path) -> dict[str, Any]:
    """Return `runs`, each run's settings by directory name, and `jobs`, each combination's resolved config."""
    path = sweep_directory / PLAN_FILE
    try:
        plan = json.loads(path.read_bytes())
        runs = {name: dict(settings) for name, settings in plan["runs"].items()}
        return {"runs": runs, "jobs": [migrate_resolved_config(job) for job in plan["jobs"]]}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: is not the plan of a sweep ({error})") from error


def read_outcome(run_directory: Path) -> Outcome:
    """Return the outcome of a run, which is "pending" if its outcome file is missing or corrupt."""
    try:
        return Outcome(**json.loads((run_directory / OUTCOME_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return Outcome("pending")
