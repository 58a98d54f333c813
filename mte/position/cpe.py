"""Centralised position embedding (Shin et al., 2025): one network per stage feeds every block."""

from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.config import Config
from mte.core.position import Host, PositionPlan, PositionScheme, Stage
from mte.position.convolution import depthwise, on_grid


class Cpe(PositionScheme):
    def __init__(self, config: Config, host: Host) -> None:
        super().__init__(config, host)
        # Each network is filed under its stage's first block.
        self.blocks = nn.ModuleDict({str(s.blocks.start): _network(s) for s in host.stages})

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        blocks = self.host.stages[stage].blocks
        term = on_grid(self.blocks[str(blocks.start)], grid, patches)
        return PositionPlan(block_input=dict.fromkeys(blocks, term))


def _network(stage: Stage) -> nn.Module:
    """Local, along the row, along the column: every patch sees the whole grid."""
    rows, columns = stage.grid
    return nn.Sequential(
        depthwise(stage.dim, (3, 3)),
        nn.GELU(),
        depthwise(stage.dim, (1, 2 * columns - 1)),
        nn.GELU(),
        depthwise(stage.dim, (2 * rows - 1, 1)),
    )
