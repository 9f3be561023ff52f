"""The options of training-image augmentation, and the geometry of its padded crops and flips."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field

from leafsolve.base.arrays import Array
from leafsolve.base.errors import OptionError
from leafsolve.config import Options
from leafsolve.config.types import NonNegativeInt, Size

RANDOM_VALUES_PER_SAMPLE = 3  # for the top offset, the left offset and the flip
DEFAULT_MIN_AREA = 0.35


def _parse_area_range(value: Any) -> Any:
    if isinstance(value, bool):
        return [DEFAULT_MIN_AREA, 1] if value else None
    return [value, 1] if isinstance(value, int | float) else value


_AreaRange = Annotated[
    list[float] | None, BeforeValidator(_parse_area_range, json_schema_input_type=bool | float | list[float] | None)
]
_Strength = Annotated[float, Field(ge=0)]


class AugmentOptions(Options):
    """Reflect-pad by `pad` pixels, take a random crop of size `crop` (default: the image size), and flip at random.

    `resized_crop` is the range of the fraction of the image that is resized to `crop`. `brightness`, `contrast`,
    `saturation` and `hue` are those of torchvision's ColorJitter. `mixup` is the parameter of its beta distribution.
    """

    pad: NonNegativeInt = 0
    crop: Size | None = None
    flip: bool = False
    resized_crop: _AreaRange = None
    brightness: _Strength | None = None
    contrast: _Strength | None = None
    saturation: _Strength | None = None
    hue: Annotated[float, Field(ge=0, le=0.5)] | None = None
    mixup: _Strength | None = None

    def validate_options(self) -> None:
        if (areas := self.resized_crop) is None:
            return
        if len(areas) != 2 or not 0 < areas[0] <= areas[1] <= 1:
            raise OptionError(
                f"resized_crop should be [min, max] with 0 < min <= max <= 1, not {areas}", "resized_crop"
            )
        if self.pad:
            raise OptionError("pad does not apply with resized_crop, which chooses the crop: remove one", "pad")

    @property
    def colour_limits(self) -> list[float]:
        """The largest changes of brightness, contrast, saturation and hue."""
        return [limit or 0.0 for limit in (self.brightness, self.contrast, self.saturation, self.hue)]

    @classmethod
    def from_config(cls, value: Any) -> Self:
        return super().from_config({"pad": 2 * value, "flip": value} if isinstance(value, bool) else value)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"anyOf": [{"type": "boolean"}, handler(schema)]}

    def pad_images(self, images: Array, axes: int = 2) -> Array:
        """Reflect-pad the last `axes` axes of `images`."""
        return np.pad(images, [(0, 0)] * (images.ndim - axes) + [(self.pad, self.pad)] * axes, mode="reflect")

    def get_crop_parameters(self, size: Sequence[int], random_values: Array) -> tuple[Array, Array, Array]:
        """Map `random_values` in [0, 1) to the top offset, left offset and flip flag of each image of `size`."""
        offset_counts = np.add(size, 2 * self.pad + 1) - np.broadcast_to(self.crop or size, 2)
        top, left = (random_values[:, :2] * offset_counts).astype(int).T
        return top, left, (random_values[:, 2] < 0.5) & self.flip

    def augment_images(self, images: Array, random_values: Array) -> Array:
        """Return `images` padded, cropped and flipped according to `random_values`."""
        size = images.shape[-2:]
        crop_size = tuple(np.broadcast_to(self.crop or size, 2))
        top, left, is_flipped = self.get_crop_parameters(size, random_values)
        windows = np.lib.stride_tricks.sliding_window_view(self.pad_images(images), crop_size, axis=(-2, -1))
        crops: Array = windows[np.arange(len(images)), ..., top, left, :, :]
        crops[is_flipped] = crops[is_flipped, ..., ::-1]
        return crops
