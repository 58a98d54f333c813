"""The position seam: a scheme plans what to add where, and the backbone carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from mte.core.backbone import Pool, Size
from mte.core.config import Config

Variance = Literal["off", "constant", "measured"]  # the correction of a resized table
# Queries and keys of the patches, (batch, heads, patches, head_dim) each, to a term for their
# scaled logits that broadcasts to (batch, heads, patches, patches).
LogitBias = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks that share a width and a grid."""

    dim: int
    heads: int
    blocks: range  # numbered through the whole backbone, from 0
    grid: Size  # at the size the backbone was built for
    prefix: int = 0  # tokens before the patches: the class token and registers


@dataclass(frozen=True)
class Host:
    """What a scheme may know about its backbone."""

    stages: tuple[Stage, ...]
    pool: Pool
    norm_eps: float
    windowed: bool = False  # attention stays within windows, and takes no angles or logit bias


@dataclass(frozen=True)
class PositionPlan:
    """What one scheme adds in one stage of one forward pass. Mappings are keyed by block number.

    A term is (1 or batch, patches, dim), or has `Stage.prefix` more rows in front. Other tokens
    are left alone. The plans of several schemes are summed, so their order does not matter.
    """

    input: Tensor | None = None  # a term for the stage's input
    block_input: Mapping[int, Tensor] = field(default_factory=dict)  # terms
    attention_input: Mapping[int, Tensor] = field(default_factory=dict)  # terms, after the norm
    # (patches, head_dim / 2): turns channels i and i + head_dim / 2 of q and k in every block.
    angles: Tensor | None = None
    logit_bias: Mapping[int, LogitBias] = field(default_factory=dict)
    # From the patches that a block puts out, to a term for them.
    block_output: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    output: Tensor | None = None  # a term after the final norm; read from the last stage only


class PositionScheme(nn.Module, ABC):
    """A way to tell a backbone where its patches are. Only `plan` is required.

    Keep nothing from a forward pass on the module: crops of several sizes share it, and
    activation checkpointing calls a plan's functions again later.
    """

    config_type: ClassVar[type[Config]] = Config  # the recipe's `position.NAME` section
    pool: ClassVar[Pool | None] = None  # the pooling that the scheme requires, if any

    def __init__(self, config: Any, host: Host) -> None:
        super().__init__()
        self.config = config
        self.host = host

    @abstractmethod
    def plan(self, patches: Tensor, grid: Size, stage: int) -> PositionPlan:
        """`patches` is the stage's input before any position, (batch, rows * columns, dim)."""

    def resize(self, grids: Sequence[Size], variance: Variance) -> None:
        """Resize stored tables for good, to these grids of the stages."""

    def layer_of(self, parameter_name: str) -> int:
        """As `Backbone.layer_of`. A parameter under `blocks.N` belongs to block N."""
        holder, _, rest = parameter_name.partition(".")
        return int(rest.partition(".")[0]) + 1 if holder == "blocks" else 0
