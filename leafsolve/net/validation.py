"""Validates data against a net's inputs. Messages number samples from 0."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from leafsolve.base.arrays import Array, Dataset, IndexableArray, is_distribution
from leafsolve.base.errors import InputError
from leafsolve.layers.tape import IndexConstraint
from leafsolve.net.graph import NetGraph

CHUNK_SIZE = 2**18  # the number of elements that are read at a time, so that temporaries stay in cache


def validate_dataset(
    data: Dataset, shapes: Mapping[str, Sequence[int]], index_constraints: Sequence[tuple[str, IndexConstraint]]
) -> Dataset:
    """Return `data` with only the arrays named in `shapes`, or raise `InputError` if a net cannot read them.

    Args:
        data: The dataset.
        shapes: The batch shape of each required array.
        index_constraints: The range of each array that the net uses as indices.
    """
    for name in shapes:
        if name not in data.arrays:
            available = ", ".join(data.arrays) or "none"
            raise InputError(f"{data.source}: the net needs the array '{name}', but the data has only {available}")
    data = data.select_arrays(shapes)
    sample_counts = {name: array.shape[0] for name, array in data.arrays.items()}
    if len(set(sample_counts.values())) > 1:
        details = ", ".join(f"{name} has {count} rows" for name, count in sample_counts.items())
        raise InputError(f"{data.source}: the arrays differ in length: {details}")
    for name in data.arrays:
        _validate_array(data, name, tuple(shapes[name][1:]))
    for name, constraint in index_constraints:
        if name in shapes:
            _validate_indices(f"{data.source}: '{name}'", data.arrays[name], constraint)
    return data


def validate_soft_labels(data: Dataset, graph: NetGraph) -> None:
    """Raise `InputError` if an array of `data` that `graph` reads as probabilities is no distribution over axis 1."""
    for name in filter(data.arrays.__contains__, graph.soft_label_names):
        may_be_padded = bool(graph.topology.lengths) and len(data.arrays[name].shape) > 2
        for start, chunk in _read_chunks(data.arrays[name]):
            is_valid = is_distribution(chunk) | (may_be_padded & ~chunk.any(axis=1))
            if not is_valid.all():
                row, *position = map(int, np.unravel_index(is_valid.argmin(), is_valid.shape))
                values = np.moveaxis(chunk[row], 0, -1)[tuple(position)]
                raise InputError(
                    f"{data.source}: row {start + row} of '{name}' has the minimum {values.min():g} and the sum "
                    f"{values.sum():g} over its classes, but soft labels should be non-negative and sum to 1"
                )


def validate_batch_indices(
    source_name: str,
    batch: Mapping[str, Array],
    sample_indices: Array,
    index_constraints: Sequence[tuple[str, IndexConstraint]],
) -> None:
    """Raise `InputError` if an array of `batch` violates its constraint. The message names one of `sample_indices`."""
    for name, constraint in index_constraints:
        if name in batch:
            _validate_indices(f"{source_name}: '{name}'", batch[name], constraint, sample_indices)


def looks_channels_last(sample_shape: Sequence[int]) -> bool:
    """Return whether `sample_shape` is probably that of an (H, W, C) image."""
    return len(sample_shape) == 3 and sample_shape[2] in (1, 3) and min(sample_shape[:2]) > 4


def _validate_array(data: Dataset, name: str, expected_shape: tuple[int, ...]) -> None:
    array = data.arrays[name]
    if array.dtype.kind in "US":
        raise InputError(f"{data.source}: '{name}' should hold numbers, not text")
    shape = data.get_sample_shape(name)
    if shape != expected_shape:
        message = f"{data.source}: each row of '{name}' should have shape {expected_shape}, not {shape}"
        if array.shape == expected_shape:
            message += ": for one sample, pass data[None]"
        if len(shape) == 3 and (shape[2], *shape[:2]) == expected_shape:
            message += ": put the channels first"
        raise InputError(message)
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and (match := _find_first(array, _is_non_finite)):
        row, value = match
        raise InputError(f"{data.source}: row {row} of '{name}' holds {value}: expected finite float32 values")


def _validate_indices(
    subject: str, indices: IndexableArray, constraint: IndexConstraint, rows: Array | None = None
) -> None:
    def is_invalid(chunk: Array) -> Array:
        is_outside = (chunk < constraint.min_value) | (chunk >= constraint.limit)
        return np.asarray((is_outside | (np.floor(chunk) != chunk)) & (chunk != constraint.ignored_value))

    value_range = getattr(indices, "value_range", None)  # of tokens, whose padded rows may be far more values
    if value_range is not None and not is_invalid(value_range).any():
        return
    if match := _find_first(indices, is_invalid):
        position, value = match
        row = position if rows is None else rows[position]
        raise InputError(
            f"{subject} has {value:g} in row {row}, but layer {constraint.layer_name} takes whole numbers "
            f"from {constraint.min_value} to {constraint.limit - 1}{_format_range_hint(indices, constraint)}"
        )


def _format_range_hint(indices: IndexableArray, constraint: IndexConstraint) -> str:
    if constraint.min_value < 0:
        return ""
    if constraint.min_value:
        return ": a length is the number of unpadded positions of a sample"
    minimum = min(chunk.min() for _, chunk in _read_chunks(indices))
    maximum = max(chunk.max() for _, chunk in _read_chunks(indices))
    if (minimum, maximum) == (1, constraint.limit):
        return "; the labels look 1-based: subtract 1"
    if maximum >= constraint.limit and maximum % 1 == 0:
        return f"; the largest is {maximum:g}, which needs {maximum + 1.0:g} classes"
    return ""


def _is_non_finite(chunk: Array) -> Array:
    """Return which elements of `chunk` are NaN, infinite, or beyond the range of float32."""
    return np.asarray(~(np.isfinite(chunk) if chunk.itemsize <= 4 else np.abs(chunk) <= np.finfo(np.float32).max))


def _read_chunks(array: IndexableArray) -> Iterator[tuple[int, Array]]:
    """Yield consecutive ranges of rows, each with the index of its first row."""
    row_size = max(math.prod(array.shape[1:]), 1)
    row_count = max(CHUNK_SIZE // row_size, 1)
    for start in range(0, array.shape[0], row_count):
        yield start, np.asarray(array[start : start + row_count])


def _find_first(array: IndexableArray, predicate: Callable[[Array], Array]) -> tuple[int, float] | None:
    """Return the row and the value of the first element that satisfies `predicate`."""
    for start, chunk in _read_chunks(array):
        matches = predicate(chunk)
        if np.count_nonzero(matches):  # faster than `any` for a few rows
            index = np.unravel_index(matches.argmax(), matches.shape)
            return start + int(index[0]), float(chunk[index])
    return None
