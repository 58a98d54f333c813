"""The head of DINO and iBOT: an MLP, a unit-length bottleneck, weight-normalised prototypes."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mte.core.roles import Stacked
from mte.objectives.stacked import StackedLinear

_CACHED_WEIGHTS = 2**20
_COMPILED_WEIGHTS = 20 * 2**20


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
        if torch.compiler.is_compiling() and 2 * x[0].numel() < x.shape[-1] ** 2:
            # For a few rows, each copy's logits are smaller than its weights, so they are scaled.
            own = (
                x.reshape(self.copies, -1, x.shape[-1])
                @ self.weight
                * _scale(self.weight, self.gain)
            )
            return own.sum(0).view(*x.shape[1:-1], self.weight.shape[-1])
        # Joining the copies makes their mean one product, so their own logits never exist.
        joined = x.movedim(0, -2).flatten(-2)  # (..., copies * bottleneck)
        width, count = joined.shape[-1], self.weight.shape[-1]
        columns, logits = count, _logits
        if torch.compiler.is_compiling():
            # A chunk is normalised in one kernel, and again for the backward pass, so that no
            # second tensor of the prototypes' size is ever held.
            columns = _COMPILED_WEIGHTS // width
            logits = partial(checkpoint, _logits, use_reentrant=False)
        elif x.is_cpu and joined.numel() < width**2:
            # Where weights outnumber logits, a CPU is quicker with only a cacheful at a time.
            columns = _CACHED_WEIGHTS // width
        if not 0 < columns < count:
            return _logits(joined, self.weight, self.gain)
        weights = self.weight.split(columns, -1)
        gains = [None] * len(weights) if self.gain is None else self.gain.split(columns, -1)
        chunks = zip(weights, gains, strict=True)
        return torch.cat([logits(joined, weight, gain) for weight, gain in chunks], -1)


def _scale(weight: Tensor, gain: Tensor | None) -> Tensor:
    scale = weight.square().sum(1, keepdim=True).rsqrt()
    return scale if gain is None else scale * gain


def _logits(x: Tensor, weight: Tensor, gain: Tensor | None) -> Tensor:
    return x @ (weight * _scale(weight, gain)).flatten(0, 1)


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
