"""Tells the classes of masks from the colours that anti-aliasing, interpolation and JPEG compression add."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from leafsolve.base.arrays import Array
from leafsolve.base.errors import InputError
from leafsolve.data.images.mask_colours import format_colour, unpack_colours

# Distances between colours are the largest difference in a channel.
ROUNDING_DISTANCE = 3  # JPEG shifts a uniform block by up to this
NOISE_DISTANCE = 16  # of typical JPEG ringing
MIN_THRESHOLD_DISTANCE = 64  # shades between two closer colours could be class indices
MIN_SOLID_FRACTION = 0.25  # of the pixels of a solid colour are interior
MIN_PEAK_FRACTION = 0.003  # of the foreground pixels have the exact colour of a class in a JPEG file
MIN_SHADE_COUNT = 6  # two colours with two shades near each have soft edges
EDGE_RADIUS = 3  # pixels


def _premultiply_alpha(colours: ArrayLike) -> Array:
    """Return the (..., 4) channels of `colours`, in which a blend of two colours is their weighted mean."""
    channels = unpack_colours(colours).astype(np.float32)
    channels[..., :3] *= channels[..., 3:] / 255
    return channels


def _measure_distances(colours: ArrayLike, references: ArrayLike) -> Array:
    """Return the distance from each of `colours` to each of `references`."""
    return np.asarray(np.abs(_premultiply_alpha(colours)[:, None] - _premultiply_alpha(references)).max(axis=-1))


def _measure_blend_errors(colours: ArrayLike, pair: ArrayLike) -> Array:
    """Return the distance from each of `colours` to the line through the two colours `pair`."""
    start, stop = _premultiply_alpha(pair)
    offsets, direction = _premultiply_alpha(colours) - start, (stop - start) / np.linalg.norm(stop - start)
    return np.asarray(np.abs(offsets - np.outer(offsets @ direction, direction)).max(axis=1))


def find_interior(pixels: Array) -> Array:
    """Return a mask of the `pixels` that equal their four neighbours."""
    padded = np.pad(pixels, 1, mode="edge")
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.asarray(np.logical_and.reduce([pixels == neighbour for neighbour in neighbours]))


def _count_values(values: Array) -> Counter[int]:
    return Counter(dict(zip(*(part.tolist() for part in np.unique(values, return_counts=True)), strict=True)))


@dataclass
class ColourHistogram:
    """The number of pixels of each colour: all, interior ones, and those between two opposite neighbours in value."""

    total: Counter[int] = field(default_factory=Counter)
    interior: Counter[int] = field(default_factory=Counter)
    blended: Counter[int] = field(default_factory=Counter)

    @staticmethod
    def from_pixels(pixels: Array) -> ColourHistogram:
        is_interior = find_interior(pixels)
        rows, columns = np.nonzero(~is_interior)
        padded, edge = np.pad(pixels, 1, mode="edge"), pixels[rows, columns]
        is_blended = np.zeros(len(edge), bool)
        for down, right in ((1, 0), (0, 1)):
            before, after = (padded[rows + 1 + sign * down, columns + 1 + sign * right] for sign in (-1, 1))
            is_blended |= np.sign(edge - before) * np.sign(after - edge) > 0
        interior = _count_values(pixels[is_interior])
        return ColourHistogram(interior + _count_values(edge), interior, _count_values(edge[is_blended]))

    def update(self, other: ColourHistogram) -> None:
        self.total.update(other.total)
        self.interior.update(other.interior)
        self.blended.update(other.blended)

    def list_solid_colours(self) -> list[int]:
        """Return the colours that fill regions, the most frequent first."""
        counts = self.interior.most_common(256)
        return [colour for colour, count in counts if count >= MIN_SOLID_FRACTION * self.total[colour]]

    def has_soft_edges(self, is_lossy: bool) -> bool:
        """Return whether some colours are artefacts. A single thin colour is a class, such as an outline."""
        solid = self.list_solid_colours()
        thin = list(self.total.keys() - set(solid))
        are_separated = (_measure_distances(solid, solid) <= NOISE_DISTANCE).sum() == len(solid)
        if is_lossy:
            return len(self.total) > 1 and (bool(thin) or not are_separated)
        if not solid:
            return False
        if sum(2 * self.blended[colour] > self.total[colour] for colour in thin) > 1:
            return True
        if are_separated and (_measure_distances(thin[:1000], solid) <= NOISE_DISTANCE).any(axis=0).sum() > 1:
            return True  # noise around several classes, as in a JPEG file that was converted
        if len(self.total) < MIN_SHADE_COUNT or not (pair := self.find_colour_pair()):
            return False
        return bool(((_measure_distances(list(self.total), pair) <= NOISE_DISTANCE).sum(axis=0) > 2).all())

    def find_colour_pair(self) -> list[int]:
        """Return the two colours that all others are blends or noise of, or [] if there may be a third class."""
        colours = list(self.total)
        background = max(colours, key=self.total.__getitem__)
        distances = _measure_distances(colours, [background])[:, 0]
        is_far = distances > distances.max() / 2
        candidates = [(colours[index], distances[index]) for index in np.flatnonzero(is_far)]
        foreground, contrast = max(candidates, key=lambda pair: (self.interior[pair[0]], pair[1]), default=(0, 0))
        if contrast < MIN_THRESHOLD_DISTANCE:
            return []
        pair = sorted([background, foreground])
        solid = [colour for colour in self.list_solid_colours() if 100 * self.interior[colour] > self.total[foreground]]
        if (_measure_distances(solid, pair).min(axis=1) > ROUNDING_DISTANCE).any():
            return []
        # A class of small objects has no uniform pixels in a JPEG file, but it is a peak of the histogram.
        totals, blended = (np.array([counts[colour] for colour in colours]) for counts in (self.total, self.blended))
        is_unexplained = _measure_distances(colours, pair).min(axis=1) > contrast / 4
        bins = np.unique((unpack_colours(colours)[is_unexplained] + 16) // 32, axis=0, return_inverse=True)[1].ravel()
        peak = np.bincount(bins, (totals - blended)[is_unexplained]).max(initial=0)
        other_hue_count = totals[_measure_blend_errors(colours, pair) > contrast / 4].sum()
        return pair if max(20 * peak, 5 * other_hue_count) < totals[is_far].sum() else []

    def suggest_classes(self) -> list[int]:
        """Return the solid colours and the other peaks of the histogram, without those close to a more frequent one."""
        classes: list[int] = []
        for colour in self.list_solid_colours():
            if _measure_distances([colour], classes).min(initial=255) > ROUNDING_DISTANCE:
                classes.append(colour)
        min_count = MIN_PEAK_FRACTION * (self.total.total() - max(self.total.values()))
        for colour, count in (self.total - self.blended).most_common(256):
            if count > min_count and _measure_distances([colour], classes).min(initial=255) > 2 * NOISE_DISTANCE:
                classes.append(colour)
        return sorted(classes)


def assign_nearest(pixels: Array, class_colours: list[int]) -> Array:
    """Return the index of the nearest of `class_colours` for each of `pixels`.

    On an edge only the adjacent classes count, since a blend of two colours may be nearest to a third.
    """
    from PIL import Image, ImageFilter

    colours, inverse = np.unique(pixels, return_inverse=True)
    inverse = inverse.reshape(pixels.shape)
    distances = _measure_distances(colours, class_colours)
    interior_counts = np.bincount(inverse[find_interior(pixels)], minlength=len(colours))
    if (is_unknown := (distances.min(axis=1) > NOISE_DISTANCE) & (100 * interior_counts > pixels.size)).any():
        raise InputError(f"has a region of the colour {format_colour(int(colours[is_unknown][0]))}, which is no class")
    labels = distances.argmin(axis=1)[inverse]
    if len(class_colours) == 2 or not distances.min(axis=1).any():
        return np.asarray(labels)

    is_interior = find_interior(labels)
    edge_distances = distances[inverse[~is_interior]]
    is_adjacent = np.zeros(edge_distances.shape, bool)
    for label in np.unique(labels[is_interior]):
        region = Image.fromarray((is_interior & (labels == label)).astype(np.uint8) * 255)
        is_adjacent[:, label] = np.asarray(region.filter(ImageFilter.BoxBlur(EDGE_RADIUS)))[~is_interior] > 0
    is_adjacent[is_adjacent.sum(axis=1) < 2] = True  # a thin object inside one region may have any class
    labels[~is_interior] = np.where(is_adjacent, edge_distances, np.inf).argmin(axis=1)
    return np.asarray(labels)
