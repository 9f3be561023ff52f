"""Gives an imported ONNX graph's arrays the file's own shapes, where those do not start with a batch axis."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.layers import Graph
from leafsolve.net.graph import NetGraph


class OnnxLayout:
    """The axes of the inputs and outputs of `graph`, if it is an imported graph to which no loss was added."""

    def __init__(self, graph: NetGraph) -> None:
        self._unbatched_ranks: dict[str, int] = {}  # of one sample of each input that has no batch axis
        self._batch_axes: dict[str, int | None] = {}  # of each output for which that is not the first
        layer = graph.layers[0]
        if not isinstance(layer, Graph) or graph.losses:
            return
        definition = layer.definition
        if definition.batch_size is None:
            self._unbatched_ranks = {name: len(shape) - 1 for name, shape in graph.input_shapes.items()}
        for name in definition.outputs:
            aliases = [name, f"{layer.name}.{name}", *[str(layer.name)][: name == definition.outputs[0]]]
            if (axis := definition.batch_axes.get(name, 0 if definition.batch_size else None)) != 0:
                self._batch_axes |= dict.fromkeys(aliases, axis)

    def moves_batch_axis(self, name: str) -> bool:
        """Return whether `restore_axes` may change the output `name`."""
        return name in self._batch_axes

    def add_batch_axis(self, data: Any) -> Any:
        """Return `data` as a batch of one, if it is the whole input of a graph without a batch axis."""
        ranks = self._unbatched_ranks
        arrays = _read_arrays(data) if ranks else {}
        if len(ranks) == len(arrays) == 1:
            arrays = dict(zip(ranks, arrays.values(), strict=True))
        if ranks and all(name in arrays and np.ndim(arrays[name]) == rank for name, rank in ranks.items()):
            return {name: np.asarray(arrays[name])[None] for name in ranks}
        return data

    def restore_axes(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return `outputs` with the batch axis where the file has it. If it has none, one sample loses it."""

        def restore_axis(array: Array, axis: int | None) -> Array:
            if axis is None:
                return array.reshape(array.shape[len(array) == 1 :])
            return np.moveaxis(array, 0, axis)

        return {name: restore_axis(array, self._batch_axes.get(name, 0)) for name, array in outputs.items()}


def _read_arrays(data: Any) -> Mapping[str, Any]:
    """Return the arrays of a mapping, an array or a NumPy file, including 0-d ones. Other sources have none."""
    if isinstance(data, str | Path) and Path(data).suffix.lower() in (".npy", ".npz"):
        with suppress(OSError, ValueError, EOFError, BadZipFile), open(data, "rb") as file:  # the source reports it
            contents = np.load(file)
            data = dict(contents) if isinstance(contents, Mapping) else contents
    if isinstance(data, np.ndarray | np.generic):
        return {"data": data}
    return data if isinstance(data, Mapping) else {}
