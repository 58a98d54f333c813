"""The base of LaPE, PVG and MPVG: a table handed from block to block through LayerNorms."""

from typing import ClassVar, Literal

from torch import Tensor, nn

from mte.core.config import Config
from mte.core.position import Host
from mte.position.table import TableConfig, TableScheme, learned_table, sincos_table


class LayerwiseConfig(TableConfig):
    table: Literal["learned", "sincos"] = "learned"


class LayerwiseScheme(TableScheme):
    """One table and one chain per stage, over the blocks from `first_block` on."""

    config_type: ClassVar[type[Config]] = LayerwiseConfig

    def __init__(self, config: LayerwiseConfig, host: Host, first_block: int) -> None:
        # A sin-cos table has no prefix rows: zeros would blow up the LayerNorms' gradients.
        make = learned_table if config.table == "learned" else sincos_table
        super().__init__(config, host, [make(stage) for stage in host.stages])
        self.blocks = nn.ModuleDict(
            {
                str(block): nn.LayerNorm(stage.dim, host.norm_eps)
                for stage in host.stages
                for block in stage.blocks
                if block >= first_block
            }
        )

    def chain(self, term: Tensor, stage: int) -> dict[int, Tensor]:
        """Each block's term, which is its own norm of the term before."""
        terms = {}
        for block in self.host.stages[stage].blocks:
            if str(block) in self.blocks:
                terms[block] = term = self.blocks[str(block)](term)
        return terms
