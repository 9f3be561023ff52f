"""Safetensors files that carry a JSON description and a checksum under one metadata key."""

import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError, require_file, require_native_format
from leafsolve.base.files import PathLike
from leafsolve.base.mapped_tensors import MappedTensors
from leafsolve.base.safetensors_writer import write_safetensors
from leafsolve.base.stored_arrays import QuantizedArray, StoredArray, is_finite, iterate_bytes
from leafsolve.base.terminal import truncate_lines

FORMAT_VERSION = 3  # of models and checkpoints
FIRST_CHECKSUM_VERSION = 2  # `leafsolve.storage.migrations` verifies earlier files
METADATA_KEY = "leafsolve"
RETRAINED_MODEL_NAME = "retrained.safetensors"  # in a run with `train.retrain`
PARTIAL_BEST_PATH = "checkpoints/best.safetensors"  # in a run: its best model so far, without the frozen tensors
SCALES_SUFFIX = ".scales"  # of the tensor that holds the scales of an int8 tensor

Verifier = Callable[[Mapping[str, Array], Mapping[str, Any], int | None], bool]  # (tensors, description, checksum)


class NewerFormatError(InputError):
    """The file is valid, but has the format of a later release."""


class _StoredTensors(Mapping[str, StoredArray]):
    """The `tensors` of a file, with each int8 tensor and its scales joined into a `QuantizedArray`."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self._quantized_names = {name for name in tensors if _has_scales(tensors, name)}
        scale_names = {name + SCALES_SUFFIX for name in self._quantized_names}
        self._names = dict.fromkeys(name for name in tensors if name not in scale_names)

    def __getitem__(self, name: str) -> StoredArray:
        if name not in self._names:
            raise KeyError(name)
        array = self._tensors[name]
        return QuantizedArray(array, self._tensors[name + SCALES_SUFFIX]) if name in self._quantized_names else array

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _has_scales(tensors: Mapping[str, Array], name: str) -> bool:
    scales = tensors.get(name + SCALES_SUFFIX)
    return scales is not None and tensors[name].dtype == np.int8 and scales.shape == tensors[name].shape[:1]


def split_quantized(tensors: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
    """Return `tensors` as a file holds them, with the scales of each `QuantizedArray` as a tensor of their own."""
    result: dict[str, StoredArray] = {}
    for name, array in tensors.items():
        if isinstance(array, QuantizedArray):
            result |= {name: array.values, name + SCALES_SUFFIX: array.scales}
        else:
            result[name] = array if np.ndim(array) else np.reshape(array, 1)
    return result


def compute_checksum(tensors: Mapping[str, StoredArray], description: Mapping[str, Any]) -> int:
    """Return the CRC-32 of `description` and of each tensor's name and bytes."""
    checksum = zlib.crc32(json.dumps(description).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        for content in iterate_bytes(tensors[name]):
            checksum = zlib.crc32(content, checksum)
    return checksum


def verify_checksum(tensors: Mapping[str, Array], description: Mapping[str, Any], checksum: int | None) -> bool:
    """Return whether a file matches its checksum. Other programs' files have neither a description nor a checksum."""
    if not description:
        return checksum is None
    is_earlier = description.get("format_version", FORMAT_VERSION) < FIRST_CHECKSUM_VERSION
    return is_earlier or checksum == compute_checksum(tensors, description)


def write_tensors(path: PathLike, tensors: Mapping[str, StoredArray], description: Mapping[str, Any]) -> None:
    """Write `tensors` atomically, with `description`, the format version and a checksum as metadata."""
    tensors = split_quantized(tensors)
    description = {"format_version": FORMAT_VERSION, **description}
    metadata = json.dumps(description | {"checksum": compute_checksum(tensors, description)})
    write_safetensors(path, tensors, {METADATA_KEY: metadata})


def read_tensors(path: PathLike, verify: Verifier = verify_checksum) -> tuple[dict[str, Array], dict[str, Any]]:
    """Like `map_tensors`, but return copies of the tensors."""
    tensors, description = map_tensors(path, verify)
    return copy_tensors(tensors), description


def copy_tensors(tensors: Mapping[str, StoredArray]) -> dict[str, Array]:
    """Return writable copies of `tensors`, converting bfloat16 and quantized ones to float32."""
    return {name: np.array(x, np.float32 if x.dtype.name == "bfloat16" else None) for name, x in tensors.items()}


def map_tensors(path: PathLike, verify: Verifier = verify_checksum) -> tuple[Mapping[str, StoredArray], dict[str, Any]]:
    """Return the tensors and the description, which is empty in other programs' files.

    Raises `InputError` if the file cannot be parsed, or if `verify` rejects its checksum.
    """
    require_file(path)
    require_native_format(path)
    try:
        tensors = MappedTensors(path)
        description = dict(json.loads(tensors.metadata.get(METADATA_KEY, "{}")))
        is_newer = description.get("format_version", 0) > FORMAT_VERSION
    except (OSError, SafetensorError, ValueError, TypeError, AttributeError, RecursionError) as error:
        if Path(path).suffix.lower() != ".safetensors":
            raise InputError(
                f"{path}: is damaged, or is not a model: expected a .safetensors file or a run directory"
            ) from error
        raise InputError(f"{path}: is damaged, or is not a safetensors file of NumPy dtypes ({error})") from error
    if is_newer:
        raise NewerFormatError(
            f"{path}: has format {description['format_version']}, from a later leafsolve: upgrade to open it"
        )
    checksum = description.pop("checksum", None)
    if not verify(tensors, description, checksum):
        raise InputError(f"{path}: is damaged: its contents do not match its checksum")
    return _StoredTensors(tensors) if description else tensors, description


def resolve_model_path(path: PathLike) -> PathLike:
    """Resolve a run directory to its retrained, else its best, else its last model. Return other paths unchanged."""
    if not os.path.isdir(path):
        return path
    for name in (RETRAINED_MODEL_NAME, PARTIAL_BEST_PATH, "best.safetensors"):
        if Path(path, name).exists():
            return Path(path, name)
    last_path = Path(path, "model.safetensors")
    if not last_path.exists() and Path(path, "checkpoints").exists():
        raise InputError(f"{path}: the run has not finished: resume it, or name a file in its checkpoints directory")
    return last_path


def find_tensor_mismatches(
    tensors: Mapping[str, StoredArray], expected_shapes: Mapping[str, tuple[int, ...]]
) -> list[str]:
    """Return a message for each of the first few tensors that are missing, unexpected, misshapen or not finite."""
    messages = [f"{name} is missing" for name in expected_shapes if name not in tensors]
    for name, array in tensors.items():
        if name not in expected_shapes:
            messages.append(f"{name} is not in the net")
        elif array.shape != expected_shapes[name]:
            messages.append(f"{name} has shape {array.shape}, but the net's is {expected_shapes[name]}")
        elif not is_finite(array):
            messages.append(f"{name} holds NaN or infinity")
    return truncate_lines(messages, 8)
