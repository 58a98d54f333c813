"""Joins a backbone, an objective and MTE into the one thing that the loop trains."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mte.core.backbone import Backbone, Size
from mte.core.batch import Batch
from mte.core.collectives import mean_over_processes
from mte.core.errors import UserError
from mte.core.learner import Learner, Role
from mte.core.objective import MaskedPatches, Objective, Setting
from mte.core.randomness import seeded
from mte.core.readout import GLOBAL, Readout
from mte.core.roles import parameter_roles
from mte.multitoken.config import MultiTokenConfig
from mte.multitoken.readout import MultiToken
from mte.objectives import find_objective
from mte.workflows.health import CollapseWatch, feature_health, feature_symptoms
from mte.workflows.networks import Network, Student, Targets, at_least_float32


def build_learner(
    backbone: Backbone,
    objective: Mapping[str, Any],
    mte: MultiTokenConfig,
    *,
    image_size: Size,
    classes: int | None,
    seed: int,
) -> "ObjectiveLearner":
    """`objective` is the recipe's section: a name and options. The student takes `backbone`."""
    objective_type, config = find_objective(objective)
    check_pairing(objective_type, backbone)
    grid = backbone.grid(image_size)
    readout = MultiToken(mte, backbone, grid, seed) if mte.enabled else Readout()
    objectives = {}
    # Each output that gives a target has a centre or queue of its own.
    for source in dict.fromkeys(readout.target_of.values()):
        with seeded(seed, "objective"):
            objectives[source] = objective_type(config, Setting(backbone.dim, classes, seed))
    return ObjectiveLearner(Student(backbone, readout, objectives, seed))


def check_pairing(objective_type: type[Objective], backbone: Backbone) -> None:
    if objective_type.masks_patches and backbone.mask_dim is None:
        raise UserError(
            "This objective hides patches, and this backbone cannot mask them. "
            "Use a ViT or a Swin, or an objective without masks, such as dino."
        )


class ObjectiveLearner(Learner):
    student: Student
    teacher: Network | None

    def __init__(self, student: Student) -> None:
        self.student = student.train()
        self.state = nn.ModuleDict(student.objectives)
        self.objective = student.objectives[student.readout.target_of[GLOBAL]]
        self.teacher = student.new_teacher() if self.objective.has_teacher else None
        self._watch = CollapseWatch()
        self._step = 0

    def evaluated_backbone(self) -> Backbone:
        if self.teacher is not None and self.objective.evaluates == "teacher":
            return self.teacher.backbone
        return self.student.backbone

    def couples_images(self) -> bool:
        """Whether an image's gradient depends on the others in its pass."""
        has_batch_norm = any(isinstance(m, _BatchNorm) for m in self.student.modules())
        return has_batch_norm or self.objective.couples_images

    def roles(self) -> dict[str, Role]:
        student, backbone = self.student, self.student.backbone
        top = len(backbone.repeated_blocks()) + 1
        roles = parameter_roles(student, "heads", lambda _: top)
        if student.mask_token is not None:
            roles["mask_token"] = Role("auxiliary", "embedding", top)
        for name, role in parameter_roles(student.readout, "auxiliary", lambda _: top).items():
            roles[f"readout.{name}"] = role
        reads_pixels = set((backbone.patch_embedding() or nn.Identity()).parameters())
        for name, role in parameter_roles(backbone, "backbone", backbone.layer_of).items():
            is_embedding = backbone.get_parameter(name) in reads_pixels
            roles[f"backbone.{name}"] = (
                replace(role, part="patch_embedding") if is_embedding else role
            )
        return roles

    def sharding_units(self) -> list[nn.Module]:
        student = self.student
        blocks = student.backbone.repeated_blocks()
        return [*blocks, *student.heads.values(), *student.predictors.values()]

    @torch.no_grad()
    def targets(self, batch: Batch, progress: float) -> Targets:
        self._step = batch.step
        targets, teacher, objective = Targets(progress), self.teacher, self.objective
        if teacher is None:
            return targets
        device = batch.global_views.device
        features, tokens = teacher.read(batch.global_views, need_patches=objective.masks_patches)
        for name, source in self.student.objectives.items():
            output = at_least_float32(teacher.heads[name](features[name]))
            with torch.autocast(device.type, enabled=False):
                targets.images[name] = source.target(output, batch, progress)
        if objective.masks_patches:
            assert tokens.patches is not None
            targets.masked = index_mask(objective.choose_mask(batch, tokens.grid), device)
            targets.patches = objective.patch_target(
                teacher.heads[GLOBAL], tokens.patches, targets.masked, progress
            )
        return targets

    @torch.no_grad()
    def commit(self, keep: Tensor) -> None:
        for objective in self.student.objectives.values():
            objective.commit(keep)

    def health(self, progress: float) -> dict[str, float]:
        figures = feature_health(self.student.latest_features) | self.objective.health()
        symptoms = feature_symptoms(figures) | self.objective.symptoms(figures)
        self._watch.observe(symptoms, self._step + 1, progress)
        if len(losses := self.student.latest_losses) > 1:
            terms = mean_over_processes(torch.stack(list(losses.values()))).tolist()
            figures |= {f"loss_{name}": term for name, term in zip(losses, terms, strict=True)}
        return figures


def index_mask(mask: NDArray[np.bool_], device: torch.device) -> MaskedPatches:
    """From (global views, batch, patches) on the host."""
    where = np.ascontiguousarray(mask.reshape(-1, mask.shape[-1]))
    index = np.flatnonzero(where)
    weight = 1 / (where.sum(1)[index // where.shape[1]] * len(where))
    tensors = [torch.from_numpy(array) for array in (where, index, weight.astype(np.float32))]
    if device.type == "cuda":
        tensors = [tensor.pin_memory() for tensor in tensors]
    return MaskedPatches(*(tensor.to(device, non_blocking=True) for tensor in tensors))
