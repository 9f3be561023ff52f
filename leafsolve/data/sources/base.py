"""The interface of a source, and the behaviour that all files share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from leafsolve.base.arrays import Dataset
from leafsolve.base.errors import InputError, require_file
from leafsolve.base.files import is_standard_input
from leafsolve.base.memoization import memoize
from leafsolve.data.array_fitting import TrainingSamples, fit_array_data
from leafsolve.data.options import ARRAY_OPTIONS, DataOptions
from leafsolve.data.preprocessing import InheritedPreprocessing, Preprocessing, TrainingData
from leafsolve.data.profiling.arrays import ArrayProfiler
from leafsolve.data.profiling.base import OptionsParser, Profiler, Section
from leafsolve.data.tables.decoding import read_text
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.request import TableRequest
from leafsolve.data.tables.streams import get_format_suffix
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform
from leafsolve.data.transforms.targets import TargetPolicy


class Source(ABC):
    """An adapter for one form of data.

    An input transform or a task calls the `read_*` method for the view that it needs. A source that cannot provide
    that view raises `InputError`.

    Attributes:
        value: The path or object that the user passed.
        name: The prefix of error messages.
        description: The form of data, for error messages.
        accepted_options: The keys of the `data` section that apply. Any other key is rejected.
    """

    description: ClassVar[str]
    accepted_options: ClassVar[Collection[str]] = ARRAY_OPTIONS
    is_table: ClassVar[bool] = False  # whether it is rows of named columns

    def __init__(self, value: Any) -> None:
        self.value = value
        self.name = "the data"
        self.image_root = ""

    @staticmethod
    @abstractmethod
    def matches(value: Any) -> bool:
        """Return whether `value` has the form that this class adapts."""

    # Views

    def read_samples(self, inputs: ArrayInput, targets: TargetTransform, labelled: bool) -> Dataset:
        """Return the unscaled arrays, for a model that takes arrays or images.

        Args:
            inputs: The model's input transform, which decodes images.
            targets: The model's target transform, which decodes masks.
            labelled: Whether labels are needed.
        """
        self._reject_view("images" if inputs.image else "arrays")

    def has_images(self) -> bool:
        """Return whether `read_samples` decodes images, rather than returning arrays as they are."""
        return False

    def get_image_root(self) -> Path:
        """Return the directory that the image paths in a table are relative to."""
        return Path(self.image_root)

    def has_array(self, name: str) -> bool:
        """Return whether the source is named arrays, and `name` is one of them."""
        return False

    def read_table(self, request: TableRequest) -> Table:
        """Return a table with the columns of `request`."""
        self._reject_view("a table")

    def read_text(self, encoding: str | None) -> str:
        """Return the data as one text. `encoding` is that of a file."""
        self._reject_view("a text file, or a list of its lines")

    def read_texts(self, parse_options: ParseOptions, verbatim: bool) -> list[str] | None:
        """Return the data as separate texts, or None if it is one text. `verbatim` cells are not normalized."""
        return None

    def _reject_view(self, expected: str) -> NoReturn:
        raise InputError(f"{self.name}: the model takes {expected}, got {self.description}")

    # Training and `init`

    def validate_options(self, options: DataOptions) -> None:
        """Raise `OptionError` if `options` set a key that does not apply to this source."""
        options.reject_other_options(self.description, self.accepted_options)

    def load_training_data(
        self, options: DataOptions, seed: int, task: TargetPolicy, inherited: InheritedPreprocessing
    ) -> TrainingData:
        """Read the samples, hold out the validation fraction, and fit the preprocessing.

        Args:
            options: The `data` section of the config.
            seed: The seed of the split.
            task: Decides how the targets are encoded.
            inherited: The preprocessing of the initial weights.
        """
        inputs, outputs = (
            part if part and part.array_input else None for part in (inherited.inputs, inherited.outputs)
        )
        inherited = inherited._replace(inputs=inputs, outputs=outputs)
        samples = self.read_training_samples(options, task.has_masks, inherited.inputs)
        return fit_array_data(samples, options, seed, task, inherited)

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        """Return the unscaled training arrays.

        Args:
            options: The `data` section of the config.
            has_masks: Whether the labels of image files are masks.
            previous: The preprocessing of the initial weights, which determines how images are decoded.
        """
        raise InputError(
            f"{self.name}: cannot train on {self.description}: use arrays, a table, a directory of class directories "
            "or an image list"
        )

    def open_training_table(self, options: DataOptions, task: TargetPolicy) -> Table:
        """Return the raw training table, for a task that builds its own samples from it."""
        self._reject_view("a table")

    def get_config_keys(self) -> Section:
        """Return the keys of the `data` section that refer to this source."""
        return {"train": self.value}

    def create_profiler(self, section: Section, parse_options: OptionsParser) -> Profiler:
        """Return the object that examines this source for `init`. The arguments are those of `Profiler`."""
        return ArrayProfiler(self, section, parse_options)


class FileSource(Source):
    """An existing file or directory. Whatever its first line suggests, a file can also be read as text."""

    def __init__(self, value: str | os.PathLike[str], image_root: str = "") -> None:
        super().__init__(value)
        self.name = str(value)
        self.path = Path(value)
        self.image_root = image_root

    def get_image_root(self) -> Path:
        return Path(self.image_root or self.path.parent)

    def read_text(self, encoding: str | None) -> str:
        if not is_standard_input(self.value):
            require_file(self.path)
        return memoize("texts", (self.name, encoding), lambda: read_text(self.path, encoding).text)

    def read_table(self, request: TableRequest) -> Table:
        """Read a `.txt` file without a header as one text per line, if the model takes a single text column."""
        if request.text_column and get_format_suffix(self.path) == ".txt" and self.path.is_file():
            lines = self.read_text(request.parse_options.encoding).removesuffix("\n").split("\n")
            if not request.describes_table(lines):
                return request.open_table({request.text_column: lines})
        return self._parse_table(request)

    def _parse_table(self, request: TableRequest) -> Table:
        self._reject_view("a table")
