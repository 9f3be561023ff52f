"""A model's files, in a directory or on the hub. Reads are recorded, so that a file that nothing reads is rejected."""

import json
import posixpath
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from leafsolve.base.errors import PICKLE_CONVERSION_HINT, InputError, require_file
from leafsolve.base.tensor_files import map_tensors
from leafsolve.interop.hub.download import CONFIG_FILE, Log, Snapshot, list_files, resolve_revision
from leafsolve.interop.hub.rejections import Rejections
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.hub.state_dict import StateDict

WEIGHTS_FILE = "model.safetensors"
MAX_JSON_BYTES = 2**26
NO_EFFECT_FILES = (  # globs for base names in lower case
    # Documentation, licences and the files of other tools
    *(".*", "readme*", "licen[cs]e*", "notice*", "copying*", "citation*", "*.md", "*.pdf", "*.html", "*.bib"),
    *("*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg", "*.webp", "thumbs.db", "desktop.ini"),
    # Code, which the libraries run only if a config names it. That key is rejected.
    *("*.py", "*.pyc", "*.ipynb", "*.sh", "requirements*.txt"),
    # Data, logs, and the state of training
    *("*.csv", "*.tsv", "*.jsonl", "*.parquet", "*.xlsx", "*.npy", "*.npz", "*.zip", "*.tar", "*.gz"),
    *("*.log", "*.out", "*log.txt", "*.tfevents.*", "*results*.json", "*results*.txt", "*metrics*.json"),
    *("*predictions*.txt", "trainer_state.json", "train*_args.*", "train*_params.json", "data_config.json"),
    *("model_args.json", "train*.yaml", "args.yaml", "config.yaml", "net.yaml"),
    # Copies of the weights for other frameworks and runtimes, and pickles such as an optimizer's state
    *("*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt*", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.mlmodel"),
    *("*.onnx", "*.onnx_data", "*.onnx.data", "openvino_*", "ort_config.json", "model.fp16*", "model.bf16*"),
    *("*.bin.index.json", "*.h5.index.json", "*.msgpack.index.json"),
)


class Repository:
    """The files of one model. Only JSON, vocabularies and safetensors are read.

    Args:
        name: A directory, or else a model name on the hub.
        revision: A branch, tag or commit on the hub.
        ignore: Globs for the files, keys and tensors to treat as absent.
        log: Receives a notice before a download of weights.
        requires_config: Whether a missing config.json is an error.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        ignore: Iterable[str] = (),
        log: Log | None = None,
        requires_config: bool = True,
    ) -> None:
        self.name = name
        self.rejections = Rejections(name, ignore)
        self.revision = None if Path(name).is_dir() else resolve_revision(name, revision)
        self._snapshot = Snapshot(name, self.revision, log) if self.revision else None
        self._directory = self._snapshot.directory if self._snapshot else Path(name)
        file_names = self._snapshot.file_names if self._snapshot else list_files(self._directory)
        self._file_names = {name for name in file_names if not self.rejections.is_ignored(name)}
        self._read_file_names: set[str] = set()
        self._settings: dict[str, list[Settings]] = {}
        self._state_dicts: list[StateDict] = []
        if requires_config and not self.has_file(CONFIG_FILE):
            raise InputError(f"{Path(name, CONFIG_FILE)}: there is no such file")
        self.config = self.read_settings(CONFIG_FILE)

    def has_file(self, file_name: str) -> bool:
        return self._normalize_file_name(file_name) in self._file_names

    def require_known_file(self, file_name: str) -> None:
        """Reject the model if `file_name` is not cached, and only the hub could tell whether it exists."""
        is_unknown = self._snapshot and not self._snapshot.is_listing_complete and not self.has_file(file_name)
        if not self.rejections.is_ignored(file_name) and is_unknown:
            self.rejections.add(file_name, "(is not cached, and the hub cannot be reached to tell whether it exists)")

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of a file that the caller applies, or None if the model has no such file."""
        file_name = self._normalize_file_name(file_name)
        if file_name not in self._file_names:
            return None
        self._read_file_names.add(file_name)
        if self._snapshot:
            self._snapshot.download_file(file_name)
        return self._directory / file_name

    def ignore_files(self, *patterns: str) -> None:
        """Declare that the files that match the glob `patterns` have no effect on the result."""
        self._read_file_names.update(name for name in self._file_names for glob in patterns if fnmatchcase(name, glob))

    def read_settings(self, file_name: str) -> Settings:
        """Return the object in a JSON file, which is empty if there is no such file."""
        file_name = self._normalize_file_name(file_name)
        if file_name not in self._settings:
            self._settings[file_name] = [Settings(self._read_json(file_name, dict), f"{file_name}:", self.rejections)]
        return self._settings[file_name][0]

    def read_settings_list(self, file_name: str) -> list[Settings]:
        """Return the objects in a JSON file that holds a list, which is empty if there is no such file."""
        if file_name not in self._settings:
            items = self._read_json(file_name, list)
            if not all(isinstance(item, dict) for item in items):
                raise InputError(f"{self._directory / file_name}: expected a list of objects")
            self._settings[file_name] = [
                Settings(item, f"{file_name}:{index}.", self.rejections) for index, item in enumerate(items)
            ]
        return self._settings[file_name]

    def find_weight_files(self, directory: str = "") -> list[str]:
        """Return the names of the weight files in `directory`, without downloading them."""
        file_name = self._normalize_file_name(posixpath.join(directory, WEIGHTS_FILE))
        if self.has_file(file_name):  # takes precedence over shards
            self.ignore_files(f"{file_name}.index.json", posixpath.join(directory, "model-*-of-*.safetensors"))
            file_names = [file_name]
        else:
            index = self.read_settings(f"{file_name}.index.json")
            index.ignore("metadata")  # the total size
            shard_names = sorted(set(index.get("weight_map", {}, dict[str, str]).values()))
            file_names = [self._normalize_file_name(posixpath.join(directory, name)) for name in shard_names]
        file_names = file_names or sorted(
            name
            for name in self._file_names
            if posixpath.dirname(name) == posixpath.dirname(file_name) and name.endswith(".safetensors")
        )
        self._read_file_names.update(file_names)
        return file_names

    def is_cached(self, file_names: Iterable[str]) -> bool:
        return all((self._directory / name).exists() for name in file_names)

    def read_state_dict(self, directory: str = "", prefix: str = "") -> StateDict:
        """Return the weights in `directory`, without `prefix` in their names."""
        paths = [self.find_file(name) or self._directory / name for name in self.find_weight_files(directory)]
        if not paths:
            raise InputError(f"{Path(self.name, directory)}: has no weights in safetensors. {PICKLE_CONVERSION_HINT}")
        self._state_dicts.append(StateDict([map_tensors(path)[0] for path in paths], self.rejections, prefix))
        return self._state_dicts[-1]

    def reject_unread_settings(self) -> None:
        """Reject each key and each file that nothing has read. Subdirectories count only if a file in them was read."""
        for settings in self._get_all_settings():
            settings.reject_unread_keys()
        directories = set(map(posixpath.dirname, self._read_file_names))
        for name in sorted(self._file_names - self._read_file_names):
            directory, base_name = posixpath.split(name)
            if directory in directories and not any(fnmatchcase(base_name.lower(), glob) for glob in NO_EFFECT_FILES):
                self.rejections.add(name, "(a file that is not applied)")

    def reject_mismatched_sizes(self, state_dict: StateDict) -> None:
        """Reject each key that contradicts the shape of its tensor."""
        for settings in self._get_all_settings():
            for section, key, size, tensor_name, axis in settings.get_tensor_sizes():
                shape = state_dict.get_shape(tensor_name)
                if shape[axis:][:1] != (size,):
                    section.reject(key, f"the tensor {tensor_name} has shape {shape}")

    def reject_unused_tensors(self) -> None:
        for state_dict in self._state_dicts:
            state_dict.reject_unused_tensors()

    def _get_all_settings(self) -> list[Settings]:
        return [settings for items in self._settings.values() for settings in items]

    def _normalize_file_name(self, file_name: str) -> str:
        path = PureWindowsPath(file_name)  # which splits at either separator
        if path.anchor or ".." in path.parts:
            raise InputError(f"{self.name}: refers to {file_name}, which is outside the model's directory")
        return path.as_posix()

    def _read_json(self, file_name: str, expected_type: type) -> Any:
        path = self.find_file(file_name)
        if not path:
            return expected_type()
        require_file(path, MAX_JSON_BYTES)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: is not valid JSON ({error})") from error
        if not isinstance(content, expected_type):
            raise InputError(f"{path}: expected a {expected_type.__name__}, got a {type(content).__name__}")
        return content
