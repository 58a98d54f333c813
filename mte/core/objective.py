"""The objective seam: what a pass computes, and state that moves once per step."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mte.core.backbone import Size
from mte.core.batch import Batch, upload
from mte.core.config import Config
from mte.core.errors import UserError
from mte.core.learner import Observed
from mte.core.network import Network
from mte.core.readout import GLOBAL


@dataclass(frozen=True)
class Setting:
    """What an objective may know about the run."""

    dim: int  # of the backbone's tokens
    classes: int | None
    seed: int
    teacher_dim: int | None = None  # of a frozen teacher's tokens
    batch_size: int | None = None  # of one step, over all processes
    images: int | None = None  # in the training data
    image_size: Size = (224, 224)  # of the global views
    grid: Size = (14, 14)  # of their patches
    channels: int = 3


@dataclass(frozen=True)
class MaskedPatches:
    """The patches hidden from the student. Indices come from the host, so no device waits."""

    where: Tensor  # (global views * batch, patches) bool
    index: Tensor  # (masked,) into `where.flatten()`
    weight: Tensor  # (masked,) 1 / (its image's masked patches * global views * batch), or 0

    @classmethod
    def of(cls, mask: NDArray[np.bool_], device: torch.device) -> Self:
        """From (global views, batch, patches) on the host."""
        return cls(**{name: upload(array, device) for name, array in cls.arrays(mask).items()})

    @staticmethod
    def arrays(mask: NDArray[np.bool_], count: int = 0) -> dict[str, NDArray[Any]]:
        """The fields on the host, padded to `count` masked patches with ones of no weight."""
        where = mask.reshape(-1, mask.shape[-1])
        index = np.flatnonzero(where)
        weight = 1 / (where.sum(1)[index // where.shape[1]] * len(where))
        padding = 0, max(0, count - len(index))
        return {"where": where, "index": np.pad(index, padding), "weight": np.pad(weight, padding)}

    def select(self, patches: Tensor) -> Tensor:
        """(global views, batch, patches, dim), or the same with one axis less → (masked, dim)."""
        return patches.flatten(0, -2).index_select(0, self.index)


@dataclass(frozen=True)
class Pass:
    """One process's images of one forward pass, and the networks that they go through."""

    batch: Batch
    progress: float  # step / total steps
    student: Network
    teacher: Network | None
    # For each output that gives a target, an instance of the objective with a state of its own.
    _objectives: Mapping[str, Any]
    _observed: Observed

    def observe(self, **values: Tensor) -> None:
        """Hand small tensors to the `commit` that ends this step."""
        own = self._observed[self.student.readout.target_of[GLOBAL]]
        own.update({name: value.detach() for name, value in values.items()})

    def targets(self, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """`Objective.target` of those of a network's `project`ed outputs that give a target."""
        targets = {}
        for name, objective in self._objectives.items():
            output = outputs[name].detach()
            with torch.no_grad():
                targets[name] = objective.target(output, self.batch, self.progress)
                self._observed[name].update(objective.observe(output, targets[name]))
        if isinstance(target := targets[self.student.readout.target_of[GLOBAL]], Tensor):
            self.student.for_health["target"] = target
        return targets

    def image_losses(
        self, outputs: Mapping[str, Tensor], targets: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """`Objective.image_loss` of each of the student's outputs, against its own target."""
        return self.student.readout.losses(
            lambda name, source: self._objectives[source].image_loss(outputs[name], targets[source])
        )


class BaseObjective(nn.Module, ABC):
    """Any training signal. Its parameters train, and they and its buffers are saved with the run.

    Subclass `Objective` instead wherever there is a loss on whole images, which MTE needs.
    """

    config_type: ClassVar[type[Config]] = Config  # its keys are the recipe's `objective.*`
    has_teacher: ClassVar[bool] = True  # the student's moving average, unless it is frozen
    teacher_is_frozen: ClassVar[bool] = False  # it is the MODEL that `teacher.weights` names
    evaluates: ClassVar[Literal["student", "teacher"]] = "student"
    needs_labels: ClassVar[bool] = False
    takes_unlabelled: ClassVar[bool] = False  # beside labelled images, with the label -1
    # These three may also be set in `__init__`, from the options.
    masks_patches: bool = False  # the student gets a mask token
    drops_patches: bool = False  # it gives `encode` the patches that are `visible`
    couples_images: bool = False  # by negatives or statistics, which accumulation would change

    def __init__(self, config: Any, setting: Setting) -> None:
        super().__init__()
        self.config = config
        self.setting = setting

    @abstractmethod
    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        """Named scalars, each a mean over this pass's images. Their sum is minimised.

        Only the networks compute in mixed precision; all else here is float32.
        """

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        """Numbers and arrays from the host, which the pass gets as the tensors `batch.inputs`.

        A pass compiles whole only if all that follows from the step or the places comes this way.
        """
        return {}

    def extra_heads(self) -> dict[str, nn.Module]:
        """New heads for the student, by name, to be run with `apply_head`."""
        return {}

    def teacher_heads(self) -> Iterable[str]:
        """The heads that the moving average holds, besides those that give an image's target."""
        return ()

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        """Raise `UserError` for numbers of views that this objective cannot use."""

    def commit(self, keep: Tensor, **observed: Tensor) -> None:
        """End an optimiser step. Move buffers only where the boolean scalar `keep` is true.

        It gets what this process's passes observed, if anything: each (passes, ...).
        """

    def health(self) -> dict[str, float]:
        """Figures of the latest step, for the log. All processes call it."""
        return {}

    def symptoms(self, health: Mapping[str, float]) -> dict[str, str]:
        """Each kind of collapse that `health` shows, with the settings that would mend it."""
        return {}


class Objective(BaseObjective):
    """The common case: a head's output for each view is compared with a target.

    Views are ordered with the global ones first. Targets come from the teacher's global views
    or, without a teacher, from the student's own detached output.
    """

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

    def observe(self, output: Tensor, target: Any) -> dict[str, Tensor]:
        """What `commit` needs of an output and the target that was made of it."""
        return {}

    def target_health(self, target: Tensor) -> dict[str, float]:
        """Figures of a step's last target, for the log. All processes call it."""
        return {}

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        batch, student, teacher = this.batch, this.student, this.teacher
        targets = None
        if teacher is not None:
            features = teacher.encode(batch.global_views)
            headless = dict.fromkeys(student.readout.target_of, features.global_token)
            targets = this.targets(
                headless if self.teacher_is_frozen else teacher.project(features)
            )
        outputs = student.project(student.encode(batch.global_views, batch.local_views))
        return this.image_losses(outputs, targets or this.targets(outputs))

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        if cls.has_teacher and not cls.teacher_is_frozen and global_count != 2:
            raise UserError(
                f"The objective compares two global views, and views.global_count is "
                f"{global_count}. Set it to 2."
            )
