"""MAE (He et al., 2022): encode a few of the patches, and predict the pixels of the rest."""

from functools import partial
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from timm.layers import LayerNorm, build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.objective import BaseObjective, Pass, Setting
from mte.core.randomness import uniforms


class MaeConfig(Config):
    drop_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    normalise_patches: bool = True
    decoder_dim: PositiveInt = 512
    decoder_depth: PositiveInt = 8
    decoder_heads: PositiveInt = 16

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.decoder_dim % 4 or self.decoder_dim % self.decoder_heads:
            raise ValueError("make decoder_dim a multiple of decoder_heads, and of 4.")
        return self


class Decoder(nn.Module):
    table: Tensor

    def __init__(self, config: MaeConfig, dim: int, grid: tuple[int, int], pixels: int) -> None:
        super().__init__()
        width = config.decoder_dim
        block = partial(Block, width, config.decoder_heads, qkv_bias=True, norm_layer=LayerNorm)
        self.embed = nn.Linear(dim, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = nn.Sequential(*(block() for _ in range(config.decoder_depth)))
        self.norm, self.predict = LayerNorm(width), nn.Linear(width, pixels)
        table = build_sincos2d_pos_embed(list(grid), width, interleave_sin_cos=True)
        self.register_buffer("table", table.roll(width // 2, 1), persistent=False)  # columns first
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, order: Tensor) -> Tensor:
        """From the global token and the patches that `order` begins with, the others' pixels.

        Attention ignores order, so each token gets its position and none is moved to its place.
        """
        images, given = tokens.shape[:2]
        gaps = self.mask_token.expand(images, 1 + order.shape[1] - given, -1)
        x = torch.cat([self.embed(tokens), gaps], 1) + F.pad(self.table[order], (0, 0, 1, 0))
        last: Any = self.blocks[-1]
        x = self.blocks[:-1](x)
        x = (x + last.attn(last.norm1(x)))[:, given:]  # nothing reads the given tokens after this
        return self.predict(self.norm(x + last.mlp(last.norm2(x))))

    def no_weight_decay(self) -> set[str]:
        return {"mask_token"}


class Mae(BaseObjective):
    config_type = MaeConfig
    config: MaeConfig
    has_teacher = False
    drops_patches = True

    def __init__(self, config: MaeConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        self.patch = setting.image_size[0] // setting.grid[0]
        self.patches = setting.grid[0] * setting.grid[1]
        self.visible = int(round(self.patches * (1 - config.drop_ratio), 6))
        if not 0 < self.visible < self.patches:
            raise UserError(
                f"objective.drop_ratio={config.drop_ratio} leaves {self.visible} of "
                f"{self.patches} patches. Change it, or raise views.size."
            )

    def extra_heads(self) -> dict[str, nn.Module]:
        pixels = self.patch**2 * self.setting.channels
        return {"decoder": Decoder(self.config, self.setting.dim, self.setting.grid, pixels)}

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        return {"order": self.order(batch.step, batch.places, len(batch.global_views))}

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        views, order = this.batch.global_views, this.batch.inputs["order"]
        features = this.student.encode(views, visible=order[..., : self.visible], need_patches=True)
        assert features.patches is not None
        tokens = torch.cat([features.global_token.unsqueeze(2), features.patches], 2)
        order = order.flatten(0, 1)
        guess = this.student.apply_head("decoder", tokens.flatten(0, 1), order)
        truth = self._pixels(views.flatten(0, 1), order[:, self.visible :])
        return {"pixels": F.mse_loss(guess, truth)}

    def order(self, step: int, places: range, views: int) -> Tensor:
        """(views, batch, patches): each view's patches shuffled, the visible ones first."""
        noise = uniforms(self.setting.seed, "dropped patches", step, places, views * self.patches)
        return torch.from_numpy(noise.reshape(-1, views, self.patches).swapaxes(0, 1).argsort(-1))

    def _pixels(self, images: Tensor, chosen: Tensor) -> Tensor:
        """(images, chosen patches, height * width * channels)"""
        cut = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        patches = cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        pixels = patches[torch.arange(len(images), device=images.device)[:, None], chosen]
        if not self.config.normalise_patches:
            return pixels
        variance, mean = torch.var_mean(pixels, -1, keepdim=True)
        return (pixels - mean) / (variance + 1e-6).sqrt()

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        if local_count:
            raise UserError("mae has no use for local views. Set views.local_count=0.")
