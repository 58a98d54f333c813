"""DINOv2 (Oquab et al., 2023): iBOT with KoLeo, and optionally Sinkhorn and a head for patches."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.collectives import gather, gather_with_gradient, process_index, sum_over_processes
from mte.core.network import at_least_float32
from mte.core.objective import MaskedPatches, Pass, Setting
from mte.core.randomness import uniforms
from mte.objectives.ibot import Ibot, IbotConfig
from mte.objectives.prototypes import PrototypeHead


class Dinov2Config(IbotConfig):
    prototypes: int = Field(65536, ge=2)
    koleo_weight: NonNegativeFloat = 0.1
    balancing: Literal["centring", "sinkhorn"] = "centring"
    separate_patch_head: bool = False


class Dinov2(Ibot):
    config_type = Dinov2Config
    config: Dinov2Config

    def __init__(self, config: Dinov2Config, setting: Setting) -> None:
        super().__init__(config, setting)
        self.couples_images = config.koleo_weight > 0 or config.balancing == "sinkhorn"
        if config.separate_patch_head:
            self.patch_head = "patch"

    def extra_heads(self) -> dict[str, nn.Module]:
        return {"patch": self.head(1)} if self.config.separate_patch_head else {}

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        losses, features = self.masked_pass(this)
        if self.config.koleo_weight:
            losses["koleo"] = self.config.koleo_weight * koleo(features.global_token[:2])
        return losses

    def target(self, output: Tensor, batch: Batch, progress: float) -> Tensor:
        if self.config.balancing == "centring":
            return super().target(output, batch, progress)
        logits = output.flatten(0, 1) / batch.inputs["temperature"]
        return sinkhorn(logits).view_as(output)

    def observe(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        return super().observe(output, target) if self.config.balancing == "centring" else {}

    def masked_shares(self, batch: Batch, draws: NDArray[np.float64]) -> NDArray[np.float64]:
        """A fixed number of the step's views is masked, each from its own part of the range."""
        views, (low, high) = len(batch.global_views), self.config.mask_ratio
        everywhere = range(self.setting.batch_size or batch.places.stop)
        order = uniforms(self.setting.seed, "masked views", batch.step, everywhere, views)
        ranks = order.argsort(None).argsort().reshape(-1, views)[batch.places].ravel()
        count = int(order.size * self.config.mask_probability)
        return np.where(ranks < count, low + (high - low) * (ranks + draws[:, 0]) / (count or 1), 0)

    def most_masked(self, views: int, patches: int) -> float:
        """No pass masks more than its whole step, which has a fixed number of masked views."""
        low, high = sorted(self.config.mask_ratio)
        count = int(2 * (self.setting.batch_size or views) * self.config.mask_probability)
        in_step = (count * (low + high) + high - low) / 2 * patches + count / 2
        return min(in_step, super().most_masked(views, patches))

    def patch_target(
        self, head: PrototypeHead, patches: Tensor, masked: MaskedPatches, temperature: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits = at_least_float32(head(masked.select(patches).unsqueeze(0)))
        is_padding = (masked.weight == 0).unsqueeze(1)
        if self.config.balancing == "sinkhorn":
            return sinkhorn(logits / temperature, is_padding), {}
        sums = F.pad(logits, (0, 1), value=1).masked_fill(is_padding, 0).sum(0)  # last, the count
        return self.patch_centre.probabilities(logits, temperature), {"patch_sums": sums}

    def commit(self, keep: Tensor, **observed: Tensor) -> None:
        super().commit(keep, **observed)
        if "patch_sums" in observed:  # the patch centre is their mean over the whole step
            total = sum_over_processes(observed["patch_sums"].sum(0))
            mean = torch.where(total[-1] > 0, total[:-1] / total[-1], self.patch_centre.value)
            self.patch_centre.move(keep, mean[None])


def koleo(features: Tensor) -> Tensor:
    """−mean log distance to the nearest other image of all processes, summed over the views."""
    unit = F.normalize(features, dim=-1, eps=1e-8)  # (views, batch, dim)
    others = gather_with_gradient(unit, dim=1)
    cosines = unit.detach() @ others.detach().mT
    cosines.diagonal(process_index() * unit.shape[1], 1, 2).fill_(-torch.inf)
    nearest = others.take_along_dim(cosines.argmax(-1, keepdim=True), dim=1)
    return -(F.pairwise_distance(unit, nearest, eps=1e-8) + 1e-8).log().mean(1).sum()


def sinkhorn(logits: Tensor, is_padding: Tensor | None = None, iterations: int = 3) -> Tensor:
    """(rows, prototypes) probabilities, which use the prototypes evenly over all processes."""
    for _ in range(iterations):  # in logarithms, since the exponentials can overflow
        # Finite, so that rows of padding alone give no NaN.
        counted = logits if is_padding is None else logits.masked_fill(is_padding, -1e30)
        logits = logits - gather(counted.logsumexp(0, keepdim=True)).logsumexp(0)
        logits = logits.log_softmax(1)
    return logits.exp()
