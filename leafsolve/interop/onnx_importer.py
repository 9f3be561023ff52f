"""Imports an ONNX file, with the tokenizer that lies beside it in the hub's layout."""

from collections.abc import Sequence
from pathlib import Path

from leafsolve.base.errors import InputError, require_extra
from leafsolve.base.files import PathLike
from leafsolve.base.terminal import warn
from leafsolve.interop.hub.onnx_weights import apply_model_files, takes_tokenizer_arrays
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.text.tokenizers import CONFIG_FILE, SERIALIZED_FILE
from leafsolve.interop.imported import Overrides, require_new_files, write_imported_model
from leafsolve.storage.model_file import ModelFile


def import_onnx(file: PathLike, out: PathLike, shape: Sequence[int] = (), overrides: Overrides = ()) -> Path:
    """Import an ONNX model, and return the path of the model file.

    Args:
        file: The .onnx file.
        out: The output directory.
        shape: The shape of one sample, for an input with dynamic axes.
        overrides: `data` keys that describe the image preprocessing.
    """
    with require_extra("onnx"):
        from leafsolve.interop.onnx.reading.importer import convert_model, read_onnx_file

    require_new_files(Path(out))
    imported = convert_model(read_onnx_file(Path(file)), file, tuple(shape), overrides)
    if takes_tokenizer_arrays(imported.model.graph) and (directory := _find_tokenizer_directory(Path(file))):
        imported = imported._replace(model=_add_tokenizer(imported.model, directory))
    return write_imported_model(imported, Path(out))


def _find_tokenizer_directory(file: Path) -> Path | None:
    """Return the directory of `file`, or the parent of one named `onnx`, if it has a tokenizer."""
    directory = file.absolute().parent
    candidates = [directory, directory.parent] if directory.name == "onnx" else [directory]
    return next((candidate for candidate in candidates if (candidate / SERIALIZED_FILE).is_file()), None)


def _add_tokenizer(model: ModelFile, directory: Path) -> ModelFile:
    """Return `model` with the tokenizer in `directory`, or unchanged if that has an unsupported setting."""
    try:
        repository = Repository(str(directory), requires_config=False)
        result = apply_model_files(model, repository)
        repository.read_settings(CONFIG_FILE).reject_unread_keys()
        repository.rejections.raise_if_any()
    except InputError as error:
        details = [line.strip() for line in str(error).splitlines() if line.startswith(" ")] or [str(error)]
        warn(f"{directory}: the model takes only arrays, because its tokenizer is not supported: {'; '.join(details)}")
        return model
    return result
