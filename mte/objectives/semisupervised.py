"""A few labels, the network's own confident guesses for the other images, and SimCLR on all."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from mte.core.batch import Batch
from mte.core.collectives import mean_over_processes
from mte.core.config import Share
from mte.core.errors import UserError
from mte.core.objective import Objective, Pass, Setting
from mte.objectives.centre import Centre
from mte.objectives.simclr import Simclr, SimclrConfig
from mte.objectives.supervised import Classifiers

_RAMP = 0.15  # of the run, over which guesses reach their whole weight
# Labels need not be a fair sample, so their shares may change a class's odds only so far.
_MOST_CORRECTION = 2.0
Target = tuple[Tensor, Tensor, Tensor]  # (batch, classes) weights; mean label; mean probabilities


class SemisupervisedConfig(SimclrConfig):
    label_smoothing: Share = 0.1
    threshold: Share = 0.7  # a guess counts if its probability is higher
    guess_weight: NonNegativeFloat = 1.0
    guess_from: Share | None = 0.15  # of the run; None: at the whole weight from the start


class _Heads(nn.Module):
    """Gives the logits, then the projection."""

    def __init__(self, classifiers: Classifiers, projection: nn.Module) -> None:
        super().__init__()
        self.classifiers, self.projection = classifiers, projection

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.classifiers(x), self.projection(x)], -1)


class Semisupervised(Simclr):
    config_type = SemisupervisedConfig
    config: SemisupervisedConfig
    needs_labels = takes_unlabelled = True

    def __init__(self, config: SemisupervisedConfig, setting: Setting) -> None:
        super().__init__(config, setting)
        assert setting.classes is not None
        self.classes = setting.classes
        self.labelled, self.guessed = Centre(self.classes, 0.99), Centre(self.classes, 0.9)

    def head(self, copies: int) -> nn.Module:
        classifiers = Classifiers(copies, self.setting.dim, self.classes)
        nn.init.zeros_(classifiers.weight)  # so that no noise reaches trained weights
        nn.init.zeros_(classifiers.get_parameter("bias"))
        return _Heads(classifiers, super().head(copies))

    def pass_inputs(self, batch: Batch, progress: float) -> dict[str, Any]:
        start = self.config.guess_from
        ramp = 1.0 if start is None else min(1.0, max(0.0, progress - start) / _RAMP)
        return {"guess_weight": ramp * self.config.guess_weight}

    def pass_losses(self, this: Pass) -> dict[str, Tensor]:
        return Objective.pass_losses(self, this)

    def target(self, output: Tensor, batch: Batch, progress: float) -> Target:
        """Guesses come from the global views, and are corrected towards the labels' shares."""
        assert batch.labels is not None
        known = (batch.labels >= 0).to(output.dtype)[:, None]
        given = F.one_hot(batch.labels.clamp(min=0), self.classes) * known
        believed = output[: len(batch.global_views), :, : self.classes].softmax(-1).mean(0)
        correction = _shares(self.labelled.value) / _shares(self.guessed.value)
        guess = F.normalize(believed * correction.clamp(1 / _MOST_CORRECTION, _MOST_CORRECTION), 1)
        sure = (guess.amax(1, keepdim=True) > self.config.threshold) * (1 - known)
        weights = self._smoothed(given) * known / _mean(known)
        guesses = self._smoothed(F.normalize(guess.square(), 1)) * sure / _mean(1 - known)
        weights = weights + batch.inputs["guess_weight"] * guesses
        return weights, given.mean(0), (believed * (1 - known)).mean(0)

    def image_loss(self, output: Tensor, target: Any) -> Tensor:
        logits, projections = output[..., : self.classes], output[..., self.classes :]
        errors = -(target[0] * logits.log_softmax(-1)).sum(-1)
        return errors.mean() + super().image_loss(projections, projections)

    def observe(self, output: Tensor, target: Target) -> dict[str, Tensor]:
        return {"labelled": target[1], "guessed": target[2]}

    def commit(self, keep: Tensor, **observed: Tensor) -> None:
        self.labelled.move(keep, observed["labelled"])
        self.guessed.move(keep, observed["guessed"])

    @classmethod
    def check_views(cls, global_count: int, local_count: int) -> None:
        if global_count + local_count < 2:
            raise UserError("semisupervised compares two views or more. Set views.local_count=1.")

    def _smoothed(self, probabilities: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        return (1 - smoothing) * probabilities + smoothing / self.classes


def _shares(totals: Tensor) -> Tensor:
    """Equal ones while nothing has been counted."""
    return F.normalize(totals + 1e-8, 1, dim=0)


def _mean(flags: Tensor) -> Tensor:
    """Over all processes, so that the launcher does not change an image's weight."""
    return mean_over_processes(flags.mean()).clamp(min=1e-6)
