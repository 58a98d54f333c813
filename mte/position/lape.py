"""LaPE (Yu et al., 2023): no position at the input; each attention reads its own norm of it."""

from torch import Tensor

from mte.core.backbone import Size
from mte.core.position import Host, PositionPlan
from mte.position.layerwise import LayerwiseConfig, LayerwiseScheme


class Lape(LayerwiseScheme):
    def __init__(self, config: LayerwiseConfig, host: Host) -> None:
        super().__init__(config, host, first_block=0)

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        return PositionPlan(attention_input=self.chain(self.table_at(grid, stage), stage))
