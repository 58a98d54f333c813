"""CoPE (Golovneva et al., 2024): a key's position is the number of gated keys from it onwards."""

from functools import partial

from torch import Tensor

from mte.core.backbone import Size
from mte.core.config import Config
from mte.core.position import Host, PositionPlan
from mte.position.counting import CountingScheme, gates, read_table, suffix_sums


class CopeConfig(Config):
    axial: bool = False  # count along the query's row and column, not in raster order


class Cope(CountingScheme):
    config_type = CopeConfig

    def __init__(self, config: CopeConfig, host: Host) -> None:
        super().__init__(config, host)
        rows, columns = host.stages[0].grid
        if config.axial:
            self.add_tables(host, axes=2, rows=max(rows, columns) + 1)
        else:
            self.add_tables(host, axes=1, rows=rows * columns + 1)

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        bias = partial(_axial_bias, grid) if self.config.axial else _flat_bias
        return PositionPlan(
            logit_bias={block: partial(bias, tables) for block, tables in enumerate(self.blocks)}
        )


def _flat_bias(tables: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return _along(tables[0], q, k)


def _axial_bias(grid: Size, tables: Tensor, q: Tensor, k: Tensor) -> Tensor:
    q, k = q.unflatten(2, grid), k.unflatten(2, grid)
    by_column = _along(tables[0], q, k).flatten(2, 3)  # (batch, heads, patches, columns)
    by_row = _along(tables[1], q.transpose(2, 3), k.transpose(2, 3)).transpose(2, 3).flatten(2, 3)
    return (by_row.unsqueeze(-1) + by_column.unsqueeze(-2)).flatten(-2)


def _along(table: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return read_table(q, table, suffix_sums(gates(q, k)))
