"""A run directory: its name, its lock, its log and its archive of earlier results."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from leafsolve.base.errors import InputError
from leafsolve.base.files import get_relative_path, write_atomically
from leafsolve.base.tensor_files import RETRAINED_MODEL_NAME, write_tensors
from leafsolve.config.document import to_yaml
from leafsolve.storage.checkpoints import CheckpointStore
from leafsolve.storage.model_file import read_model_contents
from leafsolve.storage.run_files import MINIMIZED_METRICS_FILE

RESULT_NAMES = ("metrics.jsonl", "model.safetensors", "best.safetensors", RETRAINED_MODEL_NAME, "checkpoints")


def _get_numbered_path(path: Path, number: int) -> Path:
    """Return `path`, `path-2`, `path-3`, ... for `number` 1, 2, 3, ..."""
    return path.with_name(f"{path.name}-{number}") if number > 1 else path


def _list_used_numbers(base_path: Path) -> list[int]:
    """Return, in ascending order, the numbers whose numbered path exists."""
    siblings = base_path.parent.glob(f"{glob.escape(base_path.name)}-*")
    suffixes = (path.name.removeprefix(f"{base_path.name}-") for path in siblings)
    numbers = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    return sorted([1, *numbers] if base_path.exists() else numbers)


def _get_default_path(config_path: Path | None) -> Path:
    return Path("runs", config_path.stem if config_path else "run")


def find_latest_run(config_path: Path | None) -> Path | None:
    """Return the directory of the latest run that `config_path` started. None denotes a config in memory."""
    if config_path and config_path.name == "config.yaml" and RunDirectory(config_path.parent).is_run:
        return config_path.parent
    base_path = _get_default_path(config_path)
    paths = (_get_numbered_path(base_path, number) for number in reversed(_list_used_numbers(base_path)))
    return next((path for path in paths if RunDirectory(path).matches_config(config_path)), None)


def create_run_directory(config_path: Path | None) -> Path:
    """Create `runs/<config name>` with the next free number. Concurrent runs get different numbers."""
    base_path = _get_default_path(config_path)
    base_path.parent.mkdir(exist_ok=True)
    for number in count(max(_list_used_numbers(base_path), default=0) + 1):
        path = _get_numbered_path(base_path, number)
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


class RunDirectory:
    """The files of one run. In a data-parallel job, `is_writer` is true on rank 0 only."""

    def __init__(self, path: Path, is_writer: bool = True) -> None:
        self.path = path
        self.is_writer = is_writer
        self.is_locked = False
        self.config_path = path / "config.yaml"
        self.log_path = path / "metrics.jsonl"
        self.model_path = path / "model.safetensors"
        self.best_model_path = path / "best.safetensors"
        self.retrained_model_path = path / RETRAINED_MODEL_NAME
        self.retraining_path = path / "retraining"  # the run that trains that model
        self.checkpoints = CheckpointStore(path / "checkpoints")
        self._source_path = path / ".source"  # names the config file that started the run

    def _encode_source(self, config_path: Path | None) -> bytes:
        """Return the content of `.source`: a relative path, so that a project can be moved."""
        return os.fsencode(get_relative_path(config_path.resolve(), self.path.resolve())) if config_path else b""

    @property
    def is_run(self) -> bool:
        """Whether training created the directory. A user's project may also have config.yaml and checkpoints/."""
        return self._source_path.exists() or bool(self.checkpoints.list_paths())

    def matches_config(self, config_path: Path | None) -> bool:
        """Return whether `config_path` started this run. A run without `.source` matches every config."""
        return not self._source_path.exists() or self._source_path.read_bytes() == self._encode_source(config_path)

    def require_available(self, resume: bool) -> None:
        """Raise an InputError if training here would overwrite a user's files or, without `resume`, a run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: is a file, so it cannot be the run directory")
        if not resume and any((self.path / name).exists() for name in RESULT_NAMES):
            raise InputError(
                f"{self.path}: holds a run already: resume it (--resume), or choose another directory (--out)"
            )
        if self.config_path.exists() and not (self.is_run or self.log_path.exists()):
            raise InputError(f"{self.path}: has a config.yaml that the run would overwrite: choose another --out")

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Create the directory if necessary, and lock it against other runs within the block."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path}: another run is using this directory") from None
        with lock:
            self.is_locked = True
            self.require_available(resume)
            self.complete_best_model()  # of a run that was killed
            yield

    def complete_best_model(self) -> None:
        """Replace a best model that refers to the checkpoints' frozen file by a self-contained `best.safetensors`."""
        if self.is_writer and self.checkpoints.best_path.exists():
            write_tensors(self.best_model_path, *read_model_contents(self.checkpoints.best_path))
            self.checkpoints.best_path.unlink()

    def archive_results(self) -> Path | None:
        """Archive results that cannot be resumed, and return their new directory, or None if there are none."""
        has_foreign_log = self.log_path.exists() and not self.is_run
        if not (has_foreign_log or any(self.path.glob("**/*.safetensors"))):
            return None
        return self.archive_files(
            *RESULT_NAMES, self.retraining_path.name, self.config_path.name, MINIMIZED_METRICS_FILE
        )

    def archive_files(self, *names: str) -> Path:
        """Move the files `names` into a new `earlier` directory, and return it."""
        candidates = (_get_numbered_path(self.path / "earlier", number) for number in count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir()
        for name in names:
            if (self.path / name).exists():
                (self.path / name).rename(archive / name)
        return archive

    def initialize(self, resolved_config: Mapping[str, Any], config_path: Path | None, log_size: int) -> None:
        """Truncate the log to `log_size` bytes, verify that checkpoints can be written, and write the config."""
        with self.log_path.open("ab") as log:
            log.truncate(min(log_size, log.tell()))
        checkpoint_directory = self.checkpoints.directory
        checkpoint_directory.mkdir(exist_ok=True)
        for partial_path in (*self.path.glob(".partial-*"), *checkpoint_directory.glob(".partial-*")):
            partial_path.unlink()
        write_atomically(checkpoint_directory / ".probe", b"\0")
        (checkpoint_directory / ".probe").unlink()
        self.retrained_model_path.unlink(missing_ok=True)  # may become stale; its weights stay in `retraining_path`
        if not self._source_path.exists():
            write_atomically(self._source_path, self._encode_source(config_path))
        write_atomically(self.config_path, to_yaml(dict(resolved_config)).encode())

    def append_record(self, record: Mapping[str, Any]) -> None:
        """Append `record` to the log as one line of JSON."""
        with self.log_path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")

    def sync_log(self) -> int:
        """Flush the log to disk, and return its size in bytes."""
        with self.log_path.open("ab") as log:
            os.fsync(log.fileno())
            return log.tell()
