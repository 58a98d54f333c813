"""timm's Swin, with patch masks and position schemes."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mte.backbones.intermediates import Indices, choose_levels
from mte.backbones.positions import Layout, MakeSchemes, Positions, StagePlan
from mte.backbones.sizes import patch_grid
from mte.backbones.stems import replace_patches, spread
from mte.backbones.survey import evaluating
from mte.backbones.timm_adapter import TimmBackbone
from mte.core.backbone import ExtraTokens, PatchMask, Size, Tokens
from mte.core.errors import UserError
from mte.core.position import Host, Stage


class SwinBlock(SwinTransformerBlock):
    """timm's block, whose attention can read a position term. Maps are channels-last."""

    def forward(self, x: Tensor, attention_input: Tensor | None = None) -> Tensor:
        normalised = self.norm1(x)
        if attention_input is not None:
            normalised = normalised + attention_input.unflatten(1, x.shape[1:3])
        x = x + self.drop_path1(self._attn(normalised))
        return x + self.drop_path2(self.mlp(self.norm2(x)))


class SwinBackbone(TimmBackbone):
    def __init__(
        self, model: Any, arguments: dict[str, Any], image_size: Size, make_schemes: MakeSchemes
    ) -> None:
        super().__init__(model, arguments, image_size)
        self.mask_dim = model.layers[0].blocks[0].dim
        self.grad_checkpointing = False
        for block in self.repeated_blocks():
            block.__class__ = SwinBlock  # timm's constructor takes no block class
        ends = accumulate(len(layer.blocks) for layer in model.layers)
        stages = tuple(
            Stage(blocks[0].dim, blocks[0].attn.num_heads, range(end - len(blocks), end), grid)
            for blocks, end, grid in zip(
                (layer.blocks for layer in model.layers),
                ends,
                self.stage_grids(image_size),
                strict=True,
            )
        )
        self.position = Positions(make_schemes, Host(stages, "mean", model.norm.eps, windowed=True))
        self._refuse_attention_schemes(stages[0])

    def encode(
        self,
        images: Tensor,
        *,
        extra: ExtraTokens | None = None,
        mask: PatchMask | None = None,
        need_patches: bool = True,
    ) -> Tokens:
        if extra is not None:
            raise ValueError("Swin takes no extra tokens.")
        last = len(self._blocks) - 1
        (tokens,) = (self._read(x, plan) for i, x, plan in self._run(images, mask) if i == last)
        return tokens

    def encode_last(self, images: Tensor, count: int) -> list[Tokens]:
        wanted = self.position.host.stages[-1].blocks[-count:]
        return [self._read(x, plan) for block, x, plan in self._run(images) if block in wanted]

    def forward_intermediates(
        self,
        images: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: Literal["NCHW"] = "NCHW",
        intermediates_only: bool = False,
    ) -> Any:
        """As timm's: the final channels-last map and a list of the chosen stages' maps."""
        if output_fmt != "NCHW":
            raise UserError(f"output_fmt cannot be {output_fmt!r} for Swin. Use 'NCHW'.")
        stages, maps = self.position.host.stages, []
        chosen = [stages[index].blocks[-1] for index in choose_levels(indices, len(stages))]
        for block, x, plan in self._run(images):
            final = self._normalise(x, plan) if block == stages[-1].blocks[-1] else x
            if block in chosen:
                maps.append((final if norm else x).permute(0, 3, 1, 2).contiguous())
            if block == chosen[-1] and (stop_early or intermediates_only):
                break
        return maps if intermediates_only else (final, maps)

    def grid(self, image_size: Size) -> Size:
        return self.stage_grids(image_size)[-1]

    def stage_grids(self, image_size: Size) -> list[Size]:
        """Each stage halves the grid, rounding up."""
        rows, columns = patch_grid(image_size, self.model.patch_embed.patch_size)
        return [(-(-rows >> n), -(-columns >> n)) for n in range(len(self.model.layers))]

    def layer_of(self, parameter_name: str) -> int:
        holder, _, rest = parameter_name.partition(".")
        return self.position.layer_of(rest) if holder == "position" else super().layer_of(rest)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def _run(
        self, images: Tensor, mask: PatchMask | None = None
    ) -> Iterator[tuple[int, Tensor, StagePlan]]:
        """Each block's number, its output (batch, rows, columns, dim) and its stage's plan."""
        grids = self.stage_grids((images.shape[-2], images.shape[-1]))
        x = self.model.patch_embed(images)
        if mask is not None:
            # A cell of the output grid hides all the patches that are merged into it.
            where = spread(mask.where, grids[-1], 2 ** (len(grids) - 1))
            x = replace_patches(x, where[:, : grids[0][0], : grids[0][1]], mask.token)
        for index, (layer, grid) in enumerate(zip(self.model.layers, grids, strict=True)):
            tokens = layer.downsample(x).flatten(1, 2)
            plan = self.position.plan(tokens, grid, index, Layout(0, tokens.shape[1]))
            tokens = plan.enter(tokens)
            for number, block in enumerate(
                layer.blocks, self.position.host.stages[index].blocks[0]
            ):
                x = plan.before(number, tokens).unflatten(1, grid)
                term = plan.within(number).attention_input
                if self.grad_checkpointing and torch.is_grad_enabled():
                    x = checkpoint(block, x, term, use_reentrant=False)
                else:
                    x = block(x, term)
                tokens = plan.after(number, x.flatten(1, 2))
                x = tokens.unflatten(1, grid)
                yield number, x, plan

    def _normalise(self, x: Tensor, plan: StagePlan) -> Tensor:
        return plan.leave(self.model.norm(x).flatten(1, 2)).view(x.shape)

    def _read(self, x: Tensor, plan: StagePlan) -> Tokens:
        maps = self._normalise(x, plan)
        global_token = self.model.forward_head(maps, pre_logits=True)
        return Tokens(global_token, maps.flatten(1, 2), (x.shape[1], x.shape[2]))

    def _refuse_attention_schemes(self, stage: Stage) -> None:
        patches = torch.zeros(1, stage.grid[0] * stage.grid[1], stage.dim)
        for name, scheme in zip(self.position, self.position.schemes, strict=True):
            with evaluating(scheme), torch.no_grad():
                plan = scheme.plan(patches, stage.grid, 0)
            if plan.angles is not None or plan.logit_bias:
                raise UserError(
                    f"'{name}' acts inside attention over the whole grid, but Swin attends within "
                    "windows that have their own relative bias. Use a ViT, or a scheme that acts "
                    "on the tokens, such as mpvg, peg or cpe."
                )
