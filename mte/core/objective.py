"""The objective seam: heads, targets, losses, and state that moves once per step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.batch import Batch
from mte.core.config import Config


@dataclass(frozen=True)
class Setting:
    """What an objective may know about the run."""

    dim: int  # of the backbone's tokens
    classes: int | None
    seed: int


@dataclass(frozen=True)
class MaskedPatches:
    """The patches hidden from the student. Indices come from the host, so no device waits."""

    where: Tensor  # (global views * batch, patches) bool
    index: Tensor  # (masked,) into `where.flatten()`
    weight: Tensor  # (masked,) 1 / (its image's masked patches * global views * batch)

    def select(self, patches: Tensor) -> Tensor:
        """(global views * batch, patches, dim) → (masked, dim)."""
        return patches.flatten(0, 1).index_select(0, self.index)


class Objective(nn.Module, ABC):
    """A training signal. It holds no parameters; its buffers are saved with the run.

    Views are ordered with the global ones first. Targets come from the teacher's global views
    or, without a teacher, from the student's own detached output.
    """

    config_type: ClassVar[type[Config]] = Config  # its keys are the recipe's `objective.*`
    has_teacher: ClassVar[bool] = True
    evaluates: ClassVar[Literal["student", "teacher"]] = "student"
    needs_labels: ClassVar[bool] = False
    masks_patches: ClassVar[bool] = False
    # In-batch negatives or statistics, with which accumulation changes the result.
    couples_images: ClassVar[bool] = False

    def __init__(self, config: Any, setting: Setting) -> None:
        super().__init__()
        self.config = config
        self.setting = setting

    @abstractmethod
    def head(self, copies: int) -> nn.Module:
        """A new head: (copies, views, batch, dim) → the mean over copies, (views, batch, out)."""

    def predictor(self) -> nn.Module | None:
        """A new head with one copy that follows the student's head, if there is one."""
        return None

    @abstractmethod
    def target(self, output: Tensor, batch: Batch, progress: float) -> Any:
        """What `image_loss` needs, from a float32 (views, batch, out) without gradient."""

    @abstractmethod
    def image_loss(self, output: Tensor, target: Any) -> Tensor:
        """The mean over this pass's images. Called once per student output, in float32."""

    def choose_mask(self, batch: Batch, grid: Size) -> NDArray[np.bool_]:
        """With `masks_patches`: (global views, batch, patches), true where hidden."""
        raise NotImplementedError

    def patch_target(
        self, head: Any, patches: Tensor, masked: MaskedPatches, progress: float
    ) -> Any:
        """With `masks_patches`: from the teacher's (global views * batch, patches, dim)."""
        raise NotImplementedError

    def patch_loss(self, output: Tensor, masked: MaskedPatches, target: Any) -> Tensor:
        """With `masks_patches`: from the student's head on the masked patches, (masked, out)."""
        raise NotImplementedError

    def commit(self, keep: Tensor) -> None:
        """End an optimiser step. Move buffers only where the boolean scalar `keep` is true."""

    def health(self) -> dict[str, float]:
        """Figures of the latest step, for the log. All processes call it."""
        return {}

    def symptoms(self, health: dict[str, float]) -> dict[str, str]:
        """Each kind of collapse that `health` shows, with the settings that would mend it."""
        return {}
