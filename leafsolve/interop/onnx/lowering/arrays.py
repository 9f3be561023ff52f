"""ONNX values whose dimensions are labelled by loop axes, so that they broadcast and transpose by label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Any

import numpy as np

from leafsolve.interop.onnx.graph import OnnxGraph
from leafsolve.ops.index import Axis, count_points

AxisGroups = Sequence[Sequence[Axis]]  # for each dimension, the axes that it ravels: none for a size of 1


@dataclass(frozen=True)
class LabelledArray:
    """The value `name` of `graph`, with a dimension for each of `axes`. `dtype` is float32, int64 or bool."""

    graph: OnnxGraph
    name: str
    axes: tuple[Axis, ...] = ()
    dtype: type[np.generic] = np.float32

    @staticmethod
    def from_scalar(graph: OnnxGraph, value: float, dtype: type[np.generic] = np.float32) -> LabelledArray:
        return LabelledArray(graph, graph.add_constant(value, dtype), (), dtype)

    @staticmethod
    def split_dims(
        graph: OnnxGraph, name: str, groups: AxisGroups, dtype: type[np.generic] = np.float32
    ) -> LabelledArray:
        """Return the value `name`, with each dimension split into its entry of `groups`."""
        axes = tuple(chain(*groups))
        if any(len(group) > 1 for group in groups):
            copied_count = _count_leading_singletons(groups)
            name = graph.add_reshape(name, *[0] * copied_count, *(axis.size for axis in axes[copied_count:]))
        elif unit_dims := [dim for dim, group in enumerate(groups) if not group]:
            name = graph.add_node("Squeeze", name, graph.add_integers(*unit_dims))
        return LabelledArray(graph, name, axes, dtype)

    @property
    def is_constant(self) -> bool:
        return self.graph.is_constant(self.name)

    def merge_axes(self, groups: AxisGroups) -> str:
        """Return the name of a value with one dimension for each of `groups`, which partition the axes."""
        graph = self.graph
        name = graph.add_transpose(self.name, [self.axes.index(axis) for axis in chain(*groups)])
        if merged_dims := [dim for dim, group in enumerate(groups) if len(group) > 1]:
            copied_count = _count_leading_singletons(groups)
            sizes = [0] * copied_count + list(map(count_points, groups[copied_count:]))
            sizes[merged_dims[0]] = -1
            return graph.add_reshape(name, *sizes)
        unit_dims = [dim for dim, group in enumerate(groups) if not group]
        return graph.add_node("Unsqueeze", name, graph.add_integers(*unit_dims)) if unit_dims else name

    def align_axes(self, axes: Sequence[Axis]) -> str:
        """Return the name of a value that broadcasts against an array of `axes`."""
        start = min(map(axes.index, self.axes), default=len(axes))
        return self.merge_axes([[axis] if axis in self.axes else [] for axis in axes[start:]])

    def broadcast_to(self, axes: Sequence[Axis]) -> LabelledArray:
        """Return the array with exactly `axes`, which include its own."""
        name = self.align_axes(axes)
        if len(axes) > len(self.axes):
            shape = self.graph.add_integers(*(1 if axis in self.axes else axis.size for axis in axes))
            name = self.graph.add_node("Expand", name, shape)
        return replace(self, name=name, axes=tuple(axes))

    def cast(self, dtype: type[np.generic] = np.float32) -> LabelledArray:
        return self if dtype is self.dtype else replace(self, name=self.graph.add_cast(self.name, dtype), dtype=dtype)

    def apply_operator(
        self, operator: str, *others: LabelledArray | float, dtype: type[np.generic] | None = None, **attributes: Any
    ) -> LabelledArray:
        """Apply an elementwise `operator`. Numbers get the type of the last array, and so does the result by default.

        The result has the axis order of the operand that would be the most expensive to transpose.
        """
        operands = [self, *others]
        operand_dtype = next(x.dtype for x in reversed(operands) if isinstance(x, LabelledArray))
        arrays = [
            x if isinstance(x, LabelledArray) else self.from_scalar(self.graph, x, operand_dtype) for x in operands
        ]
        ranked = sorted(arrays, key=lambda x: (-len(x.axes), x.is_constant))
        axes = tuple(dict.fromkeys(axis for x in ranked for axis in x.axes))
        name = self.graph.add_node(operator, *(x.align_axes(axes) for x in arrays), **attributes)
        return LabelledArray(self.graph, name, axes, dtype or operand_dtype)

    def reduce_axes(self, operator: str, reduced_axes: Sequence[Axis]) -> LabelledArray:
        """Apply ReduceSum, ReduceMax or ReduceMin over those of `reduced_axes` that it has."""
        graph = self.graph
        dims = [dim for dim, axis in enumerate(self.axes) if axis in reduced_axes]
        if not dims:
            return self
        if operator == "ReduceSum":  # in opset 17, only ReduceSum takes its axes as an input
            name = graph.add_node(operator, self.name, graph.add_integers(*dims), keepdims=0)
        else:
            name = graph.add_node(operator, self.name, axes=dims, keepdims=0)
        return replace(self, name=name, axes=tuple(axis for axis in self.axes if axis not in reduced_axes))

    def gather(self, indexed_axes: Sequence[Axis], offsets: LabelledArray) -> LabelledArray:
        """Return the elements at the row-major `offsets` into `indexed_axes`. `offsets` has none of its axes."""
        other_axes = [axis for axis in self.axes if axis not in indexed_axes]
        dim = min(map(self.axes.index, indexed_axes))
        groups = [*list_singletons(other_axes[:dim]), indexed_axes, *list_singletons(other_axes[dim:])]
        name = self.graph.add_node("Gather", self.merge_axes(groups), offsets.name, axis=dim)
        return replace(self, name=name, axes=(*other_axes[:dim], *offsets.axes, *other_axes[dim:]))


def list_singletons(axes: Sequence[Axis]) -> list[Sequence[Axis]]:
    """Return a group for each of `axes`."""
    return [[axis] for axis in axes]


def _count_leading_singletons(groups: AxisGroups) -> int:
    return len(list(takewhile(lambda group: len(group) == 1, groups)))
