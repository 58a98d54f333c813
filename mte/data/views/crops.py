"""Random resized crops: image by image for large ones, and as matrix products for tiny ones."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mte.core.backbone import Size
from mte.core.batch import upload
from mte.data.pixels import Pixels, unit_floats

Draws = NDArray[np.float64]  # uniform in [0, 1)
Boxes = NDArray[np.int64]  # (..., 4): top, left, height, width

_ATTEMPTS = 10
DRAWS_PER_BOX = 2 * _ATTEMPTS + 2
TINY_SIDE = 64  # up to here, a dense product costs less than one call to `interpolate`


@dataclass(frozen=True)
class Crops:
    """`count` views of one size."""

    count: int
    size: Size
    scale: tuple[float, float]
    aspect: tuple[float, float]
    interpolation: str
    stretched_to: Size | None = None  # `aspect` is then relative to the image, stretched like this

    def of_image(self, pixels: Pixels, draws: Draws) -> Tensor:
        """(count, channels, height, width) in the pixels' type, from draws (count, ...)."""
        image = as_tensor(pixels)
        views = image.new_empty(self.count, *self.size, pixels.shape[2]).permute(0, 3, 1, 2)
        boxes = self.boxes(pixels.shape[0], pixels.shape[1], draws)
        for index, (top, left, height, width) in enumerate(boxes.tolist()):
            crop = image[..., top : top + height, left : left + width]
            views[index] = resize(crop, self.size, self.interpolation)[0]
        return views

    @torch.autocast("cpu", enabled=False)
    def of_tiny_images(self, pixels: Pixels, draws: Draws) -> Tensor:
        """(count, batch, channels, height, width) in 0–1, from draws (batch, count, ...)."""
        images = torch.from_numpy(pixels)
        boxes = self.boxes(pixels.shape[1], pixels.shape[2], draws)
        return cut(images, *self.cutting(images, boxes))

    def cutting(self, images: Tensor, boxes: Boxes) -> tuple[Tensor, Tensor, Tensor]:
        """What `cut` needs besides the images, on their device."""
        down = _resamplers(images.shape[1], self.size[0], self.interpolation, images.device)
        across = _resamplers(images.shape[2], self.size[1], self.interpolation, images.device)
        return upload(boxes, images.device), down, across

    def boxes(self, height: int, width: int, draws: Draws) -> Boxes:
        """The first of ten random boxes that fits, or else the largest, at a random place."""
        area = between(self.scale, draws[..., :_ATTEMPTS]) * (height * width)
        bounds = np.array(self.aspect)
        if self.stretched_to is not None:
            (tall, wide), (down, across) = self.size, self.stretched_to
            bounds = bounds * (width * down * wide / (height * across * tall))
        aspect = np.exp(between(np.log(bounds), draws[..., _ATTEMPTS : 2 * _ATTEMPTS]))
        rows, columns = np.sqrt(area / aspect).round(), np.sqrt(area * aspect).round()
        fits = (rows > 0) & (rows <= height) & (columns > 0) & (columns <= width)
        first, found = fits.argmax(-1)[..., None], fits.any(-1)
        tallest = np.clip(round(width / bounds[0]), 1, height)
        widest = np.clip(round(height * bounds[1]), 1, width)
        rows = np.where(found, np.take_along_axis(rows, first, -1)[..., 0], tallest)
        columns = np.where(found, np.take_along_axis(columns, first, -1)[..., 0], widest)
        top, left = draws[..., -2] * (height - rows + 1), draws[..., -1] * (width - columns + 1)
        return np.stack([top, left, rows, columns], -1).astype(np.int64)


def cut(images: Tensor, boxes: Tensor, downs: Tensor, acrosses: Tensor) -> Tensor:
    """Resized boxes (batch, count, 4) of images (batch, height, width, channels), as views."""
    batch, height, width, channels = images.shape
    top, left, rows, columns = boxes.flatten(0, 1).unbind(1)
    down = downs.unfold(2, height, 1).transpose(1, 2)[rows, height - top]
    across = acrosses.unfold(2, width, 1).transpose(1, 2)[columns, width - left]
    # With the channels between the rows and the columns, neither product repeats a matrix.
    images = unit_floats(images.mT).view(batch, height, channels * width)
    views = (down.reshape(batch, -1, height) @ images).clamp_(0, 1)
    views = (views.view(len(across), -1, width) @ across.mT).clamp_(0, 1)
    return views.view(batch, boxes.shape[1], -1, channels, across.shape[1]).permute(1, 0, 3, 2, 4)


def between(bounds: tuple[float, float] | Draws, draws: Draws) -> Draws:
    return bounds[0] + (bounds[1] - bounds[0]) * draws


def as_tensor(pixels: Pixels) -> Tensor:
    """(1, channels, height, width) with channels last in memory, where resizing is fastest."""
    # Unsqueezed by torch: NumPy gives a new axis the stride 0, which hides that layout from torch.
    return (
        torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        .unsqueeze(0)
        .permute(0, 3, 1, 2)
    )


def resize(images: Tensor, size: Size, interpolation: str) -> Tensor:
    """As Pillow does it, on uint8 or on floats in 0–1."""
    resized = F.interpolate(images, size, mode=interpolation, antialias=True)
    return resized.clamp_(0, 1) if resized.is_floating_point() else resized


@lru_cache(maxsize=4 * TINY_SIDE)
def _resamplers(side: int, out: int, interpolation: str, device: torch.device) -> Tensor:
    """At [length], the (out, length) matrix that resizes such a stretch, after `side` zeros.

    The `side` columns from `side - start` on are then the matrix for the stretch at `start`.
    """
    padded = np.zeros((side + 1, out, 2 * side), np.float32)
    for length in range(1, side + 1):
        identity = torch.eye(length)[None, None]
        weights = F.interpolate(identity, (length, out), mode=interpolation, antialias=True)
        padded[length, :, side : side + length] = weights[0, 0].T.numpy()
    return upload(padded, device)
