"""A learned table added to the input, laid out as timm's `pos_embed`."""

from torch import Tensor

from mte.core.backbone import Size
from mte.core.position import Host, PositionPlan
from mte.position.table import TableConfig, TableScheme, learned_table


class Learned(TableScheme):
    def __init__(self, config: TableConfig, host: Host) -> None:
        super().__init__(config, host, [learned_table(host.stages[0])])

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        return PositionPlan(input=self.table_at(grid, 0) if stage == 0 else None)
