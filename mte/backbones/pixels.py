"""The baseline that has learnt nothing: an image's features are its preprocessed pixels."""

import torch
from torch import Tensor

from mte.core.backbone import Backbone, ExtraTokens, PatchMask, Size, Tokens
from mte.core.preprocessing import Preprocessing

_LONGEST_SIDE = 64


class Pixels(Backbone):
    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        height, width = preprocessing.image_size
        self.dim = preprocessing.channels * height * width
        self.register_buffer("on_device", torch.empty(0), persistent=False)

    def encode(
        self,
        images: Tensor,
        *,
        extra: ExtraTokens | None = None,
        mask: PatchMask | None = None,
        need_patches: bool = True,
    ) -> Tokens:
        return Tokens(images.flatten(1), None, (1, 1))

    def grid(self, image_size: Size) -> Size:
        return (1, 1)


def pixel_size(image_size: Size) -> Size:
    """`image_size`, shrunk if its pixels would be too many to keep as features."""
    shrink = max(1, max(image_size) / _LONGEST_SIDE)
    height, width = (max(1, round(side / shrink)) for side in image_size)
    return height, width
