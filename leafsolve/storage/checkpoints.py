"""A run's checkpoint files, and the file of frozen tensors that they share."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leafsolve.base.checkpoint_tensors import compute_frozen_digest, map_frozen_tensors
from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import StoredArray
from leafsolve.base.tensor_files import PARTIAL_BEST_PATH, NewerFormatError, copy_tensors, map_tensors, write_tensors
from leafsolve.storage.migrations import read_migrated


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The state that resumes a run exactly."""

    tensors: dict[str, Any]  # named net/..., solver/..., ema/... and model/...; a frozen one is a mapped `StoredArray`
    description: dict[str, Any]  # JSON


class CheckpointStore:
    """The directory `checkpoints/` of a run.

    `iter-<iteration>.safetensors` holds the tensors that training changes. Its description's `frozen_file` names the
    `frozen-<digest>.safetensors` beside it that holds the others, so the directory can be moved.
    While a run with many frozen bytes trains, `best_path` holds its best model in the same way.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.best_path = directory.parent / PARTIAL_BEST_PATH

    def list_paths(self) -> list[Path]:
        """Return the checkpoint files, oldest first."""
        return sorted(self.directory.glob("iter-*.safetensors"))

    def write_frozen(self, tensors: Mapping[str, StoredArray]) -> str:
        """Write `tensors` to a file named by their digest, unless it exists, and return its name."""
        digest = compute_frozen_digest(tensors)
        path = self.directory / f"frozen-{digest}.safetensors"
        if not path.exists():
            write_tensors(path, tensors, {"frozen_digest": digest})
        return path.name

    def write(self, iteration: int, checkpoint: Checkpoint, keep_count: int) -> None:
        """Write `checkpoint`, and delete all but the latest `keep_count` up to `iteration`."""
        path = self.directory / f"iter-{iteration:09}.safetensors"
        write_tensors(path, checkpoint.tensors, {"checkpoint": checkpoint.description})
        earlier_paths = [other for other in self.list_paths() if other <= path]
        for expired_path in earlier_paths[:-keep_count]:
            expired_path.unlink()
        self._delete_unused_frozen_files(checkpoint.description.get("frozen_file"))

    def _delete_unused_frozen_files(self, current_name: str | None) -> None:
        """Delete the frozen files that no checkpoint names, as after a resume with other layers frozen."""
        unused_names = {path.name for path in self.directory.glob("frozen-*.safetensors")} - {current_name}
        if not unused_names:
            return
        for path in (*self.list_paths(), self.best_path):
            with suppress(InputError):
                unused_names.discard(map_tensors(path)[1].get("checkpoint", {}).get("frozen_file"))
        for name in filter(None, unused_names):
            (self.directory / name).unlink()

    def read_latest(self, log: Callable[[str], None]) -> Checkpoint | None:
        """Return the latest intact checkpoint with its frozen tensors, and `log` each damaged one that is skipped."""
        for path in reversed(self.list_paths()):
            if checkpoint := self._read_if_intact(path):
                checkpoint.tensors.update(map_frozen_tensors(path, checkpoint.description, checkpoint.tensors))
                return checkpoint
            log(f"{path} is damaged, and is skipped")
        return None

    def _read_if_intact(self, path: Path) -> Checkpoint | None:
        try:
            tensors, metadata = read_migrated(path)
        except NewerFormatError:
            raise
        except InputError:
            return None
        if "checkpoint" not in metadata:
            return None
        return Checkpoint(copy_tensors(tensors), metadata["checkpoint"])
