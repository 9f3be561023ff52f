"""The source of a list of strings, paths or Pillow images."""

import os
from typing import Any

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError
from leafsolve.data.arrays.samples import is_image
from leafsolve.data.sources.images import ImageSource
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.images import ImageDecoding


class ItemListSource(ImageSource):
    """Unlabelled items, or one Pillow image. The model determines whether a string is an image path or a text."""

    description = "a list of files, images or texts"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.name = "the list"
        self._items = [value] if is_image(value) else list(value)

    @staticmethod
    def matches(value: Any) -> bool:
        first = value[0] if isinstance(value, list | tuple) and value else value
        return is_image(first) or isinstance(first, str | os.PathLike)

    def _decode_images(self, decoding: ImageDecoding, targets: TargetTransform, labelled: bool) -> Dataset:
        return decoding.decode(self.name, self._items)

    def read_table(self, request: TableRequest) -> Table:
        if request.text_column and isinstance(self._items[0], str):
            if any(isinstance(item, list | tuple) for item in self._items):
                raise InputError(f"{self.name}: mixes texts and pairs of texts: pass only one of the two")
            return request.open_table({request.text_column: self._items})
        return super().read_table(request)

    def read_text(self, encoding: str | None) -> str:
        return "\n".join(self._items) if self._contains_only_strings() else super().read_text(encoding)

    def read_texts(self, parse_options: ParseOptions, verbatim: bool) -> list[str] | None:
        return self._items if self._contains_only_strings() else None

    def _contains_only_strings(self) -> bool:
        return all(isinstance(item, str) for item in self._items)
