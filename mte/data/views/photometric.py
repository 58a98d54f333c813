"""Changes of colour and sharpness on a batch, with separate parameters for each image.

Images are (batch, channels, height, width) in 0–1. Parameters are arrays on the host, so choosing
which images to change never waits for the device.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mte.core.batch import upload
from mte.data.pixels import LUMA

Floats = NDArray[np.float64]
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def change_(
    images: Tensor,
    chosen: NDArray[np.bool_],
    change: Callable[..., Tensor],
    *parameters: NDArray[Any],
) -> None:
    """Apply `change` to a copy of the chosen images, with their parameters, and put them back."""
    if chosen.any():
        indices = upload(np.flatnonzero(chosen), images.device)
        changed = change(images.index_select(0, indices), *(each[chosen] for each in parameters))
        images.index_copy_(0, indices, changed)


def jitter(images: Tensor, amounts: Floats, order: NDArray[np.intp]) -> Tensor:
    """Brightness, contrast, saturation and hue by `amounts`, in each image's own `order`.

    Both are (batch, 4). Sorted by when their hue turns, the images that still have a change to
    make before it, or one after it, are a slice, and the costly hue is turned once for all.
    """
    hue_turn = (order == HUE).argmax(1)
    ranking = np.argsort(hue_turn, kind="stable")
    amounts, order, hue_turn = amounts[ranking], order[ranking], hue_turn[ranking]
    kinds = order[order != HUE].reshape(-1, 3).T  # (turn, batch)
    maps = _colour_maps(kinds, np.take_along_axis(amounts.T, kinds, 0), images.shape[1])
    colour_maps = upload(maps, images.device)
    there, back = upload([ranking, np.argsort(ranking)], images.device)
    splits = np.searchsorted(hue_turn, range(3), side="right").tolist()

    images = images.index_select(0, there)
    for turn, split in enumerate(splits):
        _map_colours_(images[split:], colour_maps[turn, split:])
    if images.shape[1] == 3 and amounts[:, HUE].any():
        images = turn_hue(images, amounts[:, HUE])
    for turn, split in enumerate(splits):
        _map_colours_(images[:split], colour_maps[turn, :split])
    return images.index_select(0, back)


def adjust(images: Tensor, factors: Floats, kind: int) -> Tensor:
    """Brightness, contrast or saturation alone. Changes `images`."""
    maps = _colour_maps(np.full(len(factors), kind), factors, images.shape[1])
    return _map_colours_(images, upload(maps, images.device))


def turn_hue(images: Tensor, turns: Floats) -> Tensor:
    """Add `turns` to the HSV hue, without the usual six-way branch."""
    red, green, blue = images.split(1, dim=1)
    low = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True).sub_(low)
    # The distance from red around the colour hexagon, in sixths of a turn, is linear in the colour.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp_min(1e-6)).add_(1)
    hue.copysign_(green - blue)
    offsets = (6 * turns[:, None] - (0, 2, 4) + 3) % 6 - 3  # from red, green and blue
    from_primary = hue + upload(offsets, images.device)[..., None, None]
    # A channel is full within one sixth of its primary, and empty beyond two.
    share = from_primary.abs_().sub_(3).abs_().sub_(1).clamp_(0, 1)
    return torch.addcmul(low, share, chroma, out=share)


def to_grey(images: Tensor) -> Tensor:
    weights = upload(_grey_weights(images.shape[1]), images.device)
    return (images * weights[:, None, None]).sum(1, keepdim=True).expand_as(images)


def blur(images: Tensor, sigmas: Floats) -> Tensor:
    """By the discrete Gaussian, whose variance is σ² even below a pixel, with mirrored edges."""
    batch, channels, height, width = images.shape
    matrices = {side: _blur_matrices(side, sigmas, images.device) for side in {height, width}}
    across = images.view(batch, channels * height, width) @ matrices[width]
    return (matrices[height].unsqueeze(1) @ across.view_as(images)).clamp_(0, 1)


def solarize(images: Tensor) -> Tensor:
    return torch.minimum(images, 1 - images)


def _grey_weights(channels: int) -> Floats:
    return np.array(LUMA) if channels == 3 else np.full(channels, 1 / channels)


def _colour_maps(kinds: NDArray[np.intp], factors: Floats, channels: int) -> Floats:
    """(..., channels + 1, channels): a matrix for each pixel, and a row for the image's mean.

    Each change blends the image with something: black, its mean grey, or each pixel's grey.
    """
    kinds, factors = kinds[..., None, None], factors[..., None, None]
    rest = (1 - factors) * _grey_weights(channels)
    matrices = factors * np.eye(channels) + rest * (kinds == SATURATION)
    return np.concatenate([matrices, rest * (kinds == CONTRAST)], -2)


def _map_colours_(images: Tensor, maps: Tensor) -> Tensor:
    if len(images):
        flat = images.view(*images.shape[:2], -1)
        offsets = maps[:, -1:] @ flat.mean(2, keepdim=True)
        torch.clamp(torch.baddbmm(offsets, maps[:, :-1], flat), 0, 1, out=flat)
    return images


def _blur_matrices(side: int, sigmas: Floats, device: torch.device) -> Tensor:
    """(batch, side, side). Blurring is diffusion, under which each cosine decays on its own."""
    rates = 1 - np.cos(np.pi * np.arange(side) / side)
    cosines = _cosines(side, device)
    decay = upload(np.exp(-np.square(sigmas)[:, None] * rates).clip(1e-12), device)
    return (cosines * decay.unsqueeze(1)) @ cosines.T


@lru_cache(maxsize=8)
def _cosines(side: int, device: torch.device) -> Tensor:
    """The orthonormal DCT basis, (position, frequency)."""
    basis = np.cos(np.pi * np.outer(np.arange(side) + 0.5, np.arange(side)) / side)
    return upload(basis / np.linalg.norm(basis, axis=0), device)
