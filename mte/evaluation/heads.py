"""The features that a linear head may read, and a trained head on its backbone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.core.backbone import Backbone

LAST = "last"
_PATCHES = "+patches"
_BLOCKS = 4


@dataclass(frozen=True)
class Head:
    features: str  # a name from `ProbeFeatures.columns`
    weight: Tensor  # (classes, columns)
    bias: Tensor  # (classes,)

    @property
    def reads_earlier_blocks(self) -> bool:
        return self.features.removesuffix(_PATCHES) != LAST

    @property
    def reads_patch_mean(self) -> bool:
        return self.features.endswith(_PATCHES)


class ProbeFeatures(nn.Module):
    """The global tokens of up to four last blocks, then the last block's patch mean.

    In this order every choice of features is one run of columns.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self._patch_mean = backbone.pool == "cls"  # otherwise the global token is that mean

    def forward(self, images: Tensor) -> Tensor:
        blocks = self.backbone.encode_last(images, _BLOCKS)
        parts = [tokens.global_token for tokens in blocks]
        if self._patch_mean:
            assert blocks[-1].patches is not None
            parts.append(blocks[-1].patches.mean(1))
        return torch.cat(parts, 1)

    def columns(self, width: int) -> dict[str, slice]:
        """The distinct choices within features of this width."""
        dim = self.backbone.dim
        end = width - dim * self._patch_mean
        starts = {LAST: end - dim} | ({f"{LAST}{end // dim}": 0} if end > dim else {})
        stops = {"": end} | ({_PATCHES: width} if self._patch_mean else {})
        return {
            a + b: slice(start, stop) for a, start in starts.items() for b, stop in stops.items()
        }


class Classifier(nn.Module):
    """Maps normalised images to logits, (batch, classes)."""

    weight: Tensor
    bias: Tensor

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.features = ProbeFeatures(backbone)
        self.choice = head.features
        self.register_buffer("weight", head.weight)
        self.register_buffer("bias", head.bias)

    def forward(self, images: Tensor) -> Tensor:
        if self.choice == LAST:
            return F.linear(self.features.backbone(images), self.weight, self.bias)
        return self.logits(self.features(images))

    def logits(self, features: Tensor) -> Tensor:
        """From all of `ProbeFeatures`."""
        run = self.features.columns(features.shape[1])[self.choice]
        return F.linear(features[:, run], self.weight, self.bias)
