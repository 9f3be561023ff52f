"""Reads models and checkpoints of any format as the current one. No other module knows the earlier formats.

A migration works on JSON alone, so that it keeps working when the classes change.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.tensor_files import (
    FORMAT_VERSION,
    compute_checksum,
    map_tensors,
    resolve_model_path,
    verify_checksum,
)

Json = dict[str, Any]

FORMAT_1_PIXEL_RANGE = [0, 255 * 256]  # selects the high byte of a 16-bit pixel
FORMAT_1_ROW_MEAN_COUNT = 16
FORMAT_2_DEFAULT_YEAR = 2000  # of a date without one
FORMAT_2_PARSE_OPTIONS = {"quoting": True, "nested_as_text": True}
FORMAT_2_ERROR_METRICS = ("loss", "mae", "rmse", "naive_mae", "naive_rmse")


def read_migrated(path: PathLike) -> tuple[Mapping[str, StoredArray], Json]:
    """Return the mapped tensors of a safetensors file, and its metadata in the current format.

    The metadata is empty for other programs' files.
    """
    tensors, metadata = map_tensors(path, _verify_any_format)
    version = metadata.get("format_version", FORMAT_VERSION)
    try:
        if version == 1 and "checkpoint" in metadata:
            metadata["checkpoint"]["preprocessing"] = _read_format_1_preprocessing(Path(path).absolute().parent.parent)
        return tensors, migrate_metadata(metadata)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged: its metadata is not of format {version} ({error!r})") from error


def migrate_metadata(metadata: Json) -> Json:
    """Return the metadata of a model or a checkpoint in the current format."""
    for version in range(metadata.get("format_version", FORMAT_VERSION), FORMAT_VERSION):
        migrate_preprocessing, migrate_model, migrate_checkpoint = MIGRATIONS[version]
        is_checkpoint = "checkpoint" in metadata
        content = migrate_checkpoint(metadata["checkpoint"]) if is_checkpoint else migrate_model(metadata)
        if content.get("preprocessing") is not None:
            content = content | {"preprocessing": migrate_preprocessing(content["preprocessing"])}
        metadata = (metadata | {"checkpoint": content} if is_checkpoint else content) | {"format_version": version + 1}
    return metadata


# Format 1 to 2


def _verify_any_format(tensors: Mapping[str, Array], metadata: Mapping[str, Any], checksum: int | None) -> bool:
    """In format 1 only checkpoints had a checksum, and it covered only that part of the metadata."""
    if metadata.get("format_version") != 1:
        return verify_checksum(tensors, metadata, checksum)
    return checksum == (compute_checksum(tensors, metadata["checkpoint"]) if "checkpoint" in metadata else None)


def _read_format_1_preprocessing(run_directory: Path) -> Any:
    """Return the preprocessing in the run's model file, since a format-1 checkpoint has none of its own."""
    with suppress(InputError):
        metadata = map_tensors(resolve_model_path(run_directory), _verify_any_format)[1]
        if metadata.get("format_version") == 1:
            return metadata["preprocessing"]
    return None


def _migrate_preprocessing_1(preprocessing: Json) -> Json:
    """Format 1 had one decimal separator per table, read 1.0 and 1,000 as the category 1, and ignored low bytes."""
    result = {key: value for key, value in preprocessing.items() if key != "decimal"}
    category_keys = {"type": "category", "trimmed": True}
    number_keys = {"decimal": preprocessing.get("decimal")}
    for key in result.keys() & {"columns", "targets"}:
        result[key] = [column | (category_keys if "categories" in column else number_keys) for column in result[key]]
    if result.get("image_shape"):
        result["pixel_range"] = FORMAT_1_PIXEL_RANGE
    return result


def _migrate_checkpoint_1(checkpoint: Json) -> Json:
    """The digests cannot be computed afterwards: `compare_data_without_digests` takes their place."""
    return checkpoint | {"data": {"digests": None} | checkpoint["data"]}


def compare_data_without_digests(
    checkpoint: Mapping[str, Any], config: Mapping[str, Any], train_data: Dataset
) -> tuple[bool, bool]:
    """Return whether the training and the validation samples differ from those of a format-1 `checkpoint`.

    That recorded the means of a few training samples.
    """
    indices = np.linspace(0, len(train_data) - 1, FORMAT_1_ROW_MEAN_COUNT, dtype=int)
    batch = replace(train_data, transforms={}).get_batch(indices)
    means = np.sum([array.reshape(len(indices), -1).mean(1, float) for array in batch.values()], axis=0)
    has_same_means = np.allclose(checkpoint["data"].get("row_means", means), means, 1e-5, 0.02 * means.std())
    has_train_changed = checkpoint["data"]["rows"] != len(train_data) or not has_same_means
    return has_train_changed, checkpoint["config"]["data"].get("val") != config["data"].get("val")


# Format 2 to 3


def infer_minimized_metrics(config: Mapping[str, Any], logged_keys: Iterable[str]) -> set[str]:
    """Return the metrics for which lower is better, which runs before format 3 did not record."""
    loss_names = set(_walk_loss_names(config.get("net")))
    return {*FORMAT_2_ERROR_METRICS, *(key for key in logged_keys if key.rpartition(".")[2] in loss_names)}


def _walk_loss_names(layers: Any) -> Iterator[str]:
    """Yield the unqualified names of the loss layers in a resolved net config, which all have a `loss_weight`."""
    for position, layer in enumerate(layers if isinstance(layers, list) else (), 1):
        if isinstance(layer, dict):
            yield from _walk_loss_names(layer.get("layers"))
            if "loss_weight" in layer:
                yield layer.get("name") or f"{str(layer.get('type')).lower()}{position}"


def read_run_model_metadata(checkpoint_path: Path) -> Json:
    """Return the metadata of the run's model file, if any, since a checkpoint before format 3 describes no model."""
    with suppress(InputError):
        return read_migrated(resolve_model_path(checkpoint_path.absolute().parent.parent))[1]
    return {}


def _migrate_model_2(model: Json) -> Json:
    """Format 2 did not save the task."""
    net = _disable_padding_masks(model.get("net", []), model.get("inputs", ()), may_have_lengths=False)
    return model | {"task": None, "net": net}


def _disable_padding_masks(layers: list[Json], input_names: Iterable[str], may_have_lengths: bool) -> list[Json]:
    """In format 2, only attention, recurrent layers and global pooling ignored padding."""
    has_lengths = any(name.endswith(".length") for name in input_names) or '"lengths":' in json.dumps(layers)
    return [layer | {"mask_padding": False} for layer in layers] if has_lengths or may_have_lengths else layers


def migrate_resolved_config(config: Json) -> Json:
    """Add the defaults of the keys that an earlier release's checkpoint or sweep plan may lack."""
    if isinstance(time := config["data"].get("time"), str):  # it was one column
        config = config | {"data": config["data"] | {"time": [time]}}
    train = {"refit": False, "retrain": False, "monitor": "loss", "log_norms": False} | config["train"]
    is_earlier = "launch_mode" not in config
    if is_earlier and config["data"].get("task") not in ("forecast", "language"):
        config = config | {"data": config["data"] | {"split_duplicates": True}}
    return {"precision": "float32", "launch_mode": "auto", "recompute": "auto"} | config | {"train": train}


def _migrate_pretrained_2(layer: Json) -> Json:
    """A Pretrained layer took the data as it was scaled for the net, and its dropout was active even if frozen.

    Its model held float32, which `auto` keeps.
    """
    return layer | {"isolated": False, "dtype": "auto"} if layer.get("type") == "Pretrained" else layer


def _migrate_checkpoint_2(checkpoint: Json) -> Json:
    """Add the defaults of the keys that checkpoints of formats 1 and 2 may lack."""
    config = migrate_resolved_config(checkpoint["config"])
    shapes = checkpoint["data"]["shapes"]  # which omit lengths that the net did not use
    has_sequences = any(len(shape) == 2 for shape in shapes.values()) or '"Embedding"' in json.dumps(config["net"])
    config["net"] = _disable_padding_masks(config["net"], shapes, has_sequences)
    config["net"] = [_migrate_pretrained_2(layer) for layer in config["net"]]
    return {"preprocessing": None, "signatures": {}, "norms": {}} | checkpoint | {"config": config}


def _migrate_preprocessing_2(preprocessing: Json) -> Json:
    """Split the flat fields of format 2 into an input transform and a target transform."""
    return {
        "inputs": _create_input_transform(preprocessing),
        "targets": _create_target_transform(preprocessing),
        **_select_keys(preprocessing, fingerprints="sources"),
    }


def _create_input_transform(flat: Json) -> Json:
    if flat.get("language"):
        encoding = _select_keys(flat.get("reading") or {}, "encoding")
        return {"type": "TokenInput", **_select_keys(flat, text="language", any_length="any_size"), **encoding}
    if flat.get("forecast"):
        windows = flat["forecast"] | {"timing": _create_time_index(flat["forecast"]["timing"]), "masks_labels": False}
        windows["clips_negative"] = False
        return {"type": "SeriesInput", "windows": windows, **_select_keys(flat, "columns", parse_options="reading")}
    if flat.get("columns"):
        table = _select_keys(flat, "columns", "text", "identifiers", "separator")
        table["parse_options"] = (flat.get("reading") or {}) | FORMAT_2_PARSE_OPTIONS
        if flat.get("codings"):
            renamed = {"ranks": "rankings", "median": "middle", "std": "spread", "bounds": "span"}
            feature_columns = [column for column in flat["columns"] if column.get("type") != "text"]
            table["encodings"] = [
                _select_keys(coding, has_missing="has_gaps", **renamed) | _create_date_format(column, coding)
                for column, coding in zip(feature_columns, flat["codings"], strict=True)
            ]
        return {"type": "TableInput", **table}
    arrays = {"scaling": _select_keys(flat, "mean", "mean_shape", "scale", "std", arrays="scaled")}
    if flat.get("image_shape"):
        keys = ("bgr", "any_size", "channels_last", "pixel_range", "class_depth")
        arrays["image"] = _select_keys(flat, *keys, shape="image_shape", resize="framing")
    if flat.get("masks") and "image" in arrays:
        arrays["image"]["mask_alignment"] = "stretched"
    if flat.get("crop"):
        arrays["crop"] = _select_keys(flat, size="crop", source_size="crop_from")
    return {"type": "ArrayInput", **arrays}


def _create_time_index(timing: Json) -> Json:
    """In format 2 a sum of no rows was missing, and a row at a weekend belonged to the next weekday."""
    clock = timing["clock"]
    if clock["unit"] == "weekday":
        clock = clock | {"unit": "business", "slots": [0, 1, 2, 3, 4], "rolls_forward": True}
    return _select_keys(timing, "time", "series", "repeats") | {
        "clock": clock,
        "date_format": _select_keys(timing, "day_first"),
        "has_zero_sums": False,
        "bin_tolerance": 1e-3,
    }


def _create_date_format(column: Json, coding: Json) -> Json:
    """Format 2 saved only `day_first`. The training range shows which century two-digit years were read in."""
    if column.get("type") != "date":
        return {}
    years = np.array(coding["rankings"][0]["knots"]).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    first_year = max(years.max() - 99, years.min() - 50)
    has_year = (years != FORMAT_2_DEFAULT_YEAR).any()
    return {
        "date_format": {**_select_keys(coding, "day_first"), "first_year": int(first_year), "has_year": bool(has_year)}
    }


def _create_target_transform(flat: Json) -> Json:
    targets = None if flat.get("forecast") else flat.get("targets")
    if flat.get("masks"):
        return {"type": "MaskTargets", "palette": flat["masks"] | {"mode": "raw"}}
    if targets and flat.get("columns"):
        return {"type": "TableTargets", "columns": targets}
    if flat.get("classes"):
        return {"type": "ClassTargets", "names": flat["classes"]}
    if targets:
        return {"type": "ScaledTargets", **{key: [column[key] for column in targets] for key in ("mean", "std")}}
    return {"type": "RawTargets"}


def _select_keys(source: Json, *keys: str, **old_keys: str) -> Json:
    """Return those of `keys` that are set in `source`, and those of `old_keys` under their new names."""
    pairs = [*zip(keys, keys, strict=True), *old_keys.items()]
    return {new_key: source[old_key] for new_key, old_key in pairs if source.get(old_key) is not None}


# By format, the functions that convert its preprocessing, its models and its checkpoints to the next format.
MIGRATIONS: dict[int, tuple[Callable[[Json], Json], ...]] = {
    1: (_migrate_preprocessing_1, dict, _migrate_checkpoint_1),
    2: (_migrate_preprocessing_2, _migrate_model_2, _migrate_checkpoint_2),
}
