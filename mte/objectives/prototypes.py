"""The head of DINO and iBOT: an MLP, a unit-length bottleneck, weight-normalised prototypes."""

from collections.abc import Sequence
from itertools import pairwise, repeat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.core.roles import Stacked
from mte.objectives.stacked import StackedLinear

_CACHED_WEIGHTS = 2**20


class Prototypes(Stacked):
    """(tokens, ..., bottleneck) → the tokens' mean logits, (..., count).

    With one copy, all tokens share it.
    """

    part = "prototypes"

    def __init__(self, copies: int, bottleneck: int, count: int, learn_gain: bool) -> None:
        super().__init__()
        self.copies = copies
        bound = bottleneck**-0.5
        self.weight = nn.Parameter(torch.empty(copies, bottleneck, count).uniform_(-bound, bound))
        # A matrix per copy, as in the authors' code, where it therefore takes weight decay.
        self.gain = nn.Parameter(torch.ones(copies, 1, count)) if learn_gain else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.mean(0, keepdim=True) if self.copies == 1 else x / self.copies
        # Joining the copies makes their mean one product, so their own logits never exist.
        joined = x.movedim(0, -2).flatten(-2)  # (..., copies * bottleneck)
        width, count = joined.shape[-1], self.weight.shape[-1]
        if not x.is_cpu or joined.numel() >= width**2 or width * count <= _CACHED_WEIGHTS:
            return _logits(joined, self.weight, self.gain)
        # Where weights outnumber logits, a CPU is quicker with only a cacheful at a time.
        columns = max(1, _CACHED_WEIGHTS // width)
        gains = repeat(None) if self.gain is None else self.gain.split(columns, -1)
        return torch.cat(
            list(map(_logits, repeat(joined), self.weight.split(columns, -1), gains)), -1
        )


def _logits(x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
    scale = weight.square().sum(1, keepdim=True).rsqrt()
    return x @ (weight * (scale if gain is None else scale * gain)).flatten(0, 1)


class PrototypeHead(nn.Module):
    """(copies, ..., widths[0]) → mean logits, (..., prototypes)."""

    def __init__(self, copies: int, widths: Sequence[int], prototypes: Prototypes) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            linear = StackedLinear(copies, inputs, outputs)
            linear.start_small()
            layers += [linear, nn.GELU()]
        self.mlp = nn.Sequential(*layers[:-1])
        self.prototypes = prototypes

    def bottleneck(self, x: Tensor) -> Tensor:
        return F.normalize(self.mlp(x).contiguous(), dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        return self.prototypes(self.bottleneck(x))
