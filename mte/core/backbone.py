"""The backbone seam: images in, tokens out."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

Pool = Literal["cls", "mean"]
Size = tuple[int, int]  # (height, width) in pixels, or (rows, columns) of a grid


@dataclass(frozen=True)
class ExtraTokens:
    """Tokens that pass through the blocks without a position, and attend to the others."""

    values: Tensor  # (count, dim)
    read_only: bool = True  # no other token attends to them, so removing them changes nothing
    entry: int = 0  # the blocks that they skip; above 0 only where the backbone `splits`
    # These two narrow what they attend to, and may be false only if they are `read_only`.
    see_each_other: bool = True
    see_class_token: bool = True

    def logit_bias(self, others: int) -> Tensor | None:
        """(count, others + count), for their attention to the other tokens and to themselves."""
        if self.see_each_other and self.see_class_token:
            return None
        count = self.values.shape[0]
        bias = self.values.new_zeros(count, others + count)
        if not self.see_class_token:
            bias[:, 0] = -math.inf
        if not self.see_each_other:
            bias[:, others:] = -math.inf
            bias.diagonal(others).zero_()
        return bias


@dataclass(frozen=True)
class PatchMask:
    """Patches to replace with `token` before positions are added."""

    where: Tensor  # (batch, patches) bool over the output grid, in raster order
    token: Tensor  # (mask_dim,)


@dataclass(frozen=True)
class Tokens:
    """A backbone's outputs, after its final norm."""

    global_token: Tensor  # (batch, dim)
    patches: Tensor | None  # (batch, rows * columns, dim); may be None when not asked for
    grid: Size
    extra: Tensor | None = None  # (batch, count, dim)


class Backbone(nn.Module, ABC):
    """Turns images into tokens. Only `encode`, `grid` and `dim` are required.

    A submodule may define timm's `no_weight_decay()` to name its embedding tables.
    """

    dim: int
    pool: Pool = "mean"
    takes_extra_tokens: bool = False
    splits: bool = False  # it has `encode_first` and `encode_rest`
    mask_dim: int | None = None  # the mask token's width; None if patches cannot be masked

    @abstractmethod
    def encode(
        self,
        images: Tensor,  # (batch, channels, height, width)
        *,
        extra: ExtraTokens | None = None,
        mask: PatchMask | None = None,
        need_patches: bool = True,
    ) -> Tokens: ...

    @abstractmethod
    def grid(self, image_size: Size) -> Size:
        """The output grid. Raises `UserError`, with sizes that work, if this one does not."""

    def forward(self, images: Tensor) -> Tensor:
        """Global features, (batch, dim)."""
        return self.encode(images, need_patches=False).global_token

    def encode_last(self, images: Tensor, count: int) -> list[Tokens]:
        """The normalised tokens of up to `count` last blocks of width `dim`, the last one last."""
        return [self.encode(images)]

    def encode_first(self, images: Tensor, blocks: int) -> Tensor:
        """What the first `blocks` blocks put out, with a row for each image."""
        raise NotImplementedError

    def encode_rest(
        self,
        images: Tensor,
        start: Tensor,
        blocks: int,
        extra: ExtraTokens | None,
        need_patches: bool,
    ) -> Tokens:
        """As `encode`, given `start` from `encode_first`. Extra tokens enter here."""
        raise NotImplementedError

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tokens:
        """Only the patches that (batch, count) `visible` numbers, each at its own position.

        They come back in that order, and the other patches' pixels have no effect.
        """
        raise NotImplementedError

    def why_no_dropping(self) -> str | None:
        """The reason and the remedy, unless `encode_visible` works."""
        if type(self).encode_visible is Backbone.encode_visible:
            return "This backbone computes every patch. Use backbone.name=vit, or a plain timm ViT."
        return None

    def repeated_blocks(self) -> list[nn.Module]:
        """The blocks in order: what ZeRO shards, and what compiles if a whole pass does not.

        Each is entered through `__call__` and returns a tensor.
        """
        return []

    def layer_of(self, parameter_name: str) -> int:
        """0 for the patch embedding and input tokens, 1…L for the blocks, L + 1 after them."""
        return len(self.repeated_blocks()) + 1

    def patch_embedding(self) -> nn.Module | None:
        """The layers that read pixels, which some recipes freeze."""
        return None

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass, to save memory."""
        if enable:
            raise NotImplementedError
