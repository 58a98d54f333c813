"""The ViT's pre-norm block."""

import torch
from timm.layers import LayerScale, Mlp
from torch import Tensor, nn

from mte.backbones.attention import Attention
from mte.backbones.config import BackboneConfig
from mte.backbones.positions import BlockPlan, Layout


class Block(nn.Module):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        dim, gain = config.dim, config.layer_scale
        self.norm1 = nn.LayerNorm(dim, config.norm_eps)
        self.attn = Attention(dim, config.heads)
        self.ls1 = LayerScale(dim, gain) if gain else nn.Identity()
        self.norm2 = nn.LayerNorm(dim, config.norm_eps)
        self.mlp = Mlp(dim, int(dim * config.mlp_ratio))
        self.ls2 = LayerScale(dim, gain) if gain else nn.Identity()

    def forward(
        self,
        x: Tensor,  # (batch, tokens, dim)
        layout: Layout,
        plan: BlockPlan,
        keep: Tensor | None,  # (2, batch, 1, 1): drop-path's factors for the two branches
        readers_only: bool,  # put out only the class token and the extra tokens
    ) -> Tensor:
        normalised, readers = self.norm1(x), None
        if plan.attention_input is not None:
            normalised = normalised + plan.attention_input
        if readers_only:
            x, readers = _readers(x, layout), _readers(normalised, layout)
        x = _add_branch(x, self.ls1(self.attn(normalised, layout, plan, readers)), keep, 0)
        return _add_branch(x, self.ls2(self.mlp(self.norm2(x))), keep, 1)


def drop_path_factors(rate: float, depth: int, tokens: Tensor) -> Tensor:
    """(depth, 2, batch, 1, 1): 0 for a dropped branch, or else 1 / its chance of being kept.

    Drawn outside the blocks, which then have no randomness to replay when they are recomputed,
    and no rate of their own to be compiled for.
    """
    chance = 1 - torch.linspace(0, rate, depth, device=tokens.device).view(-1, 1, 1, 1, 1)
    kept = torch.rand(depth, 2, tokens.shape[0], 1, 1, device=tokens.device) < chance
    return (kept / chance).to(tokens.dtype)


def _readers(x: Tensor, layout: Layout) -> Tensor:
    return torch.cat([x[:, :1], x[:, -layout.extra :]], 1) if layout.extra else x[:, :1]


def _add_branch(x: Tensor, branch: Tensor, keep: Tensor | None, index: int) -> Tensor:
    return x + branch if keep is None else torch.addcmul(x, branch, keep[index])
