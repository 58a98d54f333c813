"""MPVG (arXiv 2502.02919): PVG with the table added after the final norm too, and its controls."""

from typing import Literal

import torch
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.position import Host
from mte.position.layerwise import LayerwiseConfig
from mte.position.pvg import Pvg


class MpvgConfig(LayerwiseConfig):
    # After pooling the paper's term is a fixed offset; the others are controls in its place.
    last: Literal["position", "bias", "random", "flipped"] = "position"


class Mpvg(Pvg):
    config_type = MpvgConfig

    def __init__(self, config: MpvgConfig, host: Host) -> None:
        super().__init__(config, host)
        dim, (rows, columns) = host.stages[-1].dim, host.stages[-1].grid
        self.offset: Tensor
        if config.last == "bias":
            self.offset = nn.Parameter(torch.zeros(dim))
        elif config.last == "random":
            # As large as the mean of a normalised random table, which it stands in for.
            self.offset = nn.Buffer(torch.randn(dim) / (rows * columns) ** 0.5)
        else:
            self.last_norm = nn.LayerNorm(dim, host.norm_eps)

    def last_term(self, table: Tensor, grid: Size) -> Tensor:
        if self.config.last in ("bias", "random"):
            return self.offset.expand(1, grid[0] * grid[1], -1)
        term = self.last_norm(table)
        return -term if self.config.last == "flipped" else term

    def layer_of(self, parameter_name: str) -> int:
        if parameter_name.startswith(("last_norm.", "offset")):
            return self.host.stages[-1].blocks.stop + 1
        return super().layer_of(parameter_name)
