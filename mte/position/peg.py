"""PEG (Chu et al., 2021): X ← X + DWConv3×3(X) after the first blocks of each stage."""

from functools import partial

from pydantic import PositiveInt
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.position import Host, PositionPlan, PositionScheme
from mte.position.convolution import depthwise, on_grid


class PegConfig(Config):
    blocks: PositiveInt = 1  # how many blocks of each stage are followed by one


class Peg(PositionScheme):
    config_type = PegConfig

    def __init__(self, config: PegConfig, host: Host) -> None:
        super().__init__(config, host)
        # After the last block, nothing done to the patches reaches a class token.
        most = max(len(stage.blocks) for stage in host.stages) - (host.pool == "cls")
        if config.blocks > most:
            remedy = f"Set position.peg.blocks={most}" if most else "Set backbone.pool=mean"
            raise UserError(
                f"'peg' is asked to follow {config.blocks} block(s), but here only {most} can be "
                f"followed by one that reaches the global token. {remedy}, or add blocks."
            )
        self.blocks = nn.ModuleDict(
            {
                str(block): depthwise(stage.dim, (3, 3))
                for stage in host.stages
                for block in stage.blocks[: config.blocks]
            }
        )

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        followed = self.host.stages[stage].blocks[: self.config.blocks]
        return PositionPlan(
            block_output={
                block: partial(on_grid, self.blocks[str(block)], grid) for block in followed
            }
        )
