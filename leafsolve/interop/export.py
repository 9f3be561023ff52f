"""Selects the format of an export, and validates its options and its output path."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from leafsolve.base.errors import InputError, format_suggestion, require_extra
from leafsolve.base.files import PathLike
from leafsolve.storage.model_file import ModelFile


class ExportFormat(NamedTuple):
    """A function `(model, path)` that writes a format. It also takes the keyword `dtype` if there are `dtypes`."""

    module: str  # in this package, which is imported on first use
    function: str
    suffix: str | None = None  # of the file; None for a directory, which the function gets empty
    dtypes: tuple[str, ...] = ()  # the first is the default
    extra: str | None = None  # that installs its dependencies


FORMATS = {
    "onnx": ExportFormat("onnx.export", "export_onnx", ".onnx", extra="onnx"),
    "hub": ExportFormat("hub.export.directory", "export_hub", dtypes=("float32", "bfloat16", "float16")),
    "peft": ExportFormat("lora.peft", "export_peft"),
    "gguf": ExportFormat("gguf.export", "export_gguf", ".gguf", ("float32", "bfloat16", "float16", "int8"), "hub"),
}


def export_model(model: ModelFile, path: PathLike, format_name: str | None = None, dtype: str | None = None) -> None:
    """Write `model` to `path` atomically. `format_name` defaults to the format that has the suffix of `path`."""
    path = Path(path)
    format_name = _select_format(path, format_name)
    export_format = FORMATS[format_name]
    if dtype is not None and not export_format.dtypes:
        raise InputError(f"--dtype does not apply to the format {format_name}: remove it")
    if dtype is not None and dtype not in export_format.dtypes:
        raise InputError(f"--dtype for {format_name} should be one of {', '.join(export_format.dtypes)}, not '{dtype}'")
    options = {"dtype": dtype or export_format.dtypes[0]} if export_format.dtypes else {}
    with require_extra(export_format.extra) if export_format.extra else nullcontext():
        write = getattr(import_module(f"{__package__}.{export_format.module}"), export_format.function)
    with nullcontext(path) if export_format.suffix else _create_directory_atomically(path) as output_path:
        write(model, output_path, **options)


def _select_format(path: Path, format_name: str | None) -> str:
    """Return `format_name` or the format of `path`, and raise `InputError` if they contradict each other."""
    names_by_suffix = {item.suffix: name for name, item in FORMATS.items() if item.suffix}
    implied_name = names_by_suffix.get(path.suffix.lower())
    if format_name is None:
        if implied_name:
            return implied_name
        directory_formats = " or ".join(name for name, item in FORMATS.items() if not item.suffix)
        raise InputError(
            f"{path}: expected a file name that ends in {' or '.join(names_by_suffix)}, or --format {directory_formats}"
        )
    if format_name not in FORMATS:
        raise InputError(f"unknown --format '{format_name}' {format_suggestion(format_name, FORMATS)}")
    suffix = FORMATS[format_name].suffix
    if suffix and implied_name != format_name:
        raise InputError(f"{path}: expected a file name that ends in {suffix}")
    if not suffix and implied_name:
        raise InputError(f"{path}: the format {format_name} is a directory: choose an --out without {path.suffix}")
    return format_name


@contextmanager
def _create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory, which becomes `path` only if the block succeeds. `path` must be absent or empty."""
    target_path = path.resolve()
    if target_path.exists() and (not target_path.is_dir() or any(target_path.iterdir())):
        raise InputError(f"{path}: exists already, and is not overwritten: remove it, or choose another --out")
    temporary_path = target_path.with_name(f".partial-{os.getpid()}-{target_path.name}")
    try:
        temporary_path.mkdir(parents=True)
        yield temporary_path
        temporary_path.replace(target_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
