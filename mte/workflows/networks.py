"""The teacher and the student: a backbone, a readout, and a head for each output."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mte.core.backbone import Backbone, PatchMask, Tokens
from mte.core.batch import Batch
from mte.core.objective import MaskedPatches, Objective
from mte.core.randomness import seeded
from mte.core.readout import GLOBAL, Readout


@dataclass
class Targets:
    """What the student is to match in one pass."""

    progress: float
    images: dict[str, Any] = field(default_factory=dict)  # by the output that gave each
    masked: MaskedPatches | None = None
    patches: Any = None


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Network(nn.Module):
    """What teacher and student have in common, under the same names."""

    def __init__(self, backbone: Backbone, readout: Readout, heads: dict[str, nn.Module]) -> None:
        super().__init__()
        self.backbone, self.readout, self.heads = backbone, readout, nn.ModuleDict(heads)

    def read(
        self, views: Tensor, mask: PatchMask | None = None, need_patches: bool = False
    ) -> tuple[dict[str, Tensor], Tokens]:
        """(views, batch, C, H, W) → each output's (count, views, batch, dim), and all tokens."""
        tokens = self.backbone.encode(
            views.flatten(0, 1),
            extra=self.readout.extra_tokens(),
            mask=mask,
            need_patches=need_patches or self.readout.needs_patches,
        )
        outputs = self.readout(tokens)
        return {name: x.unflatten(1, views.shape[:2]) for name, x in outputs.items()}, tokens


class Student(Network):
    """Its one `forward` covers every parameter, since ZeRO-3 gathers them only inside it."""

    def __init__(
        self, backbone: Backbone, readout: Readout, objectives: dict[str, Objective], seed: int
    ) -> None:
        objective = next(iter(objectives.values()))
        heads, predictors = {}, {}
        for name in readout.target_of:
            with seeded(seed, "head", name):
                heads[name] = readout.head(name, objective.head)
                if (predictor := objective.predictor()) is not None:
                    predictors[name] = predictor
        super().__init__(backbone, readout, heads)
        self.predictors = nn.ModuleDict(predictors)
        self.mask_token: nn.Parameter | None = None
        if objective.masks_patches and backbone.mask_dim is not None:
            self.mask_token = nn.Parameter(torch.zeros(backbone.mask_dim))
        # A plain dict: centres and queues must stay out of reach of DDP's and ZeRO's wrappers.
        self.objectives = objectives
        self.latest_features = torch.empty(0)  # (batch, dim), for the health figures
        self.latest_losses: dict[str, Tensor] = {}

    def new_teacher(self) -> Network:
        """A frozen copy without predictors, drop-path, or heads that give no target."""
        needed = set(self.objectives) | ({GLOBAL} if self.mask_token is not None else set())
        heads = {name: head for name, head in self.heads.items() if name in needed}
        teacher = deepcopy(Network(self.backbone, self.readout, heads)).requires_grad_(False)
        for module in teacher.eval().modules():
            if isinstance(module, _BatchNorm):
                module.train()  # the teacher normalises by the batch, as the student does
        return teacher

    def forward(self, batch: Batch, targets: Targets) -> Tensor:
        mask = None
        if targets.masked is not None and self.mask_token is not None:
            mask = PatchMask(targets.masked.where, self.mask_token)
        features, tokens = self.read(batch.global_views, mask, need_patches=mask is not None)
        self.latest_features = features[GLOBAL].detach()[0, 0]
        if batch.local_views is not None:
            local, _ = self.read(batch.local_views)
            features = {name: torch.cat([x, local[name]], dim=1) for name, x in features.items()}
        outputs = {name: self._project(name, x) for name, x in features.items()}
        if targets.masked is not None:
            assert tokens.patches is not None
            hidden = targets.masked.select(tokens.patches)[None, None]
            patch_output = at_least_float32(self.heads[GLOBAL](hidden).squeeze(0))

        with torch.autocast(batch.global_views.device.type, enabled=False):
            image_targets = targets.images or {
                name: objective.target(outputs[name].detach(), batch, targets.progress)
                for name, objective in self.objectives.items()
            }
            losses = {
                name: self.objectives[source].image_loss(outputs[name], image_targets[source])
                for name, source in self.readout.target_of.items()
            }
            if targets.masked is not None:
                objective = self.objectives[self.readout.target_of[GLOBAL]]
                losses["patch"] = objective.patch_loss(
                    patch_output, targets.masked, targets.patches
                )
        self.latest_losses = {name: loss.detach() for name, loss in losses.items()}
        return torch.stack(list(losses.values())).sum()

    def _project(self, name: str, features: Tensor) -> Tensor:
        output = self.heads[name](features)
        if name in self.predictors:
            output = self.predictors[name](output.unsqueeze(0))
        return at_least_float32(output)
