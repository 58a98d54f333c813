"""Where a backbone looks: maps over the patch grid, for a few images."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mte.backbones.vit import VisionTransformer
from mte.core.backbone import Backbone, ExtraTokens, Tokens
from mte.multitoken.pooling import AdaptivePooling


class _AttentionWeights(TorchFunctionMode):
    """The fused kernel returns no weights, so they are computed from what it is given."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.calls.append((args[0], args[1], kwargs.get("attn_mask")))
        return func(*args, **kwargs)

    def weights(self) -> list[Tensor]:
        """For each call, (batch, queries, keys), averaged over the heads."""
        return [
            (q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)).softmax(-1).mean(1)
            for q, k, bias in self.calls
        ]


@torch.no_grad()
def attention_maps(backbone: Backbone, images: Tensor, extra: ExtraTokens | None) -> Tensor | None:
    """(batch, 1 + extra, rows, columns): the last block's attention to the patches. ViTs only.

    The first map is the class token's, or with mean pooling the mean of the patches'.
    """
    if not isinstance(backbone, VisionTransformer):
        return None
    seen = _AttentionWeights()
    with seen, backbone.blocks[-1].register_forward_pre_hook(lambda *_: seen.calls.clear()):
        rows, columns = backbone.encode(images, extra=extra).grid
    patches = slice(backbone.prefix, backbone.prefix + rows * columns)
    weights = torch.cat([call[:, :, patches] for call in seen.weights()], dim=1)
    first = weights[:, :1] if backbone.pool == "cls" else weights[:, patches].mean(1, keepdim=True)
    return torch.cat([first, weights[:, patches.stop :]], dim=1).unflatten(2, (rows, columns))


def pooled_terms(pooling: AdaptivePooling, tokens: Tokens) -> Tensor:
    """(batch, count, dim, rows, columns): the terms wⁱₙ ⊙ zₙ, whose mean is each pooled token."""
    assert tokens.patches is not None
    z, u = (
        x.mT.unflatten(2, tokens.grid) for x in (tokens.patches, pooling.pointwise(tokens.patches))
    )
    size, dim = pooling.kernel_size, z.shape[1]
    terms = [
        z * F.conv2d(u, kernel.view(dim, 1, size, size), bias, padding=size // 2, groups=dim)
        for kernel, bias in zip(pooling.weight, pooling.bias, strict=True)
    ]
    return torch.stack(terms, dim=1)


def patch_pca(tokens: Tokens) -> Tensor:
    """(batch, 3, rows, columns) in 0–1: the first principal components of all these patches."""
    assert tokens.patches is not None
    patches = tokens.patches.flatten(0, 1).cpu().double()
    patches = patches - patches.mean(0)
    axes = torch.linalg.eigh(patches.T @ patches).eigenvectors.flip(1)[:, :3]
    scores = F.pad(patches @ axes, (0, 3 - axes.shape[1]))
    # A few outlying patches would otherwise leave the rest grey.
    low, high = scores.quantile(scores.new_tensor([0.02, 0.98]), dim=0)
    colours = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1).float()
    return colours.unflatten(0, (-1, *tokens.grid)).permute(0, 3, 1, 2)
