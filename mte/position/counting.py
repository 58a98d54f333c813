"""What CoPE and SaPE2 share: positions as sums of gates, and tables read between their rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mte.core.position import Host, PositionScheme
from mte.position.precision import widen


class CountingScheme(PositionScheme):
    """Holds per block one table for each axis, shared by the heads: (axes, rows, head_dim)."""

    def add_tables(self, host: Host, axes: int, rows: int) -> None:
        stage = host.stages[0]
        shape = axes, rows, stage.dim // stage.heads
        self.blocks = nn.ParameterList(torch.zeros(shape) for _ in stage.blocks)

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters()}


def gates(q: Tensor, k: Tensor) -> Tensor:
    """(..., queries, keys) from (..., queries, head_dim) and (..., keys, head_dim)."""
    return widen(q * q.shape[-1] ** -0.5 @ k.mT).sigmoid()


def suffix_sums(gates: Tensor) -> Tensor:
    """For each key, the gates from it to the last key."""
    return gates.flip(-1).cumsum(-1).flip(-1)


def interval_sums(gates: Tensor) -> Tensor:
    """For each key, the gates from the query's own place to it, both included."""
    return gates.triu().cumsum(-1) + suffix_sums(gates.tril()).tril(-1)


def read_table(u: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """u · table(position) / √head_dim, linear between rows and constant past the last.

    `u` is (..., queries, head_dim); `positions` and the result are (..., queries, keys).
    """
    last = table.shape[0] - 1
    at_rows = widen(u @ (table * u.shape[-1] ** -0.5).T)
    slopes = F.pad(at_rows[..., 1:] - at_rows[..., :-1], (0, 1))
    # Clamped from below as well, so that a NaN gives a NaN loss and not a wild index.
    below = positions.detach().long().clamp(0, last)
    return at_rows.gather(-1, below) + (positions - below) * slopes.gather(-1, below)
