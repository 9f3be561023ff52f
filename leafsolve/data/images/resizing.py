"""The resize and centre crop that a pretrained net expects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from leafsolve.config import Options
from leafsolve.config.types import PositiveInt

if TYPE_CHECKING:
    from PIL import Image

MAX_RESIZED_PIXELS = 2**25  # of a strip that is larger once resized, only the part in the crop is computed


class ResizeOptions(Options):
    """Resizes an image's shorter side to `shorter` pixels, or stretches it to `size`, and crops the centre.

    With neither, it stretches the image to the target size. A crop beyond the image is black.
    """

    filter: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    shorter: PositiveInt | None = None
    size: list[PositiveInt] | None = None  # (H, W)
    rounds: bool = False  # whether the crop offset is rounded half to even, as in torchvision, or down

    def rescale(self, old_size: int, new_size: int) -> ResizeOptions:
        """Return options that keep the crop ratio when the crop size changes from `old_size` to `new_size`."""
        shorter = self.shorter and self.shorter * new_size // old_size
        size = self.size and [side * new_size // old_size for side in self.size]
        return self.model_copy(update={"shorter": shorter, "size": size})

    def get_resized_size(self, image_width: int, image_height: int, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of an image before it is cropped to `width` × `height`."""
        if self.shorter:
            shorter_side = min(image_width, image_height)
            return self.shorter * image_width // shorter_side, self.shorter * image_height // shorter_side
        return (self.size[1], self.size[0]) if self.size else (width, height)

    def resize_image(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """Return `image` resized to `width` × `height` pixels."""
        from PIL import Image

        resampling = Image.Resampling[self.filter.upper()]
        resized_width, resized_height = self.get_resized_size(*image.size, width, height)
        margins = (resized_width - width, resized_height - height)
        left, top = (round(margin / 2) if self.rounds else margin // 2 for margin in margins)
        box = (left, top, left + width, top + height)
        if resized_width * resized_height <= MAX_RESIZED_PIXELS or min(margins) < 0:
            return image.resize((resized_width, resized_height), resampling).crop(box)
        x0, x1 = (x * image.width / resized_width for x in box[::2])
        y0, y1 = (y * image.height / resized_height for y in box[1::2])
        return image.resize((width, height), resampling, (x0, y0, x1, y1))
