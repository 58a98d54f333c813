"""BYOL (Grill et al., 2020): predict the teacher's projection of another view."""

from lightly.loss import NegativeCosineSimilarity
from pydantic import PositiveInt
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.config import Config
from mte.core.objective import Objective
from mte.objectives.pairs import both_directions, other_views
from mte.objectives.stacked import MlpHead


class ByolConfig(Config):
    hidden_dim: PositiveInt = 4096
    output_dim: PositiveInt = 256
    layers: PositiveInt = 2


class Byol(Objective):
    config_type = ByolConfig
    config: ByolConfig
    couples_images = True

    def head(self, copies: int) -> nn.Module:
        c = self.config
        return MlpHead(copies, [self.setting.dim, *[c.hidden_dim] * (c.layers - 1), c.output_dim])

    def predictor(self) -> nn.Module:
        c = self.config
        return MlpHead(1, [c.output_dim, c.hidden_dim, c.output_dim])

    def target(self, output: Tensor, batch: Batch, progress: float) -> Tensor:
        return output

    def image_loss(self, output: Tensor, target: Tensor) -> Tensor:
        negative_cosine = NegativeCosineSimilarity(dim=-1)
        return both_directions(
            [
                2 + 2 * negative_cosine(others, target[view])
                for view, others in other_views(output, len(target))
            ]
        )
