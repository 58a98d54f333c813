"""MoCo v3 (Chen, Xie and He, 2021): pick each image's key out of the batch."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.collectives import gather, process_index
from mte.core.config import Config
from mte.core.objective import Objective
from mte.objectives.pairs import both_directions, other_views
from mte.objectives.stacked import MlpHead


class MocoV3Config(Config):
    hidden_dim: PositiveInt = 4096
    output_dim: PositiveInt = 256
    layers: PositiveInt = 3
    temperature: PositiveFloat = 0.2


class MocoV3(Objective):
    config_type = MocoV3Config
    config: MocoV3Config
    couples_images = True

    def head(self, copies: int) -> nn.Module:
        c = self.config
        widths = [self.setting.dim, *[c.hidden_dim] * (c.layers - 1), c.output_dim]
        return MlpHead(copies, widths, end="norm")

    def predictor(self) -> nn.Module:
        c = self.config
        return MlpHead(1, [c.output_dim, c.hidden_dim, c.output_dim], end="norm")

    def target(self, output: Tensor, batch: Batch, progress: float) -> Tensor:
        return gather(F.normalize(output, dim=-1), dim=1)  # (global views, all processes, out)

    def image_loss(self, output: Tensor, target: Tensor) -> Tensor:
        temperature, images = self.config.temperature, output.shape[1]
        own_key = process_index() * images + torch.arange(images, device=output.device)
        queries = F.normalize(output, dim=-1) / temperature
        losses = [
            F.cross_entropy(others.flatten(0, 1) @ target[view].T, own_key.repeat(len(others)))
            for view, others in other_views(queries, len(target))
        ]
        return 2 * temperature * both_directions(losses)
