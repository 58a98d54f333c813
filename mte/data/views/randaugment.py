"""RandAugment on a batch, with the changes and strengths of timm's `rand-mM-mstd0.5-inc1`."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.batch import upload
from mte.data.views import photometric
from mte.data.views.photometric import Floats

_LAYERS = 2
_PROBABILITY = 0.5
_MAGNITUDE_STD = 0.5
_DRAWS_PER_LAYER = 5
DRAWS = _LAYERS * _DRAWS_PER_LAYER


def randaugment_(images: Tensor, magnitude: float, draws: Floats, fill: tuple[float, ...]) -> None:
    """In place, on (batch, channels, height, width) in 0–1, from draws (batch, DRAWS)."""
    names = np.array([*COLOUR_CHANGES, *WARPS])
    for pick, applies, sign, radius, angle in draws.T.reshape(_LAYERS, _DRAWS_PER_LAYER, -1):
        normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
        levels = np.clip(magnitude + _MAGNITUDE_STD * normal, 0, 10) / 10
        levels = np.where(sign < 0.5, -levels, levels)
        chosen = np.where(applies < _PROBABILITY, names[(pick * len(names)).astype(int)], "")
        for name, change in COLOUR_CHANGES.items():
            photometric.change_(images, chosen == name, change, levels)
        warped = np.isin(chosen, list(WARPS))
        photometric.change_(images, warped, partial(warp, fill=fill), chosen, levels)


def warp(images: Tensor, names: np.ndarray, levels: Floats, fill: tuple[float, ...]) -> Tensor:
    """All geometric changes in one resampling. What comes into view is `fill`."""
    height, width = images.shape[2:]
    maps = [WARPS[name](level, height / width) for name, level in zip(names, levels, strict=True)]
    grid = F.affine_grid(upload(maps, images.device), list(images.shape), align_corners=False)
    ground = upload(fill, images.device)[:, None, None]
    warped = F.grid_sample(images - ground, grid, mode="bicubic", align_corners=False)
    return warped.add_(ground).clamp_(0, 1)


def _rotation(level: float, aspect: float) -> list[list[float]]:
    cos, sin = np.cos(np.radians(30 * level)), np.sin(np.radians(30 * level))
    return [[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]


def _per_image(values: Floats, images: Tensor) -> Tensor:
    return upload(values, images.device)[:, None, None, None]


def _autocontrast(images: Tensor, levels: Floats) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - low
    return torch.where(span > 1e-4, (images - low) / span, images)


def _equalize(images: Tensor, levels: Floats) -> Tensor:
    bins = (images * 255).round_().long().flatten(2)
    counts = bins.new_zeros(*bins.shape[:2], 256).scatter_add_(2, bins, torch.ones_like(bins))
    below = counts.cumsum(2) - counts
    below_brightest = below.gather(2, bins.amax(2, keepdim=True))
    ranks = below.gather(2, bins) / below_brightest
    return torch.where(below_brightest > 0, ranks, images.flatten(2)).view_as(images)


def _posterize(images: Tensor, levels: Floats) -> Tensor:
    step = _per_image(2 ** (4 + np.floor(4 * np.abs(levels))), images)
    return ((images * 255).round_() / step).floor_().mul_(step / 255)


def _solarize(images: Tensor, levels: Floats) -> Tensor:
    threshold = _per_image((255.5 - np.floor(256 * np.abs(levels))) / 255, images)
    return torch.where(images < threshold, images, 1 - images)


def _solarize_add(images: Tensor, levels: Floats) -> Tensor:
    added = _per_image(np.floor(110 * np.abs(levels)) / 255, images)
    return torch.where(images < 0.5, images + added, images)


def _enhance(images: Tensor, levels: Floats, kind: int) -> Tensor:
    plan = photometric.blend_plan(np.full(len(levels), kind), 1 + 0.9 * levels)
    return photometric.blend(images, upload(plan, images.device))


def _sharpen(images: Tensor, levels: Floats) -> Tensor:
    if min(images.shape[2:]) > 2:
        inner = images[..., 1:-1, 1:-1]
        smooth = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * inner) / 13
        inner.lerp_(smooth, _per_image(-0.9 * levels, images)).clamp_(0, 1)
    return images


# Each takes levels in −1…1; changes that have no direction use only their size.
COLOUR_CHANGES: dict[str, Callable[[Tensor, Floats], Tensor]] = {
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "invert": lambda images, levels: 1 - images,
    "posterize": _posterize,
    "solarize": _solarize,
    "solarize_add": _solarize_add,
    "colour": partial(_enhance, kind=photometric.SATURATION),
    "contrast": partial(_enhance, kind=photometric.CONTRAST),
    "brightness": partial(_enhance, kind=photometric.BRIGHTNESS),
    "sharpness": _sharpen,
}
# From a level and height / width: the map from output to input, both spanning −1…1.
WARPS: dict[str, Callable[[float, float], list[list[float]]]] = {
    "rotate": _rotation,
    "shear_x": lambda level, aspect: [[1, 0.3 * level * aspect, 0.3 * level * aspect], [0, 1, 0]],
    "shear_y": lambda level, aspect: [[1, 0, 0], [0.3 * level / aspect, 1, 0.3 * level / aspect]],
    "translate_x": lambda level, aspect: [[1, 0, 0.9 * level], [0, 1, 0]],
    "translate_y": lambda level, aspect: [[1, 0, 0], [0, 1, 0.9 * level]],
}
