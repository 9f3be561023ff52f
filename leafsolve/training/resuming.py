"""Compares a job with the checkpoint that it resumes, and rejects the changes that would falsify the run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.base.tensor_files import find_tensor_mismatches
from leafsolve.config.options import remove_keys
from leafsolve.layers import Layer
from leafsolve.net.signatures import validate_signatures
from leafsolve.storage.migrations import compare_data_without_digests
from leafsolve.training.job import Job
from leafsolve.training.state import Snapshot

LOSS_OPTIONS = ("loss_weight", "label_smoothing", "class_weights")
SOURCE_OPTIONS = ("model", "ignore")  # of a Pretrained layer
HYPERPARAMETERS = (
    "lr_mult",
    "decay_mult",
    "params",
    "dtype",
    "frozen",
    "sync",
    "momentum",
    "ratio",
    *LOSS_OPTIONS,
    *SOURCE_OPTIONS,
)
METRIC_OPTIONS = ("label_mean", "label_std", "monitor", "positive_class", "threshold")
VALIDATION_CHANGE_PATTERN = re.compile(rf"[\w.]*\.({'|'.join(LOSS_OPTIONS + METRIC_OPTIONS)}):|data\.threshold\.")


class DataChanges(NamedTuple):
    """Whether the samples of each split differ from a checkpoint's."""

    train: bool
    val: bool


def find_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yield a line `dotted.path: old -> new` for each value that differs between two configs."""
    if isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old + new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from find_differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path}: {'unset' if old is None else old} -> {'unset' if new is None else new}"


def compare_data(saved: Mapping[str, Any], job: Job) -> DataChanges:
    """Compare the samples of `job` with those that the checkpoint description `saved` records."""
    saved_digests = saved["data"]["digests"]
    if saved_digests is None:
        return DataChanges(*compare_data_without_digests(saved, job.resolved_config, job.data.train))
    digests = job.identity["data"]["digests"]
    return DataChanges(saved_digests["train"] != digests["train"], saved_digests["val"] != digests["val"])


def has_validation_changed(saved: Mapping[str, Any], job: Job) -> bool:
    """Return whether validation has other samples, loss options or metric options than in the checkpoint."""
    differences = find_differences(saved["config"], job.resolved_config)
    return any(map(VALIDATION_CHANGE_PATTERN.match, differences)) or compare_data(saved, job).val


def validate_resume(run_path: Path, saved: Mapping[str, Any], snapshot: Snapshot, job: Job) -> list[str]:
    """Raise an InputError if `job` cannot resume a checkpoint, and otherwise return a line for each change.

    Args:
        run_path: The run directory, for messages.
        saved: The checkpoint's description.
        snapshot: The checkpoint's counters and tensors.
        job: The job that resumes it.
    """
    if differences := list(find_differences(_get_structure(saved), _get_structure(job.identity))):
        raise InputError(
            f"{run_path}: cannot resume with another net, solver type or kind of data ({'; '.join(differences[:3])}). "
            "To start a new run from its weights, set train.weights to its model"
        )
    validate_signatures(run_path, job.graph, saved["signatures"])
    data_changes = compare_data(saved, job)
    if job.config.data.validation_fraction:
        _require_same_split(run_path, saved["config"], job.resolved_config, data_changes)
    iteration, max_iter = snapshot.counters.iteration, job.schedule.max_iter
    if iteration > max_iter:
        raise InputError(f"{run_path}: is at iteration {iteration}, past the config's {max_iter}")
    if mismatches := find_tensor_mismatches(snapshot.get_group("net"), job.graph.parameter_shapes):
        raise InputError(f"{run_path}: cannot resume with another net ({'; '.join(mismatches)})")
    changed_splits = {"the training rows": data_changes.train, "the validation rows": data_changes.val}
    return [
        *find_differences(saved["config"], job.resolved_config),
        *find_differences(saved["data"]["rows"], job.identity["data"]["rows"], "data.rows"),
        *(name for name, is_changed in changed_splits.items() if is_changed),
    ]


def _require_same_split(
    run_path: Path, old_config: Mapping[str, Any], new_config: Mapping[str, Any], data_changes: DataChanges
) -> None:
    """Reject a change that would hold out other samples of the training data."""
    old_data, new_data = old_config["data"], new_config["data"]
    changes = {
        "seed": old_config["seed"] != new_config["seed"],
        "val": old_data.get("val") != new_data.get("val"),
        "fold": any(old_data.get(key) != new_data.get(key) for key in ("folds", "fold")),
        "set of rows": any(data_changes),
    }
    for name, is_changed in changes.items():
        if is_changed:
            raise InputError(
                f"{run_path}: cannot resume with another {name}, which would hold out rows that it has trained on: "
                "revert the change, or set data.val to a path or 0"
            )


def _get_structure(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts of a job's description that may not change on resume."""
    config = description["config"]
    layers = remove_keys([_fill_layer_defaults(layer) for layer in config["net"]], HYPERPARAMETERS)
    return {
        "net": _remove_empty_mappings(layers),
        "solver": _get_solver_types(config["solver"]),
        "data": {key: description["data"][key] for key in ("shapes", "classes", "columns")},
    }


def _fill_layer_defaults(layer: dict[str, Any]) -> dict[str, Any]:
    """Add the options that an earlier release or plug-in lacked. A layer that no longer parses is left as it is."""
    try:
        return Layer.from_config(remove_keys(layer, ["params"])).to_config()
    except InputError:
        return layer


def _get_solver_types(solver: Mapping[str, Any]) -> dict[str, Any]:
    """Return the type of `solver` and, recursively, those of its inner solvers."""
    inner_solvers = {"solver": solver.get("solver")}
    if isinstance(solver.get("solvers"), dict):
        inner_solvers |= solver["solvers"]
    inner_types = {key: _get_solver_types(inner) for key, inner in inner_solvers.items() if isinstance(inner, dict)}
    return {"type": solver.get("type")} | inner_types


def _remove_empty_mappings(config: Any) -> Any:
    """Return `config` without empty mappings, such as an entry of `sublayers` that set only hyperparameters."""
    if isinstance(config, dict):
        pruned = {key: _remove_empty_mappings(value) for key, value in config.items()}
        return {key: value for key, value in pruned.items() if value != {}}
    return list(map(_remove_empty_mappings, config)) if isinstance(config, list) else config
