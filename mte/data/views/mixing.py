"""Random erasing, CutMix and Mixup, on normalised images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.batch import upload
from mte.core.randomness import derive_seed, uniforms
from mte.data.views.crops import Crops, Draws

ERASED_AREA = (0.02, 1 / 3)
MIXUP_SHARE = 0.5  # of the pairs, when CutMix is on as well
_ERASED_ASPECT = (0.3, 1 / 0.3)


def erase(images: Tensor, draws: Draws, noise: Tensor) -> Tensor:
    """Fill a random box in each image from `noise`, which is twice as high and wide as they are.

    Draws are (batch, 2 + DRAWS_PER_BOX). Windows of one fixed field stand in for fresh noise, which
    would need a generator for each image to be independent of the batch's split.
    """
    height, width = images.shape[2:]
    boxes = Crops(1, (height, width), ERASED_AREA, _ERASED_ASPECT, "").boxes(
        height, width, draws[:, 2:]
    )
    top, left = upload((draws[:, :2] * (height, width)).astype(int).T, images.device)
    windows = noise.unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)
    inside = _inside(boxes[:, :2], boxes[:, :2] + boxes[:, 2:], images)
    return torch.where(inside, windows[top, left], images)


def paired_places(places: range, batch_size: int) -> range:
    """`places` and their partners. Places 2k and 2k + 1 mix, wherever the batch is split."""
    return range(places.start - places.start % 2, min(places.stop + places.stop % 2, batch_size))


def mix(
    images: Tensor,
    labels: Tensor,
    classes: int,
    cutmix: float,
    mixup: float,
    *,
    seed: int,
    step: int,
    places: range,
) -> tuple[Tensor, Tensor]:
    """The mixed images and their (batch, classes) weights. `places` are `paired_places`."""
    size = np.array(images.shape[2:])
    pairs = np.array(places) // 2
    count = int(pairs[-1]) + 1
    draws = uniforms(seed, "mixing", step, range(count), 3)[pairs]
    blends = draws[:, 0] < (MIXUP_SHARE if cutmix and mixup else float(mixup > 0))
    alphas = np.where(blends, mixup, cutmix)
    kept = np.ones(len(places))
    for alpha in set(alphas.tolist()):
        betas = np.random.default_rng(derive_seed(seed, "beta", step)).beta(alpha, alpha, count)
        kept = np.where(alphas == alpha, betas[pairs], kept)

    centres = (draws[:, 1:] * size).astype(int)
    halves = (np.sqrt(1 - kept)[:, None] * size).astype(int) // 2 * ~blends[:, None]
    starts, stops = (centres - halves).clip(0, size), (centres + halves).clip(0, size)
    blended = np.where(blends, 1 - kept, 0)
    taken = blended + (stops - starts).prod(1) / size.prod()

    # The last image of an odd batch is its own partner.
    partners = upload(np.minimum(np.arange(len(places)) ^ 1, len(places) - 1), images.device)
    others = images.index_select(0, partners)
    images = torch.where(_inside(starts, stops, images), others, images)
    if mixup:
        images.lerp_(others, upload(blended, images.device)[:, None, None, None])
    weights = F.one_hot(labels, classes).float()
    return images, weights.lerp(weights[partners], upload(taken, images.device)[:, None])


def _inside(starts: np.ndarray, stops: np.ndarray, images: Tensor) -> Tensor:
    """(batch, 1, height, width), from the boxes' corners (batch, 2)."""
    first, last = upload([starts, stops], images.device)[..., None]
    positions = torch.arange(max(images.shape[2:]), device=images.device)
    rows, columns = ((positions >= first) & (positions < last)).unbind(1)
    return rows[:, None, : images.shape[2], None] & columns[:, None, None, : images.shape[3]]
