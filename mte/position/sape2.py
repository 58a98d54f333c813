"""SaPE2 (arXiv 2505.09466): logits biased by distances between gated row and column profiles."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.config import Config
from mte.core.position import Host, PositionPlan
from mte.position.counting import CountingScheme, gates, interval_sums, read_table, suffix_sums
from mte.position.precision import without_autocast


class Sape2Config(Config):
    mode: Literal["k", "q"] = "k"  # which of a patch's vectors reads the table
    sum: Literal["suffix", "interval"] = "suffix"
    gate_gradient: bool = True  # whether q and k learn through the gates


class Sape2(CountingScheme):
    config_type = Sape2Config

    def __init__(self, config: Sape2Config, host: Host) -> None:
        super().__init__(config, host)
        self.add_tables(host, axes=2, rows=max(host.stages[0].grid) + 1)
        for tables in self.blocks:
            nn.init.trunc_normal_(tables, std=0.02)

    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        bias = partial(_bias, self.config, grid)
        return PositionPlan(
            logit_bias={block: partial(bias, tables) for block, tables in enumerate(self.blocks)}
        )


def _bias(config: Sape2Config, grid: Size, tables: Tensor, q: Tensor, k: Tensor) -> Tensor:
    q, k = q.unflatten(2, grid), k.unflatten(2, grid)
    across = _profiles(config, tables[0], q, k)
    down = _profiles(config, tables[1], q.transpose(2, 3), k.transpose(2, 3)).transpose(2, 3)
    return _Distances.apply(across.flatten(2, 3)) + _Distances.apply(down.flatten(2, 3))


def _profiles(config: Sape2Config, table: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """(..., length, length) from the (..., length, head_dim) queries and keys of lines."""
    opened = gates(q, k) if config.gate_gradient else gates(q.detach(), k.detach())
    positions = suffix_sums(opened) if config.sum == "suffix" else interval_sums(opened)
    return read_table(k if config.mode == "k" else q, table, positions)


def _distances(points: Tensor) -> Tensor:
    """(..., n, n) between (..., n, width) points, by one matrix product."""
    # Shrunk by more than the product's rounding error, so that no noise is left at zero.
    squares = points.square().sum(-1, keepdim=True) * (1 - 8 * torch.finfo(points.dtype).eps)
    ones = torch.ones_like(squares)
    left = torch.cat([points, squares, ones], -1)
    right = torch.cat([-2 * points, ones, squares], -1)
    with without_autocast(points):
        return (left @ right.mT).relu_().sqrt_()


class _Distances(torch.autograd.Function):
    """`_distances`, keeping no n × n tensor, and with gradient 0 between coincident points."""

    @staticmethod
    def forward(ctx: Any, points: Tensor) -> Tensor:
        points = points - points.mean(-2, keepdim=True)  # smaller norms cancel less
        ctx.save_for_backward(points)
        return _distances(points)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (points,) = ctx.saved_tensors
        pull = (gradient / _distances(points)).nan_to_num_(0, 0, 0)
        # The column of ones gives the sums of the pulls in the same products.
        padded = torch.cat([points, torch.ones_like(points[..., :1])], -1)
        with without_autocast(points):
            pulled = pull @ padded + pull.mT @ padded
        return points * pulled[..., -1:] - pulled[..., :-1]
