"""No position: a ViT with the linear stem then sees a bag of patches."""

from torch import Tensor

from mte.core.backbone import Size
from mte.core.position import PositionPlan, PositionScheme


class NoPosition(PositionScheme):
    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        return PositionPlan()
