"""Reads `.npz` files, `.npy` files and directories of `.npy` files. Pickles are never loaded."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from leafsolve.base.arrays import INPUT_NAME_ALIASES, Dataset, create_dataset
from leafsolve.base.errors import InputError

CORRUPTION_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def read_numpy_arrays(path: Path) -> Dataset:
    """Return the arrays at `path`. `.npy` files are memory-mapped."""
    arrays: dict[str, Any] = {}
    file = path
    try:
        if path.is_dir():
            for file in sorted(path.glob("[!.]*.[nN][pP][yY]")):
                arrays[file.stem] = np.lib.format.open_memmap(file, "r")
        elif path.suffix.lower() == ".npy":
            arrays["data"] = np.lib.format.open_memmap(path, "r")
        else:
            arrays = _read_archive(path)
    except CORRUPTION_ERRORS as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InputError(f"{file}: contains Python objects, which are never loaded: save numeric arrays") from error
        raise InputError(f"{file}: is empty, truncated or not a NumPy file ({error})") from error
    return create_dataset(arrays, str(path))


def _read_archive(path: Path) -> dict[str, Any]:
    """Read an `.npz` file, skipping object arrays other than the default input and label."""
    arrays = {}
    with np.lib.npyio.NpzFile(path) as archive:  # type: ignore[arg-type]
        for name in archive:
            try:
                arrays[name] = archive[name]
            except ValueError as error:
                if "pickle" not in str(error) or name.lower() in INPUT_NAME_ALIASES:
                    raise
    return arrays
