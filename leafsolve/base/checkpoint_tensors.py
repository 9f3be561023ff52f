"""The tensors of a checkpoint: their groups, the file of frozen ones, and the weights of the model that it holds."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from leafsolve.base.errors import InputError
from leafsolve.base.files import PathLike
from leafsolve.base.stored_arrays import StoredArray, iterate_bytes
from leafsolve.base.tensor_files import map_tensors, resolve_model_path, split_quantized

DIGEST_LENGTH = 16  # hexadecimal digits in the name of a frozen file

ArrayType = TypeVar("ArrayType", bound=StoredArray)


def add_group_prefix(group: str, tensors: Mapping[str, ArrayType]) -> dict[str, ArrayType]:
    """Return `tensors` under the names `<group>/<name>`."""
    return {f"{group}/{name}": array for name, array in tensors.items()}


def select_group(group: str, tensors: Mapping[str, ArrayType]) -> dict[str, ArrayType]:
    """Return the tensors named `<group>/...`, without that prefix."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def compute_frozen_digest(tensors: Mapping[str, StoredArray]) -> str:
    """Return the hash of `tensors` that names their file."""
    digest = hashlib.sha256()
    for name, array in sorted(split_quantized(tensors).items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        for content in iterate_bytes(array):
            digest.update(content)
    return digest.hexdigest()[:DIGEST_LENGTH]


def map_frozen_tensors(
    checkpoint_path: Path, description: Mapping[str, Any], mutable_names: Collection[str]
) -> dict[str, StoredArray]:
    """Map the frozen file that a checkpoint's `description` names, if any.

    That file may be a link to a model, whose frozen tensors are those that are not among `mutable_names`.
    """
    if not (name := description.get("frozen_file")):
        return {}
    path = checkpoint_path.with_name(Path(name).name)
    with suppress(InputError):
        tensors, metadata = map_tensors(path)
        if not (digest := metadata.get("frozen_digest")):
            tensors = {key: x for key, x in add_group_prefix("net", tensors).items() if key not in mutable_names}
            digest = compute_frozen_digest(tensors)
        if name == f"frozen-{digest}.safetensors":
            return dict(tensors)
    problem = "is damaged" if path.exists() else "is missing"
    raise InputError(
        f"{path}: {problem}, and {checkpoint_path.name} needs the frozen tensors that it holds: restore it from a "
        "copy of the run, or start a new run with train.weights set to this run's model"
    )


def select_model_weights(tensors: Mapping[str, ArrayType], averaged_count: int) -> dict[str, ArrayType]:
    """Return the weights that a run would save as its model, after `averaged_count` updates of its moving average."""
    averages = select_group("ema", tensors) if averaged_count else {}
    return select_group("net", tensors) | averages | select_group("model", tensors)


def extract_weights(
    path: PathLike, tensors: Mapping[str, StoredArray], metadata: Mapping[str, Any]
) -> Mapping[str, StoredArray]:
    """Return the model's weights, given the contents of the model file or checkpoint at `path`."""
    if not (description := metadata.get("checkpoint")):
        return tensors
    frozen_weights = select_group("net", map_frozen_tensors(Path(path), description, tensors.keys()))
    return frozen_weights | select_model_weights(tensors, description["counters"].get("averaged", 0))


def read_weights(path: PathLike) -> Mapping[str, StoredArray]:
    """Return the weights of a safetensors file, a checkpoint or a run directory."""
    path = resolve_model_path(path)
    return extract_weights(path, *map_tensors(path))
