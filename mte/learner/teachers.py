"""Where targets come from: the student's moving average, or a frozen network of any shape."""

from collections.abc import Container
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from mte.core.backbone import Backbone, PatchMask, Tokens
from mte.core.errors import UserError
from mte.core.network import Network
from mte.core.preprocessing import Preprocessing
from mte.core.readout import Readout
from mte.learner.reuse import Memory, Trunk


class Twin(Network):
    """The student or its moving average. They start from one `trunk`, where that is the same."""

    trunk: Trunk | None = None

    def tokens(self, views: Tensor, mask: PatchMask | None, need_patches: bool) -> Tokens:
        if self.trunk is None or mask is not None:
            return super().tokens(views, mask, need_patches)
        images, extra = views.flatten(0, 1), self.readout.extra_tokens()
        start, blocks = self.trunk(views), self.trunk.blocks
        return self.backbone.encode_rest(images, start, blocks, extra, need_patches)


def moving_average(student: Network, heads: Container[str]) -> Twin:
    """A copy for the engine to average, with these heads and without predictors or drop-path."""
    kept = {name: head for name, head in student.heads.items() if name in heads}
    teacher = deepcopy(Twin(student.backbone, student.readout, kept)).requires_grad_(False)
    teacher.learns = False
    for module in teacher.eval().modules():
        if isinstance(module, _BatchNorm):
            module.train()  # the teacher normalises by the batch, as the student does
    return teacher


class FrozenTeacher(Network):
    """Takes the student's views, and sees them at its own size and normalisation."""

    gain: Tensor
    offset: Tensor

    def __init__(self, backbone: Backbone, own: Preprocessing, student: Preprocessing) -> None:
        super().__init__(backbone, Readout(), {})
        if student.channels not in (1, own.channels) and (student.channels, own.channels) != (3, 1):
            raise UserError(
                f"teacher.weights reads {own.channels} channels, and the student "
                f"{student.channels}. Set data.channels={own.channels}, or choose another teacher."
            )
        self.learns, self.size, self.channels = False, own.image_size, own.channels
        # Both normalise the same 0–1 values, unless each states an intensity range of its own.
        ranged = own.low is not None and student.low is not None
        (gain, offset), (own_gain, own_offset) = (_to_stored(p, ranged) for p in (student, own))
        self.register_buffer("gain", (gain / own_gain).float())
        self.register_buffer("offset", ((offset - own_offset) / own_gain).float())
        self.requires_grad_(False).eval()
        self.memory = Memory()

    def tokens(self, views: Tensor, mask: PatchMask | None, need_patches: bool) -> Tokens:
        rows = self.memory.recall(views, self._rows)
        patches = rows[:, 1:] if rows.shape[1] > 1 else None
        return Tokens(rows[:, 0], patches, self.backbone.grid(self.size))

    def _rows(self, images: Tensor) -> Tensor:
        """(images, 1 + patches, dim), with the global token first."""
        images = images * self.gain + self.offset
        if images.shape[1] != self.channels:
            images = images.mean(1, keepdim=True)
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bicubic", antialias=True)
        tokens = self.backbone.encode(images)
        first = tokens.global_token[:, None]
        return first if tokens.patches is None else torch.cat([first, tokens.patches], 1)


def _to_stored(preprocessing: Preprocessing, ranged: bool) -> tuple[Tensor, Tensor]:
    """The gain and the offset, each (channels, 1, 1), that undo the preprocessing."""
    low, high = (preprocessing.low, preprocessing.high) if ranged else ((0.0,), (1.0,))
    mean, std, start, end = (
        torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)
        for values in (preprocessing.mean, preprocessing.std, low, high)
    )
    return std * (end - start), mean * (end - start) + start
