"""MPVG (arXiv 2502.02919): PVG with the table added after the final norm too, and its controls."""

from typing import Literal

import torch
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.position import Host
from mte.position.layerwise import LayerwiseOptions
from mte.position.pvg import Pvg


class Mpvg(Pvg):
    class Options(LayerwiseOptions):
        # After pooling the paper's term is a fixed offset; the others are controls in its place.
        last: Literal["position", "bias", "random", "flipped"] = "position"

    def __init__(self, options: Options, host: Host) -> None:
        super().__init__(options, host)
        dim, (rows, columns) = host.stages[-1].dim, host.stages[-1].grid
        self.offset: Tensor
        if options.last == "bias":
            self.offset = nn.Parameter(torch.zeros(dim))
        elif options.last == "random":
            # As large as the mean of a normalised random table, which it stands in for.
            self.offset = nn.Buffer(torch.randn(dim) / (rows * columns) ** 0.5)
        else:
            self.last_norm = nn.LayerNorm(dim, host.norm_eps)

    def last_term(self, table: Tensor, grid: Size) -> Tensor:
        if self.options.last in ("bias", "random"):
            return self.offset.expand(1, grid[0] * grid[1], -1)
        term = self.last_norm(table)
        return -term if self.options.last == "flipped" else term

    def layer_of(self, parameter_name: str) -> int:
        if parameter_name.startswith(("last_norm.", "offset")):
            return self.host.stages[-1].blocks.stop + 1
        return super().layer_of(parameter_name)
