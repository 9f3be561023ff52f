"""Converters for the layers of Caffe's forks."""

import numpy as np

from leafsolve.interop.building import compact_sizes, reject_if
from leafsolve.interop.caffe.builder import ParameterSpec
from leafsolve.interop.caffe.converter import CaffeLayer, Converter
from leafsolve.interop.caffe.layers import ONES_INITIALIZER, convert_convolution
from leafsolve.interop.caffe.prototxt import get_enum_name, get_optional_field


def convert_depthwise_convolution(layer: CaffeLayer) -> list[str]:
    """Convert ShuffleNet's ConvolutionDepthwise, which has one kernel per channel regardless of its options."""
    options = layer.message.convolution_param
    options.group = options.num_output = layer.input_shape[1]
    return convert_convolution(layer)


def convert_axpy(layer: CaffeLayer) -> list[str]:
    """Convert SENet's Axpy: a · x + y, with one factor in a per channel."""
    reject_if(len(layer.inputs) != 3, f"{len(layer.inputs)} bottoms instead of 3")
    factors, x, y = layer.inputs
    rank = len(layer.builder.get_shape(x))
    if len(layer.input_shape) != rank:
        factors = layer.add_auxiliary("Reshape", factors, shape=[-1, *[1] * (rank - 2)])
    return layer.add_main("Add", layer.add_auxiliary("Multiply", x, factors), y)


def convert_bn(layer: CaffeLayer) -> list[str]:
    """Convert a BN layer.

    PSPNet's has a scale, a shift, a mean and a variance. SegNet's has the statistics folded into the first two.
    """
    options = layer.message.bn_param
    fields = {field.name: value for field, value in options.ListFields()}
    specs = [
        ParameterSpec("weight", fields.get("slope_filler", fields.get("scale_filler")), ONES_INITIALIZER),
        ParameterSpec("bias", fields.get("bias_filler", fields.get("shift_filler")), "constant"),
    ]
    if get_enum_name(options, "bn_mode") == "INFERENCE":
        outputs = layer.add_main("Scale")
        layer.add_parameters(specs)
        return outputs

    blobs = layer.builder.stored_blobs.get(layer.message.name, [])
    reject_if(len(blobs) == 2, "a BN without statistics and without bn_mode: INFERENCE")
    momentum = round(1 - options.momentum, 12)
    (name,) = layer.add_main("BatchNorm", eps=options.eps, momentum=momentum, frozen=options.frozen)
    layer.add_parameters(specs, statistics_count=2)
    if blobs:
        layer.builder.set_weights(name, running_mean=blobs[2], running_var=blobs[3])
    return [name]


def convert_interp(layer: CaffeLayer) -> list[str]:
    """Convert DeepLab's and PSPNet's Interp."""
    options = layer.message.interp_param
    reject_if(options.pad_beg or options.pad_end, "pad_beg and pad_end")
    if len(layer.inputs) > 1:
        return layer.add_main("Resize", coordinates="align_corners")
    size = np.array([options.height, options.width])
    if options.HasField("zoom_factor") != options.HasField("shrink_factor") or not size.all():
        reject_if(min(options.zoom_factor, options.shrink_factor) < 1, "a zoom_factor or shrink_factor below 1")
        size = (np.array(layer.input_shape[2:]) - 1) // options.shrink_factor * options.zoom_factor + 1
    return layer.add_main("Resize", size=compact_sizes(size), coordinates="align_corners")


def convert_upsample(layer: CaffeLayer) -> list[str]:
    """Convert an Upsample layer. SegNet's takes a pooling mask; YOLO's has none, and repeats pixels."""
    options, builder = layer.message.upsample_param, layer.builder
    scales = np.array([options.scale_h or options.scale, options.scale_w or options.scale])
    if len(layer.inputs) == 1:
        return layer.add_main("Upsample", scale=compact_sizes(scales))
    mask_blob = layer.message.bottom[1]
    reject_if(mask_blob not in builder.mask_windows, "a second bottom that is not a pooling mask")
    input_size, unpooled_size = (builder.get_shape(x)[2:] for x in layer.inputs)
    size = (options.upsample_h, options.upsample_w)
    if not all(size):
        size = tuple((scales * input_size - [options.pad_out_h, options.pad_out_w]).tolist())
    reject_if(size != unpooled_size, f"an output size of {size} with a mask from an input of size {unpooled_size}")
    return layer.add_main("Unpool", **builder.mask_windows[mask_blob])


def convert_normalize(layer: CaffeLayer) -> list[str]:
    """Convert SSD's Normalize."""
    options = layer.message.norm_param
    (x,) = layer.inputs
    if options.across_spatial:
        square_sum = layer.add_auxiliary("Reduce", layer.add_auxiliary("Power", x, power=2), keep=True)
        inverse_norm = layer.add_auxiliary("Power", square_sum, power=-0.5, shift=options.eps)
        x = layer.add_auxiliary("Multiply", x, inverse_norm)
    else:
        x = layer.add_auxiliary("Normalize", x, eps=options.eps)
    outputs = layer.add_main("Scale", x, bias=False, num_axes=0 if options.channel_shared else 1)
    layer.add_parameters([ParameterSpec("weight", get_optional_field(options, "scale_filler"), ONES_INITIALIZER)])
    return outputs


def convert_permute(layer: CaffeLayer) -> list[str]:
    """Convert SSD's Permute, in which the axes that `order` omits follow in their original order."""
    order = list(dict.fromkeys([*layer.message.permute_param.order, *range(len(layer.input_shape))]))
    reject_if(order[0] != 0, "moving the batch axis")
    return layer.add_main("Permute", order=order)


def convert_prior_box(layer: CaffeLayer) -> list[str]:
    """Convert SSD's PriorBox."""
    options = layer.message.prior_box_param
    lists = {field: list(getattr(options, field)) for field in ("min_size", "max_size", "aspect_ratio", "variance")}
    step = [options.step_h or options.step, options.step_w or options.step]
    image_size = [options.img_h or options.img_size, options.img_w or options.img_size]
    lists["step"] = step if all(step) else []
    lists["image_size"] = image_size if all(image_size) else []
    nonempty_lists = {name: values for name, values in lists.items() if values}
    return layer.add_main("PriorBox", **nonempty_lists, flip=options.flip, clip=options.clip, offset=options.offset)


def convert_detection_output(layer: CaffeLayer) -> list[str]:
    """Convert SSD's DetectionOutput."""
    options = layer.message.detection_output_param
    nms = options.nms_param
    reject_if(get_enum_name(options, "code_type") != "CENTER_SIZE", "a code_type other than CENTER_SIZE")
    reject_if(not options.share_location, "share_location: false")
    reject_if(options.variance_encoded_in_target or nms.eta != 1, "variance_encoded_in_target, or an eta other than 1")
    boxes_per_class = nms.top_k if nms.top_k > 0 else layer.builder.get_shape(layer.inputs[-1])[-1] // 4
    return layer.add_main(
        "Detections",
        *layer.inputs[:3],
        num_classes=options.num_classes,
        background=options.background_label_id,
        threshold=options.confidence_threshold,
        overlap=nms.nms_threshold,
        top_k=boxes_per_class,
        keep=options.keep_top_k if options.keep_top_k > 0 else boxes_per_class * options.num_classes,
    )


CONVERTERS: dict[str, Converter] = {
    "ConvolutionDepthwise": convert_depthwise_convolution,
    "DepthwiseConvolution": convert_convolution,
    "ShuffleChannel": lambda layer: layer.add_main("ChannelShuffle", group=layer.message.shuffle_channel_param.group),
    "ReLU6": lambda layer: layer.add_main("Clip", min=0, max=6),
    "Axpy": convert_axpy,
    "BN": convert_bn,
    "Interp": convert_interp,
    "Upsample": convert_upsample,
    "Normalize": convert_normalize,
    "Permute": convert_permute,
    "PriorBox": convert_prior_box,
    "DetectionOutput": convert_detection_output,
}
