"""Adapters for the forms in which users provide data. `open_source` is the only dispatch on that form."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leafsolve.base.errors import InputError, format_suggestion
from leafsolve.base.files import is_standard_input
from leafsolve.data.arrays.named import NAMED_DATASETS
from leafsolve.data.options import DataOptions
from leafsolve.data.sources.array_files import Hdf5Source, LmdbSource, NumpyFileSource
from leafsolve.data.sources.arrays import InMemoryArraySource
from leafsolve.data.sources.base import FileSource, Source
from leafsolve.data.sources.images import ImageDirectorySource, ImageFileSource, ImageListSource
from leafsolve.data.sources.indexed import IndexedSource
from leafsolve.data.sources.lists import ItemListSource
from leafsolve.data.sources.named import NamedSource
from leafsolve.data.sources.tables import InMemoryTableSource, ParquetDirectorySource, TableFileSource

__all__ = ["Source", "open_source", "open_training_source"]

# In both lists the first match is used.
FILE_SOURCES: tuple[type[FileSource], ...] = (
    LmdbSource,
    Hdf5Source,
    ImageListSource,
    NumpyFileSource,
    ParquetDirectorySource,
    ImageDirectorySource,
    ImageFileSource,
    TableFileSource,
)
OBJECT_SOURCES: tuple[type[Source], ...] = (IndexedSource, ItemListSource, InMemoryTableSource, InMemoryArraySource)
MAX_SUGGESTION_CANDIDATES = 1000


def open_source(value: Any, image_root: str = "") -> Source:
    """Return the adapter for `value`, without reading its samples.

    Args:
        value: A path, the name of a dataset, or an object in memory.
        image_root: The directory that the file names in an image list or a table are relative to.
    """
    if isinstance(value, str | os.PathLike):
        return _open_path(value, image_root)
    if isinstance(value, type):
        raise InputError(f"data is the class {value.__name__}: pass an instance of it")
    for source_type in OBJECT_SOURCES:
        if source_type.matches(value):
            source = source_type(value)
            source.image_root = image_root
            return source
    hint = ": pass its attribute `dataset`" if hasattr(value, "dataset") else ""
    raise InputError(
        "data should be a path, arrays, a table, or an object with __len__ and __getitem__ such as a PyTorch Dataset, "
        f"got {type(value).__name__}{hint}"
    )


def open_training_source(options: DataOptions) -> Source:
    """Return the adapter for the training data of `options`."""
    if options.dataset:
        return NamedSource(options.dataset)
    if options.target and isinstance(options.train, Mapping):  # columns rather than arrays
        source: Source = InMemoryTableSource(options.train)
    else:
        source = open_source(options.train)
    if options.image and isinstance(source, ImageListSource):  # a table without a header
        source = TableFileSource(options.train)
    source.image_root = (options.image_root or [""])[0]
    return source


def _open_path(value: str | os.PathLike[str], image_root: str) -> Source:
    path = Path(value)
    if is_standard_input(value):
        return TableFileSource(value)
    if os.path.exists(path):
        return next(source_type(value, image_root) for source_type in FILE_SOURCES if source_type.matches(path))
    if NamedSource.matches(value):
        return NamedSource(str(value))
    sibling_names = [file.name for file in path.parent.glob("*")][:MAX_SUGGESTION_CANDIDATES]
    suggestion = format_suggestion(path.name, [*sibling_names, *NAMED_DATASETS])
    hint = f" {suggestion}" if "did you mean" in suggestion else ""
    raise InputError(f"{path}: there is no such file or directory{hint}")
