"""LeJEPA (Balestriero and LeCun, 2025): views agree, and projections are standard normal."""

from typing import Any

import torch
from lightly.loss.lejepa_loss import lejepa_invariance_loss
from pydantic import PositiveInt
from torch import Tensor

from mte.core.batch import Batch
from mte.core.collectives import mean_over_processes, process_count
from mte.core.config import Share
from mte.core.errors import UserError
from mte.core.randomness import derive_seed
from mte.objectives.projection import ProjectionConfig, Siamese

KNOTS, LAST_KNOT = 17, 3.0  # the frequencies at which SIGReg compares the distributions
# The global views' projections, (views, batch, out), and the step's directions, (out, count).
Target = tuple[Tensor, Tensor]


class LejepaConfig(ProjectionConfig):
    hidden_dim: PositiveInt = 2048
    output_dim: PositiveInt = 64
    layers: PositiveInt = 3
    sigreg_weight: Share = 0.05
    directions: PositiveInt = 1024


class Lejepa(Siamese):
    config_type = LejepaConfig
    config: LejepaConfig

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        return {"directions": self.directions(batch.step)}

    def target(self, output: Tensor, batch: Batch, progress: float) -> Target:
        return output[: len(batch.global_views)], batch.inputs["directions"].to(output.dtype)

    def image_loss(self, output: Tensor, target: Target) -> Tensor:
        anchors, directions = target
        invariance = lejepa_invariance_loss(all_proj=output, global_proj=anchors)
        return invariance.lerp(sigreg(output @ directions), self.config.sigreg_weight)

    def directions(self, step: int) -> Tensor:
        """Unit columns, equal on all processes. lightly's would follow the global generator."""
        seed = derive_seed(self.setting.seed, "directions", step)
        shape = self.config.output_dim, self.config.directions
        drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return drawn / drawn.norm(dim=0)

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        if global_count + local_count < 2:
            raise UserError("lejepa compares an image's views. Set views.global_count=2.")


def sigreg(values: Tensor) -> Tensor:
    """The mean Epps-Pulley statistic of (views, batch, directions), over all processes' images."""
    t = torch.linspace(0, LAST_KNOT, KNOTS, dtype=values.dtype, device=values.device)
    normal = torch.exp(-t.square() / 2)  # the characteristic function, and also the window
    angles = values.unsqueeze(-1) * t
    real, imaginary = mean_over_processes(torch.stack([angles.cos().mean(1), angles.sin().mean(1)]))
    errors = ((real - normal).square() + imaginary.square()) * normal
    # The errors are even in t, so the integral over both signs is twice this one.
    return 2 * torch.trapezoid(errors, t).mean() * values.shape[1] * process_count()
