"""Opens the model that a new config fine-tunes, and fits the config to it."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from leafsolve.base.errors import InputError
from leafsolve.base.files import get_relative_path
from leafsolve.base.terminal import warn
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.data.sequences.coverage import Coverage
from leafsolve.interop.pretrained import open_model
from leafsolve.storage.model_file import ModelFile
from leafsolve.tasks import Task
from leafsolve.tasks.finetuning_nets import PretrainedModel
from leafsolve.tasks.language import TokenInput
from leafsolve.tasks.recipes import Recipe

# The keys that come from the base model.
FORECAST_KEYS = ("horizon", "season", "calendar", "baseline")
INHERITED_KEYS = ("vocabulary", "length", "tokens", "stride", "channels", "image_size", *FORECAST_KEYS)


class BaseModel(NamedTuple):
    """A model to fine-tune."""

    name: str
    revision: str | None  # None for a local file
    file: ModelFile
    ignore: Sequence[str] = ()


def open_base_model(name: str, log: Callable[[str], None], ignore: Sequence[str] = ()) -> BaseModel:
    """Open the hub model, directory, model file or run `name`. `log` receives a notice before a download."""
    from leafsolve.interop.hub.download import resolve_revision

    revision = None if os.path.exists(name) else resolve_revision(name)
    return BaseModel(name, revision, open_model(name, revision, ignore, log), ignore)


def measure_coverage(model: BaseModel, profile: DatasetProfile) -> Coverage | None:
    """Return how much of the data's text the tokenizer of `model` loses, if it has one."""
    encoder = model.file.preprocessing.inputs.get_text_encoder()
    return encoder.measure_coverage(profile.example_texts) if encoder else None


def _inherits_scaling(model: BaseModel, profile: DatasetProfile) -> bool:
    """Return whether the data is scaled as `predict` scales it for `model`. Otherwise `init` standardizes it."""
    array_input = model.file.preprocessing.array_input
    if not array_input:
        return False
    if array_input.scaling.arrays or profile.scale in (None, 1):
        return True
    if profile.section.keys().isdisjoint(("mean", "std")):
        warn(
            f"{model.name} does not specify how pixels are scaled, so the config standardizes them. If it expects "
            "other values, set data.mean, data.std and data.scale; for 0 to 255, those are 0, 1 and 1"
        )
    return False


def plan_finetuning(
    task: Task, profile: DatasetProfile, base_model: BaseModel, config_directory: Path, user_keys: Collection[str]
) -> tuple[DatasetProfile, Recipe]:
    """Return `profile` without the keys that `base_model` determines, and the recipe that fine-tunes it.

    Args:
        task: The task of the new config.
        profile: The profile of the new data.
        base_model: The model to fine-tune.
        config_directory: The directory that a local model's path is written relative to.
        user_keys: The keys of the `data` section that the user has set, which are kept.
    """
    graph, preprocessing = base_model.file.graph, base_model.file.preprocessing
    expected = preprocessing.inputs.describe_inputs(graph.input_shapes.get("data", ())[1:])
    actual = profile.preprocessing.inputs.describe_inputs(profile.examples.shape[1:])
    if expected != actual:
        lacks_text = preprocessing.table_input and preprocessing.table_input.text and profile.preprocessing.table_input
        hint = ". To read a column as text, pass --set data.text=NAME" if lacks_text else ""
        if isinstance(preprocessing.inputs, TokenInput) and profile.preprocessing.table_input:
            hint = ". If its rows are conversations, pass --task chat"
        raise InputError(f"{base_model.name}: takes {expected}, and the data is {actual}{hint}")
    coverage = measure_coverage(base_model, profile)
    if coverage and (loss := coverage.describe_loss(profile.section.get("max_unknown"))):
        raise InputError(
            f"{base_model.name}: its tokenizer {loss}. Pass --from with a model of that language, or --from none to "
            "train from scratch. To accept the loss, pass --set data.max_unknown=1"
        )

    inherited_keys = {*INHERITED_KEYS, *(() if preprocessing.inputs.get_text_encoder() else ("features",))}
    section = {key: value for key, value in profile.section.items() if key in user_keys or key not in inherited_keys}
    for column in preprocessing.inputs.get_columns():
        if column.name == section.get("group"):  # the base model takes it as an input
            section["columns"] = section.get("columns", {}) | {column.name: column.type}
    profile = replace(profile, section=section, inherits_scaling=_inherits_scaling(base_model, profile))
    location: dict[str, Any]
    if base_model.revision:
        location = {"model": base_model.name, "revision": base_model.revision}
    else:
        location = {"model": get_relative_path(base_model.name, config_directory)}
    if base_model.ignore:
        location["ignore"] = list(base_model.ignore)
    pretrained = PretrainedModel({"name": "body", **location}, graph, preprocessing)
    return profile, task.build_finetuning_recipe(profile, pretrained)
