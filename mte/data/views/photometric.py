"""Changes of orientation, colour and sharpness on a batch, with parameters for each image.

Each takes images (batch, channels, height, width) in 0–1, which it may overwrite, and parameters
(batch, …). It changes them all: `change` alone knows that only some are chosen.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mte.core.batch import upload
from mte.data.pixels import LUMA

Floats = NDArray[np.float64]
Change = Callable[..., Tensor]
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def change(images: Tensor, chosen: Tensor, how: Change, *parameters: Tensor) -> Tensor:
    """Where `chosen` is not 0. A compiler and a GPU want fixed shapes, and a CPU the least work."""
    if torch.compiler.is_compiling() or not images.is_cpu:
        changed = how(images.clone(), *parameters)
        return torch.where(chosen.bool()[:, None, None, None], changed, images).contiguous()
    change_(images, chosen.numpy(), how, *parameters)
    return images


def change_(images: Tensor, chosen: NDArray[Any], how: Change, *parameters: Any) -> None:
    """As chosen on the host. `how` gets the images in the order of `chosen`."""
    rows = chosen.argsort(kind="stable")[np.count_nonzero(chosen == 0) :]
    if (rows[1:] != rows[:-1] + 1).any():
        indices = upload(rows, images.device)
        changed = how(images.index_select(0, indices), *(each[rows] for each in parameters))
        images.index_copy_(0, indices, changed)
    elif len(rows):  # neighbours need no copy
        run = slice(rows[0], rows[-1] + 1)
        images[run] = how(images[run], *(each[run] for each in parameters))


def flip(images: Tensor) -> Tensor:
    return images.flip(3)


def vertical_flip(images: Tensor) -> Tensor:
    return images.flip(2)


def quarter_turn(images: Tensor) -> Tensor:
    return images.rot90(1, (2, 3))


def jitter_plan(amounts: Floats, order: NDArray[np.intp]) -> Floats:
    """`jitter`'s parameters, from the four changes' amounts and their order, each (batch, 4)."""
    kinds = order[order != HUE].reshape(-1, 3)
    blends = blend_plan(kinds, np.take_along_axis(amounts, kinds, 1)).reshape(-1, 9)
    hues = (6 * amounts[:, HUE, None] - (0, 2, 4) + 3) % 6 - 3
    return np.column_stack([(order == HUE).argmax(1), amounts[:, HUE], hues, blends])


def jitter(images: Tensor, plan: Tensor) -> Tensor:
    """Brightness, contrast and saturation in each image's own order, and its hue among them.

    The costly hue is turned once for all, with the others before it or after it.
    """
    hue_turn, blends = plan[:, 0], plan[:, 5:].chunk(3, 1)
    for turn, blending in enumerate(blends):
        images = change(images, hue_turn > turn, blend, blending)
    if images.shape[1] == 3:
        images = change(images, plan[:, 1] != 0, _turn_hue, plan[:, 2:5])
    for turn, blending in enumerate(blends):
        images = change(images, hue_turn <= turn, blend, blending)
    return images


def blend_plan(kinds: NDArray[np.intp], factors: Floats) -> Floats:
    return np.stack([1 - factors, kinds == SATURATION, kinds == CONTRAST], -1)


def blend(images: Tensor, plan: Tensor) -> Tensor:
    """Towards each pixel's grey (saturation), the image's mean grey (contrast) or else black."""
    share, of_pixel, of_image = plan.view(-1, 3, 1, 1).chunk(3, 1)
    grey = _grey(images)
    mean = grey.mean((2, 3), keepdim=True)
    return images.lerp_(grey.mul_(of_pixel).add_(mean * of_image), share).clamp_(0, 1)


def _turn_hue(images: Tensor, offsets: Tensor) -> Tensor:
    """HSV's, without the usual six-way branch. `offsets` are from red, green and blue."""
    red, green, blue = images.chunk(3, 1)
    low = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True).sub_(low)
    # The distance from red around the colour hexagon, in sixths of a turn, is linear in the colour.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp_min(1e-6)).add_(1)
    from_primary = torch.add(hue.copysign_(green - blue), offsets[..., None, None], out=images)
    # A channel is full within one sixth of its primary, and empty beyond two.
    share = from_primary.abs_().sub_(3).abs_().sub_(1).clamp_(0, 1)
    return torch.addcmul(low, share, chroma, out=share)


def to_grey(images: Tensor) -> Tensor:
    return _grey(images).expand_as(images)


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """By the discrete Gaussian, whose variance is σ² even below a pixel, with mirrored edges."""
    batch, channels, height, width = images.shape
    right = _blur_matrices(width, sigmas)
    left = right if height == width else _blur_matrices(height, sigmas)
    across = images.view(batch, channels * height, width) @ right
    return (left.unsqueeze(1) @ across.view_as(images)).clamp_(0, 1)


def solarize(images: Tensor) -> Tensor:
    return torch.minimum(images, 1 - images)


def normalise(images: Tensor, mean_and_std: Tensor) -> Tensor:
    mean, std = mean_and_std[..., None, None].chunk(2, 1)
    return images.sub_(mean).div_(std)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.chunk(3, 1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _blur_matrices(side: int, sigmas: Tensor) -> Tensor:
    """(batch, side, side). Blurring is diffusion, under which each cosine decays on its own."""
    steps = torch.arange(side, dtype=torch.float32, device=sigmas.device)
    # The DCT basis, (position, frequency). Whole turns are taken off while the angles are exact.
    cosines = (torch.outer(2 * steps + 1, steps) % (4 * side) * (math.pi / 2 / side)).cos()
    rates = 2 * (steps * (math.pi / 2 / side)).sin().square()
    decay = (-sigmas.square() * rates).exp().clamp_min(1e-12) * ((1 + steps.sign()) / side)
    return (cosines * decay.unsqueeze(1)) @ cosines.T
