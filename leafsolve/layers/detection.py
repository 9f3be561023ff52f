"""Box decoding for single-shot detectors (Liu et al., 2016). Corner coordinates are fractions of the image size."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config.types import FloatList, PositiveInt, UnitInterval
from leafsolve.layers.base import Layer
from leafsolve.layers.custom import NumpyLayer
from leafsolve.layers.tape import Tape
from leafsolve.ops import Shape, Tensor
from leafsolve.params import Param

BOX_COLUMNS = ("class", "score", "left", "top", "right", "bottom")


class PriorBox(Layer):
    """The default boxes at each position of its first input, within the image that is its second: (N, 2, 4 · boxes).

    Channel 0 holds the corners as fractions of the image, and channel 1 the `variance` of each coordinate. Sizes and
    `step` are in pixels. `step` and `image_size` are a number or `[h, w]`.
    """

    min_size: FloatList
    max_size: FloatList | None = None
    aspect_ratio: FloatList | None = None
    flip: bool = True
    clip: bool = False
    variance: FloatList = [0.1]  # noqa: RUF012
    step: FloatList | None = None
    image_size: FloatList | None = None
    offset: float = 0.5

    def validate_options(self) -> None:
        if self.max_size and len(self.max_size) != len(self.min_size):
            raise OptionError(f"max_size must have one value for each min_size, got {self.max_size}", "max_size")
        if len(self.variance) not in (1, 4):
            raise OptionError(f"variance must have 1 or 4 values, got {self.variance}", "variance")
        for name in ("min_size", "max_size", "aspect_ratio", "variance", "step", "image_size"):
            values = getattr(self, name)
            if values is not None and min(values, default=0) <= 0:
                raise OptionError(f"{name} must be positive, got {values}", name)
            if values and name in ("step", "image_size") and len(values) > 2:
                raise OptionError(f"{name} must be a number or [h, w], got {values}", name)

    def _list_box_sizes(self) -> list[tuple[float, float]]:
        """Return the (width, height) in pixels of the boxes at one position, in Caffe's order."""
        ratios = [1.0]
        for ratio in self.aspect_ratio or ():
            if all(abs(ratio - previous) >= 1e-6 for previous in ratios):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        sizes = []
        for index, min_size in enumerate(self.min_size):
            sizes.append((min_size, min_size))
            if self.max_size:
                geometric_mean = math.sqrt(min_size * self.max_size[index])
                sizes.append((geometric_mean, geometric_mean))
            sizes += [(min_size * math.sqrt(ratio), min_size / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes

    def compute_boxes(self, feature_shape: Shape, image_shape: Shape) -> Array:
        """Return the output for one sample."""
        if (len(feature_shape), len(image_shape)) != (4, 4):
            raise OptionError(
                f"requires two inputs of shape (N, C, H, W), got {feature_shape} and {image_shape}", "inputs"
            )
        image_size = np.broadcast_to(self.image_size or image_shape[2:], 2)
        step = self.step or image_size / feature_shape[2:]
        positions = np.indices(feature_shape[2:]).reshape(2, -1).T + self.offset
        centers = (positions * step)[:, None, ::-1]  # as (x, y)
        half_sizes = np.array(self._list_box_sizes()) / 2
        corners = np.concatenate([centers - half_sizes, centers + half_sizes], axis=2) / np.tile(image_size[::-1], 2)
        if self.clip:
            corners = corners.clip(0, 1)
        return np.stack([corners.ravel(), np.resize(self.variance, corners.size)])

    def emit(self, tape: Tape, features: Tensor, image: Tensor) -> Tensor:
        boxes = Tensor.constant(self.compute_boxes(features.shape, image.shape))
        return tape.map((image.shape[0], *boxes.shape), lambda n, c, i: boxes[c, i])


class Detections(NumpyLayer):
    """Decodes offsets, class probabilities and prior boxes to (N, `keep`, 6): class, score, left, top, right, bottom.

    Rows are sorted by descending score, and unused rows have class −1. For each class it takes the `top_k` boxes above
    `threshold`, and drops those whose IoU with a better one exceeds `overlap`. It runs on the host, for prediction.
    """

    num_classes: PositiveInt
    background: int = 0
    threshold: float = 0.01
    overlap: UnitInterval = 0.3
    top_k: PositiveInt | None = None
    keep: Annotated[int, Field(ge=1, le=2**20)] = 200

    def weights(self, offsets: Shape, scores: Shape, priors: Shape) -> dict[str, Param]:
        box_count = priors[-1] // 4
        sample_sizes = [math.prod(shape[1:]) for shape in (offsets, scores, priors)]
        if sample_sizes != [4 * box_count, self.num_classes * box_count, 8 * box_count]:
            raise OptionError(
                f"requires 4 offsets and {self.num_classes} probabilities for each of {box_count} prior boxes, "
                f"got shapes {offsets}, {scores} and {priors}"
            )
        return {}

    def forward(self, offsets: Array, scores: Array, priors: Array) -> Array:
        boxes = _decode_boxes(offsets, priors[0])
        probabilities = scores.reshape(len(boxes), -1, self.num_classes)
        return np.stack(list(map(self._select_detections, boxes, probabilities)))

    def _select_detections(self, boxes: Array, probabilities: Array) -> Array:
        """Return the output for one sample, which is all NaN if any input is."""
        output = np.zeros((self.keep, len(BOX_COLUMNS)), np.float32)
        if np.isnan(boxes).any() or np.isnan(probabilities).any():
            return np.full_like(output, np.nan)
        output[:, 0] = -1
        detections = [
            (label, probabilities[index, label], *boxes[index])
            for label in range(self.num_classes)
            if label != self.background
            for index in self._suppress_non_maxima(boxes, probabilities[:, label])
        ]
        detections.sort(key=lambda detection: -detection[1])
        for row, detection in enumerate(detections[: self.keep]):
            output[row] = detection
        return output

    def _suppress_non_maxima(self, boxes: Array, scores: Array) -> list[int]:
        """Return the indices of the boxes that remain after greedy non-maximum suppression, best first."""
        candidates = np.flatnonzero(scores > self.threshold)
        candidates = candidates[np.argsort(-scores[candidates], kind="stable")[: self.top_k]]
        selected: list[int] = []
        while len(candidates) and len(selected) < self.keep:
            selected.append(candidates[0])
            top_left, bottom_right = boxes[candidates, :2], boxes[candidates, 2:]
            areas = (bottom_right - top_left).prod(axis=1)
            overlap_sizes = np.minimum(bottom_right[0], bottom_right) - np.maximum(top_left[0], top_left)
            intersections = overlap_sizes.clip(0).prod(axis=1)
            unions = areas[0] + areas - intersections
            candidates = candidates[1:][(intersections <= self.overlap * unions)[1:]]
        return selected


def _decode_boxes(offsets: Array, priors: Array) -> Array:
    """Apply center-size `offsets` to one sample of PriorBox's output, and return corners of shape (N, boxes, 4)."""
    corners, variances = priors.reshape(2, -1, 4)
    prior_sizes = corners[:, 2:] - corners[:, :2]
    deltas = offsets.reshape(len(offsets), -1, 4) * variances
    with np.errstate(over="ignore"):
        centers = corners[:, :2] + prior_sizes * (0.5 + deltas[..., :2])
        half_sizes = prior_sizes * np.exp(deltas[..., 2:]) / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=2)
