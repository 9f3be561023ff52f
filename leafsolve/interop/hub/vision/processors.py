"""Reads the image processors of transformers and the `pretrained_cfg` of timm."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from leafsolve.data.images.resizing import ResizeOptions
from leafsolve.data.transforms.arrays import ArrayInput
from leafsolve.data.transforms.images import ImageDecoding
from leafsolve.data.transforms.scaling import InputScaling
from leafsolve.interop.hub.declaration import ModelInputs
from leafsolve.interop.hub.repository import Repository
from leafsolve.interop.hub.settings import Settings
from leafsolve.interop.imported import DEFAULT_BATCH_SIZE

Statistic = float | Sequence[float]  # for all channels, or for each
SizePair = Annotated[list[PositiveInt], Field(min_length=2, max_length=2)]
SizeMapping = dict[str, PositiveInt | None]
CropFraction = Annotated[float, Field(gt=0, le=1)]

PROCESSOR_FILE = "preprocessor_config.json"
PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by `resample`
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
DEFAULT_SIZE = 224
DEFAULT_CROP_FRACTION = 0.875
MIN_UNCROPPED_SIZE = 384  # from this size on, ConvNeXt's processor stretches the image instead of cropping it
NO_EFFECT_PROCESSOR_KEYS = (
    "do_convert_rgb",  # images are always converted, whereas the library fails on another mode without it
    *("processor_class", "data_format", "input_data_format", "device", "return_tensors", "disable_grouping"),
    *("do_reduce_labels", "reduce_labels", "image_seq_length", "pad_size"),  # for masks, prompts and `do_pad`
)
NO_EFFECT_TIMM_KEYS = (
    *("test_input_size", "test_crop_pct", "test_pool_size"),  # timm uses them only on request
    *("fixed_input_size", "min_input_size", "pool_size", "first_conv", "classifier", "num_classes"),  # descriptions
    *("architecture", "tag", "license", "description", "notes", "origin_url", "paper_name", "paper_ids"),
    *("url", "file", "hf_hub_id", "source", "custom_load"),  # of the weights that the repository was made from
)


class Processor(NamedTuple):
    """The defaults of an image processor class."""

    size: int | list[int]
    is_square: bool  # whether an integer `size` is both sides, or the shorter one
    filter: str
    crops: bool = False
    crop_fraction: float | None = None  # set if the class has `crop_pct`
    mean: Statistic = 0.5
    std: Statistic = 0.5


PROCESSORS = {
    "ViT": Processor(224, True, "bilinear"),
    "DeiT": Processor(256, True, "bicubic", crops=True),
    "Bit": Processor(224, False, "bicubic", crops=True, mean=CLIP_MEAN, std=CLIP_STD),
    "ConvNext": Processor(384, False, "bicubic", crop_fraction=DEFAULT_CROP_FRACTION),
    "MobileNetV2": Processor(256, False, "bilinear", crops=True),
}


def read_image_processor(repository: Repository, default_class: str) -> ModelInputs:
    """Return the inputs of a transformers model. `default_class` is its architecture's key in `PROCESSORS`."""
    config, settings = repository.config, repository.read_settings(PROCESSOR_FILE)
    channel_count = config.get("num_channels", 3, PositiveInt)
    image_size = config.get("image_size", DEFAULT_SIZE, PositiveInt | SizePair)
    if repository.has_file(PROCESSOR_FILE):
        processor = _select_processor(settings, default_class)
    else:
        processor = _infer_processor(default_class, image_size)
    settings.ignore(*NO_EFFECT_PROCESSOR_KEYS)
    settings.require("do_pad", False, None)
    size, resize = _read_geometry(settings, processor)

    scale = _get_option(settings, "rescale_factor", 1 / 255, PositiveFloat)
    mean = _read_statistic(settings, "image_mean", processor.mean, channel_count, float)
    std = _read_statistic(settings, "image_std", processor.std, channel_count, PositiveFloat)
    if not _get_option(settings, "do_rescale", True, bool):
        scale = 1
    if not _get_option(settings, "do_normalize", True, bool):
        mean, std = 0, 1
    return _build_inputs([channel_count, *(size or _expand_size(image_size))], resize, mean, std, scale)


def _select_processor(settings: Settings, default_class: str) -> Processor:
    suffixes = ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
    classes: dict[str | None, Processor | None] = {None: None}
    classes |= {name + suffix: processor for name, processor in PROCESSORS.items() for suffix in suffixes}
    processors = [settings.choose(key, None, classes) for key in ("image_processor_type", "feature_extractor_type")]
    return next(filter(None, processors), PROCESSORS[default_class])


def _infer_processor(default_class: str, image_size: int | list[int]) -> Processor:
    """Return the usual preprocessing of an architecture, for a directory without an image processor."""
    processor = PROCESSORS[default_class]
    if default_class in ("Bit", "ConvNext"):
        processor = processor._replace(mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return processor if processor.crops else processor._replace(size=image_size)


def _get_option(settings: Settings, key: str, default: Any, annotation: Any) -> Any:
    """Return the value of `key`. As in both libraries, null selects the default."""
    value = settings.get(key, None, annotation | None)
    return default if value is None else value


def _expand_size(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _read_size(settings: Settings, key: str, default: int | list[int], is_square: bool) -> int | list[int]:
    """Return the shorter side, or the height and the width."""
    size: int | list[int] | dict[str, Any] = _get_option(settings, key, default, PositiveInt | SizePair | SizeMapping)
    if not isinstance(size, dict):
        return _expand_size(size) if is_square else size
    match {name: side for name, side in size.items() if side}:
        case {"height": height, "width": width, **others} if not others:
            return [height, width]
        case {"shortest_edge": side, **others} if not others and key == "size":
            return int(side)
    settings.reject(key, f"supported: height and width{', or shortest_edge' if key == 'size' else ''}")
    return default


def _read_geometry(settings: Settings, processor: Processor) -> tuple[list[int] | None, ResizeOptions | None]:
    """Return the (H, W) that the net receives and the way to it, or None twice if images keep their size."""
    has_default_size = settings.get("size", None, Any) is None
    is_square = _get_option(settings, "default_to_square", processor.is_square, bool)
    size = _read_size(settings, "size", processor.size, processor.is_square if has_default_size else is_square)
    crop_size = _expand_size(_read_size(settings, "crop_size", DEFAULT_SIZE, is_square=True))
    crop_fraction = _get_option(settings, "crop_pct", processor.crop_fraction, PositiveFloat)
    crops = _get_option(settings, "do_center_crop", processor.crops, bool)
    filters = {None: processor.filter} | dict(enumerate(PILLOW_FILTERS))
    filter_name = settings.choose("resample", None, filters)

    if not _get_option(settings, "do_resize", True, bool):
        if crops:
            settings.reject("do_resize", "not supported with do_center_crop")
        return None, None
    if crops and not processor.crops and "crop_size" not in settings:
        settings.reject("crop_size", "do_center_crop requires it")
    if processor.crop_fraction:
        if crops:
            settings.reject("do_center_crop", "not supported for a processor that crops by crop_pct")
        if isinstance(size, list):
            settings.reject("size", "this processor requires shortest_edge")
        elif size < MIN_UNCROPPED_SIZE:
            return [size, size], _create_resize(filter_name, int(size / crop_fraction), [size, size])
        size = _expand_size(size)
    if not crops:
        if isinstance(size, int):
            settings.reject("size", "without do_center_crop, shortest_edge gives each image another size")
        crop_size = _expand_size(size)
    return crop_size, _create_resize(filter_name, size, crop_size)


def _create_resize(filter_name: Any, size: int | list[int], crop_size: list[int], **options: Any) -> ResizeOptions:
    if isinstance(size, int):
        return ResizeOptions(filter=filter_name, shorter=size, **options)
    return ResizeOptions(filter=filter_name, size=None if size == crop_size else size, **options)


def read_timm_inputs(config: Settings) -> ModelInputs:
    """Return the inputs of a timm model, as `create_transform(**resolve_model_data_config(model))` makes them."""
    settings = config.get_section("pretrained_cfg") if "pretrained_cfg" in config else config
    settings.ignore(*NO_EFFECT_TIMM_KEYS)
    settings.require("label_offset", None, 0)
    settings.require("hf_hub_filename", None)
    shape_type = Annotated[list[PositiveInt], Field(min_length=3, max_length=3)]
    channel_count, *size = _get_option(settings, "input_size", [3, DEFAULT_SIZE, DEFAULT_SIZE], shape_type)
    crop_fraction = _get_option(settings, "crop_pct", DEFAULT_CROP_FRACTION, CropFraction)
    resized_size = [int(side / crop_fraction) for side in size]
    is_stretched = _get_option(settings, "crop_mode", "center", Literal["center", "squash"]) == "squash"
    if size[0] != size[1] and not is_stretched:
        settings.reject("input_size", "must be square unless crop_mode is squash")
    filter_name = settings.choose("interpolation", None, {None: "bicubic", **{name: name for name in PILLOW_FILTERS}})
    resize = _create_resize(filter_name, resized_size if is_stretched else resized_size[0], size, rounds=True)
    mean = _read_statistic(settings, "mean", IMAGENET_MEAN, channel_count, float)
    std = _read_statistic(settings, "std", IMAGENET_STD, channel_count, PositiveFloat)
    return _build_inputs([channel_count, *size], resize, mean, std, 1 / 255)


def _read_statistic(settings: Settings, key: str, default: Statistic, channel_count: int, item_type: Any) -> Statistic:
    value: Statistic = _get_option(settings, key, default, item_type | list[item_type])
    if isinstance(value, Sequence) and len(value) not in (1, channel_count):
        settings.reject(key, f"the model takes {channel_count} channels")
        return 1
    return list(value) if isinstance(value, Sequence) else value


def _build_inputs(shape: list[int], resize: ResizeOptions | None, mean: Any, std: Any, scale: float) -> ModelInputs:
    """Return inputs that compute (`scale` · pixels − `mean`) / `std`. Without `resize`, images keep their size."""
    scaling = InputScaling(arrays=["data"], mean=mean, std=std, scale=scale)
    scaling.mean = [value / scale for value in scaling.mean]  # which is subtracted before `scale` applies
    image = ImageDecoding(shape=shape, resize=resize, any_size=not resize) if shape[0] in (1, 3) else None
    return ModelInputs(ArrayInput(image=image, scaling=scaling), {"data": (DEFAULT_BATCH_SIZE, *shape)})
