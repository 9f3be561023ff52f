"""Writes a safetensors file one block of rows at a time. The safetensors library needs all tensors in memory."""

import json
import math
from collections.abc import Mapping
from typing import Any

from leafsolve.base.files import PathLike, replace_atomically
from leafsolve.base.mapped_tensors import DTYPE_NAMES, HEADER_LENGTH_BYTES
from leafsolve.base.stored_arrays import QuantizedArray, StoredArray, iterate_bytes

DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}


def write_safetensors(path: PathLike, tensors: Mapping[str, StoredArray], metadata: Mapping[str, str]) -> None:
    """Write `tensors` to `path` atomically, each in its own dtype. A `QuantizedArray` is written as float32."""
    layouts = {name: (array.shape, _get_block_dtype(array)) for name, array in tensors.items()}
    names = sorted(layouts, key=lambda name: (-layouts[name][1].itemsize, name))  # which aligns each tensor
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offset = 0
    for name in names:
        shape, dtype = layouts[name]
        start, offset = offset, offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_CODES[dtype.name], "shape": shape, "data_offsets": [start, offset]}
    encoded_header = json.dumps(header, separators=(",", ":")).encode()
    encoded_header += b" " * (-len(encoded_header) % HEADER_LENGTH_BYTES)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(HEADER_LENGTH_BYTES, "little") + encoded_header)
        for name in names:
            file.writelines(iterate_bytes(tensors[name]))


def _get_block_dtype(array: StoredArray) -> Any:
    return array.scales.dtype if isinstance(array, QuantizedArray) else array.dtype
