"""iBOT (Zhou et al., 2022): DINO, plus the same loss on patches hidden from the student."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from mte.core.backbone import Size
from mte.core.batch import Batch
from mte.core.compiling import active_compiler
from mte.core.config import CommaSeparated, Share
from mte.core.network import Features
from mte.core.objective import MaskedPatches, Pass, Setting
from mte.core.randomness import uniforms
from mte.core.readout import GLOBAL
from mte.objectives.block_masks import DRAWS_PER_MASK, block_masks
from mte.objectives.centre import Centre
from mte.objectives.dino import Dino, DinoConfig
from mte.objectives.prototypes import PrototypeHead

_DEVIATIONS = 6  # above the mean number of masked patches, to which a compiled pass is padded


class IbotConfig(DinoConfig):
    prototypes: int = Field(8192, ge=2)
    learn_gain: bool = True
    mask_probability: Share = 0.5
    mask_ratio: Annotated[tuple[Share, Share], CommaSeparated] = (0.1, 0.5)


class Ibot(Dino):
    config_type = IbotConfig
    config: IbotConfig
    masks_patches = True
    patch_head = GLOBAL

    def __init__(self, config: IbotConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        self.patch_centre = Centre(config.prototypes, config.centre_momentum)

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        inputs = super().pass_inputs(batch, progress)
        if not self.masks_patches:
            return inputs
        mask = self.choose_mask(batch, self.setting.grid)
        if active_compiler() is None:
            return inputs | MaskedPatches.arrays(mask)
        # A compiled pass keeps its shapes. One that masks still more is compiled again.
        usual = math.ceil(self.most_masked(mask[..., 0].size, mask.shape[-1]))
        return inputs | MaskedPatches.arrays(mask, usual if mask.sum() <= usual else mask.size)

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        return self.masked_pass(this)[0] if self.masks_patches else super().pass_losses(this)

    def masked_pass(self, this: Pass) -> tuple[dict[str, Tensor], Features]:
        """The losses, and the student's features."""
        batch, student, teacher = this.batch, this.student, this.teacher
        assert teacher is not None
        whole = teacher.encode(batch.global_views, need_patches=True)
        assert whole.patches is not None
        targets = this.targets(teacher.project(whole))
        masked = MaskedPatches(*(batch.inputs[name] for name in ("where", "index", "weight")))
        with teacher.computing():
            head, patches = teacher.heads[self.patch_head], whole.patches.flatten(0, 1)
            temperature = batch.inputs["temperature"]
            patch_target, observed = self.patch_target(head, patches, masked, temperature)
        this.observe(**observed)

        features = student.encode(
            batch.global_views, batch.local_views, mask=masked.where, need_patches=True
        )
        assert features.patches is not None
        losses = this.image_losses(student.project(features), targets)
        hidden = student.apply_head(self.patch_head, masked.select(features.patches)[None, None])
        return losses | {"patch": self.patch_loss(hidden[0], masked, patch_target)}, features

    def teacher_heads(self) -> Iterable[str]:
        return [self.patch_head] if self.masks_patches else []

    def choose_mask(self, batch: Batch, grid: Size) -> NDArray[np.bool_]:
        """(global views, batch, patches), true where hidden."""
        views, width = len(batch.global_views), 2 + DRAWS_PER_MASK
        draws = uniforms(self.setting.seed, "masks", batch.step, batch.places, views * width)
        draws = draws.reshape(-1, width)  # (batch * views, width)
        counts = (self.masked_shares(batch, draws[:, :2]) * grid[0] * grid[1]).round().astype(int)
        masks = block_masks(grid, counts, draws[:, 2:])
        return masks.reshape(len(batch.places), views, -1).swapaxes(0, 1)

    def masked_shares(self, batch: Batch, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """(batch * views,), from two uniform numbers for each."""
        (low, high), (size, chance) = self.config.mask_ratio, draws.T
        return np.where(chance < self.config.mask_probability, low + size * (high - low), 0)

    def most_masked(self, views: int, patches: int) -> float:
        """A number of patches that a pass of so many views all but never exceeds."""
        (low, high), chance = self.config.mask_ratio, self.config.mask_probability
        mean = chance * (low + high) / 2
        variance = chance * (low**2 + low * high + high**2) / 3 - mean**2
        share = mean + _DEVIATIONS * math.sqrt(max(variance, 0) / views)
        return views * (min(share, max(low, high)) * patches + 0.5)  # each view's count is rounded

    def patch_target(
        self, head: PrototypeHead, patches: Tensor, masked: MaskedPatches, temperature: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """From the teacher's (global views * batch, patches, dim), with what `commit` needs."""
        bottleneck = head.bottleneck(patches.unsqueeze(0)).squeeze(0)
        # The centre covers all patches. Prototypes are linear, so their mean's logits suffice.
        mean = head.prototypes(bottleneck.mean((0, 1)).unsqueeze(0))
        logits = head.prototypes(masked.select(bottleneck).unsqueeze(0))
        return self.patch_centre.probabilities(logits, temperature), {"patch_mean": mean}

    def patch_loss(self, output: Tensor, masked: MaskedPatches, target: Tensor) -> Tensor:
        log_p = (output / self.config.student_temperature).log_softmax(-1)
        return -((log_p * target).sum(-1) * masked.weight).sum()

    def commit(self, keep: Tensor, **observed: Tensor) -> None:
        super().commit(keep, **observed)
        self.patch_centre.move(keep, observed.get("patch_mean"))
