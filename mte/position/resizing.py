"""Bicubic resizing of a table, and the variance-shift correction (Kim and Kim, 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mte.core.backbone import Size
from mte.core.errors import UserError
from mte.core.position import Variance
from mte.position.precision import widen, without_autocast

BICUBIC_VARIANCE = 0.7295  # the paper's share of white noise's variance left by 2-D upsampling


def resize_table(
    table: Tensor, old: Size, new: Size, antialias: bool, variance: Variance = "off"
) -> Tensor:
    """Resize the patch rows of (1, prefix + patches, dim). The prefix rows stay as they are."""
    if old == new:
        return table
    patches = old[0] * old[1]
    prefix, before = widen(table[0]).split([table.shape[1] - patches, patches])
    # Two matrix products: unlike `interpolate`, their backward pass is deterministic on a GPU.
    with without_autocast(table):
        rows = _weights(old[0], new[0], antialias, before) @ before.reshape(old[0], -1)
        after = _weights(old[1], new[1], antialias, before) @ rows.unflatten(1, (old[1], -1))
    after = after.flatten(0, 1)
    if variance == "constant":
        after = after * _constant_gain(old, new)
    elif variance == "measured" and after.std() > 0:
        after = after * (before.std() / after.std())
    return torch.cat([prefix, after]).unsqueeze(0).to(table.dtype)


def _weights(old: int, new: int, antialias: bool, like: Tensor) -> Tensor:
    """(new, old): what resizing along one axis does to each unit vector."""
    units = torch.eye(old, dtype=like.dtype, device=like.device)[None, None]
    return F.interpolate(units, (new, old), mode="bicubic", antialias=antialias)[0, 0]


def _constant_gain(old: Size, new: Size) -> float:
    if new[0] < old[0] or new[1] < old[1]:
        raise UserError(
            "The constant variance correction holds for a table that grows, but this one goes "
            f"from {old[0]}×{old[1]} to {new[0]}×{new[1]}. Use 'measured' or 'off'."
        )
    axes = (new[0] > old[0]) + (new[1] > old[1])
    return BICUBIC_VARIANCE ** (-axes / 4)
