"""Loads and stores. Regular indices become Slice, Pad, Reshape and Concat, and all others Gather and Scatter."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leafsolve.interop.onnx.lowering.arrays import LabelledArray, list_singletons
from leafsolve.interop.onnx.lowering.tensors import StoredTensor, TensorTable, get_value_dtype
from leafsolve.ops import Expr, Index, Map
from leafsolve.ops.index import Axis, IndirectIndex, collect_axes, count_points
from leafsolve.ops.tensor import covers_tensor

IndexEvaluator = Callable[[Index], LabelledArray]


class _Progression(NamedTuple):
    """An index that runs from `start` in steps of `step`, as `axes` are iterated in row-major order."""

    axes: Sequence[Axis]
    start: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + (count_points(self.axes) - 1) * self.step + 1

    def covers_dim(self, size: int) -> bool:
        return (self.start, self.stop, self.step) == (0, size, 1)


def _find_progressions(indices: Sequence[Index]) -> list[_Progression | None]:
    """Return the progression of each index, or None if it is irregular or shares an axis with another index."""
    use_counts = Counter(axis for index in indices for axis in index.axes)

    def find_progression(index: Index) -> _Progression | None:
        axes = sorted(collect_axes([index]), key=index.get_coefficient, reverse=True)
        step = index.terms[axes[-1]] if axes else 1
        is_nested = all(index.terms[outer] == index.terms[inner] * inner.size for outer, inner in pairwise(axes))
        is_exclusive = len(axes) == len(index.terms) and all(use_counts[axis] == 1 for axis in axes)
        return _Progression(axes, index.offset, step) if is_nested and is_exclusive and step > 0 else None

    return list(map(find_progression, indices))


class AccessLowering:
    """Lowers the loads and stores of one op."""

    def __init__(self, tensors: TensorTable, evaluate_index: IndexEvaluator) -> None:
        self._tensors = tensors
        self._graph = tensors.graph
        self._evaluate_index = evaluate_index

    def lower_load(self, load: Expr) -> LabelledArray:
        tensor, fill = load.data
        name, order = self._tensors.get_stored(tensor)
        dtype = get_value_dtype(tensor)
        if dtype is np.int64 and not float(fill).is_integer():
            name, dtype = self._graph.add_cast(name), np.float32
        indices = [load.indices[dim] for dim in order]
        sizes = [tensor.shape[dim] for dim in order]
        progressions = _find_progressions(indices)
        ranges = [
            progression or _Progression([Axis(size)], 0, 1)
            for progression, size in zip(progressions, sizes, strict=True)
        ]
        source = LabelledArray(self._graph, name, (), dtype)
        name = self._slice_ranges(source, sizes, ranges, fill, tensor.persistent)
        array = LabelledArray.split_dims(self._graph, name, [dim_range.axes for dim_range in ranges], dtype)

        irregular = {
            ranges[dim].axes[0]: indices[dim] for dim, progression in enumerate(progressions) if progression is None
        }
        index_axes = [axis for index in irregular.values() for axis in index.axes]
        are_independent = len(set(index_axes)) == len(index_axes)
        for axes in list_singletons(list(irregular)) if are_independent else [list(irregular)]:
            offsets, is_in_bounds = self._compute_offsets([irregular[axis] for axis in axes], axes)
            array = array.gather(axes, offsets)
            if is_in_bounds:
                array = is_in_bounds.apply_operator("Where", array, fill)
        return array

    def _slice_ranges(
        self, source: LabelledArray, sizes: Sequence[int], ranges: Sequence[_Progression], fill: float, is_weight: bool
    ) -> str:
        """Return `ranges` of the dimensions of `source`, with `fill` where they exceed `sizes`."""
        graph, name = self._graph, source.name
        before = [max(-dim_range.start, 0) for dim_range in ranges]
        after = [max(dim_range.stop - size, 0) for dim_range, size in zip(ranges, sizes, strict=True)]
        if any(before + after):
            fill_value = graph.add_constant(fill, source.dtype)
            name = graph.add_node("Pad", name, graph.add_integers(*before, *after), fill_value)
        ranges = [x._replace(start=x.start + count) for x, count in zip(ranges, before, strict=True)]
        is_whole = all(map(_Progression.covers_dim, ranges, map(sum, zip(before, sizes, after, strict=True))))
        if not ranges or (is_whole and not is_weight):
            return name
        bounds = zip(*((x.start, x.stop, dim, x.step) for dim, x in enumerate(ranges)), strict=True)
        result = graph.add_node("Slice", name, *(graph.add_integers(*values) for values in bounds))
        if is_whole:  # the node remains only if another sequence length reads a part, as of a position table
            graph.aliases[result] = name
        return result

    def _compute_offsets(
        self, indices: Sequence[Index], axes: Sequence[Axis]
    ) -> tuple[LabelledArray, LabelledArray | None]:
        """Return the offsets of `indices`, clipped to `axes`, and the mask of those in bounds unless all are."""
        offsets = None
        masks = []
        for index, axis in zip(indices, axes, strict=True):
            values = clipped = self._evaluate_index(index)
            if not (index.is_within(axis.size) or (len(axes) == 1 and self._is_validated(index, axis.size))):
                clipped = values.apply_operator("Clip", 0, axis.size - 1)
                masks.append(clipped.apply_operator("Equal", values, dtype=np.bool_))
            offsets = offsets.apply_operator("Mul", axis.size).apply_operator("Add", clipped) if offsets else clipped
        is_in_bounds = reduce(lambda a, b: a.apply_operator("And", b), masks) if masks else None
        return offsets or LabelledArray.from_scalar(self._graph, 0, np.int64), is_in_bounds

    def _is_validated(self, index: Index, size: int) -> bool:
        """Return whether `index` is an input that `predict` requires to be below `size`. Gather then checks it."""
        match index.indirect_values:
            case (value,) if value.op == "load" and (index.terms, index.offset) == ({IndirectIndex(value): 1}, 0):
                return covers_tensor(value) and self._tensors.validated_limits.get(value.data.tensor, np.inf) <= size
        return False

    def lower_store(self, op: Map, target: Expr, value: LabelledArray) -> None:
        """Store `value`, which has the type of the tensor, at `target`."""
        tensor = target.data.tensor
        progressions = _find_progressions(target.indices)
        ranges = [progression for progression in progressions if progression and progression.step == 1]
        groups = [dim_range.axes for dim_range in ranges]
        if len(ranges) == len(tensor.shape) and not op.ordered_axes and set(value.axes) <= target.axes:
            match [dim for dim, size in enumerate(tensor.shape) if not ranges[dim].covers_dim(size)]:
                case []:
                    return self._tensors.set_stored(tensor, StoredTensor.from_array(value, groups))
                case [dim] if ranges[dim].stop <= tensor.shape[dim]:
                    if self._tensors.can_append(tensor, dim, ranges[dim].start):
                        stored = StoredTensor.from_array(value, groups)
                        return self._tensors.append_part(tensor, dim, stored, tuple(map(count_points, groups)))
        return self._scatter_value(op, target, value, progressions)

    def _scatter_value(
        self, op: Map, target: Expr, value: LabelledArray, progressions: Sequence[_Progression | None]
    ) -> None:
        """Scatter whole slices along the dimensions that `target` covers. An extra row absorbs stores out of bounds."""
        graph, tensor = self._graph, target.data.tensor
        groups: list[Sequence[Axis]] = []
        irregular: dict[Axis, Index] = {}
        for progression, index, size in zip(progressions, target.indices, tensor.shape, strict=True):
            groups.append(progression.axes if progression and progression.covers_dim(size) else [Axis(size)])
            if not (progression and progression.covers_dim(size)):
                irregular[groups[-1][0]] = index
        name, order = self._tensors.get_stored(tensor)
        previous = LabelledArray.split_dims(graph, name, [groups[dim] for dim in order], value.dtype)
        slice_axes = [axis for axis in previous.axes if axis not in irregular]
        point_axes = [axis for axis in op.axes if axis not in slice_axes]
        row_groups = [list(irregular), *list_singletons(slice_axes)]
        rows = previous.merge_axes(row_groups)

        offsets, is_in_bounds = self._compute_offsets(list(irregular.values()), list(irregular))
        if is_in_bounds:
            offsets = is_in_bounds.apply_operator("Where", offsets, -1)
            rows = graph.add_node("Pad", rows, graph.add_integers(*[0] * len(row_groups), 1, *[0] * len(slice_axes)))
        point_groups = [point_axes, *list_singletons(slice_axes)]
        updates = value.broadcast_to(point_axes + slice_axes).merge_axes(point_groups)
        if op.ordered_axes:  # ScatterND may process equal indices in parallel
            indices = offsets.broadcast_to(point_axes + slice_axes).merge_axes(point_groups)
            rows = graph.add_node("ScatterElements", rows, indices, updates, reduction="add")
        else:
            indices = offsets.broadcast_to(point_axes).merge_axes([point_axes, []])
            rows = graph.add_node("ScatterND", rows, indices, updates)
        if is_in_bounds:
            rows = graph.add_slice(rows, 0, 0, -1)
        result = LabelledArray.split_dims(graph, rows, row_groups, value.dtype)
        self._tensors.set_stored(tensor, StoredTensor.from_array(result, groups))
