"""SimCLR (Chen et al., 2020): with no teacher, each view picks out its image's other view."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.collectives import gather_with_gradient, process_index
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.objective import Objective, Pass
from mte.objectives.stacked import MlpHead


class SimclrConfig(Config):
    hidden_dim: PositiveInt = 2048
    output_dim: PositiveInt = 128
    layers: PositiveInt = 2
    temperature: PositiveFloat = 0.1


class Simclr(Objective):
    config_type = SimclrConfig
    config: SimclrConfig
    has_teacher = False
    couples_images = True

    def head(self, copies: int) -> nn.Module:
        c = self.config
        widths = [self.setting.dim, *[c.hidden_dim] * (c.layers - 1), c.output_dim]
        return MlpHead(copies, widths, end="norm")

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        features = this.student.encode(this.batch.global_views, this.batch.local_views)
        outputs = this.student.project(features)
        return this.image_losses(outputs, outputs)  # not `this.targets`, which cuts the gradient

    def target(self, output: Tensor, batch: Batch, progress: float) -> Tensor:
        return output

    def image_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Both sides of a pair learn, unless the target is another output's."""
        views, images = output.shape[:2]
        keys = F.normalize(target if target is output else target.detach(), dim=-1)
        keys = gather_with_gradient(keys[:2], dim=1)  # (2, all processes' images, out)
        queries = F.normalize(output, dim=-1) / self.config.temperature
        logits = (queries @ keys.flatten(0, 1).T).unflatten(-1, keys.shape[:2])
        columns = torch.arange(keys.shape[1], device=output.device) - process_index() * images
        same_image = torch.arange(images, device=output.device)[:, None, None] == columns
        same_view = torch.eye(views, 2, dtype=torch.bool, device=output.device)[:, None, :, None]
        log_p = logits.masked_fill(same_image & same_view, -torch.inf).flatten(2).log_softmax(-1)
        positive = (same_image & ~same_view).flatten(2)  # (views, batch, keys)
        return -torch.where(positive, log_p, 0).sum() / (2 * (views - 1) * images)

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        if global_count != 2:
            raise UserError(f"views.global_count is {global_count}, and simclr pairs. Set it to 2.")
