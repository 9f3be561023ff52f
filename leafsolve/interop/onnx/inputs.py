"""Exports the input transform of arrays and images."""

import numpy as np

from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.interop.onnx.graph import LENGTH_AXIS_NAME, OnnxGraph
from leafsolve.ops import Shape


def allows_any_length(transform: ArrayInput, name: str) -> bool:
    """Return whether `transform` treats all positions of the array `name` alike."""
    is_scaled_by_position = name in transform.scaling.arrays and transform.scaling.mean_shape
    return not (transform.crop or is_scaled_by_position)


def export_array_input(
    graph: OnnxGraph, name: str, sample_shape: Shape, transform: ArrayInput, holds_indices: bool, length_dim: int | None
) -> str:
    """Add an input with its scaling and its centre crop.

    `sample_shape` is the shape after cropping. The dimension `length_dim` of the batch has any size.
    """
    source_shape = transform.crop.get_source_shape(sample_shape) if transform.crop else sample_shape
    declared_shape = [LENGTH_AXIS_NAME if dim == length_dim else size for dim, size in enumerate(source_shape, 1)]
    if name in transform.scaling.arrays:
        mean, factor = transform.scaling.get_coefficients((1, *source_shape), transform.channels_last)
        x = graph.add_input(name, declared_shape, mean.dtype)
        centered = graph.add_node("Sub", x, graph.add_constant(mean, mean.dtype))
        x = graph.add_node("Mul", centered, graph.add_constant(factor, mean.dtype))
    else:
        x = graph.add_input(name, declared_shape, np.int64 if holds_indices else np.float32)
    for axis, (source_size, size) in enumerate(zip(source_shape, sample_shape, strict=True), 1):
        if size < source_size:
            x = graph.add_slice(x, axis, (source_size - size) // 2, (source_size + size) // 2)
    return x
