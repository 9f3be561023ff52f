"""Converters for Caffe's standard layers, except losses and metrics."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from leafsolve.interop.building import Config, compact_sizes, reject_if
from leafsolve.interop.caffe.builder import ParameterSpec
from leafsolve.interop.caffe.converter import CaffeLayer, Converter
from leafsolve.interop.caffe.prototxt import get_enum_name, get_optional_field

ONES_INITIALIZER: Config = {"type": "constant", "value": 1}
ELTWISE_LAYER_TYPES = {"PROD": "Multiply", "SUM": "Add", "MAX": "Maximum"}


def _get_window_sizes(options: Any, field: str, default: int) -> int | list[int]:
    """Return a window option, from its `_h` and `_w` fields if either is set."""
    prefix = field.removesuffix("_size")
    if field != "dilation" and (options.HasField(f"{prefix}_h") or options.HasField(f"{prefix}_w")):
        return [getattr(options, f"{prefix}_h"), getattr(options, f"{prefix}_w")]
    return compact_sizes(np.ravel(getattr(options, field)).tolist() or [default])


def _add_projection(layer: CaffeLayer, layer_type: str, options: Any, **window: Any) -> list[str]:
    """Add a layer that has `num_output`, a weight and an optional bias."""
    outputs = layer.add_main(layer_type, num_output=options.num_output, **window, bias=options.bias_term)
    specs = [ParameterSpec("weight", options.weight_filler, "xavier", default_decay_mult=1)]
    if options.bias_term:
        specs.append(ParameterSpec("bias", options.bias_filler, "constant"))
    layer.add_parameters(specs)
    return outputs


def convert_convolution(layer: CaffeLayer, layer_type: str = "Convolution") -> list[str]:
    options = layer.message.convolution_param
    layer.require_channel_axis(options.axis)
    reject_if(len(layer.inputs) > 1, "several bottoms")
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0, "dilation": 1}
    window = {field: _get_window_sizes(options, field, default) for field, default in defaults.items()}
    return _add_projection(layer, layer_type, options, **window, group=options.group)


def convert_inner_product(layer: CaffeLayer) -> list[str]:
    options = layer.message.inner_product_param
    layer.require_channel_axis(options.axis)
    filler = options.weight_filler
    if options.transpose and get_enum_name(filler, "variance_norm") != "AVERAGE":
        filler.variance_norm = 1 - filler.variance_norm  # swaps FAN_IN and FAN_OUT
    (name,) = _add_projection(layer, "Linear", options)
    weights, weight_name = layer.builder.weights, f"{name}.weight"
    if weight_name in weights:
        matrix = weights[weight_name].reshape(-1, weights[weight_name].shape[-1])
        weights[weight_name] = matrix.T if options.transpose else matrix
    return [name]


def convert_embed(layer: CaffeLayer) -> list[str]:
    options = layer.message.embed_param
    sample_shape = layer.input_shape[1:]
    reject_if(math.prod(sample_shape) > 1, "several indices per sample")
    reject_if(options.bias_term, "bias_term")
    (name,) = layer.add_main("Embedding", num_embeddings=options.input_dim, num_output=options.num_output)
    layer.add_parameters([ParameterSpec("weight", options.weight_filler, "gaussian", default_decay_mult=1)])
    return [layer.add_auxiliary("Reshape", name, shape=[*sample_shape, options.num_output]) if sample_shape else name]


def convert_pooling(layer: CaffeLayer) -> list[str]:
    """Convert a Pooling layer. A second top is an argmax mask, which resolves to the pooling's input."""
    options = layer.message.pooling_param
    method = get_enum_name(options, "pool")
    mask_tops = layer.message.top[1:]
    reject_if(method == "STOCHASTIC", "stochastic pooling")
    reject_if(mask_tops and (method != "MAX" or options.global_pooling), "a mask top of average or global pooling")
    pool = "max" if method == "MAX" else "average"
    if options.global_pooling:
        return layer.add_main("Pooling", pool=pool, global_pooling=True)

    kernel_size, stride, pad = (_get_window_sizes(options, field, 0) for field in ("kernel_size", "stride", "pad"))
    round_mode = get_enum_name(options, "round_mode").lower() if options.ceil_mode else "floor"
    if round_mode == "ceil" and not np.any(pad) and np.any(np.greater(stride, kernel_size)):
        input_size = np.array(layer.input_shape[2:])
        last_start = np.ceil((input_size - kernel_size) / stride) * stride
        reject_if((last_start >= input_size).any(), "a window that starts outside its input")
    window = {"kernel_size": kernel_size, "stride": stride, "pad": pad}
    layer.builder.mask_windows |= dict.fromkeys(mask_tops, window)
    return layer.add_main("Pooling", pool=pool, **window, round_mode=round_mode) + layer.inputs[: len(mask_tops)]


def convert_lrn(layer: CaffeLayer) -> list[str]:
    options = layer.message.lrn_param
    (x,) = layer.inputs
    if get_enum_name(options, "norm_region") == "ACROSS_CHANNELS":
        return layer.add_main("LRN", size=options.local_size, alpha=options.alpha, beta=options.beta, k=options.k)
    window = {"kernel_size": options.local_size, "stride": 1, "pad": (options.local_size - 1) // 2}
    squares = layer.add_auxiliary("Power", x, power=2)
    mean_square = layer.add_auxiliary("Pooling", squares, pool="average", **window)
    factor = layer.add_auxiliary("Power", mean_square, power=-options.beta, scale=options.alpha, shift=1)
    return layer.add_main("Multiply", x, factor)


def convert_batch_norm(layer: CaffeLayer) -> list[str]:
    """Convert a BatchNorm layer, whose blobs are weighted sums of means and variances, and the sum of the weights."""
    options, builder = layer.message.batch_norm_param, layer.builder
    momentum = round(1 - options.moving_average_fraction, 12)
    (name,) = layer.add_main(
        "BatchNorm", eps=options.eps, momentum=momentum, debiased=True, affine=False, frozen=options.use_global_stats
    )
    if blobs := builder.stored_blobs.get(layer.message.name):
        reject_if(len(blobs) != 3, f"{len(blobs)} stored blobs")
        mean_sum, variance_sum, count = (blob.ravel() for blob in blobs)
        factor = 1 / count[0] if count[0] else 0
        builder.set_weights(
            name, running_mean=mean_sum * factor, running_var=variance_sum * factor, running_count=count[:1]
        )
    else:
        builder.layers_without_weights.append(name)
    return [name]


def convert_scale(layer: CaffeLayer) -> list[str]:
    options = layer.message.scale_param
    if len(layer.inputs) == 2:
        reject_if(options.bias_term, "bias_term with two bottoms")
        return _add_broadcast(layer, "Multiply", options.axis)
    if options.num_axes == 1 and _can_merge_into_batch_norm(layer):
        layer.require_channel_axis(options.axis)
        batch_norm_config = layer.builder.layers[-1]
        del batch_norm_config["affine"]
        if not options.bias_term:
            batch_norm_config["bias"] = False
        outputs = layer.inputs[:1]
    else:
        outputs = _add_scale(layer, options, has_weight=True, has_bias=options.bias_term)
    specs = [ParameterSpec("weight", get_optional_field(options, "filler"), ONES_INITIALIZER)]
    if options.bias_term:
        specs.append(ParameterSpec("bias", options.bias_filler, "constant"))
    layer.add_parameters(specs)
    return outputs


def convert_bias(layer: CaffeLayer) -> list[str]:
    options = layer.message.bias_param
    if len(layer.inputs) == 2:
        return _add_broadcast(layer, "Add", options.axis)
    outputs = _add_scale(layer, options, has_weight=False, has_bias=True)
    layer.add_parameters([ParameterSpec("bias", options.filler, "constant")])
    return outputs


def _can_merge_into_batch_norm(layer: CaffeLayer) -> bool:
    """Return whether a Scale layer works in place on the preceding BatchNorm, and both or neither have weights."""
    builder, x = layer.builder, layer.inputs[0]
    previous = builder.layers[-1] if builder.layers else {}
    follows_batch_norm = (previous.get("name"), previous.get("type"), previous.get("affine")) == (x, "BatchNorm", False)
    is_only_consumer = (
        list(layer.message.top) == list(layer.message.bottom) and list(builder.blobs.values()).count(x) == 1
    )
    batch_norm_has_weights = x not in builder.layers_without_weights
    return (
        follows_batch_norm
        and is_only_consumer
        and batch_norm_has_weights == (layer.message.name in builder.stored_blobs)
    )


def _add_scale(layer: CaffeLayer, options: Any, has_weight: bool, has_bias: bool) -> list[str]:
    if options.num_axes:
        layer.require_channel_axis(options.axis)
    axis_count = len(layer.input_shape) - 1 if options.num_axes < 0 else options.num_axes
    return layer.add_main("Scale", weight=has_weight, bias=has_bias, num_axes=axis_count)


def _add_broadcast(layer: CaffeLayer, layer_type: str, axis: int) -> list[str]:
    """Combine two bottoms, of which the second matches the leading axes of the first."""
    x, operand = layer.inputs
    shape, operand_shape = map(layer.builder.get_shape, layer.inputs)
    is_aligned = layer.resolve_axis(axis) == 0 and operand_shape == shape[: len(operand_shape)]
    reject_if(not is_aligned, "a second bottom that does not start at axis 0")
    if operand_shape != shape:
        trailing_axes = [1] * (len(shape) - len(operand_shape))
        operand = layer.add_auxiliary("Reshape", operand, shape=[*operand_shape[1:], *trailing_axes])
    return layer.add_main(layer_type, x, operand)


def convert_prelu(layer: CaffeLayer) -> list[str]:
    options = layer.message.prelu_param
    outputs = layer.add_main("PReLU", channel_shared=options.channel_shared)
    layer.add_parameters([ParameterSpec("weight", get_optional_field(options, "filler"), None)])
    return outputs


def convert_eltwise(layer: CaffeLayer) -> list[str]:
    options = layer.message.eltwise_param
    reject_if(options.coeff and len(options.coeff) != len(layer.inputs), "a coeff for only some bottoms")
    inputs = list(map(layer.add_affine, layer.inputs, options.coeff)) if options.coeff else layer.inputs
    return layer.add_main(ELTWISE_LAYER_TYPES[get_enum_name(options, "operation")], *inputs)


def _get_log_base(options: Any) -> float:
    """Return the natural logarithm of `options.base`, in which -1 means e."""
    return 1 if options.base == -1 else math.log(options.base)


def convert_exp(layer: CaffeLayer) -> list[str]:
    options = layer.message.exp_param
    log_base = _get_log_base(options)
    return layer.add_main("Exp", layer.add_affine(layer.inputs[0], options.scale * log_base, options.shift * log_base))


def convert_log(layer: CaffeLayer) -> list[str]:
    options = layer.message.log_param
    (natural_log,) = layer.add_main("Log", layer.add_affine(layer.inputs[0], options.scale, options.shift))
    return [layer.add_affine(natural_log, 1 / _get_log_base(options))]


def convert_swish(layer: CaffeLayer) -> list[str]:
    beta = layer.message.swish_param.beta
    (x,) = layer.inputs
    if beta == 1:
        return layer.add_main("SiLU")
    return layer.add_main("Multiply", x, layer.add_auxiliary("Sigmoid", layer.add_affine(x, beta)))


def convert_softmax(layer: CaffeLayer) -> list[str]:
    return layer.add_main("Softmax", axis=layer.resolve_non_batch_axis(layer.message.softmax_param.axis))


def convert_reduction(layer: CaffeLayer) -> list[str]:
    """Convert a Reduction layer. Axis 0 is accepted in a deploy net of batch size 1, where it equals axis 1."""
    options = layer.message.reduction_param
    (x,) = layer.inputs
    shape = layer.input_shape
    first_axis = layer.resolve_axis(options.axis)
    reject_if(first_axis == 0 and (shape[0] > 1 or not layer.builder.is_deploy_net), "a reduction over the batch")
    operation = get_enum_name(options, "operation")
    if operation == "ASUM":
        x = layer.add_auxiliary("Abs", x)
    elif operation == "SUMSQ":
        x = layer.add_auxiliary("Power", x, power=2)
    x = layer.add_affine(x, options.coeff)
    axes = list(range(first_axis, len(shape))) if first_axis > 1 else None
    return layer.add_main("Reduce", x, operation="mean" if operation == "MEAN" else "sum", axes=axes)


def convert_arg_max(layer: CaffeLayer) -> list[str]:
    options = layer.message.argmax_param
    (x,) = layer.inputs
    if options.HasField("axis"):
        axis = layer.resolve_non_batch_axis(options.axis)
        return layer.add_main("ArgMax", axis=axis, top_k=options.top_k, values=options.out_max_val)
    flattened = layer.add_auxiliary("Reshape", x, shape=[1, -1, *[1] * (len(layer.input_shape) - 3)])
    if not options.out_max_val:
        return layer.add_main("ArgMax", flattened, axis=2, top_k=options.top_k)
    indices = layer.add_auxiliary("ArgMax", flattened, axis=2, top_k=options.top_k)
    values = layer.add_auxiliary("ArgMax", flattened, axis=2, top_k=options.top_k, values=True)
    return layer.add_main("Concat", indices, values)


def _resolve_axis_field(layer: CaffeLayer, options: Any, deprecated_field: str) -> int:
    axis = getattr(options, deprecated_field) if options.HasField(deprecated_field) else options.axis
    return layer.resolve_non_batch_axis(axis)


def convert_concat(layer: CaffeLayer) -> list[str]:
    if len(layer.inputs) == 1:
        return layer.inputs
    return layer.add_main("Concat", axis=_resolve_axis_field(layer, layer.message.concat_param, "concat_dim"))


def convert_slice(layer: CaffeLayer) -> list[str]:
    options, tops = layer.message.slice_param, layer.message.top
    axis = _resolve_axis_field(layer, options, "slice_dim")
    slice_points = list(options.slice_point)
    if not slice_points:
        size = layer.input_shape[axis]
        reject_if(size % len(tops), f"{len(tops)} equal parts of {size}")
        slice_points = list(range(0, size, size // len(tops)))[1:]
    return [
        layer.builder.add_layer("Slice", top, layer.inputs, axis=axis, start=start, stop=stop)
        for top, (start, stop) in zip(tops, pairwise([0, *slice_points, None]), strict=False)
    ]


def convert_crop(layer: CaffeLayer) -> list[str]:
    options = layer.message.crop_param
    first_axis = layer.resolve_axis(options.axis)
    offsets = list(options.offset) or [0]
    if first_axis == 0:
        reject_if(offsets[0], "cropping the batch")
        first_axis, offsets = 1, offsets[1:] or [0]
    return layer.add_main("Crop", axis=first_axis, offset=compact_sizes(offsets))


def _add_reshape(layer: CaffeLayer, shape: Sequence[int]) -> list[str]:
    reject_if(shape[0] != layer.input_shape[0], "a reshape that changes the batch size")
    return layer.add_main("Reshape", shape=list(shape[1:]))


def convert_flatten(layer: CaffeLayer) -> list[str]:
    options = layer.message.flatten_param
    if (options.axis, options.end_axis) == (1, -1):
        return layer.add_main("Flatten")
    shape = layer.input_shape
    start, stop = layer.resolve_axis(options.axis), layer.resolve_axis(options.end_axis) + 1
    return _add_reshape(layer, [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


def convert_reshape(layer: CaffeLayer) -> list[str]:
    """Convert a Reshape layer, in whose shape 0 copies an input size and -1 is inferred."""
    options, input_shape = layer.message.reshape_param, layer.input_shape
    start = options.axis + len(input_shape) + 1 if options.axis < 0 else options.axis
    stop = len(input_shape) if options.num_axes < 0 else start + options.num_axes
    sizes = [size or input_shape[axis] for axis, size in enumerate(options.shape.dim, start)]
    shape = [*input_shape[:start], *sizes, *input_shape[stop:]]
    return _add_reshape(layer, [math.prod(input_shape) // -math.prod(shape) if size < 0 else size for size in shape])


def _make_converter(layer_type: str, message_field: str = "", **fields: str) -> Converter:
    """Return a converter to one layer. `fields` maps each of its options to a field of `message_field`."""

    def convert_layer(layer: CaffeLayer) -> list[str]:
        options = {key: getattr(getattr(layer.message, message_field), field) for key, field in fields.items()}
        return layer.add_main(layer_type, **options)

    return convert_layer


CONVERTERS: dict[str, Converter] = {
    "Convolution": convert_convolution,
    "Deconvolution": partial(convert_convolution, layer_type="Deconvolution"),
    "InnerProduct": convert_inner_product,
    "Embed": convert_embed,
    "Pooling": convert_pooling,
    "LRN": convert_lrn,
    "BatchNorm": convert_batch_norm,
    "Scale": convert_scale,
    "Bias": convert_bias,
    "ReLU": _make_converter("ReLU", "relu_param", negative_slope="negative_slope"),
    "PReLU": convert_prelu,
    "ELU": _make_converter("ELU", "elu_param", alpha="alpha"),
    "Sigmoid": _make_converter("Sigmoid"),
    "TanH": _make_converter("TanH"),
    "BNLL": _make_converter("Softplus"),
    "AbsVal": _make_converter("Abs"),
    "Power": _make_converter("Power", "power_param", power="power", scale="scale", shift="shift"),
    "Clip": _make_converter("Clip", "clip_param", min="min", max="max"),
    "Exp": convert_exp,
    "Log": convert_log,
    "Swish": convert_swish,
    "Dropout": _make_converter("Dropout", "dropout_param", ratio="dropout_ratio"),
    "Softmax": convert_softmax,
    "Reduction": convert_reduction,
    "ArgMax": convert_arg_max,
    "Eltwise": convert_eltwise,
    "Concat": convert_concat,
    "Slice": convert_slice,
    "Crop": convert_crop,
    "Flatten": convert_flatten,
    "Reshape": convert_reshape,
    "Split": lambda layer: layer.inputs * len(layer.message.top),
    "Silence": lambda layer: [],
}
