"""Copies a run's weights between the device and the host, leaving frozen ones out of repeated copies."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.stored_arrays import StoredArray, are_equal
from leafsolve.params import ParameterStore


class RunWeights:
    """The weights of `table`, divided into frozen ones, which are constant, and mutable ones.

    If a callback or a plug-in solver assigns a frozen weight, all weights are mutable from then on.
    """

    def __init__(self, table: ParameterStore) -> None:
        self._table = table
        self._arrays = table.get_arrays()
        self.frozen_names = {parameter.name for parameter in table.frozen}
        self._former_frozen_values: dict[str, Array] = {}  # which complete the copies made before such an assignment
        table.before_frozen_assignment = self._mark_all_mutable

    def _mark_all_mutable(self) -> None:
        self._former_frozen_values |= self.read_values(self.frozen_names)
        self.frozen_names = set()

    @property
    def frozen_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._table.frozen if parameter.name in self.frozen_names)

    def read_values(self, names: Iterable[str]) -> dict[str, Array]:
        """Copy the weights `names` to the host."""
        return {name: self._arrays[name].numpy() for name in names}

    def get_frozen(self) -> dict[str, StoredArray]:
        """Return the frozen weights in their stored dtypes. They are read from the device on each access."""
        return {name: x for name, x in self._table.get_stored_arrays().items() if name in self.frozen_names}

    def read_mutable(self) -> dict[str, Array]:
        """Copy the mutable weights to the host."""
        return self.read_values(name for name in self._arrays if name not in self.frozen_names)

    def add_frozen(self, mutable_values: Mapping[str, Array]) -> dict[str, StoredArray]:
        """Return all weights as they were when `read_mutable` returned `mutable_values`."""
        return {**self.get_frozen(), **self._former_frozen_values, **mutable_values}

    def select_changes(self, values: Mapping[str, StoredArray]) -> dict[str, Array]:
        """Return float32 copies of `values`, without the frozen weights that already have theirs."""
        frozen = self.get_frozen()
        changed_names = [name for name in values if name not in frozen or not are_equal(values[name], frozen[name])]
        return {name: np.array(values[name], np.float32) for name in changed_names}

    def load_mutable(self, values: Mapping[str, Array]) -> None:
        """Restore what `read_mutable` returned. Frozen weights in `values` are ignored."""
        for name, array in (self._former_frozen_values | dict(values)).items():
            if name not in self.frozen_names:
                self._arrays[name].assign(array)

    @contextmanager
    def use_values(self, values: Mapping[str, Array]) -> Iterator[None]:
        """Replace weights, frozen ones included, with `values` within the block."""
        frozen_names, self.frozen_names = self.frozen_names, set()
        original_values = self.read_values(values.keys() | self._former_frozen_values.keys())
        self.load_mutable(values)
        try:
            yield
        finally:
            self.load_mutable(original_values)
            self.frozen_names = frozen_names
