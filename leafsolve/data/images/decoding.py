"""Decodes images into one array, which is memory-mapped if it is large."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps

from leafsolve.base.arrays import MAX_IN_MEMORY_BYTES, Array
from leafsolve.base.cache import get_cache_directory
from leafsolve.base.errors import InputError
from leafsolve.base.ranks import get_process_group, get_usable_cores
from leafsolve.base.terminal import track_progress, truncate_lines
from leafsolve.data.images.depth import read_high_depth_pixels
from leafsolve.data.images.resizing import ResizeOptions

FORMATS = ["PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP"]  # none of these decoders starts a subprocess
DEFAULT_SIDE = 64  # pixels, for images of mixed or large sizes
HIGH_BYTE_RANGE = (0, 255 * 256)  # the pixel range that keeps only the high byte of a 16-bit pixel
FILES_PER_TASK = 256
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # the same as Pillow's
MIN_THREADED_FILE_BYTES = 2**13  # decoding smaller files is bound by the GIL, so threads slow it down
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

ImageLike = str | Path | Image.Image
Result = TypeVar("Result")


class MissingPixelRangeError(Exception):
    """A training image is high-depth, and `pixel_range` has not been determined yet."""


@contextmanager
def _open_image(file: ImageLike | BinaryIO, location: object) -> Iterator[Image.Image]:
    """Open `file`, and convert errors in the block to an `InputError` that starts with `location`."""
    try:
        with file.copy() if isinstance(file, Image.Image) else Image.open(file, formats=FORMATS) as image:
            yield image
    except FileNotFoundError as error:
        raise InputError(f"{location}: no such file") from error
    except InputError as error:
        raise InputError(f"{location}: {error}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{location}: is a corrupt image ({error})") from error


def _choose_thread_count(file: ImageLike) -> int:
    is_large = isinstance(file, str | Path) and os.path.isfile(file) and os.path.getsize(file) > MIN_THREADED_FILE_BYTES
    return len(get_usable_cores()) if is_large else 1


def map_images(
    files: Sequence[ImageLike], function: Callable[[Image.Image], Result], description: str
) -> Iterator[Result]:
    """Yield `function(image)` for each of `files`, computed in parallel over threads and MPI ranks.

    `description` labels the progress bar. Unreadable images are reported together at the end.
    """

    def process_chunk(start: int) -> tuple[list[Result], list[str]]:
        results, chunk_errors = [], []
        for file in files[start : start + FILES_PER_TASK]:
            try:
                with _open_image(file, file) as image:
                    results.append(function(image))
            except InputError as error:
                chunk_errors.append(str(error))
        return results, chunk_errors

    errors: list[str] = []
    starts = range(0, len(files), FILES_PER_TASK)
    with ThreadPoolExecutor(_choose_thread_count(files[0])) as pool:
        try:
            chunks = get_process_group().distribute_work(partial(pool.map, process_chunk), starts)
            for results, chunk_errors in track_progress(chunks, description, len(starts)):
                errors += chunk_errors
                yield from results
        finally:
            pool.shutdown(cancel_futures=True)
    if errors:
        raise InputError("\n".join(truncate_lines(sorted(errors), 20)))


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return (width, height) after EXIF rotation. Pillow has already applied that to a TIFF."""
    has_exif = image.format != "TIFF" and "exif" in image.info
    is_transposed = has_exif and image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS
    return image.size[::-1] if is_transposed else image.size


def _find_extreme_values(image: Image.Image) -> list[float]:
    """Return the two lowest and the two highest pixel values of a high-depth image, or [] for an 8-bit image."""
    pixels = read_high_depth_pixels(image)
    if pixels is None:
        return []
    low, high = pixels.min(), pixels.max()
    second_low = pixels.min(where=pixels > low, initial=high)
    second_high = pixels.max(where=pixels < high, initial=low)
    return list(map(float, (low, second_low, second_high, high)))


def _get_range_without_sentinels(values: Sequence[float]) -> tuple[float, float]:
    """Return the extremes of the sorted `values`, skipping an isolated no-data sentinel such as -9999."""
    if len(values) < 4:
        return values[0], values[-1]
    low, second_low, *_, second_high, high = values
    inner_range = second_high - second_low
    return (
        second_low if low < 0 and second_low - low > 2 * inner_range else low,
        second_high if high - second_high > 10 * inner_range else high,
    )


def infer_pixel_range(files: Sequence[ImageLike]) -> list[float]:
    """Return the pixel values that map to black and white in the high-depth images among `files`."""
    extremes = {value for values in map_images(files, _find_extreme_values, "Measuring images") for value in values}
    low, high = _get_range_without_sentinels(sorted(extremes))
    if low < high and (low < 0 or low > 0.9 * high):
        return [low, high]
    if low % 1 or high % 1:
        return [0, 1 if 0.25 < high <= 1 else high]
    return [min(low, 0), 2 ** max(int(high).bit_length(), 1) - 1]


def _read_header(image: Image.Image) -> tuple[bool, tuple[int, int]]:
    """Return whether `image` is greyscale, and its upright size."""
    return Image.getmodebase(image.mode) == "L", get_upright_size(image)


def infer_image_shape(
    files: Sequence[ImageLike],
    channels: str | None = None,
    size: Any = None,
    keep_common_size: bool = False,
    default_side: int = DEFAULT_SIDE,
) -> list[int]:
    """Return the (C, H, W) shape to decode `files` to.

    Args:
        files: The images. They are not opened if both `channels` and `size` are set.
        channels: "grey", "rgb" or "bgr". The default is one channel if all images are greyscale, else three.
        size: The side, or (H, W). The default is the common size of the images, if it is at most twice `default_side`.
        keep_common_size: Whether a common size is kept however large it is.
        default_side: The maximum side of the square that is used otherwise.
    """
    is_grey = channels == "grey"
    if not (channels and size):
        headers = set(map_images(files, _read_header, "Listing images"))
        sizes = {image_size for _, image_size in headers}
        longest_side = max(map(max, sizes))
        keeps_size = len(sizes) == 1 and (keep_common_size or longest_side <= 2 * default_side)
        size = size or (sizes.pop()[::-1] if keeps_size else min(longest_side, default_side))
        is_grey = is_grey if channels else all(is_image_grey for is_image_grey, _ in headers)
    return [1 if is_grey else 3, *np.broadcast_to(size, 2).tolist()]


def get_common_size(files: Sequence[ImageLike]) -> tuple[int, int]:
    """Return the (H, W) of `files`, or raise `InputError` if they differ in size."""
    file_by_size = dict(zip(list(map_images(files, get_upright_size, "Listing images")), files, strict=True))
    if len(file_by_size) > 1:
        examples = [f"{file} is {width}×{height}" for (width, height), file in file_by_size.items()]
        raise InputError(
            f"{' and '.join(examples[:2])}, and the outputs would differ in size: "
            "predict each image separately, or pass --set data.image_size=N"
        )
    return next(iter(file_by_size))[::-1]


def decode_bgr(content: BinaryIO, location: str) -> Array:
    """Return the (C, H, W) pixels of one encoded image at its original size, in OpenCV's channel order."""
    with _open_image(content, location) as image:
        pixels = np.asarray(image.convert(Image.getmodebase(image.mode).replace("P", "RGB")))
    return np.atleast_3d(pixels).transpose(2, 0, 1)[::-1]


class PixelConverter:
    """Converts an image to (C, H, W) pixels: upright, resized, and composited on white if it is transparent.

    Args:
        shape: The (C, H, W) of the result.
        bgr: Whether the channel order is reversed.
        pixel_range: The black and white values of high-depth images. If set, the result is float32 from 0 to 255.
            Otherwise it is uint8.
        fitting: Whether a high-depth image without `pixel_range` raises `MissingPixelRangeError`.
        resize_options: How to resize. The default stretches the image.
    """

    def __init__(
        self,
        shape: Sequence[int],
        bgr: bool = False,
        pixel_range: Sequence[float] | None = None,
        fitting: bool = False,
        resize_options: ResizeOptions | None = None,
    ) -> None:
        self.shape = tuple(shape)
        self._channel_step = -1 if bgr else 1
        self._keeps_high_byte = pixel_range is not None and tuple(pixel_range) == HIGH_BYTE_RANGE
        self._pixel_range = None if self._keeps_high_byte else pixel_range
        self._fitting = fitting
        self._is_resize_exact = resize_options is not None  # to reproduce the pixels that a net was pretrained on
        self._resize_options = resize_options or ResizeOptions()
        self.dtype = np.dtype(np.float32 if self._pixel_range else np.uint8)

    def convert_to_bytes(self, image: Image.Image) -> bytes:
        """Return the buffer of the converted pixels. `image` may be modified."""
        pixels = None if self._keeps_high_byte else read_high_depth_pixels(image)
        return self._convert_8_bit(image) if pixels is None else self._convert_high_depth(pixels)

    def convert_to_array(self, image: Image.Image, location: str) -> Array:
        """Return the converted pixels of `image`, which is not modified. Errors start with `location`."""
        with _open_image(image, location) as copy:
            return np.frombuffer(self.convert_to_bytes(copy), self.dtype).reshape(self.shape)

    def _resize_image(self, image: Image.Image) -> Image.Image:
        _, height, width = self.shape
        if image.size == (width, height) and not self._is_resize_exact:
            return image
        return self._resize_options.resize_image(image, width, height)

    def _convert_high_depth(self, pixels: Array) -> bytes:
        if self._fitting and not self._pixel_range:
            raise MissingPixelRangeError
        planes = _stretch_to_byte_range(pixels, self._pixel_range).astype(np.float32)
        if len(planes) > self.shape[0]:
            planes = np.tensordot(LUMA_WEIGHTS, planes, 1)[None]
        images = [self._resize_image(Image.fromarray(plane)) for plane in planes[:: self._channel_step]]
        resized = np.stack(list(map(np.asarray, images)))
        resized = resized if self._pixel_range else resized.round()
        return np.broadcast_to(resized, self.shape).astype(self.dtype).tobytes()

    def _convert_8_bit(self, image: Image.Image) -> bytes:
        channel_count, height, width = self.shape
        mode = "L" if channel_count == 1 else "RGB"
        if not self._is_resize_exact:
            image.draft(None, (2 * max(height, width),) * 2)  # decodes a large JPEG at a reduced size
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = self._resize_image(image if image.mode == mode else image.convert(mode))
        planes = image.split()[:: self._channel_step] if channel_count > 1 else [image]
        content = b"".join(plane.tobytes() for plane in planes)
        return np.frombuffer(content, np.uint8).astype(self.dtype).tobytes() if self._pixel_range else content


def decode_images(
    files: Sequence[ImageLike],
    shape: Sequence[int],
    bgr: bool = False,
    pixel_range: Sequence[float] | None = None,
    fitting: bool = False,
    resize_options: ResizeOptions | None = None,
) -> Array:
    """Return `files` as one (N, C, H, W) array. The other arguments are those of `PixelConverter`."""
    converter = PixelConverter(shape, bgr, pixel_range, fitting, resize_options)
    buffers = map_images(files, converter.convert_to_bytes, "Reading images")
    array_shape = (len(files), *shape)
    if np.prod(array_shape) * converter.dtype.itemsize <= MAX_IN_MEMORY_BYTES:
        memory = io.BytesIO()
        memory.writelines(buffers)
        return np.frombuffer(memory.getbuffer(), converter.dtype).reshape(array_shape)
    with tempfile.TemporaryFile(dir=get_cache_directory()) as backing_file:
        backing_file.writelines(buffers)
        backing_file.flush()
        return np.memmap(backing_file, converter.dtype, "r", shape=array_shape)


def _stretch_to_byte_range(pixels: Array, pixel_range: Sequence[float] | None) -> Array:
    """Map `pixel_range` to 0 to 255. Without one, `pixels` must span most of the range of their dtype."""
    low, high = pixel_range or (0, 1 if pixels.dtype.kind == "f" else 65535)
    if not pixel_range and not (pixels.min() >= 0 and high / 16 < pixels.max() <= high):
        raise InputError(
            f"has values from {pixels.min():g} to {pixels.max():g}, but the model was trained on 8-bit images: "
            "specify the values of black and white, as in --set 'data.pixel_range=[0, 4095]'"
        )
    return np.asarray((pixels.astype(float).clip(low, high) - low) * (255 / (high - low)))
