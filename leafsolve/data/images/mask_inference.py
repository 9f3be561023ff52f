"""Infers from the training masks what identifies a class, which classes there are, and which colour is void."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from leafsolve.base.errors import InputError
from leafsolve.data.images.decoding import map_images
from leafsolve.data.images.mask_colours import (
    GREY_STEP,
    INTEGER_OFFSET,
    WHITE,
    MaskMode,
    decode_integer,
    format_colour,
    parse_colour,
    read_colours,
)
from leafsolve.data.images.masks import MAX_CLASS_COUNT, VOID_LABEL, MaskOptions, MaskPalette, is_void_convention
from leafsolve.data.images.soft_edges import ColourHistogram, find_interior

VOC_VOID_COLOUR = 0xE0E0C0  # entry 255 of PASCAL VOC's palette


class _MaskEncoding(NamedTuple):
    """How one file stores its pixels."""

    palette: dict[int, int]  # the RGB colour of each index that is used, both as colours
    has_transparency: bool = False
    needs_alpha: bool = False  # whether pixels of one RGB colour differ in alpha, or transparent ones are all there is
    is_cutout: bool = False  # whether the opaque pixels are a photo


def _read_encoding(image: Image.Image) -> _MaskEncoding:
    palette = {}
    if image.mode == "P":
        entries = bytes(image.getpalette() or ()).ljust(3 * 256, b"\0")
        indices = np.flatnonzero(image.histogram()).tolist()
        palette = {index * GREY_STEP: int.from_bytes(entries[3 * index : 3 * index + 3]) for index in indices}
    if not image.has_transparency_data or (alpha := read_colours(image, "alpha")).min() == WHITE:
        return _MaskEncoding(palette)
    rgb = read_colours(image, "rgb")
    opaque = rgb[alpha == WHITE]
    is_cutout = len(np.unique(opaque)) > 64 and find_interior(rgb)[alpha == WHITE].mean() < 0.5
    return _MaskEncoding(palette, True, len(np.unique(rgb << 24 | alpha)) > len(np.unique(rgb)), bool(is_cutout))


class _MaskStatistics(NamedTuple):
    """The colours of all masks, as `mode` reads them."""

    mode: MaskMode
    histogram: ColourHistogram
    is_soft: bool
    has_mixed_foreground: bool  # whether white occurs, but never in a file with two other colours


def _collect_statistics(files: Sequence[str], mode: MaskMode) -> _MaskStatistics:
    def count_colours(image: Image.Image) -> tuple[ColourHistogram, bool]:
        return ColourHistogram.from_pixels(read_colours(image, mode)), image.format in ("JPEG", "MPO")

    histogram, is_lossy, has_mixed_foreground = ColourHistogram(), False, True
    for counts, is_jpeg in map_images(files, count_colours, "Listing masks"):
        histogram.update(counts)
        is_lossy |= is_jpeg
        has_mixed_foreground &= not (WHITE in counts.total and counts.total.keys() - {0, WHITE})
    is_soft = max(histogram.total) < INTEGER_OFFSET // 2 and histogram.has_soft_edges(is_lossy)
    return _MaskStatistics(mode, histogram, is_soft, has_mixed_foreground and WHITE in histogram.total)


def _has_random_palettes(encodings: Sequence[_MaskEncoding]) -> bool:
    """Return whether each file colours its indices arbitrarily.

    No foreground colour recurs, and files skip indices, which an optimizer's palette never does.
    """
    colours = [colour for encoding in encodings for index, colour in encoding.palette.items() if index]
    if not all(encoding.palette for encoding in encodings) or len(set(colours)) < len(colours):
        return False
    skips_indices = any(max(encoding.palette) >= GREY_STEP * len(encoding.palette) for encoding in encodings)
    return skips_indices and len(set(colours)) > len({index for each in encodings for index in each.palette if index})


def _list_modes(encodings: Sequence[_MaskEncoding]) -> list[MaskMode]:
    """Return the modes that keep the regions of each file distinct and consistent, in order of preference."""
    entries = {entry for encoding in encodings for entry in encoding.palette.items()}
    has_one_palette = 0 < len(entries) == len(dict(entries))
    if any(encoding.is_cutout for encoding in encodings):
        return ["alpha"]
    if any(encoding.needs_alpha for encoding in encodings):
        return ["rgba"]
    modes: list[MaskMode] = ["rgba", "rgb"] if any(encoding.has_transparency for encoding in encodings) else ["rgb"]
    if not has_one_palette:
        return modes
    has_distinct_colours = all(len({*encoding.palette.values()}) == len(encoding.palette) for encoding in encodings)
    is_one_to_one = len({colour for _, colour in entries}) == len(entries)
    is_uniform = all(encoding.palette for encoding in encodings)
    return ["index"] if not has_distinct_colours or (is_uniform and is_one_to_one) else [*modes, "index"]


def fit_palette(files: Sequence[str], options: MaskOptions, previous: MaskPalette | None) -> MaskPalette:
    """Return the palette of the training masks `files`: `previous`, that of the initial weights, unless overridden."""
    palette = previous if previous and not options.mask_classes else _infer_palette(files, options)
    keeps_labels = options.ignore_label is None or palette.mode == "raw"  # there, ignore_label is a class index
    return palette if keeps_labels else palette.ignore_value(options.ignore_label or 0)


def _choose_statistics(files: Sequence[str], modes: Sequence[MaskMode]) -> _MaskStatistics:
    """Return the statistics of the mode that gives the fewest colours, but at least two."""
    candidates = [_collect_statistics(files, mode) for mode in modes]
    return min(candidates, key=lambda each: (len(each.histogram.total) < 2, len(each.histogram.total)))


def _infer_palette(files: Sequence[str], options: MaskOptions) -> MaskPalette:
    class_names, ignore_label = options.mask_classes or [], options.ignore_label
    encodings = list(map_images(files, _read_encoding, "Listing masks"))
    entries = {index: colour for encoding in encodings for index, colour in encoding.palette.items()}
    modes = _list_modes(encodings)
    if _has_random_palettes(encodings):
        modes, entries = ["index"], {}
    statistics = _choose_statistics(files, modes)
    if statistics.mode == "index" and (statistics.is_soft or any(isinstance(name, str) for name in class_names)):
        statistics = _collect_statistics(files, "rgb")  # only colours have distances
    mode, histogram, is_soft = statistics.mode, statistics.histogram, statistics.is_soft
    directory = Path(files[0]).parent
    if class_names:
        colours = list(dict.fromkeys(map(parse_colour, class_names)))
        is_soft &= len(histogram.total.keys() - set(colours)) > (ignore_label is not None)
    else:
        colours = _find_soft_classes(directory, histogram) if is_soft else sorted(histogram.total)
    if len(colours) > MAX_CLASS_COUNT:
        raise InputError(
            f"{directory}: the masks have {len(colours):,} colours, expected at most {MAX_CLASS_COUNT}: "
            "save them as PNG with one colour per class"
        )
    palette = MaskPalette(
        colours=colours, mode=mode, soft=is_soft, entries=sorted(entries.items()) if mode == "index" else []
    )
    if not class_names and (void := _find_void(palette)) is not None:
        if len(colours) == 3 and statistics.has_mixed_foreground and ignore_label != VOID_LABEL:
            names = ", ".join(palette.classes)
            raise InputError(
                f"{directory}: some masks have the value {palette.classes[1]} and others 255, but none has both. If "
                f"both are the foreground, save them with one value. If 255 is void, pass --set data.ignore_label=255; "
                f"if it is a class, --set 'data.mask_classes=[{names}]'"
            )
        palette = palette.ignore_colour(void, VOID_LABEL)
    return palette


def _find_soft_classes(directory: Path, histogram: ColourHistogram) -> list[int]:
    if pair := histogram.find_colour_pair():
        return pair
    names = [format_colour(colour) for colour in histogram.suggest_classes()[:32]]
    example = ", ".join(f'"{name}"' if name.startswith("#") else name for name in names) if names[1:] else "0, 1, 2"
    raise InputError(
        f"{directory}: the masks have {len(histogram.total):,} colours, some of them from JPEG compression or "
        "interpolated edges, so their classes are ambiguous. Save them as PNG with one colour per class, or list the "
        f"classes, as in --set 'data.mask_classes=[{example}]', to assign each pixel to the nearest"
    )


def _find_void(palette: MaskPalette) -> int | None:
    """Return the colour that marks unlabelled pixels by the convention of PASCAL VOC and Cityscapes, if any."""
    colours = palette.colours
    if len(colours) < 3:
        return None
    if dict(palette.entries).get(WHITE) == VOC_VOID_COLOUR and WHITE in colours:
        return WHITE
    if VOC_VOID_COLOUR in colours and not any(colour & 0x3F3F3F for colour in {*colours} - {VOC_VOID_COLOUR}):
        return VOC_VOID_COLOUR  # and the channels of VOC's classes are multiples of 64
    values = [value for value in map(decode_integer, colours) if value is not None]
    return WHITE if len(values) == len(colours) and is_void_convention(values) else None
