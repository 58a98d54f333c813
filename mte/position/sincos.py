"""A fixed 2-D sin-cos table added to the input, as in MoCo v3."""

import torch.nn.functional as F
from torch import Tensor

from mte.core.backbone import Size
from mte.core.position import Host, PositionPlan
from mte.position.table import TableConfig, TableScheme, sincos_table


class SinCos(TableScheme):
    def __init__(self, config: TableConfig, host: Host) -> None:
        first = host.stages[0]
        super().__init__(config, host, [F.pad(sincos_table(first), (0, 0, first.prefix, 0))])

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        return PositionPlan(input=self.table_at(grid, 0) if stage == 0 else None)
