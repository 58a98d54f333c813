"""The head of DINO and iBOT: an MLP, a unit-length bottleneck, weight-normalised prototypes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.core.roles import Stacked
from mte.objectives.stacked import StackedLinear


class _WeightNorm(torch.autograd.Function):
    """gain · weight / ‖weight‖ along axis 1, with far fewer temporaries than autograd makes."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gain: Tensor | None) -> Tensor:
        buffer = weight.square()
        inverse_norm = buffer.sum(1, keepdim=True).rsqrt()
        scale = inverse_norm if gain is None else inverse_norm * gain
        ctx.save_for_backward(weight, inverse_norm, scale)
        return torch.mul(weight, scale, out=buffer)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, inverse_norm, scale = ctx.saved_tensors
        buffer = gradient * weight
        along = buffer.sum(1, keepdim=True) * inverse_norm
        torch.addcmul(gradient, weight, along * inverse_norm, value=-1, out=buffer)
        return buffer.mul_(scale), along if ctx.needs_input_grad[1] else None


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
        return joined @ _WeightNorm.apply(self.weight, self.gain).flatten(0, 1)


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
