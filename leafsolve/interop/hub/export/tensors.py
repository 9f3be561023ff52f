"""Reads a model's weights by node, with their adapters merged, one tensor at a time."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.base.stored_arrays import LazyArray, release_pages
from leafsolve.base.terminal import format_list
from leafsolve.interop.hub.export.matching import get_sublayers, reject_node, require_options, require_type
from leafsolve.interop.lora.merging import PACKED_PROJECTIONS, merge_adapters
from leafsolve.layers import Linear
from leafsolve.net.node import Node
from leafsolve.ops import Shape
from leafsolve.storage.model_file import ModelFile

FLOAT32 = np.dtype(np.float32)
Module = dict[str, LazyArray]  # a weight, and a bias if there is one


class WeightReader:
    """Returns weights as lazy float32 arrays. Reads are recorded, so that a weight that nothing reads is rejected."""

    def __init__(self, model: ModelFile) -> None:
        weights = merge_adapters(model)
        self._unread_names = dict.fromkeys(weights)
        self._get_weight = lru_cache(1)(weights.__getitem__)  # so that all blocks of rows take one merge

    def read_parameter(self, node: Node, key: str, shape: Shape, row_range: range | None = None) -> LazyArray:
        """Return the parameter `key` of `node`, which must have `shape`, or only the rows in `row_range`."""
        if key not in node.parameters:
            reject_node(node, f"it has no {key}")
        name, actual_shape = node.parameters[key].name, node.parameters[key].shape
        if actual_shape != shape:
            reject_node(node, f"its {key} should have shape {shape}, not {actual_shape}")
        self._unread_names.pop(name, None)
        indices = row_range or range(shape[0])

        def read_rows(rows: slice) -> Array:
            selected = indices[rows]
            block = self._get_weight(name)[selected.start : selected.stop]
            result = block.astype(np.float32)
            release_pages(block)
            return result

        return LazyArray((len(indices), *shape[1:]), FLOAT32, read_rows)

    def read_module(self, node: Node, shape: Shape) -> Module:
        """Return the weight of `node`, which must have `shape`, and its bias if it has one."""
        module = {"weight": self.read_parameter(node, "weight", shape)}
        return module | ({"bias": self.read_parameter(node, "bias", shape[:1])} if "bias" in node.parameters else {})

    def read_linear(self, node: Node, shape: Shape) -> Module:
        _require_projection(node, shape[0])
        return self.read_module(node, shape)

    def read_projection(self, attention: Node, name: str, shape: Shape) -> Module:
        """Return the sublayer `name` of `attention`, which may use a third of `in_proj_weight`."""
        node = get_sublayers(attention)[name]
        if name not in PACKED_PROJECTIONS or "in_proj_weight" not in attention.parameters:
            return self.read_linear(node, shape)
        _require_projection(node, shape[0])
        start = PACKED_PROJECTIONS.index(name) * shape[0]
        rows, packed_shape = range(start, start + shape[0]), (3 * shape[0], *shape[1:])
        module = {"weight": self.read_parameter(attention, "in_proj_weight", packed_shape, rows)}
        if "bias" in node.parameters:
            module["bias"] = self.read_parameter(node, "bias", shape[:1])
        elif "in_proj_bias" in attention.parameters:
            module["bias"] = self.read_parameter(attention, "in_proj_bias", packed_shape[:1], rows)
        return module

    def reject_unread_weights(self) -> None:
        if self._unread_names:
            names = format_list(list(self._unread_names))
            raise InputError(f"cannot export {names}: the logits of the decoder do not depend on these weights")


def _require_projection(node: Node, output_count: int) -> None:
    require_type(node, Linear)
    require_options(node, "bias", num_output=output_count, flatten=False)


def add_zero_bias(module: Module) -> Module:
    """Return `module` with a bias, which is zero if it has none."""
    zeros = np.zeros(module["weight"].shape[0], np.float32)
    return {"bias": LazyArray(zeros.shape, FLOAT32, zeros.__getitem__)} | module


def concatenate_rows(arrays: Sequence[LazyArray]) -> LazyArray:
    shape = (sum(array.shape[0] for array in arrays), *arrays[0].shape[1:])
    return LazyArray(shape, FLOAT32, lambda rows: np.concatenate(list(map(np.asarray, arrays)))[rows])


def transpose_matrix(matrix: LazyArray) -> LazyArray:
    return LazyArray(matrix.shape[::-1], FLOAT32, lambda rows: np.asarray(matrix).T[rows])
