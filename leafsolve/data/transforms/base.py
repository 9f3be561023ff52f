"""The interfaces of input transforms and target transforms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from leafsolve.base.arrays import Array, Dataset
from leafsolve.base.errors import InputError, OptionError, format_suggestion
from leafsolve.config.registry import Registered
from leafsolve.data.sequences.text import TextEncoder
from leafsolve.data.tables.columns import Column
from leafsolve.data.tables.options import ParseOptions

if TYPE_CHECKING:
    from leafsolve.data.sources import Source


class UnknownClassError(InputError):
    """The data has a class that the model lacks."""


class OutputScaling(NamedTuple):
    """Converts standardized outputs to the units of the targets: output · `factor` + `offset`."""

    factor: Array
    offset: Array

    def apply(self, output: Array) -> Array:
        """Return `output` in the units of the targets."""
        return np.asarray(output * self.factor + self.offset)


class TargetTransform(Registered, family="target transform"):
    """Encodes raw targets as the array `label`."""

    sample_weight: Column | None = None  # the column, or the name of the array, that weights the samples

    @property
    def classes(self) -> list[str] | None:
        """The class names by index, if the targets are named classes."""
        return None

    def get_columns(self) -> list[Column]:
        """Return the table columns that hold the targets."""
        return []

    def get_output_scaling(self) -> OutputScaling | None:
        """Return the inverse of the standardization, if the targets are standardized."""
        return None

    def apply(self, dataset: Dataset, labelled: bool = True) -> Dataset:
        """Return `dataset` with its `label` encoded. Class names become indices, or are dropped unless `labelled`."""
        labels = dataset.arrays.get("label")
        if labels is None or labels.dtype.kind not in "US":
            return dataset
        if not labelled:
            return dataset.select_arrays(name for name in dataset.arrays if name != "label")
        indices = self._encode_class_names(np.asarray(labels).astype(str), dataset)
        return replace(dataset, arrays={**dataset.arrays, "label": indices})

    def _encode_class_names(self, names: Array, dataset: Dataset) -> Array:
        index_by_name = {name: index for index, name in enumerate(self.classes or [])}
        distinct_names, first_indices, inverse = np.unique(names, return_index=True, return_inverse=True)
        for name, flat_index in zip(distinct_names, first_indices, strict=True):
            if name not in index_by_name:
                index = np.unravel_index(flat_index, names.shape)[0]
                sample = dataset.file_paths[index] if dataset.file_paths else f"sample {index}"
                suggestion = format_suggestion(name, index_by_name)
                raise UnknownClassError(
                    f"{dataset.source}: the model has no class '{name}', the label of {sample} {suggestion}"
                )
        return np.array([index_by_name[name] for name in distinct_names])[inverse]


class InputTransform(Registered, family="input transform"):
    """Reads a source and encodes it as the arrays that a net takes."""

    task: ClassVar[str | None] = None  # the name of the task, for a transform that only one task uses

    def load_dataset(self, source: Source, targets: TargetTransform, labelled: bool) -> Dataset:
        """Read and encode `source`.

        Args:
            source: The raw samples.
            targets: The transform of the labels.
            labelled: Whether labels are needed. If not, they are neither read nor validated.
        """
        raise NotImplementedError

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy for files that differ from the training files as the `data` keys in `overrides` describe."""
        validate_override_keys(overrides, ())
        return self

    def get_columns(self) -> list[Column]:
        """Return the table columns that are inputs."""
        return []

    def get_weight_bound_columns(self) -> list[Column]:
        """Return the input columns that weights are valid for only under the same names and in the same order."""
        return self.get_columns()

    def get_text_encoder(self) -> TextEncoder | None:
        """Return the encoder of the inputs that are text."""
        return None

    def describe_inputs(self, sample_shape: tuple[int, ...]) -> str:
        """Return the type of input, in words. A model can be fine-tuned only on data with the same description."""
        return "images" if len(sample_shape) == 3 else "arrays"


def validate_override_keys(overrides: Mapping[str, Any], allowed_keys: Sequence[str]) -> None:
    """Raise `OptionError` if `overrides` has a key outside `allowed_keys`."""
    for key in overrides:
        if key not in allowed_keys:
            raise OptionError(f"{key} cannot be set for this model {format_suggestion(key, allowed_keys)}", key)


def override_parse_options(options: ParseOptions, overrides: Mapping[str, Any]) -> ParseOptions:
    """Return a copy of `options` with the values in `overrides`."""
    validate_override_keys(overrides, list(ParseOptions.get_fields()))
    return ParseOptions.from_config(options.to_config() | dict(overrides))
