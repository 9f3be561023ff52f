"""The `data` section of a config."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.config.types import CaseInsensitive, FloatList, NameList, PositiveInt, Size, ValueRange
from leafsolve.data.augmentation import AugmentOptions
from leafsolve.data.sequences.text import TokenType
from leafsolve.data.tables.options import ColumnFormat, ParseOptions

IN_MEMORY = "(in memory)"

# Each source or task lists the keys that it accepts. `reject_other_options` rejects the rest.
COMMON_OPTIONS = ("train", "val", "batch_size", "shuffle")
SPLIT_OPTIONS = ("folds", "fold", "group", "split", "time", "split_duplicates")
ARRAY_OPTIONS = (*SPLIT_OPTIONS, "sample_weight", "mean", "scale", "std", "label_mean", "label_std", "augment")
IMAGE_OPTIONS = ("image_size", "channels", "pixel_range")
TEXT_OPTIONS = ("tokens", "vocabulary", "length")
COLUMN_OPTIONS = ("target", "drop", "categorical", "columns", *ParseOptions.get_fields())
TABLE_OPTIONS = (*SPLIT_OPTIONS, *COLUMN_OPTIONS, *TEXT_OPTIONS, "sample_weight", "features", "text")
IMAGE_TABLE_OPTIONS = (
    *(name for name in (*ARRAY_OPTIONS, *COLUMN_OPTIONS) if name not in ("label_mean", "label_std")),
    *IMAGE_OPTIONS,
    "image",
    "image_root",
)

_Source = Annotated[Any, PlainValidator(lambda value: value, json_schema_input_type=str | float)]
_DatasetName = Annotated[
    Literal["digits", "mnist", "fashion-mnist", "cifar10"],
    BeforeValidator(lambda name: str(name).lower().replace("_", "-").replace("-10", "10")),
]


class DataOptions(ParseOptions):
    """The source of the samples, their preprocessing, and their batching."""

    train: _Source = None
    dataset: _DatasetName | None = None
    val: _Source = None
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: PositiveInt | None = None
    group: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    split: Annotated[Literal["random", "latest"], CaseInsensitive] | None = None
    time: NameList | None = None
    split_duplicates: bool | None = None
    sample_weight: Annotated[str, Field(coerce_numbers_to_str=True, min_length=1)] | None = None
    batch_size: PositiveInt = 64
    shuffle: bool = True
    mean: FloatList | str | None = None
    scale: float | None = None
    std: FloatList | None = None
    label_mean: FloatList | None = None
    label_std: FloatList | None = None
    augment: AugmentOptions | None = None
    image_size: Size | None = None
    channels: Annotated[Literal["rgb", "bgr", "grey"], CaseInsensitive] | None = None
    image: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    image_root: NameList | None = None
    pixel_range: ValueRange | None = None
    class_depth: PositiveInt | None = None
    target: NameList | None = None
    drop: NameList | None = None
    categorical: NameList | None = None
    columns: dict[str, ColumnFormat] | None = None
    features: Annotated[Literal["plain", "robust"], CaseInsensitive] | None = None
    text: NameList | None = None
    tokens: Annotated[TokenType, CaseInsensitive] | None = None
    vocabulary: Annotated[int, Field(ge=2, le=2**24)] | None = None
    length: Annotated[int, Field(ge=1, le=2**20)] | None = None

    def validate_options(self) -> None:
        super().validate_options()
        if (self.train is None) == (self.dataset is None):
            raise OptionError("needs either 'train', a path, or 'dataset', a name")
        if self.folds or self.fold:
            self._validate_folds()
        elif self.val is None and self.dataset is None:
            self.val = 0.1
        if isinstance(self.val, int | float) and not 0 <= self.val < 1:
            raise OptionError(f"val should be a path, or a fraction from 0 to below 1, not {self.val}", "val")
        for name in ("std", "label_std"):
            if min(getattr(self, name) or [1]) <= 0:
                raise OptionError(f"{name} should be greater than 0", name)
        if self.augment and not any(self.augment.to_config().values()):
            self.augment = None
        for name, size in (("image_size", self.image_size), ("augment", self.augment and self.augment.crop)):
            if isinstance(size, tuple) and len(size) > 2:
                raise OptionError(f"{name} should be a number or [h, w]", name)

    def _validate_folds(self) -> None:
        self.reject_options("data in folds, one of which is the validation set", "val")
        if not (self.folds and self.fold and self.fold <= self.folds):
            raise OptionError("needs both 'folds' and 'fold', the validation fold from 1 to folds", "fold")

    @property
    def validation_fraction(self) -> float:
        """The fraction of `train` that is held out."""
        if self.folds:
            return 1 / self.folds
        return self.val if isinstance(self.val, int | float) else 0.0

    @property
    def has_validation_source(self) -> bool:
        """Whether `val` is a separate source."""
        return not isinstance(self.val, int | float | None)

    def reject_options(self, subject: str, *names: str) -> None:
        """Raise `OptionError` if one of the options `names`, which do not apply to `subject`, is set."""
        for name in names:
            if getattr(self, name) is not None:
                raise OptionError(f"{name} does not apply to {subject}", name)

    def reject_other_options(self, subject: str, accepted: Collection[str]) -> None:
        """Raise `OptionError` if an option is set that is neither common to all data nor `accepted` by `subject`.

        The options that a subclass adds for its task are accepted.
        """
        names = [name for name in DataOptions.get_fields() if name not in (*COMMON_OPTIONS, *accepted)]
        self.reject_options(subject, *names)

    def to_config(self) -> dict[str, Any]:
        """Return the options, with a placeholder for data in memory, and the parse options last."""
        serializable = copy.copy(self)
        for name in ("train", "val"):
            if not isinstance(getattr(self, name), str | os.PathLike | int | float | None):
                setattr(serializable, name, IN_MEMORY)
        config = Options.to_config(serializable)
        return {name: config[name] for name in config if name not in ParseOptions.get_fields()} | config
