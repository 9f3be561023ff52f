"""Expands `--over`, `--seeds` and `--folds` into the settings of each run."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from leafsolve.base.errors import InputError
from leafsolve.config.document import format_assignments, parse_argument, split_assignment, split_dotted_key
from leafsolve.config.options import to_plain_data
from leafsolve.storage.sweep_files import REPEAT_KEYS, Settings
from leafsolve.tools.compare.settings import format_value

MAX_RUNS = 10_000
NUMBER_PATTERN = r"\s*([-+]?\.?\d[\d.]*(?:[eE][-+]?\d+)?)\s*"
RANGE_PATTERN = rf"{NUMBER_PATTERN}((:|\.\.){NUMBER_PATTERN})+"  # also matches malformed ranges, to report them

AxisSpecs = Mapping[str, Any] | Iterable[str]  # values by key, or strings such as KEY=A,B
Axes = dict[str, list[Any]]  # the values of each swept key


def parse_axes(over: AxisSpecs) -> Axes:
    """Return the distinct values of each key in `over`, with ranges expanded."""
    if isinstance(over, Mapping):
        specs = list(over.items())
    else:
        specs = [split_assignment(text, f"--over {text}") for text in format_assignments(over)]
    axes: Axes = {}
    for key, spec in specs:
        location = f"--over {key}={spec}" if isinstance(spec, str) else f"--over {key}"
        if key in axes:
            raise InputError(f"{location}: {key} is given twice: list all its values at once")
        axes[key] = _parse_values(spec, location)
    return axes


def _parse_values(spec: Any, location: str) -> list[Any]:
    items = parse_argument(f"[{spec}]", location).data if isinstance(spec, str) else spec
    if not isinstance(items, Iterable) or isinstance(items, Mapping):
        raise InputError(f"{location}: should be a list of values, not {type(items).__name__}")
    values = [value for item in items for value in _expand_range(to_plain_data(item), location)]
    if not values:
        raise InputError(f"{location}: has no values: write KEY=A,B or KEY=LOW:HIGH:COUNT")
    for index, value in enumerate(values):
        if value in values[:index]:
            raise InputError(f"{location}: has the value {format_value(value)} twice")
    return values


def _expand_range(item: Any, location: str) -> list[Any]:
    """Return the log-spaced values of LOW:HIGH:COUNT, as integers if both ends are. Any other item is one value."""
    if not (isinstance(item, str) and re.fullmatch(RANGE_PATTERN, item)):
        return [item]
    match parse_argument(f"[{item.replace(':', ',')}]", location).data:
        case [int() | float() as low, int() | float() as high, int(count)] if (
            0 < low < math.inf and 0 < high < math.inf and 2 <= count <= MAX_RUNS
        ):
            interior = np.geomspace(float(low), float(high), count)[1:-1].tolist()
            is_integer_range = isinstance(low, int) and isinstance(high, int)
            return [low, *(round(value) if is_integer_range else float(f"{value:.3g}") for value in interior), high]
    raise InputError(f"{location}: a range is LOW:HIGH:COUNT, such as 1e-4:1e-1:7, with both ends above 0")


def add_repeat_axes(axes: Axes, first_seed: int, seed_count: int | None, fold_count: int | None) -> Axes:
    """Return `axes` with an axis of seeds, counting up from `first_seed`, and one of folds if `fold_count` is set."""
    for key, option, count, min_count in (("seed", "--seeds", seed_count, 1), ("data.fold", "--folds", fold_count, 2)):
        if count is not None and not (isinstance(count, int) and min_count <= count <= MAX_RUNS):
            raise InputError(f"{option} should be an integer from {min_count} to {MAX_RUNS:,}, not {count}")
        if count and key in axes:
            raise InputError(f"{option} and --over {key} both set {key}: remove one")
    axes = axes | {"seed": axes.get("seed") or list(range(first_seed, first_seed + (seed_count or 1)))}
    if fold_count:
        axes["data.fold"] = list(range(1, fold_count + 1))
    run_count = math.prod(map(len, axes.values()))
    if run_count > MAX_RUNS:
        raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs, not {run_count:,}")
    return axes


def list_run_settings(axes: Axes) -> list[Settings]:
    """Return the Cartesian product of `axes`.

    Seeds and folds vary slowest, so that each data split is made once and the first runs cover every combination.
    """
    swept_keys = [key for key in axes if key not in REPEAT_KEYS]
    repeat_keys = [key for key in REPEAT_KEYS if key in axes]
    loop_order = repeat_keys + swept_keys
    run_settings = []
    for values in product(*(axes[key] for key in loop_order)):
        settings = dict(zip(loop_order, values, strict=True))
        run_settings.append({key: settings[key] for key in swept_keys + repeat_keys})
    return run_settings


def get_key_path(assignment: str) -> list[str]:
    """Return the components of the key of a KEY=VALUE override."""
    key, _ = split_assignment(assignment, f"--set {assignment}")
    return split_dotted_key(key)


def build_overrides(settings: Settings, fixed_overrides: Sequence[str]) -> list[str]:
    """Return a run's overrides, with outer keys first so that `solver` does not overwrite `solver.base_lr`."""
    overrides = [*fixed_overrides, *format_assignments(settings)]
    return sorted(overrides, key=lambda assignment: len(get_key_path(assignment)))
