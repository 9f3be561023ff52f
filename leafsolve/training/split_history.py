"""Collects the records of the samples that a run's weights have been trained on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError, config_path_context
from leafsolve.base.files import compute_fingerprints
from leafsolve.base.memoization import memoize
from leafsolve.base.tensor_files import resolve_model_path
from leafsolve.config.document import Document
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing
from leafsolve.data.splits.records import SampleRecord, deduplicate_records
from leafsolve.interop.pretrained import Pretrained
from leafsolve.layers import Layer, Residual, Sequential
from leafsolve.storage.migrations import migrate_resolved_config
from leafsolve.storage.model_file import read_model
from leafsolve.tasks.selection import complete_options, parse_data_options
from leafsolve.training.finetuning import InitialWeights


def collect_sample_records(
    layers: Sequence[Layer], initial_weights: InitialWeights | None, checkpoint: Mapping[str, Any] | None
) -> list[SampleRecord]:
    """Return the records of `checkpoint`, or else those of `initial_weights` and of each Pretrained in `layers`.

    They apply whether or not the run inherits the rest of the preprocessing.
    """
    if checkpoint:
        return Preprocessing.from_config(checkpoint["preprocessing"] or {}).records or []
    models = list(_walk_pretrained(layers))
    if initial_weights:
        with config_path_context("train"):
            models.append((initial_weights.path, initial_weights.preprocessing or Preprocessing()))
    return deduplicate_records(
        record.model_copy(update={"is_inherited": True})
        for path, preprocessing in models
        for record in preprocessing.records or memoize("records", path, partial(_repeat_split, path, preprocessing))
    )


def _repeat_split(model_path: str, preprocessing: Preprocessing) -> list[SampleRecord]:
    """Return the record of a model of format 2, if it is in its run directory and its training data is unchanged."""
    if not preprocessing.fingerprints or preprocessing.inputs.task == "forecast":
        return []
    run_directory = Path(resolve_model_path(model_path)).parent
    with suppress(InputError, KeyError, TypeError):  # the directory has no config of a run on files
        config = migrate_resolved_config(Document.from_file(run_directory / "config.yaml").data)
        train_path = run_directory / config["data"]["train"]
        if compute_fingerprints(train_path)[-1] in preprocessing.fingerprints:
            options = parse_data_options(config["data"] | {"train": train_path})
            task = read_model(model_path).task
            inherited = InheritedPreprocessing(preprocessing, preprocessing, is_resumed=True)
            return (
                task.fit_data(complete_options(options, task), config.get("seed", 0), inherited).preprocessing.records
                or []
            )
    return []


def _walk_pretrained(
    layers: Sequence[Layer], path: tuple[str | int, ...] = ("net",)
) -> Iterator[tuple[str, Preprocessing]]:
    """Yield the model and the preprocessing of each Pretrained layer. `path` locates `layers` in the config."""
    for index, layer in enumerate(layers):
        if isinstance(layer, Pretrained):
            with config_path_context(*path, index, subject=f"layer {layer.get_name(index + 1)}"):
                preprocessing = layer.source.preprocessing
            yield layer.model, preprocessing
        if isinstance(layer, Sequential):
            yield from _walk_pretrained(layer.layers, (*path, index, "layers"))
        if isinstance(layer, Residual):
            yield from _walk_pretrained(layer.shortcut or (), (*path, index, "shortcut"))
