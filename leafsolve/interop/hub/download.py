"""Downloads a model's files into the cache of huggingface_hub, which serves them offline afterwards."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from leafsolve.base.cache import CacheEntry
from leafsolve.base.errors import InputError, require_extra

MODEL_NAME_PATTERN = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)?")
COMMIT_HASH_PATTERN = re.compile(r"[0-9a-f]{40}")
CONFIG_FILE = "config.json"
REQUEST_TIMEOUT_SECONDS = 5.0
MAX_ETAG_TIMEOUT_SECONDS = 86_400
CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")  # select the hub's cache

Log = Callable[[str], None]


def _import_hub() -> ModuleType:
    with require_extra("hub"):
        import huggingface_hub.constants
    constants = huggingface_hub.constants  # a larger timeout from the environment overflows in each new connection
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    return huggingface_hub


def _get_snapshots_directory(name: str) -> Path:
    cache_directory = _import_hub().constants.HF_HUB_CACHE
    return Path(cache_directory, f"models--{name.replace('/', '--')}", "snapshots").absolute()


def _describe_request_error(name: str, error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = "the hub has no such public model" if status in (401, 403, 404) else "the hub cannot be reached"
    return f"{name}: is not a file or directory, and {cause} ({status or type(error).__name__})"


def list_files(directory: Path) -> list[str]:
    """Return the names of the files in `directory` and in its immediate subdirectories."""
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    return sorted(path.relative_to(directory).as_posix() for path in paths if not os.path.isdir(path))


def resolve_revision(name: str, revision: str | None = None) -> str:
    """Return the commit hash that `revision` resolves to. Without a network, return the cached one."""
    if not MODEL_NAME_PATTERN.fullmatch(name):
        raise InputError(f"{name}: there is no such file or directory")
    if revision and COMMIT_HASH_PATTERN.fullmatch(revision):
        return revision
    hub = _import_hub()
    try:
        # The first request fails fast. The second records the revision in the cache.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG_FILE, revision=revision), timeout=REQUEST_TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(name, CONFIG_FILE, revision=revision)).parent.name
    except Exception as error:  # the type depends on the library's version and HTTP client
        cached_path = hub.try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
        if not cached_path and not revision:  # a download by commit hash records no branch
            paths = _get_snapshots_directory(name).glob(f"*/{CONFIG_FILE}")
            cached_path = max(paths, key=lambda path: path.lstat().st_mtime, default=None)
        if not isinstance(cached_path, str | Path):
            raise InputError(_describe_request_error(name, error)) from error
        return Path(cached_path).parent.name


class Snapshot:
    """The files of a model at one commit. Each is downloaded on first use, and a cached one needs no request.

    Args:
        name: The model's name on the hub.
        commit_hash: The commit.
        log: Receives a notice before a download of weights.
    """

    def __init__(self, name: str, commit_hash: str, log: Log | None = None) -> None:
        self._name = name
        self._commit_hash = commit_hash
        self._log = log
        self.is_listing_complete = True  # false if only the files that another program has cached are known
        manifest = CacheEntry("hub", json.dumps([name, commit_hash, *map(os.environ.get, CACHE_VARIABLES)]))
        if (content := manifest.read()) and os.path.isdir(json.loads(content)[0]):
            directory, self._file_sizes = json.loads(content)
            self.directory = Path(directory)
            return
        self.directory = _get_snapshots_directory(name) / commit_hash
        try:
            self._file_sizes = self._request_file_sizes()
            manifest.write(json.dumps([str(self.directory), self._file_sizes]).encode())
        except Exception as error:  # another program may have downloaded the model
            if not (self.directory / CONFIG_FILE).exists():
                raise InputError(_describe_request_error(name, error)) from error
            self._file_sizes = dict.fromkeys(list_files(self.directory), 0)
            self.is_listing_complete = False

    @property
    def file_names(self) -> list[str]:
        return list(self._file_sizes)

    def _request_file_sizes(self) -> dict[str, int]:
        info = (
            _import_hub()
            .HfApi()
            .model_info(self._name, revision=self._commit_hash, files_metadata=True, timeout=REQUEST_TIMEOUT_SECONDS)
        )
        return {file.rfilename: file.size or 0 for file in info.siblings}

    def download_file(self, file_name: str) -> None:
        if (self.directory / file_name).exists():
            return
        if self._log and file_name.endswith(".safetensors"):
            size = f" ({megabytes:,} MB)" if (megabytes := round(self._file_sizes[file_name] / 1e6)) else ""
            self._log(f"Downloading {file_name}{size} of {self._name} from the Hugging Face hub")
        hub = _import_hub()
        try:
            hub.hf_hub_download(self._name, file_name, revision=self._commit_hash)
        except Exception as error:
            raise InputError(f"{self._name}: {file_name} is not cached, and its download failed ({error})") from error
