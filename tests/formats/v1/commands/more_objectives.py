import numpy as np
import torch
import torch.nn.functional as F
from my_objective import Regression


class Hidden(Regression):
    """Also regresses the teacher's projection of every third patch."""

    masks_patches = True

    def choose_mask(self, batch, grid):
        hidden = np.arange(grid[0] * grid[1]) % 3 == 0
        return np.tile(hidden, (len(batch.global_views), len(batch.places), 1))

    def patch_target(self, head, patches, masked, progress):
        return head(masked.select(patches)[None, None])[0]

    def patch_loss(self, output, masked, target):
        return (F.mse_loss(output, target, reduction="none").sum(-1) * masked.weight).sum()


class Scaled(Regression):
    """Holds a parameter, which this release did not train."""

    def __init__(self, config, setting):
        super().__init__(config, setting)
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def image_loss(self, output, target):
        return super().image_loss(self.scale * output, target)
