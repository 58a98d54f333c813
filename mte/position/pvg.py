"""PVG (arXiv 2502.02919): the table at the input and at later blocks, with mean pooling."""

from torch import Tensor

from mte.core.backbone import Size
from mte.core.position import Host, PositionPlan
from mte.position.layerwise import LayerwiseConfig, LayerwiseScheme


class Pvg(LayerwiseScheme):
    pool = "mean"

    def __init__(self, config: LayerwiseConfig, host: Host) -> None:
        super().__init__(config, host, first_block=0 if host.windowed else 1)

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        table = self.table_at(grid, stage)
        return PositionPlan(
            input=table,
            attention_input=self.chain(table, stage),
            output=self.last_term(table, grid) if stage == len(self.host.stages) - 1 else None,
        )

    def last_term(self, table: Tensor, grid: Size) -> Tensor | None:
        """What is added after the final norm."""
        return None
