"""Writes the commented config for a task and a dataset profile."""

import hashlib
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError
from leafsolve.base.files import get_relative_path, is_standard_input, write_atomically
from leafsolve.base.terminal import format_list
from leafsolve.config.document import Document, format_assignments, to_yaml, to_yaml_entry
from leafsolve.data.profiling.base import DatasetProfile, Section
from leafsolve.data.tables.streams import read_standard_input
from leafsolve.tasks import Task
from leafsolve.tasks.recipes import CommentedValue, Recipe
from leafsolve.tools.init.default_models import open_default_base_model
from leafsolve.tools.init.finetuning import open_base_model, plan_finetuning
from leafsolve.tools.init.pretrained_options import PRETRAINED_KEY_PATTERN, set_pretrained_options
from leafsolve.tools.init.profiling import profile_data

DEFAULT_DATASET = "digits"
COMMENT_COLUMN = 24
PATH_KEYS = ("train", "val", "mean", "chat_template")


def write_initial_config(
    path: Path,
    data: Path | None,
    overrides: Iterable[str] = (),
    task: str | None = None,
    base_model: str | None = None,
    log: Callable[[str], None] = print,
    ignore: Sequence[str] = (),
) -> str:
    """Write a config for `data`, and return a summary of what was inferred.

    Args:
        path: The config file, which must not exist.
        data: The training data. The default is the bundled digits.
        overrides: Assignments to keys under `data` or `lora`, or to `dtype`, as for `--set`.
        task: The name of the task. The default is inferred from the targets.
        base_model: The model to fine-tune, or "none". The default depends on the data.
        log: Receives messages about the base model.
        ignore: The items of `base_model` to treat as absent, as for `import_hub`.
    """
    if path.exists():
        raise InputError(f"{path}: exists already, and is not overwritten: pass --out to write another file")
    base_model_name = base_model if base_model and base_model.lower() != "none" else None
    if ignore and not base_model_name:
        raise InputError("--ignore applies to the model that --from names. To exclude a column, pass --drop")
    assignments = format_assignments(overrides)
    layer_assignments = list(filter(PRETRAINED_KEY_PATTERN.match, assignments))
    document = Document.from_overrides([item for item in assignments if item not in layer_assignments], "data")
    user_options = document.data["data"]
    with document.locate_errors("data"):
        model = open_base_model(base_model_name, log, ignore) if base_model_name else None
        expects_text = bool(model and model.file.preprocessing.has_imported_text_input)
        selected_task, profile = profile_data(data or DEFAULT_DATASET, user_options, task, expects_text)
    if not base_model and selected_task.has_default_base_model:
        model = open_default_base_model(profile, log)
    if model:
        profile, recipe = plan_finetuning(selected_task, profile, model, path.parent, user_options)
    else:
        recipe = selected_task.build_recipe(profile)
    recipe = set_pretrained_options(recipe, model, layer_assignments)
    if is_standard_input(profile.section.get("train")):
        profile = replace(profile, section=profile.section | {"train": _save_standard_input(path, log)})
    write_atomically(path, _format_config(selected_task, profile, recipe, path.parent).encode())
    summary = selected_task.describe_profile(profile, is_inferred=task is None and data is not None)
    return "\n".join([summary, *_describe_columns(profile.section), *_describe_reasons(profile)])


def _save_standard_input(config_path: Path, log: Callable[[str], None]) -> Path:
    """Copy standard input to a file beside the config, so that the config trains as it is. Return the file."""
    content = read_standard_input()
    path = config_path.with_name(f"{config_path.stem}-{hashlib.sha256(content).hexdigest()[:8]}.data")
    write_atomically(path, content)
    log(f"Saved standard input as {path}")
    return path


def build_config(data: Any, overrides: Section, task_name: str) -> dict[str, Any]:
    """Return the config that `init --from none` would write, for `data` in memory. See `profile_data`."""
    task, profile = profile_data(data, overrides, task_name)
    serializable_profile = replace(profile, section=profile.section | {"train": "."})
    text = _format_config(task, serializable_profile, task.build_recipe(profile), Path())
    config: dict[str, Any] = Document.from_text(text, "init").data
    config["data"]["train"] = data
    return config


def _describe_columns(section: Section) -> Iterator[str]:
    """Yield one line for each group of columns that have the same format."""
    names_by_format = defaultdict(list)
    for name, column_format in section.get("columns", {}).items():
        options = {"type": column_format} if isinstance(column_format, str) else dict(column_format)
        column_type = options.pop("type")
        if column_type == "number" and section.get("decimal") == ",":
            options["decimal"] = ","
        names_by_format[f"{column_type} {_format_inline(options)}" if options else column_type].append(name)
    return (f"  {description}: {format_list(names)}" for description, names in names_by_format.items())


def _describe_reasons(profile: DatasetProfile) -> Iterator[str]:
    """Yield one line for each inferred key that has a reason."""
    return (f"Set data.{key} to {profile.section[key]}, since {reason}" for key, reason in profile.reasons.items())


def _format_line(text: str, comment: str = "") -> str:
    """Indent the YAML `text`, and append `comment`, which may quote any text from the data."""
    text = textwrap.indent(text, "  ")
    comment = "".join(character if character.isprintable() else " " for character in comment)
    return f"{text:{COMMENT_COLUMN - 2}}  # {comment}" if comment else text


def _format_inline(value: Any) -> str:
    return to_yaml(value, flow=True, width=10**6).strip()


def _format_option(key: str, value: Any, comment: str = "") -> str:
    return _format_line(to_yaml_entry(key, value), comment)


def _format_config(task: Task, profile: DatasetProfile, recipe: Recipe, config_directory: Path) -> str:
    lr_policy = {"type": recipe.lr_policy, "warmup": recipe.warmup} if recipe.warmup else recipe.lr_policy
    lr_comment = "the learning rate decays to 0" if recipe.lr_policy == "cosine" else ""
    lines = [
        "# Train with `leafsolve train`; `leafsolve check` shows the net's shapes.",
        "seed: 0",
        f"{'precision: mixed':{COMMENT_COLUMN}}# or float32, which is slower for large layers",
        "data:",
        *_format_data_section(task, profile, recipe, config_directory),
        "net:",
        *(_format_line(f"- {_format_inline(layer)}", comment) for layer, comment in recipe.net),
        "solver:",
        _format_option("type", "AdamW", "or Momentum, RMSProp, Lion, ..."),
        _format_option("base_lr", recipe.base_lr, "lower it if the loss is unstable"),
        _format_option("weight_decay", recipe.weight_decay, "raise it if only the training loss falls"),
        _format_option("lr_policy", lr_policy, lr_comment),
        "train:",
        _format_option("epochs", recipe.epochs, "passes over the data"),
        *(_format_option(key, *option) for key, option in recipe.train.items()),
    ]
    return "".join(f"{line}\n" for line in lines)


def _format_data_section(task: Task, profile: DatasetProfile, recipe: Recipe, config_directory: Path) -> Iterator[str]:
    """Yield the keys that the user set or that were inferred, and then the defaults."""
    section = profile.section | {key: value for key, value in recipe.data.items() if key not in profile.section}
    columns = section.pop("columns", {})
    for key, value in section.items():
        is_path = isinstance(value, Path) or (key in PATH_KEYS and isinstance(value, str))
        value = get_relative_path(value, config_directory) if is_path else value
        yield _format_option(key, value, profile.reasons.get(key) or task.option_comments.get(key, ""))
    defaults = task.fit_default_options(profile) | {"batch_size": CommentedValue(recipe.batch_size)}
    yield from (_format_option(key, *option) for key, option in defaults.items() if key not in section)
    if profile.examples.ndim == 4 and "augment" not in section:
        crop = "resized_crop: true" if profile.inherits_scaling else "pad: 2"
        yield _format_line(f"# augment: {{{crop}, flip: true}}", "random crops and flips may help with few photos")
    if columns:
        yield _format_line("columns:", "identifiers are not used, nor is text that `text` does not list")
        yield from (_format_line(_format_option(name, column_format)) for name, column_format in columns.items())
