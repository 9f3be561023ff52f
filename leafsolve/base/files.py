"""Atomic file writing, and checks that an output does not overwrite an input."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from leafsolve.base.errors import InputError

PathLike = str | os.PathLike[str]

FINGERPRINT_BYTES = 2**16  # read from each end of a file
NPY_PATTERN = "*.[nN][pP][yY]"
NON_IMAGE_SUFFIXES = (".csv", ".npy", ".npz", ".onnx", ".safetensors")


def is_standard_input(value: object) -> bool:
    """Return whether `value` is a path that names standard input."""
    return isinstance(value, str | os.PathLike) and os.fspath(value) in ("-", "/dev/stdin")


def get_relative_path(path: PathLike, start: PathLike = os.curdir) -> str:
    """Return `path` relative to `start`, or absolute if they are on different Windows drives."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def _summarize_content(path: Path) -> str:
    """Return the size of a file, and its first and last `FINGERPRINT_BYTES` in hexadecimal."""
    with path.open("rb") as file:
        head = file.read(FINGERPRINT_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - FINGERPRINT_BYTES, 0))
        return f"{size} {(head + file.read()).hex()}"


def compute_fingerprints(path: PathLike) -> list[str]:
    """Return hashes that identify a file, even after a move or a rename, without revealing its path.

    The first is the hash of the resolved path. A directory has that, and the fingerprints of its .npy files.
    """
    resolved_path = Path(path).resolve()
    identifiers = [str(resolved_path)]
    if resolved_path.is_file():
        identifiers.append(f"{resolved_path.name} {resolved_path.stat().st_size}")
        identifiers.append(_summarize_content(resolved_path))
    fingerprints = [hashlib.sha256(os.fsencode(identifier)).hexdigest()[:16] for identifier in identifiers]
    for array_path in resolved_path.glob(NPY_PATTERN):
        fingerprints += compute_fingerprints(array_path)
    return fingerprints


def validate_output_path(
    output_path: PathLike, inputs: Iterable[object], training_fingerprints: Collection[str] = ()
) -> None:
    """Raise `InputError` if writing `output_path` would overwrite one of `inputs`, or training data."""
    if not os.path.isfile(output_path):
        return
    input_paths = [Path(item) for item in inputs if isinstance(item, str | os.PathLike) and os.path.exists(item)]
    for input_path in input_paths:
        if any(os.path.samefile(output_path, path) for path in (input_path, *input_path.glob(NPY_PATTERN))):
            raise InputError(f"{output_path}: is an input of this command: choose another --out")
    fingerprints = compute_fingerprints(output_path)
    if Path(output_path).suffix.lower() not in NON_IMAGE_SUFFIXES:  # it may lie in a directory of training images
        fingerprints += [compute_fingerprints(directory)[0] for directory in Path(output_path).resolve().parents]
    if any(fingerprint in training_fingerprints for fingerprint in fingerprints):
        raise InputError(f"{output_path}: is data that the model was trained on: choose another --out")


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    target_path = Path(path)
    temporary_path = target_path.with_name(f".partial-{os.getpid()}-{target_path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(target_path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def try_hard_link(source: Path, path: Path) -> bool:
    """Replace `path` by a hard link to `source` atomically, and return whether the file system allowed that."""
    try:
        with replace_atomically(path) as temporary_path:
            temporary_path.hardlink_to(source)
    except OSError:
        return False
    return True


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write `content` to `path`, so that a crash leaves either the old file or the new one."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
