"""User-facing errors, and helpers that add a location or a hint to them."""

from __future__ import annotations

import difflib
import math
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

ConfigKey = str | int  # a mapping key or a list index

MAX_LISTED_CHOICES = 100
PICKLE_CONVERSION_HINT = (
    "A pickle, such as PyTorch's .bin or .pth, can run code and is never opened. If you trust it, convert it with "
    "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors')"
)

_LIBRARY_PATH_PREFIXES = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<frozen",
)


class InputError(ValueError):
    """A config, data file, model file or plug-in is invalid."""


class OptionError(InputError):
    """The config value at `path` is invalid. Each enclosing `config_path_context` prepends its keys to `path`."""

    def __init__(self, message: str, *path: ConfigKey) -> None:
        super().__init__(message)
        self.message = message
        self.path = path
        self.subject = ""  # such as "layer conv1"

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}" if self.subject else self.message


class DeviceError(RuntimeError):
    """No OpenCL device is usable, or the device failed."""


SMALLER_PASS_HINT = "use a smaller batch_size with a larger iter_size, fewer or narrower layers, or another device"


class DeviceMemoryError(ValueError):
    """The tensors exceed a memory limit of the device."""

    def __init__(
        self, required_bytes: int, limit_bytes: int, scope: str, device: str, hint: str = SMALLER_PASS_HINT
    ) -> None:
        super().__init__(
            f"the net needs {required_bytes / 2**30:,.1f} GiB {scope}, but {device} allows "
            f"{limit_bytes / 2**30:,.1f} GiB: {hint}"
        )
        self.required_bytes, self.limit_bytes, self.scope, self.device = required_bytes, limit_bytes, scope, device


@contextmanager
def config_path_context(*path: ConfigKey, subject: str = "") -> Iterator[None]:
    """Prepend `path` to the path of an `OptionError` raised in the block, and set its `subject` if it has none."""
    try:
        yield
    except OptionError as error:
        error.path = (*path, *error.path)
        error.subject = error.subject or subject
        raise


@contextmanager
def wrap_plugin_errors(subject: str, plugin_class: type | None = None) -> Iterator[None]:
    """Convert an exception from user code to an `InputError` that names `subject` and the user's source line.

    If the traceback has no user frame, the location is the definition of `plugin_class`. If that is built in too,
    the exception propagates unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_frame(frame)]
        if isinstance(error, SyntaxError):
            location = f"{error.filename}:{error.lineno}"
        elif user_frames:
            location = f"{user_frames[-1].filename}:{user_frames[-1].lineno}"
        elif plugin_class and not is_built_in(plugin_class):
            location = getattr(plugin_class, "defined_at", plugin_class.__name__)
        else:
            raise
        raise InputError(f"{location}: {subject}: {type(error).__name__}: {error}") from error


def _is_user_frame(frame: traceback.FrameSummary) -> bool:
    is_dataclass_init = (frame.filename, frame.name) == ("<string>", "__init__")
    return not (is_dataclass_init or frame.filename.startswith(_LIBRARY_PATH_PREFIXES))


def is_built_in(definition: Callable[..., object]) -> bool:
    """Return whether a class or function is defined by leafsolve rather than by a plug-in."""
    return definition.__module__.startswith("leafsolve.")


def require_file(path: str | os.PathLike[str], max_bytes: float = math.inf) -> None:
    """Raise `InputError` unless `path` is a file of at most `max_bytes`."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such file")
    size = os.path.getsize(path)
    if size > max_bytes:
        raise InputError(f"{path}: has {size:,} bytes, but may be at most {max_bytes / 2**20:,.0f} MiB")


def require_native_format(path: str | os.PathLike[str]) -> None:
    """Raise `InputError`, naming the conversion command, if `path` has the suffix of another framework's file."""
    match Path(path).suffix.lower():
        case ".prototxt" | ".caffemodel":
            raise InputError(f"{path}: is a Caffe file: convert it with `leafsolve import caffe` first")
        case ".onnx":
            raise InputError(f"{path}: is ONNX: convert it with `leafsolve import onnx` first")
        case ".pth" | ".pt" | ".bin" | ".ckpt" | ".pkl":
            raise InputError(f"{path}: is a pickle. {PICKLE_CONVERSION_HINT}")
        case ".h5" | ".keras":
            raise InputError(f"{path}: is a Keras file: export it as ONNX, then run `leafsolve import onnx`")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to an `InputError` with the command that installs `extra`."""
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"this needs the extra {extra}: in leafsolve's source directory, run pip install '.[{extra}]'"
        ) from error


def format_suggestion(word: object, choices: Iterable[str]) -> str:
    """Return a parenthesized hint that names the choice closest to `word`, or lists `choices` if none is close."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if not choices_by_lowercase:
        return "(there are none)"
    if matches := difflib.get_close_matches(str(word)[:200].lower(), choices_by_lowercase, n=1):
        return f"(did you mean '{choices_by_lowercase[matches[0]]}'?)"
    names = list(choices_by_lowercase.values())
    if len(names) > MAX_LISTED_CHOICES:
        names[MAX_LISTED_CHOICES:] = ["..."]
    return f"(choose from: {', '.join(names)})"
