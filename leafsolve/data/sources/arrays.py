"""The base class of sources of named arrays, and the source of arrays in memory."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, ClassVar

import numpy as np

from leafsolve.base.arrays import INPUT_NAME_ALIASES, Dataset, create_dataset
from leafsolve.base.errors import InputError
from leafsolve.data.array_fitting import TrainingSamples, describe_arrays
from leafsolve.data.options import DataOptions
from leafsolve.data.preprocessing import Preprocessing
from leafsolve.data.sources.base import Source
from leafsolve.data.tables.columns import Column, group_by_name
from leafsolve.data.tables.options import ParseOptions
from leafsolve.data.tables.request import TableRequest, read_text_column
from leafsolve.data.tables.table import Table
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.base import TargetTransform

ARRAY_PROTOCOLS = ("__array__", "__array_interface__")


class ArraySource(Source):
    """Named arrays whose first axis is the sample."""

    description = "arrays"
    is_rgb: ClassVar[bool] = True  # whether three uint8 channels are known to be in RGB order

    @abstractmethod
    def read_arrays(self) -> Dataset:
        """Return the arrays."""

    def has_array(self, name: str) -> bool:
        return name in self.read_arrays().arrays

    def read_samples(self, inputs: ArrayInput, targets: TargetTransform, labelled: bool) -> Dataset:
        dataset = self.read_arrays()
        inputs.scaling.warn_if_prescaled(dataset)
        return dataset

    def read_training_samples(
        self, options: DataOptions, has_masks: bool, previous: Preprocessing | None
    ) -> TrainingSamples:
        return describe_arrays(self.read_arrays(), self.is_rgb)

    def read_table(self, request: TableRequest) -> Table:
        """Read `data` and `label` as the raw input and target columns, in the order of `request`."""
        if request.named_only:
            self._reject_view(f"a table with the column '{request.extra[0].name}'")
        dataset = self.read_arrays()
        table_columns: dict[str, Any] = {}
        for array_name, columns in (("data", request.columns), ("label", request.targets)):
            if columns and array_name in dataset.arrays:
                names = [column.display_name for column in columns]
                values = dataset.arrays[array_name][:].reshape(len(dataset), -1)
                if values.shape[1] != len(names):
                    raise InputError(
                        f"{dataset.source}: '{array_name}' should have the {len(names)} columns {', '.join(names)}, "
                        f"not {values.shape[1]}"
                    )
                table_columns |= _split_matrix(values, columns)
        return request.open_table(table_columns)


class InMemoryArraySource(ArraySource):
    """One array, a (data, label) pair, or a mapping of arrays or columns by name."""

    @staticmethod
    def matches(value: Any) -> bool:
        return isinstance(value, Mapping | list | tuple) or any(hasattr(value, name) for name in ARRAY_PROTOCOLS)

    def _get_named_values(self) -> Mapping[str, Any]:
        if isinstance(self.value, Mapping):
            return self.value
        if isinstance(self.value, tuple) and len(self.value) == 2:
            return {"data": self.value[0], "label": self.value[1]}
        return {"data": self.value}

    def has_array(self, name: str) -> bool:
        return name in self._get_named_values()

    def read_arrays(self) -> Dataset:
        return create_dataset(self._get_named_values(), "the arrays")

    def read_table(self, request: TableRequest) -> Table:
        values = self._get_named_values()
        if isinstance(self.value, Mapping):
            if _has_named_columns(values, request):
                return request.open_table(values)
        elif (request.text_column or request.pair_names) and _contains_text_pairs(values["data"]):
            labels = zip((column.name for column in request.targets), list(values.values())[1:], strict=False)
            return request.open_table(request.split_pairs(values["data"]) | dict(labels))
        elif request.text_column and _contains_strings(values["data"]):
            names = [request.text_column, *(column.name for column in request.targets)]
            return request.open_table(dict(zip(names, values.values(), strict=False)))
        return super().read_table(request)

    def read_texts(self, parse_options: ParseOptions, verbatim: bool) -> list[str] | None:
        return read_text_column(self.value, parse_options, verbatim) if isinstance(self.value, Mapping) else None


def _split_matrix(matrix: Any, columns: Sequence[Column]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the cells of each table column, from a `matrix` whose columns are `columns`."""
    start = 0
    for name, elements in group_by_name(columns).items():
        block = matrix[:, start : start + len(elements)]
        start += len(elements)
        if elements[0].type == "labels":
            yield name, [list(compress((column.element for column in elements), row)) for row in block]
        else:
            yield name, block if elements[0].type == "vector" else block[:, 0]


def _contains_strings(values: Any) -> bool:
    is_flat = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 1
    return is_flat and any(isinstance(item, str) for item in values)


def _contains_text_pairs(values: Any) -> bool:
    is_nested = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 2
    return is_nested and len(values) > 0 and _contains_strings(values[0]) and len(values[0]) == 2


def _has_named_columns(values: Mapping[str, Any], request: TableRequest) -> bool:
    """Return whether `values` are columns, one of which may be called x, rather than one `data` matrix."""
    inputs = [array for name, array in values.items() if INPUT_NAME_ALIASES.get(str(name).lower()) == "data"]
    shared_names = {column.name.lower() for column in request.columns} & {str(name).lower() for name in values}
    return not inputs or (bool(shared_names) and np.ndim(inputs[0]) < 2)
