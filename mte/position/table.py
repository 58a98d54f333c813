"""The base of the schemes that hold a table of one vector per patch."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.position import Host, PositionScheme, Stage, Variance
from mte.position.resizing import resize_table


class TableConfig(Config):
    antialias: bool = True  # as timm resizes; DINO does not


class TableScheme(PositionScheme):
    """Holds `table`, and `table1`, `table2` … for later stages: (1, prefix + patches, dim)."""

    config_type: ClassVar[type[Config]] = TableConfig

    def __init__(self, config: TableConfig, host: Host, tables: Sequence[Tensor]) -> None:
        """Of `tables`, parameters are trained and plain tensors stay fixed."""
        super().__init__(config, host)
        self.names = [f"table{stage or ''}" for stage in range(len(tables))]
        self.grids = [stage.grid for stage in host.stages]
        for name, table in zip(self.names, tables, strict=True):
            setattr(self, name, table if isinstance(table, nn.Parameter) else nn.Buffer(table))

    def table_at(self, grid: Size, stage: int) -> Tensor:
        table = getattr(self, self.names[stage])
        return resize_table(table, self.grids[stage], grid, self.config.antialias)

    @torch.no_grad()
    def resize(self, grids: Sequence[Size], variance: Variance) -> None:
        for name, old, new in zip(self.names, self.grids, grids, strict=False):
            table = getattr(self, name)
            resized = resize_table(table, old, new, self.config.antialias, variance)
            if isinstance(table, nn.Parameter):
                resized = nn.Parameter(resized, table.requires_grad)
            setattr(self, name, resized)
        self.grids = list(grids)

    def layer_of(self, parameter_name: str) -> int:
        if parameter_name in self.names[1:]:
            return self.host.stages[self.names.index(parameter_name)].blocks.start + 1
        return super().layer_of(parameter_name)

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters(recurse=False)}


def learned_table(stage: Stage) -> nn.Parameter:
    rows = stage.prefix + stage.grid[0] * stage.grid[1]
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, rows, stage.dim), std=0.02))


def sincos_table(stage: Stage) -> Tensor:
    """Patch rows only, in MoCo v3's layout: sin and cos of the row, then of the column."""
    if stage.dim % 4:
        raise UserError(
            f"A sin-cos table needs a width that is a multiple of 4, not {stage.dim}. "
            "Change the backbone's width, or use a learned table."
        )
    return build_sincos2d_pos_embed(list(stage.grid), stage.dim, interleave_sin_cos=True)[None]
