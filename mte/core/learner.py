"""What the training loop trains. The loop knows this interface and nothing behind it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from mte.core.batch import Batch

Part = Literal["patch_embedding", "backbone", "auxiliary", "heads", "prototypes"]
Kind = Literal["weight", "vector", "embedding"]


@dataclass(frozen=True)
class Role:
    """What the optimiser needs to know about one student parameter."""

    part: Part  # `patch_embedding` lies within the backbone, and `prototypes` within the heads
    kind: Kind  # `vector`: a bias or a norm's gain; `embedding`: a token or a position table
    layer: int  # as `Backbone.layer_of`; all that follows the blocks has the highest value
    copies: int = 1  # separate tensors stacked on the first axis, each with a norm of its own


class Learner(ABC):
    """A student, its teacher if it has one, and the objective's running state.

    A step is, for each accumulation pass, `loss = student(batch, targets(batch, progress))` and
    its backward pass; then the optimiser, the teacher's average and one `commit`. The caller
    chooses the autocast context and the device; losses are computed in float32 regardless.
    """

    student: nn.Module
    teacher: nn.Module | None  # its parameters are a subset of the student's, by name
    state: nn.Module  # buffers only (centres, queues), the same on every process

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """The role of each of the student's parameters, by name."""

    @abstractmethod
    def sharding_units(self) -> list[nn.Module]:
        """Student submodules whose parameters are read only within their own `__call__`.

        Any other parameter may be read anywhere within the student's `forward`.
        """

    @abstractmethod
    def targets(self, batch: Batch, progress: float) -> Any:
        """Run the teacher, without gradient. `progress` is step / total steps."""

    @abstractmethod
    def commit(self, keep: Tensor) -> None:
        """End a step on all processes. `state` moves only if the boolean scalar `keep` is true."""

    @abstractmethod
    def health(self, progress: float) -> dict[str, float]:
        """Figures of the latest step, for the log. All processes call it; it may synchronise."""
