"""Plans a sweep, and validates each combination before anything is written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike
from leafsolve.base.memoization import memoize
from leafsolve.config.document import Document, format_assignments, split_dotted_key
from leafsolve.config.options import remove_keys
from leafsolve.opencl.devices import choose_device
from leafsolve.storage.sweep_files import REPEAT_KEYS, Settings, remove_repeat_keys
from leafsolve.tools.compare.scales import create_no_common_metric_error, find_scale_difference
from leafsolve.tools.compare.settings import format_settings
from leafsolve.tools.dry_run import dry_run
from leafsolve.tools.sweep.grid import Axes, add_repeat_axes, build_overrides, get_key_path, list_run_settings
from leafsolve.training.config import read_config
from leafsolve.training.job import Job, resolve_config_path

ConfigSource = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class SweepPlan:
    config: ConfigSource
    fixed_overrides: list[str]  # applied to every run
    device: str | int | None
    runs: dict[str, Settings]  # by directory name
    jobs: list[dict[str, Any]]  # the resolved config of each combination, which identifies the sweep


def create_plan(
    config: ConfigSource,
    axes: Axes,
    overrides: Sequence[str],
    seed_count: int | None,
    fold_count: int | None,
    device: str | int | None,
) -> SweepPlan:
    """Return the plan of a sweep, or raise `InputError` for its first invalid combination."""
    _validate_overrides(overrides, axes, fold_count)
    config_path = resolve_config_path(config)
    if config_path:
        Document.from_file(config_path)  # so that a syntax error is not attributed to a combination
    first_combination = remove_repeat_keys({key: values[0] for key, values in axes.items()})
    with _combination_error_context(first_combination):
        first_config, _ = read_config(config_path or config, build_overrides(first_combination, overrides))
    fixed_overrides = list(overrides)
    if fold_count:
        if first_config.data.has_validation_source or "data.val" in axes:
            raise InputError("--folds splits the training data, but data.val sets the validation data: remove one")
        fixed_overrides += [f"data.folds={fold_count}", "data.val=null"]

    run_settings = list_run_settings(add_repeat_axes(axes, first_config.seed, seed_count, fold_count))
    has_explicit_repeats = any(key in axes for key in REPEAT_KEYS)
    jobs = []
    all_have_metrics = True
    for settings in run_settings:
        is_repeat = any(settings.get(key) != run_settings[0].get(key) for key in REPEAT_KEYS)
        with _combination_error_context({key: settings[key] for key in axes}):
            if not is_repeat:
                job = Job(config, build_overrides(settings, fixed_overrides), device)
                jobs.append(_validate_job(job))
                all_have_metrics &= _has_metrics(job)
            elif has_explicit_repeats and remove_repeat_keys(settings) == first_combination:
                read_config(config_path or config, build_overrides(settings, fixed_overrides))
    metric = "accuracy" if all_have_metrics else "loss"  # accuracy stands for any metric that is not a loss
    if find_scale_difference(jobs, metric, is_error=not all_have_metrics):
        raise create_no_common_metric_error(jobs)
    digit_count = max(len(str(len(run_settings))), 3)
    runs = {f"run-{number:0{digit_count}}": settings for number, settings in enumerate(run_settings, 1)}
    return SweepPlan(config, fixed_overrides, device, runs, jobs)


def _validate_overrides(overrides: Sequence[str], axes: Axes, fold_count: int | None) -> None:
    """Raise `InputError` if `overrides` conflict with the keys that the sweep sets."""
    swept_keys = [*axes, "data.folds", "data.fold"] if fold_count else list(axes)
    for assignment in overrides:
        if get_key_path(assignment) in map(split_dotted_key, swept_keys):
            raise InputError(f"--set {assignment}: the sweep sets that key itself")
    assigned_keys = {*axes, *(".".join(get_key_path(assignment)) for assignment in overrides)}
    if {"train.epochs", "train.max_iter"} <= assigned_keys:
        raise InputError("train.epochs and train.max_iter both set the length of a run: remove one")


def _validate_job(job: Job) -> dict[str, Any]:
    """Dry-run `job`, and return what its results depend on: its config and data digests, without device or paths."""
    memoize("dry_runs", remove_keys(job.resolved_config, ["base_lr"]), partial(dry_run, job))
    choose_device(job.config.device)
    path_keys = ["train", "val"] if job.config.data.has_validation_source else ["train"]
    data = remove_keys(job.resolved_config["data"], path_keys) | {"rows": job.identity["data"]["digests"]}
    return {**remove_keys(job.resolved_config, ["device"]), "data": data}


def _has_metrics(job: Job) -> bool:
    """Return whether `job` has validation that reports more than losses."""
    if not job.data.val:
        return False
    has_metric_layer = None in job.graph.criterion_weights.values()
    return has_metric_layer or bool(job.task.create_metrics(job.graph, job.data.preprocessing, job.data.val, job.ranks))


@contextmanager
def _combination_error_context(settings: Settings) -> Iterator[None]:
    """Add the combination `settings` to the message of an `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for assignment in format_assignments(settings):
            message = message.replace(f"--set {assignment}:", f"--over {assignment}:")
        type_keys = [key for key in settings if key.endswith(".type")]
        lines = [message]
        if settings:
            lines.append(f"The invalid combination is {format_settings(settings)}. Nothing was trained.")
        if type_keys and "unknown option" in message:
            example = f"{type_keys[0].removesuffix('.type')}={{type: A, option: 1}},{{type: B}}"
            lines.append(f"To give each type its own options, write --over '{example}'")
        raise InputError("\n".join(lines)) from None
