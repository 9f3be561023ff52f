"""Normalization operators, and Dropout. Statistics are float32 whatever the `stash_type`."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from leafsolve.base.errors import OptionError
from leafsolve.layers.graph.context import Context, require_constant
from leafsolve.layers.graph.operators.windows import compute_root
from leafsolve.layers.graph.registry import Operand, register
from leafsolve.layers.normalization import LRN, BatchNorm, GroupNorm
from leafsolve.ops import TracedArray, detach


def _emit_moments(x: Operand, dims: tuple[int, ...]) -> list[Operand]:
    """Return the mean and the variance of `x` over `dims`, which keep a size of 1."""
    mean = x.mean(dims, keepdims=True)
    return [mean, np.mean((x - detach(mean)) ** 2, dims, keepdims=True)]


def _get_trailing_axes(x: Operand, first_axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(first_axis, x.ndim), x.ndim))


def _align_channels(x: Operand, *vectors: Operand) -> list[Operand]:
    """Return `vectors`, which have one value for each channel of `x`, in a shape that broadcasts with it."""
    if any(vector.shape != x.shape[1:2] for vector in vectors):
        shapes = ", ".join(str(vector.shape) for vector in vectors)
        raise OptionError(f"requires one value for each channel of shape {x.shape}, got shapes {shapes}")
    return [vector[:, *[None] * (x.ndim - 2)] for vector in vectors]


@register("BatchNormalization")
def normalize_batch(
    x: Operand, scale: Operand, bias: Operand, mean: Operand, variance: Operand, /, *, context: Context,
    epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Operand:  # fmt: skip
    """Apply the `BatchNorm` layer, which updates the statistics in training, if they are this node's own parameters.

    Otherwise they are fixed. Exporters merge equal arrays, such as the statistics of layers that were never trained.
    """
    if training_mode or context.output_count > 1:
        raise OptionError("training_mode is not supported: export the model in evaluation mode")
    if not spatial:
        raise OptionError("spatial 0 is not supported")
    vectors = scale, bias, mean, variance
    aligned_vectors = _align_channels(x, *vectors)
    if (
        isinstance(mean, TracedArray)
        and isinstance(variance, TracedArray)
        and not any(map(context.is_batched, vectors))
    ):
        scale, bias, mean, variance = map(context.to_weight, vectors)
        if mean.persistent and variance.persistent and all(map(context.is_only_reader, context.node.inputs[3:])):
            layer = BatchNorm(eps=max(epsilon, np.finfo(np.float32).tiny.item()), momentum=1 - momentum)
            return context.from_batch(layer.emit(context.tape, context.to_batch(x), mean, variance, scale, bias))
    scale, bias, mean, variance = aligned_vectors
    return (x - mean) * (scale / np.sqrt(variance + epsilon)) + bias


@register("GroupNormalization", since=21)
def normalize_groups(
    x: Operand, scale: Operand, bias: Operand, /, *, context: Context, num_groups: int, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:  # fmt: skip
    scale, bias = _align_channels(x, scale, bias)
    layer = GroupNorm(group=num_groups, eps=epsilon)
    layer.weights(x.shape)  # validates the group count
    return context.from_batch(layer.emit(context.tape, context.to_batch(x))) * scale + bias


@register("InstanceNormalization")
def normalize_instances(
    x: Operand, scale: Operand, bias: Operand, /, *, context: Context, epsilon: float = 1e-5
) -> Operand:
    """Normalize each channel. PyTorch writes a GroupNorm as this operator on a reshape, whose source is then used."""
    scale, bias = _align_channels(x, scale, bias)
    source = context.builder.get_reshape_source(context.to_array(x))
    if source.ndim > 2 and len(source) == len(x) and source.shape[1] % x.shape[1] == 0 and epsilon > 0:
        y = GroupNorm(group=x.shape[1], eps=epsilon).emit(context.tape, context.to_batch(source))
        return context.builder.reshape(context.from_batch(y), x.shape) * scale + bias
    return normalize_layer(x, scale, bias, context=context, axis=2, epsilon=epsilon)[0]


@register("LayerNormalization")
def normalize_layer(
    x: Operand, scale: Operand, bias: Operand = None, /, *, context: Context, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Operand, Operand, Operand]:  # fmt: skip
    x = context.to_array(x)
    mean, variance = _emit_moments(x, _get_trailing_axes(x, axis))
    inverse_std = ((variance + epsilon) ** -0.5).copy()
    return (x - mean) * inverse_std * scale + (0 if bias is None else bias), mean, inverse_std


@register("RMSNormalization")
def normalize_root_mean_square(
    x: Operand, scale: Operand, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Operand:
    return x * ((x * x).mean(_get_trailing_axes(x, axis), keepdims=True) + epsilon) ** -0.5 * scale


@register("MeanVarianceNormalization")
def standardize(x: Operand, /, *, context: Context, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Operand:
    x = context.to_array(x)
    mean, variance = _emit_moments(x, normalize_axis_tuple(axes, x.ndim))
    return (x - mean) / (compute_root(variance, 2) + epsilon)


@register("LpNormalization")
def normalize_length(x: Operand, /, *, axis: int = -1, p: int = 2) -> Operand:
    norm = compute_root((abs(x) ** p).sum(axis, keepdims=True), p)
    return x / np.where(norm == 0, 1, norm)


@register("LRN")
def normalize_local_response(
    x: Operand, /, *, context: Context, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Operand:
    layer = LRN(size=size, alpha=alpha, beta=beta, k=bias)
    return context.from_batch(layer.normalize(context.tape, context.to_batch(x), pad=(size - 1) // 2))


@register("Dropout")
def drop_elements(
    x: Operand, /, ratio: Operand = 0.5, training_mode: Operand = None, *, seed: int = 0
) -> tuple[Operand, Operand]:
    """Return `x` and a mask that keeps all of it, as ONNX specifies outside `training_mode`."""
    is_training = training_mode is not None and require_constant(training_mode, "training_mode")
    if is_training and require_constant(np.asarray(ratio) if isinstance(ratio, float) else ratio, "ratio"):
        raise OptionError("training_mode is not supported: export the model in evaluation mode")
    return x, np.broadcast_to(True, x.shape)
