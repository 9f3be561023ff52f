"""Compares the `data` section of a config with the preprocessing that a run has inherited from its initial weights.

The comparison is with the transforms that the run will use, so it holds however a source or a task inherits them.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafsolve.base.errors import OptionError
from leafsolve.base.terminal import format_list, warn
from leafsolve.data.array_fitting import parse_scaling
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import normalize_column_name
from leafsolve.data.transforms.arrays import SCALING_KEYS, ArrayInput
from leafsolve.data.transforms.tables import TableInput
from leafsolve.data.transforms.targets import ScaledTargets

# `init` writes these for any data, and other values would only misscale the inputs or outputs of the weights.
STATISTIC_OPTIONS = (*SCALING_KEYS, "label_mean", "label_std")


class Setting(NamedTuple):
    path: tuple[str, ...]  # under `data`
    configured: Any  # None if the config leaves it unset
    effective: Any


def validate_inherited_options(options: DataOptions, preprocessing: Preprocessing) -> None:
    """Reject an option that `preprocessing` contradicts, or if it is one of `STATISTIC_OPTIONS`, warn of it."""
    conflicts = [
        each for each in _list_settings(options, preprocessing) if each.configured not in (None, each.effective)
    ]
    for path, configured, effective in conflicts:
        if path[0] not in STATISTIC_OPTIONS:
            raise OptionError(
                f"{'.'.join(path)} is {configured}, but the initial weights were trained with "
                f"{'none' if effective is None else effective}: remove it, or set train.refit to fit the preprocessing "
                "to the config",
                *path,
            )
    if conflicts:
        warn(
            f"data: {format_list([conflict.path[0] for conflict in conflicts])} stay as the weights were trained; "
            "set train.refit to use the config's values instead"
        )


def _list_settings(options: DataOptions, preprocessing: Preprocessing) -> Iterator[Setting]:
    inputs, targets = preprocessing.inputs, preprocessing.targets
    yield from _list_column_settings(options, [*inputs.get_columns(), *targets.get_columns()])
    if encoder := inputs.get_text_encoder():
        yield from _list_text_settings(options, encoder)
    if isinstance(inputs, TableInput):
        yield from _list_table_settings(options, inputs)
    if isinstance(inputs, ArrayInput):
        yield from _list_array_settings(options, inputs)
    for key in ("mean", "std"):
        effective = getattr(targets, key) if isinstance(targets, ScaledTargets) else None
        yield Setting((f"label_{key}",), getattr(options, f"label_{key}"), effective)


def _list_column_settings(options: DataOptions, columns: Sequence[Column]) -> Iterator[Setting]:
    columns_by_key = {normalize_column_name(column.name): column for column in columns}
    for name, declared in (options.columns or {}).items():
        if column := columns_by_key.get(normalize_column_name(name)):
            for key, configured in declared.to_config().items():
                effective = getattr(column, key)
                if isinstance(configured, list) and set(configured) <= set(effective or ()):
                    continue  # inference adds markers to the declared ones
                if key != "type" or column.element is None:
                    yield Setting(("columns", name, key), configured, bool(effective) if key == "exact" else effective)
    for name in options.categorical or ():
        if (column := columns_by_key.get(normalize_column_name(name))) and column.type == "number":
            yield Setting(("categorical",), name, f"{name} as a number")


def _list_table_settings(options: DataOptions, inputs: TableInput) -> Iterator[Setting]:
    if inputs.feature_columns:
        yield Setting(("features",), options.features, "robust" if inputs.encodings else "plain")
    if options.text is not None:
        text_names = [column.name for column in inputs.columns if column.type == "text"]
        yield Setting(("text",), *(sorted(map(normalize_column_name, names)) for names in (options.text, text_names)))


def _list_text_settings(options: DataOptions, encoder: TextEncoder) -> Iterator[Setting]:
    yield Setting(("length",), options.length, encoder.length)
    if options.tokens or options.vocabulary:
        tokenizer = json.loads(encoder.tokenizer)
        has_subwords = bool(tokenizer["pre_tokenizer"] or tokenizer["model"].get("merges", True))
        yield Setting(("tokens",), options.tokens, "subwords" if has_subwords else "characters")
        if has_subwords and options.vocabulary:  # an upper limit
            yield Setting(("vocabulary",), options.vocabulary, max(options.vocabulary, encoder.vocabulary_size))


def _list_array_settings(options: DataOptions, inputs: ArrayInput) -> Iterator[Setting]:
    configured_scaling = parse_scaling(options, default_scale=1.0)
    for key in SCALING_KEYS:
        if getattr(options, key) is not None:
            yield Setting((key,), getattr(configured_scaling, key), getattr(inputs.scaling, key))
    if image := inputs.image:
        yield Setting(("channels",), options.channels, "grey" if image.shape[0] == 1 else "bgr" if image.bgr else "rgb")
        yield Setting(("pixel_range",), options.pixel_range, image.pixel_range)
        if options.image_size:
            yield Setting(("image_size",), np.broadcast_to(options.image_size, 2).tolist(), image.shape[1:])
