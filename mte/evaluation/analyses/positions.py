"""MPVG's diagnostic: how far each block's tokens cancel the position that is added to them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.backbones.block import Block
from mte.core.backbone import Backbone
from mte.position.layerwise import LayerwiseScheme


def has_layerwise_position(backbone: Backbone) -> bool:
    return any(isinstance(m, LayerwiseScheme) and len(m.blocks) for m in backbone.modules())


class PositionCorrelation(nn.Module):
    """Images → (batch, blocks): Pearson's r between a block's normalised patches and its term.

    It is taken over all patches and channels of an image. `blocks` then lists, from 0, the blocks
    whose attention reads a position.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.blocks = sorted(
            int(block)
            for scheme in backbone.modules()
            if isinstance(scheme, LayerwiseScheme)
            for block in scheme.blocks
        )

    def forward(self, images: Tensor) -> Tensor:
        columns: list[Tensor] = []

        def observe(block: Any, arguments: tuple[Any, ...]) -> None:
            if isinstance(block, Block):
                x, layout, plan = arguments[:3]
                x, term = x[:, layout.patch_rows], plan.attention_input[:, layout.patch_rows]
            else:  # Swin's
                x, term = arguments
            columns.append(_pearson(block.norm1(x).flatten(1), term.flatten(1)))

        with self._watching(observe):
            self.backbone(images)
        return torch.stack(columns, dim=1)

    @contextmanager
    def _watching(self, hook: Any) -> Iterator[None]:
        with ExitStack() as hooks:
            for index in self.blocks:
                block = self.backbone.repeated_blocks()[index]
                hooks.enter_context(block.register_forward_pre_hook(hook))
            yield


def _pearson(x: Tensor, y: Tensor) -> Tensor:
    return F.cosine_similarity(x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True))
