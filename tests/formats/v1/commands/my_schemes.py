import torch

import mte


class NearbyConfig(mte.Config):
    slope: float = 1.0


class Nearby(mte.PositionScheme):
    """Lowers each logit by the distance between the two patches."""

    config_type = NearbyConfig

    def plan(self, patches, grid, stage):
        axes = (torch.arange(side, device=patches.device) for side in grid)
        cells = torch.cartesian_prod(*axes).float()
        bias = -self.config.slope * (cells[:, None] - cells).norm(dim=-1)
        blocks = self.host.stages[stage].blocks
        return mte.PositionPlan(logit_bias=dict.fromkeys(blocks, lambda q, k: bias))
