"""Reads a Swin's shape from its tensors, and brings the original layout, MoBY's, to timm's."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mte.core.backbone import Size
from mte.models.weights.vit_layout import mlp_ratio

SWIN = "swin_tiny_patch4_window7_224"  # any Swin is this one with other arguments
_BIAS = "layers.{}.blocks.0.attn.relative_position_bias_table"
_FIRST_MLP = "layers.0.blocks.0.mlp.fc1.weight"
_STEM = "patch_embed.proj.weight"


def is_swin(tensors: Mapping[str, Tensor]) -> bool:
    return all(name in tensors for name in (_BIAS.format(0), _FIRST_MLP, _STEM))


def swin_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    hidden, dim = tensors[_FIRST_MLP].shape
    blocks = (re.fullmatch(r"layers\.(\d+)\.blocks\.\d+\.norm1\.weight", name) for name in tensors)
    depths = Counter(int(block[1]) for block in blocks if block)
    stages = [stage for stage in sorted(depths) if _BIAS.format(stage) in tensors]
    return {
        "patch_size": tensors[_STEM].shape[-1],
        "embed_dim": dim,
        "depths": [depths[stage] for stage in stages],
        "num_heads": [tensors[_BIAS.format(stage)].shape[1] for stage in stages],
        "window_size": (math.isqrt(len(tensors[_BIAS.format(0)])) + 1) // 2,
        "mlp_ratio": mlp_ratio(hidden, dim),
    }


def swin_size(tensors: Mapping[str, Tensor]) -> Size | None:
    """The image size, where the file has kept the mask of the shifted windows."""
    mask = tensors.get("layers.0.blocks.1.attn_mask")  # (windows, tokens, tokens)
    if mask is None:
        return None
    side = math.isqrt(mask.shape[0] * mask.shape[1]) * tensors[_STEM].shape[-1]
    return side, side


def with_timm_stages(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The original merges patches at a stage's end, and timm at the next one's start."""
    shift = int("layers.0.downsample.reduction.weight" in tensors)
    return {
        re.sub(r"(?<=^layers\.)\d+(?=\.downsample)", lambda n: str(int(n[0]) + shift), name): tensor
        for name, tensor in tensors.items()
        if not name.endswith(("attn_mask", "relative_position_index"))  # these are computed
    }
