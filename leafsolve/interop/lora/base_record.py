"""What a model with adapters records of the hub checkpoint that they adapt."""

import zlib
from collections.abc import Mapping

import numpy as np

from leafsolve.base.stored_arrays import StoredArray
from leafsolve.config import Options
from leafsolve.storage.model_file import ModelFile
from leafsolve.storage.origin import HubOrigin


class BaseRecord(Options):
    """The checkpoint's names, and a checksum of each weight by its name relative to the adapted net."""

    origin: HubOrigin
    checksums: dict[str, int]

    @staticmethod
    def create(model: ModelFile) -> "BaseRecord | None":
        """Return the record of `model`, or None if it is not an unchanged import from the hub."""
        if model.origin is None:
            return None
        checksums = {name: _compute_checksum(weight) for name, weight in model.weights.items()}
        return BaseRecord(origin=model.origin, checksums=checksums)

    def find_changed_weights(self, weights: Mapping[str, StoredArray]) -> list[str]:
        """Return the names of `weights` that differ from the checkpoint's. Only float32 ones can have been trained."""
        return [
            name
            for name, weight in weights.items()
            if weight.dtype == np.float32 and self.checksums.get(name) != _compute_checksum(weight)
        ]


def _compute_checksum(weight: StoredArray) -> int:
    """Return the CRC of a vector, or of the first row of a matrix, so that little of a large model is read."""
    return zlib.crc32(np.asarray(weight[:1] if weight.ndim > 1 else weight, np.float32).tobytes())
