"""The one form in which other people's weights arrive, whatever their layout was."""

from dataclasses import dataclass

from torch import Tensor

from mte.backbones.config import BackboneConfig
from mte.core.backbone import Size
from mte.core.preprocessing import Preprocessing


@dataclass(frozen=True)
class Weights:
    """A backbone as timm would hold it."""

    backbone: BackboneConfig
    # Under timm's names. A ViT's `pos_embed` is (1, CLS + registers + patches, dim).
    tensors: dict[str, Tensor]
    image_size: Size  # the size that the tensors were made for; evaluation may use another
    preprocessing: Preprocessing
    antialias: bool = False  # how its authors resize `pos_embed`
    # Top-level names that are no part of a backbone, unless the architecture has them.
    spare: tuple[str, ...] = ("head", "fc", "classifier", "mask_token", "masked_embed")
    notes: tuple[str, ...] = ()  # what was chosen on the user's behalf


def as_size(size: int | tuple[int, ...] | list[int]) -> Size:
    """(height, width) from one side or from both."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])
